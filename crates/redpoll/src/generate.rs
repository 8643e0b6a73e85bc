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

pub use self::{
    events::{Completion, Event, FinishReason, Logprobs, Token},
    options::{GenerateOptions, ToolChoice},
    request::{Prompt, Request},
    scheduler::{RequestId, Scheduler},
};
pub(crate) use self::{
    lane::Snapshot, options::Negative, scheduler::SHARED_STEP_ROWS, speculation::check_draft,
};
