//! Runs RWKV (v4 to v7) and Llama language models.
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
//! A [`Model`] is immutable weights, cheap to clone and share. A [`Scheduler`] streams any number of
//! [`Request`]s in one batch, a [`Conversation`] keeps its turns, and [`Runner::embed`] gives vectors.
//!
//! Below those, a [`State`] is what one sequence remembers, and a [`Runner`] has the threads and
//! scratch memory to advance any number of states at once.
//!
//! On a CPU, a sequence's logits are the same bits whatever the number of threads, the way its
//! tokens are split between calls, and the other sequences in a call.
#![forbid(unsafe_code)]

mod arch;
mod conversation;
mod convert;
mod embedding;
mod error;
mod generate;
mod grammar;
mod hub;
#[doc(hidden)]
pub mod internal;
mod language;
mod model;
mod network;
mod offload;
mod options;
mod perplexity;
mod quantizing;
mod random_model;
mod runner;
mod sampler;
mod state;
mod tokenizer;

pub use conversation::Conversation;
pub use embedding::Pooling;
pub use error::{Error, ErrorKind, Result};
pub use generate::{
    Completion, Event, FinishReason, GenerateOptions, Logprobs, Prompt, Request, RequestId, Scheduler, Token,
    ToolChoice,
};
pub use model::{Model, ModelInfo};
pub use options::LoadOptions;
pub use redpoll_core::DType;
pub use redpoll_hub::{Progress as DownloadProgress, Stage as DownloadStage};
pub use redpoll_text::{Message, Role, RoleNames, Tool, ToolCall};
pub use runner::{Output, Outputs, Runner, Segment};
pub use state::{CacheOptions, State};
pub use tokenizer::Tokenizer;
