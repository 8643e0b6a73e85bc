//! What the test suites share: generated models, and plain `f64` references to judge the engine by.
//!
//! Nothing here uses the engine's readers or kernels, so a fault in those cannot hide on both sides
//! of a comparison. Every function panics on failure, as a test would.
//!
//! ```
//! use redpoll_core::DType;
//! use redpoll_testkit::{Rng, Rwkv, RwkvSpec, Version, mean_kl};
//!
//! let model = RwkvSpec { dtype: DType::Q4_0, head_size: 8, ..RwkvSpec::new(Version::V7) }.build();
//! let file = model.file(); // A ggmf file for the engine to open, deleted when dropped.
//! let tokens = Rng::new(1).tokens(20, 256);
//! let exact = Rwkv::read(&file).run(&tokens);
//! let rounded = model.with_8_bit_activations().run(&tokens);
//! assert!(mean_kl(&exact.logits, &rounded.logits) < 1e-3);
//! ```

mod blocks;
mod llama;
mod math;
mod measures;
mod output;
mod prerequisites;
mod recorded;
mod rng;
mod rwkv;
mod safetensors;
mod tensor;

pub use blocks::write_random_block;
pub use llama::{Llama, LlamaSpec, RopeScaling};
pub use measures::{argmax, kl, mean_kl, relative_error};
pub use output::Output;
pub use prerequisites::{downloads_allowed, fixtures, skip, smollm2};
pub use recorded::Recorded;
pub use rng::Rng;
pub use rwkv::{Rwkv, RwkvSpec, Version};
pub use safetensors::write as write_safetensors;
pub use tensor::{Tensor, Tensors};
