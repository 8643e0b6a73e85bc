//! The memory that requests take, and what happens to a batch when there is too little.
//!
//! A request is admitted once its prompt's state fits. As replies grow, the cache gives way first. Then
//! newer requests give up their states for older ones, and later read their tokens again, which changes
//! no result. Only when no request can go on does one fail.

use std::{mem, time::Instant};

use super::{Completion, Logprobs, Request, reply::Reply, sequence::Sequence};
use crate::{Error, Model, State, arch::STEP_ROWS, budget::MEMORY_PATIENCE};

/// What any request takes besides its tokens and states.
const REQUEST_BYTES: usize = 2048;

/// A generated token's id and text, and its events while they wait for a reader.
const TOKEN_BYTES: usize = 256;

/// Memory is reserved for this many tokens at a time.
const GRAIN: usize = 64;

/// Log-probabilities are held twice: in the completion, and in an event.
fn logprobs_bytes(tokens: usize, alternatives: Option<usize>) -> usize {
    alternatives.map_or(0, |count| tokens * 2 * (size_of::<Logprobs>() + count * size_of::<(u32, f32)>()))
}

/// The memory of a state that has read `tokens`, and a few more, since `origin`.
fn state_bytes(model: &Model, origin: Option<&State>, tokens: usize) -> usize {
    let len = (origin.map_or(0, State::position) + tokens).next_multiple_of(GRAIN);
    model.state_bytes(len.min(model.info().context.unwrap_or(usize::MAX)))
}

/// The memory of a reply as it is, and a few tokens longer.
fn reply_bytes(model: &Model, reply: &Reply) -> usize {
    let Completion { tokens, prompt_tokens, .. } = &reply.completion;
    let len = (tokens.len() + 1).next_multiple_of(GRAIN);
    let mut bytes = len * TOKEN_BYTES + logprobs_bytes(len, reply.alternatives);
    if reply.prompt_alternatives.is_some() {
        let step_logits = STEP_ROWS.min(*prompt_tokens) * model.info().vocab_size * size_of::<f32>();
        bytes += logprobs_bytes(*prompt_tokens, reply.prompt_alternatives) + step_logits;
    }
    bytes
}

impl Request {
    fn prompt_lens(&self) -> impl Iterator<Item = usize> {
        let negative = self.guidance.iter().map(|(_, negative)| negative);
        [&self.prompt].into_iter().chain(negative).map(|prompt| prompt.tokens.len())
    }

    pub(crate) fn memory_while_waiting(&self) -> u64 {
        (REQUEST_BYTES + self.prompt_lens().sum::<usize>() * size_of::<u32>()) as u64
    }

    /// What it takes besides that, by its first token.
    pub(crate) fn memory_to_start(&self) -> u64 {
        let states = self.prompt_lens().map(|len| state_bytes(&self.model, self.origin.as_deref(), len));
        (states.sum::<usize>() + reply_bytes(&self.model, &self.reply)) as u64
    }
}

impl Completion {
    /// What it takes, with the events that led to it.
    pub(crate) fn memory(&self) -> u64 {
        let scored =
            |list: &[Logprobs]| logprobs_bytes(list.len(), list.first().map(|first| first.top.len()));
        (self.tokens.len() * TOKEN_BYTES + scored(&self.logprobs) + scored(&self.prompt_logprobs)) as u64
    }
}

impl Sequence {
    fn state_memory(&self, model: &Model) -> u64 {
        let states = self.lanes.iter().map(|lane| state_bytes(model, lane.origin(), lane.tokens.len()));
        states.sum::<usize>() as u64 + self.guesser.bytes
    }

    fn reply_memory(&self, model: &Model) -> u64 {
        reply_bytes(model, &self.reply) as u64
    }

    /// Whether it can have `bytes` for guessing, besides what it needs anyway.
    pub fn reserve_for_guessing(&mut self, bytes: u64) -> bool {
        let is_reserved = self.memory.resize(self.memory.bytes() - self.guesser.bytes + bytes).is_ok();
        if is_reserved {
            self.guesser.bytes = bytes;
        }
        is_reserved
    }

    /// Gives up its states, if they are most of what it holds. Returns whether it did.
    fn shed(&mut self, model: &Model) -> bool {
        let kept = self.reply_memory(model);
        if self.outcome.is_some() || self.memory.bytes() < 2 * kept {
            return false;
        }
        self.start_again(model);
        self.memory.set(kept);
        true
    }
}

/// Reserves what each of `running`, the oldest first, needs for its next step. Those that cannot have it
/// are left starved, and sit the step out.
pub(super) fn provide_for(running: &mut [Sequence], model: &Model) {
    let mut shortage: Option<Error> = None;
    for index in 0..running.len() {
        let [sequence, newer @ ..] = &mut running[index..] else { break };
        let mut needed = sequence.state_memory(model) + sequence.reply_memory(model);
        let mut result = sequence.memory.resize(needed);
        if result.is_err() {
            needed -= mem::take(&mut sequence.guesser).bytes;
            result = sequence.memory.resize(needed);
        }
        while result.as_ref().is_err_and(Error::is_transient)
            && newer.iter_mut().rev().any(|other| other.shed(model))
        {
            result = sequence.memory.resize(needed);
        }
        match result {
            Ok(()) => sequence.starved_since = None,
            Err(error) if error.is_transient() => {
                sequence.starved_since.get_or_insert_with(Instant::now);
                shortage = Some(error);
            }
            Err(error) => sequence.outcome = Some(Err(error)),
        }
    }
    let is_stuck =
        running.iter().all(|sequence| sequence.starved_since.is_some() && sequence.outcome.is_none());
    if let (Some(error), true) = (shortage, is_stuck) {
        // One that is alone waits for memory that something else holds.
        let is_alone = running.len() == 1;
        let largest = running.iter_mut().max_by_key(|sequence| sequence.memory.bytes());
        if let Some(sequence) = largest
            && (!is_alone || sequence.starved_since.is_some_and(|since| since.elapsed() > MEMORY_PATIENCE))
        {
            sequence.outcome = Some(Err(error));
        }
    }
}
