//! Puts runs into the bit layouts that [`crate::blocks::read_run`] describes and reads.

use crate::DType;
use crate::blocks::{RUN, Run, Scale};

/// Writes run `index` of `row`. Runs of a K type share bytes, so `row` must start as zeros.
pub fn write_run(dtype: DType, run: &Run, row: &mut [u8], index: usize) {
    let runs_per_block = dtype.block_len() / RUN;
    let block = &mut row[index / runs_per_block * dtype.block_bytes()..][..dtype.block_bytes()];
    let (part, end) = (index % runs_per_block, block.len());
    let codes = &run.codes;

    let scale_at = if dtype == DType::Q6_K { 208 } else { 0 };
    match run.scale {
        Scale::Half(scale) => block[scale_at..][..2].copy_from_slice(&scale.to_le_bytes()),
        Scale::Single(scale) => block[..4].copy_from_slice(&scale.to_le_bytes()),
    }
    if run.zero == 0 {
        block[2..4].copy_from_slice(&run.min.to_le_bytes());
    }
    match dtype {
        DType::Q4_0 | DType::Q4_1 => nibbles(&mut block[end - 16..], codes),
        DType::Q5_0 | DType::Q5_1 => {
            fifth_bits(&mut block[end - 20..], codes);
            nibbles(&mut block[end - 16..], codes);
        }
        DType::Q8_0 | DType::Q8_F32 => merge(&mut block[end - RUN..], codes, |code| code ^ 0x80),
        DType::Q4_K | DType::Q5_K => {
            six_bit_pair(&mut block[4..16], part, run.sub_scales[0] as u8, run.sub_min.unsigned_abs());
            if dtype == DType::Q5_K {
                merge(&mut block[16..], codes, |code| (code >> 4) << part);
            }
            merge(&mut block[end - 128 + part / 2 * RUN..], codes, |code| (code & 15) << (part % 2 * 4));
        }
        DType::Q6_K => {
            let (half, quarter) = (part / 4, part % 4);
            merge(&mut block[half * 64 + quarter % 2 * RUN..], codes, |code| {
                (code & 15) << (quarter / 2 * 4)
            });
            merge(&mut block[128 + half * RUN..], codes, |code| (code >> 4) << (quarter * 2));
            block[192 + part * 2..][..2].copy_from_slice(&run.sub_scales.map(|sub| sub as u8));
        }
        DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} has no runs"),
    }
}

#[inline(always)]
fn merge(bytes: &mut [u8], codes: &[u8], bits: impl Fn(u8) -> u8) {
    for (byte, &code) in bytes[..codes.len()].iter_mut().zip(codes) {
        *byte |= bits(code);
    }
}

fn nibbles(bytes: &mut [u8], codes: &[u8; RUN]) {
    merge(bytes, &codes[..16], |code| code & 15);
    merge(bytes, &codes[16..], |code| code << 4);
}

fn fifth_bits(bytes: &mut [u8], codes: &[u8; RUN]) {
    for (byte, &eight) in bytes.iter_mut().zip(codes.as_chunks().0) {
        // The product moves the low bit of byte j to bit 56 + j.
        let bits = (u64::from_le_bytes(eight) >> 4) & 0x0101_0101_0101_0101;
        *byte = (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
}

fn six_bit_pair(packed: &mut [u8], part: usize, scale: u8, min: u8) {
    if part < 4 {
        packed[part] |= scale;
        packed[part + 4] |= min;
    } else {
        packed[part + 4] = (scale & 15) | (min << 4);
        packed[part - 4] |= (scale >> 4) << 6;
        packed[part] |= (min >> 4) << 6;
    }
}
