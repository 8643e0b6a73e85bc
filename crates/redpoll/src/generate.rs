//! Text generation. A [`Request`] is a checked and tokenized prompt, a [`Scheduler`] runs many at
//! once, and each comes back as [`Event`]s that end in a [`Completion`].

mod events;
mod gate;
mod guide;
mod lane;
mod memory;
mod options;
mod queue;
mod reply;
mod request;
mod scanner;
mod scheduler;
mod sequence;
mod speculation;

use std::ops::ControlFlow;

pub use self::{
    events::{Completion, Event, FinishReason, Logprobs, Token},
    options::{GenerateOptions, ToolChoice},
    request::{Prompt, Request},
    scheduler::{RequestId, Scheduler},
};
pub(crate) use self::{
    lane::Snapshot, options::Negative, scheduler::SHARED_STEP_ROWS, speculation::check_draft,
};
use crate::{Model, Result};

impl Model {
    /// Continues a text, or replies to messages. To stream, or to run many prompts, use a [`Scheduler`].
    pub fn generate(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Completion> {
        let request = Request::new(self, prompt, options)?;
        Scheduler::new(self, self.0.threads).run(request, |_| ControlFlow::Continue(()))
    }
}
