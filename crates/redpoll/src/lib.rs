//! Runs RWKV (v4 to v7) and Llama language models.
//!
//! A [`Model`] is immutable weights, cheap to clone and share. A [`State`] is what one sequence
//! remembers. A [`Runner`] has threads and scratch memory, and advances any number of states at once.
//!
//! On a CPU, a sequence's logits are the same bits whatever the number of threads, the way its
//! tokens are split between calls, and the other sequences in a call.
#![forbid(unsafe_code)]

mod arch;
mod error;
#[doc(hidden)]
pub mod internal;
mod model;
mod options;
mod quantizing;
mod runner;
mod state;

pub use error::{Error, ErrorKind, Result};
pub use model::{Model, ModelInfo};
pub use options::LoadOptions;
pub use redpoll_core::DType;
pub use runner::{Output, Outputs, Runner, Segment};
pub use state::State;
