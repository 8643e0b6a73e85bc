//! Small models, and comparisons of states by what they go on to compute.

mod file;

use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Version};

use super::State;
use crate::{LoadOptions, Model, Runner};

pub fn rwkv() -> Model {
    rwkv_from(RwkvSpec::new(Version::V7), &LoadOptions::default())
}

pub fn rwkv_from(spec: RwkvSpec, options: &LoadOptions) -> Model {
    Model::open(spec.build().file(), options).unwrap()
}

pub fn llama() -> Model {
    llama_from(LlamaSpec::default(), false)
}

pub fn llama_from(spec: LlamaSpec, exact_cache: bool) -> Model {
    Model::open(spec.build().folder(), &LoadOptions::default().exact_cache(exact_cache)).unwrap()
}

pub fn text(seed: u64, len: usize) -> Vec<u32> {
    Rng::new(seed).tokens(len, 250)
}

/// The first `len` of `tokens`, and then `more` that start with a token which no [`text`] has.
pub fn branch(tokens: &[u32], len: usize, more: usize) -> Vec<u32> {
    [&tokens[..len], &[255], &text(99, more - 1)].concat()
}

pub fn after(model: &Model, tokens: &[u32]) -> State {
    let mut state = model.new_state().unwrap();
    if !tokens.is_empty() {
        Runner::new(model, 1).eval(&mut state, tokens).unwrap();
    }
    state
}

/// Checks that `state` reads the rest of `tokens` to the same bits as a new state reads them all.
#[track_caller]
pub fn assert_continues(mut state: State, tokens: &[u32]) {
    let (model, rest) = (state.model.clone(), &tokens[state.position..]);
    let mut runner = Runner::new(&model, 1);
    let mut bits = |state: &mut State, tokens| {
        runner.eval(state, tokens).unwrap().iter().map(|logit| logit.to_bits()).collect::<Vec<_>>()
    };
    assert!(bits(&mut state, rest) == bits(&mut model.new_state().unwrap(), tokens), "the logits differ");
}
