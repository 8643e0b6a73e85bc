//! Writes GGUF files that llama.cpp runs.

use std::{ops::ControlFlow, path::Path};

use redpoll_core::{ALL_TYPES, Descriptor};

use super::{DEFAULT_ALIGNMENT, MAGIC, decoder, encoder, metadata::Scalar, rwkv, type_id};
use crate::{
    Architecture, Checkpoint, Metadata, Progress, Tensors, Value, balance,
    error::{Result, error},
    output::{Piece, write_file},
    tensor::{ByName, layer_field},
};

/// A model under GGUF's names.
pub(super) struct Export {
    pub architecture: &'static str,
    /// Keys without the architecture before them.
    pub settings: Vec<(&'static str, Value)>,
    pub tensors: Tensors,
}

/// A size as the `u32` that llama.cpp expects.
pub(super) fn size(size: usize) -> Result<Value> {
    u32::try_from(size).map(Value::U32).map_err(|_| error!(Unsupported, "GGUF cannot hold a size of {size}"))
}

/// Writes any `checkpoint` but RWKV-4 and 5 as a file that llama.cpp runs, unless it has rotated types. Matrices
/// keep their types where GGUF has them; the rest is widened to F32. A failure leaves `path` as it was.
///
/// The checkpoint's own metadata is carried over, and `extra` is laid on top. If neither has a
/// `tokenizer.ggml.model`, the file says that it has no vocabulary.
pub fn write(
    checkpoint: &Checkpoint,
    extra: &Metadata,
    path: &Path,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<()> {
    let mut tensors = checkpoint.tensors.clone();
    let balances = balance::take_all(&mut tensors);
    let export = match &checkpoint.architecture {
        Architecture::Rwkv(config) => rwkv::export(tensors, config),
        Architecture::Decoder(config) => decoder::export(tensors, config),
        Architecture::Encoder(config) => encoder::export(tensors, config),
    };
    let written = export.and_then(|mut export| {
        export.tensors.update(|name, tensor| {
            let is_matrix = tensor.shape().len() == 2 || name.ends_with("_exps.weight");
            let keeps_type = is_matrix && type_id(tensor.dtype()).is_some();
            if keeps_type { Ok(tensor) } else { tensor.widened() }
        })?;
        export.tensors.extend(balances);
        let mut metadata = gather_metadata(&export, &checkpoint.metadata, extra);
        if let Architecture::Encoder(config) = &checkpoint.architecture {
            metadata.insert("tokenizer.ggml.token_type_count".into(), size(config.token_types)?);
        }
        write_container(path, &metadata, &export.tensors, progress)
    });
    written.map_err(|error| error.in_file(path))
}

fn gather_metadata(export: &Export, inherited: &Metadata, extra: &Metadata) -> Metadata {
    let prefix = format!("{}.", export.architecture);
    let mut metadata = inherited.clone();
    metadata.retain(|key, _| ![&prefix, "quantize.", "split."].iter().any(|stale| key.starts_with(stale)));
    let layers =
        || export.tensors.iter().filter(|(name, _)| name.starts_with("blk.")).map(|(_, tensor)| tensor);
    let values_in =
        |dtype| layers().filter(|tensor| tensor.dtype() == dtype).map(|tensor| tensor.count()).sum::<usize>();
    // The label is shown, never acted on.
    let commonest = ALL_TYPES.iter().max_by_key(|&&dtype| values_in(dtype));
    match commonest.and_then(|&dtype| Descriptor::of(dtype).file_type) {
        Some(label) => metadata.insert("general.file_type".into(), label.into()),
        None => metadata.remove("general.file_type"),
    };
    metadata.insert("general.quantization_version".into(), 2u32.into());
    metadata.extend(extra.clone());

    metadata.remove("general.alignment");
    metadata.entry("tokenizer.ggml.model".into()).or_insert("none".into());
    metadata.insert("general.architecture".into(), export.architecture.into());
    metadata.extend(export.settings.iter().map(|(key, value)| (format!("{prefix}{key}"), value.clone())));
    metadata
}

fn write_container(
    path: &Path,
    metadata: &Metadata,
    tensors: &Tensors,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<()> {
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(name, _)| layer_field(name, "blk.").map(|(layer, _)| layer));

    let mut header = MAGIC.to_vec();
    3u32.write(&mut header);
    (tensors.len() as u64).write(&mut header);
    (metadata.len() as u64).write(&mut header);
    for (key, value) in metadata {
        key.write(&mut header);
        value.write(&mut header);
    }
    let mut offset = 0;
    for (name, tensor) in &tensors {
        name.write(&mut header);
        (tensor.shape().len() as u32).write(&mut header);
        tensor.shape().iter().rev().for_each(|&axis| (axis as u64).write(&mut header));
        type_id(tensor.dtype()).expect("other types were widened").write(&mut header);
        (offset as u64).write(&mut header);
        offset += tensor.byte_len().next_multiple_of(DEFAULT_ALIGNMENT);
    }

    header.resize(header.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
    let (mut pieces, mut lead) = (Vec::new(), header);
    for (name, tensor) in tensors {
        pieces.push(Piece { lead, name, tensor });
        lead = vec![0; tensor.byte_len().next_multiple_of(DEFAULT_ALIGNMENT) - tensor.byte_len()];
    }
    write_file(path, &pieces, &lead, progress)
}
