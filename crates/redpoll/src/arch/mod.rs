//! The networks, each written once over [`Backend`].
//!
//! Every network is an embedding, a list of [`Block`]s that add to the residual stream, a norm and
//! a head.

mod channel_mix;
mod llama;
mod loader;
mod rwkv;
mod rwkv4;
mod rwkv6;
mod rwkv7;

use redpoll_core::backend::{Backend, Input, Linear, Norm, Segment, Shifted, StateShape};
use redpoll_formats::{Architecture, Checkpoint, LlamaConfig};
use twox_hash::XxHash3_128;

pub use self::loader::Cost;
pub(crate) use self::loader::LoadError;
use self::loader::{Loaded, Loader};

/// A model's weights on one back end.
pub(crate) struct Network<B: Backend> {
    embedding: B::Matrix,
    entry: Entry<B>,
    blocks: Vec<Box<dyn Block<B>>>,
    norm: Norm<B>,
    /// `None` where the embedding serves as the head.
    head: Option<B::Matrix>,
    pub state_shape: StateShape,
    /// A flat RWKV state to start from instead of zeros.
    pub tuned_state: Option<Vec<f32>>,
    pub cost: Cost,
    /// A hash of the tensors as they were loaded, and of the settings that change results. Saved
    /// states carry it, so its definition must never change.
    pub fingerprint: u128,
}

/// What happens between the embedding and the first block.
enum Entry<B: Backend> {
    /// RWKV normalises the embedding.
    Norm(Norm<B>),
    /// Llama works out each position's rotations, for all its layers.
    Rotations { frequencies: B::Vector, magnitude: f32 },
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

fn settings_hash(architecture: &Architecture) -> u128 {
    let numbers = match architecture {
        Architecture::Rwkv(config) => vec![config.heads as f32, config.group_norm_eps],
        Architecture::Llama(LlamaConfig { head_size, norm_eps, rope, .. }) => [
            &[*head_size as f32, *norm_eps, rope.base, rope.magnitude],
            rope.divisors.as_deref().unwrap_or(&[]),
        ]
        .concat(),
    };
    XxHash3_128::oneshot(&numbers.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>())
}

impl<B: Backend> Network<B> {
    /// Checks every tensor's shape and copies it to `backend`. A tensor left over is an error.
    pub fn load(backend: &mut B, checkpoint: &Checkpoint, exact_cache: bool) -> Loaded<Self> {
        Self::load_with(Loader::new(backend, &checkpoint.tensors), checkpoint, exact_cache)
    }

    /// Fails where [`Network::load`] would for a tensor's name or shape, without reading any matrix.
    pub fn check(backend: &mut B, checkpoint: &Checkpoint) -> Loaded<()> {
        let mut loader = Loader::new(backend, &checkpoint.tensors);
        loader.skips_matrices = true;
        Self::load_with(loader, checkpoint, false).map(drop)
    }

    fn load_with(mut loader: Loader<'_, B>, checkpoint: &Checkpoint, exact_cache: bool) -> Loaded<Self> {
        let network = match &checkpoint.architecture {
            Architecture::Rwkv(config) => rwkv::load(&mut loader, config)?,
            Architecture::Llama(config) => llama::load(&mut loader, config, exact_cache)?,
        };
        let (cost, tensors_hash) = loader.finish()?;
        Ok(Self { cost, fingerprint: tensors_hash ^ settings_hash(&checkpoint.architecture), ..network })
    }

    /// Advances the segments' states over `tokens`, and leaves the residual stream in `scratch`.
    pub fn run_layers(
        &self,
        backend: &mut B,
        segments: &mut [Segment<'_, B>],
        tokens: &[u32],
        scratch: &mut Scratch<B>,
    ) {
        match &self.entry {
            Entry::Norm(norm) => {
                backend.embed(&self.embedding, tokens, &mut scratch.entry);
                backend.norm(&scratch.entry, norm, &mut scratch.x);
            }
            Entry::Rotations { frequencies, magnitude } => {
                backend.embed(&self.embedding, tokens, &mut scratch.x);
                backend.rotations(segments, frequencies, *magnitude, &mut scratch.entry);
            }
        }
        let mut step = Step { segments, tokens };
        for block in &self.blocks {
            block.run(backend, &mut step, scratch);
        }
    }

    /// The normalised final hidden state of some `rows` of the last step.
    pub fn hidden<'a>(&self, backend: &mut B, rows: &[u32], scratch: &'a mut Scratch<B>) -> &'a B::Buffer {
        let [hidden, gathered, ..] = &mut scratch.buffers;
        backend.gather(&scratch.x, rows, gathered);
        backend.norm(gathered, &self.norm, hidden);
        hidden
    }

    /// The logits of some `rows` of the last step.
    pub fn logits<'a>(&self, backend: &mut B, rows: &[u32], scratch: &'a mut Scratch<B>) -> &'a B::Buffer {
        self.hidden(backend, rows, scratch);
        let [hidden, logits, ..] = &mut scratch.buffers;
        backend.linear(&mut [Linear::store(
            self.head.as_ref().unwrap_or(&self.embedding),
            Input::Plain(hidden),
            logits,
        )]);
        logits
    }
}
