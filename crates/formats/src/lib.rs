//! Turns every model container into one canonical checkpoint.
//!
//! A container's module finds its named byte ranges. `rwkv`, `decoder` and `encoder` then bring them to the
//! names and forms that [`Checkpoint::tensors`] describes, through lazy transforms.

mod adapter;
pub mod balance;
mod checkpoint;
mod config;
mod convert;
mod decoder;
mod detect;
mod encoder;
mod error;
pub mod ggmf;
pub mod gguf;
mod llama2c;
mod names;
mod os;
mod output;
mod pytorch;
mod rope;
mod rwkv;
mod safetensors;
mod settings;
mod source;
mod summary;
mod tensor;
mod transform;
mod transformers;

pub use adapter::read_tuned_state;
pub use checkpoint::{Checkpoint, Format};
pub use config::{Architecture, RwkvConfig, RwkvVersion};
pub use decoder::{
    AttentionConfig, DecoderConfig, DeltaNetConfig, ExpertsConfig, Family, FeedForward, GateActivation,
    LayerConfig, Mixer, ShortConvConfig,
};
pub use encoder::{EncoderConfig, Readout};
pub use error::{Error, ErrorKind};
pub use gguf::metadata::{Array, Metadata, Value};
pub use output::{Progress, check_writable};
pub use rope::{Rope, Stretch};
pub use summary::Summary;
pub use tensor::{Tensor, TensorBytes, Tensors};
pub use transformers::check_config;
