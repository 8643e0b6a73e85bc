//! Chooses the codes and factors that stand for some values.

mod extremes;
mod grid;
mod search;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::blocks::{Blocks, RUN};
use crate::{Coding, DType, Scales, rotated::Rotated};

/// Values that are searched together: one block of a K type, or eight of any other.
const TILE: usize = 256;

/// How a block's scale and minimum are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// From the block's extreme values, byte for byte as rwkv.cpp does. The K types search anyway.
    Extremes,
    /// By a search for the least squared error, in which large values may count for more.
    #[default]
    LeastError,
}

/// Stores `values` in `bytes` as little-endian `dtype`. In a rotated type they are one row.
///
/// Blocks are independent, so a tensor can be cut between threads at any block boundary. A block
/// with a value that is not finite, or too large for an `f16` scale, gets unspecified bytes.
///
/// # Panics
/// If `bytes` is not the size of `values.len()` values, or if `dtype` is only read.
pub fn quantize(dtype: DType, rounding: Rounding, values: &[f32], bytes: &mut [u8]) {
    assert!(has_quantizer(dtype), "{dtype} has no quantizer");
    assert_eq!(dtype.bytes_for(values.len()), Some(bytes.len()), "{} values of {dtype}", values.len());
    if let Some(rotated) = Rotated::of(dtype) {
        return rotated.quantize(values, bytes);
    }
    match dtype {
        DType::F32 => narrow(values, bytes, f32::to_le_bytes),
        DType::BF16 => narrow(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
        DType::F16 => {
            // Only the slice form of the conversion uses the CPU's vector instruction for it.
            let mut halves = [f16::ZERO; TILE];
            for (values, bytes) in values.chunks(TILE).zip(bytes.chunks_mut(2 * TILE)) {
                halves[..values.len()].convert_from_f32_slice(values);
                narrow(&halves, bytes, f16::to_le_bytes);
            }
        }
        _ => {
            let tile_bytes = TILE / dtype.block_len() * dtype.block_bytes();
            for (values, bytes) in values.chunks(TILE).zip(bytes.chunks_mut(tile_bytes)) {
                quantize_tile(dtype, rounding, values, bytes);
            }
        }
    }
}

/// Whether [`quantize`] makes `dtype`.
pub fn has_quantizer(dtype: DType) -> bool {
    DType::NAMED.contains(&dtype) || dtype.is_rotated() || dtype == DType::Q8_F32
}

fn narrow<T: Copy, const N: usize>(values: &[T], bytes: &mut [u8], write: impl Fn(T) -> [u8; N]) {
    for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = write(value);
    }
}

fn quantize_tile(dtype: DType, rounding: Rounding, values: &[f32], bytes: &mut [u8]) {
    let mut tile = [0.0; TILE];
    tile[..values.len()].copy_from_slice(values);
    let blocks = Blocks::of(dtype);
    let codes = Codes::of(blocks.coding);
    let runs = match (blocks.coding.scales, rounding) {
        (Scales::Nested, _) => search::nested_affine(&tile, codes),
        (Scales::NestedHalves, _) => search::nested_symmetric(&tile, codes),
        (_, Rounding::Extremes) => {
            std::array::from_fn(|i| extremes::run(blocks.coding, &tile.as_chunks().0[i]))
        }
        (_, Rounding::LeastError) => search::plain(&tile, blocks.coding),
    };
    bytes.fill(0);
    for (index, run) in runs[..values.len() / RUN].iter().enumerate() {
        blocks.write(run, bytes, index);
    }
}

/// The integers that a type multiplies its scale by.
#[derive(Clone, Copy)]
struct Codes {
    lowest: f32,
    highest: f32,
}

impl Codes {
    fn of(coding: Coding) -> Self {
        let zero = f32::from(coding.zero());
        // Not −128: ggml's x86 kernels take absolute values and flip signs within a byte.
        let lowest = larger(0.0 - zero, -127.0);
        Self { lowest, highest: ((1 << coding.bits) - 1) as f32 - zero }
    }

    fn has_minimum(self) -> bool {
        self.lowest == 0.0
    }

    /// The unsigned code that stands for zero.
    fn zero(self) -> u8 {
        if self.has_minimum() { 0 } else { self.highest as u8 + 1 }
    }

    /// The code closest to `steps`.
    #[inline(always)]
    fn nearest(self, steps: f32) -> f32 {
        round(smaller(larger(steps, self.lowest), self.highest))
    }
}

// `f32::round` is a library call on baseline x86-64, and `max`, `min` and `as u8` cost several
// instructions for their rules on NaN. These forms are one or two vector instructions.

/// At this size an `f32` has no fraction, and its low bits are the integer added to it.
const NO_FRACTION: f32 = 1.5 * (1 << 23) as f32;

/// The nearest integer, ties to even, for magnitudes under 2²².
#[inline(always)]
pub fn round(x: f32) -> f32 {
    (x + NO_FRACTION) - NO_FRACTION
}

/// The low byte of a whole number.
#[inline(always)]
pub fn low_byte(integer: f32) -> u8 {
    (integer + NO_FRACTION).to_bits() as u8
}

/// `b` if either is NaN.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// `b` if either is NaN.
#[inline(always)]
pub fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// `1 / x`, or 0 for 0.
#[inline(always)]
pub fn reciprocal(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { 1.0 / x }
}
