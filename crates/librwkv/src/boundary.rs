//! What any function that C calls needs. `libllama2` compiles this file too.

use std::{
    ffi::{CStr, c_char},
    fmt::{self, Display},
    io::{self, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

/// A call was cut short by a bug. The panic hook has already said where.
pub struct Panicked;

impl Display for Panicked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an internal error stopped the call")
    }
}

/// Runs `call`. A panic that reached the C caller would abort its process.
pub fn guarded<T, E: From<Panicked>>(call: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(Panicked.into()))
}

/// Locks a context's working memory. Each sequence sets that up afresh, so a panic spoils only its own.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes a line to stderr. `eprintln!` would panic if that is closed.
pub fn print_error(message: impl Display) {
    let line = format!("lib{}: {message}\n", env!("CARGO_CRATE_NAME"));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// The bytes of the string argument called `name`.
///
/// # Safety
/// `string` is NULL, or ends in a zero byte and lives for `'a`.
pub unsafe fn bytes<'a>(string: *const c_char, name: &str) -> Result<&'a [u8], String> {
    if string.is_null() {
        return Err(format!("the {name} is NULL"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(string) }.to_bytes())
}

/// The path argument called `name`: any bytes on Unix, and UTF-8 elsewhere.
///
/// # Safety
/// As for [`bytes`].
pub unsafe fn path<'a>(string: *const c_char, name: &str) -> Result<&'a Path, String> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { bytes(string, name) }?;
    #[cfg(unix)]
    return Ok(Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes)));
    #[cfg(not(unix))]
    return str::from_utf8(bytes).map(Path::new).map_err(|_| format!("the {name} is not UTF-8"));
}
