//! A sequence's memory on a device: a block for each layer's slot.
//!
//! A fixed slot is its flat form, with each input, and each row of RWKV-4's and RWKV-7's memory, padded
//! to whole quads. A paged slot is one run of tokens here, which `cache.wgsl` describes.

use std::{iter::repeat_n, mem, ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::{FixedShape, Memory, PagedShape, Segment, SlotShape};

use crate::{
    Device, Gpu, QUAD, Result, heap::Block, recorder::Recorder, recurrence::LARGEST_HEAD, storage::Storage,
    transfer::Place,
};

/// A cached head is padded to a multiple of this many channels.
pub(crate) const CHUNK_CHANNELS: usize = 8;

/// A paged slot grows by a quarter, to a multiple of this many tokens.
const GROWTH_TOKENS: usize = 128;

/// The last layers of one sequence's memory.
pub struct State {
    pub(crate) device: Device,
    first_layer: usize,
    slots: Vec<Slot>,
}

struct Slot {
    layer: usize,
    shape: SlotShape,
    /// A paged slot has none before its first token.
    block: Option<Block>,
    /// The positions that a paged slot holds, from the start of its block.
    held: Range<usize>,
}

impl Slot {
    fn block(&self) -> &Block {
        self.block.as_ref().expect("a slot in use has memory")
    }

    /// The bytes of its block that hold something.
    fn used_bytes(&self) -> usize {
        match self.shape {
            SlotShape::Fixed(shape) => stretches(shape).map(|bytes| bytes.next_multiple_of(QUAD)).sum(),
            SlotShape::Paged(shape) => self.held.len() * PagedSizes::of(shape).token,
        }
    }

    /// The quad at which the slot starts. Once a window has moved on, that is where position 0 would be,
    /// modulo 2³², as the kernels' arithmetic is.
    fn quad(&self) -> u32 {
        let token_quads = self.shape.paged().map_or(0, |shape| PagedSizes::of(shape).token / QUAD);
        self.block().quad().wrapping_sub(self.held.start.wrapping_mul(token_quads) as u32)
    }

    /// Makes room in a paged slot for `positions`, and forgets the tokens after them.
    fn claim(&mut self, device: &Device, positions: Range<usize>) -> Result<()> {
        let SlotShape::Paged(shape) = self.shape else { return Ok(()) };
        if self.held.is_empty() {
            self.held = positions.start..positions.start;
        }
        assert!((self.held.start..=self.held.end).contains(&positions.start), "a slot has no gaps");
        let token_bytes = PagedSizes::of(shape).token;
        let room = self.block.as_ref().map_or(0, |block| block.len() / token_bytes);
        if positions.end - self.held.start > room {
            // Tokens that have left the window stay behind when the slot moves.
            let first = shape.first_needed(positions.start).max(self.held.start);
            let needed = positions.end - first;
            let kept = positions.start - first;
            let wanted = needed.max(kept + kept / 4).next_multiple_of(GROWTH_TOKENS);
            let bytes = wanted.min(device.0.largest_slab / token_bytes).max(needed) * token_bytes;
            let passed = first - self.held.start;
            if passed > 0 || !self.block.as_mut().is_some_and(|block| block.extend(bytes)) {
                let new = device.state_block(self.layer, bytes)?;
                if let Some(old) = &self.block {
                    device.copy(&[(old.place(passed * token_bytes), new.place(0), kept * token_bytes)])?;
                }
                self.block = Some(new);
                self.held.start = first;
            }
        }
        self.held.end = positions.end;
        Ok(())
    }
}

impl State {
    /// Room for the slots of `shapes` from `first_layer` on. Paged ones start empty. Fixed ones start
    /// with any values, until [`State::import_flat`].
    pub fn new(device: &Device, shapes: &[SlotShape], first_layer: usize) -> Result<Self> {
        device.check()?;
        let mut slots = Vec::new();
        for (layer, &shape) in shapes.iter().enumerate().skip(first_layer) {
            let mut slot = Slot { layer, shape, block: None, held: 0..0 };
            if let SlotShape::Fixed(shape) = shape {
                let size = shape.keys.max(shape.values);
                if shape.memory != Memory::Sums && size > LARGEST_HEAD {
                    let cause = format_args!("a head has {size} channels, and at most {LARGEST_HEAD} work");
                    return Err(device.error(cause));
                }
                slot.block = Some(device.state_block(layer, slot.used_bytes().max(QUAD))?);
            }
            slots.push(slot);
        }
        Ok(Self { device: device.clone(), first_layer, slots })
    }

    /// A copy, made on the device.
    pub fn try_clone(&self) -> Result<Self> {
        let device = &self.device;
        device.check()?;
        let mut slots = Vec::new();
        for slot in &self.slots {
            let block = slot.block.as_ref().map(|block| device.state_block(slot.layer, block.len()));
            slots.push(Slot { block: block.transpose()?, held: slot.held.clone(), ..*slot });
        }
        let pairs = self.slots.iter().zip(&slots).filter(|(from, _)| from.block.is_some());
        let copies = pairs.map(|(from, to)| (from.block().place(0), to.block().place(0), from.used_bytes()));
        device.copy(&copies.collect::<Vec<_>>())?;
        Ok(Self { device: device.clone(), first_layer: self.first_layer, slots })
    }

    /// The device memory that it takes.
    pub fn bytes(&self) -> usize {
        self.slots.iter().flat_map(|slot| &slot.block).map(Block::len).sum()
    }

    /// Makes room in the paged slots for `positions`, and forgets the tokens after them.
    pub(crate) fn claim(&mut self, positions: Range<usize>) -> Result<()> {
        self.slots.iter_mut().try_for_each(|slot| slot.claim(&self.device, positions.clone()))
    }

    fn slot(&self, layer: usize) -> &Slot {
        &self.slots[layer - self.first_layer]
    }

    pub(crate) fn fixed_shape(&self, layer: usize) -> FixedShape {
        self.slot(layer).shape.fixed().expect("the layer's slot is fixed")
    }

    pub(crate) fn paged_shape(&self, layer: usize) -> PagedShape {
        self.slot(layer).shape.paged().expect("the layer's slot is paged")
    }
}

/// The bytes of each stretch of a flat slot that starts at a new quad on the device.
fn stretches(shape: FixedShape) -> impl Iterator<Item = usize> {
    let FixedShape { inputs, width, heads, keys, values, memory } = shape;
    let memory = match memory {
        Memory::Sums => repeat_n(4 * values, keys),
        Memory::ValueByKey if !keys.is_multiple_of(4) => repeat_n(4 * keys, heads * values),
        _ => repeat_n(4 * heads * keys * values, heads.min(1)),
    };
    repeat_n(4 * width, inputs).chain(memory)
}

/// The flat form of its fixed slots, one after another. Both panic at another length.
impl State {
    /// Replaces the fixed slots with `flat`.
    pub fn import_flat(&mut self, flat: &[f32]) -> Result<()> {
        let mut rest: &[u8] = cast_slice(flat);
        let cut = |(place, len)| (place, rest.split_off(..len).expect("the length was checked"));
        self.device.upload(&self.flat_places(flat.len()).map(cut).collect::<Vec<_>>())
    }

    /// Writes the fixed slots to `flat`.
    pub fn export_flat(&self, flat: &mut [f32]) -> Result<()> {
        let places = self.flat_places(flat.len());
        let mut rest = cast_slice_mut::<_, u8>(flat);
        let cut = |(place, len)| (place, rest.split_off_mut(..len).expect("the length was checked"));
        self.device.download(&mut places.map(cut).collect::<Vec<_>>())
    }

    /// Where each stretch of a flat state of `floats` lies, and its bytes.
    fn flat_places(&self, floats: usize) -> impl Iterator<Item = (Place<'_>, usize)> {
        let fixed = self.slots.iter().filter_map(|slot| Some((slot.shape.fixed()?, slot.block())));
        assert_eq!(floats, fixed.clone().map(|(shape, _)| shape.flat_len()).sum::<usize>());
        fixed.flat_map(|(shape, block)| {
            stretches(shape).scan(0, |offset, bytes| {
                Some((block.place(mem::replace(offset, *offset + bytes.next_multiple_of(QUAD))), bytes))
            })
        })
    }
}

/// Bytes in a paged slot.
struct PagedSizes {
    /// A head's keys or values, in the portable form.
    head: usize,
    padded_head: usize,
    token: usize,
}

impl PagedSizes {
    fn of(shape: PagedShape) -> Self {
        let entry = if shape.exact { 4 } else { 2 };
        let padded_head = entry * shape.head_size.next_multiple_of(CHUNK_CHANNELS);
        Self { head: entry * shape.head_size, padded_head, token: 2 * shape.heads * padded_head }
    }
}

/// One paged slot in the portable form. Both panic unless `bytes` is whole tokens.
impl State {
    /// Stores tokens from position `first` on. They are the slot's first, or follow on from those that it has.
    pub fn import_tokens(&mut self, layer: usize, first: usize, bytes: &[u8]) -> Result<()> {
        self.device.check()?;
        let (sizes, positions) = self.extent(layer, first, bytes);
        if positions.is_empty() {
            return Ok(());
        }
        let mut padded = vec![0; positions.len() * sizes.token];
        for (padded, head) in padded.chunks_mut(sizes.padded_head).zip(bytes.chunks(sizes.head)) {
            padded[..sizes.head].copy_from_slice(head);
        }
        let slot = &mut self.slots[layer - self.first_layer];
        slot.claim(&self.device, positions)?;
        self.device.upload(&[(slot.block().place((first - slot.held.start) * sizes.token), &padded)])
    }

    /// Fills `bytes` with tokens from position `first` on, which the slot must have.
    pub fn export_tokens(&self, layer: usize, first: usize, bytes: &mut [u8]) -> Result<()> {
        let (sizes, positions) = self.extent(layer, first, bytes);
        if positions.is_empty() {
            return self.device.check();
        }
        let slot = self.slot(layer);
        assert!(slot.held.start <= first && positions.end <= slot.held.end, "the slot has {:?}", slot.held);
        let mut padded = vec![0; positions.len() * sizes.token];
        let place = slot.block().place((first - slot.held.start) * sizes.token);
        self.device.download(&mut [(place, &mut padded)])?;
        for (head, padded) in bytes.chunks_mut(sizes.head).zip(padded.chunks(sizes.padded_head)) {
            head.copy_from_slice(&padded[..sizes.head]);
        }
        Ok(())
    }

    /// The sizes of a slot, and the positions of `bytes`.
    fn extent(&self, layer: usize, first: usize, bytes: &[u8]) -> (PagedSizes, Range<usize>) {
        let shape = self.paged_shape(layer);
        assert!(bytes.len().is_multiple_of(shape.token_bytes()));
        (PagedSizes::of(shape), first..first + bytes.len() / shape.token_bytes())
    }
}

/// How a sequence's work is cut into the spans of `common.wgsl`.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    /// Items for each row.
    pub per_row: usize,
    /// Items in a span.
    pub together: usize,
}

impl Cut {
    pub const ROWS: Self = Self { per_row: 1, together: 1 };
    pub const WHOLE: Self = Self { per_row: 1, together: usize::MAX };
}

/// The spans whose states share a buffer, and so a dispatch.
pub(crate) struct Batch<'a> {
    pub storage: &'a Arc<Storage>,
    /// Where they start in the step's tables.
    pub spans: u32,
    pub count: usize,
}

/// Writes the spans of `segments` for `layer` to the step's tables.
pub(crate) fn batches<'a>(
    recorder: &mut Recorder,
    segments: &'a [Segment<'_, Gpu>],
    layer: usize,
    cut: Cut,
) -> Vec<Batch<'a>> {
    let block_of = |segment: &'a Segment<'_, Gpu>| segment.state.slot(layer).block();
    let mut batches = Vec::<Batch<'a>>::new();
    for storage in segments.iter().map(|segment| &block_of(segment).heap.storage) {
        if batches.iter().any(|batch| Arc::ptr_eq(batch.storage, storage)) {
            continue;
        }
        let mut batch = Batch { storage, spans: recorder.table(&[]), count: 0 };
        for segment in segments.iter().filter(|segment| Arc::ptr_eq(&block_of(segment).heap.storage, storage))
        {
            let Range { start, end } = &segment.rows;
            let memory = segment.state.slot(layer).quad();
            for item in (0..segment.rows.len() * cut.per_row).step_by(cut.together) {
                recorder.table(&[*start as u32, *end as u32, segment.position as u32, memory, item as u32]);
                batch.count += 1;
            }
        }
        batches.push(batch);
    }
    batches
}
