//! Searches of a cache, each checked against reading the prompt anew.

mod folder;
mod prefix;

use std::borrow::Cow;

use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Version};

use super::{CacheOptions, PrefixCache};
use crate::{LoadOptions, Model, Result, Runner, State, budget::Budget, state::tests::*};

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
