//! Cache entries on disk.
//!
//! An entry is a state file whose extra bytes are a key and the tokens. The folder's listing is the
//! only index and a file's modification time its last use, so processes need no agreement and a kill
//! leaves nothing to repair. Once the folder is open, a failure costs one entry and is not reported.

use std::{
    cmp::Reverse,
    collections::HashMap,
    env::consts::{ARCH, OS},
    fs::{self, File, Metadata, TryLockError},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use tempfile::NamedTempFile;
use twox_hash::XxHash3_128;

use super::{
    State,
    file::{self, StateFile},
    prefix::{Entry, covers, served},
};
use crate::{Error, ErrorKind, Model, Result};

const ENTRY_SUFFIX: &str = ".redpoll-cache";
const PARTIAL_PREFIX: &str = ".redpoll-cache-";
const PARTIAL_SUFFIX: &str = ".partial";
/// After this long without a write, a partial file is abandoned even if no lock says so.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(super) struct Folder {
    model: Model,
    path: PathBuf,
    budget: u64,
    /// A hash of everything but the tokens that decides the bits of a state.
    key: u128,
    /// The tokens of this model's entries by file name, as of the last listing.
    known: Mutex<HashMap<String, Arc<[u32]>>>,
}

impl Folder {
    pub fn open(model: &Model, path: &Path, budget: u64) -> Result<Self> {
        let unusable = |cause: io::Error| {
            Error::new(ErrorKind::Io, format!("{}: cannot be the cache folder: {cause}", path.display()))
        };
        fs::create_dir_all(path).map_err(unusable)?;
        let (network, info, release) = (&model.0.network, model.info(), env!("CARGO_PKG_VERSION"));
        let kernels = (info.kernels, &info.gpu, info.gpu_layers);
        // The shape includes the cache's precision. Sines and cosines come from the system's library.
        let facts = (network.fingerprint, &network.state_shape, info.context, kernels, release, ARCH, OS);
        let folder = Self {
            model: model.clone(),
            path: std::path::absolute(path).map_err(unusable)?,
            budget,
            key: XxHash3_128::oneshot(format!("{facts:?}").as_bytes()),
            known: Mutex::default(),
        };
        // Any other failure, such as a full disk, may pass.
        if let Err(kind @ (io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)) =
            folder.partial().map_err(|error| error.kind())
        {
            return Err(unusable(kind.into()));
        }
        folder.tidy();
        // Reads the heads now, so that the first prompt does not wait for them.
        folder.entries();
        Ok(folder)
    }

    /// The state after the most of `wanted`, if that is more than `to_beat` tokens.
    pub fn load(&self, wanted: &[u32], to_beat: usize) -> Option<State> {
        let useful = |(name, tokens): (String, Arc<[u32]>)| {
            let len = served(&self.model, &tokens, wanted);
            (len > to_beat).then_some((len, name, tokens))
        };
        let mut candidates: Vec<_> = self.entries().into_iter().filter_map(useful).collect();
        candidates.sort_by_key(|&(len, ..)| Reverse(len));
        candidates.into_iter().find_map(|(len, name, tokens)| {
            // The file may have been replaced since it was listed.
            self.read(&name, |file, found| (found == *tokens).then(|| file.read(len)).transpose())?
        })
    }

    /// Makes `entry` the most recently used, and writes it unless a file already covers it.
    pub fn keep(&self, entry: &Entry) {
        let entries = self.entries();
        let touch =
            |name| File::options().write(true).open(self.path.join(name))?.set_modified(SystemTime::now());
        if entries
            .iter()
            .any(|(name, tokens)| covers(&self.model, tokens, &entry.tokens) && touch(name).is_ok())
        {
            return;
        }
        if let Ok(written) = self.write(entry) {
            for (name, tokens) in entries {
                if name != written && covers(&self.model, &entry.tokens, &tokens) {
                    self.remove(&name);
                }
            }
            self.tidy();
        }
    }

    /// Returns the file's name. It is not synced: checksums catch what a power cut leaves.
    fn write(&self, entry: &Entry) -> io::Result<String> {
        let tokens = entry.tokens.iter().flat_map(|token| token.to_le_bytes());
        let extra: Vec<u8> = self.key.to_le_bytes().into_iter().chain(tokens).collect();
        if file::file_bytes(&self.model, entry.tokens.len(), extra.len()) > self.budget.into() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let name = format!("{:032x}-{:032x}{ENTRY_SUFFIX}", self.key, XxHash3_128::oneshot(&extra));
        // Someone may have cleared the cache by deleting the folder.
        fs::create_dir_all(&self.path)?;
        let partial = self.partial()?;
        file::write(&entry.state, &extra, partial.as_file())?;
        // The system's own stamp is too coarse to order entries that are written in quick succession.
        let _ = partial.as_file().set_modified(SystemTime::now());
        partial.persist(self.path.join(&name))?;
        Ok(name)
    }

    /// A new file, locked for as long as its writer lives if the file system has locks.
    fn partial(&self) -> io::Result<NamedTempFile> {
        let partial =
            tempfile::Builder::new().prefix(PARTIAL_PREFIX).suffix(PARTIAL_SUFFIX).tempfile_in(&self.path)?;
        let _ = partial.as_file().lock();
        Ok(partial)
    }

    /// The names and tokens of this model's entries, those from other processes included.
    fn entries(&self) -> Vec<(String, Arc<[u32]>)> {
        let ours = format!("{:032x}", self.key);
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let names =
            self.files().map(|(name, _)| name).filter(|name| name.starts_with(&ours) && is_entry(name));
        let entries: Vec<_> = names
            .filter_map(|name| {
                let tokens =
                    known.get(&name).cloned().or_else(|| self.read(&name, |_, tokens| Ok(tokens.into())))?;
                Some((name, tokens))
            })
            .collect();
        *known = entries.iter().cloned().collect();
        entries
    }

    /// Gives an entry's file and tokens to `then`. An entry that turns out to be damaged is deleted.
    fn read<T>(&self, name: &str, then: impl FnOnce(StateFile<'_>, Vec<u32>) -> Result<T>) -> Option<T> {
        let path = self.path.join(name);
        let result = StateFile::open(&self.model, &path).and_then(|(file, extra)| {
            match extra.strip_prefix(&self.key.to_le_bytes()).map(<[u8]>::as_chunks) {
                Some((tokens, [])) if tokens.len() == file.position() => {
                    then(file, tokens.iter().copied().map(u32::from_le_bytes).collect())
                }
                _ => Err(Error::new(ErrorKind::BadFile, "not the entry that its name says")),
            }
        });
        if result.as_ref().is_err_and(|error| !matches!(error.kind(), ErrorKind::Io | ErrorKind::Device)) {
            self.remove(name);
        }
        result.ok()
    }

    /// Deletes abandoned partial files, and the least recently used entries that are over the budget.
    fn tidy(&self) {
        let mut entries = Vec::new();
        for (name, file) in self.files() {
            let partial = name.starts_with(PARTIAL_PREFIX) && name.ends_with(PARTIAL_SUFFIX);
            match file.metadata() {
                Ok(found) if is_entry(&name) => entries.push((found.modified().ok(), found.len(), name)),
                Ok(found) if partial && is_abandoned(&file.path(), &found) => self.remove(&name),
                _ => {}
            }
        }
        entries.sort();
        let mut total = 0u64;
        for (_, len, name) in entries.iter().rev() {
            total = total.saturating_add(*len);
            if total > self.budget {
                self.remove(name);
            }
        }
    }

    /// The folder's regular files: no links and no folders.
    fn files(&self) -> impl Iterator<Item = (String, fs::DirEntry)> {
        let listing = fs::read_dir(&self.path).into_iter().flatten().map_while(Result::ok);
        let files = listing.filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()));
        files.filter_map(|file| Some((file.file_name().into_string().ok()?, file)))
    }

    fn remove(&self, name: &str) {
        // Another process may have been first.
        let _ = fs::remove_file(self.path.join(name));
    }
}

/// Whether `name` is that of an entry, of any model and release.
fn is_entry(name: &str) -> bool {
    let is_hash = |text: &str| text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    let hashes = name.strip_suffix(ENTRY_SUFFIX).and_then(|stem| stem.split_once('-'));
    hashes.is_some_and(|(key, tokens)| is_hash(key) && is_hash(tokens))
}

fn is_abandoned(partial: &Path, found: &Metadata) -> bool {
    let Ok(file) = File::open(partial) else { return false };
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => false,
        // A writer takes its lock before it writes, so an empty file may be one that is just starting.
        Ok(()) if found.len() > 0 => true,
        _ => found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)),
    }
}
