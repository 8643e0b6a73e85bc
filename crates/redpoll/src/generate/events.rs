//! What a request gives back.

use std::{sync::Arc, time::Duration};

use super::Snapshot;
use crate::{Result, ToolCall, sampler::Logits};

/// Something that a step did for one request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// More of the prompt has been read.
    #[non_exhaustive]
    Reading {
        /// Tokens read or found in a cache.
        done: usize,
        /// Tokens of the prompt.
        total: usize,
    },
    /// [`Completion::prompt_logprobs`], if it was asked for: once, before the first token.
    PromptLogprobs(&'a [Logprobs]),
    /// A token was generated. Its text may come later, or never if it is part of a stop string.
    Token(Token<'a>),
    /// Whole characters of the reasoning. The pieces join to [`Completion::reasoning`].
    Reasoning(&'a str),
    /// Whole characters of the answer. The pieces join to [`Completion::text`].
    Text(&'a str),
    /// The model has begun a call. Its arguments follow.
    #[non_exhaustive]
    ToolCall {
        /// Its place in [`Completion::tool_calls`].
        index: usize,
        /// Nine letters and digits.
        id: &'a str,
        /// The tool's name.
        name: &'a str,
    },
    /// Whole characters of a call's arguments. The pieces join to [`ToolCall::arguments`].
    #[non_exhaustive]
    ToolArguments {
        /// The call's place in [`Completion::tool_calls`].
        index: usize,
        /// More JSON text.
        piece: &'a str,
    },
    /// Every request's last event.
    Finished(Result<Box<Completion>>),
}

/// A generated token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Token<'a> {
    /// Its id.
    pub id: u32,
    /// What it adds to the output, perhaps part of a character. A token that ends the text adds nothing.
    pub bytes: &'a [u8],
    /// Present if [`logprobs`](crate::GenerateOptions::logprobs) was set.
    pub logprobs: Option<&'a Logprobs>,
}

/// Natural logarithms of the model's probabilities for one position: after guidance, but before any
/// schema, penalty, bias, filter or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the token which was generated, or which the prompt has there.
    pub chosen: f32,
    /// The likeliest tokens and theirs, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn of(token: u32, alternatives: usize, logits: &mut Logits) -> Self {
        let log_sum = logits.log_sum();
        let top = logits.highest(alternatives).map(|(token, logit)| (token, logit - log_sum)).collect();
        Self { chosen: logits.values()[token as usize] - log_sum, top }
    }
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its text or its turn, or wrote a stop token or string.
    Stop,
    /// The token limit or the end of the context was reached.
    Length,
    /// The caller cancelled it.
    Cancelled,
    /// The model ended its turn with calls, all of them whole.
    ToolCalls,
}

impl FinishReason {
    /// `stop`, `length`, `cancelled` or `tool_calls`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Cancelled => "cancelled",
            Self::ToolCalls => "tool_calls",
        }
    }
}

/// Everything that a request generated.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The answer, without reasoning or a stop string.
    pub text: String,
    /// What the model wrote between `<think>` and `</think>`, in a reply to messages.
    pub reasoning: String,
    /// The calls that follow the text. Unless it ended with [`FinishReason::ToolCalls`], the last may be cut short.
    pub tool_calls: Vec<ToolCall>,
    /// Every generated token, those that ended the text included.
    pub tokens: Vec<u32>,
    /// One for each token, if [`logprobs`](crate::GenerateOptions::logprobs) was set.
    pub logprobs: Vec<Logprobs>,
    /// One for each token of the prompt but the first, if
    /// [`prompt_logprobs`](crate::GenerateOptions::prompt_logprobs) was set.
    pub prompt_logprobs: Vec<Logprobs>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The [stop string](crate::GenerateOptions::stop) that ended it, if one of the request's did.
    pub stop_string: Option<String>,
    /// Tokens of the prompt.
    pub prompt_tokens: usize,
    /// Those of them that did not have to be read again.
    pub cached_tokens: usize,
    /// Tokens that were guessed ahead, and checked.
    pub guesses_made: usize,
    /// Those of them that were right, and so saved a step each.
    pub guesses_kept: usize,
    /// From the request's first step to its first token.
    pub prompt_time: Duration,
    /// From its first token to its last.
    pub generation_time: Duration,
    /// These two give the log-probabilities their text. The prompt's tokens are here, but for the first,
    /// only if they were scored.
    pub(crate) tokenizer: redpoll_text::Tokenizer,
    pub(crate) scored_prompt: Vec<u32>,
    /// The states that a conversation asked for.
    pub(crate) snapshots: Vec<Arc<Snapshot>>,
}
