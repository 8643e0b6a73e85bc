//! The recurrent half of an RWKV-5 or RWKV-6 layer.
//!
//! They share one recurrence. 5.2 adds a gate to 5.1, and 6 makes the token shift and the decay
//! depend on the input.

use std::iter::repeat_n;

use redpoll_core::backend::{Activation, Backend, Decay, Input, Linear, Norm, Wkv6};
use redpoll_formats::{RwkvConfig, RwkvVersion};

use super::{
    Block, Scratch, Step,
    loader::{Loaded, Loader},
    rwkv::{Intake, LowRank, Projections, shares},
};

pub(super) struct TimeMix<B: Backend> {
    intake: Intake<B>,
    /// For k, v and r.
    shares: [B::Vector; 3],
    weights: Projections<B>,
    /// Its share of the token shift, and its matrix.
    gate: Option<(B::Vector, B::Matrix)>,
    /// Version 5's decay, or the bias of version 6's.
    decay: B::Vector,
    bonus: B::Vector,
    head_norm: Norm<B>,
    dynamic: Option<Dynamic<B>>,
}

/// What version 6 adds.
struct Dynamic<B: Backend> {
    /// For the input of `shift_down`, and for w.
    shares: [B::Vector; 2],
    /// The low-rank offsets to the shares of w, k, v, r and g.
    shift_down: [B::Matrix; 5],
    shift_up: [B::Matrix; 5],
    decay: LowRank<B>,
}

impl<B: Backend> TimeMix<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: &RwkvConfig,
        intake: Intake<B>,
        weights: Projections<B>,
    ) -> Loaded<Self> {
        let &RwkvConfig { version, width, heads, group_norm_eps, .. } = config;
        let (gate, [decay, bonus]) = if version == RwkvVersion::V5_1 {
            let per_head = loader.vectors(|loader, index| {
                let values = loader.values(["time_decay", "time_first"][index], &[heads])?;
                Ok(values.into_iter().flat_map(|value| repeat_n(value, width / heads)).collect())
            })?;
            (None, per_head)
        } else {
            let [share] = shares(loader, config, ['g'])?;
            let gate = (share, loader.matrix("gate.weight", [width, width])?);
            (Some(gate), [loader.vector("time_decay", width)?, loader.vector("time_faaaa", width)?])
        };
        Ok(Self {
            intake,
            shares: shares(loader, config, ['k', 'v', 'r'])?,
            weights,
            gate,
            decay,
            bonus,
            head_norm: loader.layer_norm("ln_x", width, group_norm_eps)?,
            dynamic: (version == RwkvVersion::V6).then(|| Dynamic::load(loader, config)).transpose()?,
        })
    }
}

impl<B: Backend> Dynamic<B> {
    fn load(loader: &mut Loader<'_, B>, config: &RwkvConfig) -> Loaded<Self> {
        let (width, rank) = (config.width, loader.rows("time_maa_w1")?.div_ceil(5));
        Ok(Self {
            shares: shares(loader, config, ['x', 'w'])?,
            shift_down: loader.matrices("time_maa_w1", &[5 * rank, width])?,
            shift_up: loader.matrices("time_maa_w2", &[5, width, rank])?,
            decay: LowRank::load(loader, "time_decay_w", width, width)?,
        })
    }

    /// Writes the offsets to the shares of w, k, v, r and g.
    fn offsets(
        &self,
        backend: &mut B,
        x: Input<'_, B>,
        hidden: &mut [B::Buffer; 5],
        offsets: &mut [B::Buffer; 5],
    ) {
        let down = numbered(hidden)
            .map(|(i, out)| Linear::store(&self.shift_down[i], x, out).then(Activation::Tanh));
        backend.linear(&mut { down });
        let up =
            numbered(offsets).map(|(i, out)| Linear::store(&self.shift_up[i], Input::Plain(&hidden[i]), out));
        backend.linear(&mut { up });
    }
}

fn numbered<T>([a, b, c, d, e]: &mut [T; 5]) -> [(usize, &mut T); 5] {
    [(0, a), (1, b), (2, c), (3, d), (4, e)]
}

impl<B: Backend> Block<B> for TimeMix<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        self.intake.run(backend, step.segments, scratch);
        let Scratch { x, shifted, q: r, k, v, g, w, y, low_rank, shares: offsets, .. } = scratch;
        if let Some(dynamic) = &self.dynamic {
            dynamic.offsets(backend, shifted.mix(&dynamic.shares[0]), low_rank, offsets);
        }
        let [offset_w, offset_k, offset_v, offset_r, offset_g] =
            offsets.each_ref().map(|offset| self.dynamic.is_some().then_some(offset));
        let mix = |share, offset| Input::Mix { x: &*shifted, share, offset };
        let [share_k, share_v, share_r] = &self.shares;

        let receptance = Linear::store(&self.weights.receptance, mix(share_r, offset_r), r);
        let key = Linear::store(&self.weights.key, mix(share_k, offset_k), k);
        let value = Linear::store(&self.weights.value, mix(share_v, offset_v), v);
        let gate = self
            .gate
            .as_ref()
            .map(|(share, gate)| Linear::store(gate, mix(share, offset_g), g).then(Activation::Silu));
        let decay = match (gate, &self.dynamic) {
            (Some(gate), Some(Dynamic { shares: [_, share_w], decay, .. })) => {
                let [low_w, ..] = low_rank;
                let hidden = Linear::store(&decay.down, mix(share_w, offset_w), low_w).then(Activation::Tanh);
                backend.linear(&mut [receptance, key, value, gate, hidden]);
                backend.linear(&mut [Linear::store(&decay.up, Input::Plain(low_w), w)
                    .bias(&self.decay)
                    .then(Activation::Decay6)]);
                Decay::PerToken(&*w)
            }
            (Some(gate), None) => {
                backend.linear(&mut [receptance, key, value, gate]);
                Decay::Fixed(&self.decay)
            }
            (None, _) => {
                backend.linear(&mut [receptance, key, value]);
                Decay::Fixed(&self.decay)
            }
        };

        let (layer, bonus, norm) = (self.intake.layer, &self.bonus, &self.head_norm);
        backend.wkv6(step.segments, Wkv6 { layer, receptance: r, key: k, value: v, decay, bonus, norm }, y);
        let gated = if self.gate.is_some() { Input::Product(y, g) } else { Input::Plain(y) };
        backend.linear(&mut [Linear::add(&self.weights.output, gated, x)]);
    }
}
