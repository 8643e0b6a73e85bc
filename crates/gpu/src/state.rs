//! A sequence's memory on a device: a block for each layer.
//!
//! RWKV's layer is its flat layer, with each vector, and each row of RWKV-7's memory, padded to
//! whole quads. A cache's layer is described in `cache.wgsl`.

use std::{iter::repeat_n, mem, ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::{CacheShape, Memory, RecurrentShape, Segment, StateShape};

use crate::{
    Device, Gpu, QUAD, Result, heap::Block, recorder::Recorder, recurrence::LARGEST_HEAD, storage::Storage,
    transfer::Place,
};

/// A cached head is padded to a multiple of this many channels.
pub(crate) const CHUNK_CHANNELS: usize = 8;

/// A cache grows by a quarter, to a multiple of this many tokens.
const GROWTH_TOKENS: usize = 128;

/// The last layers of one sequence's memory.
pub struct State {
    pub(crate) device: Device,
    shape: StateShape,
    first_layer: usize,
    /// A cache has none before its first token.
    layers: Vec<Block>,
    /// The tokens in a cache.
    tokens: usize,
}

impl State {
    /// Room for the layers of `shape` from `first_layer` on. A cache starts empty. RWKV's state
    /// starts with any values, until [`State::import_flat`].
    pub fn new(device: &Device, shape: StateShape, first_layer: usize) -> Result<Self> {
        device.check()?;
        let mut state = Self { device: device.clone(), shape, first_layer, layers: Vec::new(), tokens: 0 };
        if let StateShape::Recurrent(shape) = shape {
            let size = shape.head_size();
            if shape.memory != Memory::Sums && size > LARGEST_HEAD {
                return Err(
                    device.error(format_args!("a head has {size} channels, and at most {LARGEST_HEAD} work"))
                );
            }
            state.grow_layers(state.used_bytes(), 0)?;
        }
        Ok(state)
    }

    /// A copy, made on the device.
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::new(&self.device, self.shape, self.first_layer)?;
        copy.claim(0..self.tokens)?;
        let pairs = self.layers.iter().zip(&copy.layers);
        let copies: Vec<_> =
            pairs.map(|(from, to)| (from.place(0), to.place(0), self.used_bytes())).collect();
        self.device.copy(&copies)?;
        Ok(copy)
    }

    /// The device memory that it takes.
    pub fn bytes(&self) -> usize {
        self.layers.iter().map(Block::len).sum()
    }

    fn layer_numbers(&self) -> Range<usize> {
        let (StateShape::Recurrent(RecurrentShape { layers, .. })
        | StateShape::Cache(CacheShape { layers, .. })) = self.shape;
        self.first_layer..layers
    }

    /// The bytes of a layer that hold something.
    fn used_bytes(&self) -> usize {
        match self.shape {
            StateShape::Recurrent(shape) => stretches(shape).map(|bytes| bytes.next_multiple_of(QUAD)).sum(),
            StateShape::Cache(shape) => self.tokens * CacheSizes::of(shape).token,
        }
    }

    /// Makes every layer at least `bytes` long, keeping the first `kept`.
    fn grow_layers(&mut self, bytes: usize, kept: usize) -> Result<()> {
        for (index, layer) in self.layer_numbers().enumerate() {
            let Some(old) = self.layers.get_mut(index) else {
                self.layers.push(self.device.state_block(layer, bytes)?);
                continue;
            };
            if old.len() < bytes && !old.extend(bytes) {
                let new = self.device.state_block(layer, bytes)?;
                self.device.copy(&[(old.place(0), new.place(0), kept)])?;
                *old = new;
            }
        }
        Ok(())
    }

    /// Makes room in a cache for `positions`, and forgets the tokens after them.
    pub(crate) fn claim(&mut self, positions: Range<usize>) -> Result<()> {
        let StateShape::Cache(shape) = self.shape else { return Ok(()) };
        self.device.check()?;
        assert!(positions.start <= self.tokens, "a cache has no gaps");
        let token_bytes = CacheSizes::of(shape).token;
        // Layers grow in order, so after a failure the last is the shortest.
        let is_whole = self.layers.len() == self.layer_numbers().len();
        let room = self.layers.last().filter(|_| is_whole).map_or(0, |last| last.len() / token_bytes);
        if positions.end > room {
            let most = self.device.0.largest_slab / token_bytes;
            let wanted = positions.end.max(room + room / 4).next_multiple_of(GROWTH_TOKENS);
            self.grow_layers(wanted.min(most).max(positions.end) * token_bytes, self.used_bytes())?;
        }
        self.tokens = positions.end;
        Ok(())
    }

    pub(crate) fn recurrent_shape(&self) -> RecurrentShape {
        let StateShape::Recurrent(shape) = self.shape else { panic!("a recurrence was given a cache") };
        shape
    }

    pub(crate) fn cache_shape(&self) -> CacheShape {
        let StateShape::Cache(shape) = self.shape else { panic!("attention was given a recurrent state") };
        shape
    }
}

/// The bytes of each stretch of a flat layer that starts at a new quad on the device.
fn stretches(shape: RecurrentShape) -> impl Iterator<Item = usize> {
    let (vector, size) = (4 * shape.width, shape.head_size());
    let memory = match shape.memory {
        Memory::Sums => repeat_n(vector, 3),
        Memory::ValueByKey if !size.is_multiple_of(4) => repeat_n(4 * size, shape.width),
        _ => repeat_n(vector * size, 1),
    };
    repeat_n(vector, 2).chain(memory)
}

/// RWKV's state as librwkv's flat floats, for just its own layers. Both panic at another length.
impl State {
    /// Replaces the state with `flat`.
    pub fn import_flat(&mut self, flat: &[f32]) -> Result<()> {
        let mut rest: &[u8] = cast_slice(flat);
        let cut = |(place, len)| (place, rest.split_off(..len).expect("the length was checked"));
        self.device.upload(&self.flat_places(flat.len()).map(cut).collect::<Vec<_>>())
    }

    /// Writes the state to `flat`.
    pub fn export_flat(&self, flat: &mut [f32]) -> Result<()> {
        let (places, mut rest) = (self.flat_places(flat.len()), cast_slice_mut::<_, u8>(flat));
        let cut = |(place, len)| (place, rest.split_off_mut(..len).expect("the length was checked"));
        self.device.download(&mut places.map(cut).collect::<Vec<_>>())
    }

    /// Where each stretch of a flat state of `floats` lies, and its bytes.
    fn flat_places(&self, floats: usize) -> impl Iterator<Item = (Place<'_>, usize)> {
        let shape = self.recurrent_shape();
        assert_eq!(floats, self.layers.len() * shape.flat_layer_len());
        self.layers.iter().flat_map(move |block| {
            stretches(shape).scan(0, |offset, bytes| {
                Some((block.place(mem::replace(offset, *offset + bytes.next_multiple_of(QUAD))), bytes))
            })
        })
    }
}

/// Bytes in one layer of a cache.
struct CacheSizes {
    /// A head's keys or values, in the portable form.
    head: usize,
    padded_head: usize,
    token: usize,
}

impl CacheSizes {
    fn of(shape: CacheShape) -> Self {
        let entry = if shape.exact { 4 } else { 2 };
        let padded_head = entry * shape.head_size.next_multiple_of(CHUNK_CHANNELS);
        Self { head: entry * shape.head_size, padded_head, token: 2 * shape.heads * padded_head }
    }
}

/// A cache in the portable form, `[token][layer][keys, values][head][channel]`, for just its own layers.
/// Both panic unless `bytes` is whole tokens.
impl State {
    /// Stores tokens from position `first` on, which is at most the number that it has.
    pub fn import_tokens(&mut self, first: usize, bytes: &[u8]) -> Result<()> {
        let (sizes, count) = (CacheSizes::of(self.cache_shape()), self.portable_tokens(bytes));
        if count == 0 {
            return self.device.check();
        }
        self.claim(first..self.tokens.max(first + count))?;
        let mut ours = vec![0; self.layers.len() * count * sizes.token];
        self.for_each_stretch(count, |at, from, len| {
            ours[at..at + len].copy_from_slice(&bytes[from..from + len])
        });
        let places = self.layers.iter().map(|block| block.place(first * sizes.token));
        self.device.upload(&places.zip(ours.chunks(count * sizes.token)).collect::<Vec<_>>())
    }

    /// Fills `bytes` with tokens from position `first` on, which it must have.
    pub fn export_tokens(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        let (sizes, count) = (CacheSizes::of(self.cache_shape()), self.portable_tokens(bytes));
        if count == 0 {
            return self.device.check();
        }
        assert!(first + count <= self.tokens, "the cache has only {} tokens", self.tokens);
        let mut ours = vec![0; self.layers.len() * count * sizes.token];
        let places = self.layers.iter().map(|block| block.place(first * sizes.token));
        self.device.download(&mut places.zip(ours.chunks_mut(count * sizes.token)).collect::<Vec<_>>())?;
        self.for_each_stretch(count, |at, to, len| bytes[to..to + len].copy_from_slice(&ours[at..at + len]));
        Ok(())
    }

    fn portable_tokens(&self, bytes: &[u8]) -> usize {
        let token_bytes =
            CacheShape { layers: self.layer_numbers().len(), ..self.cache_shape() }.token_bytes();
        assert!(bytes.len().is_multiple_of(token_bytes));
        bytes.len().checked_div(token_bytes).unwrap_or(0)
    }

    /// Calls `visit(ours, portable, len)` for each stretch of `count` tokens that is whole in both
    /// forms. Ours has those tokens of each layer in turn.
    fn for_each_stretch(&self, count: usize, mut visit: impl FnMut(usize, usize, usize)) {
        let (sizes, layers) = (CacheSizes::of(self.cache_shape()), self.layers.len());
        let (len, padded) = if sizes.head == sizes.padded_head {
            (sizes.token, sizes.token)
        } else {
            (sizes.head, sizes.padded_head)
        };
        let mut portable = 0;
        for index in 0..count * layers {
            let start = (index % layers * count + index / layers) * sizes.token;
            for ours in (start..start + sizes.token).step_by(padded) {
                visit(ours, portable, len);
                portable += len;
            }
        }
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
    let block_of = |segment: &'a Segment<'_, Gpu>| &segment.state.layers[layer - segment.state.first_layer];
    let mut batches = Vec::<Batch<'a>>::new();
    for storage in segments.iter().map(|segment| &block_of(segment).heap.storage) {
        if batches.iter().any(|batch| Arc::ptr_eq(batch.storage, storage)) {
            continue;
        }
        let mut batch = Batch { storage, spans: recorder.table(&[]), count: 0 };
        for segment in segments.iter().filter(|segment| Arc::ptr_eq(&block_of(segment).heap.storage, storage))
        {
            let (Range { start, end }, memory) = (&segment.rows, block_of(segment).quad());
            for item in (0..segment.rows.len() * cut.per_row).step_by(cut.together) {
                recorder.table(&[*start as u32, *end as u32, segment.position as u32, memory, item as u32]);
                batch.count += 1;
            }
        }
        batches.push(batch);
    }
    batches
}
