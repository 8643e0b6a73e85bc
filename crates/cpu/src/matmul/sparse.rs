//! Products that skip the inputs which are zero, as most are after a squared ReLU.
//!
//! A line of codes holds 4 inputs for a few rows, so it is rarely all zeros. Four panels are therefore
//! *crossed*: the lines at one position trade bytes, until the line in panel `j` holds only the `j`th of
//! those inputs, for four times the rows. [`Simd::interleave`] turns any four such lines back into ordinary
//! ones, so the live inputs can be taken four at a time. The integer sums are the dense product's.
//!
//! ```text
//! for run in columns:
//!     fetch the live inputs' lines of a later run
//!     for token in tokens:
//!         for four in the run's live inputs:
//!             whole[panel] += interleave(their lines)[panel] · four
//!         sum[panel] += whole[panel] * scales
//! ```
//!
//! Otherwise the lines are uncrossed in the cache for the dense product: a run at a time for a few tokens,
//! and a chunk at a time for more.

use bytemuck::cast_slice;
use redpoll_core::{Scales, Table, blocks::RUN};

use super::{
    ahead::STREAMS,
    int,
    layout::{Codes, KERNELS},
    packed::Packed,
    panels::Panels,
    rounding::{CHUNK_RUNS, InputRun, Inputs},
    run::{Run, add_group},
    tile::Sums,
};
use crate::{
    Isa,
    isa::{Simd, prefetch},
    memory::Line,
};

/// The most lines in a chunk of four panels that can be crossed.
pub(super) const SCRATCH_LINES: usize = STREAMS * CHUNK_RUNS * (1 + 16);

/// How many runs ahead the lines are fetched.
const RUNS_AHEAD: usize = 6;

/// More tokens than this always take the dense product.
const MOST_TOKENS: usize = 8;

/// Skipping pays while the live inputs of all tokens together are at most this share of the columns.
const MOST_LIVE_PERCENT: usize = 50;

impl Codes {
    /// Whether a line holds whole codes, and a run has one scale.
    pub const fn can_be_crossed(self) -> bool {
        let has_one_scale = matches!(self.scales, Scales::Half | Scales::Nested);
        matches!(self.bits, 4 | 8) && has_one_scale && !self.is_looked_up()
    }
}

/// Applies [`Simd::interleave`] to the lines of codes of four `panels`, `times` over. Twice crosses them,
/// and once more undoes that.
pub(super) fn interleave_panels(isa: Isa, layout: Codes, mut panels: [&mut [Line]; STREAMS], times: usize) {
    let runs = panels[0].len() / layout.block_lines() * layout.scales.block_runs();
    dispatch!(isa, |s| for run in 0..runs {
        let first = layout.lines(run) + layout.first_code_line(run);
        for at in first..first + layout.code_lines() {
            let mut lines = load_four(s, |panel| &panels[panel][at]);
            for _ in 0..times {
                lines = s.interleave(lines);
            }
            for panel in 0..STREAMS {
                panels[panel][at].0 = s.to_bytes(lines[panel]);
            }
        }
    });
}

#[inline(always)]
fn load_four<'a, S: Simd>(s: S, line: impl Fn(usize) -> &'a Line) -> [S::Ints; 4] {
    [s.load_bytes(&line(0).0), s.load_bytes(&line(1).0), s.load_bytes(&line(2).0), s.load_bytes(&line(3).0)]
}

/// [`int::multiply`] for four crossed `panels`.
#[inline(never)]
pub(super) fn multiply<const K: usize>(
    isa: Isa,
    panels: &Panels<'_>,
    table: &Table,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    if const { KERNELS[K].can_be_crossed() } {
        if dispatch!(isa, |_s| skipping_pays(panels)) {
            return dispatch_dot!(isa, |s| skip_zeros::<_, K>(s, panels, table, sums));
        }
        if int::are_few(isa, K, panels.input.rows) {
            return int::multiply(isa, K, panels, table, sums, scratch);
        }
        let (own, for_dense) = scratch.split_at_mut(SCRATCH_LINES);
        for index in 0..panels.input.chunks() {
            let copy = dispatch!(isa, |s| uncross(s, const { KERNELS[K] }, panels.chunk_lines(index), own));
            int::multiply(isa, K, &panels.with_chunk_in(index, copy), table, sums, for_dense);
        }
    }
}

/// Writes the ordinary codes of run `index` of four crossed `panels` to `codes`, each panel's in turn.
#[inline(always)]
pub(super) fn uncross_run<S: Simd>(
    s: S,
    layout: Codes,
    panels: &Panels<'_>,
    index: usize,
    codes: &mut [Line],
) {
    let len = layout.code_lines();
    let first = layout.lines(index) + layout.first_code_line(index);
    let crossed: [&[Line]; STREAMS] =
        std::array::from_fn(|panel| &panels.lines[panel * panels.stride + first..][..len]);
    for at in 0..len {
        uncross_line(s, crossed, at, codes, len);
    }
}

/// Uncrosses line `at` of each panel into `copy`, where each panel has `len` lines.
#[inline(always)]
fn uncross_line<S: Simd>(s: S, crossed: [&[Line]; STREAMS], at: usize, copy: &mut [Line], len: usize) {
    let lines = s.interleave(load_four(s, |panel| &crossed[panel][at]));
    for panel in 0..STREAMS {
        copy[panel * len + at].0 = s.to_bytes(lines[panel]);
    }
}

/// Copies a chunk of four crossed panels to `scratch`, as ordinary ones that follow each other.
#[inline(always)]
fn uncross<'a, S: Simd>(
    s: S,
    layout: Codes,
    crossed: [&[Line]; STREAMS],
    scratch: &'a mut [Line],
) -> &'a [Line] {
    let len = crossed[0].len();
    let copy = &mut scratch[..STREAMS * len];
    let mut done = 0;
    for run in 0..len / layout.block_lines() * layout.scales.block_runs() {
        let first = layout.lines(run) + layout.first_code_line(run);
        for at in done..first {
            (0..STREAMS).for_each(|panel| copy[panel * len + at] = crossed[panel][at]);
        }
        done = first + layout.code_lines();
        for at in first..done {
            uncross_line(s, crossed, at, copy, len);
        }
    }
    copy
}

/// Whether the tokens have few enough live inputs between them.
#[inline(always)]
fn skipping_pays(panels: &Panels<'_>) -> bool {
    let tokens = panels.input.rows;
    if tokens > MOST_TOKENS {
        return false;
    }
    let inputs: &[Inputs] = cast_slice(panels.all_inputs());
    let runs = panels.columns() / RUN;
    let mut live = 0;
    for (chunk, inputs) in inputs.chunks_exact(tokens).enumerate() {
        let chunk_runs = CHUNK_RUNS.min(runs - chunk * CHUNK_RUNS);
        for inputs in inputs {
            live += inputs[..chunk_runs].iter().map(|run| run.live().count_ones() as usize).sum::<usize>();
        }
    }
    100 * live <= MOST_LIVE_PERCENT * panels.columns()
}

#[inline(always)]
fn skip_zeros<S: Simd, const K: usize>(s: S, panels: &Panels<'_>, table: &Table, sums: &mut [Sums]) {
    let tokens = panels.input.rows;
    let runs = panels.columns() / RUN;
    let inputs: &[Inputs] = cast_slice(panels.all_inputs());
    let crossed = Crossed::<K> { lines: panels.lines, stride: panels.stride };
    let input_of = |run: usize, token: usize| &inputs[run / CHUNK_RUNS * tokens + token][run % CHUNK_RUNS];
    let live_in_any = |run: usize| (0..tokens).fold(0, |any, token| any | input_of(run, token).live());
    for run in 0..RUNS_AHEAD.min(runs) {
        crossed.fetch(run, live_in_any(run));
    }
    for run in 0..runs {
        if run + RUNS_AHEAD < runs {
            crossed.fetch(run + RUNS_AHEAD, live_in_any(run + RUNS_AHEAD));
        }
        for token in 0..tokens {
            let input = input_of(run, token);
            let wholes = crossed.wholes(s, run, input);
            for panel in 0..STREAMS {
                let factors = Packed::<K>::of(&panels.lines[panel * panels.stride..], run, table);
                for half in 0..2 {
                    let scale = factors.scale(s, 0, half);
                    let minimum = if const { KERNELS[K].has_minimum() } {
                        Some(factors.minimum(s, 0, half))
                    } else {
                        None
                    };
                    add_group(
                        s,
                        wholes[panel][half],
                        scale,
                        minimum,
                        input,
                        0,
                        &mut sums[panel * tokens + token][half],
                    );
                }
            }
        }
    }
}

/// Four crossed panels for kernel `K`, each `stride` lines after the one before.
struct Crossed<'a, const K: usize> {
    lines: &'a [Line],
    stride: usize,
}

impl<const K: usize> Crossed<'_, K> {
    const LAYOUT: Codes = KERNELS[K];
    /// Lines for each input: one for both halves of the panels, or one for each.
    const INPUT_LINES: usize = Self::LAYOUT.bits / 4;

    /// The first line of `input` of `run`.
    #[inline(always)]
    fn line_of(&self, run: usize, input: usize) -> usize {
        let first = Self::LAYOUT.lines(run) + Self::LAYOUT.first_code_line(run);
        first + input % 4 * self.stride + input / 4 * Self::INPUT_LINES
    }

    /// Asks for the factors of `run`, and for the lines of its `live` inputs.
    #[inline(always)]
    fn fetch(&self, run: usize, mut live: u32) {
        let layout = Self::LAYOUT;
        let fetch = |line: usize| prefetch(self.lines.as_ptr().wrapping_add(line));
        let is_first_of_block = run.is_multiple_of(layout.scales.block_runs());
        let factors = if is_first_of_block { 0 } else { layout.small_factor_line(run) };
        for line in layout.lines(run) + factors..layout.lines(run) + layout.first_code_line(run) {
            (0..STREAMS).for_each(|panel| fetch(panel * self.stride + line));
        }
        while live != 0 {
            let first = self.line_of(run, live.trailing_zeros() as usize);
            (first..first + Self::INPUT_LINES).for_each(fetch);
            live &= live - 1;
        }
    }

    /// The integer sums of `run` with the live ones of a token's inputs, for each half of each panel.
    #[inline(always)]
    fn wholes<S: Simd>(&self, s: S, run: usize, input: &InputRun) -> [[S::Ints; 2]; STREAMS] {
        let mut live = input.live();
        let values: &[u8; RUN] = bytemuck::cast_ref(&input.quads);
        let start = if const { Self::LAYOUT.has_minimum() } { 0 } else { input.start(0) };
        let mut wholes = [[s.splat_int(start); 2]; STREAMS];
        while live != 0 {
            // The last four are filled up with zeros, times a line that has been fetched anyway.
            let filler = live.trailing_zeros() as usize;
            let mut lines = [0; 4];
            let mut four = 0;
            for place in 0..4 {
                let index = if live == 0 { filler } else { live.trailing_zeros() as usize };
                lines[place] = self.line_of(run, index);
                four |= i32::from(values[index % RUN] * u8::from(live != 0)) << (8 * place);
                live &= live.wrapping_sub(1);
            }
            let four = s.splat_int(four);
            for part in 0..Self::INPUT_LINES {
                let codes = s.interleave(load_four(s, |place| &self.lines[lines[place] + part]));
                for (whole, codes) in wholes.iter_mut().zip(codes) {
                    if const { Self::LAYOUT.bits == 8 } {
                        whole[part] = s.dot_signed(whole[part], codes, four);
                    } else {
                        whole[0] = s.dot(whole[0], s.bit_field(codes, 0, 4, 0), four);
                        whole[1] = s.dot(whole[1], s.bit_field(codes, 4, 4, 0), four);
                    }
                }
            }
        }
        if const { Self::LAYOUT.bits == 4 } {
            for whole in wholes.as_flattened_mut() {
                *whole = s.dot_close(*whole);
            }
        }
        wholes
    }
}
