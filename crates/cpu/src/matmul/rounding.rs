//! Rounds a token's inputs to 8 bits, for a product with quantized weights.

use bytemuck::{Pod, Zeroable, cast};

use super::layout::{Codes, Meaning, QUADS};
use crate::{
    isa::{Floats, LANES, Simd},
    math::ROUNDER,
};

/// Runs in a chunk: few enough that their unpacked weights stay in the first-level cache.
pub(super) const CHUNK_RUNS: usize = 16;

/// One token's inputs for a chunk.
pub(super) type Inputs = [InputRun; CHUNK_RUNS];

/// What rounded inputs must know of the weights. Matrices that agree in it can share their inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Rounding {
    codes: Kind,
    /// Scales in a run of the weights.
    groups: usize,
    /// Whether the weights skip zeros, and so need [`InputRun::live`].
    marks_live: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Unsigned, with a middle code that stands for zero.
    Centred {
        zero: u8,
    },
    FromMinimum,
    Signed,
}

impl Rounding {
    pub fn of(layout: Codes, marks_live: bool) -> Self {
        let codes = match layout.meaning {
            Meaning::FromMinimum => Kind::FromMinimum,
            Meaning::Centred if layout.bits < 8 => Kind::Centred { zero: 1 << (layout.bits - 1) },
            Meaning::Centred | Meaning::Table => Kind::Signed,
        };
        Self { codes, groups: layout.scales.groups(), marks_live }
    }
}

/// 32 inputs, rounded to signed bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InputRun {
    pub quads: [i32; QUADS],
    pub scale: f32,
    /// For each group, the bits of its [`InputRun::total`] if the weights have a minimum, and otherwise
    /// its [`InputRun::start`]. A run of one group may have [`InputRun::live`] in the second.
    terms: [i32; 2],
}

impl InputRun {
    /// Rounds `values` to multiples of their largest magnitude over 127.
    #[inline(always)]
    pub fn new<S: Simd>(s: S, values: [S::Floats; 2], rounding: Rounding) -> Self {
        let [low, high] = values;
        let largest = low.max(high).max(s.zero() - low.min(high)).largest();
        // Below this, 127 / largest overflows; such a run counts as zero.
        let inverse = s.splat(if largest > 1e-36 { 127.0 / largest } else { 0.0 });
        let low = low * inverse + s.splat(ROUNDER) - s.splat(ROUNDER);
        let high = high * inverse + s.splat(ROUNDER) - s.splat(ROUNDER);
        let sum = (low + high).sum();
        // A maximum can pass over a NaN, and a byte cannot hold one. The sum has it, and the scale
        // takes it to every output.
        let scale = if sum.is_nan() { sum } else { largest * (1.0 / 127.0) };
        let bytes = [low.to_i8(), high.to_i8()];
        let terms = if rounding.groups == 2 {
            let first_sum = low.sum();
            [term(s, low, first_sum, scale, rounding), term(s, high, sum - first_sum, scale, rounding)]
        } else {
            let live = if rounding.marks_live { s.nonzero_bits(&cast(bytes)) } else { 0 };
            [term(s, low + high, sum, scale, rounding), live as i32]
        };
        Self { quads: cast(bytes), scale, terms }
    }

    /// Bit `i` is set if rounded input `i` is not zero.
    #[inline(always)]
    pub fn live(&self) -> u32 {
        self.terms[1] as u32
    }

    /// The sum of a group's rounded inputs, which multiplies a minimum.
    #[inline(always)]
    pub fn total(&self, group: usize) -> f32 {
        f32::from_bits(self.terms[group] as u32)
    }

    /// Where a group's integer sum starts, so that codes can stay unsigned:
    /// `Σ (code − zero) · input = −zero · Σ input + Σ code · input`.
    #[inline(always)]
    pub fn start(&self, group: usize) -> i32 {
        self.terms[group]
    }
}

/// The total or the start of a group, whose rounded `values` add up to `sum`.
#[inline(always)]
fn term<S: Simd>(s: S, values: S::Floats, sum: f32, scale: f32, rounding: Rounding) -> i32 {
    match rounding.codes {
        Kind::FromMinimum => (scale * sum).to_bits() as i32,
        Kind::Signed => start(S::SIGNED_OFFSET as f32, sum),
        // A run of four bits leaves room for the low short sum to take the whole start, which is quicker to find.
        Kind::Centred { zero: zero @ ..=8 } if S::SHORT_SUMS => start(zero.into(), sum) & 0xffff,
        Kind::Centred { zero } => centred_start(s, values, sum, zero),
    }
}

/// Where a series starts if `zero` is its middle code, and its rounded inputs add up to `values` lane by
/// lane, and to `sum` in all.
///
/// A [short sum](Simd::SHORT_SUMS) may wrap on its way, but must end within 16 bits. It does if each
/// starts from its own inputs' part, which centres its codes: 32 products of four bits, 16 of five or 8
/// of six reach 32,512.
#[inline(always)]
pub(super) fn centred_start<S: Simd>(s: S, values: S::Floats, sum: f32, zero: u8) -> i32 {
    const FIRST_PAIRS: [f32; LANES] = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
    if !S::SHORT_SUMS {
        return start(zero.into(), sum);
    }
    let first_pairs = (values * s.load(&FIRST_PAIRS)).sum();
    (start(zero.into(), sum - first_pairs) << 16) | (start(zero.into(), first_pairs) & 0xffff)
}

/// `−zero · sum`. This is quicker than a cast, which saturates.
#[inline(always)]
fn start(zero: f32, sum: f32) -> i32 {
    (ROUNDER - zero * sum).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}
