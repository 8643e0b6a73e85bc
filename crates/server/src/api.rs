//! Each API's requests and replies, to and from the library's.

pub mod anthropic;
mod backlog;
mod events;
mod history;
mod logprobs;
pub mod ollama;
pub mod openai;
mod reply;
mod rerank;
pub mod responses;
mod sampling;
pub mod tokenize;
mod tools;
mod vectors;

use std::{sync::Arc, time::SystemTime};

use axum::{
    body::Bytes,
    http::header,
    response::{IntoResponse, Response},
};
use redpoll::Reservation;
use serde::Serialize;

pub use self::{
    reply::{count_tokens, generate},
    rerank::rerank,
};
use crate::{app::App, catalog::Entry, error::Result, helpers::Lane};

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("replies have only strings as keys")
}

/// Text that counts against the memory budget until the client has read it, or has left.
fn held(mut text: String, mut memory: Reservation) -> Result<Bytes> {
    struct Held(String, #[expect(dead_code, reason = "dropping it frees the memory")] Reservation);

    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }

    text.shrink_to_fit();
    memory.resize(text.len() as u64)?;
    Ok(Bytes::from_owner(Held(text, memory)))
}

fn json_response(json: Bytes) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

/// A time as RFC 3339 writes it.
fn timestamp(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).unwrap_or_default().to_string()
}

/// The models as they are now, which can mean reading the disk.
async fn listing(app: &Arc<App>) -> Result<Vec<Entry>> {
    let shared = app.clone();
    let list = move || {
        shared.catalog()?.refresh();
        let entries = shared.catalog()?.entries();
        // The first time, this reads a model's tokenizer, which the thread that serves HTTP must not.
        for entry in &entries {
            entry.has_chat_template();
        }
        Ok(entries)
    };
    app.helpers.run(Lane::Quick, list).await
}
