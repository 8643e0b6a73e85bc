//! States that were computed before, found by the tokens that they have read.

use std::{
    borrow::Cow,
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use super::{
    folder::Folder,
    shelf::{Entry, OriginId, Shelf},
    writer::Writer,
};
use crate::{Model, Result, State, budget::Budget, lock};

/// The least that may wait to be written to the folder. It is the cache's own limit if that is more,
/// since entries that are also in memory wait for free.
const BACKLOG_BYTES: u64 = 256 << 20;

/// Settings for [`Scheduler::cache`](crate::Scheduler::cache). The default is 512 MiB of memory and no folder.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheOptions {
    memory_bytes: u64,
    folder: Option<PathBuf>,
    folder_bytes: u64,
}

impl Default for CacheOptions {
    fn default() -> Self {
        Self { memory_bytes: 512 << 20, folder: None, folder_bytes: 4 << 30 }
    }
}

impl CacheOptions {
    /// The most memory that entries take. With 0, nothing is kept in memory.
    pub fn memory_bytes(self, bytes: u64) -> Self {
        Self { memory_bytes: bytes, ..self }
    }

    /// Also keeps entries in this folder, over restarts. It is created if need be, and any number
    /// of models and processes may share it.
    pub fn folder(self, path: impl Into<PathBuf>) -> Self {
        Self { folder: Some(path.into()), ..self }
    }

    /// The most that the folder's entries take, those of other models included. The default is 4 GiB.
    pub fn folder_bytes(self, bytes: u64) -> Self {
        Self { folder_bytes: bytes, ..self }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.memory_bytes == 0 && self.folder.is_none()
    }
}

/// Keeps one model's states, so that a prompt which starts like an earlier one is not read again.
///
/// A hit gives the same bits as a miss. When a limit is reached, or the budget needs the memory, the
/// least recently used entries go. Dropping the cache waits until its entries are in the folder.
pub(crate) struct PrefixCache {
    model: Model,
    limit: u64,
    budget: Budget,
    /// The budget evicts from it on any thread.
    shelf: Arc<Mutex<Shelf>>,
    writer: Option<Writer>,
}

/// The state that a sequence started from, if not the model's initial one. It is at position 0.
type Origin<'a> = Option<&'a Arc<State>>;

fn id_of(origin: Origin<'_>) -> OriginId {
    origin.map_or(0, |origin| Arc::as_ptr(origin).addr())
}

impl PrefixCache {
    /// An empty cache, but for what the folder holds. Fails if the folder cannot be made or used.
    pub fn new(model: &Model, options: &CacheOptions, budget: &Budget) -> Result<Self> {
        let shelf = Arc::new(Mutex::new(Shelf::new(model.rewinds())));
        budget.add_cache(Arc::<Mutex<Shelf>>::downgrade(&shelf));
        let mut writer = None;
        if let Some(path) = &options.folder {
            let folder = Folder::open(model, path, options.folder_bytes)?;
            writer = Some(Writer::new(folder, options.memory_bytes.max(BACKLOG_BYTES), budget));
        }
        Ok(Self { model: model.clone(), limit: options.memory_bytes, budget: budget.clone(), shelf, writer })
    }

    /// The memory that its entries take. A page that several of them share counts once.
    pub fn bytes(&self) -> u64 {
        lock(&self.shelf).bytes()
    }

    /// The state after the most of `wanted` that memory has.
    pub fn find(&mut self, origin: Origin<'_>, wanted: &[u32]) -> Option<State> {
        let (len, entry) = self.best_in_memory(origin, wanted)?;
        let state = entry.state_after(len);
        self.keep(entry);
        Some(state)
    }

    /// If there is a folder, the work of reading a better state from it than memory has. Any thread can do that.
    pub fn search_of_folder(&self, wanted: &[u32]) -> Option<impl FnOnce() -> Option<State> + Send + use<>> {
        let writer = self.writer.as_ref()?;
        let folder = writer.folder().clone();
        let shelved = lock(&self.shelf).best(id_of(None), wanted).map_or(0, |(len, _)| len);
        // It is held on to, because once it is written, neither this search nor `find` would see it.
        let unwritten = writer.best(wanted).filter(|&(len, _)| len > shelved);
        let wanted = wanted.to_vec();
        Some(move || {
            let to_beat = unwritten.as_ref().map_or(shelved, |&(len, _)| len);
            folder.load(&wanted, to_beat).or_else(|| unwritten.map(|(len, entry)| entry.state_after(len)))
        })
    }

    /// Keeps `state`, which has read exactly `tokens` since `origin`.
    pub fn insert(&mut self, origin: Origin<'_>, tokens: &[u32], state: Cow<'_, State>) {
        assert!(state.model.is(&self.model) && state.position == tokens.len());
        let fits = (size_of_val(tokens) + state.bytes()) as u64 <= self.limit;
        if tokens.is_empty() || !fits && self.writer.is_none() {
            return;
        }
        let known = lock(&self.shelf).covering(id_of(origin), tokens);
        if let Some(entry) = known {
            return self.keep(entry);
        }
        // Entries take no memory on a GPU. If one has failed, the sequence's next step says so.
        let mut state = match state.on_cpu() {
            Ok(Cow::Owned(downloaded)) => downloaded,
            Ok(Cow::Borrowed(_)) => state.into_owned(),
            Err(_) => return,
        };
        // Sequences that were read side by side each have a copy of what they start with.
        let nearest = lock(&self.shelf).best(id_of(origin), tokens);
        if let Some((len, nearest)) = nearest {
            state.share_prefix(&nearest.state, len);
        }
        self.keep(Arc::new(Entry { origin: origin.map(Arc::downgrade), tokens: tokens.into(), state }));
    }

    fn best_in_memory(&self, origin: Origin<'_>, wanted: &[u32]) -> Option<(usize, Arc<Entry>)> {
        let unwritten =
            self.writer.as_ref().filter(|_| origin.is_none()).and_then(|writer| writer.best(wanted));
        let shelved = lock(&self.shelf).best(id_of(origin), wanted);
        unwritten.into_iter().chain(shelved).max_by_key(|&(len, _)| len)
    }

    /// Makes `entry` the most recently used, in memory and in the folder. One that is too large for
    /// memory evicts nothing there.
    fn keep(&mut self, entry: Arc<Entry>) {
        if entry.bytes() <= self.limit {
            let mut shelf = lock(&self.shelf);
            shelf.put(entry.clone());
            shelf.shrink_to(self.limit);
        }
        if let (Some(writer), None) = (&mut self.writer, &entry.origin) {
            writer.keep(entry);
        }
        self.budget.trim_caches();
    }
}

impl fmt::Debug for PrefixCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shelf = lock(&self.shelf);
        f.debug_struct("PrefixCache").field("entries", &shelf.len()).field("bytes", &shelf.bytes()).finish()
    }
}
