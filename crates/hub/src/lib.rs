//! Fetches models from a Hugging Face hub into the cache that `huggingface_hub` uses.
//!
//! ```no_run
//! use redpoll_hub::{Hub, Source};
//!
//! let source: Source = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
//! let folder = Hub::from_env().fetch(&source, |progress| eprintln!("{progress:?}"))?;
//! # Ok::<(), redpoll_hub::Error>(())
//! ```

#![forbid(unsafe_code)]

mod cache;
mod download;
mod error;
mod fetch;
mod http;
mod names;
mod os;
mod proxy;
mod remove;
mod select;
mod settings;
mod stored;

pub use download::{Progress, Stage};
pub use error::{Error, Result};
pub use fetch::{Preview, Verdict};
pub use names::Source;
pub use remove::Removal;
pub use settings::Hub;
pub use stored::StoredModel;
