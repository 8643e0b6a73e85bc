//! Reads and writes the stored form of the weight types, apart from the [rotated](crate::rotated) ones.
//!
//! A row of a quantized type is a sequence of [`Run`]s of 32 values. Quantizers make runs and back ends
//! repack them, so the bit layouts of the files are known only to each type's [`Descriptor`].

pub(crate) mod fields;

use half::{bf16, f16};

use crate::{Coding, DType, Descriptor, rotated::Rotated};

/// Values in a [`Run`].
pub const RUN: usize = 32;

/// 32 consecutive values of a quantized row. With the type's [`Coding`],
/// `value[i] = scale · unit · sub_scales[i / 16] · level(codes[i]) + min · sub_mins[i / 16]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    /// Unsigned codes.
    pub codes: [u8; RUN],
    /// The block's scale, as the bits that the file holds.
    pub scale: Scale,
    /// Integer factors of the scale for each half of the run; 1 unless the scales are nested.
    pub sub_scales: [i8; 2],
    /// The block's offset; 0 in the types that have none.
    pub min: f16,
    /// Integer factors of the offset for each half of the run; 1 unless the scales are nested.
    pub sub_mins: [i8; 2],
}

/// A block's scale in its stored precision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    /// Every type from ggml.
    Half(f16),
    /// [`DType::Q8_F32`].
    Single(f32),
}

impl Run {
    /// A run of zeros, whose fields are right for a type that lacks them.
    pub const ZERO: Self = Self {
        codes: [0; RUN],
        scale: Scale::Half(f16::ZERO),
        sub_scales: [1; 2],
        min: f16::ZERO,
        sub_mins: [1; 2],
    };

    /// The values that the run stands for.
    pub fn values(&self, coding: Coding) -> [f32; RUN] {
        let scale = match self.scale {
            Scale::Half(scale) => scale.to_f32(),
            Scale::Single(scale) => scale,
        };
        let scales = self.sub_scales.map(|sub| scale * coding.unit() * f32::from(sub));
        let mins = self.sub_mins.map(|sub| self.min.to_f32() * f32::from(sub));
        let levels = coding.levels_of(self.codes);
        std::array::from_fn(|i| scales[i / 16] * f32::from(levels[i]) + mins[i / 16])
    }
}

/// The blocks of one quantized type.
#[derive(Clone, Copy)]
pub struct Blocks {
    /// What their runs mean.
    pub coding: Coding,
    pub(crate) bytes: usize,
    /// These two take the bytes from a block's start on, and the index of a run in its row.
    pub(crate) read: fn(&[u8], usize) -> Run,
    pub(crate) write: fn(&Run, &mut [u8], usize),
}

impl Blocks {
    /// # Panics
    /// If `dtype` is a float type or a rotated one.
    pub const fn of(dtype: DType) -> Self {
        Descriptor::of(dtype).blocks.expect("the type is made of runs")
    }

    /// Reads run `index` of `row`, which holds whole blocks.
    #[inline]
    pub fn read(&self, row: &[u8], index: usize) -> Run {
        (self.read)(&row[self.block_start(index)..], index)
    }

    /// Writes run `index` of `row`. The runs of a block share bytes, so `row` must start as zeros.
    #[inline]
    pub fn write(&self, run: &Run, row: &mut [u8], index: usize) {
        (self.write)(run, &mut row[self.block_start(index)..], index);
    }

    #[inline]
    fn block_start(&self, run: usize) -> usize {
        // A shift, because a division would cost as much as reading the run.
        (run >> self.coding.scales.block_runs().ilog2()) * self.bytes
    }
}

/// Multiplies the scales and minimums in `bytes` of a quantized `dtype`, and so every value, by `factor`.
/// That is exact for a power of two. Returns false, part of the way through, if one of them overflows.
#[must_use]
pub fn multiply(dtype: DType, bytes: &mut [u8], factor: f32) -> bool {
    let blocks = Blocks::of(dtype);
    let times = |half: f16| f16::from_f32(half.to_f32() * factor);
    let mut before = vec![0; blocks.bytes];
    for block in bytes.chunks_exact_mut(blocks.bytes) {
        before.copy_from_slice(block);
        block.fill(0);
        for part in 0..blocks.coding.scales.block_runs() {
            let mut run = blocks.read(&before, part);
            run.min = times(run.min);
            run.scale = match run.scale {
                Scale::Half(scale) if times(scale).is_finite() => Scale::Half(times(scale)),
                Scale::Single(scale) if (scale * factor).is_finite() => Scale::Single(scale * factor),
                _ => return false,
            };
            if !run.min.is_finite() {
                return false;
            }
            blocks.write(&run, block, part);
        }
    }
    true
}

/// Expands little-endian `bytes` of `dtype` into `values`, which in a rotated type are one row.
///
/// # Panics
/// If `bytes` is not the size of `values.len()` values.
pub fn dequantize(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    assert_eq!(dtype.bytes_for(values.len()), Some(bytes.len()), "{} values of {dtype}", values.len());
    fn widen<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
        for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = read(*bytes);
        }
    }
    if let Some(rotated) = Rotated::of(dtype) {
        return rotated.dequantize(bytes, values);
    }
    match dtype {
        DType::F32 => widen(bytes, values, f32::from_le_bytes),
        DType::F16 => widen(bytes, values, |bytes| half_to_single(u16::from_le_bytes(bytes))),
        DType::BF16 => widen(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => {
            let blocks = Blocks::of(dtype);
            for (index, run) in values.as_chunks_mut().0.iter_mut().enumerate() {
                *run = blocks.read(bytes, index).values(blocks.coding);
            }
        }
    }
}

/// Widens the bits of an `f16` without a branch, so that loops over it vectorise on any CPU.
#[inline(always)]
pub fn half_to_single(bits: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
    let magnitude = u32::from(bits & 0x7fff) << 13;
    let wide = match magnitude >> 23 {
        0 => (f32::from_bits(magnitude + REBIAS + (1 << 23)) - SMALLEST_NORMAL).to_bits(),
        31 => magnitude + 2 * REBIAS,
        _ => magnitude + REBIAS,
    };
    f32::from_bits(wide | (u32::from(bits & 0x8000) << 16))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, expected) = (half_to_single(bits), f16::from_bits(bits).to_f32());
            assert!(
                ours.to_bits() == expected.to_bits() || (ours.is_nan() && expected.is_nan()),
                "{bits:#x}"
            );
        }
    }
}
