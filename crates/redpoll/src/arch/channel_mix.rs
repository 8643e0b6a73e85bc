//! The feed-forward half of an RWKV layer: `σ(R x) · V relu(K x)²`. Version 7 has no `R`.

use redpoll_core::backend::{Activation, Backend, Input, Linear, Norm, Sublayer};
use redpoll_formats::{RwkvConfig, RwkvVersion};

use super::{
    Block, Scratch, Step,
    loader::{Loaded, Loader},
    rwkv::{Intake, LowRank, embedding_norm, shares},
};

pub(super) struct ChannelMix<B: Backend> {
    intake: Intake<B>,
    key_share: B::Vector,
    key: B::Matrix,
    value: B::Matrix,
    gate: Gate<B>,
}

enum Gate<B: Backend> {
    None,
    /// Before version 7: its share of the token shift, and `R`.
    Receptance(B::Vector, B::Matrix),
    DeepEmbed(DeepEmbed<B>),
}

/// Version 7a multiplies the squared activations by `up · (down x · E) + bias`, where the square
/// matrix `E` is the token's row of `table` plus a projection of its normalised embedding.
struct DeepEmbed<B: Backend> {
    embedding_norm: Norm<B>,
    table: B::Matrix,
    from_embedding: B::Matrix,
    matrices: LowRank<B>,
    bias: B::Vector,
}

impl<B: Backend> ChannelMix<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &RwkvConfig, layer: usize) -> Loaded<Self> {
        let (width, prefix) = (config.width, format!("blocks.{layer}.ffn."));
        let intake = Intake::load(loader, layer, Sublayer::ChannelMix, width)?;
        let hidden = loader.at(&prefix).rows("key.weight")?;
        let [key_share] = shares(loader, config, ['k'])?;
        let key = loader.matrix("key.weight", [hidden, width])?;
        let gate = if config.version != RwkvVersion::V7 {
            let [share] = shares(loader, config, ['r'])?;
            Gate::Receptance(share, loader.matrix("receptance.weight", [width, width])?)
        } else if loader.has("s_emb.weight") {
            let square = loader.rows("s1")?.saturating_pow(2);
            Gate::DeepEmbed(DeepEmbed {
                table: loader.table("s_emb.weight", [config.vocab, square])?,
                from_embedding: loader.matrix("s_emb_x.weight", [square, width])?,
                matrices: LowRank::load(loader, "s", width, hidden)?,
                bias: loader.vector("s0", hidden)?,
                embedding_norm: embedding_norm(loader, width)?,
            })
        } else {
            Gate::None
        };
        let value = loader.at(&prefix).matrix_after_relu("value.weight", [width, hidden])?;
        Ok(Self { intake, key_share, key, value, gate })
    }
}

impl<B: Backend> Block<B> for ChannelMix<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        self.intake.run(backend, step.segments, scratch);
        let Scratch { x: residual, embedded, normed, shifted: x, k, g: gate, low_rank, .. } = scratch;
        let key = Linear::store(&self.key, x.mix(&self.key_share), k).then(Activation::ReluSquared);
        let value = match &self.gate {
            Gate::None => {
                backend.linear(&mut [key]);
                Linear::add(&self.value, Input::Plain(k), residual)
            }
            Gate::Receptance(share, receptance) => {
                backend.linear(&mut [
                    key,
                    Linear::store(receptance, x.mix(share), gate).then(Activation::Sigmoid),
                ]);
                Linear::add(&self.value, Input::Plain(k), residual).gate(&*gate)
            }
            Gate::DeepEmbed(deep) => {
                let [low, mixed, square, ..] = low_rank;
                backend.norm(embedded, &deep.embedding_norm, normed);
                backend.embed(&deep.table, step.tokens, square);
                backend.linear(&mut [
                    key,
                    Linear::add(&deep.from_embedding, Input::Plain(normed), square),
                    Linear::store(&deep.matrices.down, Input::Plain(&x.current), low),
                ]);
                backend.row_products(low, square, mixed);
                backend.linear(&mut [
                    Linear::store(&deep.matrices.up, Input::Plain(mixed), gate).bias(&deep.bias)
                ]);
                Linear::add(&self.value, Input::Product(k, gate), residual)
            }
        };
        backend.linear(&mut [value]);
    }
}
