//! `/api/tags`, `/api/ps`, `/api/show` and `/api/version`. None of them loads a model, since clients call
//! `show` for every model that is listed.

use std::sync::Arc;

use axum::{Json, extract::State};
use redpoll::ModelKind;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    api::{listing, timestamp},
    app::App,
    catalog::Entry,
    error::Result,
    incoming::Incoming,
};

/// Clients compare this with the first version of Ollama that had a feature, such as tools or thinking.
const API_VERSION: &str = "0.12.11";

#[derive(Serialize)]
pub struct List {
    models: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    model: String,
    modified_at: String,
    size: u64,
    /// Redpoll does not hash a model's files, but some clients require the field.
    digest: &'static str,
    details: Details,
    #[serde(skip_serializing_if = "Option::is_none")]
    context_length: Option<usize>,
}

/// Those of a model that is not loaded are empty.
#[derive(Default, Serialize)]
struct Details {
    parent_model: String,
    format: String,
    family: String,
    families: Vec<String>,
    parameter_size: String,
    quantization_level: String,
}

#[derive(Serialize)]
pub struct Shown {
    modified_at: String,
    details: Details,
    model_info: Map<String, Value>,
    capabilities: Vec<&'static str>,
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": API_VERSION, "redpoll": env!("CARGO_PKG_VERSION")}))
}

pub async fn list_models(State(app): State<Arc<App>>) -> Result<Json<List>> {
    list(&app, listing(&app).await?)
}

pub async fn list_loaded(State(app): State<Arc<App>>) -> Result<Json<List>> {
    let mut entries = app.catalog()?.entries();
    entries.retain(|entry| entry.model.is_some() && entry.parent.is_none());
    list(&app, entries)
}

fn list(app: &App, entries: Vec<Entry>) -> Result<Json<List>> {
    let modified_at = timestamp(app.catalog()?.opened);
    let listed = |entry: Entry| Listed {
        name: entry.name.clone(),
        model: entry.name.clone(),
        modified_at: modified_at.clone(),
        size: entry.bytes,
        digest: "",
        details: details(&entry),
        context_length: entry.model.and_then(|model| model.info().context),
    };
    Ok(Json(List { models: entries.into_iter().map(listed).collect() }))
}

pub async fn show(mut incoming: Incoming) -> Result<Json<Shown>> {
    incoming.fields.rename("name", "model")?;
    let name = incoming.fields.get::<String>("model")?;
    // It may name a model that is new on disk.
    listing(&incoming.app).await?;
    let catalog = incoming.app.catalog()?;
    let entry = catalog.entry(name.as_deref())?;

    let mut model_info = Map::new();
    if let Some(model) = &entry.model {
        let info = model.info();
        model_info.insert("general.architecture".into(), info.architecture.into());
        model_info.insert("general.parameter_count".into(), info.parameters.into());
        let sizes = [
            ("block_count", Some(info.layers)),
            ("context_length", info.context),
            ("embedding_length", Some(info.width)),
        ];
        for (key, size) in sizes {
            model_info.extend(size.map(|size| (format!("{}.{key}", info.architecture), size.into())));
        }
    }
    let capabilities = match (entry.kind, entry.has_chat_template()) {
        (Some(ModelKind::Embedding), _) => vec!["embedding"],
        (Some(ModelKind::Reranker), _) => Vec::new(),
        (_, Some(false)) => vec!["completion"],
        _ => vec!["completion", "tools"],
    };
    Ok(Json(Shown {
        modified_at: timestamp(catalog.opened),
        details: details(&entry),
        model_info,
        capabilities,
    }))
}

fn details(entry: &Entry) -> Details {
    let Some(model) = &entry.model else { return Details::default() };
    let info = model.info();
    let millions = info.parameters as f64 / 1e6;
    Details {
        parent_model: entry.parent.clone().unwrap_or_default(),
        format: info.format.clone(),
        family: info.architecture.into(),
        families: vec![info.architecture.into()],
        parameter_size: if millions < 1e3 {
            format!("{millions:.1}M")
        } else {
            format!("{:.1}B", millions / 1e3)
        },
        quantization_level: info.weight_bytes.first().map(|(dtype, _)| dtype.to_string()).unwrap_or_default(),
    }
}
