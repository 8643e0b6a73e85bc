//! The networks, each written once over [`Backend`].
//!
//! Every network is an [`Entrance`], then [`Layer`]s that add to the residual stream, then a [`Head`].
//! Each of those is loaded on its own, so that they can be on different devices. A [`Blueprint`] says
//! what they are, and is all that the rest of the crate knows of a model's family.

mod attention;
mod blueprint;
mod channel_mix;
mod decoder;
mod delta_net;
mod feed_forward;
mod loader;
mod rwkv;
mod rwkv4;
mod rwkv6;
mod rwkv7;
mod scratch;
mod short_conv;
#[cfg(test)]
mod tests;

use redpoll_core::backend::{Backend, Input, Linear, Norm, Segment};
use redpoll_cpu::{Cpu, Matrix, Sizer};
use redpoll_formats::Tensors;

use self::blueprint::{Ends, LayerPlan};
pub use self::loader::Cost;
pub(crate) use self::{
    blueprint::{Blueprint, Habits},
    loader::{Ledger, LoadError, Loaded, Loader},
    scratch::{HEAD_ROWS, STEP_ROWS, Scratch, ScratchSizes},
};

/// The embedding, and what else a step needs before its first layer. It only looks rows up, so it
/// stays on the CPU.
pub(crate) struct Entrance<B: Backend = Cpu> {
    pub embedding: B::Matrix,
    /// RWKV normalises the embedding.
    norm: Option<Norm<B>>,
    /// Gemma multiplies it.
    scale: f32,
    /// Each position's rotations are worked out once, for all the layers that use them.
    ropes: Vec<attention::Rotary>,
}

/// The half that mixes tokens, then the half that takes each token alone.
pub(crate) struct Layer<B: Backend> {
    mixer: Box<dyn Block<B>>,
    feed_forward: Box<dyn Block<B>>,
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

impl<B: Backend> Entrance<B> {
    pub fn load(loader: &mut Loader<'_, B>, blueprint: &Blueprint) -> Loaded<Self> {
        let shape = [blueprint.vocab, blueprint.width];
        let (embedding, norm, scale) = match blueprint.ends {
            Ends::Rwkv => {
                let embedding = loader.at("").table("emb.weight", shape)?;
                (embedding, Some(rwkv::embedding_norm(loader, blueprint.width)?), 1.0)
            }
            Ends::Encoder => (loader.at("").table("token_emb.weight", shape)?, None, 1.0),
            Ends::Decoder { embedding_scale, .. } => {
                (loader.at("").table(decoder::EMBEDDING, shape)?, None, embedding_scale)
            }
        };
        loader.take_kept();
        Ok(Self {
            embedding,
            norm,
            scale,
            ropes: blueprint.ropes.iter().map(attention::Rotary::of).collect(),
        })
    }

    fn embed(&self, backend: &mut B, tokens: &[u32], scratch: &mut Scratch<B>) {
        match &self.norm {
            Some(norm) => {
                backend.embed(&self.embedding, tokens, &mut scratch.embedded);
                backend.norm(&scratch.embedded, norm, &mut scratch.x);
            }
            None => backend.embed(&self.embedding, tokens, &mut scratch.x),
        }
    }
}

impl Entrance {
    /// Starts the residual stream in `scratch`.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        segments: &[Segment<'_, Cpu>],
        tokens: &[u32],
        scratch: &mut Scratch<Cpu>,
    ) {
        self.embed(cpu, tokens, scratch);
        if self.scale != 1.0 {
            let width = scratch.x.width();
            scratch.x.reshape(tokens.len(), width).iter_mut().for_each(|value| *value *= self.scale);
        }
        for (rope, out) in self.ropes.iter().zip(&mut scratch.rotations) {
            redpoll_cpu::rotations(segments, &rope.frequencies, rope.magnitude, out);
        }
    }
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &mut Loader<'_, B>, blueprint: &Blueprint, index: usize) -> Loaded<Self> {
        let [mixer, feed_forward] = match &blueprint.layers[index] {
            LayerPlan::Rwkv(config) => rwkv::layer(loader, config, index)?,
            LayerPlan::Decoder { config, norm_eps } => {
                let place = decoder::Place {
                    layer: index,
                    width: blueprint.width,
                    norm_eps: *norm_eps,
                    output_norms: config.output_norms,
                };
                decoder::layer(loader, config, place)?
            }
        };
        Ok(Self { mixer, feed_forward, tensors: loader.take_kept() })
    }

    /// Advances its slot of the segments' states over `tokens`.
    pub fn run(
        &self,
        backend: &mut B,
        segments: &mut [Segment<'_, B>],
        tokens: &[u32],
        scratch: &mut Scratch<B>,
    ) {
        let mut step = Step { segments, tokens };
        self.mixer.run(backend, &mut step, scratch);
        self.feed_forward.run(backend, &mut step, scratch);
    }
}

impl Head<Cpu> {
    /// As [`Head::load`], but a head that is tied to the embedding shares its memory.
    pub fn load_beside(
        loader: &mut Loader<'_, Cpu>,
        blueprint: &Blueprint,
        entrance: &Entrance,
    ) -> Loaded<Self> {
        Self::load_with(loader, blueprint, Some(Matrix::clone(&entrance.embedding)))
    }
}

impl<B: Backend> Head<B> {
    pub fn load(loader: &mut Loader<'_, B>, blueprint: &Blueprint) -> Loaded<Self> {
        Self::load_with(loader, blueprint, None)
    }

    fn load_with(
        loader: &mut Loader<'_, B>,
        blueprint: &Blueprint,
        embedding: Option<B::Matrix>,
    ) -> Loaded<Self> {
        let shape = [blueprint.vocab, blueprint.width];
        let (norm, matrix) = match blueprint.ends {
            Ends::Rwkv => rwkv::head(loader.at(""), shape)?,
            Ends::Encoder => unreachable!("an encoder has no head"),
            Ends::Decoder { norm_eps, .. } => decoder::head(loader.at(""), shape, norm_eps, embedding)?,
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
        let Scratch { x, picked, hidden, logits, .. } = scratch;
        backend.gather(x, rows, picked);
        backend.norm(picked, &self.norm, hidden);
        if !wants_logits {
            return hidden;
        }
        backend.linear(&mut [Linear::store(&self.matrix, Input::Plain(hidden), logits)]);
        logits
    }
}

/// Checks the name and the shape of every tensor without reading any matrix, and finds out how much
/// scratch memory a step takes. A tensor left over is an error.
pub(crate) fn survey(blueprint: &Blueprint, tensors: &Tensors) -> Loaded<ScratchSizes> {
    let mut sizer = Sizer::default();
    let mut ledger = Ledger::default();
    let loader = &mut Loader::sizing(&mut sizer, tensors, &mut ledger);
    let entrance = Entrance::load(loader, blueprint)?;
    blueprint.tuned_state(loader)?;
    let head = Head::load(loader, blueprint)?;
    let layers = (0..blueprint.layer_count()).map(|index| Layer::load(loader, blueprint, index));
    let layers = layers.collect::<Loaded<Vec<_>>>()?;
    ledger.close(tensors)?;

    let mut scratch = Scratch::default();
    entrance.embed(&mut sizer, &[], &mut scratch);
    for (rope, out) in blueprint.ropes.iter().zip(&mut scratch.rotations) {
        sizer.write(&[], rope.size, out);
    }
    layers.iter().for_each(|layer| layer.run(&mut sizer, &mut [], &[], &mut scratch));
    head.run(&mut sizer, &[], true, &mut scratch);
    Ok(ScratchSizes::of(scratch, sizer))
}
