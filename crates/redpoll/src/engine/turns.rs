//! Which thread is in the workshop.

use std::{
    mem,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    task::Waker,
    time::Duration,
};

use super::{
    EngineOptions, EngineStats,
    catalog::DraftModel,
    desk::{Desk, Ticket},
    workshop::Workshop,
};
use crate::{budget::Budget, lock};

/// The longest that a poll waits for another thread.
const PATIENCE: Duration = Duration::from_millis(50);

/// The pause after a step in which every job waited for memory.
const STALL: Duration = Duration::from_millis(5);

pub(super) struct Shared {
    pub options: EngineOptions,
    pub budget: Budget,
    pub desk: Mutex<Desk>,
    pub changed: Condvar,
    /// Locked only during a [`Turn`].
    workshop: Mutex<Workshop>,
}

/// A turn in the workshop is a step, or a visit by a caller that borrows something there. While both are
/// wanted they alternate, so that neither starves.
#[derive(Default)]
pub(super) struct Turns {
    is_taken: bool,
    step_is_next: bool,
    /// Threads that wait to run a step.
    steppers: usize,
    /// Visits that have been asked for, and that have had their turn.
    visits_asked: u64,
    visits_begun: u64,
    is_closed: bool,
}

impl Turns {
    fn allow_step(&self) -> bool {
        !self.is_taken && (self.step_is_next || self.visits_begun == self.visits_asked)
    }

    fn allow_visit(&self, place: u64) -> bool {
        !self.is_taken && self.visits_begun == place && !(self.step_is_next && self.steppers > 0)
    }
}

/// The sole right to the workshop, until it is dropped.
struct Turn<'a> {
    shared: &'a Shared,
    workshop: MutexGuard<'a, Workshop>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut desk = lock(&self.shared.desk);
        desk.turns.is_taken = false;
        desk.has_unfinished = !self.workshop.is_idle();
        desk.models.clear();
        desk.models.extend(self.workshop.models().cloned());
        self.shared.changed.notify_all();
    }
}

impl Shared {
    pub fn new(options: EngineOptions, budget: Budget, draft: Option<DraftModel>) -> Self {
        let workshop = Mutex::new(Workshop::new(options.clone(), budget.clone(), draft));
        Self { options, budget, desk: Mutex::default(), changed: Condvar::new(), workshop }
    }

    pub fn stats(&self) -> EngineStats {
        let stats = lock(&self.desk).stats;
        self.with_memory(stats)
    }

    fn with_memory(&self, stats: EngineStats) -> EngineStats {
        let cache_bytes = self.budget.cache_bytes();
        let memory_bytes = self.budget.reserved() + cache_bytes;
        EngineStats { cache_bytes, memory_bytes, memory_limit: self.budget.limit(), ..stats }
    }

    fn take_turn(&self, mut desk: MutexGuard<'_, Desk>, is_step: bool) -> Turn<'_> {
        desk.turns.is_taken = true;
        desk.turns.step_is_next = !is_step;
        drop(desk);
        Turn { shared: self, workshop: lock(&self.workshop) }
    }

    /// Visits the workshop between two steps.
    pub fn with_workshop<T>(&self, visit: impl FnOnce(&mut Workshop) -> T) -> T {
        let mut desk = lock(&self.desk);
        let place = desk.turns.visits_asked;
        desk.turns.visits_asked += 1;
        let waited = self.changed.wait_while(desk, |desk| !desk.turns.allow_visit(place));
        desk = waited.unwrap_or_else(PoisonError::into_inner);
        desk.turns.visits_begun += 1;
        visit(&mut self.take_turn(desk, false).workshop)
    }

    /// If the job's inbox is empty, runs one step or waits a moment for another thread's.
    pub fn advance_for(&self, ticket: Ticket) -> MutexGuard<'_, Desk> {
        let can_step = !self.options.has_own_thread;
        let must_wait =
            |desk: &mut Desk| desk.inbox(ticket).is_waiting() && !(can_step && desk.turns.allow_step());
        let mut desk = lock(&self.desk);
        if must_wait(&mut desk) {
            desk.turns.steppers += usize::from(can_step);
            let waited = self.changed.wait_timeout_while(desk, PATIENCE, must_wait);
            desk = waited.unwrap_or_else(PoisonError::into_inner).0;
            desk.turns.steppers -= usize::from(can_step);
            // A visit may have been holding back for this thread's step.
            if desk.turns.visits_begun < desk.turns.visits_asked {
                self.changed.notify_all();
            }
        }
        if can_step && desk.inbox(ticket).is_waiting() && desk.turns.allow_step() {
            self.step(desk);
            desk = lock(&self.desk);
        }
        desk
    }

    /// The loop of the engine's own thread, which sleeps while there is no work.
    pub fn work_until_closed(&self) {
        let mut desk = lock(&self.desk);
        while !desk.turns.is_closed {
            if desk.has_work() && desk.turns.allow_step() {
                desk.turns.steppers = 1;
                self.step(desk);
                desk = lock(&self.desk);
                continue;
            }
            desk.turns.steppers = usize::from(desk.has_work());
            self.changed.notify_all();
            desk = self.changed.wait(desk).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn close(&self) {
        lock(&self.desk).turns.is_closed = true;
        self.changed.notify_all();
    }

    /// Runs one step for everybody, and sorts its letters into the inboxes.
    fn step(&self, mut desk: MutexGuard<'_, Desk>) {
        let submitted = mem::take(&mut desk.submitted);
        let cancelled = mem::take(&mut desk.cancelled);
        let mut turn = self.take_turn(desk, true);
        let post = turn.workshop.step(submitted, &cancelled);
        let stats = turn.workshop.stats();
        if let Some(observe) = &self.options.on_step {
            observe(&self.with_memory(stats));
        }
        let mut wakers = Vec::new();
        let mut desk = lock(&self.desk);
        desk.stats = stats;
        for (ticket, reservation) in post.reservations {
            if let Some(inbox) = desk.inboxes.get_mut(&ticket) {
                inbox.hold(reservation);
            }
        }
        for (ticket, letter) in post.letters {
            if let Some(inbox) = desk.inboxes.get_mut(&ticket) {
                wakers.extend(inbox.deliver(letter));
            }
        }
        drop(desk);
        drop(turn);
        wakers.into_iter().for_each(Waker::wake);
        if post.is_stalled {
            std::thread::sleep(STALL);
        }
    }
}
