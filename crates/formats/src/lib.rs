//! Turns every model container into one canonical checkpoint.

mod config;

pub use config::{Architecture, LlamaConfig, Rope, RwkvConfig, RwkvVersion};
