//! Rotates a chunk of a token's inputs, and rounds it to 8 bits with one scale.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use redpoll_core::{
    blocks::RUN,
    rotated::{CHUNK, SIGNS, windows},
};

use crate::{
    isa::{Floats, LANES, Simd},
    math::ROUNDER,
    matmul::{layout::QUADS, rounding::centred_start},
};

const CHUNK_RUNS: usize = CHUNK / RUN;

/// One token's inputs for a chunk. Its 19 lines keep tokens out of each other's cache sets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Inputs {
    pub(super) quads: [[i32; QUADS]; CHUNK_RUNS],
    /// For each run that begins a series, where its sum starts, so that codes can stay unsigned.
    pub(super) starts: [i32; CHUNK_RUNS],
    pub(super) scale: f32,
    /// The sum of all the rounded inputs.
    pub(super) total: i32,
    padding: [i32; LANES - 2],
}

/// Runs in a series. A [short sum](Simd::SHORT_SUMS) holds 32 products of four bits, or 16 of five.
pub(super) const fn series_runs<S: Simd>(bits: usize) -> usize {
    if S::SHORT_SUMS && bits == 5 { 1 } else { 2 }
}

impl Inputs {
    /// Fills it from whole groups of `values`, which it overwrites, for weights of `bits`.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, s: S, values: &mut [[f32; LANES]], bits: usize) {
        for window in windows(values.len() * LANES) {
            rotate(s, &mut values[window.start / LANES..window.end / LANES]);
        }
        let mut largest = s.zero();
        for lanes in &*values {
            largest = largest.max(s.load(lanes).max(s.zero() - s.load(lanes)));
        }
        let scale = largest.largest() * (1.0 / 127.0);
        // Below this, the inverse overflows; such a chunk counts as zero.
        let inverse = s.splat(if scale > 1e-38 { 1.0 / scale } else { 0.0 });

        let series_vectors = series_runs::<S>(bits) * RUN / LANES;
        let bytes: &mut [[i8; LANES]] = cast_slice_mut(&mut self.quads);
        let mut total = s.zero();
        for (series, (values, bytes)) in
            values.chunks(series_vectors).zip(bytes.chunks_mut(series_vectors)).enumerate()
        {
            let mut sum = s.zero();
            for (lanes, bytes) in values.iter().zip(bytes) {
                let rounded = s.load(lanes) * inverse + s.splat(ROUNDER) - s.splat(ROUNDER);
                *bytes = rounded.to_i8();
                sum = sum + rounded;
            }
            if bits < 8 {
                self.starts[series * series_runs::<S>(bits)] =
                    centred_start(s, sum, sum.sum(), 1 << (bits - 1));
            }
            total = total + sum;
        }
        // A maximum can pass over a NaN, and a byte cannot hold one. The sum has it, and the scale
        // takes it to every output.
        let total = total.sum();
        self.scale = if total.is_nan() { total } else { scale };
        self.total = total as i32;
    }
}

/// One window of [`redpoll_core::rotated::rotate`], with the same bits.
#[inline(always)]
fn rotate<S: Simd>(s: S, window: &mut [[f32; LANES]]) {
    let norm = s.splat(1.0 / ((window.len() * LANES) as f32).sqrt());
    let signs = SIGNS.as_chunks::<LANES>().0.as_chunks::<4>().0;
    // Each group goes through its own six steps in registers.
    for (group, signs) in window.as_chunks_mut::<4>().0.iter_mut().zip(signs) {
        let mut vectors = [s.zero(); 4];
        for i in 0..4 {
            vectors[i] = (s.load(&group[i]) * (s.load(&signs[i]) * norm)).hadamard();
        }
        let [a, b, c, d] = vectors;
        let [a, b, c, d] = [a + b, a - b, c + d, c - d];
        *group = [(a + c).to_array(), (b + d).to_array(), (a - c).to_array(), (b - d).to_array()];
    }
    for step in 2..window.len().ilog2() {
        for pair in window.chunks_exact_mut(2 << step) {
            let (lows, highs) = pair.split_at_mut(1 << step);
            for (low, high) in lows.iter_mut().zip(highs) {
                (*low, *high) =
                    ((s.load(low) + s.load(high)).to_array(), (s.load(low) - s.load(high)).to_array());
            }
        }
    }
}
