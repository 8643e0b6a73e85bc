//! What Redpoll's stand-ins for rwkv.cpp, llama2.c and the `rwkv` package need in order to behave as those do.
//!
//! This module serves the libraries in this repository, and may change with them.

use std::{collections::BTreeMap, path::Path};

use redpoll_formats::{Checkpoint, ErrorKind as FileErrorKind};
use redpoll_text::EncodeOptions;

pub use crate::offload::gpu_layers_from_environment;
use crate::{
    Error, GenerateOptions, LoadOptions, Model, Result, Runner, State, Tokenizer, hub,
    sampler::{Draw, Logits, Penalties, Random, Sampler, Step},
};

/// Draws from the caller's logits in RWKV's order: biases and penalties, top-p, top-k, temperature.
#[derive(Debug)]
pub struct LogitSampler {
    draw: Draw,
    biases: Vec<(u32, f32)>,
    /// Each penalized token's decayed count, and what it loses.
    penalized: BTreeMap<u32, (f32, f32)>,
}

impl LogitSampler {
    /// A `temperature` of 0 is greedy, and a `top_k` of 0 keeps all.
    pub fn new(temperature: f32, top_p: f32, top_k: usize, biases: Vec<(u32, f32)>) -> Result<Self> {
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::invalid(format!("temperature cannot be {temperature}")));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return Err(Error::invalid(format!("top_p must be from 0 to 1, not {top_p}")));
        }
        let steps = [
            (top_p < 1.0).then_some(Step::TopP(top_p)),
            (top_k > 0).then_some(Step::TopK(top_k)),
            (temperature != 1.0).then_some(Step::Temperature(temperature)),
        ];
        let draw = match temperature {
            0.0 => Draw::Greedy,
            _ => Draw::Weighted(steps.into_iter().flatten().collect()),
        };
        Ok(Self { draw, biases, penalized: BTreeMap::new() })
    }

    /// A logit of −∞ bans its token.
    pub fn sample(&self, logits: &[f32], seed: u64) -> Result<u32> {
        let mut values = logits.to_vec();
        let penalties = self.penalized.iter().map(|(&token, &(_, penalty))| (token, -penalty));
        for (token, bias) in self.biases.iter().copied().chain(penalties) {
            let outside = || format!("token {token} is outside the vocabulary of {}", logits.len());
            *values.get_mut(token as usize).ok_or_else(|| Error::invalid(outside()))? += bias;
        }
        // The sampler takes only finite logits, and bans apart from them.
        let mut bans = Vec::new();
        for (token, value) in (0..).zip(&mut values).filter(|(_, value)| **value == f32::NEG_INFINITY) {
            *value = 0.0;
            bans.push((token, f32::NEG_INFINITY));
        }
        if values.is_empty() {
            return Err(Error::invalid("there are no logits"));
        }
        let mut logits = Logits::new(values.len());
        logits.set(&values, None).map_err(|_| Error::invalid("a logit is NaN or +∞"))?;
        Sampler::new(bans, Penalties::NONE, self.draw.clone(), Random::SplitMix(seed)).sample(
            &mut logits,
            &[],
            |_| true,
        )
    }

    /// Counts a token that was drawn, as the `rwkv` package does. Unlike the engine's own penalty, it
    /// adds nothing to the count of a space, a tab or a run of consecutive digits.
    pub fn penalize(&mut self, tokenizer: &Tokenizer, token: u32, presence: f32, frequency: f32, decay: f32) {
        self.penalized.values_mut().for_each(|(count, _)| *count *= decay);
        let text = tokenizer.decode(&[token]);
        let is_free = !text.is_empty() && " \t0123456789".contains(&text);
        self.penalized.entry(token).or_default().0 += if is_free { 0.0 } else { 1.0 };
        self.penalized.values_mut().for_each(|(count, penalty)| *penalty = presence + *count * frequency);
    }
}

/// Encodes text in which control tokens can be named.
pub fn encode_with_controls(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.0.encode_with(text, EncodeOptions { bos: false, parse_special: true })?)
}

/// A model's layers, without loading its weights.
pub fn layer_count(name: &Path) -> Result<usize> {
    let checkpoint = Checkpoint::open(&hub::resolve(name, &LoadOptions::default())?)?;
    Ok(checkpoint.architecture.layers())
}

/// Loads a checkpoint that the caller has opened from `path`, and perhaps changed.
pub fn model_from_checkpoint(checkpoint: Checkpoint, path: &Path, options: &LoadOptions) -> Result<Model> {
    Model::from_checkpoint(checkpoint, path, options)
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

/// [`State::import_flat`] on the runner's threads.
pub fn import_flat(runner: &mut Runner, state: &mut State, flat: &[f32]) -> Result<()> {
    state.import_flat_on(flat, Some(runner.cpu.pool()))
}

/// [`State::export_flat`] on the runner's threads.
pub fn export_flat(runner: &mut Runner, state: &State, flat: &mut [f32]) -> Result<()> {
    state.export_flat_on(flat, Some(runner.cpu.pool()))
}
