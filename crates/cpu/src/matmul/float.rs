//! Products with float weights. Attention uses them too, on its keys and values.

use bytemuck::Pod;

use super::tile::{Ahead, STREAM_AHEAD, Sums, Tile, sweep};
use crate::{
    isa::{Floats, LANES, Simd, prefetch},
    memory::Line,
};

/// Columns multiplied at a time: few enough that their weights stay in the first-level cache.
pub(crate) const CHUNK: usize = 256;

/// One token's inputs for a chunk. The extra line keeps tokens out of each other's cache sets.
pub(crate) type Inputs = [f32; CHUNK + LANES];

/// A stored float type.
pub(crate) trait Element {
    /// Sixteen of them.
    type Lanes: Pod;

    fn load<S: Simd>(s: S, lanes: &Self::Lanes) -> S::Floats;
}

/// One column of a panel.
pub(crate) type Column<E> = [<E as Element>::Lanes; 2];

macro_rules! element {
    ($name:ident, $bits:ty, $load:ident) => {
        pub(crate) struct $name;

        impl Element for $name {
            type Lanes = [$bits; LANES];

            #[inline(always)]
            fn load<S: Simd>(s: S, lanes: &Self::Lanes) -> S::Floats {
                s.$load(lanes)
            }
        }
    };
}

element!(F32, f32, load);
element!(F16, u16, load_f16);
element!(BF16, u16, load_bf16);

/// Columns between two turns of prefetching.
const STEP: usize = 8;

struct Columns<'a, E: Element> {
    columns: &'a [Column<E>],
    ahead: Ahead,
    /// Whether one token is all there is, so that each weight is used once, straight from memory.
    streaming: bool,
}

impl<S: Simd, E: Element> Tile<S> for Columns<'_, E> {
    type Inputs = Inputs;
    const TOKENS: usize = S::TILES.float_tokens;

    #[inline(always)]
    fn multiply<const H: usize, const T: usize>(
        &self,
        s: S,
        first_half: usize,
        inputs: &[Inputs; T],
        sums: &mut [Sums; T],
    ) {
        let first_half = first_half.min(2 - H);
        let mut totals = [[s.zero(); H]; T];
        for token in 0..T {
            for h in 0..H {
                totals[token][h] = s.load(&sums[token][first_half + h]);
            }
        }
        macro_rules! add_column {
            ($column:expr, $index:expr) => {
                let mut weights = [s.zero(); H];
                for h in 0..H {
                    weights[h] = E::load(s, &$column[first_half + h]);
                }
                for token in 0..T {
                    let input = s.splat(inputs[token][$index]);
                    for h in 0..H {
                        totals[token][h] = weights[h].mul_add(input, totals[token][h]);
                    }
                }
            };
        }
        let columns = &self.columns[..self.columns.len().min(CHUNK)];
        let (steps, rest) = columns.as_chunks::<STEP>();
        for step in 0..steps.len().min(CHUNK / STEP) {
            if T == 1 && self.streaming {
                let ahead = steps[step].as_ptr().cast::<Line>().wrapping_add(STREAM_AHEAD);
                for line in 0..size_of_val(&steps[step]) / Line::BYTES {
                    prefetch(ahead.wrapping_add(line));
                }
            } else {
                self.ahead.step();
            }
            for column in 0..STEP {
                add_column!(steps[step][column], step * STEP + column);
            }
        }
        for (column, index) in rest.iter().zip(steps.len() * STEP..CHUNK) {
            add_column!(column, index);
        }
        for token in 0..T {
            for h in 0..H {
                sums[token][first_half + h] = totals[token][h].to_array();
            }
        }
    }
}

/// Adds to each token's `sums` the product of its `inputs` with at most [`CHUNK`] `columns`, one
/// column after another.
#[inline(never)]
pub(crate) fn multiply<S: Simd, E: Element>(
    s: S,
    columns: &[Column<E>],
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    assert!(columns.len() <= CHUNK && inputs.len() == sums.len());
    let ahead = Ahead::of::<S, _>(columns, inputs.len(), S::TILES.float_tokens, columns.len() / STEP);
    sweep(s, &Columns::<E> { columns, ahead, streaming: inputs.len() == 1 }, inputs, sums);
}
