//! `/api/embed`, and the earlier `/api/embeddings`.

use axum::response::Response;
use redpoll::Prompt;
use serde::{Deserialize, Serialize};

use crate::{
    api::{
        to_json,
        vectors::{self, Embedded, Wish},
    },
    error::Result,
    incoming::{Fields, Incoming, TextOr},
};

#[derive(Deserialize)]
struct Request {
    input: TextOr<String>,
    truncate: Option<bool>,
}

#[derive(Serialize)]
struct Reply {
    model: String,
    embeddings: Vec<Vec<f32>>,
    /// In nanoseconds.
    total_duration: u64,
    prompt_eval_count: usize,
}

pub async fn embed(mut incoming: Incoming) -> Result<Response> {
    let request: Request = incoming.fields.take()?;
    let inputs = request.input.into_list(|text| text).into_iter().map(Prompt::Text).collect();
    let wish = wish(&mut incoming.fields, "input", inputs, request.truncate.unwrap_or(true));
    vectors::embed(incoming, wish, |Embedded { model, vectors, tokens, time }| {
        to_json(&Reply {
            model,
            embeddings: vectors,
            total_duration: time.as_nanos() as u64,
            prompt_eval_count: tokens,
        })
    })
    .await
}

pub async fn embed_one(mut incoming: Incoming) -> Result<Response> {
    #[derive(Serialize)]
    struct One {
        embedding: Vec<f32>,
    }
    let prompt = Prompt::Text(incoming.fields.require("prompt")?);
    let wish = wish(&mut incoming.fields, "prompt", vec![prompt], true);
    vectors::embed(incoming, wish, |mut done| {
        to_json(&One { embedding: done.vectors.pop().unwrap_or_default() })
    })
    .await
}

fn wish(fields: &mut Fields, field: &'static str, inputs: Vec<Prompt>, truncates: bool) -> Wish {
    // None of Ollama's options changes a vector.
    fields.ignore(&["options"]);
    Wish { field, inputs, truncates }
}
