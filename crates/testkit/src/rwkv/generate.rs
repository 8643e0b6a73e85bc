//! Random RWKV models. Every parameter is large enough to move the logits, and activations stay near
//! 1, so a misplaced tensor shows and rounding errors do not grow.

use redpoll_core::DType;

use super::{Rwkv, Version};
use crate::{Rng, Tensor, Tensors};

/// The sizes of a random RWKV model. Rows of a quantized matrix must be whole blocks.
#[derive(Clone, Copy, Debug)]
pub struct RwkvSpec {
    /// The generation.
    pub version: Version,
    /// Rows of the embedding.
    pub vocab: usize,
    /// Columns of the embedding.
    pub width: usize,
    /// Width of the feed-forward layer.
    pub hidden: usize,
    /// Divides `width`. RWKV-4 ignores it.
    pub head_size: usize,
    /// Number of blocks.
    pub layers: usize,
    /// Low-rank sizes. v6: decay and token shift. v7: decay, `a`, value residual and gate.
    pub ranks: [usize; 4],
    /// The type of the blocks' large matrices.
    pub dtype: DType,
    /// The type of the low-rank matrices, bar v6's stacked `time_maa_w2`.
    pub low_rank_dtype: DType,
    /// The type of the embedding and the head.
    pub embedding_dtype: DType,
    /// Models that differ only in their types have the same weights before rounding.
    pub seed: u64,
}

impl RwkvSpec {
    /// A byte-level F32 model: 64 wide, 96 in the feed-forward layer, heads of 16, 3 layers.
    pub fn new(version: Version) -> Self {
        Self {
            version,
            vocab: 256,
            width: 64,
            hidden: 96,
            head_size: 16,
            layers: 3,
            ranks: [32, 16, 8, 24],
            dtype: DType::F32,
            low_rank_dtype: DType::F32,
            embedding_dtype: DType::F32,
            seed: 0,
        }
    }

    /// Draws the weights.
    pub fn build(self) -> Rwkv {
        assert!(self.version == Version::V4 || self.width.is_multiple_of(self.head_size), "{self:?}");
        let mut draw =
            Draw { spec: self, rng: Rng::new(self.seed), prefix: String::new(), tensors: Tensors::new() };
        draw.matrix("emb.weight", &[self.vocab, self.width], self.embedding_dtype, 1.0);
        draw.matrix("head.weight", &[self.vocab, self.width], self.embedding_dtype, 2.0);
        draw.norm("blocks.0.ln0");
        draw.norm("ln_out");
        for layer in 0..self.layers {
            draw.prefix = format!("blocks.{layer}.");
            draw.block(layer);
        }
        Rwkv { tensors: draw.tensors, round_activations: false }
    }
}

struct Draw {
    spec: RwkvSpec,
    rng: Rng,
    prefix: String,
    tensors: Tensors,
}

impl Draw {
    fn block(&mut self, layer: usize) {
        let RwkvSpec { version, width, hidden, dtype, .. } = self.spec;
        self.norm("ln1");
        self.norm("ln2");
        for name in ["receptance", "key", "value"] {
            self.matrix(&format!("att.{name}.weight"), &[width, width], dtype, 1.0);
        }
        self.matrix("att.output.weight", &[width, width], dtype, 0.5);
        self.matrix("ffn.key.weight", &[hidden, width], dtype, 1.0);
        self.matrix("ffn.value.weight", &[width, hidden], dtype, 0.5);
        if version != Version::V4 {
            self.norm("att.ln_x");
        }
        if version != Version::V7 {
            self.matrix("ffn.receptance.weight", &[width, width], dtype, 1.0);
        }
        if matches!(version, Version::V5_2 | Version::V6) {
            self.matrix("att.gate.weight", &[width, width], dtype, 1.0);
        }
        match version {
            Version::V6 => self.v6(),
            Version::V7 => self.v7(layer),
            _ => self.v4_or_v5(),
        }
    }

    /// Decays are stored ready for use: as a logarithm in v4, as a factor in v5.
    fn v4_or_v5(&mut self) {
        let RwkvSpec { version, width, head_size, .. } = self.spec;
        self.shares("ffn.time_mix_", "kr");
        self.shares("att.time_mix_", if version == Version::V5_2 { "kvrg" } else { "kvr" });
        if version == Version::V4 {
            self.uniform("att.time_decay", &[width], -1.5, -0.01);
            self.uniform("att.time_first", &[width], -1.0, 1.0);
        } else if version == Version::V5_1 {
            self.uniform("att.time_decay", &[width / head_size, 1, 1], 0.5, 0.99);
            self.uniform("att.time_first", &[width / head_size, 1, 1], 0.4, 1.5);
        } else {
            self.uniform("att.time_decay", &[width / head_size, head_size, 1], 0.5, 0.99);
            self.uniform("att.time_faaaa", &[width / head_size, head_size, 1], -1.0, 1.0);
        }
    }

    fn v6(&mut self) {
        let RwkvSpec { width, head_size, ranks: [decay_rank, shift_rank, ..], low_rank_dtype, .. } =
            self.spec;
        self.shares("ffn.time_maa_", "kr");
        self.shares("att.time_maa_", "xwkvrg");
        self.matrix("att.time_maa_w1", &[5 * shift_rank, width], low_rank_dtype, 1.0);
        self.matrix("att.time_maa_w2", &[5, width, shift_rank], DType::F32, 0.3);
        self.low_rank("att.time_decay_w", decay_rank);
        self.uniform("att.time_decay", &[width / head_size, head_size, 1], -4.0, 0.0);
        self.uniform("att.time_faaaa", &[width / head_size, head_size, 1], -1.0, 1.0);
    }

    fn v7(&mut self, layer: usize) {
        let RwkvSpec { width, head_size, ranks, .. } = self.spec;
        let vector = [1, 1, width];
        self.uniform("ffn.x_k", &vector, 0.1, 0.9);
        self.uniform("att.x_rwkvag", &[6, 1, width], 0.1, 0.9);
        for (name, rank) in ["att.w", "att.a", "att.v", "att.g"].into_iter().zip(ranks) {
            if layer > 0 || name != "att.v" {
                self.low_rank(name, rank);
            }
        }
        self.uniform("att.w0", &vector, -4.0, 1.0);
        self.uniform("att.a0", &vector, -1.0, 1.0);
        if layer > 0 {
            self.uniform("att.v0", &vector, -1.0, 1.0);
        }
        self.uniform("att.k_k", &vector, 0.5, 1.2);
        self.uniform("att.k_a", &vector, 0.5, 1.2);
        self.uniform("att.r_k", &[width / head_size, head_size], -0.3, 0.3);
    }

    fn low_rank(&mut self, stem: &str, rank: usize) {
        let RwkvSpec { width, low_rank_dtype, .. } = self.spec;
        self.matrix(&format!("{stem}1"), &[rank, width], low_rank_dtype, 1.0);
        self.matrix(&format!("{stem}2"), &[width, rank], low_rank_dtype, 1.0);
    }

    /// A token-shift vector for each letter.
    fn shares(&mut self, stem: &str, letters: &str) {
        for letter in letters.chars() {
            self.uniform(&format!("{stem}{letter}"), &[self.spec.width], 0.1, 0.9);
        }
    }

    fn norm(&mut self, name: &str) {
        self.uniform(&format!("{name}.weight"), &[self.spec.width], 0.7, 1.3);
        self.uniform(&format!("{name}.bias"), &[self.spec.width], -0.2, 0.2);
    }

    fn uniform(&mut self, name: &str, shape: &[usize], low: f32, high: f32) {
        let values = self.rng.uniforms(shape.iter().product(), low, high);
        self.tensors.insert(format!("{}{name}", self.prefix), Tensor::new(shape, DType::F32, &values));
    }

    fn matrix(&mut self, name: &str, shape: &[usize], dtype: DType, gain: f32) {
        self.tensors
            .insert(format!("{}{name}", self.prefix), Tensor::matrix(&mut self.rng, shape, dtype, gain));
    }
}
