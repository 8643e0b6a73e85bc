//! `/v1/embeddings`.

use std::{ops::ControlFlow, sync::Arc};

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use redpoll::{Pooling, Runner, internal::Embedder};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{body::Body, fields::Field};
use crate::{
    app::{App, aside},
    error::{ApiError, Result},
    worker::Job,
};

const MAX_INPUTS: usize = 2048;

/// In all the vectors of a response. It matters for whole states, which have millions each.
const MAX_VALUES: usize = 1 << 24;

const POOLINGS: [(&str, Pooling); 3] =
    [("mean", Pooling::Mean), ("last", Pooling::Last), ("state", Pooling::State)];

#[derive(Serialize)]
struct List<'a> {
    object: &'a str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

type Encoding = fn(Vec<f32>) -> Vector;

const ENCODINGS: [(&str, Encoding); 2] = [
    ("float", Vector::Floats),
    ("base64", |values| {
        let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Vector::Base64(BASE64_STANDARD.encode(bytes))
    }),
];

pub async fn embed(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let (place, shared) = (app.take_place()?, app.clone());
    let ((mut embedder, encode), place) = aside(move || Ok((parse(&shared, body)?, place))).await?;
    let tokens = embedder.tokens();

    let (client, result) = oneshot::channel();
    let mut waiter = Some((client, place));
    app.submit(Job::Chore(Box::new(move |runner: &mut Runner, rows| {
        if waiter.as_ref().is_some_and(|(client, _)| !client.is_closed()) {
            if rows == 0 {
                return ControlFlow::Continue(());
            }
            let Some(result) = embedder.step(runner, rows).transpose() else {
                return ControlFlow::Continue(());
            };
            // The place is freed first, for the client's next request.
            if let Some(client) = waiter.take().map(|(client, _place)| client) {
                let _ = client.send(result);
            }
        }
        ControlFlow::Break(())
    })))?;
    let vectors = result.await.map_err(|_| ApiError::lost())?;
    let vectors = vectors.map_err(|error| ApiError::failed(&error, "input"))?;
    app.log.line(format_args!("embedded {} inputs of {tokens} tokens in all", vectors.len()));

    aside(move || {
        let item = |(index, vector)| Item { object: "embedding", index, embedding: encode(vector) };
        let data = vectors.into_iter().enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(Json(List { object: "list", data, model: &app.options.model_name, usage }).into_response())
    })
    .await
}

fn parse(app: &App, body: Body) -> Result<(Embedder, Encoding)> {
    let (mut fields, info) = (body.parse()?, app.model.info());
    fields.ignore(&["user", "keep_alive"]);
    if fields.read("model", Field::text)?.is_some_and(|name| app.state(&name).is_some()) {
        return Err(ApiError::invalid("model", "embeddings cannot start from a named state"));
    }
    let inputs = fields.require("input")?.prompts(MAX_INPUTS, |input| input.filled()?.prompt())?;
    let encode = fields.read("encoding_format", |field| field.word(&ENCODINGS))?.unwrap_or(Vector::Floats);
    let pooling = fields.read("pooling", |field| field.word(&POOLINGS))?.unwrap_or_default();
    let len = if pooling == Pooling::State { info.flat_state_len } else { Some(info.width) };
    let len = len.ok_or_else(|| ApiError::invalid("pooling", "only RWKV has a state of a fixed size"))?;
    fields.allow_only("dimensions", len)?;
    fields.finish()?;
    let most = (MAX_VALUES / len).max(1);
    if inputs.len() > most {
        return Err(ApiError::invalid(
            "input",
            format!("a response holds at most {most} vectors of {len} values"),
        ));
    }
    let embedder = Embedder::new(&app.model, inputs, pooling);
    Ok((embedder.map_err(|error| ApiError::refused(&error, "input"))?, encode))
}
