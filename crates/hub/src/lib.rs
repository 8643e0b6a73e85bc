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
mod select;
mod settings;

pub use download::{Progress, Stage};
pub use error::{Error, Result};
pub use names::Source;
pub use settings::Hub;
