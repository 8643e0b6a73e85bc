//! What a network is, beyond its tensors.

/// The network that a checkpoint's tensors belong to.
#[derive(Clone, Debug, PartialEq)]
pub enum Architecture {
    /// RWKV 4 to 7.
    Rwkv(RwkvConfig),
    /// Llama and the models that share its layers.
    Llama(LlamaConfig),
}

/// The generations of RWKV, numbered as rwkv.cpp numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RwkvVersion {
    /// A scalar recurrence for each channel.
    V4,
    /// A matrix state for each head, with one decay for the head and no gate.
    V5_1,
    /// A decay for each channel, and a gate.
    V5_2,
    /// Token shift and decay depend on the input.
    V6,
    /// The generalised delta rule, with or without DeepEmbed.
    V7,
}

/// The sizes of an RWKV model. Low-rank and feed-forward widths are read from its tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct RwkvConfig {
    /// The generation.
    pub version: RwkvVersion,
    /// Rows of the embedding.
    pub vocab: usize,
    /// Columns of the embedding.
    pub width: usize,
    /// Number of blocks.
    pub layers: usize,
    /// Divides `width`; 1 in RWKV-4, which has no heads.
    pub heads: usize,
    /// The ε of each head's norm. rwkv.cpp runs v5 with 1e-5; everything else uses 64e-5.
    pub group_norm_eps: f32,
}

/// The sizes and settings of a Llama model.
#[derive(Clone, Debug, PartialEq)]
pub struct LlamaConfig {
    /// Rows of the embedding.
    pub vocab: usize,
    /// Columns of the embedding.
    pub width: usize,
    /// Width of the feed-forward layer.
    pub hidden: usize,
    /// Number of blocks.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads; divides `heads`.
    pub kv_heads: usize,
    /// Even, and not always `width / heads`.
    pub head_size: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The ε of the RMS norms.
    pub norm_eps: f32,
    /// The position encoding.
    pub rope: Rope,
}

/// Rotary position encoding. Values `i` and `i + head_size / 2` of each query and key head turn by
/// `position · base^(−2i / head_size) / divisors[i]`, and are then multiplied by `magnitude`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// θ.
    pub base: f32,
    /// `head_size / 2` factors, which express linear, Llama 3 and YaRN scaling; `None` is all ones.
    pub divisors: Option<Vec<f32>>,
    /// 1 except under YaRN.
    pub magnitude: f32,
}
