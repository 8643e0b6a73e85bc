//! The engine's errors, as the package's exceptions.

use pyo3::prelude::*;
use redpoll::ErrorKind;

/// They are written in Python, where a class can have two bases.
mod classes {
    pyo3::import_exception!(redpoll._errors, Error);
    pyo3::import_exception!(redpoll._errors, FileError);
    pyo3::import_exception!(redpoll._errors, BadFileError);
    pyo3::import_exception!(redpoll._errors, UnsupportedError);
    pyo3::import_exception!(redpoll._errors, InvalidArgumentError);
    pyo3::import_exception!(redpoll._errors, ContextFullError);
    pyo3::import_exception!(redpoll._errors, DeviceError);
    pyo3::import_exception!(redpoll._errors, DownloadError);
    pyo3::import_exception!(redpoll._errors, OutOfMemoryError);
}

pub fn invalid(message: impl ToString) -> PyErr {
    classes::InvalidArgumentError::new_err(message.to_string())
}

pub fn other(message: impl ToString) -> PyErr {
    classes::Error::new_err(message.to_string())
}

/// Stands in for `From`, since both error types are foreign.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for redpoll::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let message = error.to_string();
            match error.kind() {
                ErrorKind::Io => classes::FileError::new_err(message),
                ErrorKind::BadFile => classes::BadFileError::new_err(message),
                ErrorKind::Unsupported => classes::UnsupportedError::new_err(message),
                ErrorKind::InvalidArgument => invalid(message),
                ErrorKind::ContextFull => classes::ContextFullError::new_err(message),
                ErrorKind::Device => classes::DeviceError::new_err(message),
                ErrorKind::Download => classes::DownloadError::new_err(message),
                ErrorKind::OutOfMemory => classes::OutOfMemoryError::new_err(message),
                _ => other(message),
            }
        })
    }
}
