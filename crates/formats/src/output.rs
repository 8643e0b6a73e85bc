//! Writing a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    ops::ControlFlow,
    path::Path,
};

use tempfile::NamedTempFile;

use crate::{
    Error, Tensor,
    checkpoint::folder_of,
    error::{Result, ensure, error},
};

/// How far a writer has come. It is reported at the start, after each tensor and at the end, and
/// [`ControlFlow::Break`] in answer cancels the writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes so far.
    pub written: u64,
    /// The size of the finished file.
    pub total: u64,
}

/// A tensor's data, and what the format puts before it.
pub(crate) struct Piece<'a> {
    pub lead: Vec<u8>,
    pub name: &'a str,
    pub tensor: &'a Tensor,
}

/// Fails if no file can be made where `path` is to be.
pub fn check_writable(path: &Path) -> Result<()> {
    create_beside(path).map(drop).map_err(|error| error.in_file(path))
}

fn create_beside(path: &Path) -> Result<NamedTempFile> {
    // Made here rather than by the library, so that it has a new file's usual permissions.
    tempfile::Builder::new()
        .prefix(".redpoll-")
        .suffix(".partial")
        .make_in(folder_of(path), |name| File::create_new(name))
        .map_err(|cause| Error::cannot_open(path, &cause))
}

/// Writes `pieces` and then `end` beside `path`, one tensor in memory at a time, and renames.
pub(crate) fn write_file(
    path: &Path,
    pieces: &[Piece],
    end: &[u8],
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<()> {
    // Renaming would replace a device or a pipe, not write to it.
    ensure!(fs::metadata(path).map_or(true, |found| found.is_file()), Open, "is not a regular file");
    let size = |piece: &Piece| (piece.lead.len() + piece.tensor.byte_len()) as u64;
    let total = pieces.iter().map(size).sum::<u64>() + end.len() as u64;
    let mut report = |written| {
        ensure!(progress(Progress { written, total }).is_continue(), Cancelled, "the writing was cancelled");
        Ok(())
    };
    // Before the file exists, so that a caller can start to catch signals in its first report.
    report(0)?;
    let partial = create_beside(path)?;
    let failed = |cause: io::Error| error!(Write, "cannot be written: {cause}");

    let (mut out, mut written) = (BufWriter::new(partial.as_file()), 0);
    for piece in pieces {
        let data = piece.tensor.bytes().map_err(|error| error.in_tensor(piece.name))?;
        out.write_all(&piece.lead).and_then(|()| out.write_all(&data)).map_err(failed)?;
        written += size(piece);
        report(written)?;
    }
    // Without the sync, a crash could leave the new name on missing data, and the old file gone.
    out.write_all(end)
        .and_then(|()| out.flush())
        .and_then(|()| partial.as_file().sync_all())
        .map_err(failed)?;
    drop(out);
    report(total)?;
    partial.persist(path).map(drop).map_err(|error| failed(error.error))
}
