//! The bytes of a file, and a bounds-checked cursor over them.

use std::{
    fs::{self, File},
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

use crate::{
    Error,
    error::{Result, error},
    os,
};

/// Immutable bytes that tensors share.
#[derive(Clone)]
pub(crate) enum Source {
    Mapped(Arc<memmap2::Mmap>),
    Owned(Arc<Vec<u8>>),
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_open = |cause| Error::cannot_open(path, &cause);
        // Asked first, because opening a pipe would wait for its writer.
        if !fs::metadata(path).map_err(cannot_open)?.is_file() {
            return Err(error!(Open, "is not a regular file").in_file(path));
        }
        let map = File::open(path).and_then(|file| os::map(&file)).map_err(cannot_open)?;
        Ok(Self::Mapped(Arc::new(map)))
    }

    /// Hints that `range` will not be read again soon.
    pub fn release(&self, range: Range<usize>) {
        if let Self::Mapped(map) = self {
            os::release(map, range);
        }
    }
}

impl Deref for Source {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Owned(bytes) => bytes,
        }
    }
}

/// Reads little-endian fields in order. Every method returns `None` at the end of the bytes.
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken = self.rest().get(..len)?;
        self.position += len;
        Some(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A `u64`, saturated so that a bounds check rejects what does not fit.
    pub fn size(&mut self) -> Option<usize> {
        self.array().map(|bytes| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }
}
