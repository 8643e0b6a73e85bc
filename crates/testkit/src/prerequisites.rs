//! Suites that need something from outside the repository.

use std::{env, io::Write, path::PathBuf};

/// Reports that the running test was skipped for `reason`.
///
/// # Panics
/// Under `CI=true`, where every prerequisite must be present.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(env::var("CI").as_deref() != Ok("true"), "{test} cannot be skipped in CI: {reason}");
    // `eprintln!` would be captured, and a passing test's output is never shown.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// The folder of models and results made by other implementations, or `None` after a [`skip`].
pub fn fixtures() -> Option<PathBuf> {
    let folder = env::var_os("REDPOLL_FIXTURES").map(PathBuf::from).filter(|folder| folder.is_dir());
    if folder.is_none() {
        skip("REDPOLL_FIXTURES does not name a folder");
    }
    folder
}
