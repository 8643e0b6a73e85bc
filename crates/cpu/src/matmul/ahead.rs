//! Fetches the weights that come next while these are multiplied.
//!
//! A core reads memory faster from several distant streams, a line of each in turn, than from one.
//! Only the prefetches have to alternate that finely, so a panel can stay contiguous.

use std::cell::Cell;

use crate::{isa::prefetch, memory::Line};

/// Streams that are read side by side, and so the lines in one round of prefetches.
pub(super) const STREAMS: usize = 4;

/// Lines to fetch, in rounds. They need not be valid.
#[derive(Clone, Copy)]
pub(crate) struct Upcoming {
    start: *const u8,
    /// Bytes between the lines of a round.
    apart: usize,
    /// Bytes between one round and the next.
    advance: usize,
}

impl Upcoming {
    /// Consecutive lines.
    #[inline(always)]
    pub fn at<T>(start: *const T) -> Self {
        Self { start: start.cast(), apart: Line::BYTES, advance: STREAMS * Line::BYTES }
    }

    /// The streams that begin at `start` and every `stride` lines after it.
    #[inline(always)]
    pub(super) fn in_streams(start: *const Line, stride: usize) -> Self {
        Self { start: start.cast(), apart: stride * Line::BYTES, advance: Line::BYTES }
    }

    /// The same streams, each from `lines` later on.
    #[inline(always)]
    pub(super) fn further(self, lines: usize) -> Self {
        Self { start: self.start.wrapping_add(lines * Line::BYTES), ..self }
    }

    /// How far `start` moves while `bytes` are fetched.
    #[inline(always)]
    fn progress(&self, bytes: usize) -> usize {
        bytes * self.advance / (STREAMS * Line::BYTES)
    }

    /// What is left once `bytes` have been fetched.
    #[inline(always)]
    pub(super) fn after(self, bytes: usize) -> Self {
        Self { start: self.start.wrapping_add(self.progress(bytes)), ..self }
    }

    /// Fetches the rounds that start before `end`.
    #[inline(always)]
    fn fetch_until(&mut self, end: *const u8) {
        while self.start < end {
            for stream in 0..STREAMS {
                prefetch(self.start.wrapping_add(stream * self.apart));
            }
            self.start = self.start.wrapping_add(self.advance);
        }
    }
}

/// Fetches at the pace of a product that uses each weight once.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    upcoming: Upcoming,
    due: *const u8,
}

impl Pace {
    #[inline(always)]
    pub fn new(upcoming: Upcoming) -> Self {
        Self { upcoming, due: upcoming.start }
    }

    #[inline(always)]
    pub fn fetch(&mut self, bytes: usize) {
        self.due = self.due.wrapping_add(self.upcoming.progress(bytes));
        self.upcoming.fetch_until(self.due);
    }
}

/// Fetches a chunk over the steps of a product that passes over its weights several times.
pub(super) struct Ahead {
    pace: Cell<Pace>,
    end: *const u8,
    per_step: usize,
}

impl Ahead {
    /// Fetches as many lines as `chunk` has, over at most about `steps` calls of [`Ahead::step`].
    #[inline(always)]
    pub fn new<T>(chunk: &[T], upcoming: Upcoming, steps: usize) -> Self {
        let per_step = upcoming.progress(size_of_val(chunk).div_ceil(steps.max(1)).max(Line::BYTES));
        Self { pace: Cell::new(Pace::new(upcoming)), end: upcoming.after(size_of_val(chunk)).start, per_step }
    }

    #[inline(always)]
    pub fn step(&self) {
        let mut pace = self.pace.get();
        if pace.due < self.end {
            pace.due = pace.due.wrapping_add(self.per_step);
            pace.upcoming.fetch_until(pace.due);
            self.pace.set(pace);
        }
    }
}
