//! States in memory, in the order of their last use.

use std::{
    collections::{BTreeMap, HashMap, hash_map},
    sync::{Arc, Mutex, Weak},
};

use super::index::Index;
use crate::{State, budget::Evictable, lock};

/// The address of the state that a sequence started from, or 0 for the model's initial one.
pub(super) type OriginId = usize;

/// A state that has read exactly `tokens`.
pub(super) struct Entry {
    /// What it started from, if not the model's initial state. While this is held, no other state can
    /// have that address. An address means nothing to another process, so such entries stay in memory.
    pub origin: Option<Weak<State>>,
    pub tokens: Arc<[u32]>,
    pub state: State,
}

impl Entry {
    /// Its memory, shared pages included.
    pub fn bytes(&self) -> u64 {
        (size_of_val(&*self.tokens) + self.state.bytes()) as u64
    }

    /// A fork of its state that has read only `len` tokens, which it must serve.
    pub fn state_after(&self, len: usize) -> State {
        let mut state = self.state.clone();
        state.truncate(len);
        state
    }

    fn origin_id(&self) -> OriginId {
        self.origin.as_ref().map_or(0, |origin| origin.as_ptr().addr())
    }
}

/// Counts uses, so a greater stamp is a later use.
type Stamp = u64;

pub(super) struct Shelf {
    rewinds: bool,
    entries: BTreeMap<Stamp, Arc<Entry>>,
    next_stamp: Stamp,
    indices: HashMap<OriginId, Index<Stamp>>,
    /// A page that several entries share counts once.
    bytes: u64,
    /// How many entries hold each page.
    holders: HashMap<usize, usize>,
}

impl Shelf {
    pub fn new(rewinds: bool) -> Self {
        let entries = BTreeMap::new();
        Self { rewinds, entries, next_stamp: 0, indices: HashMap::new(), bytes: 0, holders: HashMap::new() }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entry that serves the most of `wanted`, and how much that is.
    pub fn best(&self, origin: OriginId, wanted: &[u32]) -> Option<(usize, Arc<Entry>)> {
        let (len, stamp) = self.indices.get(&origin)?.best(wanted)?;
        Some((len, self.entries[&stamp].clone()))
    }

    /// An entry that makes one for `tokens` needless.
    pub fn covering(&self, origin: OriginId, tokens: &[u32]) -> Option<Arc<Entry>> {
        let stamp = self.indices.get(&origin)?.covering(tokens)?;
        Some(self.entries[&stamp].clone())
    }

    /// Makes `entry` the most recently used, and drops those that it makes needless.
    pub fn put(&mut self, entry: Arc<Entry>) {
        let origin = entry.origin_id();
        while let Some(needless) = self.indices.get(&origin).and_then(|index| index.covered_by(&entry.tokens))
        {
            self.remove(needless);
        }
        self.bytes += size_of_val(&*entry.tokens) as u64;
        for (page, bytes) in entry.state.pages() {
            let holders = self.holders.entry(page).or_insert(0);
            *holders += 1;
            if *holders == 1 {
                self.bytes += bytes as u64;
            }
        }
        let index = self.indices.entry(origin).or_insert_with(|| Index::new(self.rewinds));
        index.insert(entry.tokens.clone(), self.next_stamp);
        self.entries.insert(self.next_stamp, entry);
        self.next_stamp += 1;
    }

    /// Removes the least recently used entry.
    pub fn pop_oldest(&mut self) -> Option<Arc<Entry>> {
        let oldest = *self.entries.keys().next()?;
        self.remove(oldest)
    }

    /// Removes the least recently used entries until the rest take no more than `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        while self.bytes > bytes && self.pop_oldest().is_some() {}
    }

    fn remove(&mut self, stamp: Stamp) -> Option<Arc<Entry>> {
        let entry = self.entries.remove(&stamp)?;
        if let hash_map::Entry::Occupied(mut index) = self.indices.entry(entry.origin_id()) {
            index.get_mut().remove(&entry.tokens);
            if index.get().is_empty() {
                index.remove();
            }
        }
        self.bytes -= size_of_val(&*entry.tokens) as u64;
        for (page, bytes) in entry.state.pages() {
            if let hash_map::Entry::Occupied(mut holders) = self.holders.entry(page) {
                *holders.get_mut() -= 1;
                if *holders.get() == 0 {
                    holders.remove();
                    self.bytes -= bytes as u64;
                }
            }
        }
        Some(entry)
    }
}

impl Evictable for Mutex<Shelf> {
    fn bytes(&self) -> u64 {
        lock(self).bytes
    }

    fn evict(&self, bytes: u64) {
        let mut shelf = lock(self);
        let left = shelf.bytes.saturating_sub(bytes);
        shelf.shrink_to(left);
    }
}
