//! `/v1/models`: the model, and then its named states, which clients can pick as if they were models.

use std::{iter, sync::Arc};

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
};
use serde_json::{Value, json};

use crate::{
    app::App,
    error::{ApiError, Result},
};

pub async fn list_models(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"object": "list", "data": models(&app).collect::<Value>()}))
}

pub async fn describe_model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let model = name.ok().and_then(|Path(name)| models(&app).find(|model| model["id"] == name));
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "model_not_found", "/v1/models has no such name");
    model.map(Json).ok_or_else(missing)
}

fn models(app: &App) -> impl Iterator<Item = Value> {
    let base = &app.options.model_name;
    let states = app.states.iter().map(move |(name, _)| (name, Some(base)));
    iter::once((base, None)).chain(states).map(|(name, parent)| {
        json!({
            "id": name,
            "object": "model",
            "created": app.started,
            "owned_by": "redpoll",
            "parent": parent,
            "architecture": app.model.info().architecture,
            "max_model_len": app.model.info().context,
            "gpu_layers": app.model.info().gpu_layers,
            "has_chat_template": app.has_chat_template,
        })
    })
}
