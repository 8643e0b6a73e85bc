//! Products with float weights. Attention uses them too, on its keys and values.
//!
//! ```text
//! for chunk in columns:                  256 of them
//!     for tile in tokens:                its sums stay in registers
//!         for column in chunk:
//!             weights = widen(panel[column])             32 rows, in two vectors
//!             for token in tile:
//!                 sums[token] += weights * inputs[token][column]
//! ```

use bytemuck::{Pod, cast_slice};

use super::{
    ahead::{Ahead, Upcoming},
    panels::Panels,
    tile::{Halves, InPasses, Sums, passes, sweep},
};
use crate::isa::{Floats, LANES, Simd};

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

/// Columns between two turns of prefetching, which is all that a few tokens wait for.
#[inline(always)]
const fn step(tokens: usize) -> usize {
    if tokens <= 2 { 8 } else { 64 }
}

struct Columns<'a, E: Element> {
    columns: &'a [Column<E>],
    ahead: Ahead,
    step: usize,
}

impl<S: Simd, E: Element> Halves<S> for Columns<'_, E> {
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
        // The inner loop's length is left unknown: unrolled, it is rescheduled until the sums spill.
        let columns = &self.columns[..self.columns.len().min(CHUNK)];
        for start in (0..columns.len()).step_by(self.step) {
            self.ahead.step();
            for index in start..columns.len().min(start + self.step) {
                let mut weights = [s.zero(); H];
                for h in 0..H {
                    weights[h] = E::load(s, &columns[index][first_half + h]);
                }
                for token in 0..T {
                    let input = s.splat(inputs[token][index]);
                    for h in 0..H {
                        totals[token][h] = weights[h].mul_add(input, totals[token][h]);
                    }
                }
            }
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
    upcoming: Upcoming,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    assert!(columns.len() <= CHUNK && inputs.len() == sums.len());
    let step = step(inputs.len());
    let steps = inputs.len().div_ceil(S::TILES.float_tokens)
        * passes::<S>(inputs.len())
        * columns.len().div_ceil(step);
    let tile = Columns::<E> { columns, ahead: Ahead::new(columns, upcoming, steps), step };
    sweep(s, &InPasses(tile), inputs, sums);
}

/// Adds the products of `panels` with their inputs to `sums`: the first panel's for each token, then the next's.
#[inline(never)]
pub(super) fn multiply_panels<S: Simd, E: Element>(s: S, panels: &Panels<'_>, sums: &mut [Sums]) {
    panels.for_each_chunk(sums, |chunk, sums| {
        multiply::<S, E>(s, cast_slice(chunk.weights), chunk.upcoming, cast_slice(chunk.inputs), sums);
    });
}
