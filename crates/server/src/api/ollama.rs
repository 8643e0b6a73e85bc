//! Ollama's `/api`.

mod embed;
mod models;
mod reply;
mod request;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub use self::{
    embed::{embed, embed_one},
    models::{list_loaded, list_models, show, version},
};
use crate::error::ApiError;

pub type Chat = reply::Reply<request::Chat>;
pub type Generate = reply::Reply<request::Generate>;

pub fn error_json(error: &ApiError) -> Value {
    json!({"error": error.message})
}

pub async fn refuse_change() -> ApiError {
    let message =
        "no request can add or remove a model; use `redpoll pull` or `redpoll rm` on the server's machine";
    ApiError::new(StatusCode::FORBIDDEN, "not_allowed", message)
}
