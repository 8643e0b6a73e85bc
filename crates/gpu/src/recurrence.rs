//! The operators on fixed slots. One dispatch advances every sequence of a batch.

use redpoll_core::backend::{Convolution, Decay, GatedDelta, Memory, Norm, Segment, Wkv4, Wkv6, Wkv7};

use crate::{
    Buffer, Gpu, Vector,
    backend::SIMPLE_THREADS,
    buffer::NONE,
    kernel::{Kernel, MOST_ITERATIONS, head_threads},
    linear::activation_number,
    recorder::Recorder,
    state::{Cut, batches},
};

/// A token's five vectors for a head of this size fill 20 KiB of workgroup memory.
pub(crate) const LARGEST_HEAD: usize = 1024;

/// More than a token's loops over anything but the head's memory add up to.
const OTHER_ITERATIONS: usize = 256;

/// Where a kernel runs, and for how long.
struct Pass {
    kernel: Kernel,
    layer: usize,
    /// Workgroups for each sequence.
    groups: usize,
    /// Loop iterations that a token costs a thread.
    iterations: usize,
}

impl Pass {
    /// `params` follow the three that say which sequences and tokens a dispatch takes.
    fn run(self, recorder: &mut Recorder, segments: &[Segment<'_, Gpu>], params: &[u32]) {
        let longest = segments.iter().map(|segment| segment.rows.len()).max().unwrap_or(0);
        let tokens = (MOST_ITERATIONS / self.iterations).max(1);
        for batch in batches(recorder, segments, self.layer, Cut::WHOLE) {
            for first in (0..longest).step_by(tokens) {
                let params = [&[batch.spans, first as u32, tokens as u32], params].concat();
                recorder.dispatch(self.kernel, &params, Some(batch.storage), [self.groups, batch.count, 1]);
            }
        }
    }
}

pub(crate) fn wkv4(
    recorder: &mut Recorder,
    segments: &[Segment<'_, Gpu>],
    op: Wkv4<'_, Gpu>,
    out: &mut Buffer,
) {
    let Some(last) = segments.last() else { return };
    let shape = last.state.fixed_shape(op.layer);
    assert_eq!(shape.memory, Memory::Sums);
    recorder.shape(out, (last.rows.end, shape.width));
    assert!(op.key.shape() == out.shape() && op.value.shape() == out.shape());
    let params =
        [out.row_quads(), out.quad(), op.key.quad(), op.value.quad(), op.decay.quad(), op.bonus.quad()];
    let groups = (out.row_quads() as usize).div_ceil(SIMPLE_THREADS);
    Pass { kernel: Kernel::Wkv4, layer: op.layer, groups, iterations: 1 }.run(recorder, segments, &params);
}

pub(crate) fn wkv6(
    recorder: &mut Recorder,
    segments: &[Segment<'_, Gpu>],
    op: Wkv6<'_, Gpu>,
    out: &mut Buffer,
) {
    let word = same_shape(op.key);
    let [decay, is_fixed] = match op.decay {
        Decay::Fixed(decay) => [decay.word(), 1],
        Decay::PerToken(decay) => [word(decay), 0],
    };
    let operands = [word(op.receptance), word(op.key), word(op.value), decay, is_fixed, op.bonus.word()];
    advance_heads(recorder, segments, (op.layer, Memory::KeyByValue), op.norm, &operands, out);
}

pub(crate) fn wkv7(
    recorder: &mut Recorder,
    segments: &[Segment<'_, Gpu>],
    op: Wkv7<'_, Gpu>,
    out: &mut Buffer,
) {
    let word = same_shape(op.key);
    let operands = [
        &[op.receptance, op.decay, op.key, op.value, op.rate].map(word)[..],
        &op.first_value.map_or([NONE; 2], |buffers| buffers.map(word)),
        &[op.removal, op.replacement, op.bonus].map(Vector::word),
    ];
    advance_heads(recorder, segments, (op.layer, Memory::ValueByKey), op.norm, &operands.concat(), out);
}

pub(crate) fn convolve(
    recorder: &mut Recorder,
    segments: &[Segment<'_, Gpu>],
    op: Convolution<'_, Gpu>,
    out: &mut Buffer,
) {
    let Some(last) = segments.last() else { return };
    let shape = last.state.fixed_shape(op.layer);
    assert_eq!((op.x.width, op.taps.len), (shape.width, (shape.inputs + 1) * shape.width));
    recorder.shape(out, op.x.shape());
    let params = [
        [shape.width as u32, out.row_words(), shape.inputs as u32, activation_number(op.activation)],
        [out.word(), op.x.word(), op.times.map_or(NONE, same_shape(op.x)), op.taps.word()],
    ];
    let groups = shape.width.div_ceil(SIMPLE_THREADS);
    let pass = Pass { kernel: Kernel::Convolve, layer: op.layer, groups, iterations: shape.inputs + 2 };
    pass.run(recorder, segments, params.as_flattened());
}

pub(crate) fn gated_delta(
    recorder: &mut Recorder,
    segments: &[Segment<'_, Gpu>],
    op: GatedDelta<'_, Gpu>,
    out: &mut Buffer,
) {
    let Some(last) = segments.last() else { return };
    let shape = last.state.fixed_shape(op.layer);
    let (keys, values) = (shape.keys, shape.values);
    assert_eq!(op.qkv.width, 2 * op.key_heads * keys + shape.heads * values);
    assert_eq!([op.rate.width, op.time_step.width, op.norm.weight.len], [shape.heads, shape.heads, values]);
    recorder.shape(out, (last.rows.end, shape.heads * values));
    let memory = shape.inputs * shape.width.next_multiple_of(4);
    let params = [
        [out.word(), out.row_words(), op.qkv.word(), op.qkv.row_words()],
        [op.rate.word(), op.time_step.word(), op.rate.row_words(), op.decay.word()],
        [op.key_heads as u32, memory as u32, op.norm.weight.word(), op.norm.eps.to_bits()],
    ];
    let iterations = 2 * values.div_ceil(head_threads(values)) * keys + OTHER_ITERATIONS;
    let pass =
        Pass { kernel: Kernel::Delta { keys, values }, layer: op.layer, groups: shape.heads, iterations };
    pass.run(recorder, segments, params.as_flattened());
}

/// Gives the first word of buffers that must have the shape of `model`.
fn same_shape(model: &Buffer) -> impl Fn(&Buffer) -> u32 + Copy {
    move |buffer| {
        assert_eq!(buffer.shape(), model.shape());
        buffer.word()
    }
}

/// Runs `head.wgsl`. `operands` are the parameters after its `Head`.
fn advance_heads(
    recorder: &mut Recorder,
    segments: &[Segment<'_, Gpu>],
    (layer, memory): (usize, Memory),
    norm: &Norm<Gpu>,
    operands: &[u32],
    out: &mut Buffer,
) {
    let Some(last) = segments.last() else { return };
    let shape = last.state.fixed_shape(layer);
    assert_eq!(shape.memory, memory);
    recorder.shape(out, (last.rows.end, shape.width));
    let size = shape.values;
    let kernel = if memory == Memory::KeyByValue { Kernel::Wkv6 { size } } else { Kernel::Wkv7 { size } };
    let bias = norm.bias.as_ref().map_or(NONE, Vector::word);
    let params =
        [&[out.row_words(), out.word(), norm.weight.word(), bias, norm.eps.to_bits()], operands].concat();
    let iterations = 2 * size.div_ceil(head_threads(size)) * size.div_ceil(4) + OTHER_ITERATIONS;
    Pass { kernel, layer, groups: shape.heads, iterations }.run(recorder, segments, &params);
}
