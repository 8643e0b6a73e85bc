//! `/v1/embeddings`.

use axum::response::Response;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::prompts;
use crate::{
    api::{
        to_json,
        vectors::{self, Embedded, Wish},
    },
    error::Result,
    incoming::Incoming,
};

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    encoding_format: Encoding,
    #[serde(default)]
    truncate: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Item>,
    model: String,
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

impl Encoding {
    fn encode(self, values: Vec<f32>) -> Vector {
        match self {
            Self::Float => Vector::Floats(values),
            Self::Base64 => {
                let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}

pub async fn embed(mut incoming: Incoming) -> Result<Response> {
    let Settings { encoding_format, truncate } = incoming.fields.take()?;
    let wish = Wish { field: "input", inputs: prompts(&mut incoming.fields, "input")?, truncates: truncate };
    let write = move |Embedded { model, vectors, tokens, .. }| {
        let item =
            |(index, vector)| Item { object: "embedding", index, embedding: encoding_format.encode(vector) };
        let data = vectors.into_iter().enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        to_json(&List { object: "list", data, model, usage })
    };
    vectors::embed(incoming, wish, write).await
}
