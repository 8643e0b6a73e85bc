//! The OpenAI-compatible server of Redpoll.
//!
//! One thread runs the [`Scheduler`], and another all of HTTP, so that little is taken from the
//! kernels. Parsing, tokenizing and compiling schemas happen on a few more, which hold up neither.

mod api;
mod app;
mod error;
mod http;
mod log;
mod metrics;
mod options;
mod os;
mod page;
#[cfg(test)]
mod tests;
mod worker;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    thread::{self, JoinHandle},
};

use redpoll::Scheduler;
use tokio::{runtime, sync::watch};

use crate::{app::App, http::Phase, log::Log, metrics::Metrics, worker::Worker};
pub use crate::{options::Options, os::Signals};

/// The most requests that are parsed and tokenized at once.
const HELPER_THREADS: usize = 4;

/// Schemas and templates are walked recursively, so give them no less than a main thread has.
const STACK_BYTES: usize = 16 << 20;

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option makes no sense.
    #[error("{0}")]
    Options(String),
    /// The scheduler or the tokenizer cannot be had.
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
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    phase: watch::Sender<Phase>,
    /// In the order in which they end.
    threads: Vec<JoinHandle<()>>,
    log: Log,
}

impl Server {
    /// Starts to serve the model of a scheduler. `make_scheduler` is called now, and again after a
    /// panic in a step. No signal handler is installed.
    pub fn start(
        make_scheduler: impl Fn() -> redpoll::Result<Scheduler> + Send + 'static,
        options: Options,
    ) -> Result<Self, Error> {
        options.check()?;
        let listener =
            TcpListener::bind(options.address).map_err(|error| Error::Listen(options.address, error))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = (runtime::Builder::new_current_thread().enable_all())
            .max_blocking_threads(HELPER_THREADS)
            .thread_name("redpoll-helper")
            .thread_stack_size(STACK_BYTES)
            .build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;

        let max_batch = options.max_batch;
        let make_scheduler = move || Ok(make_scheduler()?.max_batch(max_batch));
        let mut scheduler = make_scheduler()?;
        let model = scheduler.runner().model().clone();
        let (metrics, log) = (Arc::new(Metrics::new()), Log::start(options.log)?);
        let (worker, jobs) = Worker::new(metrics.clone(), log.clone());
        let app = Arc::new(App::new(model, options, jobs, metrics, log.clone())?);

        let (phase, watcher) = watch::channel(Phase::Serving);
        let threads = vec![
            spawn("redpoll-http", move || runtime.block_on(http::serve(listener, app, watcher)))?,
            spawn("redpoll-steps", move || worker.run(scheduler, make_scheduler))?,
        ];
        Ok(Self { address, phase, threads, log })
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Stops listening, and waits until the requests that it has accepted are answered.
    pub fn stop(mut self) {
        self.log.line(format_args!("Stopping once the running requests have finished."));
        self.end(Phase::Draining);
    }

    fn end(&mut self, phase: Phase) {
        self.phase.send_replace(phase);
        // A thread that panicked has said so already.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.end(Phase::Aborting);
        self.log.flush();
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work)
}
