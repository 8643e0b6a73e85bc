//! The operators that only encoders use. Each row belongs to one text, given as a range of rows, and its
//! result depends on that text alone, so texts share a batch with no padding.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::{
    Buffer, Cpu,
    buffer::SharedBuffer,
    isa::{Floats, LANES, Simd},
    math::exp,
    memory::Line,
};

/// Queries whose sums are in registers together.
const TILE: usize = 4;

/// What [`Cpu::attend_both_ways`] reads. Each buffer has all the heads of a token in one row.
pub struct BothWays<'a> {
    /// The queries.
    pub query: &'a Buffer,
    /// The keys.
    pub key: &'a Buffer,
    /// The values.
    pub value: &'a Buffer,
    /// Divides the buffers' width.
    pub heads: usize,
}

impl Cpu {
    /// Attention in which each token sees all of its own text, scaled by `head_size^−½`. The `texts` cover
    /// the rows in order.
    pub fn attend_both_ways(&mut self, texts: &[Range<usize>], op: &BothWays<'_>, out: &mut Buffer) {
        let mut rows = 0;
        for text in texts {
            assert!(text.start == rows && text.end > rows, "the texts overlap or leave a gap");
            rows = text.end;
        }
        assert_eq!(rows, op.query.rows());
        let isa = self.isa;
        let size = op.query.width() / op.heads;
        let longest = texts.iter().map(Range::len).max().unwrap_or(0).next_multiple_of(LANES);
        let scratch_values = longest * (size + size.next_multiple_of(LANES) + TILE);
        let out = out.share(rows, op.query.width());
        let lines = (scratch_values * size_of::<f32>()).div_ceil(Line::BYTES);
        self.pool.run_with_scratch(texts.len() * op.heads, lines, |task, scratch| {
            let text = texts[task / op.heads].clone();
            let head = task % op.heads;
            dispatch!(isa, |s| attend(
                s,
                op,
                text,
                head * size..(head + 1) * size,
                &out,
                cast_slice_mut(scratch)
            ));
        });
    }

    /// `x[i] += table[rows[i]]`.
    pub fn add_rows(&mut self, table: &Buffer, rows: &[u32], x: &mut Buffer) {
        let width = table.width();
        assert_eq!((x.rows(), x.width()), (rows.len(), width));
        for (sums, &row) in x.reshape(rows.len(), width).chunks_exact_mut(width).zip(rows) {
            sums.iter_mut().zip(table.row(row as usize)).for_each(|(sum, value)| *sum += value);
        }
    }

    /// Writes the mean of each text's rows of `x` as one row of `out`.
    pub fn mean_rows(&mut self, texts: &[Range<usize>], x: &Buffer, out: &mut Buffer) {
        for (sums, text) in out.reshape(texts.len(), x.width()).chunks_exact_mut(x.width()).zip(texts) {
            sums.fill(0.0);
            for row in text.clone() {
                sums.iter_mut().zip(x.row(row)).for_each(|(sum, value)| *sum += value);
            }
            sums.iter_mut().for_each(|sum| *sum /= text.len() as f32);
        }
    }
}

/// For each of the `factors`, `Σᵢ factors[i] · vectors[i]`.
#[inline(always)]
fn weighted_sums<S: Simd>(s: S, factors: [&[f32]; TILE], vectors: &[[f32; LANES]]) -> [S::Floats; TILE] {
    let factors = factors.map(|factors| &factors[..vectors.len()]);
    let mut sums = [s.zero(); TILE];
    for (index, vector) in vectors.iter().enumerate() {
        let vector = s.load(vector);
        for query in 0..TILE {
            sums[query] = s.splat(factors[query][index]).mul_add(vector, sums[query]);
        }
    }
    sums
}

/// Turns scores into weights that are relative to the largest, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [[f32; LANES]]) -> f32 {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for lanes in scores.iter() {
        largest = largest.max(s.load(lanes));
    }
    let largest = s.splat(largest.largest());
    let mut total = s.zero();
    for lanes in scores {
        let weights = exp(s, s.load(lanes) - largest);
        *lanes = weights.to_array();
        total = total + weights;
    }
    total.sum()
}

/// One head of one text. Keys are first laid out as `[16 tokens][channel][lane]`, and values as
/// `[16 channels][token][lane]`, so that both products are [`weighted_sums`] of consecutive vectors.
#[inline(always)]
fn attend<S: Simd>(
    s: S,
    op: &BothWays<'_>,
    text: Range<usize>,
    channels: Range<usize>,
    out: &SharedBuffer<'_>,
    scratch: &mut [f32],
) {
    let len = text.len();
    let size = channels.len();
    let groups = len.div_ceil(LANES);
    let (keys, rest) = scratch.as_chunks_mut::<LANES>().0.split_at_mut(groups * size);
    let (values, rest) = rest.split_at_mut(size.div_ceil(LANES) * len);
    let scores = &mut rest[..TILE * groups];
    keys[(groups - 1) * size..].fill([0.0; LANES]);
    for (token, row) in text.clone().enumerate() {
        for (lanes, &key) in keys[token / LANES * size..].iter_mut().zip(&op.key.row(row)[channels.clone()]) {
            lanes[token % LANES] = key;
        }
        for at in (0..size).step_by(LANES) {
            values[at / LANES * len + token] = s.load_at(&op.value.row(row)[channels.clone()], at).to_array();
        }
    }

    let scale = s.splat(1.0 / (size as f32).sqrt());
    for first in text.clone().step_by(TILE) {
        // A short last tile repeats the text's last query.
        let rows: [usize; TILE] = std::array::from_fn(|query| (first + query).min(text.end - 1));
        let queries = rows.map(|row| &op.query.row(row)[channels.clone()]);
        for (group, keys) in keys.chunks_exact(size).enumerate() {
            let sums = weighted_sums(s, queries, keys);
            for query in 0..TILE {
                scores[query * groups + group] = (sums[query] * scale).to_array();
            }
        }
        let mut totals = [0.0; TILE];
        for (total, scores) in totals.iter_mut().zip(scores.chunks_exact_mut(groups)) {
            scores.as_flattened_mut()[len..].fill(f32::NEG_INFINITY);
            *total = exponentiate(s, scores);
        }
        let weights = std::array::from_fn(|query| scores[query * groups..].as_flattened());
        for (part, values) in values.chunks_exact(len).enumerate() {
            let sums = weighted_sums(s, weights, values);
            for query in 0..TILE {
                // SAFETY: texts have their own rows, and each head of each text is one task.
                let out = unsafe { out.part(rows[query], channels.clone()) };
                (sums[query] / s.splat(totals[query])).store_at(out, part * LANES);
            }
        }
    }
}
