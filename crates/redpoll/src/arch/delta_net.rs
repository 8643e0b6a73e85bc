//! Gated DeltaNet, Qwen3.5's mixer: a short convolution, then the gated delta rule.

use redpoll_core::backend::{Activation, Backend, Convolution, GatedDelta, Input, Linear, Norm};
use redpoll_formats::DeltaNetConfig;

use super::{
    Block, Scratch, Step,
    decoder::{Affine, Exit, Place, taps},
    loader::{Loaded, Loader},
};

pub(super) struct DeltaNet<B: Backend> {
    layer: usize,
    key_heads: usize,
    norm: Norm<B>,
    qkv: Affine<B>,
    gate: Affine<B>,
    rate: Affine<B>,
    time_step: B::Matrix,
    time_step_bias: B::Vector,
    taps: B::Vector,
    decay: B::Vector,
    head_norm: Norm<B>,
    output: Exit<B>,
}

impl<B: Backend> DeltaNet<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: DeltaNetConfig,
        place: Place,
        norm: Norm<B>,
    ) -> Loaded<Self> {
        let width = place.width;
        let heads = config.value_heads;
        Ok(Self {
            layer: place.layer,
            key_heads: config.key_heads,
            norm,
            qkv: Affine::load(loader, "linear_attn.in_proj_qkv", [config.channels(), width])?,
            gate: Affine::load(loader, "linear_attn.in_proj_z", [config.value_width(), width])?,
            rate: Affine::load(loader, "linear_attn.in_proj_b", [heads, width])?,
            time_step: loader.matrix("linear_attn.in_proj_a.weight", [heads, width])?,
            time_step_bias: loader.vector("linear_attn.dt_bias", heads)?,
            taps: taps(loader, "linear_attn.taps", [config.channels(), config.taps])?,
            decay: loader.vector("linear_attn.decay", heads)?,
            head_norm: loader.rms_norm("linear_attn.norm", config.value_size, place.norm_eps)?,
            output: Exit::of_mixer(loader, "linear_attn.out_proj", config.value_width(), place)?,
        })
    }
}

impl<B: Backend> Block<B> for DeltaNet<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        let Scratch { x, normed, u, qkv, g, a: beta, w: time_step, y, branch, .. } = scratch;
        let layer = self.layer;
        backend.norm(x, &self.norm, normed);
        backend.linear(&mut [
            self.qkv.store(normed, u),
            self.gate.store(normed, g).then(Activation::Silu),
            self.rate.store(normed, beta).then(Activation::Sigmoid),
            Linear::store(&self.time_step, Input::Plain(normed), time_step).bias(&self.time_step_bias),
        ]);
        let op = Convolution { layer, x: &*u, times: None, taps: &self.taps, activation: Activation::Silu };
        backend.convolve(step.segments, op, qkv);
        let op = GatedDelta {
            layer,
            qkv,
            key_heads: self.key_heads,
            rate: beta,
            time_step,
            decay: &self.decay,
            norm: &self.head_norm,
        };
        backend.gated_delta(step.segments, op, y);
        self.output.add(backend, Input::Product(y, g), branch, x);
    }
}
