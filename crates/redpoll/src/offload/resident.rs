//! The part of a state that is on a GPU.

use std::{ops::Range, sync::Arc};

use redpoll_core::backend::{PagedShape, SlotShape};
use redpoll_cpu::State as Memory;
use redpoll_gpu::{Device, State};

use super::Offloaded;
use crate::Result;

/// Keys and values cross between devices in pieces of about this size.
const PIECE_BYTES: usize = 16 << 20;

/// A state's slots from `first_layer` on. While it exists, those slots are out of date in the
/// state's own memory. Clones share it until one of them advances.
#[derive(Clone)]
pub(crate) struct Resident {
    memory: Arc<State>,
    device: Device,
    shapes: Arc<[SlotShape]>,
    first_layer: usize,
    /// The tokens that it came with, whose keys and values the state's own memory still has.
    uploaded: usize,
}

impl Resident {
    /// Copies the slots of `host` whose layers `weights` has.
    pub fn upload(weights: &Offloaded, host: &Memory, position: usize) -> Result<Self> {
        let Offloaded { device, first_layer, state_shape: shapes, .. } = weights;
        let mut memory = State::new(device, shapes, *first_layer)?;
        let layers = *first_layer..shapes.len();
        let mut flat = vec![0.0; host.flat_len(layers.clone())];
        host.export_flat(layers.clone(), &mut flat, None);
        memory.import_flat(&flat)?;
        for layer in layers {
            let SlotShape::Paged(shape) = shapes[layer] else { continue };
            in_pieces(shape, shape.first_needed(position)..position, |first, bytes| {
                host.export_tokens(&[layer], first, bytes);
                Ok(memory.import_tokens(layer, first, bytes)?)
            })?;
        }
        Ok(Self {
            memory: Arc::new(memory),
            device: device.clone(),
            shapes: shapes.clone(),
            first_layer: *first_layer,
            uploaded: position,
        })
    }

    /// Brings `host` up to date.
    pub fn download(&self, host: &mut Memory, position: usize) -> Result<()> {
        let layers = self.first_layer..self.shapes.len();
        let mut flat = vec![0.0; host.flat_len(layers.clone())];
        self.memory.export_flat(&mut flat)?;
        host.import_flat(layers.clone(), &flat, None)?;
        host.skip_to(position);
        for layer in layers {
            let SlotShape::Paged(shape) = self.shapes[layer] else { continue };
            in_pieces(shape, self.uploaded.max(shape.first_needed(position))..position, |first, bytes| {
                self.memory.export_tokens(layer, first, bytes)?;
                Ok(host.import_tokens(&[layer], first, bytes)?)
            })?;
        }
        Ok(())
    }

    /// Writes the flat form of its fixed slots.
    pub fn export_flat(&self, flat: &mut [f32]) -> Result<()> {
        Ok(self.memory.export_flat(flat)?)
    }

    /// Notes that the state has gone back to `len` tokens. The next step writes over the rest.
    pub fn truncate(&mut self, len: usize) {
        self.uploaded = self.uploaded.min(len);
    }

    /// Whether it is the layers that `weights` advances, on their device.
    pub fn serves(&self, weights: &Offloaded) -> bool {
        self.first_layer == weights.first_layer && self.device.same(&weights.device)
    }

    /// Its memory, which is first copied if a clone shares it.
    pub(super) fn own(&mut self) -> Result<&mut State> {
        if Arc::get_mut(&mut self.memory).is_none() {
            self.memory = Arc::new(self.memory.try_clone()?);
        }
        Ok(Arc::get_mut(&mut self.memory).expect("nothing shares it"))
    }
}

/// Calls `copy` with the first position of each piece of `positions`, and room for its tokens.
fn in_pieces(
    shape: PagedShape,
    positions: Range<usize>,
    mut copy: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let most = PIECE_BYTES.div_ceil(shape.token_bytes());
    let mut bytes = Vec::new();
    positions.clone().step_by(most).try_for_each(|first| {
        bytes.resize(most.min(positions.end - first) * shape.token_bytes(), 0);
        copy(first, &mut bytes)
    })
}
