//! Brings one file into the cache: locked, resumed and verified.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::{
    Error, Result,
    cache::{RepoCache, create_parent},
    http::{Client, RemoteFile},
    names::hexadecimal,
};

const BUFFER_BYTES: usize = 256 << 10;

/// How far a file has come. A cached file reports nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// What is happening to it.
    pub stage: Stage,
    /// Bytes through this stage. A resumed download starts above 0, and a restarted one goes back.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

impl<'a> Progress<'a> {
    #[doc(hidden)]
    pub fn new(file: &'a str, stage: Stage, done: u64, total: u64) -> Self {
        Self { file, stage, done, total }
    }
}

/// What is happening to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Another process is downloading it.
    Waiting,
    /// Its bytes are arriving.
    Downloading,
    /// Its checksum is being computed.
    Verifying,
    /// The hub has asked for a pause, which lasts `total` seconds.
    Paused,
    /// The model is on disk, and its weights are being quantized to the type that `file` names.
    Quantizing,
    /// The model is writing the text to calibrate that type on. The counts are tokens.
    Writing,
    /// Its weights are being rounded to suit the text. The counts are layers.
    Calibrating,
}

/// Makes sure that the cache has `remote`'s blob.
pub fn download(client: &Client, cache: &RepoCache, remote: &RemoteFile) -> Result<()> {
    let report =
        &mut |stage, done| client.report(Progress { file: &remote.name, stage, done, total: remote.size });
    let blob = cache.blob(&remote.hash);
    let is_cached = || cache.has_blob(remote);
    if is_cached() {
        return Ok(());
    }
    let _lock = cache.lock(&remote.hash, || {
        report(Stage::Waiting, 0);
        Ok(())
    })?;
    if is_cached() {
        return Ok(());
    }

    let path = blob.with_extension("incomplete");
    loop {
        let mut partial = Partial::open(&path, remote)?;
        // Bytes left by an earlier run may be what is wrong, so they earn a second try.
        let resumed = partial.len > 0;
        let mut furthest = partial.len;
        client.retrying(|advanced| {
            let result = partial.receive(client, report);
            (*advanced, furthest) = (partial.len > furthest, furthest.max(partial.len));
            result
        })?;
        let hash = partial.finish(report).map_err(Error::at(&path))?;
        if hash == remote.hash {
            return fs::rename(&path, &blob).map_err(Error::at(&blob));
        }
        fs::remove_file(&path).map_err(Error::at(&path))?;
        if !resumed {
            return Err(Error::Checksum(remote.what.clone()));
        }
    }
}

/// A blob's `.incomplete` file, which outlives a failed run.
struct Partial<'a> {
    remote: &'a RemoteFile,
    path: PathBuf,
    file: File,
    len: u64,
}

impl<'a> Partial<'a> {
    fn open(path: &Path, remote: &'a RemoteFile) -> Result<Self> {
        create_parent(path)?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = file.map_err(Error::at(path))?;
        let len = file.metadata().map_err(Error::at(path))?.len();
        Ok(Self { remote, path: path.into(), file, len })
    }

    /// Makes one request for the missing bytes.
    fn receive(&mut self, client: &Client, report: &mut dyn FnMut(Stage, u64)) -> Result<()> {
        let RemoteFile { what, size, .. } = self.remote;
        if self.len >= *size {
            return Ok(());
        }
        let (start, body) = client.open(self.remote, self.len)?;
        self.file
            .set_len(start)
            .and_then(|()| self.file.seek(SeekFrom::End(0)))
            .map_err(Error::at(&self.path))?;
        self.len = start;
        let (mut body, mut buffer) = (body.take(size - start), vec![0; BUFFER_BYTES]);
        report(Stage::Downloading, self.len);
        while self.len < *size {
            let count = body.read(&mut buffer).map_err(|error| Error::network(what, error))?;
            if count == 0 {
                return Err(Error::network(
                    what,
                    format!("the connection closed at {} of {size} bytes", self.len),
                ));
            }
            self.file.write_all(&buffer[..count]).map_err(Error::at(&self.path))?;
            self.len += count as u64;
            report(Stage::Downloading, self.len);
        }
        Ok(())
    }

    /// Closes the file safely on disk, and returns its hash, of the kind that the hub gave.
    fn finish(mut self, report: &mut dyn FnMut(Stage, u64)) -> io::Result<String> {
        let is_git_blob = self.remote.hash.len() == 40;
        let mut hasher = Context::new(if is_git_blob { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        if is_git_blob {
            hasher.update(format!("blob {}\0", self.len).as_bytes());
        }
        self.file.rewind()?;
        let (mut buffer, mut done) = (vec![0; BUFFER_BYTES], 0);
        while let count @ 1.. = self.file.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
            done += count as u64;
            report(Stage::Verifying, done.min(self.remote.size));
        }
        self.file.sync_all()?;
        Ok(hexadecimal(hasher.finish().as_ref()))
    }
}
