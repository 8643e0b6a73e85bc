//! From a model's name to a path.
//!
//! Only [`Model::load`](crate::Model::load) leads here, so a program that calls
//! [`Model::open`](crate::Model::open) alone links no network code.

pub(crate) mod names;

use std::path::{Path, PathBuf};

use redpoll_formats::{Summary, check_config, gguf::check_header};
use redpoll_hub::{Error as HubError, Hub, Source, Verdict};

use crate::{Error, ErrorKind, LoadOptions, Result};

/// `folder/name.gguf` is a mistyped path far more often than a repository.
const MODEL_EXTENSIONS: [&str; 5] = ["bin", "gguf", "pth", "safetensors", "st"];

/// The hub that the environment describes. It refuses what cannot run before fetching its weights.
pub(crate) fn from_env() -> Hub {
    let mut hub = Hub::from_env();
    hub.check = Some(|file, start| match summarize(file, start) {
        Ok(None) => Verdict::NeedsMore,
        Ok(Some(_)) => Verdict::Runs,
        Err(error) => Verdict::Refused(error.to_string()),
    });
    hub
}

/// What a `config.json`, or the start of a GGUF file, tells.
pub(crate) fn summarize(file: &str, start: &[u8]) -> Result<Option<Summary>, redpoll_formats::Error> {
    if file.ends_with(".gguf") { check_header(start) } else { check_config(start).map(Some) }
}

/// The file or folder that `name` stands for. One that exists comes before the hub's.
pub(crate) fn resolve(name: &Path, options: &LoadOptions) -> Result<PathBuf> {
    let Some(source) = source_of(name)? else { return Ok(name.into()) };
    let hub = from_env();
    fetch(&hub, &source, options).map_err(|error| explain(error, &source, &hub))
}

/// What `name` stands for on the hub, or `None` if it is a path.
pub(crate) fn source_of(name: &Path) -> Result<Option<Source>> {
    let is_model_file =
        name.extension().is_some_and(|end| MODEL_EXTENSIONS.iter().any(|known| end == *known));
    let is_path = name.symlink_metadata().is_ok() || (is_model_file && name.components().count() <= 2);
    let Some(text) = name.to_str().filter(|_| !is_path) else { return Ok(None) };
    if let Ok(source) = names::expand(text).parse() {
        return Ok(Some(source));
    }
    let is_one_word = name.components().count() == 1;
    match names::suggest(text, &from_env()).filter(|_| is_one_word) {
        Some(advice) => {
            Err(Error::new(ErrorKind::Io, format!("there is no file, folder or short name {text:?}{advice}")))
        }
        None => Ok(None),
    }
}

/// Words a failure for someone who may have meant a path, or another model.
pub(crate) fn explain(error: HubError, source: &Source, hub: &Hub) -> Error {
    match error {
        HubError::NotFound(_) | HubError::Denied { .. } | HubError::Offline(_) => {
            let advice = names::suggest(&source.to_string(), hub).unwrap_or_default();
            Error::new(ErrorKind::Download, format!("there is no such file or folder, and {error}{advice}"))
        }
        HubError::Unsupported { .. } => Error::new(ErrorKind::Unsupported, error.to_string()),
        error => error.into(),
    }
}

/// The tokenizer of the Pile models.
pub(crate) fn fetch_20b(options: &LoadOptions) -> Result<PathBuf> {
    Ok(fetch(&from_env(), &"EleutherAI/gpt-neox-20b/tokenizer.json".parse()?, options)?)
}

pub(crate) fn fetch(hub: &Hub, source: &Source, options: &LoadOptions) -> Result<PathBuf, HubError> {
    hub.fetch(source, |progress| {
        if let Some(report) = &options.on_download {
            report.0(progress);
        }
    })
}
