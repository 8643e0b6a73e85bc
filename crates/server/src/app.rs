//! What every handler shares.

use std::{
    mem,
    sync::{Arc, mpsc::Sender},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::http::StatusCode;
use redpoll::{Model, State, Tokenizer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::{
    Options,
    error::{ApiError, Result},
    log::Log,
    metrics::Metrics,
    worker::Job,
};

/// Room in the batch or the queue, for one choice or one request for embeddings.
pub type Place = OwnedSemaphorePermit;

pub struct App {
    pub model: Model,
    pub tokenizer: Tokenizer,
    pub has_chat_template: bool,
    pub options: Options,
    pub states: Vec<(String, Arc<State>)>,
    pub metrics: Arc<Metrics>,
    pub log: Log,
    pub started: u64,
    jobs: Sender<Job>,
    places: Arc<Semaphore>,
}

impl App {
    pub fn new(
        model: Model,
        mut options: Options,
        jobs: Sender<Job>,
        metrics: Arc<Metrics>,
        log: Log,
    ) -> redpoll::Result<Self> {
        let states = mem::take(&mut options.states).into_iter().map(|(name, state)| (name, Arc::new(state)));
        Ok(Self {
            tokenizer: model.tokenizer()?.clone(),
            has_chat_template: model.has_chat_template()?,
            states: states.collect(),
            places: Arc::new(Semaphore::new(options.max_batch + options.max_queue)),
            started: unix_time(),
            model,
            options,
            metrics,
            log,
            jobs,
        })
    }

    pub fn state(&self, name: &str) -> Option<&Arc<State>> {
        self.states.iter().find(|(known, _)| known == name).map(|(_, state)| state)
    }

    /// Never waits: a client is better told at once that the queue is full.
    pub fn take_place(&self) -> Result<Place> {
        self.places.clone().try_acquire_owned().map_err(|_| {
            let message = format!("the queue of {} is full; try again soon", self.options.max_queue);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    pub fn submit(&self, job: Job) -> Result<()> {
        self.jobs.send(job).map_err(|_| ApiError::lost())
    }
}

/// Does slow work away from the thread that serves HTTP, unless the client has left before its turn.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, result) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        if !sender.is_closed() {
            let _ = sender.send(work());
        }
    });
    result.await.map_err(|_| ApiError::lost())?
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
