//! Which panels are multiplied together, and the order in which their weights are read.

use std::ops::Range;

use super::{
    Matrix, Sums, TASK_TOKENS,
    ahead::{STREAMS, Upcoming},
    inputs::Prepared,
};
use crate::memory::Line;

/// More tokens than this wait for arithmetic, not for memory, and gain nothing from streams.
const STREAMED_TOKENS: usize = 8;
/// More running threads than this are enough streams as they are, and need the smaller tasks.
const STREAMED_THREADS: usize = 4;
/// The fewest panels of a stream for each thread. Shorter streams leave the threads' work uneven.
const SHORTEST_STREAM: usize = 2;

// One task has the sums of all its panels, and all the tokens.
const _: () = assert!(STREAMS * STREAMED_TOKENS <= TASK_TOKENS);

/// A matrix cut into [`STREAMS`] equal streams of panels, which may be empty, and the panels left over.
/// A place is one panel of each stream, or one that was left over.
pub(super) struct Places<'a> {
    pub count: usize,
    lines: &'a [Line],
    stream_panels: usize,
    panel_lines: usize,
    chunk_lines: usize,
}

impl<'a> Places<'a> {
    pub fn new(matrix: &'a Matrix, input: &Prepared<'_>, threads: usize) -> Self {
        let panels = matrix.panels();
        let panel_lines = matrix.panel(0).len();
        let is_streamed = input.rows <= STREAMED_TOKENS
            && threads <= STREAMED_THREADS
            && panels >= STREAMS * SHORTEST_STREAM * threads;
        let stream_panels = if is_streamed { panels / STREAMS } else { 0 };
        Self {
            count: panels - (STREAMS - 1) * stream_panels,
            lines: matrix.lines(),
            stream_panels,
            panel_lines,
            chunk_lines: matrix.layout.panel_lines(input.chunk_columns()).min(panel_lines),
        }
    }

    /// Lines in the largest place.
    pub fn most_lines(&self) -> usize {
        self.first_and_count(0).1 * self.panel_lines
    }

    #[inline(always)]
    fn first_and_count(&self, place: usize) -> (usize, usize) {
        if place < self.stream_panels {
            (place, STREAMS)
        } else {
            (place + (STREAMS - 1) * self.stream_panels, 1)
        }
    }

    /// The numbers of the panels at `place`.
    #[inline(always)]
    pub fn indices(&self, place: usize) -> impl Iterator<Item = usize> {
        let (first, count) = self.first_and_count(place);
        (0..count).map(move |stream| first + stream * self.stream_panels)
    }

    /// The panels at `place`, with `rows` of an `input` that was prepared in `memory`.
    #[inline(always)]
    pub fn panels(
        &'a self,
        place: usize,
        input: &'a Prepared<'a>,
        rows: Range<usize>,
        memory: &'a [Line],
    ) -> Panels<'a> {
        let (first, count) = self.first_and_count(place);
        let lines = &self.lines[first * self.panel_lines..];
        let stride = self.stream_panels * self.panel_lines;
        Panels { lines, count, stride, places: self, input, rows, memory }
    }
}

/// The panels at one place, and the rows of input that they multiply.
pub(super) struct Panels<'a> {
    /// The matrix, from the first of the panels on.
    pub lines: &'a [Line],
    /// 1 or [`STREAMS`].
    pub count: usize,
    /// Lines from one of the panels to the next.
    pub stride: usize,
    pub input: &'a Prepared<'a>,
    places: &'a Places<'a>,
    rows: Range<usize>,
    memory: &'a [Line],
}

/// Some columns of one panel.
pub(super) struct Chunk<'a> {
    pub weights: &'a [Line],
    pub columns: usize,
    pub inputs: &'a [Line],
    /// As many lines as `weights` has should be fetched from here.
    pub upcoming: Upcoming,
}

impl Panels<'_> {
    /// Every chunk of every row of the input, which must all be in this task.
    #[inline(always)]
    pub fn all_inputs(&self) -> &[Line] {
        assert_eq!(self.rows.len(), self.input.rows);
        &self.memory[self.input.lines(0, 0..0).start..self.input.end()]
    }

    /// How many lines ahead each panel is fetched, for a product that reads them only once.
    #[inline(always)]
    pub fn lead(&self) -> usize {
        if self.count == 1 { 32 } else { 10 }
    }

    /// The weights from `distance` lines into each panel on.
    #[inline(always)]
    pub fn upcoming(&self, distance: usize) -> Upcoming {
        let start = self.lines.as_ptr().wrapping_add(distance);
        if self.count == 1 { Upcoming::at(start) } else { Upcoming::in_streams(start, self.stride) }
    }

    /// Calls `multiply` with a chunk of each panel in turn, and with that panel's part of `sums`.
    #[inline(always)]
    pub fn for_each_chunk(&self, sums: &mut [Sums], mut multiply: impl FnMut(Chunk<'_>, &mut [Sums])) {
        let Places { panel_lines, chunk_lines, .. } = *self.places;
        let chunk_columns = self.input.chunk_columns();
        let tokens = self.rows.len();
        let lead = if self.count == 1 && tokens == 1 { self.lead() } else { chunk_lines };
        for chunk in 0..self.input.chunks() {
            let at = chunk * chunk_lines;
            let len = chunk_lines.min(panel_lines - at);
            let columns = chunk_columns.min(self.input.columns - chunk * chunk_columns);
            let inputs = &self.memory[self.input.lines(chunk, self.rows.clone())];
            for stream in 0..self.count {
                let weights = &self.lines[stream * self.stride + at..][..len];
                let upcoming = self.upcoming(at + lead).after(stream * size_of_val(weights));
                multiply(
                    Chunk { weights, columns, inputs, upcoming },
                    &mut sums[stream * tokens..][..tokens],
                );
            }
        }
    }
}
