//! Gated DeltaNet's recurrence.
//!
//! A head's memory, 64 KiB in Qwen3.5, outgrows the first-level cache. Its strips are independent, so
//! each is taken through a whole block of tokens before the next is touched.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use redpoll_core::backend::{GatedDelta, Segment};

use crate::{
    Buffer, Cpu,
    heads::{Head, Lanes, for_each_head, strips},
    isa::{Floats, LANES, Simd, prefetch},
    norm::normalize,
};

/// Tokens in a block. No result depends on it.
const BLOCK: usize = 32;

/// A block of one head's tokens. Each array has a row of `stride` values for each token.
struct Block<'a> {
    len: usize,
    stride: usize,
    key_size: usize,
    queries: &'a mut [f32],
    keys: &'a mut [f32],
    /// `v`, which `q · S` replaces.
    values: &'a mut [f32],
    /// `α`.
    decays: [f32; BLOCK],
    /// `β`.
    rates: [f32; BLOCK],
}

pub(crate) fn gated_delta(
    cpu: &mut Cpu,
    segments: &mut [Segment<'_, Cpu>],
    op: &GatedDelta<'_, Cpu>,
    out: &mut Buffer,
) {
    let isa = cpu.isa;
    for_each_head(cpu, segments, op.layer, 3 * BLOCK, out, |mut head, scratch| {
        dispatch!(isa, |s| run(s, op, &mut head, cast_slice_mut(scratch)))
    });
}

#[inline(always)]
fn run<S: Simd>(s: S, op: &GatedDelta<'_, Cpu>, head: &mut Head<'_>, scratch: &mut [f32]) {
    let size = head.channels.len();
    let key_size = head.memory.len() / size.div_ceil(LANES);
    let stride = scratch.len() / (3 * BLOCK);
    let (queries, rest) = scratch.split_at_mut(BLOCK * stride);
    let (keys, values) = rest.split_at_mut(BLOCK * stride);
    let mut block =
        Block { len: 0, stride, key_size, queries, keys, values, decays: [0.0; BLOCK], rates: [0.0; BLOCK] };
    for start in head.rows.clone().step_by(BLOCK) {
        let rows = start..head.rows.end.min(start + BLOCK);
        block.fill(s, op, head, rows.clone());
        for_strips!(S, size.div_ceil(LANES), |first, J| {
            let strips = strips::<J>(head.memory, key_size, first);
            s.enter(
                #[inline(always)]
                || block.advance(s, strips, first),
            );
        });
        for (token, row) in rows.enumerate() {
            normalize(s, &block.values[token * stride..][..size], op.norm, 0..size, head.output(row));
        }
    }
}

impl Block<'_> {
    #[inline(always)]
    fn fill<S: Simd>(&mut self, s: S, op: &GatedDelta<'_, Cpu>, head: &Head<'_>, rows: Range<usize>) {
        let key_width = op.key_heads * self.key_size;
        let query_start = head.index % op.key_heads * self.key_size;
        let key_start = key_width + query_start;
        let value_start = 2 * key_width + head.channels.start;
        let query_scale = 1.0 / (self.key_size as f32).sqrt();
        self.len = rows.len();
        for (token, row) in rows.enumerate() {
            let own = token * self.stride..(token + 1) * self.stride;
            let query = head.columns(op.qkv, row, query_start..query_start + self.key_size);
            scale_to(s, query, query_scale, &mut self.queries[own.clone()]);
            let key = head.columns(op.qkv, row, key_start..key_start + self.key_size);
            scale_to(s, key, 1.0, &mut self.keys[own.clone()]);
            let value = head.columns(op.qkv, row, value_start..value_start + head.channels.len());
            for at in (0..value.len()).step_by(LANES) {
                s.load_at(value, at).store_at(&mut self.values[own.clone()], at);
            }
            let time_step = softplus(op.time_step.row(row)[head.index]);
            self.decays[token] = (op.decay.values()[head.index] * time_step).exp();
            self.rates[token] = op.rate.row(row)[head.index];
        }
    }

    /// Takes `J` strips, from `first` on, through the block.
    ///
    /// ```text
    /// for each token:
    ///     change = β · (v − α · (k · S))
    ///     for each key i:  S[i] = α · S[i] + k[i] · change
    ///     y = q · S
    /// ```
    ///
    /// The next token's `k · S` is summed as `S` is written, so each token passes over `S` once.
    #[inline(always)]
    fn advance<S: Simd, const J: usize>(&mut self, s: S, strips: [&mut [Lanes]; J], first: usize) {
        let &mut Self { stride, key_size, .. } = self;
        let strips = strips.map(|strip| &mut strip[..key_size]);
        let key_of = |token: usize| &self.keys[token * stride..][..key_size];
        let mut recalled = [s.zero(); J];
        let first_key = key_of(0);
        for i in 0..key_size {
            for j in 0..J {
                recalled[j] = s.load(&strips[j][i]).mul_add(s.splat(first_key[i]), recalled[j]);
            }
        }
        for token in 0..self.len {
            let query = &self.queries[token * stride..][..key_size];
            let key = key_of(token);
            let next_key = key_of((token + 1).min(self.len - 1));
            let values = &mut self.values[token * stride..][..stride];
            let decay = s.splat(self.decays[token]);
            // The last token also fetches the next strips, which a decoding step finds cold.
            let ahead = if token + 1 == self.len { J * key_size } else { 0 };
            let [mut change, mut read] = [[s.zero(); J]; 2];
            for j in 0..J {
                let miss = s.load_at(values, (first + j) * LANES) - decay * recalled[j];
                change[j] = miss * s.splat(self.rates[token]);
                recalled[j] = s.zero();
            }
            for i in 0..key_size {
                for j in 0..J {
                    prefetch(strips[j].as_ptr().wrapping_add(ahead + i));
                    let new = change[j].mul_add(s.splat(key[i]), s.load(&strips[j][i]) * decay);
                    strips[j][i] = new.to_array();
                    read[j] = new.mul_add(s.splat(query[i]), read[j]);
                    recalled[j] = new.mul_add(s.splat(next_key[i]), recalled[j]);
                }
            }
            for j in 0..J {
                read[j].store_at(values, (first + j) * LANES);
            }
        }
    }
}

/// Writes `x · length / √(Σx² + 1e-6)` to the start of `out`.
#[inline(always)]
fn scale_to<S: Simd>(s: S, x: &[f32], length: f32, out: &mut [f32]) {
    let mut squares = s.zero();
    for at in (0..x.len()).step_by(LANES) {
        squares = s.load_at(x, at).mul_add(s.load_at(x, at), squares);
    }
    let scale = s.splat(length / (squares.sum() + 1e-6).sqrt());
    for at in (0..x.len()).step_by(LANES) {
        (s.load_at(x, at) * scale).store_at(out, at);
    }
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
