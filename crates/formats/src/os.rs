//! Memory-mapped files.
#![allow(unsafe_code)]

use std::{fs::File, io, ops::Range};

use memmap2::Mmap;

/// Maps the whole of `file` for reading.
pub(crate) fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the mapping is read-only. That no other program changes the file meanwhile cannot be
    // enforced; it is a documented limit, and our own writers replace files by renaming.
    unsafe { Mmap::map(file) }
}

/// Takes the pages of `range` out of the resident set. They stay readable.
#[cfg(unix)]
pub(crate) fn release(map: &Mmap, range: Range<usize>) {
    // SAFETY: the mapping is a shared, read-only view of a file, so a dropped page comes back with
    // the same contents, and other borrows of it see no change.
    let _ =
        unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
}

/// Elsewhere the system trims clean pages by itself when memory runs short.
#[cfg(not(unix))]
pub(crate) fn release(_: &Mmap, _: Range<usize>) {}
