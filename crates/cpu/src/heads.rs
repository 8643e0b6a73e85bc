//! How the operators on fixed slots are cut into tasks. A task is some channels of one sequence, and
//! runs through that sequence's tokens in order.

use std::{mem, ops::Range};

use redpoll_core::{
    backend::{Memory, Segment},
    recycle,
};

use crate::{
    Buffer, Cpu,
    buffer::SharedBuffer,
    isa::{LANES, prefetch},
    memory::{Line, Shared},
    state::Fixed,
};

pub(crate) type Lanes = [f32; LANES];

/// A part of one layer's slot for each segment of a step, and the segment's rows.
pub(crate) type Slots<'a> = Vec<(Shared<'a, Lanes>, Range<usize>)>;

/// RWKV-4 has no heads, so it is cut into tasks of this many channels.
const WKV4_TASK_CHANNELS: usize = 256;
/// Strips that advance together when there are registers for them, to hide the latency of sums.
pub(crate) const ROOMY_STRIPS: usize = 4;

/// Lends `job` the `part` of each segment's slot in `layer`. The segments' rows do not overlap.
pub(crate) fn with_slots(
    cpu: &mut Cpu,
    segments: &mut [Segment<'_, Cpu>],
    layer: usize,
    part: fn(&mut Fixed) -> &mut [Lanes],
    job: impl FnOnce(&mut Cpu, &Slots<'_>),
) {
    let mut slots = recycle(mem::take(&mut cpu.slots));
    let mut next_row = 0;
    for segment in segments {
        assert_eq!(mem::replace(&mut next_row, segment.rows.end), segment.rows.start);
        slots.push((Shared::new(part(segment.state.fixed_mut(layer))), segment.rows.clone()));
    }
    job(cpu, &slots);
    cpu.slots = recycle(slots);
}

/// One task's share of a recurrence.
pub(crate) struct Head<'a> {
    pub index: usize,
    pub memory: &'a mut [Lanes],
    pub rows: Range<usize>,
    /// Its value channels, among those of all heads.
    pub channels: Range<usize>,
    output: &'a SharedBuffer<'a>,
}

impl Head<'_> {
    /// The head's part of a row of `buffer`.
    #[inline(always)]
    pub fn of<'b>(&self, buffer: &'b Buffer, row: usize) -> &'b [f32] {
        self.columns(buffer, row, self.channels.clone())
    }

    /// Some `columns` of a row of `buffer`. Also asks for those two rows on, which lie too far away for
    /// the CPU to foresee.
    #[inline(always)]
    pub fn columns<'b>(&self, buffer: &'b Buffer, row: usize, columns: Range<usize>) -> &'b [f32] {
        let part = &buffer.row(row)[columns];
        if row + 2 < self.rows.end {
            for at in (0..part.len()).step_by(LANES) {
                prefetch(part.as_ptr().wrapping_add(2 * buffer.width() + at));
            }
        }
        part
    }

    /// The head's part of a vector of weights.
    #[inline(always)]
    pub fn weights<'b>(&self, vector: &'b Buffer) -> &'b [f32] {
        &vector.values()[self.channels.clone()]
    }

    #[inline(always)]
    pub fn output(&mut self, row: usize) -> &mut [f32] {
        assert!(self.rows.contains(&row));
        // SAFETY: these channels of the head's rows belong to its task alone.
        unsafe { self.output.part(row, self.channels.clone()) }
    }
}

/// Calls `task` for each head of each segment. It is lent room for `arrays`, each of whole vectors and as
/// long as a head's keys or values, whichever are more.
pub(crate) fn for_each_head(
    cpu: &mut Cpu,
    segments: &mut [Segment<'_, Cpu>],
    layer: usize,
    arrays: usize,
    out: &mut Buffer,
    task: impl Fn(Head<'_>, &mut [Line]) + Sync,
) {
    let Some(last) = segments.last_mut() else { return };
    let shape = last.state.fixed_mut(layer).shape();
    let width = shape.heads * shape.values;
    let size = if shape.memory == Memory::Sums { WKV4_TASK_CHANNELS } else { shape.values };
    let heads = width.div_ceil(size);
    let strips = size.div_ceil(LANES);
    let scratch_lines = arrays * strips.max(shape.keys.div_ceil(LANES));
    let output = out.share(last.rows.end, width);
    with_slots(cpu, segments, layer, Fixed::memory_mut, |cpu, slots| {
        cpu.pool.run_with_scratch(slots.len() * heads, scratch_lines, |task_index, scratch| {
            let (memory, rows) = &slots[task_index / heads];
            let index = task_index % heads;
            let channels = index * size..width.min((index + 1) * size);
            let start = index * strips * shape.keys;
            // SAFETY: each head of each segment is in one task.
            let memory = unsafe { memory.part(start..start + channels.len().div_ceil(LANES) * shape.keys) };
            task(Head { index, memory, rows: rows.clone(), channels, output: &output }, scratch);
        });
    });
}

/// Evaluates `$body` for consecutive groups of `$count` strips, which cover `$strips`.
macro_rules! for_strips {
    ($simd:ty, $strips:expr, |$first:ident, $count:ident| $body:expr) => {{
        let (strips, mut $first) = ($strips, 0);
        while <$simd>::TILES.roomy && $first + $crate::heads::ROOMY_STRIPS <= strips {
            const $count: usize = $crate::heads::ROOMY_STRIPS;
            $body;
            $first += $count;
        }
        while $first < strips {
            const $count: usize = 1;
            $body;
            $first += $count;
        }
    }};
}

/// `J` strips of a head's memory, from `first` on, each with a vector for each of its `keys`.
#[inline(always)]
pub(crate) fn strips<const J: usize>(memory: &mut [Lanes], keys: usize, first: usize) -> [&mut [Lanes]; J] {
    let mut rest = &mut memory[first * keys..];
    let mut strips: [&mut [Lanes]; J] = std::array::from_fn(|_| Default::default());
    for strip in &mut strips {
        (*strip, rest) = rest.split_at_mut(keys);
    }
    strips
}
