//! The short causal convolution of LFM2 and Gated DeltaNet.

use std::ops::Range;

use redpoll_core::backend::{Convolution, FixedShape, Segment};

use crate::{
    Buffer, Cpu,
    buffer::SharedBuffer,
    heads::{Lanes, with_slots},
    isa::{Floats, LANES, Simd},
    math::activate,
    memory::Shared,
    state::Fixed,
};

/// Channels in a task: few enough that their weights and earlier inputs stay in the first-level cache.
const TASK_CHANNELS: usize = 512;

/// Some channels of one sequence, which no other task has.
struct Task<'a> {
    shape: FixedShape,
    inputs: &'a Shared<'a, Lanes>,
    rows: Range<usize>,
    channels: Range<usize>,
    output: &'a SharedBuffer<'a>,
}

pub(crate) fn convolve(
    cpu: &mut Cpu,
    segments: &mut [Segment<'_, Cpu>],
    op: &Convolution<'_, Cpu>,
    out: &mut Buffer,
) {
    let Some(last) = segments.last_mut() else { return };
    let shape = last.state.fixed_mut(op.layer).shape();
    assert_eq!((op.x.width(), op.taps.values().len()), (shape.width, (shape.inputs + 1) * shape.width));
    let output = &out.share(last.rows.end, shape.width);
    let parts = shape.width.div_ceil(TASK_CHANNELS);
    let isa = cpu.isa;
    with_slots(cpu, segments, op.layer, Fixed::inputs_mut, |cpu, slots| {
        cpu.pool.run(slots.len() * parts, |index| {
            let (inputs, rows) = &slots[index / parts];
            let start = index % parts * TASK_CHANNELS;
            let channels = start..shape.width.min(start + TASK_CHANNELS);
            let task = Task { shape, inputs, rows: rows.clone(), channels, output };
            dispatch!(isa, |s| run(s, op, &task));
        });
    });
}

/// ```text
/// for each token:
///     passing = x · times,  sum = taps[last] · passing
///     for each earlier input i, newest first:
///         sum += taps[i] · inputs[i],  swap(inputs[i], passing)
/// ```
#[inline(always)]
fn run<S: Simd>(s: S, op: &Convolution<'_, Cpu>, task: &Task<'_>) {
    let Task { shape, channels, .. } = task;
    let vectors = channels.len().div_ceil(LANES);
    let taps = |tap: usize| &op.taps.values()[tap * shape.width..][channels.clone()];
    let mut room = [[[0.0; LANES]; TASK_CHANNELS / LANES]; 2];
    let [passing, sums] = room.each_mut().map(|room| &mut room[..vectors]);
    for row in task.rows.clone() {
        let x = &op.x.row(row)[channels.clone()];
        let times = op.times.map(|times| &times.row(row)[channels.clone()]);
        let weights = taps(shape.inputs);
        for i in 0..vectors {
            let mut input = s.load_at(x, i * LANES);
            if let Some(times) = times {
                input = input * s.load_at(times, i * LANES);
            }
            passing[i] = input.to_array();
            sums[i] = (input * s.load_at(weights, i * LANES)).to_array();
        }
        for tap in (0..shape.inputs).rev() {
            let start = tap * shape.width.div_ceil(LANES) + channels.start / LANES;
            // SAFETY: these channels of the slot belong to this task alone.
            let earlier = unsafe { task.inputs.part(start..start + vectors) };
            let weights = taps(tap);
            for i in 0..vectors {
                let input = s.load(&earlier[i]);
                sums[i] = input.mul_add(s.load_at(weights, i * LANES), s.load(&sums[i])).to_array();
                earlier[i] = s.load(&passing[i]).to_array();
                passing[i] = input.to_array();
            }
        }
        activate(s, op.activation, sums);
        // SAFETY: so do these channels of its rows.
        let out = unsafe { task.output.part(row, channels.clone()) };
        out.copy_from_slice(&sums.as_flattened()[..channels.len()]);
    }
}
