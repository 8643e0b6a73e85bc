//! Llama and its descendants as a table: one row of settings for each layer.
//!
//! Each type lists the canonical tensors that it calls for. Those of layer `i` start with
//! `model.layers.{i}.`. Matrices are `[out, in]`, and any `….weight` matrix may have a `….bias`. Norms
//! are RMS norms whose stored weights are the whole multiplier: a family's `1 +` is already added.

use crate::{Family, Rope};

/// A model that writes text from left to right.
///
/// Its own tensors are `model.embed_tokens.weight`, `model.norm.weight` and `lm_head.weight`, which
/// is absent exactly when the embedding serves as the head.
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderConfig {
    /// Decides how files name things. A network needs only the other fields.
    pub family: Family,
    /// Rows of the embedding.
    pub vocab: usize,
    /// Columns of the embedding.
    pub width: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The ε of every RMS norm.
    pub norm_eps: f32,
    /// Multiplies the embedding's rows on their way into the first layer, but not when it is the head.
    pub embedding_scale: f32,
    /// The position encodings that attention layers choose from: one or two.
    pub ropes: Vec<Rope>,
    /// Never empty.
    pub layers: Vec<LayerConfig>,
}

/// `x += mixer(input_layernorm(x))`, then `x += feed_forward(post_attention_layernorm(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerConfig {
    /// The half that looks at earlier tokens.
    pub mixer: Mixer,
    /// The half that looks at each token alone.
    pub feed_forward: FeedForward,
    /// Whether each half's result passes a norm before it is added: `mixer_output_norm.weight` and
    /// `mlp_output_norm.weight`.
    pub output_norms: bool,
}

/// The ways to look at earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Mixer {
    Attention(AttentionConfig),
    ShortConv(ShortConvConfig),
    DeltaNet(DeltaNetConfig),
}

/// Causal grouped-query attention: `self_attn.{q,k,v,o}_proj.weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. Consecutive query heads share one.
    pub kv_heads: usize,
    /// Even, and not always `width / heads`.
    pub head_size: usize,
    /// An index into [`DecoderConfig::ropes`], or `None` for a layer that is not told positions.
    pub rope: Option<usize>,
    /// How many tokens a query sees, its own included. Always less than the context.
    pub window: Option<usize>,
    /// Multiplies the scores, in place of `head_size^−½`.
    pub scale: Option<f32>,
    /// Whether each query and key head passes a norm before it is rotated: `self_attn.q_norm.weight`
    /// and `self_attn.k_norm.weight`, each `[head_size]`.
    pub head_norms: bool,
    /// Whether `o_proj`'s input is multiplied by `σ(self_attn.gate_proj.weight · x)`, a matrix of
    /// `q_proj`'s shape.
    pub gated: bool,
}

/// LFM2's mixer: `[b, c, u] = conv.in_proj.weight · x`, each of the model's width, and the result is
/// `conv.out_proj.weight · (c · convolve(b · u))`.
///
/// The convolution is causal, and each channel has its own. `conv.taps` is `[width, taps]`, and its last
/// column weighs the current token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShortConvConfig {
    /// Tokens that the convolution sees, the current one included.
    pub taps: usize,
}

/// Qwen3.5's Gated DeltaNet. Its tensors start with `linear_attn.`.
///
/// ```text
/// [q, k, v] = silu(convolve(in_proj_qkv.weight · x))     with `taps`, [channels, taps], as in ShortConvConfig
/// β = σ(in_proj_b.weight · x)                            one for each value head
/// α = exp(decay · softplus(in_proj_a.weight · x + dt_bias))                   `decay` is negative
/// for each value head h, with key head h % key_heads:
///     q = q / √(Σq² + 1e-6) / √key_size,   k = k / √(Σk² + 1e-6)
///     S = α · S,   S += kᵀ · β(v − k · S),   y = norm(q · S)                  `norm.weight` is [value_size]
/// result = out_proj.weight · (y · silu(in_proj_z.weight · x))
/// ```
///
/// The order of the value heads is GGUF's, because undoing it would cut through `out_proj`'s blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNetConfig {
    /// Query and key heads; divides `value_heads`.
    pub key_heads: usize,
    /// Channels of a query or key head.
    pub key_size: usize,
    /// Value heads, each with a memory of `key_size × value_size`.
    pub value_heads: usize,
    /// Channels of a value head.
    pub value_size: usize,
    /// Tokens that the convolution sees, the current one included.
    pub taps: usize,
}

/// The ways to transform each token alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    /// `mlp.down_proj.weight · (activation(mlp.gate_proj.weight · x) · mlp.up_proj.weight · x)`.
    Dense {
        /// Rows of `gate_proj` and `up_proj`.
        hidden: usize,
        /// Applied to the gate.
        activation: GateActivation,
    },
    /// A weighted sum of a few of many dense parts.
    Experts(ExpertsConfig),
}

/// The function on a feed-forward gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateActivation {
    /// `x · σ(x)`.
    Silu,
    /// `½x · (1 + tanh(√(2/π) · (x + 0.044715x³)))`.
    GeluTanh,
}

/// Each token takes the `chosen` experts with the largest share of `softmax(mlp.router · x)`, and weighs
/// them by those shares. Expert `e` is a dense part with SiLU: `mlp.experts.{e}.{gate,up,down}_proj.weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsConfig {
    /// Rows of `mlp.router`.
    pub count: usize,
    /// At least 1 and at most `count`.
    pub chosen: usize,
    /// Each expert's hidden width.
    pub hidden: usize,
    /// Whether the chosen shares are scaled to sum to 1.
    pub normalised: bool,
    /// The hidden width of one more expert that every token takes, if there is one:
    /// `mlp.shared_expert.{gate,up,down}_proj.weight`, weighed by `σ(mlp.shared_router · x)`, a `[1, width]` matrix.
    pub shared_hidden: Option<usize>,
}

impl AttentionConfig {
    /// Llama's attention, which uses the first position encoding.
    pub const fn plain(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            rope: Some(0),
            window: None,
            scale: None,
            head_norms: false,
            gated: false,
        }
    }
}

impl DeltaNetConfig {
    /// The width of all value heads.
    pub fn value_width(&self) -> usize {
        self.value_heads.saturating_mul(self.value_size)
    }

    /// The width of all query heads, or of all key heads.
    pub fn key_width(&self) -> usize {
        self.key_heads.saturating_mul(self.key_size)
    }

    /// Channels of the convolution: queries, keys, then values.
    pub fn channels(&self) -> usize {
        self.key_width().saturating_mul(2).saturating_add(self.value_width())
    }
}

impl LayerConfig {
    /// Llama's layer.
    pub const fn plain(heads: usize, kv_heads: usize, head_size: usize, hidden: usize) -> Self {
        Self {
            mixer: Mixer::Attention(AttentionConfig::plain(heads, kv_heads, head_size)),
            feed_forward: FeedForward::Dense { hidden, activation: GateActivation::Silu },
            output_norms: false,
        }
    }
}

impl DecoderConfig {
    /// The settings of the attention layers, in order.
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// The settings that change results and that the tensors' names and shapes do not show. Saved
    /// states carry a hash of them, so the list must never change for a model that has run.
    pub fn result_settings(&self) -> Vec<f32> {
        let head_size = self.attentions().next().map_or(0, |attention| attention.head_size);
        let mut numbers = vec![head_size as f32, self.norm_eps];
        for rope in &self.ropes {
            numbers.extend([rope.base, rope.magnitude]);
            numbers.extend(rope.divisors.iter().flatten());
        }
        // What a plain Llama lacks is listed only where it is present, each after a tag of its own.
        let mut note = |tag: f32, place: usize, value: f32| numbers.extend([-tag, place as f32, value]);
        if self.embedding_scale != 1.0 {
            note(1.0, 0, self.embedding_scale);
        }
        for (index, rope) in self.ropes.iter().enumerate().filter(|(_, rope)| rope.size != head_size) {
            note(2.0, index, rope.size as f32);
        }
        for (index, layer) in self.layers.iter().enumerate() {
            match layer.mixer {
                Mixer::Attention(attention) => {
                    if attention.rope != Some(0) {
                        note(3.0, index, attention.rope.map_or(-1.0, |rope| rope as f32));
                    }
                    if let Some(window) = attention.window {
                        note(4.0, index, window as f32);
                    }
                    if let Some(scale) = attention.scale {
                        note(5.0, index, scale);
                    }
                }
                Mixer::DeltaNet(delta) => note(6.0, index, delta.key_heads as f32),
                Mixer::ShortConv(_) => {}
            }
            match layer.feed_forward {
                FeedForward::Dense { activation: GateActivation::Silu, .. } => {}
                FeedForward::Dense { activation: GateActivation::GeluTanh, .. } => note(7.0, index, 1.0),
                FeedForward::Experts(experts) => {
                    note(8.0, index, experts.chosen as f32);
                    note(9.0, index, experts.normalised.into());
                }
            }
        }
        numbers
    }
}
