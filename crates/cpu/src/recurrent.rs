//! RWKV's state, and its translation to and from librwkv's flat floats.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::{BackendError, Memory, RecurrentShape, Sublayer};

use crate::{
    Pool,
    isa::LANES,
    memory::{Line, Shared, try_lines},
};

/// RWKV-4's exponent before any token. It makes the empty sums weigh nothing.
const NO_EXPONENT: f32 = -1e30;

/// One sequence's RWKV state.
///
/// A layer is the two last inputs and then the memory, in whole vectors. The memory is cut into
/// strips of 16 value channels, which the recurrences advance independently. RWKV-4's strip is its
/// three sums; later versions have a vector for each key of the head, `[head][strip][key]`, so
/// that no recurrence sums across lanes.
#[derive(Clone)]
pub struct Recurrent {
    shape: RecurrentShape,
    lines: Vec<Line>,
}

/// Vectors in one of the last inputs.
fn input_len(shape: &RecurrentShape) -> usize {
    shape.width.div_ceil(LANES)
}

/// Vectors in one head's memory.
pub(crate) fn head_len(shape: &RecurrentShape) -> usize {
    let strip_len = if shape.memory == Memory::Sums { 3 } else { shape.head_size() };
    shape.head_size().div_ceil(LANES) * strip_len
}

fn layer_len(shape: &RecurrentShape) -> usize {
    2 * input_len(shape) + shape.heads * head_len(shape)
}

impl Recurrent {
    /// The state before any token.
    pub fn new(shape: RecurrentShape) -> Result<Self, BackendError> {
        let mut state = Self { shape, lines: try_lines(shape.layers.saturating_mul(layer_len(&shape)))? };
        state.clear_exponents();
        Ok(state)
    }

    /// Forgets every token.
    pub fn reset(&mut self) {
        self.lines.fill(Line::ZERO);
        self.clear_exponents();
    }

    fn clear_exponents(&mut self) {
        if self.shape.memory == Memory::Sums {
            for layer in 0..self.shape.layers {
                for [_, _, exponents] in self.memory(layer).as_chunks_mut().0 {
                    exponents.fill(NO_EXPONENT);
                }
            }
        }
    }

    /// The shape that it was made with.
    pub fn shape(&self) -> RecurrentShape {
        self.shape
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.lines.len() * Line::BYTES
    }

    fn layer(&mut self, layer: usize) -> &mut [[f32; LANES]] {
        let len = layer_len(&self.shape);
        cast_slice_mut(&mut self.lines[layer * len..][..len])
    }

    pub(crate) fn last_input(&mut self, layer: usize, sublayer: Sublayer) -> &mut [f32] {
        let (start, width) = (sublayer as usize * input_len(&self.shape), self.shape.width);
        &mut self.layer(layer)[start..].as_flattened_mut()[..width]
    }

    pub(crate) fn memory(&mut self, layer: usize) -> &mut [[f32; LANES]] {
        let start = 2 * input_len(&self.shape);
        &mut self.layer(layer)[start..]
    }

    /// Replaces the layers from `first_layer` on with those in `flat`, on `pool` if there is one.
    ///
    /// # Panics
    /// If `flat` is not whole layers that the state has.
    pub fn import(&mut self, first_layer: usize, flat: &[f32], pool: Option<&mut Pool>) {
        let shape = self.shape;
        let ours = Shared::new(cast_slice_mut::<_, f32>(&mut self.lines));
        for_each_layer(&shape, first_layer, flat.len(), pool, |our_range, flat_range| {
            // SAFETY: each layer is in one task.
            let (ours, flat) = (unsafe { ours.part(our_range) }, &flat[flat_range]);
            for_each_stretch(&shape, |at, from, stride, len| match ours[at..].first_chunk_mut::<LANES>() {
                Some(lanes) if len == LANES && stride == 1 => lanes.copy_from_slice(&flat[from..][..LANES]),
                Some(lanes) if len == LANES => {
                    let flat = &flat[from..=from + (LANES - 1) * stride];
                    *lanes = std::array::from_fn(|lane| flat[lane * stride]);
                }
                _ => (0..len).for_each(|lane| ours[at + lane] = flat[from + lane * stride]),
            });
        });
    }

    /// Fills `flat` with the layers from `first_layer` on, on `pool` if there is one.
    ///
    /// # Panics
    /// If `flat` is not whole layers that the state has.
    pub fn export(&self, first_layer: usize, flat: &mut [f32], pool: Option<&mut Pool>) {
        let (shape, flat_len) = (self.shape, flat.len());
        let (ours, flat) = (cast_slice::<_, f32>(&self.lines), Shared::new(flat));
        for_each_layer(&shape, first_layer, flat_len, pool, |our_range, flat_range| {
            // SAFETY: each layer is in one task.
            let (ours, flat) = (&ours[our_range], unsafe { flat.part(flat_range) });
            for_each_stretch(&shape, |at, to, stride, len| match ours[at..].first_chunk::<LANES>() {
                Some(lanes) if len == LANES && stride == 1 => flat[to..][..LANES].copy_from_slice(lanes),
                Some(lanes) if len == LANES => {
                    let flat = &mut flat[to..=to + (LANES - 1) * stride];
                    (0..LANES).for_each(|lane| flat[lane * stride] = lanes[lane]);
                }
                _ => (0..len).for_each(|lane| flat[to + lane * stride] = ours[at + lane]),
            });
        });
    }
}

/// Calls `task` with the floats of each layer of a flat state, in our layout and in the flat one.
fn for_each_layer(
    shape: &RecurrentShape,
    first_layer: usize,
    flat_len: usize,
    pool: Option<&mut Pool>,
    task: impl Fn(Range<usize>, Range<usize>) + Sync,
) {
    let (ours, flat) = (layer_len(shape) * LANES, shape.flat_layer_len());
    let layers = flat_len / flat;
    assert!(flat_len.is_multiple_of(flat) && first_layer + layers <= shape.layers);
    let task = |index: usize| {
        let layer = first_layer + index;
        task(layer * ours..(layer + 1) * ours, index * flat..(index + 1) * flat)
    };
    match pool {
        Some(pool) => pool.run(layers, task),
        None => (0..layers).for_each(task),
    }
}

/// Calls `visit(ours, flat, stride, len)` for each vector of a layer: its `len` real lanes start at
/// float `ours`, and stand at `flat`, `flat + stride`, … in the flat layer.
#[inline(always)]
fn for_each_stretch(shape: &RecurrentShape, mut visit: impl FnMut(usize, usize, usize, usize)) {
    let (width, size) = (shape.width, shape.head_size());
    let mut ours = 0;
    let mut next = |flat, stride, len: usize| {
        visit(ours, flat, stride, len.min(LANES));
        ours += LANES;
    };
    for input in 0..2 {
        (0..width).step_by(LANES).for_each(|channel| next(input * width + channel, 1, width - channel));
    }
    let (keys, key_stride, value_stride) = match shape.memory {
        Memory::Sums => (3, width, 1),
        Memory::KeyByValue => (size, size, 1),
        Memory::ValueByKey => (size, 1, size),
    };
    for head in 0..shape.heads {
        let start = 2 * width + head * size * keys;
        for value in (0..size).step_by(LANES) {
            for key in 0..keys {
                next(start + key * key_stride + value * value_stride, value_stride, size - value);
            }
        }
    }
}
