//! Errors are objects that a call returns, so they need no state in a thread or a model.

use std::ffi::{CString, c_char};

use redpoll::ErrorKind;

use crate::boundary::{Panicked, guarded};

pub type Result<T> = std::result::Result<T, Failure>;

/// What a function that can fail returns.
pub type Status = Option<Box<Failure>>;

/// `REDPOLL_ERROR_*`.
#[derive(Clone, Copy)]
pub enum Code {
    Internal = 1,
    InvalidArgument = 2,
    Io = 3,
    BadFile = 4,
    Unsupported = 5,
    ContextFull = 6,
    Device = 7,
    Download = 8,
    Cancelled = 9,
    OutOfMemory = 10,
}

/// `redpoll_error`.
pub struct Failure {
    code: Code,
    message: CString,
}

impl Failure {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default() }
    }

    pub fn argument(message: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, message)
    }
}

impl From<Panicked> for Failure {
    fn from(panicked: Panicked) -> Self {
        Self::new(Code::Internal, panicked)
    }
}

impl From<redpoll::Error> for Failure {
    fn from(error: redpoll::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::Io => Code::Io,
            ErrorKind::BadFile => Code::BadFile,
            ErrorKind::Unsupported => Code::Unsupported,
            ErrorKind::ContextFull => Code::ContextFull,
            ErrorKind::Device => Code::Device,
            ErrorKind::Download => Code::Download,
            ErrorKind::Cancelled => Code::Cancelled,
            ErrorKind::OutOfMemory => Code::OutOfMemory,
            _ => Code::Internal,
        };
        Self::new(code, error)
    }
}

/// Runs the body of an exported function.
pub fn attempt(call: impl FnOnce() -> Result<()>) -> Status {
    guarded(call).err().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_error_code(error: Option<&Failure>) -> i32 {
    error.map_or(0, |error| error.code as i32)
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_error_message(error: Option<&Failure>) -> *const c_char {
    error.map_or(c"", |error| &error.message).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_error_free(_: Option<Box<Failure>>) {}
