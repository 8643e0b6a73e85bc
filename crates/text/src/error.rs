use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

/// The largest tokenizer or settings file that is read. The biggest in use are about 35 MB.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// A failure of this crate. Each prints as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// A file is damaged, or uses a feature that is not supported.
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    /// A vocabulary cannot be taken from GGUF arrays, or written as them.
    #[error("GGUF vocabulary: {0}")]
    Gguf(String),
    /// The tokenizer gave up on a text.
    #[error("cannot tokenize the text: {0}")]
    Encode(String),
    /// A chat template is malformed, or refused the conversation.
    #[error("chat template: {0}")]
    Template(String),
}

/// The result of this crate's fallible functions.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of a parser that does not know where its input came from.
pub(crate) type Parsed<T> = std::result::Result<T, String>;

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: one_line(reason) }
    }
}

/// Keeps text that came from a file from adding lines or terminal escapes to a message.
pub(crate) fn one_line(message: impl ToString) -> String {
    message.to_string().chars().take(400).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::Read { path: path.into(), cause })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::file(path, "larger than 128 MiB, so not a tokenizer or its settings"));
    }
    Ok(bytes)
}
