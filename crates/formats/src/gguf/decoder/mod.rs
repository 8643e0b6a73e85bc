//! GGUF's form of Llama and its descendants.

mod read;
mod write;

pub(super) use self::read::config;
use super::write::Export;
use crate::{
    DecoderConfig, Family, Mixer, Tensor, Tensors,
    decoder::{LAYER, arrange},
    error::{Result, ensure},
    names::{Names, Pair},
    settings::Settings,
    tensor::{ByName, layer_field},
};

const MODEL_NAMES: &[Pair] =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER_NAMES: &[Pair] = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("post_attention_norm", "mixer_output_norm"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.conv.weight", "conv.taps"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d.weight", "linear_attn.taps"),
    ("ssm_a", "linear_attn.decay"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("post_ffw_norm", "mlp_output_norm"),
    ("ffn_gate_inp.weight", "mlp.router"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp.weight", "mlp.shared_router"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// Holds [`Rope::divisors`](crate::Rope::divisors).
const ROPE_FREQS: &str = "rope_freqs.weight";

/// Calls `work` with the table of names, in which a family's exceptions come first.
fn with_names<T>(family: Family, work: impl FnOnce(&Names) -> T) -> T {
    let (model, layer): (&[Pair], &[Pair]) = match family {
        Family::Lfm2 => (&[("token_embd_norm", "model.norm")], &[]),
        Family::Qwen35 | Family::Qwen35Moe => (&[], &[("post_attention_norm", "post_attention_layernorm")]),
        _ => (&[], &[]),
    };
    work(&Names {
        model: &[model, MODEL_NAMES].concat(),
        layer_prefix: ("blk.", LAYER),
        layer: &[layer, LAYER_NAMES].concat(),
    })
}

pub(super) fn import(tensors: &mut Tensors, settings: &Settings, family: Family) -> Result<DecoderConfig> {
    let vocab = tensors.require("token_embd.weight")?.shape()[0];
    let config = config(settings, family, vocab, tensors.remove(ROPE_FREQS))?;
    // These layers guess further tokens, and the model's own output does not depend on them.
    let guessing = config.layers.len()..settings.need("block_count", Settings::count)?;
    tensors.retain(|name, _| !layer_field(name, "blk.").is_some_and(|(layer, _)| guessing.contains(&layer)));
    separate_merged(tensors, &config)?;
    with_names(family, |names| tensors.rename(|name| names.canonical(name)))?;
    tensors.update(|name, tensor| match *tensor.shape() {
        [width] if name.ends_with(".shared_router") => tensor.reshaped(&[1, width]),
        _ => Ok(tensor),
    })?;
    arrange::split_gates(tensors, &config)?;
    arrange::unstack_experts(tensors, &config)?;
    tensors.check_shapes(config.tensor_shapes())?;
    if family.traits().interleaved_pairs {
        arrange::split_rope_pairs(tensors, &config)?;
    }
    Ok(config)
}

/// Newer files put projections that share their input one above the other.
fn separate_merged(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    for (index, layer) in config.layers.iter().enumerate() {
        let mut separate = |merged: &str, parts: &[(&str, usize)]| {
            for kind in ["weight", "bias"] {
                let name = format!("blk.{index}.{merged}.{kind}");
                let Some(tensor) = tensors.remove(&name) else { continue };
                let total = parts.iter().map(|(_, rows)| *rows).fold(0, usize::saturating_add);
                tensor.expect_rows(total).map_err(|error| error.in_tensor(&name))?;
                let mut start = 0;
                for &(part, rows) in parts {
                    tensors
                        .add(format!("blk.{index}.{part}.{kind}"), tensor.slice_rows(start..start + rows))?;
                    start += rows;
                }
            }
            Ok::<_, crate::Error>(())
        };
        match layer.mixer {
            Mixer::Attention(attention) => {
                let queries = attention.heads * attention.head_size * if attention.gated { 2 } else { 1 };
                let keys = attention.kv_heads * attention.head_size;
                separate("attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])?;
            }
            Mixer::DeltaNet(delta) => {
                separate(
                    "attn_qkv_gate",
                    &[("attn_qkv", delta.channels()), ("attn_gate", delta.value_width())],
                )?;
                separate(
                    "ssm_beta_alpha",
                    &[("ssm_beta", delta.value_heads), ("ssm_alpha", delta.value_heads)],
                )?;
            }
            Mixer::ShortConv(_) => {}
        }
    }
    Ok(())
}

pub(super) fn export(mut tensors: Tensors, config: &DecoderConfig) -> Result<Export> {
    let family = config.family;
    tensors.check_shapes(config.tensor_shapes())?;
    let settings = write::settings(config)?;
    if family.traits().interleaved_pairs {
        arrange::join_rope_pairs(&mut tensors, config)?;
    }
    arrange::join_gates(&mut tensors, config)?;
    arrange::stack_experts(&mut tensors, config)?;
    // llama.cpp takes these only in F32.
    tensors.update(|name, tensor| match name.rsplit('.').next() {
        Some("taps" | "router") => tensor.widened(),
        Some("shared_router") => tensor.widened()?.flattened(),
        _ => Ok(tensor),
    })?;
    let mut tensors = with_names(family, |names| names.stored(tensors))?;
    let rope = &config.ropes[0];
    if let Some(divisors) = rope.divisors.as_ref().filter(|_| write::stated_stretch(config).is_none()) {
        ensure!(
            family == Family::Llama,
            Unsupported,
            "GGUF cannot express this RoPE scaling for {}",
            family.name()
        );
        tensors.add(ROPE_FREQS.to_owned(), Tensor::from_f32(&[divisors.len()], divisors))?;
    }
    Ok(Export { architecture: family.name(), settings, tensors })
}
