//! Turns every model container into one canonical checkpoint.
//!
//! A container's module finds its named byte ranges. `rwkv` and `llama` then bring them to the
//! names and forms that [`Checkpoint::tensors`] describes, through lazy transforms.

mod adapter;
mod checkpoint;
mod config;
mod convert;
mod detect;
mod error;
pub mod ggmf;
pub mod gguf;
mod llama;
mod llama2c;
mod os;
mod output;
mod pytorch;
mod rope;
mod rwkv;
mod safetensors;
mod settings;
mod source;
mod tensor;
mod transform;
mod transformers;

pub use adapter::read_tuned_state;
pub use checkpoint::{Checkpoint, Format};
pub use config::{Architecture, LlamaConfig, Rope, RwkvConfig, RwkvVersion};
pub use error::{Error, ErrorKind};
pub use gguf::metadata::{Array, Metadata, Value};
pub use output::Progress;
pub use tensor::{Tensor, TensorBytes, Tensors};
