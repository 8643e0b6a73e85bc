//! Writes the stored form of every weight type: the inverse of [`crate::blocks`].

mod extremes;
mod grid;
mod layout;
mod search;

use half::{bf16, f16, slice::HalfFloatSliceExt};

pub use self::layout::write_run;
use crate::DType;
use crate::blocks::RUN;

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

/// Stores `values` in `bytes` as little-endian `dtype`.
///
/// Blocks are independent, so a tensor can be cut between threads at any block boundary. A block
/// with a value that is not finite, or too large for an `f16` scale, gets unspecified bytes.
///
/// # Panics
/// If `bytes` is not the size of `values.len()` values.
pub fn quantize(dtype: DType, rounding: Rounding, values: &[f32], bytes: &mut [u8]) {
    assert_eq!(dtype.bytes_for(values.len()), Some(bytes.len()), "{} values of {dtype}", values.len());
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

fn narrow<T: Copy, const N: usize>(values: &[T], bytes: &mut [u8], write: impl Fn(T) -> [u8; N]) {
    for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = write(value);
    }
}

fn quantize_tile(dtype: DType, rounding: Rounding, values: &[f32], bytes: &mut [u8]) {
    let mut tile = [0.0; TILE];
    tile[..values.len()].copy_from_slice(values);
    let codes = Codes::of(dtype);
    let runs = match (dtype, rounding) {
        (DType::Q4_K | DType::Q5_K, _) => search::nested_affine(&tile, codes),
        (DType::Q6_K, _) => search::nested_symmetric(&tile, codes),
        (_, Rounding::Extremes) => std::array::from_fn(|i| extremes::run(dtype, &tile.as_chunks().0[i])),
        (_, Rounding::LeastError) => search::plain(&tile, dtype),
    };
    bytes.fill(0);
    for (index, run) in runs[..values.len() / RUN].iter().enumerate() {
        write_run(dtype, run, bytes, index);
    }
}

/// The integers that a type multiplies its scale by.
#[derive(Clone, Copy)]
struct Codes {
    lowest: f32,
    highest: f32,
}

impl Codes {
    fn of(dtype: DType) -> Self {
        let (lowest, highest) = match dtype {
            DType::Q4_0 => (-8.0, 7.0),
            DType::Q5_0 => (-16.0, 15.0),
            DType::Q6_K => (-32.0, 31.0),
            DType::Q4_1 | DType::Q4_K => (0.0, 15.0),
            DType::Q5_1 | DType::Q5_K => (0.0, 31.0),
            // Not −128: ggml's x86 kernels take absolute values and flip signs within a byte.
            DType::Q8_0 | DType::Q8_F32 => (-127.0, 127.0),
            DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} has no codes"),
        };
        Self { lowest, highest }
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
fn round(x: f32) -> f32 {
    (x + NO_FRACTION) - NO_FRACTION
}

#[inline(always)]
fn low_byte(integer: f32) -> u8 {
    (integer + NO_FRACTION).to_bits() as u8
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn reciprocal(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { 1.0 / x }
}
