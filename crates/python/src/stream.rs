//! One request's output.

use std::{mem, sync::Mutex, task::Poll};

use pyo3::prelude::*;
use redpoll::{Completion, Logprobs, Request, StreamEvent, Tokenizer};
use serde_json::json;

use crate::{
    conversation::Conversation,
    error::OrRaise,
    model::Model,
    waiting::{Signals, lock},
};

/// A token's id, its text and its log-probability, as a completion's JSON has them.
#[derive(IntoPyObject)]
struct Scored {
    token: u32,
    text: String,
    logprob: f64,
    top: Vec<Scored>,
}

impl Scored {
    fn new(tokenizer: &Tokenizer, token: u32, logprob: f32) -> Self {
        let bytes = tokenizer.control_name(token).map_or_else(|| tokenizer.token_bytes(token), str::as_bytes);
        // With no more digits than the `f32` has.
        let logprob = logprob.to_string().parse().unwrap_or(f64::NEG_INFINITY);
        Self { token, text: String::from_utf8_lossy(bytes).into(), logprob, top: Vec::new() }
    }

    fn with_top(tokenizer: &Tokenizer, token: u32, logprobs: &Logprobs) -> Self {
        let top = logprobs.top.iter().map(|&(token, logprob)| Self::new(tokenizer, token, logprob));
        Self { top: top.collect(), ..Self::new(tokenizer, token, logprobs.chosen) }
    }
}

/// Some text, some reasoning or a part of a call, and the tokens since the last piece.
#[derive(Default, IntoPyObject)]
pub struct Piece {
    text: String,
    reasoning: String,
    /// Its id and its tool's name.
    tool_call: Option<(String, String)>,
    tool_arguments: String,
    tokens: Vec<u32>,
    logprobs: Vec<Scored>,
}

#[derive(Default)]
struct Progress {
    /// The tokens that no text has followed yet.
    piece: Piece,
    outcome: Option<redpoll::Result<Box<Completion>>>,
}

#[pyclass(frozen, module = "redpoll._native")]
pub struct Stream {
    events: redpoll::Stream,
    tokenizer: Tokenizer,
    /// Never held while signal handlers run, since they may use the stream.
    progress: Mutex<Progress>,
    /// The conversation that this is the reply in. The reply is added when it ends.
    conversation: Mutex<Option<redpoll::Conversation>>,
}

impl Stream {
    pub fn submit(
        model: &Model,
        request: Request,
        conversation: Option<redpoll::Conversation>,
    ) -> redpoll::Result<Self> {
        Ok(Self {
            tokenizer: model.model.tokenizer()?.clone(),
            events: model.engine.submit(request),
            progress: Mutex::default(),
            conversation: Mutex::new(conversation),
        })
    }

    fn next_piece(&self, signals: &mut Signals) -> PyResult<Option<Piece>> {
        loop {
            signals.check()?;
            let Progress { piece, outcome } = &mut *lock(&self.progress);
            if outcome.is_some() {
                return Ok((!piece.tokens.is_empty()).then(|| mem::take(piece)));
            }
            let Poll::Ready(Some(event)) = self.events.poll() else { continue };
            match event {
                StreamEvent::Token { id, logprobs, .. } => {
                    piece.tokens.push(id);
                    piece
                        .logprobs
                        .extend(logprobs.map(|logprobs| Scored::with_top(&self.tokenizer, id, &logprobs)));
                }
                StreamEvent::Text(text) => return Ok(Some(Piece { text, ..mem::take(piece) })),
                StreamEvent::Reasoning(reasoning) => {
                    return Ok(Some(Piece { reasoning, ..mem::take(piece) }));
                }
                StreamEvent::ToolCall { id, name, .. } => {
                    return Ok(Some(Piece { tool_call: Some((id, name)), ..mem::take(piece) }));
                }
                StreamEvent::ToolArguments { piece: tool_arguments, .. } => {
                    return Ok(Some(Piece { tool_arguments, ..mem::take(piece) }));
                }
                StreamEvent::Finished(mut result) => {
                    if let (Ok(completion), Some(conversation)) =
                        (&mut result, &mut *lock(&self.conversation))
                    {
                        conversation.record(completion);
                    }
                    *outcome = Some(result);
                }
                _ => {}
            }
        }
    }
}

#[pymethods]
impl Stream {
    /// The next piece, or `None` at the end.
    fn read(&self, py: Python<'_>) -> PyResult<Option<Piece>> {
        py.detach(|| self.next_piece(&mut Signals::new()))
    }

    /// Runs to the end, and returns the completion as JSON.
    fn finish(&self, py: Python<'_>) -> PyResult<String> {
        py.detach(|| {
            let mut signals = Signals::new();
            while self.next_piece(&mut signals)?.is_some() {}
            let completion =
                lock(&self.progress).outcome.clone().expect("the pieces end after it is set").or_raise()?;
            let mut fields = json!(completion);
            fields["prompt_seconds"] = completion.prompt_time.as_secs_f64().into();
            fields["generation_seconds"] = completion.generation_time.as_secs_f64().into();
            Ok(fields.to_string())
        })
    }

    /// Ends it at the next step. Any thread may call this.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.events.cancel());
    }

    /// Hands over the conversation, which has the reply once `finish` has succeeded.
    fn take_conversation(&self, py: Python<'_>) -> Option<Conversation> {
        py.detach(|| lock(&self.conversation).take().map(Conversation))
    }
}
