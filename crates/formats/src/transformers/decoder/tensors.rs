//! Brings the tensors of a decoder's folder to their canonical form.

use super::{Decoder, bias_keys};
use crate::{
    Family, FeedForward, Mixer, Tensor, Tensors,
    decoder::{EMBEDDING, HEAD, LAYER, Recurrence, arrange},
    error::{Quoted, Result, ensure},
    names::{Names, Pair},
    tensor::{ByName, layer_field},
};

/// The parts that see images, and those that guess further tokens during training.
const UNUSED_PARTS: [&str; 4] = ["visual.", "vision_tower.", "multi_modal_projector.", "mtp."];

const GEMMA: &[Pair] = &[
    ("post_attention_layernorm", "mixer_output_norm"),
    ("pre_feedforward_layernorm", "post_attention_layernorm"),
    ("post_feedforward_layernorm", "mlp_output_norm"),
];

const LFM2: &[Pair] = &[
    ("operator_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("conv.conv.weight", "conv.taps"),
    ("self_attn.out_proj", "self_attn.o_proj"),
    ("self_attn.q_layernorm", "self_attn.q_norm"),
    ("self_attn.k_layernorm", "self_attn.k_norm"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
];

const QWEN: &[Pair] = &[
    ("linear_attn.conv1d.weight", "linear_attn.taps"),
    ("linear_attn.A_log", "linear_attn.decay"),
    ("mlp.gate.weight", "mlp.router"),
    ("mlp.shared_expert_gate.weight", "mlp.shared_router"),
    ("mlp.experts.gate_up_proj.weight", "mlp.experts.gate_up_proj.weight"),
    ("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj.weight"),
    ("mlp.experts.down_proj.weight", "mlp.experts.down_proj.weight"),
    ("mlp.experts.down_proj", "mlp.experts.down_proj.weight"),
];

fn is_unused(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    name.ends_with(".rotary_emb.inv_freq") || UNUSED_PARTS.iter().any(|part| name.starts_with(part))
}

fn canonical_name(family: Family, name: &str) -> String {
    // The text part has been nested in three ways, and a model saved without its head has no prefix.
    let mut bare = name;
    for wrapper in ["model.", "language_model.", "model."] {
        bare = bare.strip_prefix(wrapper).unwrap_or(bare);
    }
    let name = if bare.starts_with("lm_head.") { bare.to_owned() } else { format!("model.{bare}") };
    let layer = match family {
        Family::Gemma3 => GEMMA,
        Family::Lfm2 => LFM2,
        _ => QWEN,
    };
    Names { model: &[("model.embedding_norm", "model.norm")], layer_prefix: (LAYER, LAYER), layer }
        .canonical(&name)
}

fn starts_from_zero(family: Family, name: &str) -> bool {
    family.traits().norms_from_zero
        && name.ends_with("norm.weight")
        && !name.ends_with("linear_attn.norm.weight")
}

/// The canonical tensor that an adapter means by `name`. One that has been rearranged is refused.
pub(crate) fn adapter_target(family: Family, name: &str) -> Result<String> {
    let target = canonical_name(family, name);
    let is_rotated = target.contains(".self_attn.q_proj.") || target.contains(".self_attn.k_proj.");
    let is_rearranged = starts_from_zero(family, &target)
        || (family.traits().interleaved_in_folders && is_rotated)
        || (family.traits().recurrence == Some(Recurrence::DeltaNet) && target.contains(".linear_attn."))
        || (family.traits().gated_attention && target.contains(".self_attn.q_proj."));
    ensure!(
        !is_rearranged,
        Unsupported,
        "an adapter cannot change tensor {}: merge it into the model with PEFT",
        Quoted(name)
    );
    Ok(target)
}

impl Decoder {
    /// Renames, rearranges and checks a folder's tensors.
    pub(in crate::transformers) fn adopt(&self, tensors: &mut Tensors) -> Result<()> {
        let family = self.config.family;
        tensors.retain(|name, _| !is_unused(name));
        tensors.rename(|name| canonical_name(family, name))?;
        tensors.update(|name, tensor| match (layer_field(name, LAYER), tensor.shape()) {
            (Some((_, "conv.taps" | "linear_attn.taps")), &[channels, 1, taps]) => {
                tensor.reshaped(&[channels, taps])
            }
            (Some((_, "linear_attn.decay")), _) => Ok(tensor.map(|logarithm| -logarithm.exp())),
            _ if starts_from_zero(family, name) => Ok(tensor.map(|weight| 1.0 + weight)),
            _ => Ok(tensor),
        })?;
        self.tie_head(tensors)?;
        arrange::split_gates(tensors, &self.config)?;
        arrange::unstack_experts(tensors, &self.config)?;
        tensors.check_shapes(self.config.tensor_shapes())?;
        self.check_biases(tensors)?;
        if family.traits().interleaved_in_folders {
            arrange::split_rope_pairs(tensors, &self.config)?;
        }
        arrange::deal_value_heads(tensors, &self.config)
    }

    /// A head that differs from the embedding is used whatever the settings say, as in `transformers`.
    fn tie_head(&self, tensors: &mut Tensors) -> Result<()> {
        if !self.tied {
            return tensors.require(HEAD).map(drop);
        }
        let Some(head) = tensors.remove(HEAD) else { return Ok(()) };
        match tensors.get(EMBEDDING) {
            // Of two names for one tensor, safetensors keeps either.
            None => tensors.add(EMBEDDING.to_owned(), head),
            Some(embedding) if same_values(embedding, &head)? => Ok(()),
            Some(_) => tensors.add(HEAD.to_owned(), head),
        }
    }

    /// The engine uses whichever biases it finds, so they must be the ones that the settings ask for.
    fn check_biases(&self, tensors: &Tensors) -> Result<()> {
        let [attention_key, mlp_key] = bias_keys(self.config.family);
        for (index, layer) in self.config.layers.iter().enumerate() {
            let check = |projection: &str, wanted: bool, key: &str| {
                let name = format!("{LAYER}{index}.{projection}_proj.bias");
                if wanted {
                    return tensors.require(&name).map(drop);
                }
                ensure!(
                    !tensors.contains_key(&name),
                    Invalid,
                    "tensor {} is present, but config.json does not set {key}",
                    Quoted(&name)
                );
                Ok(())
            };
            if let Mixer::Attention(_) = layer.mixer {
                for part in ["q", "k", "v", "o"] {
                    let wanted =
                        if self.config.family == Family::Qwen2 { part != "o" } else { self.attention_bias };
                    check(&format!("self_attn.{part}"), wanted, attention_key)?;
                }
            }
            if let FeedForward::Dense { .. } = layer.feed_forward {
                for part in ["gate", "up", "down"] {
                    check(&format!("mlp.{part}"), self.mlp_bias, mlp_key)?;
                }
            }
        }
        Ok(())
    }
}

/// Compares some rows at a time, so that neither matrix is ever wholly in memory.
fn same_values(one: &Tensor, other: &Tensor) -> Result<bool> {
    const ROWS: usize = 4096;
    let &[rows, _] = one.shape() else { return Ok(false) };
    if one.shape() != other.shape() {
        return Ok(false);
    }
    for start in (0..rows).step_by(ROWS) {
        let [one, other] = [one, other].map(|matrix| matrix.slice_rows(start..rows.min(start + ROWS)));
        let same = if one.dtype() == other.dtype() {
            *one.bytes()? == *other.bytes()?
        } else {
            one.to_f32()? == other.to_f32()?
        };
        if !same {
            return Ok(false);
        }
    }
    Ok(true)
}
