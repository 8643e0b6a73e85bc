//! Causal attention with a running softmax.
//!
//! Keys and values are always read back from the cache, a page at a time. Tokens that a query may
//! not see get a weight of exactly zero, which changes no sum, so a query's result is the same
//! whichever other queries share its task.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use redpoll_core::backend::{Attention, MAX_ATTENTION_HEAD, PAGE_TOKENS as PAGE, Segment};

use crate::{
    Buffer, Cpu,
    buffer::SharedBuffer,
    isa::{Floats, LANES, Simd},
    math::exp,
    matmul::{
        PANEL, Sums, Upcoming,
        float::{self, Column, Element, F16, F32},
    },
    memory::Line,
};

/// The most queries in a task. They share one pass over a head's keys and values.
const TASK_QUERIES: usize = 48;

/// Queries that read the same head of one cache, numbered `token · group + head in group`.
pub(crate) struct Task {
    segment: usize,
    head: usize,
    queries: Range<usize>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scratch {
    queries: [float::Inputs; TASK_QUERIES],
    weights: [float::Inputs; TASK_QUERIES],
    scores: [[Sums; TASK_QUERIES]; PAGE / PANEL],
    /// The weighted values so far, relative to `largest`.
    mixed: [[Sums; TASK_QUERIES]; MAX_ATTENTION_HEAD / PANEL],
    /// The weights so far, relative to `largest`, still in lanes.
    totals: [[f32; LANES]; TASK_QUERIES],
    largest: [f32; TASK_QUERIES],
}

/// A type that the cache can hold.
trait Entry: Element {
    type Value: Pod;

    fn round<S: Simd>(s: S, values: S::Floats) -> [Self::Value; LANES];
}

impl Entry for F32 {
    type Value = f32;

    #[inline(always)]
    fn round<S: Simd>(_: S, values: S::Floats) -> [f32; LANES] {
        values.to_array()
    }
}

impl Entry for F16 {
    type Value = u16;

    /// Saturates: an infinite value times a zero weight would reach queries that may not see it.
    #[inline(always)]
    fn round<S: Simd>(s: S, values: S::Floats) -> [u16; LANES] {
        s.splat(65504.0).min(s.splat(-65504.0).max(values)).to_f16()
    }
}

/// For each row, writes `magnitude · cos(position · f)` for each frequency `f`, then the sines likewise.
///
/// Every back end takes these from the CPU: a GPU's sine is poor at large angles.
pub fn rotations(segments: &[Segment<'_, Cpu>], frequencies: &[f32], magnitude: f32, out: &mut Buffer) {
    let positions =
        segments.iter().flat_map(|segment| segment.position..segment.position + segment.rows.len());
    let (rows, width) = (segments.last().map_or(0, |last| last.rows.end), 2 * frequencies.len());
    for (row, position) in out.reshape(rows, width).chunks_exact_mut(width).zip(positions) {
        for (i, frequency) in frequencies.iter().enumerate() {
            // The angle is rounded to f32, as it was in training.
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (row[i], row[frequencies.len() + i]) = (magnitude * cos, magnitude * sin);
        }
    }
}

#[inline(always)]
fn rotations_of<'a>(op: &Attention<'a, Cpu>, row: usize) -> &'a [f32] {
    op.rotations.map_or(&[], |rotations| rotations.row(row))
}

/// Writes `scale` times `head` to the start of `out`, with as many channels turned as `rotations` has.
#[inline(always)]
fn rotate<S: Simd>(s: S, head: &[f32], rotations: &[f32], scale: f32, out: &mut [f32]) {
    let half = rotations.len() / 2;
    let (x, y) = head[..2 * half].split_at(half);
    let (cos, sin) = rotations.split_at(half);
    for at in (2 * half..head.len()).step_by(LANES) {
        (s.load_at(head, at) * s.splat(scale)).store_at(out, at);
    }
    let (out_x, out_y) = out[..2 * half].split_at_mut(half);
    for at in (0..half).step_by(LANES) {
        let (x, y, cos, sin) = (s.load_at(x, at), s.load_at(y, at), s.load_at(cos, at), s.load_at(sin, at));
        ((x * cos - y * sin) * s.splat(scale)).store_at(out_x, at);
        ((y * cos + x * sin) * s.splat(scale)).store_at(out_y, at);
    }
}

pub(crate) fn attention(
    cpu: &mut Cpu,
    segments: &mut [Segment<'_, Cpu>],
    op: Attention<'_, Cpu>,
    out: &mut Buffer,
) {
    let Some(first) = segments.first() else { return };
    let (isa, shape) = (cpu.isa, first.state.paged(op.layer).shape());
    assert_eq!(op.key.width(), shape.heads * shape.head_size);
    let group = op.query.width() / op.key.width();
    let mut next_row = 0;
    for segment in segments.iter() {
        assert_eq!(std::mem::replace(&mut next_row, segment.rows.end), segment.rows.start);
    }
    // A vector of `()` allocates nothing.
    let mut no_workspaces = vec![(); cpu.pool.threads()];
    cpu.pool.for_each(segments, &mut no_workspaces, |segment, ()| {
        dispatch!(isa, |s| if shape.exact {
            append::<_, F32>(s, segment, &op)
        } else {
            append::<_, F16>(s, segment, &op)
        });
    });

    let queries = op.query.rows() * group * shape.heads;
    let task_queries = TASK_QUERIES.min(queries.div_ceil(cpu.pool.threads()));
    cpu.attention_tasks.clear();
    for (index, segment) in segments.iter().enumerate() {
        let count = segment.rows.len() * group;
        for head in 0..shape.heads {
            let ranges = (0..count).step_by(task_queries).map(|start| start..count.min(start + task_queries));
            cpu.attention_tasks.extend(ranges.map(|queries| Task { segment: index, head, queries }));
        }
    }
    let (tasks, segments, out) =
        (&cpu.attention_tasks, &*segments, out.share(op.query.rows(), op.query.width()));
    cpu.pool.run_with_scratch(tasks.len(), size_of::<Scratch>() / Line::BYTES, |index, scratch| {
        let (task, scratch) = (&tasks[index], &mut cast_slice_mut(scratch)[0]);
        let segment = &segments[task.segment];
        dispatch!(isa, |s| if shape.exact {
            attend::<_, F32>(s, segment, task, &op, &out, scratch)
        } else {
            attend::<_, F16>(s, segment, task, &op, &out, scratch)
        });
    });
}

#[inline(always)]
fn append<S: Simd, E: Entry>(s: S, segment: &mut Segment<'_, Cpu>, op: &Attention<'_, Cpu>) {
    let cache = segment.state.paged_mut(op.layer);
    let (size, key_columns) = (cache.shape().head_size, cache.key_columns());
    let mut rotated = [0.0; MAX_ATTENTION_HEAD];
    for head in 0..cache.shape().heads {
        for (row, position) in segment.rows.clone().zip(segment.position..) {
            let columns: &mut [[E::Value; PANEL]] = cast_slice_mut(cache.head_mut(position / PAGE, head));
            let (keys, values) = columns.split_at_mut(key_columns);
            let (slot, value) = (position % PAGE, &op.value.row(row)[head * size..][..size]);
            rotate(s, &op.key.row(row)[head * size..][..size], rotations_of(op, row), 1.0, &mut rotated);
            for (columns, at) in
                keys[slot / PANEL * size..][..size].chunks_mut(LANES).zip((0..).step_by(LANES))
            {
                for (column, key) in columns.iter_mut().zip(E::round(s, s.load_at(&rotated, at))) {
                    column[slot % PANEL] = key;
                }
                let lanes = &mut values[at / PANEL * PAGE + slot][at % PANEL..][..LANES];
                lanes.copy_from_slice(&E::round(s, s.load_at(value, at)));
            }
        }
    }
}

/// ```text
/// for each page that a query of the task sees:
///     scores = queries · keysᵀ, or −∞ where a query may not see the key
///     if a query's largest score rose:  shrink its total and its mixed values to match
///     weights = exp(scores − largest),  total += Σ weights,  mixed += weights · values
/// result = mixed / total
/// ```
#[inline(always)]
fn attend<S: Simd, E: Entry>(
    s: S,
    segment: &Segment<'_, Cpu>,
    task: &Task,
    op: &Attention<'_, Cpu>,
    out: &SharedBuffer<'_>,
    scratch: &mut Scratch,
) {
    let cache = segment.state.paged(op.layer);
    let (size, group, count) =
        (cache.shape().head_size, op.query.width() / op.key.width(), task.queries.len());
    let row = |query: usize| segment.rows.start + query / group;
    let visible = |query: usize| segment.position + query / group + 1;
    let first_seen = |query: usize| cache.shape().first_seen(segment.position + query / group);
    let channels = |query: usize| {
        let start = (task.head * group + query % group) * size;
        start..start + size
    };
    let mixed = &mut scratch.mixed[..size.div_ceil(PANEL)];
    for (i, query) in task.queries.clone().enumerate() {
        let head = &op.query.row(row(query))[channels(query)];
        rotate(s, head, rotations_of(op, row(query)), op.scale, &mut scratch.queries[i]);
        (scratch.largest[i], scratch.totals[i]) = (f32::NEG_INFINITY, [0.0; LANES]);
        mixed.iter_mut().for_each(|panel| panel[i] = Sums::default());
    }

    let len = visible(task.queries.end - 1);
    let pages = len.div_ceil(PAGE);
    let panels = |page| cast_slice::<_, Column<E>>(cache.head(page, task.head)).split_at(cache.key_columns());
    for page in first_seen(task.queries.start) / PAGE..pages {
        let filled = PAGE.min(len - page * PAGE);
        let (keys, values) = panels(page);
        let scores = &mut scratch.scores[..filled.div_ceil(PANEL)];
        // Each product fetches the same panel of the next page, which lies elsewhere in memory.
        let (next_keys, next_values) = panels((page + 1).min(pages - 1));
        for (panel, scores) in scores.iter_mut().enumerate() {
            let (keys, next) = (&keys[panel * size..][..size], &next_keys[panel * size..]);
            scores[..count].fill(Sums::default());
            float::multiply::<S, E>(
                s,
                keys,
                Upcoming::at(next.as_ptr()),
                &scratch.queries[..count],
                &mut scores[..count],
            );
        }
        for (i, query) in task.queries.clone().enumerate() {
            let too_old = first_seen(query).saturating_sub(page * PAGE);
            if too_old >= PAGE {
                // Its softmax has no largest score yet to subtract.
                scratch.weights[i][..PAGE].fill(0.0);
                continue;
            }
            let mut largest = s.splat(scratch.largest[i]);
            for (panel, scores) in scores.iter_mut().enumerate() {
                let seen = visible(query).saturating_sub(page * PAGE + panel * PANEL);
                if seen < PANEL {
                    scores[i].as_flattened_mut()[seen..].fill(f32::NEG_INFINITY);
                }
                if too_old > panel * PANEL {
                    let hidden = PANEL.min(too_old - panel * PANEL);
                    scores[i].as_flattened_mut()[..hidden].fill(f32::NEG_INFINITY);
                }
                largest = largest.max(s.load(&scores[i][0])).max(s.load(&scores[i][1]));
            }
            let (largest, mut total) = (largest.largest(), s.load(&scratch.totals[i]));
            if largest != scratch.largest[i] {
                let shrink = exp(s, s.splat(scratch.largest[i] - largest));
                (scratch.largest[i], total) = (largest, total * shrink);
                for panel in mixed.iter_mut() {
                    for lanes in &mut panel[i] {
                        *lanes = (s.load(lanes) * shrink).to_array();
                    }
                }
            }
            for (scores, weights) in
                scores.iter().zip(cast_slice_mut::<_, Sums>(&mut scratch.weights[i][..PAGE]))
            {
                for half in 0..2 {
                    let weight = exp(s, s.load(&scores[i][half]) - s.splat(largest));
                    (weights[half], total) = (weight.to_array(), total + weight);
                }
            }
            scratch.totals[i] = total.to_array();
        }
        for (panel, mixed) in mixed.iter_mut().enumerate() {
            let (values, next) = (&values[panel * PAGE..][..filled], &next_values[panel * PAGE..]);
            float::multiply::<S, E>(
                s,
                values,
                Upcoming::at(next.as_ptr()),
                &scratch.weights[..count],
                &mut mixed[..count],
            );
        }
    }

    for (i, query) in task.queries.clone().enumerate() {
        // SAFETY: segments have their own rows, and each head of each row is one query of one task.
        let out = unsafe { out.part(row(query), channels(query)) };
        let total = s.splat(s.load(&scratch.totals[i]).sum());
        for at in (0..size).step_by(LANES) {
            (s.load(&mixed[at / PANEL][i][at % PANEL / LANES]) / total).store_at(out, at);
        }
    }
}
