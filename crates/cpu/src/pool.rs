//! The threads that run a job's tasks.
//!
//! A decoded token is a few hundred jobs of some tens of microseconds, so the pool is built around
//! cheap joins. A job ends when its tasks are reported done, not when every thread has arrived: a
//! worker that the system has descheduled between jobs delays nobody. `pool/crew.rs` has the protocol.

mod crew;
mod sync;

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use self::crew::{Crew, Job};
use crate::{
    memory::{Line, Shared},
    os::Process,
};

/// Worker threads that help whichever thread calls.
pub struct Pool {
    crew: Crew<Vec<Line>>,
    process: Process,
    /// While it is `Some`, adds up the time of the jobs that several threads share.
    pub(crate) shared_time: Option<Duration>,
}

impl Pool {
    /// A pool of `threads`, the caller included. If the system refuses a thread, the rest do its work.
    pub fn new(threads: usize) -> Self {
        Self { crew: Crew::new(threads), process: Process::current(), shared_time: None }
    }

    /// Threads that were asked for, the caller included.
    pub fn threads(&self) -> usize {
        self.crew.seats()
    }

    /// Starts new workers if this process is a fork of the one that had them.
    pub fn survive_fork(&mut self) {
        if self.process != Process::current() {
            *self = Self::new(self.threads());
        }
    }

    /// Calls `task` once for each index below `count`, and returns when all calls have.
    ///
    /// # Panics
    /// If a task did, with that task's message.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        self.run_with_scratch(count, 0, |index, _| task(index));
    }

    /// Calls `task` once for each of `items`, and lends it the running thread's own of `workspaces`.
    ///
    /// # Panics
    /// If a task did, or if there are fewer workspaces than [threads](Self::threads).
    pub fn for_each<T: Send, W: Send>(
        &mut self,
        items: &mut [T],
        workspaces: &mut [W],
        task: impl Fn(&mut T, &mut W) + Sync,
    ) {
        assert!(workspaces.len() >= self.threads());
        let count = items.len();
        let items = Shared::new(items);
        let workspaces = Shared::new(workspaces);
        self.run_job(count, &|index, seat, _| {
            // SAFETY: each item is in one task, and a seat runs one task at a time.
            let (item, workspace) =
                unsafe { (items.part(index..index + 1), workspaces.part(seat..seat + 1)) };
            task(&mut item[0], &mut workspace[0]);
        });
    }

    /// Cuts `0..count` into ranges of `grain` and calls `task` once for each.
    pub(crate) fn run_ranges(&mut self, count: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
        let grain = grain.max(1);
        self.run(count.div_ceil(grain), |index| task(index * grain..count.min((index + 1) * grain)));
    }

    /// [`Pool::run`], lending each task `lines` of its thread's scratch memory, with any contents.
    pub(crate) fn run_with_scratch(
        &mut self,
        count: usize,
        lines: usize,
        task: impl Fn(usize, &mut [Line]) + Sync,
    ) {
        // All seats grow at once, so that a later job allocates nothing whichever threads take part in it.
        self.crew.for_each_scratch(|scratch| {
            if scratch.len() < lines {
                scratch.resize(lines, Line::ZERO);
            }
        });
        self.run_job(count, &|index, _, scratch| task(index, &mut scratch[..lines]));
    }

    fn run_job(&mut self, count: usize, job: &Job<'_, Vec<Line>>) {
        let start = (self.shared_time.is_some() && self.crew.shares(count)).then(Instant::now);
        self.crew.run(count, job);
        if let (Some(total), Some(start)) = (&mut self.shared_time, start) {
            *total += start.elapsed();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process != Process::current() {
            self.crew.forget_workers();
        }
    }
}
