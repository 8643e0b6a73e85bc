//! One [`Scheduler`] for many threads, with no thread of its own.
//!
//! Whoever wants an event and finds the scheduler free runs one step for everybody, and sorts the
//! events into each stream's inbox. The lock is never held meanwhile, so submitting, cancelling and
//! reading an inbox never wait for the model.

use std::{
    collections::{HashMap, VecDeque},
    fmt, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    task::Poll,
    time::Duration,
};

use crate::{Completion, Error, ErrorKind, Event, Logprobs, Request, RequestId, Result, Runner, Scheduler};

/// The longest that [`Stream::poll`] waits for another thread.
const PATIENCE: Duration = Duration::from_millis(50);

/// An [`Event`] that owns its data.
#[derive(Debug)]
#[non_exhaustive]
pub enum StreamEvent {
    /// A token was generated.
    Token {
        /// Its id.
        id: u32,
        /// Present if the options asked for them.
        logprobs: Option<Logprobs>,
    },
    /// Whole characters of the reasoning.
    Reasoning(String),
    /// Whole characters of the answer.
    Text(String),
    /// The last event.
    Finished(Result<Box<Completion>>),
}

impl StreamEvent {
    fn of(event: Event<'_>) -> Option<Self> {
        Some(match event {
            Event::Token(token) => Self::Token { id: token.id, logprobs: token.logprobs.cloned() },
            Event::Reasoning(piece) => Self::Reasoning(piece.into()),
            Event::Text(piece) => Self::Text(piece.into()),
            Event::Finished(result) => Self::Finished(result),
            _ => return None,
        })
    }
}

/// Runs the requests of any number of threads in one batch. Clones share the scheduler.
#[derive(Clone)]
pub struct SharedScheduler(Arc<Shared>);

struct Shared {
    make: Box<dyn Fn() -> Result<Scheduler> + Send + Sync>,
    desk: Mutex<Desk>,
    changed: Condvar,
    /// Locked only during a [`Turn`]. `None` after a panic in a step.
    engine: Mutex<Option<Engine>>,
}

/// Names a stream. Unlike a [`RequestId`], it is known before the scheduler is free.
type Ticket = u64;

#[derive(Default)]
struct Desk {
    next_ticket: Ticket,
    submitted: Vec<(Ticket, Request)>,
    cancelled: Vec<Ticket>,
    /// One for each stream that has neither been dropped nor given its last event.
    inboxes: HashMap<Ticket, VecDeque<StreamEvent>>,
    is_busy: bool,
    /// While both steps and other work are wanted they alternate, so that neither starves.
    step_is_next: bool,
    waiting_streams: usize,
    /// Calls of `with_runner` that have been made, and that have had their turn.
    work_asked: u64,
    work_begun: u64,
}

impl Desk {
    fn may_step(&self) -> bool {
        !self.is_busy && (self.step_is_next || self.work_begun == self.work_asked)
    }

    fn may_work(&self, place: u64) -> bool {
        !self.is_busy && self.work_begun == place && !(self.step_is_next && self.waiting_streams > 0)
    }
}

struct Engine {
    scheduler: Scheduler,
    tickets: HashMap<RequestId, Ticket>,
}

/// The sole right to the engine, until it is dropped.
struct Turn<'a>(&'a Shared);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.0.desk).is_busy = false;
        self.0.changed.notify_all();
    }
}

/// No panic leaves the desk half changed, and `step` replaces an engine that may be.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedScheduler {
    /// Calls `make` now, and again only to replace a scheduler that has panicked.
    pub fn new(make: impl Fn() -> Result<Scheduler> + Send + Sync + 'static) -> Result<Self> {
        let engine = Mutex::new(Some(Engine::new(make()?)));
        let (desk, changed) = Default::default();
        Ok(Self(Arc::new(Shared { make: Box::new(make), desk, changed, engine })))
    }

    /// Queues a request. It advances whenever any stream is polled, and its events wait for it.
    pub fn submit(&self, request: Request) -> Stream {
        let mut desk = lock(&self.0.desk);
        let ticket = desk.next_ticket;
        desk.next_ticket += 1;
        desk.submitted.push((ticket, request));
        desk.inboxes.insert(ticket, VecDeque::new());
        Stream { shared: self.0.clone(), ticket }
    }

    /// Lends the runner between two steps. Callers are served in order, and streams stand still
    /// meanwhile, so `work` must not wait for a stream or call this again.
    pub fn with_runner<T>(&self, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        let mut desk = lock(&self.0.desk);
        let place = desk.work_asked;
        desk.work_asked += 1;
        let waited = self.0.changed.wait_while(desk, |desk| !desk.may_work(place));
        desk = waited.unwrap_or_else(PoisonError::into_inner);
        (desk.is_busy, desk.step_is_next, desk.work_begun) = (true, true, place + 1);
        drop(desk);
        let _turn = Turn(&self.0);
        // A runner keeps nothing from one call to the next, so a panic in `work` harms no request.
        work(self.0.revive(&mut lock(&self.0.engine))?.scheduler.runner())
    }
}

impl Shared {
    fn revive<'a>(&self, engine: &'a mut Option<Engine>) -> Result<&'a mut Engine> {
        match engine {
            Some(engine) => Ok(engine),
            None => Ok(engine.insert(Engine::new((self.make)()?))),
        }
    }

    /// Runs one step for every stream. The desk must allow it.
    fn step(&self, mut desk: MutexGuard<'_, Desk>) {
        (desk.is_busy, desk.step_is_next) = (true, false);
        let (submitted, cancelled) = (mem::take(&mut desk.submitted), mem::take(&mut desk.cancelled));
        let first_unaffected = desk.next_ticket;
        drop(desk);
        let _turn = Turn(self);
        let mut engine = lock(&self.engine);
        let step = || Ok(self.revive(&mut engine)?.step(submitted, &cancelled));
        let result = catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| {
            *engine = None;
            let cause = panic.downcast_ref::<String>().map(String::as_str);
            let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Err(Error::new(ErrorKind::Device, format!("internal error: {cause}")))
        });
        let inboxes = &mut lock(&self.desk).inboxes;
        match result {
            Ok(events) => {
                for (ticket, event) in events {
                    inboxes.entry(ticket).and_modify(|inbox| inbox.push_back(event));
                }
            }
            // A stream that had finished never reads past its own last event.
            Err(error) => {
                for (_, inbox) in inboxes.iter_mut().filter(|(ticket, _)| **ticket < first_unaffected) {
                    inbox.push_back(StreamEvent::Finished(Err(error.clone())));
                }
            }
        }
    }
}

impl Engine {
    fn new(scheduler: Scheduler) -> Self {
        Self { scheduler, tickets: HashMap::new() }
    }

    fn step(
        &mut self,
        submitted: Vec<(Ticket, Request)>,
        cancelled: &[Ticket],
    ) -> Vec<(Ticket, StreamEvent)> {
        let Self { scheduler, tickets } = self;
        tickets.extend(submitted.into_iter().map(|(ticket, request)| (scheduler.submit(request), ticket)));
        if !cancelled.is_empty() {
            let ids = tickets.iter().filter(|(_, ticket)| cancelled.contains(ticket));
            ids.for_each(|(&id, _)| scheduler.cancel(id));
        }
        let mut events = Vec::new();
        scheduler.step(|id, event| {
            let is_last = matches!(event, Event::Finished(_));
            let ticket = if is_last { tickets.remove(&id) } else { tickets.get(&id).copied() };
            events.extend(ticket.zip(StreamEvent::of(event)));
        });
        events
    }
}

/// One request's events. Dropping it cancels the request.
pub struct Stream {
    shared: Arc<Shared>,
    ticket: Ticket,
}

impl Stream {
    /// The next event, or `None` after [`StreamEvent::Finished`]. If none is queued, this runs one step
    /// or waits a moment for another thread's, and is pending if that brought nothing.
    pub fn poll(&self) -> Poll<Option<StreamEvent>> {
        let shared = &*self.shared;
        let is_empty = |desk: &Desk| desk.inboxes.get(&self.ticket).is_some_and(VecDeque::is_empty);
        let must_wait = |desk: &mut Desk| is_empty(desk) && !desk.may_step();
        let mut desk = lock(&shared.desk);
        if must_wait(&mut desk) {
            desk.waiting_streams += 1;
            let waited = shared.changed.wait_timeout_while(desk, PATIENCE, must_wait);
            desk = waited.unwrap_or_else(PoisonError::into_inner).0;
            desk.waiting_streams -= 1;
            // Other work may have been holding back for this stream's step.
            if desk.work_begun < desk.work_asked {
                shared.changed.notify_all();
            }
        }
        if is_empty(&desk) && desk.may_step() {
            shared.step(desk);
            desk = lock(&shared.desk);
        }
        let Some(inbox) = desk.inboxes.get_mut(&self.ticket) else { return Poll::Ready(None) };
        let Some(event) = inbox.pop_front() else { return Poll::Pending };
        if matches!(event, StreamEvent::Finished(_)) {
            desk.inboxes.remove(&self.ticket);
        }
        Poll::Ready(Some(event))
    }

    /// Has the next step finish the request with what it has so far. Does nothing to a finished one.
    pub fn cancel(&self) {
        let mut desk = lock(&self.shared.desk);
        if desk.inboxes.contains_key(&self.ticket) && !desk.cancelled.contains(&self.ticket) {
            desk.cancelled.push(self.ticket);
        }
    }

    /// Polls to the end, and discards the events before it.
    pub fn finish(&self) -> Result<Completion> {
        loop {
            match self.poll() {
                Poll::Ready(Some(StreamEvent::Finished(result))) => return result.map(|boxed| *boxed),
                Poll::Ready(None) => return Err(Error::invalid("the stream has already ended")),
                _ => {}
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut desk = lock(&self.shared.desk);
        let is_unfinished = desk.inboxes.remove(&self.ticket).is_some();
        match desk.submitted.binary_search_by_key(&self.ticket, |(ticket, _)| *ticket) {
            Ok(index) => drop(desk.submitted.remove(index)),
            Err(_) if is_unfinished => desk.cancelled.push(self.ticket),
            Err(_) => {}
        }
    }
}

impl fmt::Debug for SharedScheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedScheduler").finish_non_exhaustive()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.ticket).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use redpoll_testkit::{RwkvSpec, Version};

    use super::*;
    use crate::{GenerateOptions, Model};

    #[test]
    fn a_panic_in_a_step_fails_the_running_streams_and_no_later_one() {
        let model = Model::open(RwkvSpec::new(Version::V7).build().file(), &Default::default()).unwrap();
        let options = GenerateOptions::default().max_tokens(4).ban(0);
        let (own, calls) = (model.clone(), AtomicUsize::new(0));
        let shared = SharedScheduler::new(move || {
            assert!(calls.fetch_add(1, Relaxed) != 1, "on purpose");
            Ok(Scheduler::new(&own, 1))
        });
        let shared = shared.unwrap();
        let start = || shared.submit(Request::new(&model, "a", &options).unwrap());
        let (finished, _) = (start(), start().finish());
        let running = [start(), start()];
        assert!(running[0].poll().is_ready());
        // No input makes a scheduler panic, so the step's panic comes from making one.
        *lock(&shared.0.engine) = None;
        for stream in running {
            assert_eq!(stream.finish().unwrap_err().to_string(), "internal error: on purpose");
        }
        assert_eq!(finished.finish().unwrap().tokens.len(), 4);
        assert_eq!(start().finish().unwrap().tokens.len(), 4);
    }
}
