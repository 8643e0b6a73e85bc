//! OpenAI's chat completions, completions, embeddings and models.

mod chat;
mod completions;
mod embeddings;
mod envelope;
mod messages;
mod models;

use axum::http::StatusCode;
use redpoll::Prompt;
use serde_json::{Value, json};

pub use self::{
    chat::Chat,
    completions::Completions,
    embeddings::embed,
    messages::Speaker,
    models::{describe_model, list_models},
};
use crate::{
    error::{ApiError, Result},
    incoming::{Fields, TextOr, TokenId},
};

pub fn error_json(error: &ApiError) -> Value {
    let kind = match error.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
}

/// Takes a field that is a text, token ids, or a list of either.
fn prompts(fields: &mut Fields, name: &str) -> Result<Vec<Prompt>> {
    let first = fields.peek(name).and_then(|value| value.get(0));
    let prompts: Vec<TextOr<TokenId>> = match first {
        Some(Value::String(_) | Value::Array(_)) => fields.require(name)?,
        _ => vec![fields.require(name)?],
    };
    Ok(prompts.into_iter().map(Prompt::from).collect())
}
