//! One repository's part of the cache, laid out as `huggingface_hub` lays it out:
//!
//! ```text
//! .locks/models--OWNER--REPO/HASH.lock
//! models--OWNER--REPO/blobs/HASH[.incomplete]
//!                     refs/REVISION              a commit
//!                     snapshots/COMMIT/FILE      a link to a blob
//!                     redpoll-v1/KEY             a receipt, which only Redpoll reads
//! ```

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicU64, Ordering},
};

use ring::digest::{SHA256, digest};

use crate::{
    Error, Result, Source,
    http::RemoteFile,
    names::{hexadecimal, is_commit, is_relative_path},
    os,
    select::Selection,
};

pub struct RepoCache {
    pub repo: String,
    pub folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { repo: repo.into(), folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn has_blob(&self, remote: &RemoteFile) -> bool {
        self.blob(&remote.hash).metadata().is_ok_and(|blob| blob.len() == remote.size)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that `revision` named when the hub was last asked.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// The commits that have a snapshot.
    pub fn commits(&self) -> Vec<String> {
        names_in(&self.folder.join("snapshots")).into_iter().filter(|name| is_commit(name)).collect()
    }

    /// The files of a snapshot whose blobs exist, named as in the repository.
    pub fn list(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let mut unseen = names_in(&snapshot);
        let mut files = Vec::new();
        while let Some(name) = unseen.pop() {
            let path = snapshot.join(&name);
            if path.is_file() {
                files.push(name);
            } else if !path.is_symlink() {
                unseen.extend(names_in(&path).iter().map(|inner| format!("{name}/{inner}")));
            }
        }
        files.sort();
        files
    }

    /// The blobs that downloads have begun and not finished.
    pub fn partial_blobs(&self) -> Vec<String> {
        names_in(&self.folder.join("blobs"))
            .into_iter()
            .filter(|name| name.ends_with(".incomplete"))
            .collect()
    }

    /// Records a finished fetch. A snapshot alone does not show whether it is all of a model, and a
    /// branch moves on when another of its files is fetched; the receipt answers both without the hub.
    pub fn record(&self, source: &Source, commit: &str, selection: &Selection) -> Result<()> {
        let entry = selection.entry.as_deref().unwrap_or_default();
        let receipt = format!("{commit}\n{entry}\n{}", selection.files.join("\n"));
        self.replace(&self.receipt_path(source), |draft| fs::write(draft, receipt))?;
        if is_commit(&source.revision) {
            return Ok(());
        }
        self.replace(&self.folder.join("refs").join(&source.revision), |draft| fs::write(draft, commit))
    }

    /// The commit and files of the last finished fetch of `source`.
    pub fn receipt(&self, source: &Source) -> Option<(String, Selection)> {
        let receipt = fs::read_to_string(self.receipt_path(source)).ok()?;
        let mut lines = receipt.lines().map(String::from);
        let commit = lines.next().filter(|commit| is_commit(commit))?;
        let entry = Some(lines.next()?).filter(|entry| !entry.is_empty());
        let files: Vec<String> = lines.collect();
        let valid = !files.is_empty() && files.iter().chain(&entry).all(|file| is_relative_path(file));
        valid.then_some((commit, Selection { files, entry }))
    }

    fn receipt_path(&self, source: &Source) -> PathBuf {
        let key = digest(&SHA256, source.to_string().as_bytes());
        self.folder.join("redpoll-v1").join(hexadecimal(&key.as_ref()[..16]))
    }

    /// Takes the blob's lock until the returned file is dropped, or the process dies.
    pub fn lock(&self, hash: &str, before_waiting: impl FnOnce() -> Result<()>) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        create_parent(&path)?;
        let file =
            File::options().create(true).append(true).read(true).open(&path).map_err(Error::at(&path))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                before_waiting()?;
                file.lock().map_err(Error::at(&path))?;
            }
            // Some network file systems have no locks. The checksum still catches a clash.
            Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => {}
            Err(TryLockError::Error(error)) => return Err(Error::at(&path)(error)),
        }
        Ok(file)
    }

    /// Makes a blob appear as `file` in a snapshot.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> Result<()> {
        let up = std::iter::repeat_n("..", 1 + file.split('/').count());
        let (relative, blob) = (up.chain(["blobs", hash]).collect::<PathBuf>(), self.blob(hash));
        self.replace(&self.snapshot(commit).join(file), |draft| {
            (os::symlink(&relative, draft))
                .or_else(|_| fs::hard_link(&blob, draft))
                .or_else(|_| fs::copy(&blob, draft).map(drop))
        })
    }

    /// Has `write` make a draft, then renames that to `path`.
    fn replace(&self, path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        create_parent(path)?;
        let draft =
            self.folder.join(format!(".draft-{}-{}", process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed)));
        // A draft left by a killed process with this id could be a link to a blob.
        let _ = fs::remove_file(&draft);
        let result = write(&draft).and_then(|()| fs::rename(&draft, path));
        let _ = fs::remove_file(&draft);
        result.map_err(Error::at(path))
    }
}

/// The sorted names in a folder. One that cannot be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::at(parent)))
}
