//! What only `redpoll.compat` needs.

use std::{path::PathBuf, sync::Mutex};

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use redpoll::compat;

use crate::{arguments::count, error::OrRaise, tokenizer::Tokenizer, waiting::lock};

/// Draws tokens from logits that the caller computes.
#[pyclass(frozen, module = "redpoll._native")]
pub struct Sampler(Mutex<compat::LogitSampler>);

#[pymethods]
impl Sampler {
    #[new]
    fn new(temperature: f32, top_p: f32, top_k: usize, biases: Vec<(i128, f32)>) -> PyResult<Self> {
        let biases = biases.into_iter().map(|(token, bias)| Ok((count("a token", token)?, bias)));
        let sampler = compat::LogitSampler::new(temperature, top_p, top_k, biases.collect::<PyResult<_>>()?);
        sampler.map(|sampler| Self(Mutex::new(sampler))).or_raise()
    }

    fn sample(&self, py: Python<'_>, logits: PyReadonlyArray1<'_, f32>, seed: u64) -> PyResult<u32> {
        let logits = logits.as_slice()?;
        py.detach(|| lock(&self.0).sample(logits, seed)).or_raise()
    }

    fn penalize(
        &self,
        py: Python<'_>,
        tokenizer: &Tokenizer,
        token: u32,
        presence: f32,
        frequency: f32,
        decay: f32,
    ) {
        py.detach(|| lock(&self.0).penalize(&tokenizer.0, token, presence, frequency, decay));
    }
}

/// A model's layers, without loading its weights.
#[pyfunction]
pub fn layer_count(py: Python<'_>, name: PathBuf) -> PyResult<usize> {
    py.detach(|| crate::waiting::in_background(move || compat::layer_count(&name)))?.or_raise()
}
