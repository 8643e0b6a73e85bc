//! Embeddings, in any dialect.

use std::time::Duration;

use axum::response::Response;
use redpoll::{Embedder, Pooling, Prompt};

use super::{held, json_response};
use crate::{
    error::{ApiError, Result},
    helpers::Lane,
    incoming::{Context, Fields, Incoming},
};

const MAX_INPUTS: usize = 2048;

/// In all the vectors of a response. It matters for whole states, which have millions each.
const MAX_VALUES: usize = 1 << 24;

/// The memory that a number takes as JSON, in a buffer that grows by doubling.
const VALUE_COST: usize = 24;

/// The texts of a request.
pub struct Wish {
    /// The field that has them.
    pub field: &'static str,
    pub inputs: Vec<Prompt>,
    /// Whether one that is too long is cut, or refused.
    pub truncates: bool,
}

pub struct Embedded {
    pub model: String,
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub time: Duration,
}

/// Takes the fields that are left, and answers with the JSON that `write` makes.
pub async fn embed(
    incoming: Incoming,
    wish: Wish,
    write: impl FnOnce(Embedded) -> String + Send + 'static,
) -> Result<Response> {
    let field = wish.field;
    let (embedder, context) = incoming
        .prepare(move |fields, mut context| Ok((embedder(fields, wish, &mut context)?, context)))
        .await?;
    let Context { app, served, ticket, place, memory, .. } = context;
    let tokens = embedder.tokens();
    let mut task = app.engine.embed(embedder);
    let vectors = (&mut task).await.map_err(|error| ApiError::about(field, error))?;
    drop(place);

    let time = ticket.arrived.elapsed();
    let ms = time.as_millis() as u64;
    tracing::info!(request = ticket.id, route = ticket.route, ms, inputs = vectors.len(), tokens, "embedded");
    let lane = Lane::for_bytes(vectors.iter().map(Vec::len).sum::<usize>() * size_of::<f32>());
    let write = move || {
        let json = write(Embedded { model: served.name, vectors, tokens, time });
        // The task counts the vectors until now.
        drop(task);
        held(json, memory)
    };
    Ok(json_response(app.helpers.run(lane, write).await?))
}

/// Of the texts in `field`.
pub fn check_count(field: &str, count: usize) -> Result<()> {
    if (1..=MAX_INPUTS).contains(&count) {
        return Ok(());
    }
    Err(ApiError::invalid(field, format!("must have from 1 to {MAX_INPUTS} items, not {count}")))
}

/// The library's verdict, which is about the texts in `field` unless it names another.
pub fn blame(field: &str, error: redpoll::Error) -> ApiError {
    let param = match error.field() {
        Some("model") => "model",
        Some("pooling") => "pooling",
        _ => field,
    };
    ApiError::about(param, error)
}

/// Also reserves the reply's memory, so that no work is done for one that cannot be written.
fn embedder(mut fields: Fields, wish: Wish, context: &mut Context) -> Result<Embedder> {
    let Wish { field, inputs, truncates } = wish;
    fields.ignore(&["user", "keep_alive"]);
    if context.served.state.is_some() {
        return Err(ApiError::invalid("model", "embeddings cannot start from a named state"));
    }
    let count = inputs.len();
    check_count(field, count)?;
    let is_empty =
        |input: &Prompt| *input == Prompt::Text(String::new()) || *input == Prompt::Tokens(Vec::new());
    if let Some(index) = inputs.iter().position(is_empty) {
        let param = if count == 1 { field.into() } else { format!("{field}[{index}]") };
        return Err(ApiError::invalid(&param, "must not be empty"));
    }
    let pooling = fields.get::<String>("pooling")?.map(|name| name.parse::<Pooling>()).transpose();
    let pooling = pooling.map_err(|error| ApiError::invalid("pooling", error))?;

    context.tokenizer()?;
    let new = if truncates { Embedder::truncating } else { Embedder::new };
    let embedder = new(&context.served.model, inputs, pooling.unwrap_or_default())
        .map_err(|error| blame(field, error))?;
    let len = embedder.vector_len();
    fields.allow_only("dimensions", len)?;
    fields.finish()?;
    let most = (MAX_VALUES / len).max(1);
    if count > most {
        return Err(ApiError::invalid(
            field,
            format!("a response holds at most {most} vectors of {len} values"),
        ));
    }
    // The tokens take 4 bytes each until they are read.
    context.app.hold_reply(&mut context.memory, count * len * VALUE_COST + 4 * embedder.tokens())?;
    Ok(embedder)
}
