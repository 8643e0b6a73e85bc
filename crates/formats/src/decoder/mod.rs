//! The canonical form of Llama and its descendants.

pub(crate) mod arrange;
mod config;
mod family;
pub(crate) mod outline;

pub(crate) use self::family::Recurrence;
pub use self::{config::*, family::Family};

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
pub(crate) const LAYER: &str = "model.layers.";

type Shapes = Vec<(String, Vec<usize>)>;

impl DecoderConfig {
    /// The name and shape of every tensor that the model must have. Biases and the head are optional.
    pub fn tensor_shapes(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let own = [
            (EMBEDDING.into(), vec![self.vocab, self.width]),
            ("model.norm.weight".into(), vec![self.width]),
        ];
        let layers = self.layers.iter().enumerate().flat_map(|(index, layer)| {
            let shapes = layer_shapes(layer, self.width).into_iter();
            shapes.map(move |(field, shape)| (format!("{LAYER}{index}.{field}"), shape))
        });
        own.into_iter().chain(layers)
    }
}

fn layer_shapes(layer: &LayerConfig, width: usize) -> Shapes {
    let mut shapes = Shapes::new();
    let mut add = |name: &str, shape: &[usize]| shapes.push((name.to_owned(), shape.to_vec()));
    match layer.mixer {
        Mixer::Attention(AttentionConfig { heads, kv_heads, head_size, head_norms, gated, .. }) => {
            let query_width = heads.saturating_mul(head_size);
            let key_width = kv_heads.saturating_mul(head_size);
            add("self_attn.q_proj.weight", &[query_width, width]);
            add("self_attn.k_proj.weight", &[key_width, width]);
            add("self_attn.v_proj.weight", &[key_width, width]);
            add("self_attn.o_proj.weight", &[width, query_width]);
            if gated {
                add("self_attn.gate_proj.weight", &[query_width, width]);
            }
            if head_norms {
                add("self_attn.q_norm.weight", &[head_size]);
                add("self_attn.k_norm.weight", &[head_size]);
            }
        }
        Mixer::ShortConv(ShortConvConfig { taps }) => {
            add("conv.in_proj.weight", &[width.saturating_mul(3), width]);
            add("conv.taps", &[width, taps]);
            add("conv.out_proj.weight", &[width, width]);
        }
        Mixer::DeltaNet(delta) => {
            add("linear_attn.in_proj_qkv.weight", &[delta.channels(), width]);
            add("linear_attn.in_proj_z.weight", &[delta.value_width(), width]);
            add("linear_attn.in_proj_a.weight", &[delta.value_heads, width]);
            add("linear_attn.in_proj_b.weight", &[delta.value_heads, width]);
            add("linear_attn.taps", &[delta.channels(), delta.taps]);
            add("linear_attn.decay", &[delta.value_heads]);
            add("linear_attn.dt_bias", &[delta.value_heads]);
            add("linear_attn.norm.weight", &[delta.value_size]);
            add("linear_attn.out_proj.weight", &[width, delta.value_width()]);
        }
    }
    add("input_layernorm.weight", &[width]);
    add("post_attention_layernorm.weight", &[width]);
    if layer.output_norms {
        add("mixer_output_norm.weight", &[width]);
        add("mlp_output_norm.weight", &[width]);
    }
    let dense_parts = match layer.feed_forward {
        FeedForward::Dense { hidden, .. } => vec![("mlp".to_owned(), hidden)],
        FeedForward::Experts(ExpertsConfig { count, hidden, shared_hidden, .. }) => {
            add("mlp.router", &[count, width]);
            if shared_hidden.is_some() {
                add("mlp.shared_router", &[1, width]);
            }
            let shared = shared_hidden.map(|hidden| ("mlp.shared_expert".to_owned(), hidden));
            (0..count).map(|expert| (format!("mlp.experts.{expert}"), hidden)).chain(shared).collect()
        }
    };
    for (part, hidden) in dense_parts {
        add(&format!("{part}.gate_proj.weight"), &[hidden, width]);
        add(&format!("{part}.up_proj.weight"), &[hidden, width]);
        add(&format!("{part}.down_proj.weight"), &[width, hidden]);
    }
    shapes
}
