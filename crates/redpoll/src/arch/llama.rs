//! Llama: grouped-query attention with rotary positions, and a gated feed-forward layer.

use redpoll_core::backend::{
    self, Activation, Backend, CacheShape, Input, Linear, MAX_ATTENTION_HEAD, Norm, StateShape,
};
use redpoll_cpu::Cpu;
use redpoll_formats::{Architecture, Error, ErrorKind, LayerConfig, Rope};

use super::{
    Block, Entrance, Entry, Scratch, Step,
    loader::{Loaded, Loader},
};

const EMBEDDING: &str = "model.embed_tokens.weight";

/// The settings of a model whose layers are all Llama's.
pub(super) struct LlamaConfig {
    vocab: usize,
    width: usize,
    hidden: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    norm_eps: f32,
    rope: Rope,
}

impl LlamaConfig {
    pub fn of(architecture: &Architecture) -> Loaded<Self> {
        let refusal = || {
            Error::new(
                ErrorKind::Unsupported,
                format!("the layers of this {} model cannot be run", architecture.name()),
            )
        };
        let Architecture::Decoder(config) = architecture else { return Err(refusal().into()) };
        let attention = config.attentions().next().ok_or_else(refusal)?;
        let redpoll_formats::FeedForward::Dense { hidden, .. } = config.layers[0].feed_forward else {
            return Err(refusal().into());
        };
        let (heads, kv_heads, head_size) = (attention.heads, attention.kv_heads, attention.head_size);
        let plain = LayerConfig::plain(heads, kv_heads, head_size, hidden);
        if config.layers.iter().any(|layer| *layer != plain) || config.ropes[0].size != head_size {
            return Err(refusal().into());
        }
        let (vocab, width, norm_eps) = (config.vocab, config.width, config.norm_eps);
        let rope = config.ropes[0].clone();
        Ok(Self {
            vocab,
            width,
            hidden,
            layers: config.layers.len(),
            heads,
            kv_heads,
            head_size,
            norm_eps,
            rope,
        })
    }
}

pub(super) fn entrance(loader: &mut Loader<'_, Cpu>, config: &LlamaConfig, exact: bool) -> Loaded<Entrance> {
    let &LlamaConfig { vocab, width, layers, kv_heads, head_size, .. } = config;
    if head_size > MAX_ATTENTION_HEAD {
        let message = format!("head_dim is {head_size}, and at most {MAX_ATTENTION_HEAD} is supported");
        return Err(Error::new(ErrorKind::Unsupported, message).into());
    }
    Ok(Entrance {
        embedding: loader.at("").table(EMBEDDING, [vocab, width])?,
        entry: Entry::Rotations { frequencies: frequencies(config), magnitude: config.rope.magnitude },
        state_shape: StateShape::Cache(CacheShape { layers, heads: kv_heads, head_size, exact }),
        tuned_state: None,
    })
}

pub(super) fn layer<B: Backend>(
    loader: &mut Loader<'_, B>,
    config: &LlamaConfig,
    layer: usize,
) -> Loaded<[Box<dyn Block<B>>; 2]> {
    let &LlamaConfig { width, hidden, heads, kv_heads, head_size, norm_eps, .. } = config;
    let loader = loader.at(format_args!("model.layers.{layer}."));
    let attention = Attention {
        layer,
        norm: loader.rms_norm("input_layernorm", width, norm_eps)?,
        query: Affine::load(loader, "self_attn.q_proj", [heads * head_size, width])?,
        key: Affine::load(loader, "self_attn.k_proj", [kv_heads * head_size, width])?,
        value: Affine::load(loader, "self_attn.v_proj", [kv_heads * head_size, width])?,
        output: Affine::load(loader, "self_attn.o_proj", [width, heads * head_size])?,
    };
    let feed_forward = FeedForward {
        norm: loader.rms_norm("post_attention_layernorm", width, norm_eps)?,
        gate: Affine::load(loader, "mlp.gate_proj", [hidden, width])?,
        up: Affine::load(loader, "mlp.up_proj", [hidden, width])?,
        down: Affine::load(loader, "mlp.down_proj", [width, hidden])?,
    };
    Ok([Box::new(attention), Box::new(feed_forward)])
}

/// A model with no head of its own uses the embedding, which may be on the back end already.
pub(super) fn head<B: Backend>(
    loader: &mut Loader<'_, B>,
    config: &LlamaConfig,
    embedding: Option<B::Matrix>,
) -> Loaded<(Norm<B>, B::Matrix)> {
    let (name, present) =
        if loader.has("lm_head.weight") { ("lm_head.weight", None) } else { (EMBEDDING, embedding) };
    let matrix = loader.head(name, [config.vocab, config.width], present)?;
    Ok((loader.rms_norm("model.norm", config.width, config.norm_eps)?, matrix))
}

/// Radians a position, for each pair of a head's values.
fn frequencies(LlamaConfig { rope, head_size, .. }: &LlamaConfig) -> Vec<f32> {
    let frequency = |pair: usize| {
        let divisor = rope.divisors.as_ref().map_or(1.0, |divisors| divisors[pair]);
        (f64::from(rope.base).powf(-2.0 * pair as f64 / *head_size as f64) / f64::from(divisor)) as f32
    };
    (0..head_size / 2).map(frequency).collect()
}

/// A matrix, and its bias if it has one.
struct Affine<B: Backend> {
    matrix: B::Matrix,
    bias: Option<B::Vector>,
}

impl<B: Backend> Affine<B> {
    fn load(loader: &mut Loader<'_, B>, name: &str, shape: [usize; 2]) -> Loaded<Self> {
        let matrix = loader.matrix(&format!("{name}.weight"), shape)?;
        Ok(Self { matrix, bias: loader.optional_vector(&format!("{name}.bias"), shape[0])? })
    }

    fn store<'a>(&'a self, x: &'a B::Buffer, out: &'a mut B::Buffer) -> Linear<'a, B> {
        Linear::store(&self.matrix, Input::Plain(x), out).bias(&self.bias)
    }

    fn add<'a>(&'a self, x: Input<'a, B>, out: &'a mut B::Buffer) -> Linear<'a, B> {
        Linear::add(&self.matrix, x, out).bias(&self.bias)
    }
}

struct Attention<B: Backend> {
    layer: usize,
    norm: Norm<B>,
    query: Affine<B>,
    key: Affine<B>,
    value: Affine<B>,
    output: Affine<B>,
}

impl<B: Backend> Block<B> for Attention<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        let [x, query, key, value, y, ..] = &mut scratch.buffers;
        backend.norm(&scratch.x, &self.norm, x);
        backend.linear(&mut [self.query.store(x, query), self.key.store(x, key), self.value.store(x, value)]);
        let op = backend::Attention { layer: self.layer, query, key, value, rotations: &scratch.entry };
        backend.attention(step.segments, op, y);
        backend.linear(&mut [self.output.add(Input::Plain(y), &mut scratch.x)]);
    }
}

struct FeedForward<B: Backend> {
    norm: Norm<B>,
    gate: Affine<B>,
    up: Affine<B>,
    down: Affine<B>,
}

impl<B: Backend> Block<B> for FeedForward<B> {
    fn run(&self, backend: &mut B, _: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        let [x, gate, up, ..] = &mut scratch.buffers;
        backend.norm(&scratch.x, &self.norm, x);
        backend.linear(&mut [self.gate.store(x, gate).then(Activation::Silu), self.up.store(x, up)]);
        backend.linear(&mut [self.down.add(Input::Product(gate, up), &mut scratch.x)]);
    }
}
