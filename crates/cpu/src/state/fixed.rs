//! A fixed slot, and its translation to and from flat floats.

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::{FixedShape, Memory};

use super::{Page, Result};
use crate::isa::LANES;

/// RWKV-4's exponent before any token. It makes the empty sums weigh nothing.
const NO_EXPONENT: f32 = -1e30;

/// The earlier inputs and then the memory, in whole vectors.
///
/// The memory is cut into *strips* of 16 value channels, which the recurrences advance independently.
/// A strip has a vector for each key, `[head][strip][key]`, so that no recurrence sums across lanes.
#[derive(Clone)]
pub(crate) struct Fixed {
    shape: FixedShape,
    pub(super) page: Page,
}

/// The vector at which the memory starts.
fn memory_start(shape: &FixedShape) -> usize {
    shape.inputs * shape.width.div_ceil(LANES)
}

pub(super) fn lines(shape: &FixedShape) -> usize {
    let strips = shape.heads.saturating_mul(shape.values.div_ceil(LANES));
    strips.saturating_mul(shape.keys).saturating_add(memory_start(shape))
}

impl Fixed {
    /// The slot before any token.
    pub(super) fn new(shape: FixedShape) -> Result<Self> {
        let mut slot = Self { shape, page: Page::zeroed(lines(&shape))? };
        if shape.memory == Memory::Sums {
            for [_, _, exponents] in slot.memory_mut().as_chunks_mut().0 {
                exponents.fill(NO_EXPONENT);
            }
        }
        Ok(slot)
    }

    pub fn shape(&self) -> FixedShape {
        self.shape
    }

    /// The earlier inputs, each row padded to whole vectors.
    pub fn inputs_mut(&mut self) -> &mut [[f32; LANES]] {
        cast_slice_mut(&mut self.page.lines_mut()[..memory_start(&self.shape)])
    }

    /// One row of the earlier inputs.
    pub fn input_mut(&mut self, row: usize) -> &mut [f32] {
        let width = self.shape.width;
        &mut self.inputs_mut()[row * width.div_ceil(LANES)..].as_flattened_mut()[..width]
    }

    pub fn memory_mut(&mut self) -> &mut [[f32; LANES]] {
        cast_slice_mut(&mut self.page.lines_mut()[memory_start(&self.shape)..])
    }

    pub(super) fn import(&mut self, flat: &[f32]) {
        let ours: &mut [[f32; LANES]] = cast_slice_mut(self.page.lines_mut());
        for_each_vector(&self.shape, |index, from, stride, len| {
            let lanes = &mut ours[index];
            if len < LANES {
                (0..len).for_each(|lane| lanes[lane] = flat[from + lane * stride]);
            } else if stride == 1 {
                lanes.copy_from_slice(&flat[from..][..LANES]);
            } else {
                let flat = &flat[from..=from + (LANES - 1) * stride];
                *lanes = std::array::from_fn(|lane| flat[lane * stride]);
            }
        });
    }

    pub(super) fn export(&self, flat: &mut [f32]) {
        let ours: &[[f32; LANES]] = cast_slice(self.page.lines());
        for_each_vector(&self.shape, |index, to, stride, len| {
            let lanes = &ours[index];
            if len < LANES {
                (0..len).for_each(|lane| flat[to + lane * stride] = lanes[lane]);
            } else if stride == 1 {
                flat[to..][..LANES].copy_from_slice(lanes);
            } else {
                let flat = &mut flat[to..=to + (LANES - 1) * stride];
                (0..LANES).for_each(|lane| flat[lane * stride] = lanes[lane]);
            }
        });
    }
}

/// Calls `visit(index, flat, stride, len)` for each vector of a slot: its `len` real lanes stand at
/// `flat`, `flat + stride`, … in the flat form.
#[inline(always)]
fn for_each_vector(shape: &FixedShape, mut visit: impl FnMut(usize, usize, usize, usize)) {
    let &FixedShape { inputs, width, heads, keys, values, memory } = shape;
    let mut index = 0;
    let mut next = |flat, stride, len: usize| {
        visit(index, flat, stride, len.min(LANES));
        index += 1;
    };
    for input in 0..inputs {
        (0..width).step_by(LANES).for_each(|channel| next(input * width + channel, 1, width - channel));
    }
    let (key_stride, value_stride) = if memory == Memory::ValueByKey { (1, keys) } else { (values, 1) };
    for head in 0..heads {
        let start = inputs * width + head * keys * values;
        for value in (0..values).step_by(LANES) {
            for key in 0..keys {
                next(start + key * key_stride + value * value_stride, value_stride, values - value);
            }
        }
    }
}
