//! `/v1/models`: the models, and then named states, which clients can pick as if they were models.
//! Anthropic's clients ask the same route, so it has their fields too.

use std::{sync::Arc, time::UNIX_EPOCH};

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
};
use redpoll::ModelKind;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    api::{listing, timestamp},
    app::App,
    catalog::{Catalog, Entry, no_such_model},
    error::Result,
};

/// The fields after `loaded` are null while it is false.
#[derive(Serialize)]
pub struct Listed {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    #[serde(rename = "type")]
    anthropic_type: &'static str,
    display_name: String,
    created_at: String,
    parent: Option<String>,
    loaded: bool,
    kind: Option<&'static str>,
    architecture: Option<&'static str>,
    max_model_len: Option<usize>,
    gpu_layers: Option<usize>,
    has_chat_template: Option<bool>,
}

pub async fn list_models(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let catalog = app.catalog()?;
    let data: Vec<_> = listing(&app).await?.iter().map(|entry| describe(entry, catalog)).collect();
    Ok(Json(json!({"object": "list", "data": data, "has_more": false})))
}

pub async fn describe_model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Listed>> {
    let Path(name) = name.map_err(|_| no_such_model())?;
    let entry =
        listing(&app).await?.into_iter().find(|entry| entry.name == name).ok_or_else(no_such_model)?;
    Ok(Json(describe(&entry, app.catalog()?)))
}

fn describe(entry: &Entry, catalog: &Catalog) -> Listed {
    let info = entry.model.as_ref().map(|model| model.info());
    Listed {
        id: entry.name.clone(),
        object: "model",
        created: catalog.opened.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs()),
        owned_by: "redpoll",
        anthropic_type: "model",
        display_name: entry.name.clone(),
        created_at: timestamp(catalog.opened),
        parent: entry.parent.clone(),
        loaded: info.is_some(),
        kind: entry.kind.map(ModelKind::name),
        architecture: info.map(|info| info.architecture),
        max_model_len: info.and_then(|info| info.context),
        gpu_layers: info.map(|info| info.gpu_layers),
        has_chat_template: entry.has_chat_template(),
    }
}
