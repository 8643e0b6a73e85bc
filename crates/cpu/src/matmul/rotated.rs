//! Products with the [rotated types](redpoll_core::rotated). For each chunk of 1,024 columns:
//!
//! ```text
//! whole = Σ sub_scale[group] · level[column] · input[column]         an exact integer
//! sum += whole * (scale[row] * input.scale)
//! ```
//!
//! There are three ways to reach that integer, so the choice changes no result:
//!
//! | Way | For |
//! |---|---|
//! | [`add_group`] sums each group's codes, then multiplies by its sub-scale | A few tokens, and CPUs whose sums are short |
//! | [`Bytes`] multiplies the sub-scales in first, once for all tokens | More tokens, and all of R8 |
//! | AMX takes the same bytes, 16 tokens at a time | More tokens, on a CPU that has it |

mod inputs;
mod layout;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod tiles;

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::rotated::{CHUNK, CHUNK_GROUPS, GROUP};

use self::layout::{Chunk, GROUP_LINES};
pub(super) use self::{
    inputs::Inputs,
    layout::{pack, panel_lines, read_row, unpack_row},
};
use super::{
    ahead::{Ahead, Pace},
    layout::Codes,
    packed::load_codes,
    panels::Panels,
    run::for_each_quad,
    tile::{Halves, InPasses, Sums, Tile, in_small_tiles, passes, sweep},
};
use crate::{
    Isa,
    isa::{Floats, Simd},
    memory::Line,
};

/// The scratch memory of one task: a chunk with a byte for each weight.
pub(super) const SCRATCH_LINES: usize = CHUNK_GROUPS * GROUP_LINES;

/// The most tokens that unpack the codes in registers.
const FEW_TOKENS: usize = 12;

/// Adds the products of `panels` with their inputs to `sums`: the first panel's for each token, then the next's.
pub(super) fn multiply(isa: Isa, bits: usize, panels: &Panels<'_>, sums: &mut [Sums], scratch: &mut [Line]) {
    macro_rules! with_bits {
        ($BITS:ident => $body:expr) => { with_bits!(@ $BITS, $body, 4 5 8) };
        (@ $BITS:ident, $body:expr, $($bits:literal)*) => {
            match bits {
                $($bits => {
                    const $BITS: usize = $bits;
                    $body
                })*
                _ => unreachable!("no rotated type has {bits} bits"),
            }
        };
    }
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    if tiles::pay_for(bits, panels.tokens())
        && let Some(amx) = isa.amx()
    {
        return with_bits!(BITS => tiles::multiply::<BITS>(amx, panels, sums, scratch));
    }
    dispatch_dot!(isa, |s| with_bits!(BITS => in_vectors::<_, BITS>(s, panels, sums, scratch)));
}

#[inline(never)]
fn in_vectors<S: Simd, const BITS: usize>(
    s: S,
    panels: &Panels<'_>,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    if const { BITS < 8 && S::TILES.few_tokens > 0 }
        && panels.input.rows <= FEW_TOKENS.min(S::TILES.few_tokens)
    {
        return s.enter(
            #[inline(always)]
            || group_by_group::<S, BITS>(s, panels, sums, scratch),
        );
    }
    panels.for_each_chunk(sums, |part, sums| {
        let chunk = Chunk::new(BITS, part.weights, part.columns);
        let inputs = cast_slice(part.inputs);
        let steps = |tile_tokens: usize| sums.len().div_ceil(tile_tokens) * chunk.groups();
        let ahead = |steps| Ahead::new(part.weights, part.upcoming, steps);
        if const { BITS == 8 } {
            let tile = Bytes::<true> { chunk, ahead: ahead(steps(bytes_tokens::<S>())) };
            sweep(s, &InPasses(tile), inputs, sums);
        } else if const { S::SHORT_SUMS } {
            let ahead = ahead(chunk.groups() + steps(S::TILES.int_tokens));
            let chunk = chunk.unpacked::<S, BITS>(s, &ahead, scratch);
            sweep(s, &ByGroups::<BITS> { chunk, ahead }, inputs, sums);
        } else {
            let ahead = ahead(chunk.groups() + steps(bytes_tokens::<S>()));
            let chunk = chunk.multiplied_out::<S, BITS>(s, S::SIGNED_OFFSET, &ahead, scratch);
            sweep(s, &InPasses(Bytes::<false> { chunk, ahead }), inputs, sums);
        }
    });
}

/// The one float step of a chunk, for one token and half of a panel.
#[inline(always)]
fn add_whole<S: Simd>(s: S, chunk: &Chunk<'_>, half: usize, whole: S::Ints, input: &Inputs, sums: &mut Sums) {
    let scale = chunk.scales(s, half) * s.splat(input.scale);
    sums[half] = s.to_floats(whole).mul_add(scale, s.load(&sums[half])).to_array();
}

/// One token's integer sums with a chunk so far, for each half of a panel.
type Wholes = [Line; 2];

#[inline(always)]
fn add_wholes<S: Simd>(s: S, chunk: &Chunk<'_>, wholes: &[Wholes], inputs: &[Inputs], sums: &mut [Sums]) {
    for ((wholes, input), sums) in wholes.iter().zip(inputs).zip(sums) {
        for half in 0..2 {
            add_whole(s, chunk, half, s.load_bytes(&wholes[half].0), input, sums);
        }
    }
}

/// Takes a group of each panel in turn, straight from memory, to all of a few tokens.
#[inline(always)]
fn group_by_group<S: Simd, const BITS: usize>(
    s: S,
    panels: &Panels<'_>,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    let tokens = panels.tokens();
    let chunk_lines = const { panel_lines(BITS, CHUNK) };
    let group_bytes = chunk_lines * Line::BYTES / CHUNK_GROUPS;
    // The pace is even, but a chunk's factors all come before its first group.
    let mut pace = Pace::new(panels.upcoming(panels.lead() + chunk_lines - CHUNK_GROUPS * 4 * BITS));
    let wholes: &mut [Wholes] = cast_slice_mut(&mut scratch[..2 * sums.len()]);
    for (index, inputs) in cast_slice::<_, Inputs>(panels.all_inputs()).chunks_exact(tokens).enumerate() {
        let columns = CHUNK.min(panels.columns() - index * CHUNK);
        let chunk = |stream: usize| {
            Chunk::new(BITS, &panels.lines[stream * panels.stride + index * chunk_lines..], columns)
        };
        wholes.fill([Line::ZERO; 2]);
        for group in 0..columns / GROUP {
            for stream in 0..panels.count {
                pace.fetch(group_bytes);
                let chunk = chunk(stream);
                let wholes = &mut wholes[stream * tokens..][..tokens];
                in_small_tiles!(4, inputs, wholes, |inputs, wholes| add_group::<S, BITS, BITS, _>(
                    s, &chunk, group, inputs, wholes
                ));
            }
        }
        for (stream, sums) in sums.chunks_mut(tokens).enumerate() {
            add_wholes(s, &chunk(stream), &wholes[stream * tokens..], inputs, sums);
        }
    }
}

/// A chunk with a byte for each code of `BITS`.
struct ByGroups<'a, const BITS: usize> {
    chunk: Chunk<'a>,
    ahead: Ahead,
}

impl<S: Simd, const BITS: usize> Tile<S> for ByGroups<'_, BITS> {
    type Inputs = Inputs;
    const TOKENS: usize = S::TILES.int_tokens;
    const LEFT_OVER: usize = 2;

    #[inline(always)]
    fn multiply<const T: usize>(&self, s: S, inputs: &[Inputs; T], sums: &mut [Sums; T]) {
        s.enter(
            #[inline(always)]
            || {
                let mut wholes = [[Line::ZERO; 2]; T];
                for group in 0..self.chunk.groups() {
                    self.ahead.step();
                    add_group::<S, BITS, 8, T>(s, &self.chunk, group, inputs, &mut wholes);
                }
                add_wholes(s, &self.chunk, &wholes, inputs, sums);
            },
        );
    }
}

/// Adds one group's products to `wholes`. Its codes have `BITS`, and each is kept in `STORED` bits.
///
/// ```text
/// series = input.start[group]            −middle code · Σ inputs
/// for quad in group:
///     series += codes[row][quad] · input.quads[quad]
/// whole += series * sub_scale[row][group]
/// ```
#[inline(always)]
fn add_group<S: Simd, const BITS: usize, const STORED: usize, const T: usize>(
    s: S,
    chunk: &Chunk<'_>,
    group: usize,
    inputs: &[Inputs; T],
    wholes: &mut [Wholes; T],
) {
    if const { passes::<S>(T) == 1 } {
        add_halves::<S, BITS, STORED, 2, T>(s, chunk, group, 0, inputs, wholes);
    } else {
        add_halves::<S, BITS, STORED, 1, T>(s, chunk, group, 0, inputs, wholes);
        add_halves::<S, BITS, STORED, 1, T>(s, chunk, group, 1, inputs, wholes);
    }
}

/// [`add_group`] for `H` halves of the panel, from `first_half` on.
#[inline(always)]
fn add_halves<S: Simd, const BITS: usize, const STORED: usize, const H: usize, const T: usize>(
    s: S,
    chunk: &Chunk<'_>,
    group: usize,
    first_half: usize,
    inputs: &[Inputs; T],
    wholes: &mut [Wholes; T],
) {
    let series_runs = const { inputs::series_runs::<S>(BITS) };
    for first_run in (0..2).step_by(series_runs).map(|run| 2 * group + run) {
        let mut series = [[s.splat_int(0); H]; T];
        for t in 0..T {
            series[t] = [s.splat_int(inputs[t].starts[first_run]); H];
        }
        for run in first_run..first_run + series_runs {
            let lines = chunk.run::<STORED>(run);
            for_each_quad!(quad => {
                let mut codes = [s.splat_int(0); H];
                for h in 0..H {
                    codes[h] = load_codes(s, const { Codes::plain(STORED) }, lines, quad, first_half + h);
                }
                for t in 0..T {
                    let input = s.splat_int(inputs[t].quads[run][quad]);
                    for h in 0..H {
                        series[t][h] = s.dot(series[t][h], codes[h], input);
                    }
                }
            });
        }
        for h in 0..H {
            let sub_scales = chunk.sub_scales(s, group, first_half + h);
            for t in 0..T {
                let whole = &mut wholes[t][first_half + h].0;
                let product = s.dot_close_times(series[t][h], sub_scales);
                *whole = s.to_bytes(s.add_ints(s.load_bytes(whole), product));
            }
        }
    }
}

/// A chunk whose bytes are whole weights: signed ones, or each plus [`Simd::SIGNED_OFFSET`].
struct Bytes<'a, const SIGNED: bool> {
    chunk: Chunk<'a>,
    ahead: Ahead,
}

/// Whole sums stay in registers as a float product's do, unless each step needs spare ones.
const fn bytes_tokens<S: Simd>() -> usize {
    if S::SHORT_SUMS { S::TILES.int_tokens } else { S::TILES.float_tokens }
}

impl<S: Simd, const SIGNED: bool> Halves<S> for Bytes<'_, SIGNED> {
    type Inputs = Inputs;
    const TOKENS: usize = bytes_tokens::<S>();

    #[inline(always)]
    fn multiply<const H: usize, const T: usize>(
        &self,
        s: S,
        first_half: usize,
        inputs: &[Inputs; T],
        sums: &mut [Sums; T],
    ) {
        let first_half = first_half.min(2 - H);
        let mut wholes = [[s.splat_int(0); H]; T];
        for t in 0..T {
            wholes[t] = [s.splat_int(-S::SIGNED_OFFSET * inputs[t].total); H];
        }
        let quads: &[[Line; 2]] = cast_slice(self.chunk.codes);
        let quads = &quads[..quads.len().min(CHUNK / 4)];
        // The inner loop's length is left unknown: unrolled, it is rescheduled until the sums spill.
        for start in (0..quads.len()).step_by(GROUP / 4) {
            self.ahead.step();
            for quad in start..quads.len().min(start + GROUP / 4) {
                let mut weights = [s.splat_int(0); H];
                for h in 0..H {
                    weights[h] = s.load_bytes(&quads[quad][first_half + h].0);
                }
                for t in 0..T {
                    let input = s.splat_int(inputs[t].quads.as_flattened()[quad]);
                    for h in 0..H {
                        wholes[t][h] = if SIGNED {
                            s.dot_signed(wholes[t][h], weights[h], input)
                        } else {
                            s.dot(wholes[t][h], weights[h], input)
                        };
                    }
                }
            }
        }
        for t in 0..T {
            for h in 0..H {
                add_whole(s, &self.chunk, first_half + h, wholes[t][h], &inputs[t], &mut sums[t]);
            }
        }
    }
}
