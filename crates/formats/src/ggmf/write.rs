//! Writes ggmf files as rwkv.cpp's converter and quantizer do.

use std::{ops::ControlFlow, path::Path};

use redpoll_core::{
    DType,
    quantize::{Rounding, has_quantizer},
};

use super::{File, Header, MAGIC, TYPES};
use crate::{
    Architecture, Checkpoint, Progress, RwkvConfig, RwkvVersion, Tensor,
    error::{Result, ensure, error},
    output::{Piece, write_file},
    rwkv::{field, is_low_rank},
    tensor::{ByName, layer_field},
};

/// Writes an RWKV `checkpoint` as a file that rwkv.cpp runs. Matrices keep their types where ggmf has
/// them; the rest is widened to F32. A failure leaves `path` as it was.
pub fn write(
    checkpoint: &Checkpoint,
    path: &Path,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<()> {
    File::from_checkpoint(checkpoint).map_err(|error| error.in_file(path))?.write(path, progress)
}

pub(crate) fn type_id(dtype: DType, names: &[&str]) -> Option<u32> {
    names.iter().position(|name| *name == dtype.to_string()).map(|id| id as u32)
}

fn ggmf_type_id(dtype: DType) -> Result<u32> {
    type_id(dtype, &TYPES).ok_or_else(|| error!(Unsupported, "ggmf has no type {dtype}"))
}

fn to_u32(size: usize) -> Result<u32> {
    size.try_into().map_err(|_| error!(Unsupported, "ggmf cannot hold a size of {size}"))
}

impl File {
    fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let Architecture::Rwkv(config) = &checkpoint.architecture else {
            return Err(error!(Unsupported, "ggmf holds only RWKV models: write GGUF instead"));
        };
        let mut tensors = checkpoint.tensors.clone();
        tensors.update(|name, tensor| stored_form(name, &tensor, config))?;
        let header = Header {
            version: 101,
            vocab: to_u32(config.vocab)?,
            width: to_u32(config.width)?,
            layers: to_u32(config.layers)?,
            dtype: tensors.require("blocks.0.att.key.weight")?.dtype(),
        };
        let mut tensors: Vec<_> = tensors.into_iter().collect();
        tensors.sort_by_key(|(name, _)| match layer_field(name, "blocks.") {
            Some((layer, _)) => (1, layer),
            None if name == "emb.weight" => (0, 0),
            None => (2, usize::from(name == "head.weight")),
        });
        Ok(Self { header, tensors })
    }

    /// The file that rwkv.cpp's quantizer makes of this F32 or F16 one, with its rounding and its
    /// choice of tensors. The work waits for [`write`](Self::write).
    pub fn quantized(&self, dtype: DType) -> Result<Self> {
        ensure!(dtype.is_quantized(), Unsupported, "{dtype} is not a quantized type");
        ensure!(has_quantizer(dtype), Unsupported, "Redpoll does not quantize to {dtype}");
        ggmf_type_id(dtype)?;
        let present = self.header.dtype;
        ensure!(!present.is_quantized(), Unsupported, "the model is already quantized, to {present}");
        let tensors = self.tensors.iter().map(|(name, tensor)| {
            let target = if is_quantizable(name, tensor) { dtype } else { tensor.dtype() };
            let tensor =
                tensor.converted(target, Rounding::Extremes).map_err(|error| error.in_tensor(name))?;
            Ok((name.clone(), tensor))
        });
        Ok(Self {
            header: Header { version: 101, dtype, ..self.header },
            tensors: tensors.collect::<Result<_>>()?,
        })
    }

    /// Writes the header and tensors as they are. A failure leaves `path` as it was.
    pub fn write(&self, path: &Path, progress: impl FnMut(Progress) -> ControlFlow<()>) -> Result<()> {
        let written = self.pieces().and_then(|(pieces, end)| write_file(path, &pieces, &end, progress));
        written.map_err(|error| error.in_file(path))
    }

    /// The pieces, and the header if no tensor follows it.
    fn pieces(&self) -> Result<(Vec<Piece<'_>>, Vec<u8>)> {
        let Header { version, vocab, width, layers, dtype } = self.header;
        let mut lead = MAGIC.to_vec();
        lead.extend(
            [version, vocab, width, layers, ggmf_type_id(dtype)?].map(u32::to_le_bytes).as_flattened(),
        );
        let mut pieces = Vec::new();
        for (name, tensor) in &self.tensors {
            let rank = tensor.shape().len();
            let dtype = ggmf_type_id(tensor.dtype()).map_err(|error| error.in_tensor(name))?;
            ensure!((1..=3).contains(&rank), BadRank, "tensor {name:?} has {rank} axes, not 1 to 3");
            for size in [rank, name.len(), dtype as usize].iter().chain(tensor.shape().iter().rev()) {
                lead.extend(to_u32(*size)?.to_le_bytes());
            }
            lead.extend(name.as_bytes());
            pieces.push(Piece { lead: std::mem::take(&mut lead), name, tensor });
        }
        Ok((pieces, lead))
    }
}

/// Whether rwkv.cpp's quantizer converts the tensor, be it stored or canonical: every float matrix
/// but the embedding, the head and v7's low-rank ones.
pub fn is_quantizable(name: &str, tensor: &Tensor) -> bool {
    let field = field(name);
    let is_kept = matches!(name, "emb.weight" | "head.weight")
        || matches!(field, "att.r_k" | "att.x_rwkvag")
        || (is_low_rank(field) && !field.starts_with("att.time_"));
    tensor.shape().len() == 2 && !tensor.dtype().is_quantized() && !is_kept
}

/// The tensor with the axes that rwkv.cpp reads its head count from and broadcasts over.
fn stored_form(name: &str, tensor: &Tensor, config: &RwkvConfig) -> Result<Tensor> {
    let RwkvConfig { version, width, heads, .. } = *config;
    let field = field(name);
    // rwkv.cpp skips tensors that it does not know, and would run a different model.
    let is_foreign = field == "att.time_state" || field.starts_with("ffn.s");
    ensure!(!is_foreign, Unsupported, "ggmf has no place for tuned states or DeepEmbed");
    let dtype = tensor.dtype();
    ensure!(!dtype.is_rotated(), Unsupported, "ggmf has no type {dtype}: write GGUF instead");
    let shape = match field {
        "att.time_decay" | "att.time_first" | "att.time_faaaa" if version != RwkvVersion::V4 => {
            vec![heads, tensor.count() / heads, 1]
        }
        "att.x_rwkvag" => vec![6, 1, width],
        "att.r_k" => vec![heads, width / heads],
        "att.w0" | "att.a0" | "att.v0" | "att.k_k" | "att.k_a" | "ffn.x_k" => vec![1, 1, width],
        _ => tensor.shape().to_vec(),
    };
    // v6's low-rank matrices stay F32 in an F16 file, yet its quantizer converts them.
    let is_matrix = shape.len() == 2 && (name.ends_with(".weight") || is_low_rank(field));
    let keeps_type = is_matrix && (tensor.dtype().is_quantized() || !field.starts_with("att.time_"));
    let is_known_type = type_id(tensor.dtype(), &TYPES).is_some();
    if keeps_type && is_known_type { Ok(tensor.clone()) } else { tensor.widened()?.reshaped(&shape) }
}
