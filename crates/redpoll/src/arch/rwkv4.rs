//! The recurrent half of an RWKV-4 layer.

use redpoll_core::backend::{Activation, Backend, Input, Linear, Wkv4};
use redpoll_formats::RwkvConfig;

use super::{
    Block, Scratch, Step,
    loader::{Loaded, Loader},
    rwkv::{Intake, Projections, shares},
};

pub(super) struct TimeMix<B: Backend> {
    intake: Intake<B>,
    /// For r, k and v.
    shares: [B::Vector; 3],
    weights: Projections<B>,
    decay: B::Vector,
    bonus: B::Vector,
}

impl<B: Backend> TimeMix<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: &RwkvConfig,
        intake: Intake<B>,
        weights: Projections<B>,
    ) -> Loaded<Self> {
        Ok(Self {
            intake,
            shares: shares(loader, config, ['r', 'k', 'v'])?,
            weights,
            decay: loader.vector("time_decay", config.width)?,
            bonus: loader.vector("time_first", config.width)?,
        })
    }
}

impl<B: Backend> Block<B> for TimeMix<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        self.intake.run(backend, step.segments, scratch);
        let Scratch { x, shifted, q: r, k, v, y, .. } = scratch;
        let [x_r, x_k, x_v] = self.shares.each_ref().map(|share| shifted.mix(share));
        backend.linear(&mut [
            Linear::store(&self.weights.receptance, x_r, r).then(Activation::Sigmoid),
            Linear::store(&self.weights.key, x_k, k),
            Linear::store(&self.weights.value, x_v, v),
        ]);
        let op = Wkv4 { layer: self.intake.layer, key: k, value: v, decay: &self.decay, bonus: &self.bonus };
        backend.wkv4(step.segments, op, y);
        backend.linear(&mut [Linear::add(&self.weights.output, Input::Product(r, y), x)]);
    }
}
