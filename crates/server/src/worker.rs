//! The thread that runs the scheduler. It waits for no client, and sleeps when there is no work.

mod delta;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    ops::ControlFlow,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::Ordering,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use redpoll::{Event, FinishReason, Request, RequestId, Runner, Scheduler};
use tokio::sync::mpsc::UnboundedSender;

pub use self::delta::{CallDelta, Delta, ScoredToken};
use crate::{app::Place, log::Log, metrics::Metrics};

/// The chores that take turns. Later ones wait, and hold no states meanwhile.
const ACTIVE_CHORES: usize = 4;

/// The tokens that a chore may read in a turn while streams wait for it, and while none does.
const SHARED_CHORE_ROWS: usize = 64;
const CHORE_ROWS: usize = 256;

/// Work that is done a slice at a time between steps. It gets the most tokens that it should read.
/// Given none, it only tells whether it is still wanted.
pub type Chore = Box<dyn FnMut(&mut Runner, usize) -> ControlFlow<()> + Send>;

pub enum Job {
    Generate(Vec<(Request, Choice)>),
    Chore(Chore),
}

/// Where a request's output goes.
pub struct Choice {
    /// Closing this cancels the choice. It is unbounded, since a slow reader must not delay a step:
    /// the token limit bounds what can pile up.
    pub client: UnboundedSender<Delta>,
    /// What has not been sent yet.
    pub delta: Delta,
    pub is_streamed: bool,
    /// The first choice of each prompt answers for that prompt's tokens.
    pub counts_prompt: bool,
    pub arrived: Instant,
    pub place: Place,
}

pub struct Worker {
    jobs: Receiver<Job>,
    choices: BTreeMap<RequestId, Choice>,
    chores: VecDeque<Chore>,
    /// The choices that had an event in this step.
    served: Vec<RequestId>,
    metrics: Arc<Metrics>,
    log: Log,
}

impl Worker {
    pub fn new(metrics: Arc<Metrics>, log: Log) -> (Self, Sender<Job>) {
        let (sender, jobs) = mpsc::channel();
        let (choices, chores, served) = Default::default();
        (Self { jobs, choices, chores, served, metrics, log }, sender)
    }

    /// Works until the sender of jobs is dropped and nothing is left to do.
    pub fn run(mut self, mut scheduler: Scheduler, make_scheduler: impl Fn() -> redpoll::Result<Scheduler>) {
        // A scheduler that panicked may hold half-written states, so it is dropped with its cache.
        loop {
            let worker = &mut self;
            if catch_unwind(AssertUnwindSafe(move || worker.serve(scheduler))).is_ok() {
                return;
            }
            match self.recover(&make_scheduler) {
                Some(new) => scheduler = new,
                None => return,
            }
        }
    }

    /// Fails the work in hand by dropping its channels, and new work too until there is a scheduler.
    fn recover(&mut self, make_scheduler: impl Fn() -> redpoll::Result<Scheduler>) -> Option<Scheduler> {
        self.choices.clear();
        self.chores.clear();
        self.served.clear();
        loop {
            let made = make_scheduler();
            self.metrics.is_down.store(made.is_err(), Ordering::Relaxed);
            match made {
                Ok(scheduler) => return Some(scheduler),
                Err(error) => self.log.line(format_args!("cannot restart the scheduler: {error}")),
            }
            if let Err(RecvTimeoutError::Disconnected) = self.jobs.recv_timeout(Duration::from_secs(1)) {
                return None;
            }
        }
    }

    fn serve(&mut self, mut scheduler: Scheduler) {
        loop {
            self.publish(&scheduler);
            if scheduler.is_idle() && self.chores.is_empty() {
                let Ok(job) = self.jobs.recv() else { return };
                self.accept(job, &mut scheduler);
            }
            while let Ok(job) = self.jobs.try_recv() {
                self.accept(job, &mut scheduler);
            }
            if !scheduler.is_idle() {
                self.step(&mut scheduler);
            }
            self.chores.retain_mut(|chore| chore(scheduler.runner(), 0).is_continue());
            if let Some(mut chore) = self.chores.pop_front() {
                let rows = if scheduler.is_idle() { CHORE_ROWS } else { SHARED_CHORE_ROWS };
                if chore(scheduler.runner(), rows).is_continue() {
                    self.chores.insert(self.chores.len().min(ACTIVE_CHORES - 1), chore);
                }
            }
        }
    }

    fn accept(&mut self, job: Job, scheduler: &mut Scheduler) {
        match job {
            Job::Generate(requests) => {
                for (request, choice) in requests {
                    self.choices.insert(scheduler.submit(request), choice);
                }
            }
            Job::Chore(chore) => self.chores.push_back(chore),
        }
    }

    fn step(&mut self, scheduler: &mut Scheduler) {
        for (&id, choice) in &self.choices {
            if choice.client.is_closed() {
                scheduler.cancel(id);
            }
        }
        scheduler.step(|id, event| {
            let Some(choice) = self.choices.get_mut(&id) else { return };
            if let Event::Token(_) = event {
                self.metrics.generated_tokens.inc();
                if !choice.delta.follows && choice.delta.token_count == 0 {
                    self.metrics.time_to_first_token.observe(choice.arrived.elapsed().as_secs_f64());
                }
            }
            choice.delta.add(event);
            self.served.push(id);
        });
        self.served.sort_unstable();
        self.served.dedup();
        self.metrics.batch_size.observe(self.served.len() as f64);
        // Whoever has their reply must find it in the metrics.
        self.publish(scheduler);

        // Sending after the step wakes the HTTP thread about once, rather than once for each choice.
        while let Some(id) = self.served.pop() {
            let Some(choice) = self.choices.get_mut(&id) else { continue };
            if choice.delta.end.is_some() {
                self.finish(id);
            } else if choice.is_streamed && choice.delta.token_count > 0 {
                let next = Delta { index: choice.delta.index, follows: true, ..Delta::default() };
                let _ = choice.client.send(mem::replace(&mut choice.delta, next));
            }
        }
    }

    fn finish(&mut self, id: RequestId) {
        let Some(Choice { client, delta, counts_prompt, arrived, place, .. }) = self.choices.remove(&id)
        else {
            return;
        };
        let (metrics, reason) = (&self.metrics, delta.finish_reason().unwrap_or("error"));
        metrics.finished.get_or_create(&[("reason", reason)]).inc();
        let seconds = arrived.elapsed().as_secs_f64();
        match delta.completion() {
            Some(done) => {
                let (prompt, cached, generated) = (done.prompt_tokens, done.cached_tokens, done.tokens.len());
                if counts_prompt && (generated > 0 || done.finish_reason != FinishReason::Cancelled) {
                    metrics.prompts.inc();
                    metrics.prompt_tokens.inc_by(prompt as u64);
                    metrics.cache_hits.inc_by(u64::from(cached > 0));
                    metrics.cached_tokens.inc_by(cached as u64);
                }
                self.log.line(format_args!(
                    "{reason} after {seconds:.2} s; prompt: {prompt} tokens ({cached} cached); generated: {generated}"
                ));
            }
            None => self.log.line(format_args!("{reason} after {seconds:.2} s")),
        }
        // The client's next request must find the place free.
        drop(place);
        let _ = client.send(delta);
    }

    fn publish(&self, scheduler: &Scheduler) {
        self.metrics.running.set(scheduler.running() as i64);
        self.metrics.waiting.set(scheduler.waiting() as i64);
        self.metrics.embedding.set(self.chores.len() as i64);
        self.metrics.cache_bytes.set(scheduler.cache_bytes() as i64);
    }
}
