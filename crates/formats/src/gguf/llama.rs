//! GGUF's `llama`.

use super::{
    Names,
    write::{Export, size},
};
use crate::{
    LlamaConfig, Rope, Tensor, Tensors,
    error::{Result, ensure},
    llama,
    rope::{Scaling, yarn_magnitude},
    settings::Settings,
    tensor::ByName,
};

const NAMES: Names = Names {
    model: &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")],
    layer_prefix: llama::LAYER,
    layer: &[
        ("attn_norm", "input_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_output", "self_attn.o_proj"),
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ],
};

/// Holds [`Rope::divisors`].
const ROPE_FREQS: &str = "rope_freqs.weight";

pub(super) fn import(tensors: &mut Tensors, settings: &Settings) -> Result<LlamaConfig> {
    for key in ["expert_count", "attention.clamp_kqv", "attention.max_alibi_bias", "attention.scale"] {
        settings.allow_only(key, &[0.into()])?;
    }
    settings.allow_only("attention.causal", &[true.into()])?;
    tensors.rename(|name| NAMES.canonical(name))?;

    let count = |key| settings.need(key, Settings::count);
    let (width, heads) = (count("embedding_length")?, count("attention.head_count")?);
    let head_size = settings.count("attention.key_length")?.unwrap_or(width / heads);
    settings.allow_only("attention.value_length", &[head_size.into()])?;
    settings.allow_only("rope.dimension_count", &[head_size.into()])?;
    let context = count("context_length")?;
    if settings.whole("attention.sliding_window")?.is_some_and(|window| (1..context).contains(&window)) {
        return Err(settings.unsupported("attention.sliding_window"));
    }
    let mut config = LlamaConfig {
        vocab: tensors.require(llama::EMBEDDING)?.shape()[0],
        width,
        hidden: count("feed_forward_length")?,
        layers: count("block_count")?,
        heads,
        kv_heads: settings.count("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        context,
        norm_eps: settings.need("attention.layer_norm_rms_epsilon", Settings::number)? as f32,
        rope: Rope::plain(settings.number("rope.freq_base")?.unwrap_or(10_000.0) as f32),
    };
    llama::check(&config, tensors)?;
    if let Some(divisors) = tensors.remove(ROPE_FREQS) {
        let (shape, expected) = (divisors.shape(), [head_size / 2]);
        ensure!(shape == expected, BadShape, "tensor \"{ROPE_FREQS}\" has shape {shape:?}, not {expected:?}");
        config.rope.divisors = Some(divisors.to_f32()?);
    }
    scale_rope(&mut config, settings)?;
    llama::split_rope_pairs(tensors, head_size)?;
    Ok(config)
}

fn scale_rope(config: &mut LlamaConfig, settings: &Settings) -> Result<()> {
    let number = |key: &str| settings.number(&format!("rope.scaling.{key}"));
    settings.allow_only("rope.scaling.yarn_log_multiplier", &[0.into()])?;
    settings.allow_only("rope.scaling.yarn_ext_factor", &[1.into(), (-1).into()])?;
    let factor = number("factor")?.or(settings.number("rope.scale_linear")?).filter(|&factor| factor != 0.0);
    let mut magnitude = 1.0;
    match (settings.text("rope.scaling.type")?.unwrap_or("linear"), factor) {
        ("none", _) | ("linear" | "yarn", None) => {}
        ("linear", Some(factor)) => config.rope.stretch(config.head_size, factor, &Scaling::Linear),
        ("yarn", Some(factor)) => {
            let scaling = Scaling::Yarn {
                trained: number("original_context_length")?.unwrap_or(config.context as f64),
                slow: number("yarn_beta_slow")?.unwrap_or(1.0),
                fast: number("yarn_beta_fast")?.unwrap_or(32.0),
                truncate: true,
            };
            config.rope.stretch(config.head_size, factor, &scaling);
            magnitude = number("yarn_attn_factor")?.unwrap_or(yarn_magnitude(factor, 1.0));
        }
        _ => return Err(settings.unsupported("rope.scaling.type")),
    }
    config.rope.magnitude = (magnitude * number("attn_factor")?.unwrap_or(1.0)) as f32;
    config.rope.check()
}

pub(super) fn export(mut tensors: Tensors, config: &LlamaConfig) -> Result<Export> {
    llama::check(config, &tensors)?;
    llama::join_rope_pairs(&mut tensors, config.head_size)?;
    let mut tensors = NAMES.stored(tensors)?;
    let mut settings = vec![
        ("vocab_size", size(config.vocab)?),
        ("context_length", size(config.context)?),
        ("embedding_length", size(config.width)?),
        ("feed_forward_length", size(config.hidden)?),
        ("block_count", size(config.layers)?),
        ("attention.head_count", size(config.heads)?),
        ("attention.head_count_kv", size(config.kv_heads)?),
        ("attention.key_length", size(config.head_size)?),
        ("attention.value_length", size(config.head_size)?),
        ("attention.layer_norm_rms_epsilon", config.norm_eps.into()),
        ("rope.dimension_count", size(config.head_size)?),
        ("rope.freq_base", config.rope.base.into()),
    ];
    // These two express every kind of scaling, so the kind itself need not be remembered.
    if let Some(divisors) = &config.rope.divisors {
        tensors.add(ROPE_FREQS.to_owned(), Tensor::from_f32(&[divisors.len()], divisors))?;
    }
    if config.rope.magnitude != 1.0 {
        settings.push(("rope.scaling.attn_factor", config.rope.magnitude.into()));
    }
    Ok(Export { architecture: "llama", settings, tensors })
}
