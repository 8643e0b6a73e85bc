//! What the float and the integer products share: cutting the tokens into register tiles, and
//! fetching the weights that come next.

use std::cell::Cell;

use crate::{
    isa::{LANES, Simd, prefetch},
    memory::Line,
};

/// One token's running products with the 32 rows of a panel.
pub(crate) type Sums = [[f32; LANES]; 2];

/// Some columns of a panel, ready to be multiplied with any number of tokens.
pub(super) trait Tile<S: Simd> {
    /// One token's inputs for those columns.
    type Inputs;
    /// The most tokens whose sums fit in registers.
    const TOKENS: usize;

    /// Adds the products of `H` halves of the panel, from `first_half` on, with `T` tokens to `sums`.
    fn multiply<const H: usize, const T: usize>(
        &self,
        s: S,
        first_half: usize,
        inputs: &[Self::Inputs; T],
        sums: &mut [Sums; T],
    );
}

/// Multiplies `tile` with every token, in the largest groups that fit.
#[inline(always)]
pub(super) fn sweep<S: Simd, K: Tile<S>>(s: S, tile: &K, mut inputs: &[K::Inputs], mut sums: &mut [Sums]) {
    macro_rules! in_groups_of {
        ($($tokens:literal)*) => {$(
            if const { $tokens == K::TOKENS || ($tokens < K::TOKENS && matches!($tokens, 1..=4 | 8)) } {
                let (groups, other_inputs) = inputs.as_chunks::<$tokens>();
                let (group_sums, other_sums) = sums.as_chunks_mut::<$tokens>();
                for (inputs, sums) in groups.iter().zip(group_sums) {
                    if const { S::TILES.roomy || $tokens <= 2 } {
                        s.enter(#[inline(always)] || tile.multiply::<2, $tokens>(s, 0, inputs, sums));
                    } else {
                        for half in 0..2 {
                            s.enter(#[inline(always)] || tile.multiply::<1, $tokens>(s, half, inputs, sums));
                        }
                    }
                }
                (inputs, sums) = (other_inputs, other_sums);
            }
        )*};
    }
    in_groups_of!(12 8 6 4 3 2 1);
    debug_assert!(inputs.is_empty() && sums.is_empty());
}

/// About how often a [`sweep`] calls [`Tile::multiply`].
#[inline(always)]
pub(super) fn calls<S: Simd>(tokens: usize, tile_tokens: usize) -> usize {
    tokens.div_ceil(tile_tokens) * if S::TILES.roomy || tokens <= 2 { 1 } else { 2 }
}

/// How far ahead of a single token's product the weights are fetched, in lines.
pub(super) const STREAM_AHEAD: usize = 32;

/// Fetches the next chunk of weights a few lines at a time, while this one is multiplied, so that
/// a small batch overlaps its arithmetic with its wait for memory.
pub(super) struct Ahead {
    next: Cell<*const Line>,
    end: *const Line,
    lines_per_step: usize,
}

impl Ahead {
    /// Fetches as many lines from `next` on as `chunk` has, over about `steps` calls of [`Ahead::step`].
    #[inline(always)]
    pub fn new<T>(chunk: &[T], next: *const T, steps: usize) -> Self {
        let (next, lines) = (next.cast::<Line>(), size_of_val(chunk) / Line::BYTES);
        let lines_per_step = lines.div_ceil(steps.max(1));
        Self { next: Cell::new(next), end: next.wrapping_add(lines), lines_per_step }
    }

    #[inline(always)]
    pub fn step(&self) {
        let mut next = self.next.get();
        if next < self.end {
            let stop = next.wrapping_add(self.lines_per_step);
            while next < stop {
                prefetch(next);
                next = next.wrapping_add(1);
            }
            self.next.set(next);
        }
    }
}
