//! The models on this computer's disk: those in the Hugging Face cache, and what quantizing made of them.
//!
//! ```no_run
//! for model in redpoll::store::list()? {
//!     println!("{} has {} bytes", model.name, model.bytes);
//! }
//! redpoll::store::plan_removal("smollm2:135m")?.carry_out()?;
//! # Ok::<(), redpoll::Error>(())
//! ```

mod description;
pub(crate) mod quantized;

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

pub use description::{Description, describe};
use quantized::{Entry, QuantCache};
use redpoll_hub::StoredModel;

use crate::{
    DType, Error, ErrorKind, LoadOptions, Result,
    hub::{self, names},
};

/// A model on disk.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stored {
    /// The name that loads it.
    pub name: String,
    /// The size of its files, some of which other models may share.
    pub bytes: u64,
    /// When it was downloaded, or when a quantized copy was last used.
    pub modified: SystemTime,
    /// Its file or folder.
    pub path: PathBuf,
    /// Set if this is not the model, but the copy that [`LoadOptions::quant`] made of it.
    pub quant: Option<DType>,
    /// False for what unfinished work has left, which the next attempt goes on from.
    pub is_whole: bool,
}

/// What [`plan_removal`] would remove.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Removal {
    /// The models and quantized copies that go.
    pub models: Vec<Stored>,
    /// The space that this frees. Files that another model needs stay.
    pub bytes: u64,
    downloads: Option<redpoll_hub::Removal>,
    copies: Vec<Entry>,
}

/// The short names that [`Model::load`](crate::Model::load) takes, each with the name that it stands for.
pub fn short_names() -> &'static [(&'static str, &'static str)] {
    names::SHORT_NAMES
}

/// Every model on disk, by name. It uses no network.
pub fn list() -> Result<Vec<Stored>> {
    let downloads = hub::from_env().stored();
    let copies = QuantCache::from_env()?.entries();
    Ok(listing(&downloads, &copies))
}

/// Downloads what the cache lacks of the latest commit of a model, and returns its file or folder.
pub fn pull(name: &str, options: &LoadOptions) -> Result<PathBuf> {
    let source = hub::source_of(Path::new(name))?
        .ok_or_else(|| Error::invalid(format!("{name} is not the name of a model on the hub")))?;
    let mut hub = hub::from_env();
    hub.refresh = true;
    hub::fetch(&hub, &source, options).map_err(|error| hub::explain(error, &source, &hub))
}

/// Finds what removing `name` would take away: a file, the GGUF file of a type, or all of a repository's
/// models, with their quantized copies. Of a model that is named by its path, only those copies go.
pub fn plan_removal(name: &str) -> Result<Removal> {
    let hub = hub::from_env();
    let downloads = hub::source_of(Path::new(name))?.map(|source| hub.plan_removal(&source));
    let models = downloads.as_ref().map_or(&[][..], |removal| &removal.models);
    let origins: Vec<_> = match &downloads {
        Some(_) => models.iter().map(|model| quantized::origin(&model.path)).collect(),
        None => vec![quantized::origin(Path::new(name))],
    };
    let mut copies = QuantCache::from_env()?.entries();
    copies.retain(|copy| origins.contains(&copy.origin));

    let models = listing(models, &copies);
    if models.is_empty() {
        let advice = names::suggest(name, &hub).unwrap_or_default();
        return Err(Error::new(ErrorKind::Io, format!("nothing is stored for {name:?}{advice}")));
    }
    let bytes =
        downloads.iter().map(|removal| removal.bytes).chain(copies.iter().map(|copy| copy.bytes)).sum();
    Ok(Removal { models, bytes, downloads, copies })
}

/// As [`plan_removal`], but only the copies that were quantized to `quant` go.
pub fn plan_copy_removal(name: &str, quant: DType) -> Result<Removal> {
    let Removal { mut models, mut copies, .. } = plan_removal(name)?;
    models.retain(|model| model.quant == Some(quant));
    copies.retain(|copy| copy.quant == quant);
    if copies.is_empty() {
        return Err(Error::new(ErrorKind::Io, format!("there is no {quant} copy of {name:?}")));
    }
    Ok(Removal { models, bytes: copies.iter().map(|copy| copy.bytes).sum(), downloads: None, copies })
}

impl Removal {
    /// Removes the files. It fails if one of them is still being downloaded.
    pub fn carry_out(self) -> Result<()> {
        if let Some(downloads) = self.downloads {
            downloads.carry_out()?;
        }
        for copy in self.copies {
            let failed = |cause| {
                Error::new(ErrorKind::Io, format!("cannot remove {}: {cause}", copy.folder.display()))
            };
            copy.remove().map_err(failed)?;
        }
        Ok(())
    }
}

fn listing(downloads: &[StoredModel], copies: &[Entry]) -> Vec<Stored> {
    let mut listed = Vec::new();
    for StoredModel { source, path, bytes, modified, is_whole, .. } in downloads.iter().cloned() {
        listed.push(Stored { name: source.to_string(), bytes, modified, path, quant: None, is_whole });
    }
    for copy in copies {
        let download = downloads.iter().find(|model| quantized::origin(&model.path) == copy.origin);
        listed.push(Stored {
            name: download.map_or_else(|| copy.origin.clone(), |model| model.source.to_string()),
            bytes: copy.bytes,
            modified: copy.used,
            path: copy.folder.clone(),
            quant: Some(copy.quant),
            is_whole: copy.bytes >= copy.whole_bytes,
        });
    }
    listed.sort_by(|a, b| a.name.cmp(&b.name));
    listed
}
