//! Products with float weights. Attention uses them too, on its keys and values.

use bytemuck::Pod;

use super::tile::{Ahead, STREAM_AHEAD, Sums, Tile, calls, sweep};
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
const STEP: usize = 64;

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
        // The inner loop's length is left unknown: unrolled, it is rescheduled until the sums spill.
        let columns = &self.columns[..self.columns.len().min(CHUNK)];
        for start in (0..columns.len()).step_by(STEP) {
            if !(T == 1 && self.streaming) {
                self.ahead.step();
            }
            for index in start..columns.len().min(start + STEP) {
                let mut weights = [s.zero(); H];
                for h in 0..H {
                    weights[h] = E::load(s, &columns[index][first_half + h]);
                }
                for line in 0..if T == 1 && self.streaming { size_of::<Column<E>>() / Line::BYTES } else { 0 }
                {
                    prefetch(columns[index].as_ptr().cast::<Line>().wrapping_add(STREAM_AHEAD + line));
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
/// column after another. Meanwhile it fetches the `next` columns, if they do not simply follow.
#[inline(never)]
pub(crate) fn multiply<S: Simd, E: Element>(
    s: S,
    columns: &[Column<E>],
    next: Option<&[Column<E>]>,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    assert!(columns.len() <= CHUNK && inputs.len() == sums.len());
    let streaming = inputs.len() == 1 && next.is_none();
    let next = next.map_or(columns.as_ptr_range().end, <[_]>::as_ptr);
    let ahead = Ahead::new(
        columns,
        next,
        calls::<S>(inputs.len(), S::TILES.float_tokens) * columns.len().div_ceil(STEP),
    );
    sweep(s, &Columns::<E> { columns, ahead, streaming }, inputs, sums);
}
