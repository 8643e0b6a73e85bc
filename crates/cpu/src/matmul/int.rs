//! Products with quantized weights: the order in which runs and tokens are taken. Each token's sum
//! goes through the runs in order, so the choice changes no result.

use bytemuck::cast_slice;
use redpoll_core::blocks::RUN;

use super::{
    ahead::{Ahead, Pace},
    panels::Panels,
    run::{CHUNK_RUNS, InputRun, Inputs, Packed, Run, Unpacked, UnpackedRun, multiply_run},
    tile::{Sums, Tile, sweep},
};
use crate::{
    isa::{Simd, prefetch},
    memory::Line,
};

/// Adds the products of `panels` with their inputs to `sums`: the first panel's for each token, then the next's.
#[inline(never)]
pub(super) fn multiply<S: Simd, const BITS: usize, const MIN: bool, const SCALES: u8>(
    s: S,
    panels: &Panels<'_>,
    sums: &mut [Sums],
    scratch: &mut [UnpackedRun],
) {
    // Five and six bits take twice the instructions to unpack.
    let few_tokens = if matches!(BITS, 5 | 6) { S::TILES.few_tokens / 2 } else { S::TILES.few_tokens };
    if panels.input.rows <= few_tokens {
        return s.enter(
            #[inline(always)]
            || run_by_run::<S, BITS, MIN, SCALES>(s, panels, sums),
        );
    }
    panels.for_each_chunk(sums, |chunk, sums| {
        let (len, inputs) = (chunk.columns / RUN, cast_slice(chunk.inputs));
        let passes = sums.len().div_ceil(S::TILES.int_tokens) + usize::from(BITS < 8);
        let ahead = Ahead::new(chunk.weights, chunk.upcoming, passes * len);
        let packed = |index| Packed::<BITS, MIN, SCALES>::of(chunk.weights, index);
        if BITS == 8 {
            // Unpacking would only copy them.
            return sweep(s, &Runs { run: packed, len, ahead }, inputs, sums);
        }
        let runs = &mut scratch[..len];
        s.enter(
            #[inline(always)]
            || {
                for (index, unpacked) in runs.iter_mut().enumerate() {
                    ahead.step();
                    unpacked.fill(s, packed(index));
                }
            },
        );
        sweep_unpacked::<S, BITS, MIN>(s, runs, ahead, inputs, sums);
    });
}

/// Takes a run of each panel in turn, straight from memory, to all of a few tokens.
#[inline(always)]
fn run_by_run<S: Simd, const BITS: usize, const MIN: bool, const SCALES: u8>(
    s: S,
    panels: &Panels<'_>,
    sums: &mut [Sums],
) {
    let run_bytes = Packed::<BITS, MIN, SCALES>::LAYOUT.lines(8) * Line::BYTES / 8;
    let Panels { lines, stride, count, .. } = *panels;
    let (tokens, inputs) = (panels.input.rows, cast_slice::<_, Inputs>(panels.all_inputs()));
    let mut pace = Pace::new(panels.upcoming(panels.lead()));
    for index in 0..panels.input.columns / RUN {
        let (inputs, at) = (&inputs[index / CHUNK_RUNS * tokens..][..tokens], index % CHUNK_RUNS);
        for stream in 0..count {
            pace.fetch(run_bytes);
            let run = Packed::<BITS, MIN, SCALES>::of(&lines[stream * stride..], index);
            let (groups, other_inputs) = inputs.as_chunks::<4>();
            let (group_sums, other_sums) = sums[stream * tokens..][..tokens].as_chunks_mut::<4>();
            for (inputs, sums) in groups.iter().zip(group_sums) {
                multiply_run(s, run, (inputs, at), sums);
            }
            macro_rules! others {
                ($($tokens:literal)*) => {$(
                    if let (Ok(inputs), Ok(sums)) = (other_inputs.try_into(), (&mut *other_sums).try_into()) {
                        multiply_run::<S, _, $tokens>(s, run, (inputs, at), sums);
                        continue;
                    }
                )*};
            }
            others!(1 2 3);
        }
    }
}

/// A function of its own, so that types which differ only in their scales share its code.
#[inline(never)]
fn sweep_unpacked<S: Simd, const BITS: usize, const MIN: bool>(
    s: S,
    runs: &[UnpackedRun],
    ahead: Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let run = |index: usize| Unpacked::<BITS, MIN>(&runs[index]);
    sweep(s, &Runs { run, len: runs.len(), ahead }, inputs, sums);
}

/// A chunk of a panel, which many tokens pass over in groups.
struct Runs<F> {
    run: F,
    len: usize,
    ahead: Ahead,
}

impl<S: Simd, W: Run, F: Fn(usize) -> W> Tile<S> for Runs<F> {
    type Inputs = Inputs;
    const TOKENS: usize = S::TILES.int_tokens;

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
                    multiply_run(s, (self.run)(index), (inputs, index), sums);
                }
            },
        );
    }
}
