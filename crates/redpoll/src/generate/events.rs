//! What a request gives back.

use std::{sync::Arc, time::Duration};

use super::Snapshot;
use crate::Result;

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
    /// A token was generated. Its text may come later, or never if it is part of a stop string.
    Token(Token<'a>),
    /// Whole characters of the reasoning. The pieces join to [`Completion::reasoning`].
    Reasoning(&'a str),
    /// Whole characters of the answer. The pieces join to [`Completion::text`].
    Text(&'a str),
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
/// penalty, bias, filter or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the generated token.
    pub chosen: f32,
    /// The likeliest tokens and theirs, the likeliest first.
    pub top: Vec<(u32, f32)>,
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
}

impl FinishReason {
    /// `stop`, `length` or `cancelled`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Cancelled => "cancelled",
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
    /// Every generated token, those that ended the text included.
    pub tokens: Vec<u32>,
    /// One for each token, if [`logprobs`](crate::GenerateOptions::logprobs) was set.
    pub logprobs: Vec<Logprobs>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Tokens of the prompt.
    pub prompt_tokens: usize,
    /// Those of them that did not have to be read again.
    pub cached_tokens: usize,
    /// From the request's first step to its first token.
    pub prompt_time: Duration,
    /// From its first token to its last.
    pub generation_time: Duration,
    /// The states that a conversation asked for.
    pub(crate) snapshots: Vec<Arc<Snapshot>>,
}
