//! What a network is, beyond its tensors.

use crate::{DecoderConfig, EncoderConfig};

/// The network that a checkpoint's tensors belong to.
#[derive(Clone, Debug, PartialEq)]
pub enum Architecture {
    /// RWKV 4 to 7.
    Rwkv(RwkvConfig),
    /// Llama and its descendants, the hybrids among them.
    Decoder(DecoderConfig),
    /// BERT and its like, which read a whole text at once and write none.
    Encoder(EncoderConfig),
}

impl Architecture {
    /// The name that users see, such as `rwkv7` or `qwen3`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rwkv(config) => config.version.name(),
            Self::Decoder(config) => config.family.name(),
            Self::Encoder(_) => "bert",
        }
    }

    /// Rows of the embedding.
    pub fn vocab(&self) -> usize {
        match self {
            Self::Rwkv(config) => config.vocab,
            Self::Decoder(config) => config.vocab,
            Self::Encoder(config) => config.vocab,
        }
    }

    /// Channels of the residual stream.
    pub fn width(&self) -> usize {
        match self {
            Self::Rwkv(config) => config.width,
            Self::Decoder(config) => config.width,
            Self::Encoder(config) => config.width,
        }
    }

    /// Number of layers.
    pub fn layers(&self) -> usize {
        match self {
            Self::Rwkv(config) => config.layers,
            Self::Decoder(config) => config.layers.len(),
            Self::Encoder(config) => config.layers,
        }
    }

    /// RWKV's heads, or the query heads of the first attention layer.
    pub fn heads(&self) -> usize {
        match self {
            Self::Rwkv(config) => config.heads,
            Self::Decoder(config) => config.attentions().next().map_or(0, |attention| attention.heads),
            Self::Encoder(config) => config.heads,
        }
    }

    /// The longest sequence in tokens, if there is one.
    pub fn context(&self) -> Option<usize> {
        match self {
            Self::Rwkv(_) => None,
            Self::Decoder(config) => Some(config.context),
            Self::Encoder(config) => Some(config.context),
        }
    }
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

impl RwkvVersion {
    /// The name that users see.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "rwkv4",
            Self::V5_1 => "rwkv5.1",
            Self::V5_2 => "rwkv5.2",
            Self::V6 => "rwkv6",
            Self::V7 => "rwkv7",
        }
    }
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
