use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

/// Why a model could not be fetched. Each prints as one line, and never shows the token.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{0:?} is not OWNER/REPO, OWNER/REPO:TYPE, OWNER/REPO/FILE or OWNER/REPO@REVISION[/FILE]")]
    BadName(String),
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE is set")]
    Offline(String),
    #[error("{0} was not found on the hub")]
    NotFound(String),
    /// The hub also answers so for a repository that does not exist.
    #[error(
        "the hub refused {what} (HTTP {status}): check the name; a private or gated model needs an HF_TOKEN with access"
    )]
    Denied { what: String, status: u16 },
    #[error("{0} holds no model file")]
    NoModel(String),
    #[error("{repo} holds several models; name one as {repo}/FILE: {}", files.join(", "))]
    SeveralModels { repo: String, files: Vec<String> },
    #[error("{repo} has no GGUF file of the type {tag}; it has {}", files.join(", "))]
    NoSuchType { repo: String, tag: String, files: Vec<String> },
    /// [`Hub::check`](crate::Hub::check) refused the model.
    #[error("{what} cannot run, so its weights were not downloaded: {reason}")]
    Unsupported { what: String, reason: String },
    #[error(
        "{what} has {:.1} GB, and the hub serves at most 50 GB over plain HTTP: choose a split copy, or fetch it with `hf download`",
        *bytes as f64 / 1e9
    )]
    TooLarge { what: String, bytes: u64 },
    #[error("{0} is being downloaded")]
    InUse(String),
    /// A failure that may pass: no connection, a cut one, or a busy server, which may say how long to wait.
    #[error("cannot download {what}: {reason}")]
    Network { what: String, reason: String, retry_after: Option<Duration> },
    /// An answer that a hub should not give.
    #[error("cannot download {what}: {reason}")]
    BadReply { what: String, reason: String },
    #[error("{0} does not match the hub's checksum, and was discarded")]
    Checksum(String),
    #[error("cannot use {}: {cause}", path.display())]
    Cache { path: PathBuf, cause: io::Error },
}

/// The result of this crate's fallible functions.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn network(what: &str, reason: impl ToString) -> Self {
        Self::Network {
            what: what.into(),
            reason: reason.to_string().replace(char::is_control, " "),
            retry_after: None,
        }
    }

    pub(crate) fn bad_reply(what: &str, reason: impl Into<String>) -> Self {
        Self::BadReply { what: what.into(), reason: reason.into() }
    }

    /// For `map_err`.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Cache { path: path.into(), cause }
    }
}
