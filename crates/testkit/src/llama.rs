//! Llama models in memory, with the names and shapes of Hugging Face's checkpoints.

mod folder;
mod forward;

use redpoll_core::DType;

use crate::{Rng, Tensor, Tensors};

/// The sizes and settings of a Llama model, and how its folder is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LlamaSpec {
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
    /// `head_dim`, which the config names only where it is not `width / heads`.
    pub head_size: usize,
    /// `max_position_embeddings`.
    pub context: usize,
    /// `rms_norm_eps`.
    pub norm_eps: f64,
    /// `rope_theta`.
    pub rope_base: f64,
    /// `rope_scaling`.
    pub rope_scaling: Option<RopeScaling>,
    /// The embedding is the head too.
    pub tied: bool,
    /// The four attention matrices have biases.
    pub attention_bias: bool,
    /// The three feed-forward matrices have biases.
    pub mlp_bias: bool,
    /// The float type of every tensor.
    pub dtype: DType,
    /// How many safetensors files there are. More than one come with an index.
    pub shards: usize,
    /// Adds a tokenizer and a ChatML template. Ids 0 to 255 are bytes, 256 is `<|im_start|>`, and 257
    /// is `<|im_end|>`, which ends a text.
    pub tokenizer: bool,
    /// Of the weights.
    pub seed: u64,
}

/// How rotations are slowed for long contexts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// All by this factor.
    Linear(f64),
    /// According to how many turns they make in the original context.
    Llama3 {
        /// Slows those that make fewer than `low` turns.
        factor: f64,
        /// `low_freq_factor`.
        low: f64,
        /// `high_freq_factor`: those that make more turns keep their speed.
        high: f64,
        /// `original_max_position_embeddings`.
        original_context: usize,
    },
}

impl Default for LlamaSpec {
    /// An untied F32 model with a tokenizer: 64 wide, 4 heads of 16 on 2 of keys, 2 layers, 256 tokens
    /// of context.
    fn default() -> Self {
        Self {
            vocab: 258,
            width: 64,
            hidden: 96,
            layers: 2,
            heads: 4,
            kv_heads: 2,
            head_size: 16,
            context: 256,
            norm_eps: 1e-5,
            rope_base: 10_000.0,
            rope_scaling: None,
            tied: false,
            attention_bias: false,
            mlp_bias: false,
            dtype: DType::F32,
            shards: 1,
            tokenizer: true,
            seed: 0,
        }
    }
}

impl LlamaSpec {
    /// Draws weights that keep activations near 1 and attention far from even.
    pub fn build(self) -> Llama {
        let Self { vocab, width, hidden, dtype, attention_bias, mlp_bias, .. } = self;
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let mut norms = vec!["model.norm".to_owned()];
        let mut matrices = vec![("model.embed_tokens".to_owned(), [vocab, width], 2.0, false)];
        if !self.tied {
            matrices.push(("lm_head".to_owned(), [vocab, width], 2.0, false));
        }
        for layer in 0..self.layers {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            norms.extend([name("input_layernorm"), name("post_attention_layernorm")]);
            matrices.extend([
                (name("self_attn.q_proj"), [queries, width], 1.5, attention_bias),
                (name("self_attn.k_proj"), [keys, width], 1.0, attention_bias),
                (name("self_attn.v_proj"), [keys, width], 1.0, attention_bias),
                (name("self_attn.o_proj"), [width, queries], 0.5, attention_bias),
                (name("mlp.gate_proj"), [hidden, width], 1.0, mlp_bias),
                (name("mlp.up_proj"), [hidden, width], 1.0, mlp_bias),
                (name("mlp.down_proj"), [width, hidden], 0.5, mlp_bias),
            ]);
        }

        let (mut rng, mut tensors) = (Rng::new(self.seed), Tensors::new());
        for name in norms {
            tensors.insert(name + ".weight", Tensor::new(&[width], dtype, &rng.uniforms(width, 0.7, 1.3)));
        }
        for (name, shape, gain, biased) in matrices {
            tensors.insert(format!("{name}.weight"), Tensor::matrix(&mut rng, &shape, dtype, gain));
            if biased {
                tensors.insert(name + ".bias", Tensor::new(&shape[..1], dtype, &rng.normals(shape[0], 0.2)));
            }
        }
        Llama { spec: self, tensors, round_activations: false }
    }
}

/// A Llama model, from [`LlamaSpec::build`] or [`Llama::read`].
#[derive(Clone, Debug, PartialEq)]
pub struct Llama {
    /// Its configuration.
    pub spec: LlamaSpec,
    /// Runs accept any type here, and use `lm_head.weight` if there is one, even in a tied model.
    pub tensors: Tensors,
    round_activations: bool,
}

impl Llama {
    /// Makes runs round the input of each quantized matrix to 8 bits, with a scale per 32 values.
    pub fn with_8_bit_activations(self) -> Self {
        Self { round_activations: true, ..self }
    }
}
