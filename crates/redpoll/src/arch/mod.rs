//! The networks, each written once over [`Backend`].
//!
//! Every network is an [`Entrance`], then [`Layer`]s that add to the residual stream, then a [`Head`].
//! Each of those is loaded on its own, so that they can be on different devices.

mod channel_mix;
mod llama;
mod loader;
mod rwkv;
mod rwkv4;
mod rwkv6;
mod rwkv7;

use redpoll_core::backend::{Backend, Input, Linear, Norm, Segment, Shifted, StateShape};
use redpoll_cpu::{Cpu, Matrix};
use redpoll_formats::{Architecture, Tensors};
use twox_hash::XxHash3_128;

pub use self::loader::Cost;
pub(crate) use self::loader::{Ledger, LoadError, Loaded, Loader};

/// The embedding, and what else a step needs before its first layer. It only looks rows up, so it
/// stays on the CPU.
pub(crate) struct Entrance {
    embedding: Matrix,
    entry: Entry,
    pub state_shape: StateShape,
    /// A flat RWKV state to start from instead of zeros.
    pub tuned_state: Option<Vec<f32>>,
}

/// What happens between the embedding and the first layer.
enum Entry {
    /// RWKV normalises the embedding.
    Norm(Norm<Cpu>),
    /// Llama works out each position's rotations, for all its layers.
    Rotations { frequencies: Vec<f32>, magnitude: f32 },
}

/// The half that mixes tokens, then the feed-forward half.
pub(crate) struct Layer<B: Backend> {
    blocks: [Box<dyn Block<B>>; 2],
    /// What it can be loaded from again, if its loader kept that.
    pub tensors: Tensors,
}

/// The last norm, and the matrix that gives logits.
pub(crate) struct Head<B: Backend> {
    norm: Norm<B>,
    matrix: B::Matrix,
    /// What it can be loaded from again, if its loader kept that.
    pub tensors: Tensors,
}

/// Half a layer: it reads the residual stream and adds to it.
trait Block<B: Backend>: Send + Sync {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>);
}

/// The rows that are being computed.
struct Step<'a, 's, B: Backend> {
    segments: &'a mut [Segment<'s, B>],
    tokens: &'a [u32],
}

/// The activations of a step.
pub(crate) struct Scratch<B: Backend> {
    /// The residual stream.
    x: B::Buffer,
    /// RWKV's embeddings before their norm, or Llama's rotations. Lasts the whole step.
    entry: B::Buffer,
    /// RWKV-7's values in the first layer. Lasts the whole step.
    first_value: B::Buffer,
    shifted: Shifted<B>,
    /// Free for each block to use.
    buffers: [B::Buffer; 16],
}

impl<B: Backend> Default for Scratch<B> {
    fn default() -> Self {
        let [x, entry, first_value] = Default::default();
        Self { x, entry, first_value, shifted: Shifted::default(), buffers: Default::default() }
    }
}

/// A hash of the settings that change results.
pub(crate) fn settings_hash(architecture: &Architecture) -> u128 {
    let numbers = match architecture {
        Architecture::Rwkv(config) => vec![config.heads as f32, config.group_norm_eps],
        Architecture::Decoder(config) => config.result_settings(),
        Architecture::Encoder(config) => vec![config.heads as f32, config.norm_eps],
    };
    XxHash3_128::oneshot(&numbers.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>())
}

impl Entrance {
    pub fn load(
        loader: &mut Loader<'_, Cpu>,
        architecture: &Architecture,
        exact_cache: bool,
    ) -> Loaded<Self> {
        let entrance = match architecture {
            Architecture::Rwkv(config) => rwkv::entrance(loader, config),
            other => llama::entrance(loader, &llama::LlamaConfig::of(other)?, exact_cache),
        };
        loader.take_kept();
        entrance
    }

    /// Starts the residual stream in `scratch`.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        segments: &[Segment<'_, Cpu>],
        tokens: &[u32],
        scratch: &mut Scratch<Cpu>,
    ) {
        match &self.entry {
            Entry::Norm(norm) => {
                cpu.embed(&self.embedding, tokens, &mut scratch.entry);
                cpu.norm(&scratch.entry, norm, &mut scratch.x);
            }
            Entry::Rotations { frequencies, magnitude } => {
                cpu.embed(&self.embedding, tokens, &mut scratch.x);
                redpoll_cpu::rotations(segments, frequencies, *magnitude, &mut scratch.entry);
            }
        }
    }
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &mut Loader<'_, B>, architecture: &Architecture, index: usize) -> Loaded<Self> {
        let blocks = match architecture {
            Architecture::Rwkv(config) => rwkv::layer(loader, config, index)?,
            other => llama::layer(loader, &llama::LlamaConfig::of(other)?, index)?,
        };
        Ok(Self { blocks, tensors: loader.take_kept() })
    }

    /// Advances its part of the segments' states over `tokens`.
    pub fn run(
        &self,
        backend: &mut B,
        segments: &mut [Segment<'_, B>],
        tokens: &[u32],
        scratch: &mut Scratch<B>,
    ) {
        let mut step = Step { segments, tokens };
        self.blocks.iter().for_each(|block| block.run(backend, &mut step, scratch));
    }
}

impl Head<Cpu> {
    /// As [`Head::load`], but a head that is tied to the embedding shares its memory.
    pub fn load_beside(
        loader: &mut Loader<'_, Cpu>,
        architecture: &Architecture,
        entrance: &Entrance,
    ) -> Loaded<Self> {
        Self::load_with(loader, architecture, Some(entrance.embedding.clone()))
    }
}

impl<B: Backend> Head<B> {
    #[cfg(feature = "gpu")]
    pub fn load(loader: &mut Loader<'_, B>, architecture: &Architecture) -> Loaded<Self> {
        Self::load_with(loader, architecture, None)
    }

    fn load_with(
        loader: &mut Loader<'_, B>,
        architecture: &Architecture,
        embedding: Option<B::Matrix>,
    ) -> Loaded<Self> {
        let (norm, matrix) = match architecture {
            Architecture::Rwkv(config) => rwkv::head(loader.at(""), config)?,
            other => llama::head(loader.at(""), &llama::LlamaConfig::of(other)?, embedding)?,
        };
        Ok(Self { norm, matrix, tensors: loader.take_kept() })
    }

    /// The normalised final hidden state of some `rows` of the residual stream, or their logits.
    pub fn run<'a>(
        &self,
        backend: &mut B,
        rows: &[u32],
        wants_logits: bool,
        scratch: &'a mut Scratch<B>,
    ) -> &'a B::Buffer {
        let [hidden, logits, ..] = &mut scratch.buffers;
        backend.gather(&scratch.x, rows, logits);
        backend.norm(logits, &self.norm, hidden);
        if !wants_logits {
            return hidden;
        }
        backend.linear(&mut [Linear::store(&self.matrix, Input::Plain(hidden), logits)]);
        logits
    }
}

/// Crossing between devices.
#[cfg(feature = "gpu")]
impl<B: Backend> Scratch<B> {
    /// Copies all that later layers read from earlier ones.
    pub fn take_over(&mut self, backend: &mut B, from: &Scratch<Cpu>) {
        for (from, to) in [
            (&from.x, &mut self.x),
            (&from.entry, &mut self.entry),
            (&from.first_value, &mut self.first_value),
        ] {
            if !from.values().is_empty() {
                backend.write(from.values(), from.width(), to);
            }
        }
    }

    /// Makes some `rows` of the residual stream the whole of that in `to`.
    pub fn hand_back(
        &mut self,
        backend: &mut B,
        rows: &[u32],
        to: &mut Scratch<Cpu>,
    ) -> Result<(), redpoll_core::backend::BackendError> {
        let gathered = &mut self.buffers[0];
        backend.gather(&self.x, rows, gathered);
        let width = to.x.width();
        backend.read(gathered, to.x.reshape(rows.len(), width))
    }
}
