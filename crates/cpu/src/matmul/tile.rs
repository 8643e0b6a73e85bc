//! What the float and the integer products share: cutting the tokens into register tiles.

use crate::isa::{LANES, Simd};

/// One token's running products with the 32 rows of a panel.
pub(crate) type Sums = [[f32; LANES]; 2];

/// Some columns of a panel, ready to be multiplied with any number of tokens.
pub(super) trait Tile<S: Simd> {
    /// One token's inputs for those columns.
    type Inputs;
    /// The most tokens whose sums fit in registers.
    const TOKENS: usize;
    /// The largest tile for the tokens that are left over. Each size is more code to compile.
    const LEFT_OVER: usize;

    /// Adds the products with `T` tokens to `sums`, through [`Simd::enter`].
    fn multiply<const T: usize>(&self, s: S, inputs: &[Self::Inputs; T], sums: &mut [Sums; T]);
}

/// Two passes, one for each half of the panel, where registers cannot hold the sums of both.
#[inline(always)]
pub(super) const fn passes<S: Simd>(tokens: usize) -> usize {
    if S::TILES.roomy || tokens <= 2 { 1 } else { 2 }
}

/// A [`Tile`] that keeps its sums in registers through all its columns, for one half of the panel or both.
pub(super) trait Halves<S: Simd> {
    type Inputs;
    const TOKENS: usize;

    /// Adds to `sums` the products of `H` halves of the panel, from `first_half` on.
    fn multiply<const H: usize, const T: usize>(
        &self,
        s: S,
        first_half: usize,
        inputs: &[Self::Inputs; T],
        sums: &mut [Sums; T],
    );
}

/// Runs [`Halves`] in as many [`passes`] as the registers need.
pub(super) struct InPasses<K>(pub K);

impl<S: Simd, K: Halves<S>> Tile<S> for InPasses<K> {
    type Inputs = K::Inputs;
    const TOKENS: usize = K::TOKENS;
    const LEFT_OVER: usize = 8;

    #[inline(always)]
    fn multiply<const T: usize>(&self, s: S, inputs: &[K::Inputs; T], sums: &mut [Sums; T]) {
        if const { passes::<S>(T) == 1 } {
            s.enter(
                #[inline(always)]
                || self.0.multiply::<2, T>(s, 0, inputs, sums),
            );
        } else {
            for half in 0..2 {
                s.enter(
                    #[inline(always)]
                    || self.0.multiply::<1, T>(s, half, inputs, sums),
                );
            }
        }
    }
}

/// Multiplies `tile` with every token, in the largest tiles that fit.
#[inline(always)]
pub(super) fn sweep<S: Simd, K: Tile<S>>(s: S, tile: &K, mut inputs: &[K::Inputs], mut sums: &mut [Sums]) {
    macro_rules! in_groups_of {
        ($($tokens:literal)*) => {$(
            if const { $tokens == K::TOKENS || ($tokens < K::TOKENS && $tokens <= K::LEFT_OVER && $tokens != 6) } {
                let (groups, other_inputs) = inputs.as_chunks::<$tokens>();
                let (group_sums, other_sums) = sums.as_chunks_mut::<$tokens>();
                for (inputs, sums) in groups.iter().zip(group_sums) {
                    tile.multiply(s, inputs, sums);
                }
                (inputs, sums) = (other_inputs, other_sums);
            }
        )*};
    }
    in_groups_of!(12 8 6 4 3 2 1);
    debug_assert!(inputs.is_empty() && sums.is_empty());
}

/// Evaluates `$body` on arrays of up to four tokens' `$inputs` and `$sums`, until all are done. Only
/// sizes up to `$most` are compiled.
macro_rules! in_small_tiles {
    ($most:expr, $inputs:expr, $sums:expr, |$tile:ident, $tile_sums:ident| $body:expr) => {{
        let mut inputs = &$inputs[..];
        let mut sums = &mut $sums[..];
        if const { $most >= 4 } {
            let (tiles, other_inputs) = inputs.as_chunks::<4>();
            let (tile_sums, other_sums) = sums.as_chunks_mut::<4>();
            for ($tile, $tile_sums) in tiles.iter().zip(tile_sums) {
                $body;
            }
            inputs = other_inputs;
            sums = other_sums;
        }
        in_small_tiles!(@last $most, inputs, sums, $tile, $tile_sums, $body, 1 2 3);
    }};
    (@last $most:expr, $inputs:ident, $sums:ident, $tile:ident, $tile_sums:ident, $body:expr, $($tokens:literal)*) => {
        $(
            if const { $most >= $tokens }
                && let Some($tile) = $inputs.as_array::<$tokens>()
                && let Some($tile_sums) = $sums.as_mut_array::<$tokens>()
            {
                $body;
            } else
        )* {}
    };
}

pub(super) use in_small_tiles;
