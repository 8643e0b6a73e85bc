//! The models that requests can name. A name is only ever looked up here, and never opened as a path.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use axum::http::StatusCode;
use redpoll::{Engine, ErrorKind, Model, ModelKind, State, store};

use crate::{
    Error,
    error::{ApiError, Result},
};

/// What a [`Server`](crate::Server) answers with.
pub enum Models {
    /// A model that stays loaded, and answers to any name.
    One {
        /// What clients are told that it is called.
        name: String,
        /// Its weights count against the engine's budget.
        model: Model,
        /// Tuned states that a request can start from, by name.
        states: Vec<(String, State)>,
    },
    /// Models that the engine loads when they are asked for. The function lists them, and is called again
    /// when a client lists them or names an unknown one.
    Several(Box<dyn Fn() -> Vec<Offer> + Send + Sync>),
}

/// A model that can be loaded.
#[derive(Clone)]
pub struct Offer {
    /// What clients call it.
    pub name: String,
    /// What the engine loads.
    pub source: PathBuf,
    /// The size of its files, or 0 if that is not known.
    pub bytes: u64,
}

/// A model or a named state, as listings show it.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    /// The model's name, if this is a named state.
    pub parent: Option<String>,
    pub bytes: u64,
    /// Present if it is loaded.
    pub model: Option<Model>,
    /// Absent if its files cannot be read.
    pub kind: Option<ModelKind>,
}

impl Entry {
    pub fn has_chat_template(&self) -> Option<bool> {
        self.model.as_ref()?.has_chat_template().ok()
    }
}

/// The model that answers a request.
pub struct Served {
    pub name: String,
    pub model: Model,
    /// The named state that the request gave as its model.
    pub state: Option<Arc<State>>,
}

pub struct Catalog {
    engine: Engine,
    /// With no `model` in those that the engine may unload.
    entries: Mutex<Vec<Entry>>,
    states: Vec<(String, Arc<State>)>,
    list: Option<Box<dyn Fn() -> Vec<Offer> + Send + Sync>>,
    pub opened: SystemTime,
}

impl Catalog {
    pub fn new(engine: &Engine, models: Models) -> Result<Self, Error> {
        let mut catalog = Self {
            engine: engine.clone(),
            entries: Mutex::default(),
            states: Vec::new(),
            list: None,
            opened: SystemTime::now(),
        };
        match models {
            Models::One { name, model, states } => {
                engine.add(&model)?;
                model.tokenizer()?;
                let kind = Some(model.kind());
                let first =
                    Entry { name, parent: None, bytes: weight_bytes(&model), model: Some(model), kind };
                let mut entries = vec![first.clone()];
                for (name, state) in states {
                    if entries.iter().any(|entry| entry.name == name) {
                        return Err(Error::Options(format!("the name {name:?} is given twice")));
                    }
                    entries.push(Entry {
                        name: name.clone(),
                        parent: Some(first.name.clone()),
                        ..first.clone()
                    });
                    catalog.states.push((name, Arc::new(state)));
                }
                catalog.entries = Mutex::new(entries);
            }
            Models::Several(list) => catalog.list = Some(list),
        }
        catalog.refresh();
        Ok(catalog)
    }

    /// Lists the models again, which may read the disk.
    pub fn refresh(&self) {
        let Some(list) = &self.list else { return };
        let known = self.engine.models();
        let before = self.entries();
        let mut entries = Vec::new();
        for Offer { name, source, bytes } in list() {
            let known_kind = before.iter().find(|entry| entry.name == name).and_then(|entry| entry.kind);
            let kind = known_kind.or_else(|| kind_on_disk(&source));
            if !known.iter().any(|(known, _)| *known == name) {
                self.engine.offer(&name, source);
            }
            entries.push(Entry { name, parent: None, bytes, model: None, kind });
        }
        *self.locked() = entries;
    }

    /// The models, and then the named states.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = self.locked().clone();
        for (name, model) in self.engine.models() {
            if let Some(entry) = entries.iter_mut().find(|entry| entry.name == name)
                && let Some(model) = model
            {
                if entry.bytes == 0 {
                    entry.bytes = weight_bytes(&model);
                }
                entry.kind = Some(model.kind());
                entry.model = Some(model);
            }
        }
        entries
    }

    /// The entry that a request means. Many clients cannot help asking for one of OpenAI's models, so any
    /// name means the model if there is only one.
    pub fn entry(&self, name: Option<&str>) -> Result<Entry> {
        let mut entries = self.entries();
        let has_one_model = entries.iter().filter(|entry| entry.parent.is_none()).count() == 1;
        let position = name.and_then(|name| position(&entries, name)).or(has_one_model.then_some(0));
        match (position, name) {
            (Some(position), _) => Ok(entries.swap_remove(position)),
            (None, Some(_)) => Err(no_such_model()),
            (None, None) => Err(ApiError::missing("model")),
        }
    }

    /// Whether [`serve`](Self::serve) would return at once.
    pub fn is_ready(&self, name: Option<&str>) -> bool {
        self.entry(name).is_ok_and(|entry| entry.model.is_some())
    }

    /// Waits while the model loads.
    pub fn serve(&self, name: Option<&str>) -> Result<Served> {
        if name.is_some_and(|name| position(&self.locked(), name).is_none()) {
            self.refresh();
        }
        let entry = self.entry(name)?;
        let model = match (&self.list, entry.model) {
            (None, Some(model)) => model,
            // Asking the engine also tells it that the model is in use.
            _ => self.engine.model(&entry.name).map_err(cannot_load)?.ok_or_else(no_such_model)?,
        };
        Ok(Served { state: self.state(&entry.name), name: entry.parent.unwrap_or(entry.name), model })
    }

    pub fn state(&self, name: &str) -> Option<Arc<State>> {
        self.states.iter().find(|(known, _)| known == name).map(|(_, state)| state.clone())
    }

    fn locked(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Finds `name` as it is. Failing that, it forgives case, an owner and Ollama's `:latest`, and takes the
/// names that `redpoll pull` does, unless that fits several.
fn position(entries: &[Entry], name: &str) -> Option<usize> {
    fn core(name: &str) -> &str {
        let name = name.strip_suffix(":latest").unwrap_or(name);
        name.rsplit_once('/').map_or(name, |(_, last)| last)
    }
    let only = |fits: &dyn Fn(&str) -> bool| {
        let mut fitting = (0..entries.len()).filter(|&at| fits(&entries[at].name));
        fitting.next().filter(|_| fitting.next().is_none())
    };
    let short = store::short_names().iter().find(|(short, _)| short.eq_ignore_ascii_case(name));
    let full = short.map_or(name, |(_, full)| full);
    only(&|known| known == name)
        .or_else(|| only(&|known| core(known).eq_ignore_ascii_case(core(name))))
        .or_else(|| only(&|known| is_stored_as(full, known)))
}

/// Whether `known` is the repository `name`, or a file in it, of the type that follows a colon if one does.
fn is_stored_as(name: &str, known: &str) -> bool {
    let (name, known) = (name.to_ascii_lowercase(), known.to_ascii_lowercase());
    let (repository, kind) = name.split_once(':').unwrap_or((&name, ""));
    let file = known.strip_prefix(repository).and_then(|rest| rest.strip_prefix('/'));
    let has_kind = |file: &str| kind.is_empty() || file.split(['/', '-', '.']).any(|word| word == kind);
    known == name || (repository.contains('/') && file.is_some_and(has_kind))
}

pub fn no_such_model() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "model_not_found", "no model has this name; /v1/models lists them")
}

/// The library's messages name files, which only the log may know of.
fn cannot_load(error: redpoll::Error) -> ApiError {
    let shown = match error.kind() {
        ErrorKind::OutOfMemory if error.is_transient() => ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "memory_full",
            "models that are in use leave no room for this one; try again soon",
        ),
        ErrorKind::OutOfMemory => ApiError::new(
            StatusCode::BAD_REQUEST,
            "memory_limit",
            "the model is larger than the server's memory budget, which --memory sets",
        ),
        _ => ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "model_error",
            "the model cannot be loaded; the server's log says why",
        ),
    };
    shown.with_cause(error)
}

/// From the headers alone. A source that is no path is left alone, since it could need the network.
fn kind_on_disk(source: &Path) -> Option<ModelKind> {
    if source.exists() { store::describe(source).ok()?.kind } else { None }
}

fn weight_bytes(model: &Model) -> u64 {
    model.info().weight_bytes.iter().map(|(_, bytes)| bytes).sum()
}
