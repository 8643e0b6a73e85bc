//! Attention: append to the caches, attend to parts of each context side by side, and join the parts.

use redpoll_core::backend::{Attention, Segment};

use crate::{
    Buffer, Gpu,
    backend::SIMPLE_THREADS,
    buffer::NONE,
    kernel::{CacheForm, Kernel},
    state::{CHUNK_CHANNELS, Cut, batches},
};

/// Queries in a workgroup of `attend.wgsl`.
const QUERIES: usize = 4;
/// Contexts are cut into parts until there are about this many workgroups, enough to fill a large card.
const WANTED_GROUPS: usize = 512;
/// The length of a part is a multiple of the first and at most the second, which keeps the kernel's
/// loops within [`crate::kernel::MOST_ITERATIONS`].
const PART_LENGTHS: [usize; 2] = [128, 16_384];

pub(crate) fn attention(
    gpu: &mut Gpu,
    segments: &[Segment<'_, Gpu>],
    op: Attention<'_, Gpu>,
    out: &mut Buffer,
) {
    let Gpu { recorder, scratch, .. } = gpu;
    let Some(last) = segments.last() else { return };
    let (shape, rows) = (last.state.paged_shape(op.layer), last.rows.end);
    let (form, key_width) =
        (CacheForm { size: shape.head_size, exact: shape.exact }, shape.heads * shape.head_size);
    let group = op.query.width / key_width;
    assert_eq!([op.key, op.value].map(Buffer::shape), [(rows, key_width); 2]);
    assert_eq!(op.query.shape(), (rows, group * key_width));
    assert!(op.rotations.is_none_or(|rotations| rotations.rows == rows && rotations.width <= form.size));
    recorder.shape(out, op.query.shape());
    let heads = shape.heads as u32;
    let rotations = op.rotations.map_or(NONE, Buffer::word);
    let pairs = op.rotations.map_or(0, |rotations| rotations.width as u32 / 2);
    let window = shape.window.and_then(|window| u32::try_from(window).ok()).unwrap_or(NONE);

    for batch in batches(recorder, segments, op.layer, Cut::ROWS) {
        let params =
            [batch.spans, heads, rotations, pairs, op.key.word(), op.value.word(), op.key.row_words()];
        let groups = (2 * shape.heads * form.size.div_ceil(CHUNK_CHANNELS)).div_ceil(SIMPLE_THREADS);
        recorder.dispatch(Kernel::Append(form), &params, Some(batch.storage), [groups, batch.count, 1]);
    }

    let batches = batches(recorder, segments, op.layer, Cut { per_row: group, together: QUERIES });
    let seen = |segment: &Segment<'_, Gpu>| {
        segment.position + segment.rows.len() - shape.first_seen(segment.position)
    };
    let context = segments.iter().map(seen).max().unwrap_or(1);
    let groups = shape.heads * batches.iter().map(|batch| batch.count).sum::<usize>();
    let part_len = context.div_ceil(WANTED_GROUPS.div_ceil(groups));
    let part_len = part_len.next_multiple_of(PART_LENGTHS[0]).min(PART_LENGTHS[1]);
    let (parts, stride, query_heads) = (context.div_ceil(part_len), out.row_words(), shape.heads * group);
    let [output, softmaxes] = if parts == 1 {
        [out.word(), NONE]
    } else {
        let outputs = parts * rows * stride as usize;
        recorder.shape(scratch, (1, outputs + parts * rows * query_heads * 2));
        [scratch.word(), scratch.word().wrapping_add(outputs as u32)]
    };
    for batch in batches {
        let params = [
            [batch.spans, heads, rotations, pairs, group as u32, op.query.word()],
            [stride, part_len as u32, rows as u32, output, softmaxes, op.scale.to_bits()],
        ];
        let params = [params.as_flattened(), &[window]].concat();
        let groups = [shape.heads, batch.count, parts];
        recorder.dispatch(Kernel::Attend(form), &params, Some(batch.storage), groups);
    }
    if parts > 1 {
        let sizes = [parts, rows, query_heads, form.size].map(|size| size as u32);
        let params = [sizes, [stride, output, softmaxes, out.word()]];
        recorder.dispatch(
            Kernel::Merge,
            params.as_flattened(),
            None,
            [out.width.div_ceil(SIMPLE_THREADS), rows, 1],
        );
    }
}
