//! States that were computed before, found by the tokens that they have read.

use std::{
    borrow::Cow,
    collections::{HashMap, hash_map},
    fmt,
    path::PathBuf,
    sync::{Arc, Weak},
};

use super::{State, folder::Folder, writer::Writer};
use crate::{Model, Result};

/// The least that may wait to be written to the folder. It is the memory budget if that is more,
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
/// A hit gives the same bits as a miss. When a budget is reached, the least recently used entries
/// go. Dropping the cache waits until its entries are in the folder.
pub(crate) struct PrefixCache {
    model: Model,
    budget: u64,
    /// The least recently used first.
    entries: Vec<Arc<Entry>>,
    usage: Usage,
    writer: Option<Writer>,
}

/// The state that a sequence started from, if not the model's initial one. It is at position 0.
type Origin<'a> = Option<&'a Arc<State>>;

/// A state that has read exactly `tokens`.
pub(super) struct Entry {
    /// What it started from, if not the model's initial state. While this is held, no other state can
    /// have that address. An address means nothing to another process, so such entries stay in memory.
    pub origin: Option<Weak<State>>,
    pub tokens: Box<[u32]>,
    pub state: State,
}

impl Entry {
    /// Its memory, shared pages included.
    pub fn bytes(&self) -> u64 {
        (size_of_val(&*self.tokens) + self.state.bytes()) as u64
    }

    fn follows(&self, origin: Origin<'_>) -> bool {
        self.origin.as_ref().map(Weak::as_ptr) == origin.map(Arc::as_ptr)
    }

    fn rewound(&self, len: usize) -> State {
        let mut state = self.state.clone();
        state.truncate(len);
        state
    }
}

/// How many of `wanted` need not be read by a state of `model` that has read `stored`.
pub(super) fn served(model: &Model, stored: &[u32], wanted: &[u32]) -> usize {
    if model.rewinds() {
        stored.iter().zip(wanted).take_while(|(stored, wanted)| stored == wanted).count()
    } else if wanted.starts_with(stored) {
        stored.len()
    } else {
        0
    }
}

/// Whether an entry for `stored` makes one for `other` needless.
pub(super) fn covers(model: &Model, stored: &[u32], other: &[u32]) -> bool {
    if model.rewinds() { stored.starts_with(other) } else { stored == other }
}

impl PrefixCache {
    /// An empty cache, but for what the folder holds. Fails if the folder cannot be made or used.
    pub fn new(model: &Model, options: &CacheOptions) -> Result<Self> {
        let folder = options.folder.as_ref().map(|path| Folder::open(model, path, options.folder_bytes));
        Ok(Self {
            model: model.clone(),
            budget: options.memory_bytes,
            entries: Vec::new(),
            usage: Usage::default(),
            writer: folder
                .transpose()?
                .map(|folder| Writer::new(folder, options.memory_bytes.max(BACKLOG_BYTES))),
        })
    }

    /// The memory that its entries take. A page that several of them share counts once.
    pub fn bytes(&self) -> u64 {
        self.usage.bytes
    }

    /// The state after the most of `tokens` that the cache can give. At least the last token is left
    /// to read, because logits are not kept.
    pub(crate) fn longest_prefix_after(&mut self, origin: Origin<'_>, tokens: &[u32]) -> Option<State> {
        let wanted = tokens.split_last()?.1;
        let mut best = self.best(&self.entries, origin, wanted);
        if let (Some(writer), None) = (&self.writer, origin) {
            // The backlog before the folder: an entry that moves meanwhile is then seen in one of them.
            let waiting = self.best(&writer.backlog(), None, wanted);
            best = waiting.into_iter().chain(best).max_by_key(|&(len, _)| len);
            if let Some(state) = writer.folder().load(wanted, best.as_ref().map_or(0, |&(len, _)| len)) {
                self.insert_after(None, &wanted[..state.position], Cow::Borrowed(&state));
                return Some(state);
            }
        }
        let (len, entry) = best?;
        self.mark_used(&entry);
        Some(entry.rewound(len))
    }

    /// Keeps `state`, which has read exactly `tokens` since `origin`.
    pub(crate) fn insert_after(&mut self, origin: Origin<'_>, tokens: &[u32], state: Cow<'_, State>) {
        assert!(state.model.is(&self.model) && state.position == tokens.len());
        let fits = (size_of_val(tokens) + state.bytes()) as u64 <= self.budget;
        if tokens.is_empty() || !fits && self.writer.is_none() {
            return;
        }
        if let Some(entry) = self
            .entries
            .iter()
            .rfind(|entry| entry.follows(origin) && covers(&self.model, &entry.tokens, tokens))
        {
            return self.mark_used(&entry.clone());
        }
        // Entries take no memory on a GPU. If one has failed, the sequence's next step says so.
        let mut state = match state.on_cpu() {
            Ok(Cow::Owned(downloaded)) => downloaded,
            Ok(Cow::Borrowed(_)) => state.into_owned(),
            Err(_) => return,
        };
        // Sequences that were read side by side each have a copy of what they start with.
        if let Some((len, nearest)) = self.best(&self.entries, origin, tokens) {
            state.share_prefix(&nearest.state, len);
        }
        let entry = Arc::new(Entry { origin: origin.map(Arc::downgrade), tokens: tokens.into(), state });
        if fits {
            self.admit(entry.clone(), origin);
        }
        if let (Some(writer), None) = (&mut self.writer, origin) {
            writer.keep(entry);
        }
    }

    /// The last of the entries that serve the most of `wanted`, and how much that is.
    fn best(
        &self,
        entries: &[Arc<Entry>],
        origin: Origin<'_>,
        wanted: &[u32],
    ) -> Option<(usize, Arc<Entry>)> {
        let lens = entries
            .iter()
            .filter(|entry| entry.follows(origin))
            .map(|entry| (served(&self.model, &entry.tokens, wanted), entry));
        let (len, entry) = lens.max_by_key(|&(len, _)| len)?;
        (len > 0).then(|| (len, entry.clone()))
    }

    fn mark_used(&mut self, entry: &Arc<Entry>) {
        if let Some(index) = self.entries.iter().position(|other| Arc::ptr_eq(other, entry)) {
            self.entries[index..].rotate_left(1);
        }
        if let (Some(writer), None) = (&mut self.writer, &entry.origin) {
            writer.keep(entry.clone());
        }
    }

    /// Adds an entry that fits in the budget by itself.
    fn admit(&mut self, entry: Arc<Entry>, origin: Origin<'_>) {
        self.usage.add(&entry);
        for old in self
            .entries
            .extract_if(.., |old| old.follows(origin) && covers(&self.model, &entry.tokens, &old.tokens))
        {
            self.usage.remove(&old);
        }
        self.entries.push(entry);
        while self.usage.bytes > self.budget {
            self.usage.remove(&self.entries.remove(0));
        }
    }
}

impl fmt::Debug for PrefixCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrefixCache")
            .field("entries", &self.entries.len())
            .field("bytes", &self.bytes())
            .finish()
    }
}

/// The memory of a set of entries.
#[derive(Default)]
struct Usage {
    bytes: u64,
    /// How many entries hold each page.
    holders: HashMap<usize, usize>,
}

impl Usage {
    fn add(&mut self, entry: &Entry) {
        self.bytes += entry.bytes();
        for (page, bytes) in entry.state.pages() {
            if *self.holders.entry(page).and_modify(|holders| *holders += 1).or_insert(1) > 1 {
                self.bytes -= bytes as u64;
            }
        }
    }

    fn remove(&mut self, entry: &Entry) {
        for (page, bytes) in entry.state.pages() {
            match self.holders.entry(page) {
                hash_map::Entry::Occupied(mut holders) if *holders.get() > 1 => {
                    *holders.get_mut() -= 1;
                    self.bytes += bytes as u64;
                }
                _ => drop(self.holders.remove(&page)),
            }
        }
        self.bytes -= entry.bytes();
    }
}
