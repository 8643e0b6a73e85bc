//! Normalisation of rows and of heads.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use redpoll_core::backend::{Norm, Segment, Shifted, Sublayer};

use crate::{
    Buffer, Cpu,
    backend::TASK_VALUES,
    isa::{Floats, LANES, Simd},
};

/// Writes the norm of `x`, which is the `channels` of a row, to `out`.
#[inline(always)]
pub(crate) fn normalize<S: Simd>(s: S, x: &[f32], norm: &Norm<Cpu>, channels: Range<usize>, out: &mut [f32]) {
    let (whole, tail) = x.as_chunks::<LANES>();
    let tail = (!tail.is_empty()).then_some(tail);
    let mut mean = 0.0;
    if norm.bias.is_some() {
        let mut sums = s.zero();
        for at in (0..x.len()).step_by(LANES) {
            sums = sums + s.load_at(x, at);
        }
        mean = sums.sum() / x.len() as f32;
    }
    let mut squares = s.zero();
    for lanes in whole {
        let centred = s.load(lanes) - s.splat(mean);
        squares = centred.mul_add(centred, squares);
    }
    if let Some(tail) = tail {
        let centred = s.load(&std::array::from_fn(|lane| tail.get(lane).map_or(0.0, |value| value - mean)));
        squares = centred.mul_add(centred, squares);
    }
    let scale = s.splat(1.0 / (squares.sum() / x.len() as f32 + norm.eps).sqrt());
    let weight = &norm.weight.values()[channels.clone()];
    let bias = norm.bias.as_ref().map(|bias| &bias.values()[channels]);
    for at in (0..x.len()).step_by(LANES) {
        let (unit, weight) = ((s.load_at(x, at) - s.splat(mean)) * scale, s.load_at(weight, at));
        match bias {
            Some(bias) => unit.mul_add(weight, s.load_at(bias, at)).store_at(out, at),
            None => (unit * weight).store_at(out, at),
        }
    }
}

/// Normalises each row of `x` into `out`, and also into the next row of `shifted` if there is one.
pub(crate) fn norm_rows(
    cpu: &mut Cpu,
    x: &Buffer,
    norm: &Norm<Cpu>,
    out: &mut Buffer,
    shifted: Option<&mut Buffer>,
) {
    let (isa, rows, width) = (cpu.isa, x.rows(), x.width());
    let (out, shifted) = (out.share(rows, width), shifted.map(|shifted| shifted.share(rows, width)));
    cpu.pool.run_ranges(rows, TASK_VALUES.div_ceil(width), |task_rows| {
        for row in task_rows {
            // SAFETY: each row is in one task.
            let normed = unsafe { out.part(row, 0..width) };
            dispatch!(isa, |s| normalize(s, x.row(row), norm, 0..width, normed));
            if let Some(shifted) = shifted.as_ref().filter(|_| row + 1 < rows) {
                // SAFETY: only the task with `row` writes the one after it.
                unsafe { shifted.part(row + 1, 0..width) }.copy_from_slice(normed);
            }
        }
    });
}

pub(crate) fn add_norm(cpu: &mut Cpu, x: &Buffer, norm: &Norm<Cpu>, out: &mut Buffer) {
    let (rows, width) = (x.rows(), x.width());
    assert_eq!((out.rows(), out.width()), (rows, width));
    let isa = cpu.isa;
    let out = out.share(rows, width);
    for_each_row(cpu, rows, width, |row, normed| {
        // SAFETY: each row is in one task.
        let out = unsafe { out.part(row, 0..width) };
        dispatch!(isa, |s| {
            normalize(s, x.row(row), norm, 0..width, normed);
            for at in (0..width).step_by(LANES) {
                (s.load_at(out, at) + s.load_at(normed, at)).store_at(out, at);
            }
        });
    });
}

pub(crate) fn norm_heads(cpu: &mut Cpu, x: &mut Buffer, norm: &Norm<Cpu>) {
    let (rows, width) = (x.rows(), x.width());
    let size = norm.weight.values().len();
    let isa = cpu.isa;
    let x = x.share(rows, width);
    for_each_row(cpu, rows, width, |row, before| {
        // SAFETY: each row is in one task.
        let x = unsafe { x.part(row, 0..width) };
        before.copy_from_slice(x);
        dispatch!(isa, |s| for (head, out) in before.chunks(size).zip(x.chunks_mut(size)) {
            normalize(s, head, norm, 0..size, out);
        });
    });
}

/// Calls `task` for each of `rows`, with room for `width` values.
fn for_each_row(cpu: &mut Cpu, rows: usize, width: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
    let task_rows = TASK_VALUES.div_ceil(width);
    cpu.pool.run_with_scratch(rows.div_ceil(task_rows), width.div_ceil(LANES), |index, scratch| {
        for row in index * task_rows..rows.min((index + 1) * task_rows) {
            task(row, &mut cast_slice_mut(scratch)[..width]);
        }
    });
}

pub(crate) fn norm_shift(
    cpu: &mut Cpu,
    segments: &mut [Segment<'_, Cpu>],
    (layer, sublayer): (usize, Sublayer),
    x: &Buffer,
    norm: &Norm<Cpu>,
    out: &mut Shifted<Cpu>,
) {
    norm_rows(cpu, x, norm, &mut out.current, Some(&mut out.previous));
    let previous = out.previous.reshape(x.rows(), x.width());
    for segment in segments {
        let remembered = segment.state.fixed_mut(layer).input_mut(sublayer as usize);
        previous[segment.rows.start * x.width()..][..x.width()].copy_from_slice(remembered);
        remembered.copy_from_slice(out.current.row(segment.rows.end - 1));
    }
}
