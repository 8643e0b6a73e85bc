//! Safetensors: a JSON table, then the data.

use redpoll_core::DType;
use safetensors::{Dtype, tensor::Metadata};

use crate::{
    Tensor, Tensors,
    error::{Result, error},
    source::{Cursor, Source},
    transformers::is_position_list,
};

pub(crate) fn read(source: &Source) -> Result<Tensors> {
    let mut cursor = Cursor::new(source);
    let header = cursor.size().and_then(|len| cursor.take(len));
    let header = header.ok_or_else(|| error!(ShortHeader, "the file is cut short inside its header"))?;
    // The library checks that the ranges tile the data. Checking them against the file is left to
    // `Tensor::stored`, so that the error can name a tensor.
    let table: Metadata =
        serde_json::from_slice(header).map_err(|cause| error!(Invalid, "the header is damaged: {cause}"))?;
    let mut entries: Vec<_> = table.tensors().into_iter().collect();
    entries.retain(|(name, _)| !is_position_list(name));
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let tensors = entries.into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => Err(error!(BadTensorType, "type {other:?} is not supported")),
        };
        let offset = cursor.position().saturating_add(info.data_offsets.0);
        let tensor = dtype.and_then(|dtype| Tensor::stored(dtype, &info.shape, source, offset));
        tensor.map_err(|error| error.in_tensor(&name)).map(|tensor| (name, tensor))
    });
    tensors.collect()
}
