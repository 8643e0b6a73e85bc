//! A request's choices while the engine runs them: their events as deltas, their counts, and their log.

mod delta;
mod usage;

use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use redpoll::{Completion, ErrorKind, FinishReason, Reservation, Stream, StreamEvent};

pub use self::{
    delta::{CallDelta, Delta, Piece, ScoredToken},
    usage::{Timings, Usage},
};
use crate::{
    app::{App, Place},
    error::{ApiError, Result},
    incoming::Ticket,
};

/// A reply's reservation changes by at least this much, so that few tokens have to ask the engine.
const MEMORY_STEP: usize = 16 << 10;

/// Dropping it cancels the choices that have not ended.
pub struct Generation {
    pub app: Arc<App>,
    pub ticket: Ticket,
    pub usage: Usage,
    choices: Vec<Choice>,
    /// The choice that is asked first for the next delta, so that all get their turn.
    cursor: usize,
    is_streamed: bool,
    memory: Reservation,
    /// What the dialect may keep of the request, such as a prompt to echo.
    kept_bytes: usize,
    /// What the events that the client does not have yet take as JSON.
    unsent_bytes: usize,
    /// Blames a failure on the right field.
    blame: fn(redpoll::Error) -> ApiError,
}

pub struct Choice {
    /// It is kept after its end, since the engine counts the reply's memory until it is dropped.
    stream: Stream,
    /// Present until the choice has ended.
    place: Option<Place>,
    delta: Delta,
    /// An event that was taken from the stream, but belongs to the next delta.
    ahead: Option<StreamEvent>,
    tokens: usize,
    first_token: Option<Instant>,
}

impl Choice {
    /// Fails if the engine has refused it already, so that even a stream gets a status for that.
    pub fn new(index: usize, stream: Stream, place: Place) -> redpoll::Result<Self> {
        let ahead = match stream.try_next() {
            Some(StreamEvent::Finished(Err(error))) if error.kind() == ErrorKind::OutOfMemory => {
                return Err(error);
            }
            first => first,
        };
        Ok(Self { stream, place: Some(place), delta: Delta::new(index), ahead, tokens: 0, first_token: None })
    }
}

/// What a [`Generation`] starts with, besides its choices.
pub struct Plan {
    pub app: Arc<App>,
    pub ticket: Ticket,
    pub usage: Usage,
    pub is_streamed: bool,
    pub memory: Reservation,
    pub kept_bytes: usize,
    pub blame: fn(redpoll::Error) -> ApiError,
}

impl Generation {
    pub fn new(plan: Plan, choices: Vec<Choice>) -> Self {
        let Plan { app, ticket, usage, is_streamed, memory, kept_bytes, blame } = plan;
        Self {
            app,
            ticket,
            usage,
            choices,
            cursor: 0,
            is_streamed,
            memory,
            kept_bytes,
            unsent_bytes: 0,
            blame,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.place.is_none())
    }

    /// Waits for a token of any choice, or if the reply is not streamed, for a whole choice. Fails if a
    /// choice has. Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<Delta> {
        poll_fn(|context| {
            for _ in 0..self.choices.len() {
                let index = self.cursor;
                self.cursor = (index + 1) % self.choices.len();
                if self.choices[index].place.is_some() && self.gather(index, context)? {
                    return Poll::Ready(Ok(mem::replace(&mut self.choices[index].delta, Delta::new(index))));
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Tells it that the deltas so far have been written, and how much of that the client has yet to take.
    pub fn mark_written(&mut self, unread_bytes: usize) {
        self.unsent_bytes = unread_bytes;
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// Hands over the memory that was reserved for the reply's JSON.
    pub fn take_memory(&mut self) -> Result<Reservation> {
        Ok(mem::replace(&mut self.memory, self.app.engine.reserve(0)?))
    }

    /// Adds the events that are ready to a choice's delta, and says whether that should be sent.
    fn gather(&mut self, index: usize, context: &mut Context<'_>) -> Result<bool> {
        loop {
            let choice = &mut self.choices[index];
            let event = match choice.ahead.take() {
                Some(event) => event,
                None => match choice.stream.poll_next(context) {
                    Poll::Ready(event) => event.ok_or_else(ApiError::lost)?,
                    Poll::Pending => return Ok(self.is_streamed && choice.delta.has_output()),
                },
            };
            match event {
                // What came before a failure is sent first, however late it is read.
                StreamEvent::Finished(Err(_)) if self.is_streamed && choice.delta.has_output() => {
                    choice.ahead = Some(event);
                    return Ok(true);
                }
                StreamEvent::Finished(result) => {
                    self.finish(index, result.as_deref().ok());
                    self.choices[index].delta.end = Some(result.map_err(self.blame)?);
                    return Ok(true);
                }
                StreamEvent::Token { .. } if self.is_streamed && choice.delta.has_token => {
                    choice.ahead = Some(event);
                    return Ok(true);
                }
                event => self.add(index, event)?,
            }
        }
    }

    fn add(&mut self, index: usize, event: StreamEvent) -> Result<()> {
        let choice = &mut self.choices[index];
        match event {
            StreamEvent::Token { .. } => {
                if choice.first_token.is_none() {
                    choice.first_token = Some(Instant::now());
                    self.app.metrics.time_to_first_token.observe(self.ticket.arrived.elapsed().as_secs_f64());
                }
                choice.tokens += 1;
                self.usage.completion_tokens += 1;
            }
            StreamEvent::Reasoning(_) => self.usage.reasoning_tokens = choice.tokens,
            _ => {}
        }
        self.unsent_bytes += choice.delta.add(event);
        let needed = (self.kept_bytes + self.unsent_bytes).next_multiple_of(MEMORY_STEP);
        if needed as u64 != self.memory.bytes() {
            self.app.hold_reply(&mut self.memory, needed)?;
        }
        Ok(())
    }

    /// Frees a choice's place, counts it and logs it. One that failed has no `completion`.
    fn finish(&mut self, index: usize, completion: Option<&Completion>) {
        let Some(completion) = completion else { return self.end(index, "error", 0) };
        self.usage.add(index, completion, self.choices[index].first_token);
        if self.usage.counts_prompt(index) {
            let metrics = &self.app.metrics;
            metrics.prompts.inc();
            metrics.prompt_tokens.inc_by(completion.prompt_tokens as u64);
            metrics.cache_hits.inc_by(u64::from(completion.cached_tokens > 0));
            metrics.cached_tokens.inc_by(completion.cached_tokens as u64);
        }
        self.end(index, completion.finish_reason.as_str(), completion.cached_tokens);
    }

    fn end(&mut self, index: usize, reason: &'static str, cached_tokens: usize) {
        let choice = &mut self.choices[index];
        choice.place = None;
        self.app.metrics.finished.get_or_create(&[("reason", reason)]).inc();
        tracing::info!(
            request = self.ticket.id,
            route = self.ticket.route,
            reason,
            ms = self.ticket.arrived.elapsed().as_millis() as u64,
            prompt_tokens = self.usage.prompt_len(index),
            cached_tokens,
            generated_tokens = choice.tokens,
            "finished"
        );
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        for index in 0..self.choices.len() {
            if self.choices[index].place.is_some() {
                self.end(index, FinishReason::Cancelled.as_str(), 0);
            }
        }
    }
}
