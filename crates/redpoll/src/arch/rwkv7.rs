//! The recurrent half of an RWKV-7 layer.

use redpoll_core::backend::{Activation, Backend, Input, Linear, Norm, Wkv7};
use redpoll_formats::RwkvConfig;

use super::{
    Block, Scratch, Step,
    loader::{Loaded, Loader},
    rwkv::{Intake, LowRank, Projections},
};

pub(super) struct TimeMix<B: Backend> {
    intake: Intake<B>,
    /// For r, w, k, v, a and g.
    shares: [B::Vector; 6],
    weights: Projections<B>,
    decay: Biased<B>,
    rate: Biased<B>,
    /// How much of the first layer's values to take; the first layer has none.
    first_share: Option<Biased<B>>,
    gate: LowRank<B>,
    k_k: B::Vector,
    k_a: B::Vector,
    r_k: B::Vector,
    head_norm: Norm<B>,
}

/// A low-rank projection with a bias, from `{name}0`, `{name}1` and `{name}2`.
struct Biased<B: Backend> {
    matrices: LowRank<B>,
    bias: B::Vector,
}

impl<B: Backend> Biased<B> {
    fn load(loader: &mut Loader<'_, B>, name: &str, width: usize) -> Loaded<Self> {
        let matrices = LowRank::load(loader, name, width, width)?;
        Ok(Self { matrices, bias: loader.vector(&format!("{name}0"), width)? })
    }

    fn down<'a>(&'a self, x: Input<'a, B>, hidden: &'a mut B::Buffer) -> Linear<'a, B> {
        Linear::store(&self.matrices.down, x, hidden)
    }

    fn up<'a>(&'a self, hidden: &'a B::Buffer, out: &'a mut B::Buffer) -> Linear<'a, B> {
        Linear::store(&self.matrices.up, Input::Plain(hidden), out).bias(&self.bias)
    }
}

impl<B: Backend> TimeMix<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: &RwkvConfig,
        intake: Intake<B>,
        weights: Projections<B>,
    ) -> Loaded<Self> {
        let width = config.width;
        let shares = loader.values("x_rwkvag", &[6, width])?;
        Ok(Self {
            shares: loader.vectors(|_, index| Ok(shares[index * width..][..width].to_vec()))?,
            weights,
            decay: Biased::load(loader, "w", width)?,
            rate: Biased::load(loader, "a", width)?,
            first_share: (intake.layer > 0).then(|| Biased::load(loader, "v", width)).transpose()?,
            gate: LowRank::load(loader, "g", width, width)?,
            k_k: loader.vector("k_k", width)?,
            k_a: loader.vector("k_a", width)?,
            r_k: loader.vector("r_k", width)?,
            head_norm: loader.layer_norm("ln_x", width, config.group_norm_eps)?,
            intake,
        })
    }
}

impl<B: Backend> Block<B> for TimeMix<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        self.intake.run(backend, step.segments, scratch);
        let Scratch { x, v_first, shifted, q: r, w, k, v, a, g, y, low_rank, shares: [share, ..], .. } =
            scratch;
        let [low_w, low_a, low_g, low_v, _] = low_rank;
        let [x_r, x_w, x_k, x_v, x_a, x_g] = self.shares.each_ref().map(|share| shifted.mix(share));
        let (v, first_v) = match self.first_share {
            None => (v_first, None),
            Some(_) => (v, Some(&*v_first)),
        };

        // The first layer names `rate` in the place of `first_share`, and leaves that projection out.
        let (first_share, unused) = self.first_share.as_ref().map_or((&self.rate, 1), |share| (share, 0));
        let mut group = [
            first_share.down(x_v, low_v),
            self.decay.down(x_w, low_w).then(Activation::Tanh),
            Linear::store(&self.weights.receptance, x_r, r),
            Linear::store(&self.weights.key, x_k, k),
            Linear::store(&self.weights.value, x_v, v),
            self.rate.down(x_a, low_a),
            Linear::store(&self.gate.down, x_g, low_g).then(Activation::Sigmoid),
        ];
        backend.linear(&mut group[unused..]);
        let mut group = [
            first_share.up(low_v, share).then(Activation::Sigmoid),
            self.decay.up(low_w, w).then(Activation::Decay7),
            self.rate.up(low_a, a).then(Activation::Sigmoid),
            Linear::store(&self.gate.up, Input::Plain(low_g), g),
        ];
        backend.linear(&mut group[unused..]);

        let op = Wkv7 {
            layer: self.intake.layer,
            receptance: r,
            decay: w,
            key: k,
            value: v,
            rate: a,
            first_value: first_v.map(|first| [first, &*share]),
            removal: &self.k_k,
            replacement: &self.k_a,
            bonus: &self.r_k,
            norm: &self.head_norm,
        };
        backend.wkv7(step.segments, op, y);
        backend.linear(&mut [Linear::add(&self.weights.output, Input::Product(y, g), x)]);
    }
}
