//! Redpoll's server for clients of OpenAI, Anthropic and Ollama.
//!
//! The [`Engine`] steps on a thread of its own, and one more serves all of HTTP, so that little is taken
//! from the kernels. Parsing, tokenizing, compiling schemas and loading models happen on a few helper
//! threads, which hold up neither.
//!
//! A request is read by `incoming`, translated by its dialect in `api`, and run as a `generation`.

mod api;
mod app;
mod catalog;
mod error;
mod generation;
mod helpers;
mod http;
mod incoming;
mod log;
mod metrics;
mod options;
mod os;
mod page;
#[cfg(test)]
mod tests;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    thread::{self, JoinHandle},
};

use redpoll::{Engine, EngineOptions};
use tokio::{runtime, sync::watch};
/// For the lines that a front end adds to the [`Log`].
pub use tracing::{info, warn};

use crate::{app::App, http::Phase, metrics::Metrics};
pub use crate::{
    catalog::{Models, Offer},
    log::{Log, LogFormat},
    options::Options,
    os::Signals,
};

/// Schemas and templates are walked recursively, so give them no less than a main thread has.
const STACK_BYTES: usize = 16 << 20;

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option makes no sense.
    #[error("{0}")]
    Options(String),
    /// The engine, or the model's tokenizer, cannot be had.
    #[error(transparent)]
    Model(#[from] redpoll::Error),
    /// The address is taken or forbidden.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The system refused a thread or a descriptor.
    #[error(transparent)]
    System(#[from] io::Error),
}

/// A server that runs on threads of its own. Dropping it cancels its requests.
pub struct Server {
    address: SocketAddr,
    app: Arc<App>,
    phase: watch::Sender<Phase>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Starts an engine and listens. Until [`open`](Self::open) is called, clients are told that the
    /// model is loading. No signal handler is installed.
    pub fn start(engine: EngineOptions, options: Options) -> Result<Self, Error> {
        options.check()?;
        let listener =
            TcpListener::bind(options.address).map_err(|error| Error::Listen(options.address, error))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = (runtime::Builder::new_current_thread().enable_all())
            .max_blocking_threads(helpers::THREADS)
            .thread_name("redpoll-helper")
            .thread_stack_size(STACK_BYTES)
            .build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;

        let metrics = Arc::new(Metrics::new());
        let counter = metrics.clone();
        let engine = engine.max_batch(options.max_batch).own_thread(true);
        let engine = Engine::new(&engine.on_step(move |stats| counter.count_step(stats)))?;
        let app = Arc::new(App::new(engine, options, metrics));

        let (phase, watcher) = watch::channel(Phase::Serving);
        let serving = http::serve(listener, app.clone(), watcher);
        let thread = thread::Builder::new().name("redpoll-http".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(move || runtime.block_on(serving))?;
        Ok(Self { address, app, phase, thread: Some(thread) })
    }

    /// The engine, for loading models within its memory budget.
    pub fn engine(&self) -> &Engine {
        &self.app.engine
    }

    /// Begins to answer requests for these models. It can be called once.
    pub fn open(&self, models: Models) -> Result<(), Error> {
        self.app.open(models)
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Stops listening, and waits until the requests that it has accepted are answered.
    pub fn stop(mut self) {
        tracing::info!("stopping once the running requests have finished");
        self.end(Phase::Draining);
    }

    fn end(&mut self, phase: Phase) {
        self.phase.send_replace(phase);
        if let Some(thread) = self.thread.take() {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.end(Phase::Aborting);
    }
}
