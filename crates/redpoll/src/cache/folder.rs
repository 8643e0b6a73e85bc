//! Cache entries on disk.
//!
//! An entry is a state file whose extra bytes are a key and the tokens. The folder's listing is the
//! only index and a file's modification time its last use, so processes need no agreement and a kill
//! leaves nothing to repair. Once the folder is open, a failure costs one entry and is not reported.

use std::{
    env::consts::{ARCH, OS},
    fs::{self, File, Metadata, TryLockError},
    io, mem,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use tempfile::NamedTempFile;
use twox_hash::XxHash3_128;

use super::{
    listing::{Listed, Listing, Name, extra_bytes},
    shelf::Entry,
};
use crate::{
    Error, ErrorKind, Model, Result, State, lock,
    state::file::{self, StateFile},
};

const PARTIAL_PREFIX: &str = ".redpoll-cache-";
const PARTIAL_SUFFIX: &str = ".partial";
/// After this long without a write, a partial file is abandoned even if no lock says so.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// A folder of `n` entries is listed again after `n / FILES_PER_USE` uses, to see what other processes have
/// done. So a use costs the same however large the folder is.
const FILES_PER_USE: usize = 32;

pub(super) struct Folder {
    model: Model,
    path: PathBuf,
    limit: u64,
    /// A hash of everything but the tokens that decides the bits of a state.
    key: u128,
    listing: Mutex<Listing>,
}

impl Folder {
    pub fn open(model: &Model, path: &Path, limit: u64) -> Result<Self> {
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
            limit,
            key: XxHash3_128::oneshot(format!("{facts:?}").as_bytes()),
            listing: Mutex::new(Listing::new()),
        };
        // Any other failure, such as a full disk, may pass.
        if let Err(kind @ (io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)) =
            folder.partial().map_err(|error| error.kind())
        {
            return Err(unusable(kind.into()));
        }
        folder.trim(&mut folder.listing());
        Ok(folder)
    }

    /// Whether an entry serves every prefix of its tokens.
    pub fn rewinds(&self) -> bool {
        self.model.rewinds()
    }

    /// The state after the most of `wanted`, if that is more than `to_beat` tokens.
    pub fn load(&self, wanted: &[u32], to_beat: usize) -> Option<State> {
        let mut listing = self.listing();
        loop {
            let (len, name) = match self.rewinds() {
                true => listing.by_tokens().best(wanted).filter(|&(len, _)| len > to_beat)?,
                false => listing.longest_whole(self.key, wanted, to_beat)?,
            };
            drop(listing);
            // The file may have been replaced since it was listed.
            let serves =
                |found: &[u32]| found.starts_with(&wanted[..len]) && (self.rewinds() || found.len() == len);
            if let Some(Some(state)) =
                self.read(name, |file, found| serves(&found).then(|| file.read(len)).transpose())
            {
                return Some(state);
            }
            listing = lock(&self.listing);
            listing.remove(name);
        }
    }

    /// Makes `entry` the most recently used, and writes it unless a file already covers it.
    pub fn keep(&self, entry: &Entry) {
        let name = Name::of(self.key, &entry.tokens);
        let covering = self.listing().by_tokens().covering(&entry.tokens);
        if self.touch(covering.unwrap_or(name)).is_some() {
            return;
        }
        let Ok(listed) = self.write(name, entry) else { return };
        // Other processes may have written meanwhile, and their entries count against the limit too.
        let mut listing = self.listing();
        listing.remove(name);
        while let Some(needless) = listing.by_tokens().covered_by(&entry.tokens) {
            self.delete(needless, &mut listing);
        }
        listing.insert(name, listed);
        self.trim(&mut listing);
    }

    /// Marks a listed entry as used now. `None` if it has no file.
    fn touch(&self, name: Name) -> Option<()> {
        let mut listing = lock(&self.listing);
        let listed = listing.remove(name)?;
        let used = SystemTime::now();
        File::options().write(true).open(self.path_of(name)).ok()?.set_modified(used).ok()?;
        listing.insert(name, Listed { used, ..listed });
        Some(())
    }

    /// The file is not synced: checksums catch what a power cut leaves.
    fn write(&self, name: Name, entry: &Entry) -> io::Result<Listed> {
        let extra = extra_bytes(self.key, &entry.tokens);
        if file::file_bytes(&self.model, entry.tokens.len(), extra.len()) > self.limit.into() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // Someone may have cleared the cache by deleting the folder.
        fs::create_dir_all(&self.path)?;
        let partial = self.partial()?;
        file::write(&entry.state, &extra, partial.as_file())?;
        // The system's own stamp is too coarse to order entries that are written in quick succession.
        let used = SystemTime::now();
        let _ = partial.as_file().set_modified(used);
        let bytes = partial.persist(self.path_of(name))?.metadata()?.len();
        Ok(Listed { used, bytes, tokens: self.rewinds().then(|| entry.tokens.clone()) })
    }

    /// A new file, locked for as long as its writer lives if the file system has locks.
    fn partial(&self) -> io::Result<NamedTempFile> {
        let partial =
            tempfile::Builder::new().prefix(PARTIAL_PREFIX).suffix(PARTIAL_SUFFIX).tempfile_in(&self.path)?;
        let _ = partial.as_file().lock();
        Ok(partial)
    }

    /// The listing for one use, brought up to date if that is due.
    fn listing(&self) -> MutexGuard<'_, Listing> {
        let mut listing = lock(&self.listing);
        match listing.fresh_for.checked_sub(1) {
            Some(uses) => listing.fresh_for = uses,
            None => *listing = self.list(mem::replace(&mut listing, Listing::new())),
        }
        listing
    }

    /// Lists the folder, and deletes abandoned partial files. `earlier` saves reading the tokens again.
    fn list(&self, mut earlier: Listing) -> Listing {
        let mut listing = Listing::new();
        for file in fs::read_dir(&self.path).into_iter().flatten().map_while(Result::ok) {
            // An entry's metadata does not follow links, so only regular files count.
            let Some(found) = file.metadata().ok().filter(Metadata::is_file) else { continue };
            let Ok(file_name) = file.file_name().into_string() else { continue };
            if let Some(name) = Name::parse(&file_name) {
                let mut tokens = earlier.remove(name).and_then(|listed| listed.tokens);
                if tokens.is_none() && name.key == self.key && self.rewinds() {
                    tokens = self.read(name, |_, tokens| Ok(tokens.into()));
                }
                let used = found.modified().unwrap_or(SystemTime::UNIX_EPOCH);
                listing.insert(name, Listed { used, bytes: found.len(), tokens });
            } else if file_name.starts_with(PARTIAL_PREFIX)
                && file_name.ends_with(PARTIAL_SUFFIX)
                && is_abandoned(&file.path(), &found)
            {
                let _ = fs::remove_file(file.path());
            }
        }
        listing.fresh_for = listing.len() / FILES_PER_USE;
        listing
    }

    /// Gives an entry's file and tokens to `then`. An entry that turns out to be damaged is deleted.
    fn read<T>(&self, name: Name, then: impl FnOnce(StateFile<'_>, Vec<u32>) -> Result<T>) -> Option<T> {
        let path = self.path_of(name);
        let result = StateFile::open(&self.model, &path).and_then(|(file, extra)| {
            match extra.strip_prefix(&self.key.to_le_bytes()).map(<[u8]>::as_chunks) {
                Some((tokens, [])) if tokens.len() == file.position() => {
                    then(file, tokens.iter().copied().map(u32::from_le_bytes).collect())
                }
                _ => Err(Error::new(ErrorKind::BadFile, "not the entry that its name says")),
            }
        });
        let may_pass = |error: &Error| {
            matches!(error.kind(), ErrorKind::Io | ErrorKind::Device | ErrorKind::OutOfMemory)
        };
        if result.as_ref().is_err_and(|error| !may_pass(error)) {
            let _ = fs::remove_file(&path);
        }
        result.ok()
    }

    /// Deletes the least recently used entries that are over the limit.
    fn trim(&self, listing: &mut Listing) {
        while let Some(name) = listing.surplus(self.limit) {
            self.delete(name, listing);
        }
    }

    fn delete(&self, name: Name, listing: &mut Listing) {
        listing.remove(name);
        // Another process may have been first.
        let _ = fs::remove_file(self.path_of(name));
    }

    fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.file_name())
    }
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
