//! Which type each tensor gets when a model is quantized.

use redpoll_core::{DType, quantize::Rounding};
use redpoll_formats::{Tensor, Tensors};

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
    Projection,
}

impl Role {
    fn of(name: &str, tensor: &Tensor, tied: bool) -> Option<Self> {
        match name {
            _ if tensor.shape().len() != 2 || KEPT.iter().any(|end| name.ends_with(end)) => None,
            "head.weight" | "lm_head.weight" => Some(Self::Head),
            "model.embed_tokens.weight" if tied => Some(Self::Head),
            _ if name.ends_with("emb.weight") || name == "model.embed_tokens.weight" => Some(Self::Embedding),
            _ if name.ends_with(".weight") => Some(Self::Projection),
            _ => Some(Self::LowRank),
        }
    }

    fn dtype(self, wanted: DType, columns: usize) -> Option<DType> {
        let dtype = match self {
            _ if !wanted.is_quantized() => wanted,
            Self::LowRank => return None,
            // RWKV's embeddings can be so small that the K types' two-level scales underflow.
            Self::Embedding => DType::Q8_0,
            Self::Head if bits(wanted) < bits(DType::Q6_K) => DType::Q6_K,
            Self::Head | Self::Projection => wanted,
        };
        // Rows that are not whole K blocks get the nearest plain type that is no less exact.
        let plain = match dtype {
            DType::Q4_K => DType::Q5_0,
            DType::Q5_K => DType::Q5_1,
            _ => DType::Q8_0,
        };
        [dtype, plain].into_iter().find(|dtype| columns.is_multiple_of(dtype.block_len()))
    }
}

/// Bits in 256 values.
fn bits(dtype: DType) -> usize {
    256 / dtype.block_len() * dtype.block_bytes() * 8
}

/// Replaces a checkpoint's matrices by ones that become `wanted`, or the type that suits their
/// role, when they are read.
pub(crate) fn quantize_tensors(tensors: &mut Tensors, wanted: DType) -> crate::Result<()> {
    if !DType::NAMED.contains(&wanted) && wanted != DType::Q8_F32 {
        let names = DType::NAMED;
        return Err(crate::Error::invalid(format!(
            "Redpoll does not quantize to {wanted}: use one of {names:?}"
        )));
    }
    let tied = !tensors.contains_key("lm_head.weight");
    for (name, tensor) in tensors {
        let dtype = Role::of(name, tensor, tied).and_then(|role| role.dtype(wanted, tensor.shape()[1]));
        // Rounding again into a type that is no smaller would only add error.
        if let Some(dtype) =
            dtype.filter(|&dtype| !dtype.is_quantized() || bits(dtype) < bits(tensor.dtype()))
        {
            *tensor = tensor.converted(dtype, Rounding::LeastError)?;
        }
    }
    Ok(())
}
