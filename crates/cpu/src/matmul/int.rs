//! Products with quantized weights: exact integer sums over each group, then one float step.

use bytemuck::{Pod, Zeroable};
use redpoll_core::blocks::RUN;

use super::{
    layout::{Codes, F16_SCALES, F32_SCALES, QUADS, SUB_SCALES},
    tile::{Ahead, STREAM_AHEAD, Sums, Tile, calls, sweep},
};
use crate::{
    isa::{Floats, LANES, Simd, prefetch},
    math::ROUNDER,
    memory::Line,
};

/// Runs multiplied at a time: few enough that their unpacked weights stay in the first-level cache.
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
    /// Where each group's integer sum starts: `−zero · Σ bytes`, so that codes can stay unsigned.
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
        let zero = if layout.bits == 8 { S::SIGNED_OFFSET } else { layout.zero() } as f32;
        let first_sum = if layout.groups() == 2 { low.sum() } else { sum };
        Self {
            quads: bytemuck::cast([low.to_i8(), high.to_i8()]),
            scale,
            total: scale * sum,
            starts: [(-zero * first_sum) as i32, (-zero * (sum - first_sum)) as i32],
        }
    }
}

/// A chunk of a panel, in some form that yields one code to a byte.
trait Runs {
    const LAYOUT: Codes;
    type Run<'a>: Copy
    where
        Self: 'a;

    fn len(&self) -> usize;
    /// Also asks for the weights that will be needed later.
    fn run(&self, index: usize) -> Self::Run<'_>;
    fn codes<S: Simd>(s: S, run: Self::Run<'_>, quad: usize, half: usize) -> S::Ints;
    /// Factor 0 is the scale. Factor 1 is the minimum or the second group's scale, if there is one.
    fn factor<S: Simd>(s: S, run: Self::Run<'_>, factor: usize, half: usize) -> S::Floats;
}

/// Weights as the matrix holds them. One or two tokens unpack them in registers.
struct Packed<'a, const BITS: usize, const MIN: bool, const SCALES: u8> {
    lines: &'a [Line],
    runs: usize,
}

impl<const BITS: usize, const MIN: bool, const SCALES: u8> Packed<'_, BITS, MIN, SCALES> {
    /// The header of the run's block, and the run's own lines.
    #[inline(always)]
    fn locate(&self, index: usize) -> [&[Line]; 2] {
        let block = &self.lines[Self::LAYOUT.lines(index)..];
        [
            &block[..Self::LAYOUT.header_lines()],
            &block[Self::LAYOUT.run_start(index)..][..Self::LAYOUT.run_lines()],
        ]
    }
}

impl<const BITS: usize, const MIN: bool, const SCALES: u8> Runs for Packed<'_, BITS, MIN, SCALES> {
    const LAYOUT: Codes = Codes { bits: BITS, min: MIN, scales: SCALES };
    type Run<'a>
        = [&'a [Line]; 2]
    where
        Self: 'a;

    #[inline(always)]
    fn len(&self) -> usize {
        self.runs
    }

    #[inline(always)]
    fn run(&self, index: usize) -> [&[Line]; 2] {
        let run = self.locate(index);
        for line in 0..Self::LAYOUT.lines(8).div_ceil(8) {
            prefetch(run[1].as_ptr().wrapping_add(STREAM_AHEAD + line));
        }
        run
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, [_, run]: [&[Line]; 2], quad: usize, half: usize) -> S::Ints {
        let lines = &run[Self::LAYOUT.sub_scale_lines()..];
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
    fn factor<S: Simd>(s: S, [header, run]: [&[Line]; 2], factor: usize, half: usize) -> S::Floats {
        if SCALES == F32_SCALES {
            return s.load(header[half].part(0));
        }
        let of_block = s.load_f16(header[if MIN { factor } else { 0 }].part(half));
        if SCALES == SUB_SCALES { of_block * s.load_i8(run[0].part(2 * factor + half)) } else { of_block }
    }
}

/// One run of a panel with a byte for each code and `f32` factors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct UnpackedRun {
    codes: [[Line; QUADS]; 2],
    factors: [[[f32; LANES]; 2]; 2],
}

/// Weights that were unpacked once for several tokens.
struct Unpacked<'a, const BITS: usize, const MIN: bool> {
    runs: &'a [UnpackedRun],
    ahead: Ahead,
}

impl<const BITS: usize, const MIN: bool> Runs for Unpacked<'_, BITS, MIN> {
    const LAYOUT: Codes = Codes { bits: BITS, min: MIN, scales: F16_SCALES };
    type Run<'a>
        = &'a UnpackedRun
    where
        Self: 'a;

    #[inline(always)]
    fn len(&self) -> usize {
        self.runs.len()
    }

    #[inline(always)]
    fn run(&self, index: usize) -> &UnpackedRun {
        self.ahead.step();
        &self.runs[index]
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, run: &UnpackedRun, quad: usize, half: usize) -> S::Ints {
        s.load_bytes(&run.codes[half][quad].0)
    }

    #[inline(always)]
    fn factor<S: Simd>(s: S, run: &UnpackedRun, factor: usize, half: usize) -> S::Floats {
        s.load(&run.factors[half][factor])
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

impl<S: Simd, W: Runs> Tile<S> for W {
    type Inputs = Inputs;
    const TOKENS: usize = S::TILES.int_tokens;

    #[inline(always)]
    fn multiply<const H: usize, const T: usize>(
        &self,
        s: S,
        first_half: usize,
        inputs: &[Inputs; T],
        sums: &mut [Sums; T],
    ) {
        let first_half = first_half.min(2 - H);
        let group_quads = const { QUADS / W::LAYOUT.groups() };
        // The longest series whose 16-bit sums, of two products a quad, cannot overflow.
        let series_quads = const { if W::LAYOUT.bits == 8 { QUADS } else { 128 >> W::LAYOUT.bits } };
        macro_rules! each {
            ($token:ident, $h:ident => $body:expr) => {
                for $token in 0..T {
                    for $h in 0..H {
                        $body;
                    }
                }
            };
        }
        for index in 0..self.len().min(CHUNK_RUNS) {
            let run = self.run(index);
            if T > 2 && first_half + H == 2 {
                // The next tokens' inputs. A wide matrix has more than the second-level cache holds.
                let next =
                    inputs.as_ptr_range().end.cast::<InputRun>().wrapping_add(index * T).cast::<Line>();
                for line in 0..(T * size_of::<InputRun>()).div_ceil(Line::BYTES) {
                    prefetch(next.wrapping_add(line));
                }
            }
            let (mut whole, mut series) = ([[s.splat_int(0); H]; T], [[s.splat_int(0); H]; T]);
            for_each_quad!(quad => {
                let group = quad / group_quads;
                let mut codes = [s.splat_int(0); H];
                for h in 0..H {
                    codes[h] = W::codes(s, run, quad, first_half + h);
                }
                if quad.is_multiple_of(group_quads) {
                    each!(t, h => whole[t][h] = s.splat_int(if W::LAYOUT.min { 0 } else { inputs[t][index].starts[group] }));
                }
                if W::LAYOUT.bits == 8 {
                    each!(t, h => whole[t][h] = s.dot_signed(whole[t][h], codes[h], s.splat_int(inputs[t][index].quads[quad])));
                } else {
                    if quad.is_multiple_of(series_quads) {
                        each!(t, h => series[t][h] = s.dot_open(whole[t][h]));
                    }
                    each!(t, h => series[t][h] = s.dot(series[t][h], codes[h], s.splat_int(inputs[t][index].quads[quad])));
                    if (quad + 1).is_multiple_of(series_quads) {
                        each!(t, h => whole[t][h] = s.dot_close(whole[t][h], series[t][h]));
                    }
                }
                if (quad + 1).is_multiple_of(group_quads) {
                    let mut factors = [[s.zero(); 2]; H];
                    for h in 0..H {
                        factors[h][0] = W::factor(s, run, group, first_half + h);
                        if W::LAYOUT.min {
                            factors[h][1] = W::factor(s, run, 1, first_half + h);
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
    }
}

/// Adds to each token's `sums` the product of its `inputs` with the `columns`, at most a chunk,
/// that `lines` hold.
#[inline(never)]
pub(super) fn multiply<S: Simd, const BITS: usize, const MIN: bool, const SCALES: u8>(
    s: S,
    (lines, columns): (&[Line], usize),
    inputs: &[Inputs],
    sums: &mut [Sums],
    scratch: &mut [UnpackedRun],
) {
    let packed = Packed::<BITS, MIN, SCALES> { lines, runs: columns / RUN };
    macro_rules! straight_from_memory {
        ($($tokens:literal)*) => {$(
            if let (Ok(inputs), Ok(sums)) = (inputs.try_into(), (&mut *sums).try_into()) {
                return s.enter(#[inline(always)] || packed.multiply::<2, $tokens>(s, 0, inputs, sums));
            }
        )*};
    }
    straight_from_memory!(1 2);
    let runs = &mut scratch[..packed.runs];
    let ahead = Ahead::new(
        lines,
        lines.as_ptr_range().end,
        (1 + calls::<S>(inputs.len(), S::TILES.int_tokens)) * runs.len(),
    );
    s.enter(
        #[inline(always)]
        || unpack(s, &packed, runs, &ahead),
    );
    sweep(s, &Unpacked::<BITS, MIN> { runs, ahead }, inputs, sums);
}

#[inline(always)]
fn unpack<S: Simd, const BITS: usize, const MIN: bool, const SCALES: u8>(
    s: S,
    packed: &Packed<'_, BITS, MIN, SCALES>,
    runs: &mut [UnpackedRun],
    ahead: &Ahead,
) {
    for (index, unpacked) in runs.iter_mut().enumerate() {
        ahead.step();
        let run = packed.locate(index);
        for half in 0..2 {
            for_each_quad!(quad => {
                unpacked.codes[half][quad].0 = s.to_bytes(Packed::<BITS, MIN, SCALES>::codes(s, run, quad, half));
            });
            for factor in 0..if MIN || BITS == 6 { 2 } else { 1 } {
                unpacked.factors[half][factor] =
                    Packed::<BITS, MIN, SCALES>::factor(s, run, factor, half).to_array();
            }
        }
    }
}
