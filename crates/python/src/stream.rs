//! One request's output.

use std::{mem, sync::Mutex, task::Poll};

use pyo3::prelude::*;
use redpoll::{
    Completion, Request,
    internal::{self, StreamEvent, json},
};

use crate::{
    conversation::Conversation,
    error::OrRaise,
    model::Model,
    waiting::{Signals, lock},
};

/// A token's id, its log-probability and the likeliest alternatives.
type Logprob = (u32, f64, Vec<(u32, f64)>);

/// The same number as a completion's JSON has.
fn widen(logprob: f32) -> f64 {
    json::number(logprob).as_f64().unwrap_or(f64::NEG_INFINITY)
}

/// Some text or some reasoning, and the tokens since the last piece.
#[derive(Default, IntoPyObject)]
pub struct Piece {
    text: String,
    reasoning: String,
    tokens: Vec<u32>,
    logprobs: Vec<Logprob>,
}

#[derive(Default)]
struct Progress {
    /// The tokens that no text has followed yet.
    piece: Piece,
    outcome: Option<redpoll::Result<Box<Completion>>>,
}

#[pyclass(frozen, module = "redpoll._native")]
pub struct Stream {
    events: internal::Stream,
    prompt: Vec<u32>,
    /// Never held while signal handlers run, since they may use the stream.
    progress: Mutex<Progress>,
    /// The conversation that this is the reply in. The reply is added when it ends.
    conversation: Mutex<Option<redpoll::Conversation>>,
}

impl Stream {
    pub fn submit(model: &Model, request: Request, conversation: Option<redpoll::Conversation>) -> Self {
        let prompt = request.prompt_tokens().to_vec();
        let events = model.scheduler.submit(request);
        Self { events, prompt, progress: Mutex::default(), conversation: Mutex::new(conversation) }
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
                StreamEvent::Token { id, logprobs } => {
                    piece.tokens.push(id);
                    if let Some(logprobs) = logprobs {
                        let top = logprobs.top.iter().map(|&(token, logprob)| (token, widen(logprob)));
                        piece.logprobs.push((id, widen(logprobs.chosen), top.collect()));
                    }
                }
                StreamEvent::Text(text) => return Ok(Some(Piece { text, ..mem::take(piece) })),
                StreamEvent::Reasoning(reasoning) => {
                    return Ok(Some(Piece { reasoning, ..mem::take(piece) }));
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
            let mut fields = json::completion(&completion);
            // The first token has no score.
            for (index, &token) in
                self.prompt.iter().skip(1).take(completion.prompt_logprobs.len()).enumerate()
            {
                fields["prompt_logprobs"][index]["token"] = token.into();
            }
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
