//! Responses that are kept, so that a later request can go on from them. Only their text is: the model's
//! state is in the engine's cache, or else is read again.

use std::{
    collections::{BTreeMap, HashMap},
    iter,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
    response::Response,
};
use redpoll::{Engine, Reservation};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    items::{self, Item},
    request::{Entry, Past},
};
use crate::{
    api::{held, json_response},
    app::App,
    error::{ApiError, Result},
};

/// Kept responses take at most this fraction of the memory budget, and at most this much.
const BUDGET_SHARE: u64 = 16;
const MAX_BYTES: u64 = 256 << 20;

/// What a response takes besides its text: its id twice, and its places in the tables.
const OVERHEAD_BYTES: usize = 512;

pub struct Store {
    engine: Engine,
    /// A permit for each byte.
    room: Arc<Semaphore>,
    limit: usize,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// Each response, and when it was last used.
    by_id: HashMap<String, (Arc<Kept>, u64)>,
    by_use: BTreeMap<u64, String>,
    clock: u64,
}

/// A response holds only its own turn, so a conversation's memory grows in step with its length. One that
/// has been dropped from the index lives on, and counts, for as long as a later one follows it.
pub struct Kept {
    previous: Option<Arc<Kept>>,
    input: Vec<Entry>,
    output: Vec<Entry>,
    json: String,
    _room: OwnedSemaphorePermit,
    _memory: Reservation,
}

impl Kept {
    /// Its items and those of the responses before it, the earliest first.
    pub fn conversation(&self) -> impl Iterator<Item = &Entry> {
        let turns: Vec<_> = iter::successors(Some(self), |kept| kept.previous.as_deref()).collect();
        turns.into_iter().rev().flat_map(|kept| kept.input.iter().chain(&kept.output))
    }
}

/// Without recursion, since a chain can be thousands long.
impl Drop for Kept {
    fn drop(&mut self) {
        let mut previous = self.previous.take();
        while let Some(mut kept) = previous.and_then(Arc::into_inner) {
            previous = kept.previous.take();
        }
    }
}

impl Store {
    pub fn new(engine: &Engine) -> Self {
        let limit = MAX_BYTES.min(engine.memory_limit() / BUDGET_SHARE) as usize;
        Self { engine: engine.clone(), room: Arc::new(Semaphore::new(limit)), limit, index: Mutex::default() }
    }

    /// Drops the least recently used responses to make room. Returns false if there is none to be had.
    pub(super) fn keep(&self, id: &str, mut json: String, past: Past, output: &[Item]) -> bool {
        let Past { previous, input } = past;
        let output: Vec<_> = output.iter().map(Entry::from).collect();
        json.shrink_to_fit();
        let bytes =
            OVERHEAD_BYTES + json.len() + input.iter().chain(&output).map(Entry::bytes).sum::<usize>();
        if bytes > self.limit {
            return false;
        }
        let mut index = self.locked();
        loop {
            if let Ok(room) = self.room.clone().try_acquire_many_owned(bytes as u32)
                && let Ok(memory) = self.engine.reserve(bytes as u64)
            {
                index.insert(
                    id,
                    Arc::new(Kept { previous, input, output, json, _room: room, _memory: memory }),
                );
                return true;
            }
            let Some((_, oldest)) = index.by_use.pop_first() else { return false };
            index.by_id.remove(&oldest);
        }
    }

    pub(super) fn previous(&self, id: &str) -> Result<Arc<Kept>> {
        self.get(id).ok_or_else(|| {
            let problem = "no response with this id is kept; send the whole conversation instead";
            ApiError::invalid("previous_response_id", problem).with_code("previous_response_not_found")
        })
    }

    pub(super) fn item(&self, id: &str) -> Result<Entry> {
        let item =
            items::locate(id).and_then(|(response, index)| self.get(&response)?.output.get(index).cloned());
        let missing =
            || ApiError::invalid("input", "no item with this id is kept").with_code("item_not_found");
        item.ok_or_else(|| ApiError { status: StatusCode::NOT_FOUND, ..missing() })
    }

    fn get(&self, id: &str) -> Option<Arc<Kept>> {
        let mut index = self.locked();
        let kept = index.remove(id)?;
        index.insert(id, kept.clone());
        Some(kept)
    }

    fn locked(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Index {
    fn insert(&mut self, id: &str, kept: Arc<Kept>) {
        self.clock += 1;
        self.by_use.insert(self.clock, id.into());
        self.by_id.insert(id.into(), (kept, self.clock));
    }

    fn remove(&mut self, id: &str) -> Option<Arc<Kept>> {
        let (kept, used) = self.by_id.remove(id)?;
        self.by_use.remove(&used);
        Some(kept)
    }
}

type Id = Result<Path<String>, PathRejection>;

pub async fn retrieve(State(app): State<Arc<App>>, id: Id) -> Result<Response> {
    let kept = id.ok().and_then(|Path(id)| app.responses.get(&id)).ok_or_else(not_found)?;
    let memory = app.engine.reserve(kept.json.len() as u64)?;
    Ok(json_response(held(kept.json.clone(), memory)?))
}

pub async fn delete(State(app): State<Arc<App>>, id: Id) -> Result<Json<Value>> {
    let Path(id) = id.map_err(|_| not_found())?;
    app.responses.locked().remove(&id).ok_or_else(not_found)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "response_not_found", "no response with this id is kept")
}
