//! The product of one run, 32 columns of quantized weights, with a few tokens: the innermost loop.
//!
//! For each token and each of the panel's 32 rows, it does this:
//!
//! ```text
//! for group in run:                      one group of 32 columns, or two of 16
//!     whole = input.start[group]         an exact integer; 0 if the weights have a minimum
//!     for quad in group:
//!         whole += codes[row][quad] · input.quads[quad]
//!     sum += whole * (scale[row][group] * input.scale)
//!     sum += minimum[row][group] * input.total[group]        if they have one
//! ```
//!
//! Rows are the lanes of two vectors, and a token's quad is broadcast to every lane. The loop over
//! tokens is the innermost, so each vector of codes is loaded or unpacked once for all of them.

use super::{
    layout::{Codes, QUADS},
    rounding::{InputRun, Inputs},
    tile::{Sums, passes},
};
use crate::{
    isa::{Floats, LANES, Simd},
    memory::Line,
};

/// What is left of a layout once its codes are bytes and its factors `f32`.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    /// Whether the bytes are signed. Otherwise they are at most 63.
    pub signed: bool,
    pub minimum: bool,
    /// Scales in a run.
    pub groups: usize,
    /// Whether a whole group would overflow a [short sum](Simd::SHORT_SUMS). Five bits with a minimum
    /// do, since they have no start to centre them.
    pub wide: bool,
}

impl Arithmetic {
    pub const fn of(layout: Codes) -> Self {
        Self {
            signed: layout.bits == 8 || layout.is_looked_up(),
            minimum: layout.has_minimum(),
            groups: layout.scales.groups(),
            wide: layout.has_minimum() && layout.bits == 5,
        }
    }

    /// Lines in an [`Unpacked`] run.
    #[inline(always)]
    pub const fn unpacked_lines(self) -> usize {
        self.minimum_line(0, 0) + if self.minimum { 2 * self.groups } else { 0 }
    }

    #[inline(always)]
    const fn scale_line(self, group: usize, half: usize) -> usize {
        2 * (QUADS + group) + half
    }

    #[inline(always)]
    const fn minimum_line(self, group: usize, half: usize) -> usize {
        self.scale_line(self.groups + group, half)
    }
}

/// The most lines in an [`Unpacked`] run.
pub(super) const MOST_UNPACKED_LINES: usize =
    Arithmetic { signed: false, minimum: true, groups: 2, wide: false }.unpacked_lines();

/// 32 columns of a panel, in some form that yields one code to a byte. Each vector has a `half` of the rows.
pub(super) trait Run: Copy {
    const ARITHMETIC: Arithmetic;

    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints;
    fn scale<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats;
    fn minimum<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats;
}

/// A run with a line for each of its vectors: the codes, then the scales, then any minimums. The
/// parameters are its [`Arithmetic`].
#[derive(Clone, Copy)]
pub(super) struct Unpacked<'a, const SIGNED: bool, const MINIMUM: bool, const GROUPS: usize, const WIDE: bool>(
    pub &'a [Line],
);

impl<const SIGNED: bool, const MINIMUM: bool, const GROUPS: usize, const WIDE: bool> Run
    for Unpacked<'_, SIGNED, MINIMUM, GROUPS, WIDE>
{
    const ARITHMETIC: Arithmetic =
        Arithmetic { signed: SIGNED, minimum: MINIMUM, groups: GROUPS, wide: WIDE };

    #[inline(always)]
    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints {
        s.load_bytes(&self.0[2 * quad + half].0)
    }

    #[inline(always)]
    fn scale<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats {
        s.load(self.0[Self::ARITHMETIC.scale_line(group, half)].part(0))
    }

    #[inline(always)]
    fn minimum<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats {
        s.load(self.0[Self::ARITHMETIC.minimum_line(group, half)].part(0))
    }
}

/// Repeats `$body` for each quad, so that everything that depends on the quad is a constant.
macro_rules! for_each_quad {
    ($quad:ident => $body:block) => { for_each_quad!(@ $quad, $body, 0 1 2 3 4 5 6 7) };
    (@ $quad:ident, $body:block, $($index:literal)*) => {$({
        #[allow(non_upper_case_globals, reason = "it stands for a loop's variable")]
        const $quad: usize = $index;
        $body
    })*};
}

pub(super) use for_each_quad;

/// Writes `run` over `lines`, as an [`Unpacked`] one.
#[inline(always)]
pub(super) fn unpack_run<S: Simd, W: Run>(s: S, run: W, lines: &mut [Line]) {
    let arithmetic = W::ARITHMETIC;
    for_each_quad!(quad => {
        lines[2 * quad].0 = s.to_bytes(run.codes(s, quad, 0));
        lines[2 * quad + 1].0 = s.to_bytes(run.codes(s, quad, 1));
    });
    for group in 0..arithmetic.groups {
        for half in 0..2 {
            lines[arithmetic.scale_line(group, half)] = bytemuck::cast(run.scale(s, group, half).to_array());
            if const { W::ARITHMETIC.minimum } {
                let minimums = run.minimum(s, group, half).to_array();
                lines[arithmetic.minimum_line(group, half)] = bytemuck::cast(minimums);
            }
        }
    }
}

/// Adds to each token's `sums` the product of `run` with run `index` of its `inputs`.
#[inline(always)]
pub(super) fn multiply_run<S: Simd, W: Run, const T: usize>(
    s: S,
    run: W,
    inputs: &[Inputs; T],
    index: usize,
    sums: &mut [Sums; T],
) {
    if const { passes::<S>(T) == 1 } {
        multiply_halves::<S, W, 2, T>(s, run, 0, inputs, index, sums);
    } else {
        // A pass over a whole chunk for each half was up to 10% slower on Zen 3.
        multiply_halves::<S, W, 1, T>(s, run, 0, inputs, index, sums);
        multiply_halves::<S, W, 1, T>(s, run, 1, inputs, index, sums);
    }
}

/// Quads in a *series*: a sum that [`Simd::dot_close`] ends.
const fn series_quads<S: Simd>(arithmetic: Arithmetic) -> usize {
    QUADS / arithmetic.groups / if S::SHORT_SUMS && arithmetic.wide { 2 } else { 1 }
}

/// [`multiply_run`] for `H` halves of the panel, from `first_half` on.
///
/// Its conditions are `const` blocks, so that the compiler never has to optimise the code that a quad skips.
#[inline(always)]
#[allow(clippy::erasing_op, clippy::identity_op, reason = "the first quad is 0")]
fn multiply_halves<S: Simd, W: Run, const H: usize, const T: usize>(
    s: S,
    run: W,
    first_half: usize,
    inputs: &[Inputs; T],
    index: usize,
    sums: &mut [Sums; T],
) {
    macro_rules! each {
        ($token:ident, $h:ident => $body:expr) => {
            for $token in 0..T {
                for $h in 0..H {
                    $body;
                }
            }
        };
    }
    let mut whole = [[s.splat_int(0); H]; T];
    let mut series = [[s.splat_int(0); H]; T];
    for_each_quad!(quad => {
        let group = const { quad * W::ARITHMETIC.groups / QUADS };
        let mut codes = [s.splat_int(0); H];
        for h in 0..H {
            codes[h] = run.codes(s, quad, first_half + h);
        }
        if const { quad.is_multiple_of(series_quads::<S>(W::ARITHMETIC)) } {
            each!(t, h => {
                let start = if const { W::ARITHMETIC.minimum } { 0 } else { inputs[t][index].start(group) };
                series[t][h] = s.splat_int(start)
            });
        }
        each!(t, h => {
            let input = s.splat_int(inputs[t][index].quads[quad]);
            series[t][h] = if const { W::ARITHMETIC.signed } {
                s.dot_signed(series[t][h], codes[h], input)
            } else {
                s.dot(series[t][h], codes[h], input)
            }
        });
        if const { (quad + 1).is_multiple_of(series_quads::<S>(W::ARITHMETIC)) } {
            let is_first_series = const { quad % (QUADS / W::ARITHMETIC.groups) < series_quads::<S>(W::ARITHMETIC) };
            each!(t, h => {
                let closed = if const { W::ARITHMETIC.signed } { series[t][h] } else { s.dot_close(series[t][h]) };
                whole[t][h] = if is_first_series { closed } else { s.add_ints(whole[t][h], closed) }
            });
        }
        if const { (quad + 1).is_multiple_of(QUADS / W::ARITHMETIC.groups) } {
            let mut scales = [s.zero(); H];
            let mut minimums = [s.zero(); H];
            for h in 0..H {
                scales[h] = run.scale(s, group, first_half + h);
                if const { W::ARITHMETIC.minimum } {
                    minimums[h] = run.minimum(s, group, first_half + h);
                }
            }
            each!(t, h => {
                let minimum = if const { W::ARITHMETIC.minimum } { Some(minimums[h]) } else { None };
                add_group(s, whole[t][h], scales[h], minimum, &inputs[t][index], group, &mut sums[t][first_half + h])
            });
        }
    });
}

/// The float step: adds the `whole` sum of one `group` of a run to a token's `sums`.
#[inline(always)]
pub(super) fn add_group<S: Simd>(
    s: S,
    whole: S::Ints,
    scale: S::Floats,
    minimum: Option<S::Floats>,
    input: &InputRun,
    group: usize,
    sums: &mut [f32; LANES],
) {
    let mut sum = s.to_floats(whole).mul_add(scale * s.splat(input.scale), s.load(sums));
    if let Some(minimum) = minimum {
        sum = minimum.mul_add(s.splat(input.total(group)), sum);
    }
    *sums = sum.to_array();
}
