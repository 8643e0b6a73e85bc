//! From a model's name to a path.
//!
//! Only [`Model::load`](crate::Model::load) leads here, so a program that calls
//! [`Model::open`](crate::Model::open) alone links no network code.

use std::path::{Path, PathBuf};

use redpoll_hub::{Error as HubError, Hub, Source};

use crate::{Error, ErrorKind, LoadOptions, Result};

/// `folder/name.gguf` is a mistyped path far more often than a repository.
const MODEL_EXTENSIONS: [&str; 5] = ["bin", "gguf", "pth", "safetensors", "st"];

/// The file or folder that `name` stands for. One that exists comes before the hub's.
pub(crate) fn resolve(name: &Path, options: &LoadOptions) -> Result<PathBuf> {
    let is_model_file =
        name.extension().is_some_and(|end| MODEL_EXTENSIONS.iter().any(|known| end == *known));
    let is_local = name.symlink_metadata().is_ok() || (is_model_file && name.components().count() == 2);
    match name.to_str().filter(|_| !is_local).and_then(|name| name.parse().ok()) {
        None => Ok(name.into()),
        Some(source) => fetch(&source, options).map_err(|error| match error {
            HubError::NotFound(_) | HubError::Denied { .. } | HubError::Offline(_) => {
                Error::new(ErrorKind::Download, format!("there is no such file or folder, and {error}"))
            }
            error => error.into(),
        }),
    }
}

/// The tokenizer of the Pile models.
pub(crate) fn fetch_20b(options: &LoadOptions) -> Result<PathBuf> {
    Ok(fetch(&"EleutherAI/gpt-neox-20b/tokenizer.json".parse()?, options)?)
}

fn fetch(source: &Source, options: &LoadOptions) -> Result<PathBuf, HubError> {
    Hub::from_env().fetch(source, |progress| {
        if let Some(report) = &options.on_download {
            report.0(progress);
        }
    })
}
