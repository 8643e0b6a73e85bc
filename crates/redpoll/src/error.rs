//! The one error type.

use redpoll_core::backend::BackendError;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as one line that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    field: Option<&'static str>,
    is_transient: bool,
    pub(crate) file_kind: Option<redpoll_formats::ErrorKind>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file cannot be opened or written.
    Io,
    /// A file is damaged, or is not what it should be.
    BadFile,
    /// A file is sound, but needs something that Redpoll does not implement.
    Unsupported,
    /// An argument or a setting is out of range, or does not fit the model.
    InvalidArgument,
    /// A sequence would outgrow the model's context.
    ContextFull,
    /// The device has too little memory, or has failed.
    Device,
    /// A model cannot be fetched from the hub.
    Download,
    /// The caller stopped the work.
    Cancelled,
    /// The work does not fit in an engine's [limit on memory](crate::EngineOptions::memory).
    OutOfMemory,
    /// Redpoll has a bug, which cost only this work.
    Internal,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), field: None, is_transient: false, file_kind: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn out_of_memory(message: String, is_transient: bool) -> Self {
        Self { is_transient, ..Self::new(ErrorKind::OutOfMemory, message) }
    }

    pub(crate) fn transient(self) -> Self {
        Self { is_transient: true, ..self }
    }

    /// Whether the same work may succeed later, because other work holds the memory that it needs.
    pub fn is_transient(&self) -> bool {
        self.is_transient
    }

    pub(crate) fn not_finite() -> Self {
        Self::new(
            ErrorKind::BadFile,
            "the model's output is NaN or infinite: its weights or state are damaged",
        )
    }

    /// Blames a part of a request.
    pub(crate) fn about(self, field: &'static str) -> Self {
        Self { field: Some(field), ..self }
    }

    /// The part of a request that is at fault, if one is: `prompt`, `messages`, `negative_prompt`,
    /// `tools`, or the name of a method of [`GenerateOptions`](crate::GenerateOptions).
    pub fn field(&self) -> Option<&str> {
        self.field
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<redpoll_formats::Error> for Error {
    fn from(error: redpoll_formats::Error) -> Self {
        use redpoll_formats::ErrorKind as File;
        let kind = match error.kind() {
            File::Open | File::Write => ErrorKind::Io,
            File::Unsupported | File::BadTensorType | File::BadVersion => ErrorKind::Unsupported,
            File::Cancelled => ErrorKind::Cancelled,
            _ => ErrorKind::BadFile,
        };
        Self {
            kind,
            message: error.to_string(),
            field: None,
            is_transient: false,
            file_kind: Some(error.kind()),
        }
    }
}

impl From<redpoll_text::Error> for Error {
    fn from(error: redpoll_text::Error) -> Self {
        use redpoll_text::Error as Text;
        let kind = match error {
            Text::Read { .. } => ErrorKind::Io,
            Text::Encode(_) | Text::Template(_) => ErrorKind::InvalidArgument,
            _ => ErrorKind::BadFile,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<redpoll_hub::Error> for Error {
    fn from(error: redpoll_hub::Error) -> Self {
        Self::new(ErrorKind::Download, error.to_string())
    }
}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        Self::new(ErrorKind::Device, error.message)
    }
}
