//! A request's body, within the limits of size, time and memory.

use std::sync::Arc;

use axum::{body::HttpBody, http::StatusCode};
use futures_util::StreamExt;
use redpoll::Reservation;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Fields;
use crate::{
    app::App,
    error::{ApiError, Result},
};

/// Unfinished uploads may hold as much as this many bodies of the largest size.
const UPLOADS_AT_ONCE: usize = 32;

/// [`Uploads`] counts in pieces of this size. A body's first is free, so small requests always get in.
const PIECE_BYTES: usize = 64 << 10;

/// The most memory that a body takes once it is parsed and tokenized: for each byte, for each list or
/// object, and for each further item in one. Brackets in strings count too, since a call's arguments are
/// a string that is parsed again.
const COST_OF_BYTE: u64 = 16;
const COST_OF_OPENING: u64 = 450;
const COST_OF_ITEM: u64 = 200;

/// The room for bodies that are still arriving. Without it, slow clients could hold the whole budget.
pub struct Uploads(Arc<Semaphore>);

impl Uploads {
    pub fn new(max_body_bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(max_body_bytes.div_ceil(PIECE_BYTES) * UPLOADS_AT_ONCE)))
    }

    /// Never waits, or uploads that each held a part of the room could wait for each other.
    fn take_piece(&self) -> Result<OwnedSemaphorePermit> {
        self.0.clone().try_acquire_owned().map_err(|_| {
            let message = "too many large bodies are arriving at once; try again soon";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "uploads_full", message)
        })
    }
}

/// Taken for JSON whatever its `Content-Type`, since `curl -d` calls everything a form.
pub struct Body {
    bytes: Vec<u8>,
    memory: Reservation,
}

impl Body {
    pub async fn read(source: axum::body::Body, app: &App) -> Result<Self> {
        let patience = app.options.client_timeout;
        tokio::time::timeout(patience, Self::receive(source, app)).await.map_err(|_| {
            let message = format!("the body did not arrive within {patience:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
        })?
    }

    async fn receive(source: axum::body::Body, app: &App) -> Result<Self> {
        check_size(source.size_hint().lower(), app)?;
        let mut body = Self { bytes: Vec::new(), memory: app.engine.reserve(0)? };
        let mut room = Vec::new();
        let mut chunks = source.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| malformed(format!("the body cannot be read: {error}")))?;
            let len = body.len() + chunk.len();
            check_size(len as u64, app)?;
            while room.len() < len / PIECE_BYTES {
                room.push(app.uploads.take_piece()?);
            }
            if len > body.bytes.capacity() {
                let capacity = len.next_power_of_two();
                body.memory.resize(capacity as u64)?;
                body.bytes.reserve_exact(capacity - body.len());
            }
            body.bytes.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the fields, and the memory that they and their tokens may take.
    pub fn parse(mut self) -> Result<(Fields, Reservation)> {
        let cost = |byte: &u8| match byte {
            b'[' | b'{' => COST_OF_OPENING,
            b',' => COST_OF_ITEM,
            _ => COST_OF_BYTE,
        };
        self.memory.resize(self.bytes.iter().map(cost).sum())?;
        // Bytes that are not text go to the parser as they are, since it can say where they lie.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&self.bytes);
        let json = if is_malformed { &self.bytes } else { text.as_bytes() };
        match serde_json::from_slice(json) {
            Ok(Value::Object(map)) => Ok((Fields::new(map), self.memory)),
            Ok(_) => Err(malformed("the body must be a JSON object".into())),
            Err(error) => Err(match place_of_fault(json) {
                Some(path) => ApiError::invalid(&path, format!("not valid JSON: {error}"))
                    .with_code("invalid_json")
                    .with_cause(error),
                None => malformed(format!("the body is not valid JSON: {error}")),
            }),
        }
    }
}

fn check_size(size: u64, app: &App) -> Result<()> {
    let limit = app.options.max_body_bytes;
    if size <= limit as u64 {
        return Ok(());
    }
    let message = format!("the body is larger than the limit of {limit} bytes");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
}

/// Parses again, keeping track of the path, which would slow every sound request down.
fn place_of_fault(json: &[u8]) -> Option<String> {
    let parser = &mut serde_json::Deserializer::from_slice(json);
    let path = serde_path_to_error::deserialize::<_, Value>(parser).err()?.path().to_string();
    Some(path.trim_end_matches(['.', '?']).to_owned()).filter(|path| !path.is_empty())
}

fn malformed(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}
