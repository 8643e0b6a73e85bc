//! The memory that requests and replies take, for the budget.

use super::{Completion, Logprobs, Request};

/// What any request takes besides its tokens and states.
const REQUEST_BYTES: usize = 2048;

/// A generated token's id and text, and its events while they wait for a reader.
const TOKEN_BYTES: usize = 256;

/// Log-probabilities are held twice: in the completion, and in an event.
fn logprobs_bytes(alternatives: usize) -> usize {
    2 * (size_of::<Logprobs>() + alternatives * size_of::<(u32, f32)>())
}

impl Request {
    pub(crate) fn memory_while_waiting(&self) -> u64 {
        let negative = self.guidance.as_ref().map_or(0, |(_, negative)| negative.tokens.len());
        (REQUEST_BYTES + (self.prompt.tokens.len() + negative) * size_of::<u32>()) as u64
    }

    /// What it takes by its first token.
    pub(crate) fn memory_to_start(&self) -> u64 {
        self.memory_while_waiting()
    }
}

impl Completion {
    /// What it takes, with the events that led to it.
    pub(crate) fn memory(&self) -> u64 {
        let scored =
            |list: &[Logprobs]| list.first().map_or(0, |first| list.len() * logprobs_bytes(first.top.len()));
        (self.tokens.len() * TOKEN_BYTES + scored(&self.logprobs) + scored(&self.prompt_logprobs)) as u64
    }
}
