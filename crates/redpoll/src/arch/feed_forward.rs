//! The feed-forward halves of Llama's descendants: one gated network, or a mixture of many.

use redpoll_core::backend::{Activation, Backend, Expert, Experts, Input, Linear, Norm};
use redpoll_formats::{ExpertsConfig, GateActivation};

use super::{
    Block, Scratch, Step,
    decoder::{Affine, Exit, Place},
    loader::{Loaded, Loader},
};

/// `down · (activation(gate · x) · up · x)`.
pub(super) struct Dense<B: Backend> {
    norm: Norm<B>,
    gate: Affine<B>,
    activation: Activation,
    up: Affine<B>,
    down: Exit<B>,
}

impl<B: Backend> Dense<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        hidden: usize,
        activation: GateActivation,
        place: Place,
        norm: Norm<B>,
    ) -> Loaded<Self> {
        Ok(Self {
            norm,
            gate: Affine::load(loader, "mlp.gate_proj", [hidden, place.width])?,
            activation: match activation {
                GateActivation::Silu => Activation::Silu,
                GateActivation::GeluTanh => Activation::GeluTanh,
            },
            up: Affine::load(loader, "mlp.up_proj", [hidden, place.width])?,
            down: Exit::of_feed_forward(loader, hidden, place)?,
        })
    }
}

impl<B: Backend> Block<B> for Dense<B> {
    fn run(&self, backend: &mut B, _: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        let Scratch { x, normed, g, up, branch, .. } = scratch;
        backend.norm(x, &self.norm, normed);
        backend.linear(&mut [self.gate.store(normed, g).then(self.activation), self.up.store(normed, up)]);
        self.down.add(backend, Input::Product(g, up), branch, x);
    }
}

/// A router chooses a few experts for each token.
pub(super) struct Mixture<B: Backend> {
    config: ExpertsConfig,
    norm: Norm<B>,
    router: B::Matrix,
    experts: Vec<Expert<B>>,
    /// An expert that every token takes, and the one row that gives its weight.
    shared: Option<(Expert<B>, B::Matrix)>,
}

impl<B: Backend> Mixture<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: ExpertsConfig,
        place: Place,
        norm: Norm<B>,
    ) -> Loaded<Self> {
        let width = place.width;
        let router = loader.matrix("mlp.router", [config.count, width])?;
        let experts = loader.taking(config.chosen, config.count, |loader| {
            let load = |index| expert(loader, &format!("mlp.experts.{index}"), config.hidden, width);
            (0..config.count).map(load).collect()
        })?;
        let shared = match config.shared_hidden {
            Some(hidden) => {
                let expert = expert(loader, "mlp.shared_expert", hidden, width)?;
                Some((expert, loader.matrix("mlp.shared_router", [1, width])?))
            }
            None => None,
        };
        Ok(Self { config, norm, router, experts, shared })
    }
}

fn expert<B: Backend>(
    loader: &mut Loader<'_, B>,
    name: &str,
    hidden: usize,
    width: usize,
) -> Loaded<Expert<B>> {
    Ok(Expert {
        gate: loader.matrix(&format!("{name}.gate_proj.weight"), [hidden, width])?,
        up: loader.matrix(&format!("{name}.up_proj.weight"), [hidden, width])?,
        down: loader.matrix(&format!("{name}.down_proj.weight"), [width, hidden])?,
    })
}

impl<B: Backend> Block<B> for Mixture<B> {
    fn run(&self, backend: &mut B, _: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        let Scratch { x, normed, g, up, branch, routing: [scores, shared_weight], .. } = scratch;
        backend.norm(x, &self.norm, normed);
        let input = Input::Plain(&*normed);
        let route = Linear::store(&self.router, input, scores);
        if let Some((expert, router)) = &self.shared {
            backend.linear(&mut [
                route,
                Linear::store(router, input, shared_weight).then(Activation::Sigmoid),
                Linear::store(&expert.gate, input, g).then(Activation::Silu),
                Linear::store(&expert.up, input, up),
            ]);
            backend.linear(&mut [Linear::store(&expert.down, Input::Product(g, up), branch)]);
        } else {
            backend.linear(&mut [route]);
        }
        let op = Experts {
            x: &*normed,
            scores,
            experts: &self.experts,
            chosen: self.config.chosen,
            normalised: self.config.normalised,
            shared: self.shared.is_some().then_some([&*branch, &*shared_weight]),
        };
        backend.add_experts(op, x);
    }
}
