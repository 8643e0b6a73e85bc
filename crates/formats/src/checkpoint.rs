//! A model, whatever container it came from.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use redpoll_core::DType;

use crate::{
    Architecture, Error, Metadata, Tensor, Tensors,
    balance::is_balance,
    detect::{detect, is_lfs_pointer},
    error::{Result, error},
    ggmf, gguf, llama2c, pytorch, safetensors,
    source::Source,
    transformers,
};

/// A kind of model file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// rwkv.cpp's.
    Ggmf,
    /// llama.cpp's.
    Gguf,
    /// Hugging Face's, and web-rwkv's `.st`.
    Safetensors,
    /// What `torch.save` writes: `.pth` and `pytorch_model.bin`.
    PyTorch,
    /// llama2.c's.
    Llama2c,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ggmf => "ggmf",
            Self::Gguf => "GGUF",
            Self::Safetensors => "safetensors",
            Self::PyTorch => "PyTorch",
            Self::Llama2c => "llama2.c",
        })
    }
}

/// A model's settings and tensors. Clones share the files.
///
/// Opening one reads only headers, unless a head that is said to be tied must be compared with the embedding.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The container that it came from.
    pub format: Format,
    /// Its counts are non-zero and, but for a decoder's context, backed by tensors of that size.
    pub architecture: Architecture,
    /// The weights. Matrices are `[out, in]`. Names that are not known are kept, and only the shapes
    /// that `architecture` rests on have been checked.
    ///
    /// RWKV has ggmf's names and stored forms: `time_decay` is `−exp(raw)` in v4, `exp(−exp(raw))` in
    /// v5 and raw in v6. Per-channel vectors are `[C]`, but 5.1's `time_decay` and `time_first` are
    /// `[H]`. `att.x_rwkvag` is `[6, C]` and `att.time_maa_w2` is `[5, C, D]`. A tuned
    /// `att.time_state` is `[H, key, value]` in v5 and v6, and `[H, value, key]` in v7.
    ///
    /// The others' tensors are listed with [`DecoderConfig`](crate::DecoderConfig) and
    /// [`EncoderConfig`](crate::EncoderConfig).
    pub tensors: Tensors,
    /// A GGUF file's keys and values; empty for other formats.
    pub metadata: Metadata,
    /// Where tokenizer files would sit. Symbolic links are not resolved.
    pub folder: PathBuf,
    /// The type in a ggmf file's header.
    pub ggmf_type: Option<DType>,
}

impl Checkpoint {
    /// Opens a model file, a Hugging Face folder, or a folder that holds one model file.
    /// Formats are told apart by their content.
    pub fn open(path: &Path) -> Result<Self> {
        let opened = if path.is_dir() { open_folder(path) } else { open_file(path) };
        opened.map_err(|error| error.in_file(path))
    }

    /// Reads a model file that is held in memory and needs no `config.json`.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        read(&Source::Owned(bytes.into()), None)
    }

    /// A checkpoint of tensors that are already canonical.
    pub fn new(format: Format, architecture: Architecture, tensors: Tensors) -> Self {
        let (metadata, folder) = (Metadata::new(), PathBuf::from("."));
        Self { format, architecture, tensors, metadata, folder, ggmf_type: None }
    }

    /// The tensors that are the model's parameters, which [balances](crate::balance) are not.
    pub fn weights(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter().filter(|(name, _)| !is_balance(name)).map(|(_, tensor)| tensor)
    }
}

/// The folder that holds `path`.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn open_file(path: &Path) -> Result<Checkpoint> {
    let folder = folder_of(path);
    let checkpoint = read(&Source::open(path)?, Some(path))?;
    Ok(Checkpoint { folder: folder.to_owned(), ..checkpoint })
}

fn read(source: &Source, path: Option<&Path>) -> Result<Checkpoint> {
    let folder = path.map(folder_of);
    let checkpoint = match detect(source)? {
        Format::Ggmf => ggmf::read(source),
        Format::Gguf => gguf::read(source, path),
        Format::Llama2c => llama2c::read(source),
        Format::Safetensors => transformers::read(folder, Format::Safetensors, safetensors::read(source)?),
        Format::PyTorch => transformers::read(folder, Format::PyTorch, pytorch::read(source)?),
    };
    // Parsing touched a page or more at each tensor's header.
    source.release(0..source.len());
    checkpoint
}

fn open_folder(folder: &Path) -> Result<Checkpoint> {
    if let Some((format, tensors)) = transformers::find_weights(folder)? {
        let checkpoint = transformers::read(Some(folder), format, tensors)?;
        return Ok(Checkpoint { folder: folder.to_owned(), ..checkpoint });
    }
    let entries = fs::read_dir(folder).map_err(|cause| Error::cannot_open(folder, &cause))?;
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    // A split model counts once, and the file that lets a model see images is no model itself.
    let is_projector =
        |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("mmproj"));
    files.retain(|path| !is_projector(path));
    files.retain(|path| {
        let first = gguf::first_part(path);
        first == *path || !first.exists()
    });
    files.sort();
    let files_that = |test: fn(&[u8]) -> bool| {
        files.iter().filter(move |path| Source::open(path).is_ok_and(|source| test(&source)))
    };
    let models: Vec<_> = files_that(|bytes| detect(bytes).is_ok()).collect();
    match models[..] {
        // A pointer's own error says what to do about it.
        [] => match files_that(is_lfs_pointer).next() {
            Some(pointer) => Checkpoint::open(pointer),
            None => Err(error!(Open, "the folder holds no model file")),
        },
        [model] => Checkpoint::open(model),
        [first, ..] => Err(error!(
            Open,
            "the folder holds {} model files: name one, such as {}",
            models.len(),
            first.display()
        )),
    }
}
