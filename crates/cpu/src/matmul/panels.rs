//! Which panels are multiplied together, and the order in which their weights are read.

use std::ops::Range;

use super::{
    Matrix, Sums,
    ahead::{STREAMS, Upcoming},
    inputs::Prepared,
    tuning::Tuning,
};
use crate::memory::Line;

/// The fewest panels of a stream for each thread. Shorter streams leave the threads' work uneven.
const SHORTEST_STREAM: usize = 2;

/// A matrix cut into [`STREAMS`] equal streams of panels, which may be empty, and the panels left over.
/// A place is one panel of each stream, or one that was left over.
pub(super) struct Places<'a> {
    pub count: usize,
    lines: &'a [Line],
    stream_panels: usize,
    panel_lines: usize,
    chunk_lines: usize,
    stream_lead: usize,
    is_crossed: bool,
}

impl<'a> Places<'a> {
    pub fn new(matrix: &'a Matrix, input: &Prepared<'_>, tuning: Tuning, threads: usize) -> Self {
        let panels = matrix.panels();
        let panel_lines = matrix.panel(0).len();
        let is_streamed =
            input.rows <= tuning.streamed_tokens && panels >= STREAMS * SHORTEST_STREAM * threads;
        let stream_panels = if is_streamed || matrix.is_crossed { panels / STREAMS } else { 0 };
        Self {
            count: panels - (STREAMS - 1) * stream_panels,
            lines: matrix.lines(),
            stream_panels,
            panel_lines,
            chunk_lines: matrix.layout.panel_lines(input.chunk_columns()).min(panel_lines),
            stream_lead: tuning.stream_lead,
            is_crossed: matrix.is_crossed,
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
        let upcoming = if count == 1 {
            Upcoming::at(lines.as_ptr())
        } else {
            Upcoming::in_streams(lines.as_ptr(), stride)
        };
        let chunks = 0..input.chunks();
        let lead = if count == 1 { 32 } else { self.stream_lead };
        let is_crossed = self.is_crossed && count == STREAMS;
        Panels { lines, count, stride, is_crossed, chunks, upcoming, lead, places: self, input, rows, memory }
    }
}

/// The panels at one place, and the rows of input that they multiply.
#[derive(Clone)]
pub(super) struct Panels<'a> {
    /// The matrix, from the first of `chunks` of the first of the panels on.
    pub lines: &'a [Line],
    /// 1 or [`STREAMS`].
    pub count: usize,
    /// Lines from one of the panels to the next.
    pub stride: usize,
    /// Whether they are [crossed](super::sparse).
    pub is_crossed: bool,
    pub input: &'a Prepared<'a>,
    chunks: Range<usize>,
    /// Where fetching ahead is measured from.
    upcoming: Upcoming,
    lead: usize,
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

impl<'a> Panels<'a> {
    #[inline(always)]
    pub fn tokens(&self) -> usize {
        self.rows.len()
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        let chunk_columns = self.input.chunk_columns();
        self.input.columns.min(self.chunks.end * chunk_columns) - self.chunks.start * chunk_columns
    }

    /// Lines in chunk `index` of one panel.
    #[inline(always)]
    fn chunk_len(&self, index: usize) -> usize {
        let Places { panel_lines, chunk_lines, .. } = *self.places;
        chunk_lines.min(panel_lines - index * chunk_lines)
    }

    /// Chunk `index` of each of four whole panels.
    #[inline(always)]
    pub fn chunk_lines(&self, index: usize) -> [&'a [Line]; STREAMS] {
        let at = index * self.places.chunk_lines;
        std::array::from_fn(|stream| &self.lines[stream * self.stride + at..][..self.chunk_len(index)])
    }

    /// Only chunk `index` of the panels, from an uncrossed `copy` that has each panel's in turn. What is fetched
    /// meanwhile is still the matrix's next chunk.
    #[inline(always)]
    pub fn with_chunk_in(&self, index: usize, copy: &'a [Line]) -> Self {
        let upcoming = self.upcoming(index * self.places.chunk_lines);
        let stride = copy.len() / self.count;
        Self {
            lines: copy,
            stride,
            is_crossed: false,
            chunks: index..index + 1,
            upcoming,
            lead: stride,
            ..self.clone()
        }
    }

    /// Every chunk of every row of the input, which must all be in this task.
    #[inline(always)]
    pub fn all_inputs(&self) -> &[Line] {
        assert_eq!(self.rows.len(), self.input.rows);
        &self.memory[self.input.lines(self.chunks.start, 0..0).start..self.input.end()]
    }

    /// How many lines ahead each panel is fetched, for a product that reads them only once.
    #[inline(always)]
    pub fn lead(&self) -> usize {
        self.lead
    }

    /// The weights from `distance` lines into each panel on.
    #[inline(always)]
    pub fn upcoming(&self, distance: usize) -> Upcoming {
        self.upcoming.further(distance)
    }

    /// Calls `multiply` with a chunk of each panel in turn, and with that panel's part of `sums`.
    #[inline(always)]
    pub fn for_each_chunk(&self, sums: &mut [Sums], mut multiply: impl FnMut(Chunk<'_>, &mut [Sums])) {
        let chunk_lines = self.places.chunk_lines;
        let chunk_columns = self.input.chunk_columns();
        let tokens = self.rows.len();
        let lead = if self.count == 1 && tokens == 1 { self.lead() } else { chunk_lines };
        for chunk in self.chunks.clone() {
            let at = (chunk - self.chunks.start) * chunk_lines;
            let len = self.chunk_len(chunk);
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
