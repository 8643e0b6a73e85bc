//! Grouped-query attention with rotary positions: Llama's mixer, and what its descendants add to it.

use redpoll_core::backend::{self, Activation, Backend, Input, MAX_ATTENTION_HEAD, Norm};
use redpoll_formats::{AttentionConfig, Error, ErrorKind, Rope};

use super::{
    Block, Scratch, Step,
    decoder::{Affine, Exit, Place},
    loader::{Loaded, Loader},
};

/// A position encoding, ready for [`redpoll_cpu::rotations`].
pub(super) struct Rotary {
    /// Radians a position, for each pair of channels.
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
}

impl Rotary {
    pub fn of(rope: &Rope) -> Self {
        let frequency = |pair: usize| {
            let divisor = rope.divisors.as_ref().map_or(1.0, |divisors| divisors[pair]);
            (f64::from(rope.base).powf(-2.0 * pair as f64 / rope.size as f64) / f64::from(divisor)) as f32
        };
        Self { frequencies: (0..rope.size / 2).map(frequency).collect(), magnitude: rope.magnitude }
    }
}

pub(super) struct Attention<B: Backend> {
    layer: usize,
    norm: Norm<B>,
    query: Affine<B>,
    key: Affine<B>,
    value: Affine<B>,
    /// Qwen3.5 gates the result.
    gate: Option<Affine<B>>,
    /// For each query head, and for each key head.
    head_norms: Option<[Norm<B>; 2]>,
    /// Which of the step's rotations it uses, if any.
    rope: Option<usize>,
    scale: f32,
    output: Exit<B>,
}

impl<B: Backend> Attention<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: AttentionConfig,
        place: Place,
        norm: Norm<B>,
    ) -> Loaded<Self> {
        let size = config.head_size;
        if size > MAX_ATTENTION_HEAD {
            let message = format!("head_dim is {size}, and at most {MAX_ATTENTION_HEAD} is supported");
            return Err(Error::new(ErrorKind::Unsupported, message).into());
        }
        let queries = [config.heads * size, place.width];
        let keys = [config.kv_heads * size, place.width];
        let mut head_norm = |name| loader.rms_norm(name, size, place.norm_eps);
        let head_norms = match config.head_norms {
            true => Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?]),
            false => None,
        };
        Ok(Self {
            layer: place.layer,
            norm,
            query: Affine::load(loader, "self_attn.q_proj", queries)?,
            key: Affine::load(loader, "self_attn.k_proj", keys)?,
            value: Affine::load(loader, "self_attn.v_proj", keys)?,
            gate: config.gated.then(|| Affine::load(loader, "self_attn.gate_proj", queries)).transpose()?,
            head_norms,
            rope: config.rope,
            scale: config.scale.unwrap_or(1.0 / (size as f32).sqrt()),
            output: Exit::of_mixer(loader, "self_attn.o_proj", config.heads * size, place)?,
        })
    }
}

impl<B: Backend> Block<B> for Attention<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        let Scratch { x, normed, rotations, q, k, v, g, y, branch, .. } = scratch;
        backend.norm(x, &self.norm, normed);
        let query = self.query.store(normed, q);
        let key = self.key.store(normed, k);
        let value = self.value.store(normed, v);
        match &self.gate {
            Some(gate) => {
                backend.linear(&mut [query, key, value, gate.store(normed, g).then(Activation::Sigmoid)])
            }
            None => backend.linear(&mut [query, key, value]),
        }
        if let Some([query_norm, key_norm]) = &self.head_norms {
            backend.norm_heads(q, query_norm);
            backend.norm_heads(k, key_norm);
        }
        let rotations = self.rope.map(|rope| &rotations[rope]);
        let op = backend::Attention {
            layer: self.layer,
            query: q,
            key: k,
            value: v,
            rotations,
            scale: self.scale,
        };
        backend.attention(step.segments, op, y);
        let gated = if self.gate.is_some() { Input::Product(&*y, &*g) } else { Input::Plain(&*y) };
        self.output.add(backend, gated, branch, x);
    }
}
