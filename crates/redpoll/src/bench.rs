//! What `redpoll bench` and the tests measure with.
//!
//! This module serves the programs in this repository, and may change with them.

use std::path::Path;

use redpoll_cpu::{Isa, Limits, Tally};

pub use crate::arch::Cost;
use crate::{LoadOptions, Model, Result, Runner};

/// A model with random weights in the shape of the released one called `name`, such as `rwkv7-1.5b`.
pub fn random_model(name: &str, options: &LoadOptions) -> Result<Model> {
    Model::from_checkpoint(crate::random_model::checkpoint(name, options.quant)?, Path::new(name), options)
}

/// The work of one token.
pub fn cost(model: &Model) -> Cost {
    model.0.network.cost
}

/// Counts what the runner does during `work`.
pub fn tally<T>(runner: &mut Runner, work: impl FnOnce(&mut Runner) -> T) -> (T, Tally) {
    Tally::start(&mut runner.cpu);
    (work(runner), Tally::finish(&mut runner.cpu))
}

/// What the hardware can do on the runner's threads.
pub fn measure_limits(runner: &mut Runner) -> Result<Limits> {
    Ok(Limits::measure(&mut runner.cpu)?)
}

/// Bytes a second that the model's GPU reads from its memory, if it has one.
pub fn measure_gpu_bandwidth(model: &Model) -> Result<Option<f64>> {
    model.0.network.offloaded.as_ref().map(|offloaded| offloaded.measure_bandwidth()).transpose()
}

/// A runner on other kernels than the model's.
pub fn runner_with_isa(model: &Model, threads: usize, isa: Isa) -> Runner {
    Runner::with_isa(model, threads, isa)
}

/// Fails if the model has a GPU that was lost, and so can never run again.
pub fn check_gpu(model: &Model) -> Result<()> {
    model.check_gpu()
}

/// [`Model::offload`], to a device that the caller has opened.
#[cfg(feature = "gpu")]
pub fn offload_to(model: &Model, device: &redpoll_gpu::Device, layers: usize) -> Result<Model> {
    model.offload_to(device.clone(), layers)
}
