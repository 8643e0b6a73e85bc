//! For Redpoll's own front ends and tests. Nothing here is covered by the compatibility promise.

pub mod compat;
pub mod json;
mod shared;
mod transcript;

use std::path::Path;

use redpoll_cpu::{Isa, Limits, Tally};
use redpoll_formats::{Checkpoint, ErrorKind as FileErrorKind};

pub use self::{
    shared::{SharedScheduler, Stream, StreamEvent},
    transcript::Transcript,
};
use crate::{
    Error, GenerateOptions, LoadOptions, Model, Result, Runner, State, Tokenizer, hub, language::Clues,
};

/// Loads a checkpoint that the caller has opened from `path`, and perhaps changed.
pub fn model_from_checkpoint(checkpoint: Checkpoint, path: &Path, options: &LoadOptions) -> Result<Model> {
    Model::from_checkpoint(checkpoint, path, options)
}

/// The tokenizer that [`Model::load`] would find, without loading the weights.
pub fn tokenizer_of(name: &Path, options: &LoadOptions) -> Result<Tokenizer> {
    let mut checkpoint = Checkpoint::open(&hub::resolve(name, options)?)?;
    Ok(Clues::take(&mut checkpoint, options, Some(hub::fetch_20b)).find()?.tokenizer)
}

/// The tokenizer of the Pile models, from the hub or its cache.
pub fn pile_tokenizer() -> Result<Tokenizer> {
    Tokenizer::open(hub::fetch_20b(&LoadOptions::default())?)
}

/// Samples exactly as llama2.c does, with its random generator. Of the filters, only top-p applies.
pub fn sample_as_llama2c(mut options: GenerateOptions) -> GenerateOptions {
    options.as_llama2c = true;
    options
}

/// What exactly was wrong with a model file, if that is what `error` is about.
pub fn file_error_kind(error: &Error) -> Option<FileErrorKind> {
    error.file_kind
}

/// A runner on other kernels than the model's.
pub fn runner_with_isa(model: &Model, threads: usize, isa: Isa) -> Runner {
    Runner::with_isa(model, threads, isa)
}

/// [`State::import_flat`] on the runner's threads.
pub fn import_flat(runner: &mut Runner, state: &mut State, flat: &[f32]) -> Result<()> {
    state.import_flat_on(flat, Some(runner.cpu.pool()))
}

/// [`State::export_flat`] on the runner's threads.
pub fn export_flat(runner: &mut Runner, state: &State, flat: &mut [f32]) -> Result<()> {
    state.export_flat_on(flat, Some(runner.cpu.pool()))
}

/// What the hardware can do on the runner's threads.
pub fn measure_limits(runner: &mut Runner) -> Result<Limits> {
    Ok(Limits::measure(&mut runner.cpu)?)
}

/// A model with random weights in the shape of the released one called `name`, such as `rwkv7-1.5b`.
pub fn random_model(name: &str, options: &LoadOptions) -> Result<Model> {
    Model::from_checkpoint(crate::random_model::checkpoint(name, options.quant)?, Path::new(name), options)
}

/// [`Model::offload`], to a device that the caller has opened.
#[cfg(feature = "gpu")]
pub fn offload_to(model: &Model, device: &redpoll_gpu::Device, layers: usize) -> Result<Model> {
    model.offload_to(device.clone(), layers)
}

/// Fails if the model has a GPU that was lost, and so can never run again.
pub fn check_gpu(model: &Model) -> Result<()> {
    model.0.network.offloaded.iter().try_for_each(|offloaded| offloaded.check())
}

/// Bytes a second that the model's GPU reads from its memory, if it has one.
pub fn measure_gpu_bandwidth(model: &Model) -> Result<Option<f64>> {
    model.0.network.offloaded.as_ref().map(|offloaded| offloaded.measure_bandwidth()).transpose()
}

/// Counts what the runner does during `work`.
pub fn tally<T>(runner: &mut Runner, work: impl FnOnce(&mut Runner) -> T) -> (T, Tally) {
    Tally::start(&mut runner.cpu);
    (work(runner), Tally::finish(&mut runner.cpu))
}

pub use crate::{
    arch::Cost,
    convert::{Converted, convert},
    embedding::Embedder,
    offload::{Adapter, adapters, gpu_layers_from_environment, parse_gpu_layers},
    perplexity::{Comparison, Judgement, judge},
};

/// The work of one token.
pub fn cost(model: &Model) -> Cost {
    model.0.network.cost
}
