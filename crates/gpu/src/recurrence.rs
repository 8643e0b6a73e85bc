//! RWKV's recurrences. One dispatch advances every sequence of a batch.

use redpoll_core::backend::{Decay, Memory, Norm, Segment, Wkv4, Wkv6, Wkv7};

use crate::{
    Buffer, Gpu, Vector,
    backend::SIMPLE_THREADS,
    buffer::NONE,
    kernel::{Kernel, MOST_ITERATIONS, head_threads},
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
        let tokens = MOST_ITERATIONS / self.iterations;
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
    let shape = last.state.recurrent_shape();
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
    let shape = last.state.recurrent_shape();
    assert_eq!(shape.memory, memory);
    recorder.shape(out, (last.rows.end, shape.width));
    let size = shape.head_size();
    let kernel = if memory == Memory::KeyByValue { Kernel::Wkv6 { size } } else { Kernel::Wkv7 { size } };
    let bias = norm.bias.as_ref().map_or(NONE, Vector::word);
    let params =
        [&[out.row_words(), out.word(), norm.weight.word(), bias, norm.eps.to_bits()], operands].concat();
    let iterations = 2 * size.div_ceil(head_threads(size)) * size.div_ceil(4) + OTHER_ITERATIONS;
    Pass { kernel, layer, groups: shape.heads, iterations }.run(recorder, segments, &params);
}
