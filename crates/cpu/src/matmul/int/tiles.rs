//! The product with quantized weights on AMX.
//!
//! Tiles find each run's integer sums for 16 tokens, and vectors take the usual float step meanwhile:
//!
//! ```text
//! for tile in tokens:
//!     for run in chunk:
//!         for half in panel:
//!             wholes = the finished product of this run
//!             start the product of the next run
//!             sums += wholes * scales
//! ```

use bytemuck::cast_slice;
use redpoll_core::{Table, blocks::RUN};

use super::{Chunk, PackedChunk, unpack_chunk};
use crate::{
    isa::{
        Simd,
        amx::{Amx, TILE_ROWS, Tiles},
        prefetch,
    },
    matmul::{
        ahead::Ahead,
        layout::{Codes, KERNELS, Meaning, QUADS},
        packed::Packed,
        panels::Panels,
        rounding::{CHUNK_RUNS, InputRun, Inputs},
        run::{Arithmetic, Run, Unpacked, add_group},
        tile::Sums,
    },
    memory::Line,
};

/// Whether tiles are quicker than vectors for this many `tokens`. With two float steps in a run,
/// they never are.
pub(super) fn pay_for(layout: Codes, tokens: usize) -> bool {
    layout.scales.groups() == 1 && tokens >= 2 * TILE_ROWS
}

#[inline(never)]
pub(super) fn multiply<const K: usize>(
    amx: Amx,
    panels: &Panels<'_>,
    table: &Table,
    sums: &mut [Sums],
    scratch: &mut [Line],
) {
    let s = amx.vectors();
    let token_tiles = panels.tokens().div_ceil(TILE_ROWS);
    let mut tiles = amx.configure(TILE_ROWS, RUN);
    let kernel =
        if KERNELS[K].has_minimum() { multiply_chunk::<_, true> } else { multiply_chunk::<_, false> };
    panels.for_each_chunk(sums, |chunk, sums| {
        let runs = chunk.columns / RUN;
        let ahead = Ahead::new(chunk.weights, chunk.upcoming, (1 + token_tiles) * runs);
        let packed = SignedChunk(PackedChunk::<K> { lines: chunk.weights, table });
        let unpacked = unpack_chunk(s, &packed, runs, &ahead, scratch);
        kernel(s, &mut tiles, unpacked, &ahead, cast_slice(chunk.inputs), sums);
    });
}

#[inline(never)]
fn multiply_chunk<S: Simd, const MINIMUM: bool>(
    s: S,
    tiles: &mut Tiles,
    lines: &[Line],
    ahead: &Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let chunk = Unpacked::<true, MINIMUM, 1, false>(lines);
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
                let inputs = &inputs[inputs.len() - TILE_ROWS..];
                multiply_tile(s, tiles, chunk, ahead, inputs, last_sums);
            }
        },
    );
}

/// Multiplies a tile of `inputs`. `sums` are those of its last tokens.
#[inline(always)]
fn multiply_tile<S: Simd, const MINIMUM: bool>(
    s: S,
    tiles: &mut Tiles,
    chunk: Unpacked<'_, true, MINIMUM, 1, false>,
    ahead: &Ahead,
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let runs = chunk.runs().min(CHUNK_RUNS);
    let codes = |run: usize| &chunk.run(run).0[..2 * QUADS];
    let offset = |run: usize| run * size_of::<InputRun>();
    let wanted = inputs.len() - sums.len()..inputs.len();
    let mut wholes = [[Line::ZERO; TILE_ROWS]; 2];

    tiles.load_inputs(inputs, offset(0));
    tiles.load_weights::<0>(codes(0));
    tiles.multiply_half::<0>();
    tiles.load_weights::<1>(codes(0));
    tiles.multiply_half::<1>();
    // Tiles are not renamed as vectors are, so each load and product goes as early as its tile is free.
    for run in 0..runs {
        let next = run + 1;
        if next < runs {
            tiles.load_inputs(inputs, offset(next));
            tiles.load_weights::<0>(codes(next));
        }
        tiles.store_half::<0>(&mut wholes[0]);
        if next < runs {
            tiles.multiply_half::<0>();
        }
        ahead.step();
        fetch_token(inputs.as_ptr_range().end.wrapping_add(run));
        add_half(s, chunk, run, 0, &wholes[0][wanted.clone()], &inputs[wanted.clone()], sums);

        if next < runs {
            tiles.load_weights::<1>(codes(next));
        }
        tiles.store_half::<1>(&mut wholes[1]);
        if next < runs {
            tiles.multiply_half::<1>();
        }
        add_half(s, chunk, run, 1, &wholes[1][wanted.clone()], &inputs[wanted.clone()], sums);
    }
}

/// Asks for one token's inputs. With a token for each run, the next tile's arrive in time.
#[inline(always)]
fn fetch_token(inputs: *const Inputs) {
    for line in 0..size_of::<Inputs>() / Line::BYTES {
        prefetch(inputs.cast::<Line>().wrapping_add(line));
    }
}

/// The float step of a `run`, for one `half` of the panel and each token.
#[inline(always)]
fn add_half<S: Simd, C: Chunk>(
    s: S,
    chunk: C,
    run: usize,
    half: usize,
    wholes: &[Line],
    inputs: &[Inputs],
    sums: &mut [Sums],
) {
    let factors = chunk.run(run);
    let scale = factors.scale(s, 0, half);
    let minimum = if const { C::Run::ARITHMETIC.minimum } { Some(factors.minimum(s, 0, half)) } else { None };
    for token in 0..sums.len() {
        let whole = s.load_bytes(&wholes[token].0);
        add_group(s, whole, scale, minimum, &inputs[token][run], 0, &mut sums[token][half]);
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
