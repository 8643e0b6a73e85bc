//! The product of 32 columns of quantized weights: exact integer sums over each group, then one float step.

use bytemuck::{Pod, Zeroable};

use super::{
    layout::{Codes, F16_SCALES, F32_SCALES, QUADS, SUB_SCALES},
    tile::{Sums, passes},
};
use crate::{
    isa::{Floats, LANES, Simd},
    math::ROUNDER,
    memory::Line,
};

/// Runs in a chunk: few enough that their unpacked weights stay in the first-level cache.
pub(super) const CHUNK_RUNS: usize = 16;

/// One token's inputs for a chunk.
pub(super) type Inputs = [InputRun; CHUNK_RUNS];

/// 32 inputs, rounded to signed bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InputRun {
    quads: [i32; QUADS],
    scale: f32,
    /// The sum of the rounded inputs, which multiplies a minimum.
    total: f32,
    /// Each group's [`start`], which lets codes stay unsigned.
    starts: [i32; 2],
}

impl InputRun {
    /// Rounds `values` to multiples of their largest magnitude over 127, for weights in `layout`.
    #[inline(always)]
    pub fn new<S: Simd>(s: S, values: [S::Floats; 2], layout: Codes) -> Self {
        let [low, high] = values;
        let largest = low.max(high).max(s.zero() - low.min(high)).largest();
        // Below this, 127 / largest overflows; such a run counts as zero.
        let inverse = s.splat(if largest > 1e-36 { 127.0 / largest } else { 0.0 });
        let low = low * inverse + s.splat(ROUNDER) - s.splat(ROUNDER);
        let high = high * inverse + s.splat(ROUNDER) - s.splat(ROUNDER);
        let (scale, sum) = (largest * (1.0 / 127.0), (low + high).sum());
        let starts = if layout.groups() == 2 {
            let first_sum = low.sum();
            [start(s, low, first_sum, layout), start(s, high, sum - first_sum, layout)]
        } else {
            [start(s, low + high, sum, layout), 0]
        };
        Self { quads: bytemuck::cast([low.to_i8(), high.to_i8()]), scale, total: scale * sum, starts }
    }
}

/// Where the sum of a group starts: `−zero` times the `sum` of its rounded `values`.
///
/// A [short sum](Simd::SHORT_SUMS) may wrap on its way, but must end within 16 bits. It does if each
/// starts from its own inputs' part, which centres its codes: 16 products of five bits, or 8 of six, reach
/// 32,512. Four bits leave room for the low sum to take the whole start, which is quicker to find.
#[inline(always)]
fn start<S: Simd>(s: S, values: S::Floats, sum: f32, layout: Codes) -> i32 {
    const FIRST_PAIRS: [f32; LANES] = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
    let zero = if layout.bits == 8 { S::SIGNED_OFFSET } else { layout.zero() } as f32;
    // Quicker than a cast, which saturates.
    let part = |sum: f32| (ROUNDER - zero * sum).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    if !S::SHORT_SUMS || layout.bits == 8 || layout.min {
        part(sum)
    } else if layout.bits == 4 {
        part(sum) & 0xffff
    } else {
        let first_pairs = (values * s.load(&FIRST_PAIRS)).sum();
        (part(sum - first_pairs) << 16) | (part(first_pairs) & 0xffff)
    }
}

/// 32 columns of a panel, in some form that yields one code to a byte.
pub(super) trait Run: Copy {
    const LAYOUT: Codes;

    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints;
    /// Factor 0 is the scale. Factor 1 is the minimum or the second group's scale, if there is one.
    fn factor<S: Simd>(self, s: S, factor: usize, half: usize) -> S::Floats;
}

/// A run as the matrix holds it.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a, const BITS: usize, const MIN: bool, const SCALES: u8> {
    /// Of the run's block.
    header: &'a [Line],
    lines: &'a [Line],
}

impl<'a, const BITS: usize, const MIN: bool, const SCALES: u8> Packed<'a, BITS, MIN, SCALES> {
    /// Run `index` of `panel`.
    #[inline(always)]
    pub fn of(panel: &'a [Line], index: usize) -> Self {
        let block = &panel[Self::LAYOUT.lines(index)..];
        Self {
            header: &block[..Self::LAYOUT.header_lines()],
            lines: &block[Self::LAYOUT.run_start(index)..][..Self::LAYOUT.run_lines()],
        }
    }
}

impl<const BITS: usize, const MIN: bool, const SCALES: u8> Run for Packed<'_, BITS, MIN, SCALES> {
    const LAYOUT: Codes = Codes { bits: BITS, min: MIN, scales: SCALES };

    #[inline(always)]
    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints {
        let lines = &self.lines[Self::LAYOUT.sub_scale_lines()..];
        let [(low_line, low_from, _), (high_line, high_from, high_len)] = Self::LAYOUT.fields(quad, half);
        let bytes = s.load_bytes(&lines[low_line].0);
        match BITS {
            8 => bytes,
            4 => s.bit_field(bytes, low_from, 4, 0),
            _ => {
                let high = s.bit_field(s.load_bytes(&lines[high_line].0), high_from, high_len, 4);
                s.or(s.bit_field(bytes, low_from, 4, 0), high)
            }
        }
    }

    #[inline(always)]
    fn factor<S: Simd>(self, s: S, factor: usize, half: usize) -> S::Floats {
        if SCALES == F32_SCALES {
            return s.load(self.header[half].part(0));
        }
        let of_block = s.load_f16(self.header[if MIN { factor } else { 0 }].part(half));
        if SCALES == SUB_SCALES {
            of_block * s.load_i8(self.lines[0].part(2 * factor + half))
        } else {
            of_block
        }
    }
}

/// One run of a panel with a byte for each code and `f32` factors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct UnpackedRun {
    codes: [[Line; QUADS]; 2],
    factors: [[[f32; LANES]; 2]; 2],
}

/// An [`UnpackedRun`] whose type is known.
#[derive(Clone, Copy)]
pub(super) struct Unpacked<'a, const BITS: usize, const MIN: bool>(pub &'a UnpackedRun);

impl<const BITS: usize, const MIN: bool> Run for Unpacked<'_, BITS, MIN> {
    const LAYOUT: Codes = Codes { bits: BITS, min: MIN, scales: F16_SCALES };

    #[inline(always)]
    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints {
        s.load_bytes(&self.0.codes[half][quad].0)
    }

    #[inline(always)]
    fn factor<S: Simd>(self, s: S, factor: usize, half: usize) -> S::Floats {
        s.load(&self.0.factors[half][factor])
    }
}

/// Repeats `$body` for each quad, so that everything that depends on the quad is a constant.
macro_rules! for_each_quad {
    ($quad:ident => $body:block) => { for_each_quad!(@ $quad, $body, 0 1 2 3 4 5 6 7) };
    (@ $quad:ident, $body:block, $($index:literal)*) => {$({
        let $quad: usize = $index;
        $body
    })*};
}

impl UnpackedRun {
    #[inline(always)]
    pub fn fill<S: Simd, W: Run>(&mut self, s: S, run: W) {
        for half in 0..2 {
            for_each_quad!(quad => {
                self.codes[half][quad].0 = s.to_bytes(run.codes(s, quad, half));
            });
            for factor in 0..W::LAYOUT.groups() + W::LAYOUT.min as usize {
                self.factors[half][factor] = run.factor(s, factor, half).to_array();
            }
        }
    }
}

/// Adds to each token's `sums` the product of `run` with run `index` of its `inputs`.
#[inline(always)]
pub(super) fn multiply_run<S: Simd, W: Run, const T: usize>(
    s: S,
    run: W,
    inputs: (&[Inputs; T], usize),
    sums: &mut [Sums; T],
) {
    if const { passes::<S>(T) == 1 } {
        multiply_halves::<S, W, 2, T>(s, (run, 0), inputs, sums);
    } else {
        // A pass over a whole chunk for each half was up to 10% slower on Zen 3.
        multiply_halves::<S, W, 1, T>(s, (run, 0), inputs, sums);
        multiply_halves::<S, W, 1, T>(s, (run, 1), inputs, sums);
    }
}

/// [`multiply_run`] for `H` halves of the panel, from `first_half` on.
#[inline(always)]
fn multiply_halves<S: Simd, W: Run, const H: usize, const T: usize>(
    s: S,
    (run, first_half): (W, usize),
    (inputs, index): (&[Inputs; T], usize),
    sums: &mut [Sums; T],
) {
    let group_quads = const { QUADS / W::LAYOUT.groups() };
    // Codes with a minimum have no `start` to centre them, so five bits would overflow a short sum.
    let is_halved = const { S::SHORT_SUMS && W::LAYOUT.min && W::LAYOUT.bits == 5 };
    let series_quads = if is_halved { group_quads / 2 } else { group_quads };
    macro_rules! each {
        ($token:ident, $h:ident => $body:expr) => {
            for $token in 0..T {
                for $h in 0..H {
                    $body;
                }
            }
        };
    }
    let (mut whole, mut series) = ([[s.splat_int(0); H]; T], [[s.splat_int(0); H]; T]);
    for_each_quad!(quad => {
        let group = quad / group_quads;
        let mut codes = [s.splat_int(0); H];
        for h in 0..H {
            codes[h] = run.codes(s, quad, first_half + h);
        }
        if quad.is_multiple_of(series_quads) {
            each!(t, h => series[t][h] = s.splat_int(if W::LAYOUT.min { 0 } else { inputs[t][index].starts[group] }));
        }
        each!(t, h => {
            let (sum, x) = (series[t][h], s.splat_int(inputs[t][index].quads[quad]));
            series[t][h] = if W::LAYOUT.bits == 8 { s.dot_signed(sum, codes[h], x) } else { s.dot(sum, codes[h], x) }
        });
        if (quad + 1).is_multiple_of(series_quads) {
            each!(t, h => {
                let closed = if W::LAYOUT.bits == 8 { series[t][h] } else { s.dot_close(series[t][h]) };
                whole[t][h] = if quad % group_quads < series_quads { closed } else { s.add_ints(whole[t][h], closed) }
            });
        }
        if (quad + 1).is_multiple_of(group_quads) {
            let mut factors = [[s.zero(); 2]; H];
            for h in 0..H {
                factors[h][0] = run.factor(s, group, first_half + h);
                if W::LAYOUT.min {
                    factors[h][1] = run.factor(s, 1, first_half + h);
                }
            }
            each!(t, h => {
                let (input, sum) = (&inputs[t][index], &mut sums[t][first_half + h]);
                let mut total = s.to_floats(whole[t][h]).mul_add(factors[h][0] * s.splat(input.scale), s.load(sum));
                if W::LAYOUT.min {
                    total = factors[h][1].mul_add(s.splat(input.total), total);
                }
                *sum = total.to_array()
            });
        }
    });
}
