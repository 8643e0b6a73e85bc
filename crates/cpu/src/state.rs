//! One sequence's memory: a slot for each layer.
//!
//! A slot is made of pages, and a fixed slot is a single one. Clones share every page. A step first
//! *claims* the pages that it will write, which copies the shared ones, so forking costs next to nothing
//! and a lack of memory is an error before anything has changed.

mod fixed;
mod paged;

use std::{ops::Range, sync::Arc};

use redpoll_core::backend::{BackendError, SlotShape};

pub(crate) use self::{fixed::Fixed, paged::Paged};
use crate::{
    Pool,
    buffer::reserve,
    memory::{Line, Shared, try_lines},
};

type Result<T> = std::result::Result<T, BackendError>;

/// Memory that forks of a sequence share until one of them writes.
#[derive(Clone)]
struct Page(Arc<Vec<Line>>);

impl Page {
    fn zeroed(lines: usize) -> Result<Self> {
        Ok(Self(Arc::new(try_lines(lines)?)))
    }

    fn is_shared(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_none()
    }

    /// Takes a copy of its own if it is shared.
    fn claim(&mut self) -> Result<()> {
        if self.is_shared() {
            let mut copy = Vec::new();
            reserve(&mut copy, self.0.len())?;
            copy.extend_from_slice(&self.0);
            self.0 = Arc::new(copy);
        }
        Ok(())
    }

    fn lines(&self) -> &[Line] {
        &self.0
    }

    fn lines_mut(&mut self) -> &mut [Line] {
        Arc::get_mut(&mut self.0).expect("a page is claimed before it is written")
    }
}

#[derive(Clone)]
enum Slot {
    Fixed(Fixed),
    Paged(Paged),
}

impl Slot {
    fn pages(&self) -> &[Page] {
        match self {
            Self::Fixed(slot) => std::slice::from_ref(&slot.page),
            Self::Paged(slot) => &slot.pages,
        }
    }
}

/// One sequence's memory. Cloning it copies none.
#[derive(Clone)]
pub struct State {
    slots: Vec<Slot>,
    /// Steps claim only this many of the first slots. Another device advances the rest.
    pub own_layers: usize,
}

impl State {
    /// The state before any token. Equal fixed slots share a page.
    pub fn new(shapes: &[SlotShape]) -> Result<Self> {
        let mut slots: Vec<Slot> = Vec::with_capacity(shapes.len());
        for (layer, &shape) in shapes.iter().enumerate() {
            slots.push(match (shapes[..layer].iter().rposition(|&other| other == shape), shape) {
                (Some(twin), _) => slots[twin].clone(),
                (None, SlotShape::Fixed(shape)) => Slot::Fixed(Fixed::new(shape)?),
                (None, SlotShape::Paged(shape)) => Slot::Paged(Paged::new(shape)),
            });
        }
        Ok(Self { slots, own_layers: shapes.len() })
    }

    /// The most memory that a state takes while it reads `len` tokens, at most `step` at a time.
    pub fn most_bytes(shapes: &[SlotShape], len: usize, step: usize) -> usize {
        let lines = shapes.iter().map(|shape| match shape {
            SlotShape::Fixed(shape) => fixed::lines(shape),
            SlotShape::Paged(shape) => paged::page_lines(shape).saturating_mul(shape.most_pages(len, step)),
        });
        lines.fold(0, usize::saturating_add).saturating_mul(Line::BYTES)
    }

    /// For each page, a number that is the same in every state that shares it, and its bytes.
    pub fn pages(&self) -> impl Iterator<Item = (usize, usize)> {
        let pages = self.slots.iter().flat_map(Slot::pages);
        pages.map(|page| (Arc::as_ptr(&page.0).addr(), size_of_val(page.lines())))
    }

    /// The memory of its pages, shared ones included.
    pub fn bytes(&self) -> usize {
        let slot_bytes =
            |pages: &[Page]| pages.len() * pages.first().map_or(0, |page| size_of_val(page.lines()));
        self.slots.iter().map(Slot::pages).map(slot_bytes).sum()
    }

    /// Makes the pages that tokens at `positions` write exist, and this state's own.
    pub(crate) fn claim(&mut self, positions: Range<usize>) -> Result<()> {
        self.slots[..self.own_layers].iter_mut().try_for_each(|slot| match slot {
            Slot::Fixed(slot) => slot.page.claim(),
            Slot::Paged(slot) => slot.claim(positions.clone()),
        })
    }

    /// Becomes a copy of `other`, which has the same shapes, in the pages that it owns where it can.
    pub fn copy_from(&mut self, other: &Self) {
        for (slot, other) in self.slots.iter_mut().zip(&other.slots) {
            if let (Slot::Fixed(slot), Slot::Fixed(other)) = (&mut *slot, other)
                && !slot.page.is_shared()
            {
                slot.page.lines_mut().copy_from_slice(other.page.lines());
            } else {
                *slot = other.clone();
            }
        }
    }

    /// The fewest tokens that it can go back to, having read `len`.
    pub fn earliest(&self, len: usize) -> usize {
        let earliest = self.slots.iter().map(|slot| match slot {
            Slot::Fixed(_) => len,
            Slot::Paged(slot) => slot.earliest(),
        });
        earliest.max().unwrap_or(0)
    }

    /// Frees the pages after the first `len` tokens, which are at least [`State::earliest`].
    pub fn truncate(&mut self, len: usize) {
        for slot in &mut self.slots {
            if let Slot::Paged(slot) = slot {
                slot.truncate(len);
            }
        }
    }

    /// Gives up its own copy of the pages that the first `len` tokens fill, for those of `other`,
    /// which must have read the same tokens.
    pub fn share_prefix(&mut self, other: &Self, len: usize) {
        for pair in self.slots.iter_mut().zip(&other.slots) {
            if let (Slot::Paged(slot), Slot::Paged(other)) = pair {
                slot.share_prefix(other, len);
            }
        }
    }

    pub(crate) fn fixed_mut(&mut self, layer: usize) -> &mut Fixed {
        let Slot::Fixed(slot) = &mut self.slots[layer] else { panic!("slot {layer} is not fixed") };
        slot
    }

    pub(crate) fn paged(&self, layer: usize) -> &Paged {
        let Slot::Paged(slot) = &self.slots[layer] else { panic!("slot {layer} is not paged") };
        slot
    }

    pub(crate) fn paged_mut(&mut self, layer: usize) -> &mut Paged {
        let Slot::Paged(slot) = &mut self.slots[layer] else { panic!("slot {layer} is not paged") };
        slot
    }
}

/// The flat form of the fixed slots among some layers, one after another. Both panic at another length.
impl State {
    /// Where the flat form of `layer` lies in that of `layers`. It is empty for a paged slot.
    fn flat_range(&self, layers: &Range<usize>, layer: usize) -> Range<usize> {
        let start = self.flat_len(layers.start..layer);
        start..start + self.flat_len(layer..layer + 1)
    }

    /// Floats in the flat form of `layers`.
    pub fn flat_len(&self, layers: Range<usize>) -> usize {
        let len = |slot: &Slot| if let Slot::Fixed(slot) = slot { slot.shape().flat_len() } else { 0 };
        self.slots[layers].iter().map(len).sum()
    }

    /// Replaces the fixed slots of `layers`, on `pool` if there is one. A failure changes no value.
    pub fn import_flat(&mut self, layers: Range<usize>, flat: &[f32], pool: Option<&mut Pool>) -> Result<()> {
        assert_eq!(flat.len(), self.flat_len(layers.clone()));
        let mut parts = Vec::with_capacity(layers.len());
        let mut rest = flat;
        for slot in &mut self.slots[layers] {
            if let Slot::Fixed(slot) = slot {
                slot.page.claim()?;
                let (own, later) = rest.split_at(slot.shape().flat_len());
                parts.push((slot, own));
                rest = later;
            }
        }
        let count = parts.len();
        let parts = Shared::new(&mut parts);
        run(pool, count, |index| {
            // SAFETY: each part is in one task.
            let (slot, flat) = &mut unsafe { parts.part(index..index + 1) }[0];
            slot.import(flat);
        });
        Ok(())
    }

    /// Fills `flat` with the fixed slots of `layers`, on `pool` if there is one.
    pub fn export_flat(&self, layers: Range<usize>, flat: &mut [f32], pool: Option<&mut Pool>) {
        assert_eq!(flat.len(), self.flat_len(layers.clone()));
        let flat = Shared::new(flat);
        run(pool, layers.len(), |index| {
            let layer = layers.start + index;
            if let Slot::Fixed(slot) = &self.slots[layer] {
                // SAFETY: each layer is in one task, and has its own floats.
                slot.export(unsafe { flat.part(self.flat_range(&layers, layer)) });
            }
        });
    }
}

fn run(pool: Option<&mut Pool>, count: usize, task: impl Fn(usize) + Sync) {
    match pool {
        Some(pool) => pool.run(count, task),
        None => (0..count).for_each(task),
    }
}

/// The portable form of some paged `layers`, as `[token][layer]`. Both panic unless `bytes` is whole tokens.
impl State {
    fn token_bytes(&self, layers: &[usize], bytes: &[u8]) -> usize {
        let token_bytes = layers.iter().map(|&layer| self.paged(layer).shape().token_bytes()).sum();
        assert!(bytes.len().is_multiple_of(token_bytes));
        token_bytes
    }

    /// Fills `bytes` with tokens from position `first` on, which it must have.
    pub fn export_tokens(&self, layers: &[usize], first: usize, bytes: &mut [u8]) {
        let stride = self.token_bytes(layers, bytes);
        let positions = first..first + bytes.len() / stride;
        let mut offset = 0;
        for slot in layers.iter().map(|&layer| self.paged(layer)) {
            slot.export(positions.clone(), bytes.get_mut(offset..).unwrap_or_default(), stride);
            offset += slot.shape().token_bytes();
        }
    }

    /// Stores what [`State::export_tokens`] wrote. They must follow on from the tokens that it has.
    pub fn import_tokens(&mut self, layers: &[usize], first: usize, bytes: &[u8]) -> Result<()> {
        let stride = self.token_bytes(layers, bytes);
        let positions = first..first + bytes.len() / stride;
        let mut offset = 0;
        for &layer in layers {
            let slot = self.paged_mut(layer);
            slot.import(positions.clone(), bytes.get(offset..).unwrap_or_default(), stride)?;
            offset += slot.shape().token_bytes();
        }
        Ok(())
    }

    /// Frees the pages that no window needs after `len` tokens, so that an import can start with the first
    /// that one does.
    pub fn skip_to(&mut self, len: usize) {
        for slot in &mut self.slots {
            if let Slot::Paged(slot) = slot {
                slot.skip_to(len);
            }
        }
    }
}
