//! Small models, and comparisons of states by what they go on to compute.

mod file;
mod folder;
mod prefix;

use std::borrow::Cow;

use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Version};

use super::{CacheOptions, PrefixCache, State};
use crate::{LoadOptions, Model, Result, Runner, budget::Budget};

pub(super) fn rwkv() -> Model {
    rwkv_from(RwkvSpec::new(Version::V7), &LoadOptions::default())
}

fn rwkv_from(spec: RwkvSpec, options: &LoadOptions) -> Model {
    Model::open(spec.build().file(), options).unwrap()
}

fn llama() -> Model {
    llama_from(LlamaSpec::default(), false)
}

fn llama_from(spec: LlamaSpec, exact_cache: bool) -> Model {
    Model::open(spec.build().folder(), &LoadOptions::default().exact_cache(exact_cache)).unwrap()
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    Rng::new(seed).tokens(len, 250)
}

/// The first `len` of `tokens`, and then `more` that start with a token which no [`text`] has.
fn branch(tokens: &[u32], len: usize, more: usize) -> Vec<u32> {
    [&tokens[..len], &[255], &text(99, more - 1)].concat()
}

pub(super) fn after(model: &Model, tokens: &[u32]) -> State {
    let mut state = model.new_state().unwrap();
    if !tokens.is_empty() {
        Runner::new(model, 1).eval(&mut state, tokens).unwrap();
    }
    state
}

/// Checks that `state` reads the rest of `tokens` to the same bits as a new state reads them all.
#[track_caller]
fn assert_continues(mut state: State, tokens: &[u32]) {
    let (model, rest) = (state.model.clone(), &tokens[state.position..]);
    let mut runner = Runner::new(&model, 1);
    let mut bits = |state: &mut State, tokens| {
        runner.eval(state, tokens).unwrap().iter().map(|logit| logit.to_bits()).collect::<Vec<_>>()
    };
    assert!(bits(&mut state, rest) == bits(&mut model.new_state().unwrap(), tokens), "the logits differ");
}

fn new_cache(model: &Model, options: &CacheOptions) -> Result<PrefixCache> {
    PrefixCache::new(model, options, &Budget::unlimited())
}

/// What a scheduler would start `tokens` from. The last is left to read, because logits are not kept.
fn search(cache: &mut PrefixCache, tokens: &[u32]) -> Option<State> {
    let wanted = tokens.split_last()?.1;
    let Some(state) = cache.search_of_folder(wanted).and_then(|search| search()) else {
        return cache.find(None, wanted);
    };
    cache.insert(None, &wanted[..state.position], Cow::Borrowed(&state));
    Some(state)
}

/// How many of `tokens` the cache serves. A hit must give the same bits as a miss.
#[track_caller]
fn hit(cache: &mut PrefixCache, tokens: &[u32]) -> usize {
    let Some(state) = search(cache, tokens) else { return 0 };
    let position = state.position;
    assert!(position > 0);
    assert_continues(state, tokens);
    position
}

/// Whether the cache serves all of `tokens` to a prompt that goes on from them.
#[track_caller]
fn holds(cache: &mut PrefixCache, tokens: &[u32]) -> bool {
    hit(cache, &branch(tokens, tokens.len(), 2)) == tokens.len()
}

fn store(cache: &mut PrefixCache, model: &Model, tokens: &[u32]) {
    cache.insert(None, tokens, Cow::Owned(after(model, tokens)));
}
