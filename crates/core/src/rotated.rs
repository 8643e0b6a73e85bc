//! The stored form of Redpoll's own weight types: R4, R5 and R8.
//!
//! A row is [rotated](rotate) before it is rounded, and so is every input that it multiplies, which
//! leaves their product as it was. Rotated values have no outliers. So one float scale serves a chunk
//! of 1,024, and everything below it is integers:
//!
//! ```text
//! rotated[i] = scale[i / 1024] · sub_scale[i / 64] · (code[i] − middle code)
//! ```
//!
//! A code times its sub-scale fits a signed byte, so a product needs no float step inside.
//! `docs/quantization.md` has the bytes of a row. Files hold them, so none of this may change.

mod rotation;

use std::ops::RangeInclusive;

pub use self::rotation::{CHUNK, SIGNS, rotate, unrotate, windows};
use crate::{
    DType, Descriptor,
    quantize::{larger, low_byte, reciprocal, round, smaller},
};

/// Values that share a sub-scale.
pub const GROUP: usize = 64;
/// Groups in a whole chunk.
pub const CHUNK_GROUPS: usize = CHUNK / GROUP;

/// A chunk starts with its `f32` scale.
pub(crate) const SCALE_BYTES: usize = size_of::<f32>();

/// [`GROUP`] consecutive values of a rotated row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    /// Unsigned codes.
    pub codes: [u8; GROUP],
    /// Always 1 with codes of 8 bits.
    pub sub_scale: i8,
}

/// The rows of one rotated type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotated {
    /// Bits in a code: 4, 5 or 8.
    pub bits: usize,
}

impl Rotated {
    /// `None` for every other kind of type.
    pub const fn of(dtype: DType) -> Option<Self> {
        Descriptor::of(dtype).rotated
    }

    #[inline(always)]
    pub(crate) const fn group_bytes(self) -> usize {
        GROUP * self.bits / 8 + (self.bits < 8) as usize
    }

    /// The code that stands for zero.
    #[inline(always)]
    pub const fn zero(self) -> u8 {
        1 << (self.bits - 1)
    }

    /// The sub-scales whose product with every level fits a signed byte.
    #[inline(always)]
    pub const fn sub_scales(self) -> RangeInclusive<i8> {
        let most = (128 / self.zero() as i32) as i8;
        if self.bits == 8 { 1..=1 } else { 1 - most..=most }
    }

    /// Where group `index` starts in a row.
    #[inline(always)]
    const fn group_start(self, index: usize) -> usize {
        (index / CHUNK_GROUPS + 1) * SCALE_BYTES + index * self.group_bytes()
    }

    /// The scale of a `chunk` of a stored `row`.
    pub fn scale(self, row: &[u8], chunk: usize) -> f32 {
        f32::from_le_bytes(row[self.group_start(chunk * CHUNK_GROUPS) - SCALE_BYTES..].as_chunks().0[0])
    }

    /// Sets the scale of a `chunk` of a stored `row`.
    pub fn set_scale(self, row: &mut [u8], chunk: usize, scale: f32) {
        row[self.group_start(chunk * CHUNK_GROUPS) - SCALE_BYTES..].as_chunks_mut().0[0] =
            scale.to_le_bytes();
    }

    /// Reads group `index` of `row`.
    #[inline(always)]
    pub fn read(self, row: &[u8], index: usize) -> Group {
        let bytes = &row[self.group_start(index)..][..self.group_bytes()];
        let mut codes = [0; GROUP];
        if self.bits == 8 {
            codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte ^ 0x80);
            return Group { codes, sub_scale: 1 };
        }
        // Eight codes at a time, since loading waits for this.
        const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
        let word = |index: usize| u64::from_le_bytes(bytes[1..].as_chunks().0[index]);
        let fifth_bits = if self.bits == 5 { word(4) } else { 0 };
        for (eight, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
            let low_bits = (word(eight % 4) >> (eight / 4 * 4)) & (15 * EACH_BYTE);
            *codes = (low_bits | (((fifth_bits >> eight) & EACH_BYTE) << 4)).to_le_bytes();
        }
        Group { codes, sub_scale: bytes[0] as i8 }
    }

    /// Writes group `index` of `row`.
    #[inline]
    pub fn write(self, group: &Group, row: &mut [u8], index: usize) {
        let bytes = &mut row[self.group_start(index)..][..self.group_bytes()];
        if self.bits == 8 {
            return bytes.iter_mut().zip(group.codes).for_each(|(byte, code)| *byte = code ^ 0x80);
        }
        bytes[0] = group.sub_scale as u8;
        let (nibbles, fifth_bits) = bytes[1..].split_at_mut(GROUP / 2);
        for (i, byte) in nibbles.iter_mut().enumerate() {
            *byte = (group.codes[i] & 15) | (group.codes[i + GROUP / 2] << 4);
        }
        fifth_bits.fill(0);
        for (bit, codes) in group.codes.as_chunks::<8>().0.iter().enumerate() {
            fifth_bits.iter_mut().zip(codes).for_each(|(byte, code)| *byte |= (code >> 4) << bit);
        }
    }

    /// The rotated values of a `group` whose chunk has `scale`.
    #[inline]
    pub fn values(self, group: &Group, scale: f32) -> [f32; GROUP] {
        let step = scale * f32::from(group.sub_scale);
        group.codes.map(|code| step * (f32::from(code) - f32::from(self.zero())))
    }

    /// The scale at which the largest sub-scale just reaches all the `rotated` values of a chunk.
    pub fn reaching_scale(self, rotated: &[f32]) -> f32 {
        let most = -f32::from(*self.sub_scales().start()) * f32::from(self.zero());
        largest(rotated) * (1.0 / if self.bits == 8 { 127.0 } else { most })
    }

    /// Expands one stored `row`, and undoes its rotation.
    pub(crate) fn dequantize(self, row: &[u8], values: &mut [f32]) {
        for (index, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
            *values = self.values(&self.read(row, index), self.scale(row, index / CHUNK_GROUPS));
        }
        unrotate(values);
    }

    /// Rotates one row of `values`, and rounds each to its nearest level.
    pub(crate) fn quantize(self, values: &[f32], row: &mut [u8]) {
        let mut rotated = values.to_vec();
        rotate(&mut rotated);
        for (chunk, values) in rotated.chunks(CHUNK).enumerate() {
            let scale = self.reaching_scale(values);
            self.set_scale(row, chunk, scale);
            for (index, values) in values.as_chunks().0.iter().enumerate() {
                self.write(&self.nearest(values, scale), row, chunk * CHUNK_GROUPS + index);
            }
        }
    }

    fn nearest(self, values: &[f32; GROUP], scale: f32) -> Group {
        let sub_scale = if self.bits == 8 { 1 } else { self.reaching_sub_scale(values, scale) };
        let inverse = reciprocal(scale * f32::from(sub_scale));
        let zero = f32::from(self.zero());
        let mut codes = [0; GROUP];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = low_byte(round(smaller(larger(value * inverse, -zero), zero - 1.0)) + zero);
        }
        Group { codes, sub_scale }
    }

    /// The sub-scale that puts the extreme of `values` near the lowest level, which is the largest.
    fn reaching_sub_scale(self, values: &[f32; GROUP], scale: f32) -> i8 {
        let extreme = values.iter().fold(0.0f32, |kept, &x| if x.abs() > kept.abs() { x } else { kept });
        let exact = -extreme * reciprocal(scale * f32::from(self.zero()));
        let allowed = self.sub_scales();
        (larger(round(exact.abs()), 1.0).copysign(exact) as i8).clamp(*allowed.start(), *allowed.end())
    }
}

/// The largest magnitude among whole groups of `values`. Eight lanes let the compiler use vectors.
fn largest(values: &[f32]) -> f32 {
    let mut lanes = [0.0; 8];
    for eight in values.as_chunks::<8>().0 {
        lanes = std::array::from_fn(|lane| larger(eight[lane].abs(), lanes[lane]));
    }
    lanes.into_iter().fold(0.0, larger)
}
