//! Reads the stored form of every weight type.
//!
//! Each quantized type is a sequence of [`Run`]s of 32 values. Back ends repack those, so the bit
//! layouts of the files are known only here and in the quantizers.

use half::{bf16, f16};

use crate::DType;

/// Values in a [`Run`].
pub const RUN: usize = 32;

/// 32 consecutive values of a quantized row:
/// `value[i] = scale · sub_scales[i / 16] · (codes[i] − zero) + min · sub_min`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    /// Unsigned codes.
    pub codes: [u8; RUN],
    /// The code that stands for zero.
    pub zero: u8,
    /// The block's scale, as the bits that the file holds.
    pub scale: Scale,
    /// Integer factors of the scale for each half of the run; 1 outside the K types.
    pub sub_scales: [i8; 2],
    /// The block's offset; 0 in the symmetric types.
    pub min: f16,
    /// An integer factor of the offset; 1 outside the K types.
    pub sub_min: i8,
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
    /// The values that the run stands for.
    pub fn values(&self) -> [f32; RUN] {
        let scale = match self.scale {
            Scale::Half(scale) => scale.to_f32(),
            Scale::Single(scale) => scale,
        };
        let scales = self.sub_scales.map(|sub| scale * f32::from(sub));
        let min = self.min.to_f32() * f32::from(self.sub_min);
        std::array::from_fn(|i| scales[i / 16] * (f32::from(self.codes[i]) - f32::from(self.zero)) + min)
    }
}

/// Reads run `index` of `row`, which holds whole blocks of a quantized `dtype`.
///
/// # Panics
/// If `dtype` is a float type or the run lies outside `row`.
#[inline(always)]
pub fn read_run(dtype: DType, row: &[u8], index: usize) -> Run {
    let runs_per_block = dtype.block_len() / RUN;
    let block = &row[index / runs_per_block * dtype.block_bytes()..][..dtype.block_bytes()];
    let part = index % runs_per_block;
    let half_at = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]);
    let plain = |codes, zero, min| Run {
        codes,
        zero,
        scale: Scale::Half(half_at(0)),
        sub_scales: [1; 2],
        min,
        sub_min: 1,
    };
    match dtype {
        DType::Q4_0 => plain(nibbles(&block[2..]), 8, f16::ZERO),
        DType::Q4_1 => plain(nibbles(&block[4..]), 0, half_at(2)),
        DType::Q5_0 => plain(five_bit_codes(&block[2..]), 16, f16::ZERO),
        DType::Q5_1 => plain(five_bit_codes(&block[4..]), 0, half_at(2)),
        DType::Q8_0 => plain(signed_bytes(&block[2..]), 128, f16::ZERO),
        DType::Q8_F32 => {
            let scale = Scale::Single(f32::from_le_bytes([block[0], block[1], block[2], block[3]]));
            Run { scale, ..plain(signed_bytes(&block[4..]), 128, f16::ZERO) }
        }
        DType::Q4_K | DType::Q5_K => {
            // d, dmin, 12 bytes of sub-scales, [32 bytes of fifth bits,] 128 bytes of nibbles.
            let mut codes = [0; RUN];
            add_bits(&mut codes, &block[block.len() - 128 + part / 2 * RUN..], part % 2 * 4, 4, 0);
            if dtype == DType::Q5_K {
                add_bits(&mut codes, &block[16..], part, 1, 4);
            }
            let (sub_scale, sub_min) = six_bit_pair(&block[4..16], part);
            Run { sub_scales: [sub_scale; 2], sub_min: -sub_min, ..plain(codes, 0, half_at(2)) }
        }
        DType::Q6_K => {
            // 128 bytes of nibbles, 64 of bit pairs, 16 sub-scales, d; in two halves of 128 values.
            let (half, quarter) = (part / 4, part % 4);
            let mut codes = [0; RUN];
            add_bits(&mut codes, &block[half * 64 + quarter % 2 * RUN..], quarter / 2 * 4, 4, 0);
            add_bits(&mut codes, &block[128 + half * RUN..], quarter * 2, 2, 4);
            let sub_scales = [block[192 + part * 2] as i8, block[193 + part * 2] as i8];
            Run { scale: Scale::Half(half_at(208)), sub_scales, ..plain(codes, 32, f16::ZERO) }
        }
        DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} has no runs"),
    }
}

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// Moves the `len` bits at `from` in each of `bytes` to bit `to` of its code, eight bytes at a time.
#[inline(always)]
fn add_bits(codes: &mut [u8; RUN], bytes: &[u8], from: usize, len: usize, to: usize) {
    for (codes, bytes) in codes.as_chunks_mut().0.iter_mut().zip(bytes[..RUN].as_chunks().0) {
        let bits = (u64::from_le_bytes(*bytes) >> from) & (EACH_BYTE * ((1 << len) - 1));
        *codes = (u64::from_le_bytes(*codes) | (bits << to)).to_le_bytes();
    }
}

/// Byte `j` holds value `j` in its low nibble and value `j + 16` in its high one.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; RUN] {
    let mut codes = [0; RUN];
    for (j, byte) in bytes[..16].iter().enumerate() {
        (codes[j], codes[j + 16]) = (byte & 15, byte >> 4);
    }
    codes
}

/// A `u32` whose bit `j` is the fifth bit of value `j`, then the nibbles.
#[inline(always)]
fn five_bit_codes(bytes: &[u8]) -> [u8; RUN] {
    let mut codes = nibbles(&bytes[4..]);
    for (eight, &bits) in codes.as_chunks_mut::<8>().0.iter_mut().zip(&bytes[..4]) {
        // Byte j keeps bit j; adding 127 carries any set bit up to bit 7.
        let picked = (u64::from(bits) * EACH_BYTE) & 0x8040_2010_0804_0201;
        let fifth = ((picked + 127 * EACH_BYTE) >> 3) & (16 * EACH_BYTE);
        *eight = (u64::from_le_bytes(*eight) | fifth).to_le_bytes();
    }
    codes
}

#[inline(always)]
fn signed_bytes(bytes: &[u8]) -> [u8; RUN] {
    let bytes = &bytes[..RUN];
    std::array::from_fn(|i| bytes[i] ^ 0x80)
}

/// The first four scales and minimums are the low 6 bits of bytes 0–3 and 4–7. The last four have
/// their low nibbles in bytes 8–11 and their top two bits in the spare bits of bytes 0–7.
#[inline(always)]
fn six_bit_pair(packed: &[u8], part: usize) -> (i8, i8) {
    let (scale, min) = if part < 4 {
        (packed[part] & 63, packed[part + 4] & 63)
    } else {
        let low = packed[part + 4];
        ((low & 15) | ((packed[part - 4] >> 6) << 4), (low >> 4) | ((packed[part] >> 6) << 4))
    };
    (scale as i8, min as i8)
}

/// Expands little-endian `bytes` of `dtype` into `values`.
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
    match dtype {
        DType::F32 => widen(bytes, values, f32::from_le_bytes),
        DType::F16 => widen(bytes, values, |bytes| half_to_single(u16::from_le_bytes(bytes))),
        DType::BF16 => widen(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => {
            for (index, run) in values.as_chunks_mut().0.iter_mut().enumerate() {
                *run = read_run(dtype, bytes, index).values();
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
