//! A request's events, for any thread.

use std::{
    fmt,
    task::{Context, Poll},
};

use serde::{Serialize, Serializer};
use serde_json::json;

use super::desk::{Claim, Letter};
use crate::{Completion, Error, Event, Logprobs, Result};

/// An [`Event`] that owns its data.
#[derive(Debug)]
#[non_exhaustive]
pub enum StreamEvent {
    /// More of the prompt has been read.
    #[non_exhaustive]
    Reading {
        /// Tokens read or found in a cache.
        done: usize,
        /// Tokens of the prompt.
        total: usize,
    },
    /// [`Completion::prompt_logprobs`], if it was asked for: once, before the first token.
    PromptLogprobs(Vec<Logprobs>),
    /// A token was generated. Its text may come later, or never if it is part of a stop string.
    #[non_exhaustive]
    Token {
        /// Its id.
        id: u32,
        /// What it adds to the output, perhaps part of a character.
        bytes: Vec<u8>,
        /// Present if the options asked for them.
        logprobs: Option<Logprobs>,
    },
    /// Whole characters of the reasoning.
    Reasoning(String),
    /// Whole characters of the answer.
    Text(String),
    /// The model has begun a call. Its arguments follow.
    #[non_exhaustive]
    ToolCall {
        /// Its place in [`Completion::tool_calls`].
        index: usize,
        /// Nine letters and digits.
        id: String,
        /// The tool's name.
        name: String,
    },
    /// Whole characters of a call's arguments.
    #[non_exhaustive]
    ToolArguments {
        /// The call's place in [`Completion::tool_calls`].
        index: usize,
        /// More JSON text.
        piece: String,
    },
    /// The last event.
    Finished(Result<Box<Completion>>),
}

impl From<Event<'_>> for StreamEvent {
    fn from(event: Event<'_>) -> Self {
        match event {
            Event::Reading { done, total } => Self::Reading { done, total },
            Event::PromptLogprobs(logprobs) => Self::PromptLogprobs(logprobs.into()),
            Event::Token(token) => {
                Self::Token { id: token.id, bytes: token.bytes.into(), logprobs: token.logprobs.cloned() }
            }
            Event::Reasoning(piece) => Self::Reasoning(piece.into()),
            Event::Text(piece) => Self::Text(piece.into()),
            Event::ToolCall { index, id, name } => Self::ToolCall { index, id: id.into(), name: name.into() },
            Event::ToolArguments { index, piece } => Self::ToolArguments { index, piece: piece.into() },
            Event::Finished(result) => Self::Finished(result),
        }
    }
}

/// An object whose `type` is the variant's name in snake case, or `error`.
impl Serialize for StreamEvent {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let object = match self {
            Self::Reading { done, total } => json!({"type": "reading", "done": done, "total": total}),
            Self::PromptLogprobs(logprobs) => json!({"type": "prompt_logprobs", "logprobs": logprobs}),
            Self::Token { id, bytes, logprobs } => {
                json!({"type": "token", "id": id, "bytes": bytes, "logprobs": logprobs})
            }
            Self::Reasoning(text) => json!({"type": "reasoning", "text": text}),
            Self::Text(text) => json!({"type": "text", "text": text}),
            Self::ToolCall { index, id, name } => {
                json!({"type": "tool_call", "index": index, "id": id, "name": name})
            }
            Self::ToolArguments { index, piece } => {
                json!({"type": "tool_arguments", "index": index, "text": piece})
            }
            Self::Finished(Ok(completion)) => json!({"type": "finished", "completion": completion}),
            Self::Finished(Err(error)) => json!({"type": "error", "message": error.to_string()}),
        };
        object.serialize(output)
    }
}

/// One request's events, which end with [`StreamEvent::Finished`]. Dropping it cancels the request.
///
/// The engine counts a reply's memory until its stream is dropped.
pub struct Stream(pub(super) Claim);

fn event_in(letter: Option<Letter>) -> Option<StreamEvent> {
    match letter? {
        Letter::Event(event) => Some(event),
        Letter::Failed(error) => Some(StreamEvent::Finished(Err(error))),
        Letter::Done(_) => None,
    }
}

impl Stream {
    /// The next event, or `None` after the last. If none is queued, this runs one step or waits up to
    /// 50 ms for another thread's, and is pending if that brought nothing.
    pub fn poll(&self) -> Poll<Option<StreamEvent>> {
        self.0.poll().map(event_in)
    }

    /// The next event if it is queued. This neither works nor waits.
    pub fn try_next(&self) -> Option<StreamEvent> {
        match self.0.look() {
            Poll::Ready(letter) => event_in(letter),
            Poll::Pending => None,
        }
    }

    /// The next event, for an asynchronous caller. The engine must have its
    /// [own thread](crate::EngineOptions::own_thread).
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<StreamEvent>> {
        self.0.poll_in(context).map(event_in)
    }

    /// Has the next step finish the request with what it has so far. Does nothing to a finished one.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Waits for the end, and discards the events before it.
    pub fn finish(&self) -> Result<Completion> {
        while let Some(event) = event_in(self.0.wait()) {
            if let StreamEvent::Finished(result) = event {
                return result.map(|completion| *completion);
            }
        }
        Err(Error::invalid("the stream has already ended"))
    }
}

impl Iterator for Stream {
    type Item = StreamEvent;

    fn next(&mut self) -> Option<StreamEvent> {
        event_in(self.0.wait())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.0.ticket).finish()
    }
}
