//! Which type each tensor gets when a model is quantized.

use redpoll_core::{DType, quantize::has_quantizer};
use redpoll_formats::{Tensor, Tensors, balance};

use crate::{Error, Result};

/// How the names end of small matrices that keep their type whatever is asked for: those that are read
/// as vectors, and routers, where rounding would change which experts run.
const KEPT: [&str; 6] = [".x_rwkvag", ".taps", ".router", ".shared_router", "position_emb", "type_emb"];

/// What a matrix does, as far as its precision is concerned.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Produces the logits, where rounding shows the most.
    Head,
    /// Only looked up, so its type costs no time.
    Embedding,
    /// Small, and feeds a decay or a gate.
    LowRank,
    /// RWKV's `ffn.value`. Rotating its inputs would lose their zeros, which are skipped.
    AfterRelu,
    /// A projection that gains more from another bit than the rest do.
    Sensitive,
    /// Any other `down_proj`, which is the next to gain.
    Down,
    Projection,
}

impl Role {
    fn of(name: &str, tensor: &Tensor, tied: bool, layers: usize) -> Option<Self> {
        let layer = name.split('.').find_map(|part| part.parse::<usize>().ok());
        // The first eighth of the layers, and the last twelfth.
        let is_outer = layer.is_some_and(|layer| layer < layers.div_ceil(8) || layer >= layers - layers / 12);
        match name {
            _ if tensor.shape().len() != 2 || KEPT.iter().any(|end| name.ends_with(end)) => None,
            "head.weight" | "lm_head.weight" => Some(Self::Head),
            "model.embed_tokens.weight" if tied => Some(Self::Head),
            _ if name.ends_with("emb.weight") || name == "model.embed_tokens.weight" => Some(Self::Embedding),
            _ if name.ends_with("ffn.value.weight") => Some(Self::AfterRelu),
            _ if name.ends_with("v_proj.weight") || name.ends_with("att.value.weight") => {
                Some(Self::Sensitive)
            }
            _ if name.ends_with("mlp.down_proj.weight") && is_outer => Some(Self::Sensitive),
            _ if name.ends_with("mlp.down_proj.weight") => Some(Self::Down),
            _ if name.ends_with(".weight") => Some(Self::Projection),
            _ => Some(Self::LowRank),
        }
    }

    /// The first of its choices whose blocks divide a row.
    fn dtype(self, wanted: DType, is_calibrated: bool, columns: usize) -> Option<DType> {
        let choices = match self {
            _ if wanted.is_rotated() => self.rotated_choices(wanted),
            // This is the size of llama.cpp's Q4_K_M. Plain Q4_K keeps its bytes, since states are tied to them.
            Self::Sensitive | Self::Down if is_calibrated && wanted == DType::Q4_K => {
                self.choices(DType::Q5_K)
            }
            _ => self.choices(wanted),
        };
        choices.into_iter().find(|dtype| columns.is_multiple_of(dtype.block_len()))
    }

    fn choices(self, wanted: DType) -> Vec<DType> {
        let dtype = match self {
            _ if !wanted.is_quantized() => wanted,
            Self::LowRank => return Vec::new(),
            // RWKV's embeddings can be so small that the K types' two-level scales underflow.
            Self::Embedding => DType::Q8_0,
            Self::Head if bits(wanted) < bits(DType::Q6_K) => DType::Q6_K,
            _ => wanted,
        };
        // Rows that are not whole K blocks get the nearest plain type that is no less exact.
        let plain = match dtype {
            DType::Q4_K => DType::Q5_0,
            DType::Q5_K => DType::Q5_1,
            _ => DType::Q8_0,
        };
        vec![dtype, plain]
    }

    fn rotated_choices(self, wanted: DType) -> Vec<DType> {
        use DType::{Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, R4, R5, R8};
        match (self, wanted) {
            (Self::Embedding, _) | (Self::AfterRelu, R8) => vec![Q8_0],
            (Self::LowRank, _) | (_, R8) => vec![R8, Q8_0],
            (Self::AfterRelu, R4) => vec![Q4_K, Q4_0],
            (Self::AfterRelu, _) => vec![Q5_K, Q5_0],
            (Self::Head, R5) => vec![Q6_K, R8, Q8_0],
            (Self::Head, _) => vec![R5, Q8_0],
            (Self::Down | Self::Projection, R4) => vec![R4, Q4_0],
            (Self::Sensitive | Self::Down | Self::Projection, _) => vec![R5, Q5_0],
        }
    }
}

/// Bits in 256 values.
fn bits(dtype: DType) -> usize {
    256 / dtype.block_len() * dtype.block_bytes() * 8
}

/// Whether plain rounding would make `dtype` too coarse to use.
pub(crate) fn needs_calibration(dtype: DType) -> bool {
    matches!(dtype, DType::R4 | DType::R5)
}

/// Replaces a checkpoint's matrices by ones that become `wanted`, or the type that suits their
/// role, when they are read. Returns the names of those that are now quantized anew and multiplied.
pub(crate) fn quantize_tensors(
    tensors: &mut Tensors,
    wanted: DType,
    is_calibrated: bool,
) -> Result<Vec<String>> {
    if !has_quantizer(wanted) {
        let names = [DType::NAMED, DType::ROTATED].concat();
        return Err(Error::invalid(format!("Redpoll does not quantize to {wanted}: use one of {names:?}")));
    }
    let tied = !tensors.contains_key("lm_head.weight");
    let layers = tensors.keys().filter(|name| name.ends_with("input_layernorm.weight")).count();
    let mut multiplied = Vec::new();
    for (name, tensor) in tensors.clone() {
        let Some(role) = Role::of(&name, &tensor, tied, layers) else { continue };
        let Some(dtype) = role.dtype(wanted, is_calibrated, tensor.columns()) else { continue };
        // Rounding again into a type that is no smaller would only add error.
        if dtype.is_quantized() && bits(dtype) >= bits(tensor.dtype()) {
            continue;
        }
        let factors = tensors.remove(&balance::name(&name));
        tensors.insert(name.clone(), balance::folded(&tensor, factors.as_ref(), dtype)?);
        if dtype.is_quantized() && role != Role::Embedding {
            multiplied.push(name);
        }
    }
    Ok(multiplied)
}
