//! What every handler shares.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, OnceLock},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::http::StatusCode;
use redpoll::{Engine, Reservation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    Error, Models, Options,
    api::responses::Store,
    catalog::Catalog,
    error::{ApiError, Result},
    helpers::Helpers,
    incoming::Uploads,
    metrics::Metrics,
};

/// Room in the batch or the queue, for one choice or one request of another kind.
pub type Place = OwnedSemaphorePermit;

/// One reply may take this fraction of the memory budget, so that it leaves room to answer others.
const REPLY_SHARE: u64 = 4;

pub struct App {
    pub engine: Engine,
    pub options: Options,
    pub metrics: Arc<Metrics>,
    pub helpers: Helpers,
    pub uploads: Uploads,
    pub responses: Store,
    catalog: OnceLock<Catalog>,
    places: Arc<Semaphore>,
}

impl App {
    pub fn new(engine: Engine, options: Options, metrics: Arc<Metrics>) -> Self {
        Self {
            helpers: Helpers::new(),
            uploads: Uploads::new(options.max_body_bytes),
            responses: Store::new(&engine),
            catalog: OnceLock::new(),
            places: Arc::new(Semaphore::new(options.max_batch + options.max_queue)),
            engine,
            options,
            metrics,
        }
    }

    pub fn open(&self, models: Models) -> Result<(), Error> {
        let catalog = Catalog::new(&self.engine, models)?;
        self.catalog.set(catalog).map_err(|_| Error::Options("the server has its models already".into()))
    }

    pub fn catalog(&self) -> Result<&Catalog> {
        let loading = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", "the model is loading");
        self.catalog.get().ok_or_else(loading)
    }

    /// Never waits: a client is better told at once that the queue is full.
    pub fn take_place(&self) -> Result<Place> {
        self.places.clone().try_acquire_owned().map_err(|_| {
            let message = format!("the queue of {} is full; try again soon", self.options.max_queue);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Counts `bytes` of a reply against the memory budget, in place of what `memory` counted.
    pub fn hold_reply(&self, memory: &mut Reservation, bytes: usize) -> Result<()> {
        let budget = self.engine.memory_limit();
        if bytes as u64 > budget / REPLY_SHARE {
            let message = format!(
                "the reply needs more than 1/{REPLY_SHARE} of the memory budget of {} MiB; ask for less at once",
                budget >> 20
            );
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "memory_limit", message));
        }
        Ok(memory.resize(bytes as u64)?)
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// Sixteen hexadecimal digits, which other clients cannot predict: the hasher's keys are secret.
pub fn new_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}
