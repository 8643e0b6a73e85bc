//! Products with quantized weights: the order in which runs and tokens are taken. Each token's sum
//! goes through the runs in order, so the choice changes no result.
//!
//! A few tokens wait for memory, so they use each run as it arrives:
//!
//! ```text
//! for run in columns:
//!     for panel in panels:
//!         for tile in tokens:            up to 4
//!             multiply_run(panel[run], tile)         unpacks in registers
//! ```
//!
//! More tokens wait for arithmetic, so they share the work of unpacking:
//!
//! ```text
//! for chunk in columns:                  16 runs
//!     for panel in panels:
//!         scratch = unpack(panel[chunk])             stays in the first-level cache
//!         for tile in tokens:            as many as the registers hold
//!             for run in scratch:
//!                 multiply_run(run, tile)
//! ```
//!
//! On a CPU with AMX, `int/tiles.rs` multiplies those unpacked chunks.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod tiles;

use bytemuck::cast_slice;
use redpoll_core::{Table, blocks::RUN};

use super::{
    ahead::{Ahead, Pace, STREAMS},
    layout::{Codes, KERNELS, with_kernel},
    packed::Packed,
    panels::Panels,
    rounding::{CHUNK_RUNS, InputRun, Inputs},
    run::{Arithmetic, Run, Unpacked, multiply_run, unpack_run},
    sparse,
    tile::{Sums, Tile, in_small_tiles, sweep},
};
use crate::{
    Isa,
    isa::{Simd, prefetch},
    memory::Line,
};

/// The most tokens that unpack codes in registers.
const fn few_tokens<S: Simd>(layout: Codes) -> usize {
    match layout.bits {
        _ if S::TILES.few_tokens == 0 => 0,
        // Each size of tile is more code to compile, which these rarer types do not repay.
        _ if layout.bits < 4 || layout.is_looked_up() => 1,
        // These take twice the instructions to unpack.
        5 | 6 => S::TILES.few_tokens / 2,
        _ => S::TILES.few_tokens,
    }
}

/// Whether `tokens` are few enough to take each run as it arrives. Only then may panels be crossed.
pub(super) fn are_few(isa: Isa, kernel: usize, tokens: usize) -> bool {
    fn most<S: Simd>(_: S, layout: Codes) -> usize {
        few_tokens::<S>(layout)
    }
    tokens <= dispatch_dot!(isa, |s| most(s, KERNELS[kernel]))
}

/// Adds the products of `panels`, which are for `kernel`, with their inputs to `sums`: the first
/// panel's for each token, then the next's.
pub(super) fn multiply(
    isa: Isa,
    kernel: usize,
    panels: &Panels<'_>,
    table: &Table,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    if tiles::pay_for(KERNELS[kernel], panels.tokens())
        && let Some(amx) = isa.amx()
    {
        return with_kernel!(kernel, K => tiles::multiply::<K>(amx, panels, table, sums, scratch));
    }
    dispatch_dot!(isa, |s| with_kernel!(kernel, K => in_vectors::<_, K>(s, panels, table, sums, scratch)));
}

#[inline(never)]
fn in_vectors<S: Simd, const K: usize>(
    s: S,
    panels: &Panels<'_>,
    table: &Table,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    if const { few_tokens::<S>(KERNELS[K]) > 0 } && panels.input.rows <= const { few_tokens::<S>(KERNELS[K]) }
    {
        return s.enter(
            #[inline(always)]
            || run_by_run::<S, K>(s, panels, table, sums, scratch),
        );
    }
    panels.for_each_chunk(sums, |chunk, sums| {
        let len = chunk.columns / RUN;
        let inputs = cast_slice(chunk.inputs);
        let tiles = sums.len().div_ceil(S::TILES.int_tokens);
        let packed = PackedChunk::<K> { lines: chunk.weights, table };
        if const { KERNELS[K].bits == 8 } {
            // Unpacking would only copy them.
            let ahead = Ahead::new(chunk.weights, chunk.upcoming, tiles * len);
            return sweep(s, &Runs { chunk: packed, len, ahead }, inputs, sums);
        }
        let ahead = Ahead::new(chunk.weights, chunk.upcoming, (1 + tiles) * len);
        let unpacked = unpack_chunk(s, &packed, len, &ahead, scratch);
        unpacked_kernel::<S>(Packed::<K>::ARITHMETIC)(s, unpacked, ahead, inputs, sums);
    });
}

/// Writes the first `runs` of `chunk` to `scratch`, as [`Unpacked`] ones.
#[inline(always)]
fn unpack_chunk<'a, S: Simd, C: Chunk>(
    s: S,
    chunk: &C,
    runs: usize,
    ahead: &Ahead,
    scratch: &'a mut [Line],
) -> &'a [Line] {
    let unpacked = &mut scratch[..runs * C::Run::ARITHMETIC.unpacked_lines()];
    s.enter(
        #[inline(always)]
        || {
            let run_lines = const { C::Run::ARITHMETIC.unpacked_lines() };
            for (index, lines) in unpacked.chunks_exact_mut(run_lines).enumerate() {
                ahead.step();
                unpack_run(s, chunk.run(index), lines);
            }
        },
    );
    unpacked
}

/// Takes a run of each panel in turn, straight from memory, to all of a few tokens.
#[inline(always)]
fn run_by_run<S: Simd, const K: usize>(
    s: S,
    panels: &Panels<'_>,
    table: &Table,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    let run_bytes = const { KERNELS[K].lines(8) * Line::BYTES / 8 };
    let Panels { lines, stride, count, .. } = *panels;
    let tokens = panels.input.rows;
    let all_inputs: &[Inputs] = cast_slice(panels.all_inputs());
    let mut pace = Pace::new(panels.upcoming(panels.lead()));
    let is_crossed = const { KERNELS[K].can_be_crossed() } && panels.is_crossed;
    let (uncrossed, _) = scratch.split_at_mut(STREAMS * KERNELS[K].code_lines());
    for index in 0..panels.columns() / RUN {
        if is_crossed {
            sparse::uncross_run(s, const { KERNELS[K] }, panels, index, uncrossed);
        }
        let chunk_inputs = &all_inputs[index / CHUNK_RUNS * tokens..][..tokens];
        let at = index % CHUNK_RUNS;
        for stream in 0..count {
            pace.fetch(run_bytes);
            let mut run = Packed::<K>::of(&lines[stream * stride..], index, table);
            if is_crossed {
                run = run.with_codes(&uncrossed[stream * KERNELS[K].code_lines()..]);
            }
            let sums = &mut sums[stream * tokens..][..tokens];
            in_small_tiles!(few_tokens::<S>(KERNELS[K]), chunk_inputs, sums, |inputs, sums| {
                multiply_run(s, run, inputs, at, sums)
            });
        }
    }
}

type UnpackedKernel<S> = fn(S, &[Line], Ahead, &[Inputs], &mut [Sums]);

/// Types that differ only in how they are packed share one of these.
#[inline(always)]
fn unpacked_kernel<S: Simd>(arithmetic: Arithmetic) -> UnpackedKernel<S> {
    let Arithmetic { signed, minimum, groups, wide } = arithmetic;
    if const { S::SHORT_SUMS } && wide {
        return sweep_unpacked::<S, false, true, 1, true>;
    }
    match (signed, minimum, groups) {
        (true, _, 1) => sweep_unpacked::<S, true, false, 1, false>,
        (true, _, _) => sweep_unpacked::<S, true, false, 2, false>,
        (false, false, 1) => sweep_unpacked::<S, false, false, 1, false>,
        (false, false, _) => sweep_unpacked::<S, false, false, 2, false>,
        (false, true, 1) => sweep_unpacked::<S, false, true, 1, false>,
        (false, true, _) => sweep_unpacked::<S, false, true, 2, false>,
    }
}

#[inline(never)]
fn sweep_unpacked<S: Simd, const SIGNED: bool, const MINIMUM: bool, const GROUPS: usize, const WIDE: bool>(
    s: S,
    lines: &[Line],
    ahead: Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let chunk = Unpacked::<SIGNED, MINIMUM, GROUPS, WIDE>(lines);
    sweep(s, &Runs { chunk, len: chunk.runs(), ahead }, inputs, sums);
}

/// Consecutive runs of one panel.
trait Chunk {
    type Run: Run;

    fn run(&self, index: usize) -> Self::Run;
}

struct PackedChunk<'a, const K: usize> {
    lines: &'a [Line],
    table: &'a Table,
}

impl<'a, const K: usize> Chunk for PackedChunk<'a, K> {
    type Run = Packed<'a, K>;

    #[inline(always)]
    fn run(&self, index: usize) -> Self::Run {
        Packed::of(self.lines, index, self.table)
    }
}

/// The first run's lines go on through the others.
impl<const SIGNED: bool, const MINIMUM: bool, const GROUPS: usize, const WIDE: bool> Chunk
    for Unpacked<'_, SIGNED, MINIMUM, GROUPS, WIDE>
{
    type Run = Self;

    #[inline(always)]
    fn run(&self, index: usize) -> Self {
        let run_lines = Self::ARITHMETIC.unpacked_lines();
        Self(&self.0[index * run_lines..][..run_lines])
    }
}

impl<const SIGNED: bool, const MINIMUM: bool, const GROUPS: usize, const WIDE: bool>
    Unpacked<'_, SIGNED, MINIMUM, GROUPS, WIDE>
{
    #[inline(always)]
    fn runs(self) -> usize {
        self.0.len() / Self::ARITHMETIC.unpacked_lines()
    }
}

/// A chunk that many tokens pass over in tiles.
struct Runs<C> {
    chunk: C,
    len: usize,
    ahead: Ahead,
}

impl<S: Simd, C: Chunk> Tile<S> for Runs<C> {
    type Inputs = Inputs;
    const TOKENS: usize = S::TILES.int_tokens;
    // Sums of different runs overlap in time, so two tokens already keep the multipliers busy.
    const LEFT_OVER: usize = 2;

    #[inline(always)]
    fn multiply<const T: usize>(&self, s: S, inputs: &[Inputs; T], sums: &mut [Sums; T]) {
        s.enter(
            #[inline(always)]
            || {
                for index in 0..self.len.min(CHUNK_RUNS) {
                    self.ahead.step();
                    // The next tokens' inputs. A wide matrix has more than the second-level cache holds.
                    let next =
                        inputs.as_ptr_range().end.cast::<InputRun>().wrapping_add(index * T).cast::<Line>();
                    for line in 0..(T * size_of::<InputRun>()).div_ceil(Line::BYTES) {
                        prefetch(next.wrapping_add(line));
                    }
                    multiply_run(s, self.chunk.run(index), inputs, index, sums);
                }
            },
        );
    }
}
