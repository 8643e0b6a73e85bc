//! Runs RWKV (v4 to v7), Llama and their relatives.
//!
//! ```
//! use redpoll::{GenerateOptions, LoadOptions, Message, Model};
//!
//! let name = "HuggingFaceTB/SmolLM2-135M-Instruct";
//! # let name = &redpoll_testkit::LlamaSpec::default().build().folder();
//! let model = Model::load(name, &LoadOptions::default())?;
//! let reply = model.generate(Message::user("What is the capital of France?"), &GenerateOptions::default())?;
//! println!("{}", reply.text);
//! # Ok::<(), redpoll::Error>(())
//! ```
//!
//! A [`Model`] is immutable weights, cheap to clone and share. An [`Engine`] streams the [`Request`]s of
//! any number of threads in one batch, within a limit on memory, and a [`Conversation`] keeps its turns.
//!
//! Below those, a [`Scheduler`] is the batch for a caller that runs the steps itself. A [`State`] is what one
//! sequence remembers, and a [`Runner`] has the threads and scratch memory to advance any number of states at once.
//!
//! On a CPU, a sequence's logits are the same bits whatever the number of threads, the way its
//! tokens are split between calls, and the other sequences in a call.
#![forbid(unsafe_code)]

mod arch;
pub mod bench;
mod budget;
mod cache;
mod calibration;
pub mod compat;
mod conversation;
mod convert;
mod embedding;
mod encoder;
mod engine;
mod error;
mod generate;
mod grammar;
mod hub;
mod json;
mod language;
mod loading;
mod model;
mod network;
mod offload;
mod options;
mod os;
mod perplexity;
mod quantizing;
mod random_model;
mod runner;
mod sampler;
mod state;
pub mod store;
mod tokenizer;
mod transcript;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use budget::Reservation;
pub use cache::CacheOptions;
pub use conversation::Conversation;
pub use convert::{Converted, convert};
pub use embedding::{Embedder, Pooling, Reranker};
pub use encoder::ModelKind;
pub use engine::{Engine, EngineOptions, EngineStats, Stream, StreamEvent, Task};
pub use error::{Error, ErrorKind, Result};
pub use generate::{
    Completion, Event, FinishReason, GenerateOptions, Logprobs, Prompt, Request, RequestId, Scheduler, Token,
    ToolChoice,
};
pub use json::{Setting, SettingKind};
pub use model::{Model, ModelInfo};
pub use offload::{Adapter, adapters};
pub use options::LoadOptions;
pub use perplexity::{Comparison, Judgement, judge as perplexity};
pub use redpoll_core::DType;
pub use redpoll_hub::{Progress as DownloadProgress, Stage as DownloadStage};
pub use redpoll_text::{Message, Role, RoleNames, Tool, ToolCall};
pub use runner::{Output, Outputs, Runner, Segment};
pub use state::State;
pub use tokenizer::Tokenizer;
pub use transcript::Transcript;

/// Locks a mutex whether or not a panic has poisoned it. The engine reports the panic as an error, and no
/// lock here guards data that one could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
