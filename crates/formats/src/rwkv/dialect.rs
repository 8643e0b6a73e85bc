//! Raw RWKV weights, as training leaves them, under each family's names.

use redpoll_core::DType;

use super::{field, is_low_rank, version};
use crate::{
    Format, RwkvVersion, Tensor, Tensors,
    error::Result,
    tensor::{ByName, layer_field},
};

/// The wrappers of Hugging Face's v4 to v6, the official v7, fla, and DeepSpeed.
const PREFIXES: [&str; 4] = ["rwkv.", "rwkv7.", "model.", "_forward_module."];

/// Parts of Hugging Face's and fla's names, and BlinkDL's for them.
const PARTS: [(&str, &str); 21] = [
    ("embeddings", "emb"),
    ("pre_ln", "ln0"),
    ("attention", "att"),
    ("feed_forward", "ffn"),
    ("time_mix_key", "time_mix_k"),
    ("time_mix_value", "time_mix_v"),
    ("time_mix_receptance", "time_mix_r"),
    ("time_mix_gate", "time_mix_g"),
    ("layers", "blocks"),
    ("norm", "ln_out"),
    ("lm_head", "head"),
    ("pre_norm", "ln0"),
    ("attn_norm", "ln1"),
    ("ffn_norm", "ln2"),
    ("attn", "att"),
    ("r_proj", "receptance"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("o_proj", "output"),
    ("g_norm", "ln_x"),
    ("x_x", "x_rwkvag"),
];

/// fla spells `w1`, `w2` and `w0` as two linear layers, and likewise for `a`, `v` and `g`.
const FLA_LOW_RANK: [(&str, &str); 3] =
    [("_lora.lora.0.weight", "1"), ("_lora.lora.2.weight", "2"), ("_lora.lora.2.bias", "0")];

/// BlinkDL's name for a tensor. web-rwkv's names need their context: see [`Dialect::adopt`].
pub(crate) fn blinkdl_name(name: &str) -> String {
    let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    let (stem, digit) = FLA_LOW_RANK
        .iter()
        .find_map(|(suffix, digit)| Some((name.strip_suffix(suffix)?, *digit)))
        .unwrap_or((name, ""));
    let parts =
        stem.split('.').map(|part| PARTS.iter().find(|(from, _)| *from == part).map_or(part, |pair| pair.1));
    parts.collect::<Vec<_>>().join(".") + digit
}

/// How a file's tensors differ from BlinkDL's, apart from what [`blinkdl_name`] undoes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    BlinkDl,
    /// Low-rank matrices are `[out, in]`.
    Fla,
    /// Low-rank matrices and states are transposed, `time_maa` is called `time_mix`, and
    /// `time_faaaa` is called `time_first`.
    WebRwkv,
}

impl Dialect {
    /// The dialect of a whole model. Its weights may also have been copied to safetensors unchanged,
    /// so the container alone does not tell.
    pub fn of_model(tensors: &Tensors, format: Format) -> Self {
        let shape = |name: &str| tensors.get(name).map(Tensor::shape);
        let is_web_rwkv = || {
            let embedding = tensors.get("emb.weight")?;
            let width = embedding.shape().last()?;
            let down = ["w1", "a1", "g1"].map(|name| shape(&format!("blocks.0.att.{name}")));
            let oblong = down.into_iter().flatten().find(|shape| shape.first() != shape.last());
            Some(match (version(tensors), oblong) {
                (RwkvVersion::V7, Some(shape)) => shape.last() == Some(width),
                (RwkvVersion::V7, None) => embedding.dtype() == DType::F16,
                // BlinkDL's own `time_first` has one value a head.
                (RwkvVersion::V5_2, _) => tensors.get("blocks.0.att.time_first")?.count() == *width,
                _ => false,
            })
        };
        if format == Format::Safetensors && is_web_rwkv() == Some(true) {
            Self::WebRwkv
        } else {
            Self::of_names(tensors)
        }
    }

    /// The dialect as far as names show it.
    pub fn of_names(tensors: &Tensors) -> Self {
        if tensors.keys().any(|name| name.contains("_lora.lora.")) { Self::Fla } else { Self::BlinkDl }
    }

    /// Gives `tensors` ggmf's names and stored forms. They are a whole model, or a part of one whose
    /// version is `known`.
    pub fn adopt(self, tensors: &mut Tensors, known: Option<RwkvVersion>) -> Result<()> {
        tensors.rename(blinkdl_name)?;
        if self == Self::WebRwkv && known != Some(RwkvVersion::V4) {
            let is_v6 = known == Some(RwkvVersion::V6) || tensors.contains_key("blocks.0.att.time_mix_x");
            tensors.rename(|name| {
                let name = name.replace("time_first", "time_faaaa");
                if is_v6 { name.replace("time_mix", "time_maa") } else { name }
            })?;
        }
        let version = known.unwrap_or_else(|| version(tensors));
        let is_v5 = matches!(version, RwkvVersion::V5_1 | RwkvVersion::V5_2);
        // In f64, so that systems' math libraries agree on the f32 that a saved state's fingerprint covers.
        tensors.update(|name, tensor| match field(name) {
            "att.time_decay" if version == RwkvVersion::V4 => {
                Ok(tensor.map(|raw| -f64::from(raw).exp() as f32))
            }
            "att.time_decay" if is_v5 => Ok(tensor.map(|raw| (-f64::from(raw).exp()).exp() as f32)),
            "att.time_first" if is_v5 => Ok(tensor.map(|raw| f64::from(raw).exp() as f32)),
            // BlinkDL's is [head][value][key] in every version; the flat state's is so only in v7.
            "att.time_state" if (version == RwkvVersion::V7) == (self == Self::WebRwkv) => {
                tensor.transposed()
            }
            "ffn.s1" | "ffn.s2" => tensor.transposed(),
            field if is_low_rank(field) && self == Self::BlinkDl => tensor.transposed(),
            _ => Ok(tensor),
        })?;
        fuse_mixes(tensors)
    }
}

/// Joins v7's six token-shift vectors, by name and not by their order in the file.
fn fuse_mixes(tensors: &mut Tensors) -> Result<()> {
    let fields = tensors.keys().filter_map(|name| layer_field(name, "blocks."));
    let layers: Vec<usize> =
        fields.filter(|&(_, field)| field == "att.x_r").map(|(layer, _)| layer).collect();
    for layer in layers {
        let take = |mix| tensors.take(&format!("blocks.{layer}.att.x_{mix}"));
        let mixes = "rwkvag".chars().map(take).collect::<Result<_>>()?;
        let name = format!("blocks.{layer}.att.x_rwkvag");
        let fused = Tensor::stack(mixes).map_err(|error| error.in_tensor(&name))?;
        tensors.add(name, fused)?;
    }
    Ok(())
}
