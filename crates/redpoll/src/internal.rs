//! For Redpoll's own front ends and tests. Nothing here is covered by the compatibility promise.

pub mod json;
mod shared;

use std::path::Path;

pub use self::shared::{SharedScheduler, Stream, StreamEvent};
pub use crate::{
    Adapter, Comparison, Converted, Embedder, Judgement, Transcript, adapters,
    bench::*,
    compat::{self, export_flat, file_error_kind, import_flat, model_from_checkpoint, sample_as_llama2c},
    convert::convert,
    offload::{gpu_layers_from_environment, parse_gpu_layers},
    perplexity::judge,
};
use crate::{LoadOptions, Model, Result, Tokenizer};

/// [`Tokenizer::of_model`].
pub fn tokenizer_of(name: &Path, options: &LoadOptions) -> Result<Tokenizer> {
    Tokenizer::of_model(name, options)
}

/// [`Tokenizer::pile`].
pub fn pile_tokenizer() -> Result<Tokenizer> {
    Tokenizer::pile()
}

/// Fails if the model has a GPU that was lost, and so can never run again.
pub fn check_gpu(model: &Model) -> Result<()> {
    model.check_gpu()
}
