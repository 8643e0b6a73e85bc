//! The byte product on AMX.
//!
//! A tile of weights is one half of a group as it lies: 16 lines, each with a quad for 16 rows.
//!
//! ```text
//! for two tiles of 16 tokens:
//!     for group in chunk:
//!         wholes[tile][half] += inputs[tile][group] · weights[group][half]       four instructions
//!     sums += wholes * scales
//! ```

use bytemuck::cast_slice;
use redpoll_core::rotated::GROUP;

use super::{
    FEW_TOKENS, Inputs, add_whole,
    layout::{Chunk, GROUP_LINES},
};
use crate::{
    isa::{
        Simd,
        amx::{Amx, TILE_ROWS, Tiles},
    },
    matmul::{Sums, ahead::Ahead, panels::Panels},
    memory::Line,
};

/// Whether tiles are quicker than vectors for this many `tokens`. Only R8 needs no unpacking for them.
pub(super) fn pay_for(bits: usize, tokens: usize) -> bool {
    tokens > if bits == 8 { 4 } else { FEW_TOKENS }
}

#[inline(never)]
pub(super) fn multiply<const BITS: usize>(
    amx: Amx,
    panels: &Panels<'_>,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    let s = amx.vectors();
    let tokens = panels.tokens();
    let mut tiles = amx.configure(tokens.min(TILE_ROWS), GROUP);
    panels.for_each_chunk(sums, |part, sums| {
        let mut chunk = Chunk::new(BITS, part.weights, part.columns);
        let passes = tokens.div_ceil(2 * TILE_ROWS) + usize::from(BITS < 8);
        let ahead = Ahead::new(part.weights, part.upcoming, passes * chunk.groups());
        if const { BITS < 8 } {
            chunk = chunk.multiplied_out::<_, BITS>(s, 0, &ahead, scratch);
        }
        s.enter(
            #[inline(always)]
            || multiply_chunk(s, &mut tiles, &chunk, &ahead, cast_slice(part.inputs), sums),
        );
    });
}

#[inline(always)]
fn multiply_chunk<S: Simd>(
    s: S,
    tiles: &mut Tiles,
    chunk: &Chunk<'_>,
    ahead: &Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let rows = tiles.rows();
    let mut wholes = [[[Line::ZERO; 2]; TILE_ROWS]; 2];
    for done in (0..inputs.len()).step_by(2 * rows) {
        // A last tile that would pass the end starts earlier, and repeats some tokens.
        let starts = [done, done + rows].map(|start| start.min(inputs.len() - rows));
        let count = if done + rows < inputs.len() { 2 } else { 1 };
        let tokens = starts.map(|start| &inputs[start..start + rows]);
        tiles.clear();
        for (group, weights) in chunk.codes.as_chunks::<GROUP_LINES>().0.iter().enumerate() {
            ahead.step();
            tiles.add_products(weights, tokens[0], (count == 2).then_some(tokens[1]), group * GROUP);
        }
        tiles.store(&mut wholes[..count]);
        for tile in 0..count {
            for token in done + tile * rows..starts[tile] + rows {
                for half in 0..2 {
                    let whole = s.load_bytes(&wholes[tile][token - starts[tile]][half].0);
                    add_whole(s, chunk, half, whole, &inputs[token], &mut sums[token]);
                }
            }
        }
    }
}
