//! Why a file was refused.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

/// The class of an [`Error`]. Each variant gives the value that librwkv has for it, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An input or output cannot be opened (0x202).
    Open,
    /// The file is empty or ends inside its header (0x204).
    ShortHeader,
    /// The file is in no known format; it may be a web page or a Git LFS pointer (0x206).
    BadMagic,
    /// The format's version is unknown (0x207).
    BadVersion,
    /// A ggmf header's type is unknown or removed, or is quantized in version 100 (0x208).
    BadHeaderType,
    /// A tensor's type is unknown or not supported (0x408).
    BadTensorType,
    /// A tensor has more or fewer axes than the format allows (0x40A).
    BadRank,
    /// The file ends inside a tensor's header (0x404).
    TensorHeaderCut,
    /// The file ends inside a tensor's data (0x40E, since later tensors are then missing).
    TensorDataCut,
    /// A ggmf file ends inside the data of `head.weight`, its last tensor (0x404).
    LastTensorCut,
    /// A tensor that the model needs is absent (0x40E).
    MissingTensor,
    /// The embedding's shape is not the one that the header gives (0x40B).
    EmbeddingShape,
    /// Any other tensor has an impossible shape.
    BadShape,
    /// A field is damaged or contradicts another.
    Invalid,
    /// The file is sound, but asks for something that is not implemented.
    Unsupported,
    /// An output cannot be written (0x205).
    Write,
    /// The progress callback stopped the writing.
    Cancelled,
}

/// One line that names the file, the tensor or field, and what is wrong with it.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    kind: ErrorKind,
    path: Option<PathBuf>,
    message: String,
}

impl Error {
    /// An error that names no file yet.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, path: None, message: message.into() }
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Names the file at fault, unless one is named already.
    #[must_use]
    pub fn in_file(mut self, path: &Path) -> Self {
        self.path.get_or_insert_with(|| path.to_owned());
        self
    }

    /// Names the tensor at fault.
    pub(crate) fn in_tensor(self, name: &str) -> Self {
        Self { message: format!("tensor {}: {}", Quoted(name), self.message), ..self }
    }

    pub(crate) fn cannot_open(path: &Path, cause: &io::Error) -> Self {
        error!(Open, "cannot be opened: {cause}").in_file(path)
    }

    pub(crate) fn missing(name: &str) -> Self {
        error!(MissingTensor, "tensor {} is missing", Quoted(name))
    }
}

impl fmt::Display for Error {
    /// Messages quote the file's own text, which must not break the line or drive a terminal.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = self.path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default();
        prefix.chars().chain(self.message.chars()).try_for_each(|character| {
            if character.is_control() {
                write!(f, "{}", character.escape_default())
            } else {
                write!(f, "{character}")
            }
        })
    }
}

/// Shows text from a file in quotes, cut short if it is longer than any real name.
pub(crate) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = self.0.floor_char_boundary(120);
        write!(f, "\"{}{}\"", &self.0[..end], if end < self.0.len() { "…" } else { "" })
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// An [`Error`] of the given [`ErrorKind`], with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
