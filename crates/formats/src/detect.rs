//! Tells formats apart by their first bytes.

use crate::{
    Format,
    error::{Result, error},
    ggmf, gguf, llama2c,
};

pub(crate) fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}

/// The format of a file, or what it is instead of a model.
pub(crate) fn detect(bytes: &[u8]) -> Result<Format> {
    let start = &bytes[..bytes.len().min(256)];
    let text = encoding_rs::UTF_8.decode(start).0.trim_ascii_start().to_ascii_lowercase().into_bytes();
    match start {
        _ if start.starts_with(ggmf::MAGIC) => Ok(Format::Ggmf),
        _ if start.starts_with(gguf::MAGIC) => Ok(Format::Gguf),
        _ if start.starts_with(llama2c::MAGIC) || llama2c::is_legacy(start) => Ok(Format::Llama2c),
        // The length of the JSON header, then its brace.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Format::Safetensors),
        [b'P', b'K', 3, 4, ..] => Ok(Format::PyTorch),
        [] => Err(error!(ShortHeader, "the file is empty")),
        _ if is_lfs_pointer(&text) => {
            Err(error!(BadMagic, "this is a Git LFS pointer, not the model: run `git lfs pull`"))
        }
        _ if [&b"<!doctype"[..], b"<html", b"<head", b"<?xml"].iter().any(|tag| text.starts_with(tag)) => {
            Err(error!(BadMagic, "this is an HTML or XML page, not a model: download the raw file"))
        }
        [0x80, 2..=5, 0x8a, 0x0a, ..] => Err(error!(
            Unsupported,
            "this is the format of PyTorch 1.5 and earlier: save it again with a later version"
        )),
        _ if start.len() < 24 => Err(error!(ShortHeader, "{} bytes are too few for a model", start.len())),
        _ => {
            Err(error!(BadMagic, "not a model file: it is not ggmf, GGUF, safetensors, PyTorch or llama2.c"))
        }
    }
}
