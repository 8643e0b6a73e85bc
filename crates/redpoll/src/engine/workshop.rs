//! The models, and the work on them.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap, VecDeque},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use redpoll_cpu::Pool;

use super::{
    EngineOptions, EngineStats, StreamEvent,
    catalog::DraftModel,
    desk::{Job, Letter, Ticket, Work},
};
use crate::{
    Error, ErrorKind, Event, Model, RequestId, Reservation, Result, Runner, Scheduler,
    arch::STEP_ROWS,
    budget::{Budget, MEMORY_PATIENCE},
    generate::{SHARED_STEP_ROWS, check_draft},
    options::thread_count,
};

/// The tasks that take turns. Later ones wait, and hold no states meanwhile.
const ACTIVE_TASKS: usize = 4;

pub(super) struct Workshop {
    options: EngineOptions,
    budget: Budget,
    stations: Vec<Station>,
    /// The next to have a slice is first.
    tasks: VecDeque<QueuedTask>,
    draft: Option<DraftModel>,
    /// The threads, which a station borrows while it works.
    pool: Pool,
    /// The figures that only the steps can count.
    counts: EngineStats,
}

/// A model, and the requests that it is running.
pub(super) struct Station {
    model: Model,
    _weights: Reservation,
    /// `None` after a panic, which may have left states half written, until it is needed again.
    scheduler: Option<Scheduler>,
    tickets: HashMap<RequestId, Ticket>,
    ids: HashMap<Ticket, RequestId>,
}

struct QueuedTask {
    ticket: Ticket,
    work: Work,
    memory: TaskMemory,
}

enum TaskMemory {
    Unasked,
    RefusedSince(Instant),
    Held(Reservation),
}

/// What a step leaves for the desk.
#[derive(Default)]
pub(super) struct Post {
    pub letters: Vec<(Ticket, Letter)>,
    /// The memory of the results among the letters.
    pub reservations: Vec<(Ticket, Reservation)>,
    /// There is work, but all of it waits for memory.
    pub is_stalled: bool,
}

impl Workshop {
    pub fn new(options: EngineOptions, budget: Budget, draft: Option<DraftModel>) -> Self {
        let pool = Pool::new(thread_count(options.load.threads));
        let counts = EngineStats::default();
        Self { options, budget, stations: Vec::new(), tasks: VecDeque::new(), draft, pool, counts }
    }

    pub fn models(&self) -> impl Iterator<Item = &Model> {
        self.stations.iter().map(|station| &station.model)
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.stations.iter().all(|station| station.tickets.is_empty())
    }

    pub fn stats(&self) -> EngineStats {
        let schedulers = self.stations.iter().filter_map(|station| station.scheduler.as_ref());
        EngineStats {
            running: schedulers.clone().map(Scheduler::running).sum(),
            waiting: schedulers.map(Scheduler::waiting).sum(),
            tasks: self.tasks.len(),
            ..self.counts
        }
    }

    fn position(&self, model: &Model) -> Option<usize> {
        self.stations.iter().position(|station| Arc::ptr_eq(&station.model.0, &model.0))
    }

    /// Gives a model a station, unless it has one, and returns its index. `weights` is their memory, if
    /// that has been reserved.
    pub fn open(&mut self, model: &Model, weights: Option<Reservation>) -> Result<usize> {
        let index = match self.position(model) {
            Some(index) => index,
            None => {
                let mut weights = weights.unwrap_or_else(|| self.budget.lasting_reservation());
                weights.resize_for("the model", model.memory())?;
                self.stations.push(Station {
                    model: model.clone(),
                    _weights: weights,
                    scheduler: Some(self.new_scheduler(model)?),
                    tickets: HashMap::new(),
                    ids: HashMap::new(),
                });
                self.stations.len() - 1
            }
        };
        if self.stations[index].scheduler.is_none() {
            self.stations[index].scheduler = Some(self.new_scheduler(model)?);
        }
        Ok(index)
    }

    fn new_scheduler(&self, model: &Model) -> Result<Scheduler> {
        let scheduler = Scheduler::within(model, 1, &self.budget);
        let mut scheduler = scheduler.max_batch(self.options.max_batch);
        if let Some(draft) = &self.draft {
            check_draft(model, &draft.model, &draft.name)?;
        }
        if self.options.speculates {
            scheduler = scheduler.speculate(self.draft.as_ref().map(|draft| &draft.model))?;
        }
        if self.options.cache.is_off() { Ok(scheduler) } else { scheduler.cache(&self.options.cache) }
    }

    /// Takes a model's station away, unless it has work.
    pub fn close(&mut self, model: &Model) -> Option<Station> {
        let index = self.position(model)?;
        let has_task = self.tasks.iter().any(|task| task.work.model.is(model));
        (!has_task && self.stations[index].tickets.is_empty()).then(|| self.stations.remove(index))
    }

    /// A runner keeps nothing from one call to the next, so a panic in `work` harms no request.
    pub fn with_runner<T>(
        &mut self,
        model: &Model,
        work: impl FnOnce(&mut Runner) -> Result<T>,
    ) -> Result<T> {
        work(self.scheduler_of(model)?.0.runner())
    }

    fn scheduler_of(&mut self, model: &Model) -> Result<WithThreads<'_>> {
        let index = self.open(model, None)?;
        Ok(WithThreads::lend(self.stations[index].scheduler(), &mut self.pool))
    }

    /// Runs a step of every model that has requests, and a slice of one task.
    pub fn step(&mut self, submitted: BTreeMap<Ticket, Job>, cancelled: &[Ticket]) -> Post {
        let mut post = Post::default();
        for (ticket, job) in submitted {
            if let Err(error) = guarded(|| self.accept(ticket, job)) {
                post.letters.push((ticket, Letter::Failed(error)));
            }
        }
        self.tasks.retain(|task| !cancelled.contains(&task.ticket));
        let mut has_moved = false;
        for station in self.stations.iter_mut().filter(|station| !station.tickets.is_empty()) {
            match guarded(|| Ok(station.step(cancelled, &mut self.pool, &self.budget, &mut post))) {
                Ok(rows) => has_moved |= rows > 0,
                Err(error) => station.fail(&error, &mut post),
            }
        }
        self.count(&post.letters);
        has_moved |= self.run_slice(if has_moved { SHARED_STEP_ROWS } else { STEP_ROWS }, &mut post);
        post.is_stalled = !has_moved && post.letters.is_empty() && !self.is_idle();
        post
    }

    fn accept(&mut self, ticket: Ticket, job: Job) -> Result<()> {
        match job {
            Job::Work(work) => self.tasks.push_back(QueuedTask { ticket, work, memory: TaskMemory::Unasked }),
            Job::Generate(request) => {
                let index = self.open(request.model(), None)?;
                let station = &mut self.stations[index];
                let id = station.scheduler().submit(*request);
                station.tickets.insert(id, ticket);
                station.ids.insert(ticket, id);
            }
        }
        Ok(())
    }

    fn count(&mut self, letters: &[(Ticket, Letter)]) {
        let mut served: Vec<_> = letters.iter().map(|(ticket, _)| *ticket).collect();
        served.sort_unstable();
        served.dedup();
        self.counts.batch = served.len();
        for (_, letter) in letters {
            match letter {
                Letter::Event(StreamEvent::Token { .. }) => self.counts.generated_tokens += 1,
                Letter::Event(StreamEvent::Finished(Ok(completion))) => {
                    self.counts.guesses_made += completion.guesses_made as u64;
                    self.counts.guesses_kept += completion.guesses_kept as u64;
                }
                _ => {}
            }
        }
    }

    /// Gives the next task its slice. Returns whether it had the memory for one.
    fn run_slice(&mut self, rows: usize, post: &mut Post) -> bool {
        let Some(mut task) = self.tasks.pop_front() else { return false };
        let result = task.reserve(&self.budget).and_then(|is_ready| match is_ready {
            true => guarded(|| {
                let lent = self.scheduler_of(&task.work.model)?;
                let scheduler = &mut *lent.0;
                let rows = scheduler.affordable_rows(0, rows);
                (task.work.slice)(scheduler.runner(), rows)
            }),
            false => Ok(None),
        });
        let has_run = matches!(task.memory, TaskMemory::Held(_));
        match result {
            Ok(None) => self.tasks.insert(self.tasks.len().min(ACTIVE_TASKS - 1), task),
            Ok(Some(outcome)) => {
                post.letters.push((task.ticket, Letter::Done(outcome)));
                if let TaskMemory::Held(reservation) = task.memory {
                    post.reservations.push((task.ticket, reservation));
                }
            }
            Err(error) => post.letters.push((task.ticket, Letter::Failed(error))),
        }
        has_run
    }
}

impl QueuedTask {
    /// Whether it has its memory. Fails if that can never come, or has not come for too long.
    fn reserve(&mut self, budget: &Budget) -> Result<bool> {
        let since = match self.memory {
            TaskMemory::Held(_) => return Ok(true),
            TaskMemory::RefusedSince(since) => since,
            TaskMemory::Unasked => Instant::now(),
        };
        let mut reservation = budget.reservation();
        match reservation.resize(self.work.bytes) {
            Ok(()) => self.memory = TaskMemory::Held(reservation),
            Err(error) if error.is_transient() && since.elapsed() < MEMORY_PATIENCE => {
                self.memory = TaskMemory::RefusedSince(since);
            }
            Err(error) => return Err(error),
        }
        Ok(matches!(self.memory, TaskMemory::Held(_)))
    }
}

impl Station {
    fn scheduler(&mut self) -> &mut Scheduler {
        self.scheduler.as_mut().expect("`open` has made one, and a panic leaves no ticket")
    }

    /// Returns the tokens that the model read.
    fn step(&mut self, cancelled: &[Ticket], pool: &mut Pool, budget: &Budget, post: &mut Post) -> usize {
        let Self { scheduler: Some(scheduler), tickets, ids, .. } = self else { return 0 };
        let lent = WithThreads::lend(scheduler, pool);
        let scheduler = &mut *lent.0;
        for id in cancelled.iter().filter_map(|ticket| ids.get(ticket)) {
            scheduler.cancel(*id);
        }
        scheduler.step(|id, event| {
            let Some(&ticket) = tickets.get(&id) else { return };
            if let Event::Finished(result) = &event {
                tickets.remove(&id);
                ids.remove(&ticket);
                // The scheduler has counted this memory until now.
                let mut reservation = budget.reservation();
                reservation.set(result.as_ref().map_or(0, |completion| completion.memory()));
                post.reservations.push((ticket, reservation));
            }
            post.letters.push((ticket, Letter::Event(event.into())));
        });
        scheduler.last_step_rows()
    }

    /// Ends every request after a panic, and drops the scheduler with its cache.
    fn fail(&mut self, error: &Error, post: &mut Post) {
        self.scheduler = None;
        self.ids.clear();
        post.letters.extend(self.tickets.drain().map(|(_, ticket)| (ticket, Letter::Failed(error.clone()))));
    }
}

/// A scheduler that has the engine's threads until this is dropped, by a panic too.
struct WithThreads<'a>(&'a mut Scheduler, &'a mut Pool);

impl<'a> WithThreads<'a> {
    fn lend(scheduler: &'a mut Scheduler, pool: &'a mut Pool) -> Self {
        scheduler.runner().swap_pool(pool);
        Self(scheduler, pool)
    }
}

impl Drop for WithThreads<'_> {
    fn drop(&mut self) {
        self.0.runner().swap_pool(self.1);
    }
}

/// Turns a panic into an error, so that it costs only the work that caused it.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic: Box<dyn Any + Send>| {
        let cause = panic.downcast_ref::<String>().map(String::as_str);
        let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Error::new(ErrorKind::Internal, format!("internal error: {cause}")))
    })
}
