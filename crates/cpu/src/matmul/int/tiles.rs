//! The product with quantized weights on AMX.
//!
//! Tiles find each group's integer sums for 16 tokens, and vectors take the usual float step meanwhile:
//!
//! ```text
//! for tile in tokens:
//!     for group in chunk:
//!         for half in panel:
//!             wholes = the finished product of this group
//!             start the product of the next group
//!             sums += wholes * scales
//! ```
//!
//! Using more tiles, for more products under way, was slower whenever the core's other thread was busy.

use bytemuck::cast_slice;
use redpoll_core::{Table, blocks::RUN};

use super::{Chunk, PackedChunk, unpack_chunk};
use crate::{
    isa::{
        Simd,
        amx::{Amx, TILE_ROWS, Tiles},
    },
    matmul::{
        ahead::Ahead,
        layout::{KERNELS, Meaning, QUADS},
        packed::Packed,
        panels::Panels,
        rounding::{CHUNK_RUNS, InputRun, Inputs},
        run::{Arithmetic, Run, Unpacked, add_group},
        tile::Sums,
    },
    memory::Line,
};

/// Up to this many tokens are quicker in vectors.
pub(super) const FEW_TOKENS: usize = 8;

#[inline(never)]
pub(super) fn multiply<const K: usize>(
    amx: Amx,
    panels: &Panels<'_>,
    table: &Table,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    let s = amx.vectors();
    let Arithmetic { minimum, groups, .. } = Packed::<K>::ARITHMETIC;
    let token_tiles = panels.tokens().div_ceil(TILE_ROWS);
    let mut tiles = amx.configure(panels.tokens().min(TILE_ROWS), RUN / groups);
    let kernel = match (minimum, groups) {
        (false, 1) => multiply_chunk::<_, false, 1>,
        (false, _) => multiply_chunk::<_, false, 2>,
        (true, 1) => multiply_chunk::<_, true, 1>,
        (true, _) => multiply_chunk::<_, true, 2>,
    };
    panels.for_each_chunk(sums, |chunk, sums| {
        let runs = chunk.columns / RUN;
        let ahead = Ahead::new(chunk.weights, chunk.upcoming, (1 + token_tiles * groups) * runs);
        let packed = SignedChunk(PackedChunk::<K> { lines: chunk.weights, table });
        let unpacked = unpack_chunk(s, &packed, runs, &ahead, scratch);
        kernel(s, &mut tiles, unpacked, &ahead, cast_slice(chunk.inputs), sums);
    });
}

#[inline(never)]
fn multiply_chunk<S: Simd, const MINIMUM: bool, const GROUPS: usize>(
    s: S,
    tiles: &mut Tiles,
    lines: &[Line],
    ahead: &Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let chunk = Unpacked::<true, MINIMUM, GROUPS, false>(lines);
    let (whole_tiles, _) = inputs.as_chunks::<TILE_ROWS>();
    let (whole_sums, last_sums) = sums.as_chunks_mut::<TILE_ROWS>();
    s.enter(
        #[inline(always)]
        || {
            for (inputs, sums) in whole_tiles.iter().zip(whole_sums) {
                multiply_tile(s, tiles, chunk, ahead, inputs, sums);
            }
            if !last_sums.is_empty() {
                // This tile starts earlier, and repeats some tokens.
                let inputs = &inputs[inputs.len() - tiles.rows()..];
                multiply_tile(s, tiles, chunk, ahead, inputs, last_sums);
            }
        },
    );
}

/// Multiplies a tile of `inputs`. `sums` are those of its last tokens.
#[inline(always)]
fn multiply_tile<S: Simd, const MINIMUM: bool, const GROUPS: usize>(
    s: S,
    tiles: &mut Tiles,
    chunk: Unpacked<'_, true, MINIMUM, GROUPS, false>,
    ahead: &Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let groups = chunk.runs().min(CHUNK_RUNS) * GROUPS;
    let group_lines = 2 * QUADS / GROUPS;
    let codes = |index: usize| &chunk.run(index / GROUPS).0[index % GROUPS * group_lines..][..group_lines];
    let offset = |index: usize| index / GROUPS * size_of::<InputRun>() + index % GROUPS * RUN / GROUPS;
    let wanted = inputs.len() - sums.len()..inputs.len();
    let mut wholes = [[Line::ZERO; TILE_ROWS]; 2];

    tiles.load_inputs(inputs, offset(0));
    tiles.multiply_half::<0>(codes(0));
    tiles.multiply_half::<1>(codes(0));
    for index in 0..groups {
        let next = index + 1;
        ahead.step();

        tiles.store_half::<0>(&mut wholes[0]);
        if next < groups {
            tiles.load_inputs(inputs, offset(next));
            tiles.multiply_half::<0>(codes(next));
        }
        add_half(s, chunk, index, 0, &wholes[0][wanted.clone()], &inputs[wanted.clone()], sums);

        tiles.store_half::<1>(&mut wholes[1]);
        if next < groups {
            tiles.multiply_half::<1>(codes(next));
        }
        add_half(s, chunk, index, 1, &wholes[1][wanted.clone()], &inputs[wanted.clone()], sums);
    }
}

/// The float step of group `index` of a chunk, for one `half` of the panel and each token.
#[inline(always)]
fn add_half<S: Simd, C: Chunk>(
    s: S,
    chunk: C,
    index: usize,
    half: usize,
    wholes: &[Line],
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let run = index / C::Run::ARITHMETIC.groups;
    let group = index % C::Run::ARITHMETIC.groups;
    let factors = chunk.run(run);
    let scale = factors.scale(s, group, half);
    let minimum =
        if const { C::Run::ARITHMETIC.minimum } { Some(factors.minimum(s, group, half)) } else { None };
    for token in 0..sums.len() {
        let whole = s.load_bytes(&wholes[token].0);
        add_group(s, whole, scale, minimum, &inputs[token][run], group, &mut sums[token][half]);
    }
}

/// Gives signed codes. Tiles multiply those as they are, so a sum needs no start.
struct SignedChunk<'a, const K: usize>(PackedChunk<'a, K>);

#[derive(Clone, Copy)]
struct SignedRun<'a, const K: usize>(Packed<'a, K>);

impl<'a, const K: usize> Chunk for SignedChunk<'a, K> {
    type Run = SignedRun<'a, K>;

    #[inline(always)]
    fn run(&self, index: usize) -> Self::Run {
        SignedRun(self.0.run(index))
    }
}

impl<const K: usize> Run for SignedRun<'_, K> {
    const ARITHMETIC: Arithmetic = Arithmetic { signed: true, ..Packed::<K>::ARITHMETIC };

    #[inline(always)]
    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints {
        let codes = self.0.codes(s, quad, half);
        if const { KERNELS[K].bits == 8 || !matches!(KERNELS[K].meaning, Meaning::Centred) } {
            return codes;
        }
        // code − zero = (code + 128 − zero) with its top bit flipped, and that sum carries into no other byte.
        let each_byte = |byte: u8| i32::from_ne_bytes([byte; 4]);
        let raised = s.add_ints(codes, s.splat_int(each_byte(128 - (1 << (KERNELS[K].bits - 1)))));
        s.xor(raised, s.splat_int(each_byte(128)))
    }

    #[inline(always)]
    fn scale<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats {
        self.0.scale(s, group, half)
    }

    #[inline(always)]
    fn minimum<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats {
        self.0.minimum(s, group, half)
    }
}
