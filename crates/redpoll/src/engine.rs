//! The one engine under every front end.
//!
//! Callers leave requests and tasks at the [desk](desk), and find the results in their inboxes there. The
//! [workshop](workshop) has the models and the threads, and one thread at a time runs a step in it. The
//! desk is never locked meanwhile, so submitting, cancelling and reading never wait for a model.

mod catalog;
mod desk;
mod options;
mod stream;
mod task;
mod turns;
mod workshop;

use std::{fmt, sync::Arc, thread};

use serde::Serialize;

use self::{
    catalog::{Catalog, DraftModel},
    desk::Job,
    turns::Shared,
};
pub use self::{
    options::EngineOptions,
    stream::{Stream, StreamEvent},
    task::Task,
};
use crate::{
    Embedder, Error, ErrorKind, Model, Request, Reranker, Reservation, Result, Runner, budget::Budget, lock,
    os,
};

/// Runs the requests of any number of threads, on any number of models, within one limit on memory.
/// Clones share the engine.
///
/// ```
/// use redpoll::{Engine, EngineOptions, GenerateOptions, Message, Request, StreamEvent};
///
/// let name = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// # let name = &redpoll_testkit::LlamaSpec::default().build().folder();
/// let engine = Engine::new(&EngineOptions::default().memory(2 << 30))?;
/// let model = engine.load(name)?;
/// let request = Request::new(&model, Message::user("Name a finch."), &GenerateOptions::default().max_tokens(16))?;
/// for event in engine.submit(request) {
///     match event {
///         StreamEvent::Text(piece) => print!("{piece}"),
///         StreamEvent::Finished(result) => println!(" ({} tokens)", result?.tokens.len()),
///         _ => {}
///     }
/// }
/// # Ok::<(), redpoll::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Owner>);

/// What only callers hold, so that the engine's own thread does not keep it alive.
struct Owner {
    shared: Arc<Shared>,
    catalog: Catalog,
    thread: Option<thread::JoinHandle<()>>,
}

/// What an [`Engine`] is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EngineStats {
    /// Requests in a batch.
    pub running: usize,
    /// Requests that wait for a place or for memory.
    pub waiting: usize,
    /// Unfinished [`Task`]s.
    pub tasks: usize,
    /// Requests that the last step served.
    pub batch: usize,
    /// Tokens generated since the engine was made.
    pub generated_tokens: u64,
    /// Tokens that finished requests guessed ahead.
    pub guesses_made: u64,
    /// Those of them that were right.
    pub guesses_kept: u64,
    /// The memory that cached states take.
    pub cache_bytes: u64,
    /// All the memory that is counted, the cache's included.
    pub memory_bytes: u64,
    /// The most that `memory_bytes` may be.
    pub memory_limit: u64,
}

impl Engine {
    /// An engine with no model yet, but for the [draft](EngineOptions::draft).
    pub fn new(options: &EngineOptions) -> Result<Self> {
        let budget = Budget::new(options.memory.unwrap_or_else(os::usable_memory));
        let draft = DraftModel::load(options, &budget)?;
        let shared = Arc::new(Shared::new(options.clone(), budget, draft));
        let mut thread = None;
        if options.has_own_thread {
            let own = shared.clone();
            let started =
                thread::Builder::new().name("redpoll-engine".into()).spawn(move || own.work_until_closed());
            let refused =
                |cause| Error::new(ErrorKind::Device, format!("cannot start the engine's thread: {cause}"));
            thread = Some(started.map_err(refused)?);
        }
        Ok(Self(Arc::new(Owner { shared, catalog: Catalog::default(), thread })))
    }

    fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// Queues a request. It advances whenever any stream is read, and its events wait for their reader.
    pub fn submit(&self, request: Request) -> Stream {
        self.submit_all([request]).remove(0)
    }

    /// Queues requests so that they start together, and read a prefix that they share only once.
    pub fn submit_all(&self, requests: impl IntoIterator<Item = Request>) -> Vec<Stream> {
        let budget = &self.shared().budget;
        let jobs = requests.into_iter().map(|request| {
            budget
                .check_possible("the request", request.memory_while_waiting() + request.memory_to_start())?;
            let mut held = budget.reservation();
            held.resize(request.memory_while_waiting())?;
            Ok((Job::Generate(Box::new(request)), held))
        });
        self.leave(jobs.collect()).into_iter().map(Stream).collect()
    }

    /// Queues the making of vectors. Their memory is counted until the task is dropped.
    pub fn embed(&self, mut embedder: Embedder) -> Task<Vec<Vec<f32>>> {
        let model = embedder.model().clone();
        self.work(&model, embedder.bytes(), move |runner, rows| embedder.step(runner, rows))
    }

    /// Queues the scoring of documents.
    pub fn rerank(&self, mut reranker: Reranker) -> Task<Vec<f32>> {
        let model = reranker.model().clone();
        self.work(&model, reranker.bytes(), move |runner, rows| reranker.step(runner, rows))
    }

    /// Queues work that is done a slice at a time between steps, once `bytes` of memory are free for it.
    /// `slice` gets the most tokens that it should read, and returns its result when it has one.
    pub fn work<T: Send + 'static>(
        &self,
        model: &Model,
        bytes: u64,
        slice: impl FnMut(&mut Runner, usize) -> Result<Option<T>> + Send + 'static,
    ) -> Task<T> {
        Task::start(self, model, bytes, slice)
    }

    /// Lends the model's runner between two steps. Callers are served in order, and streams stand still
    /// meanwhile, so `work` must not call the engine.
    pub fn with_runner<T>(&self, model: &Model, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        self.shared().with_workshop(|workshop| workshop.with_runner(model, work))
    }

    /// Counts memory of the caller's own, such as a request's body. The cache gives way to it, and it
    /// never waits: [`Error::is_transient`] tells whether the memory may be there later.
    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let mut reservation = self.shared().budget.reservation();
        reservation.resize(bytes)?;
        Ok(reservation)
    }

    /// The most memory that it counts on.
    pub fn memory_limit(&self) -> u64 {
        self.shared().budget.limit()
    }

    /// What it is doing, as of the last step.
    pub fn stats(&self) -> EngineStats {
        self.shared().stats()
    }

    /// Fails if a model has a GPU that was lost, and so can never run again.
    pub fn check(&self) -> Result<()> {
        let models: Vec<_> = lock(&self.shared().desk).models.clone();
        models.iter().try_for_each(Model::check_gpu)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.close();
        // A task's closure may have held the last clone, and a thread cannot wait for itself.
        if let Some(own) = self.thread.take().filter(|own| own.thread().id() != thread::current().id()) {
            let _ = own.join();
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.stats()).finish()
    }
}
