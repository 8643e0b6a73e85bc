//! Writes to the cache folder on another thread, so that generation never waits for a disk.

use std::{
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use super::{
    folder::Folder,
    index::common_len,
    shelf::{Entry, Shelf},
};
use crate::{
    budget::{Budget, Evictable},
    lock,
};

/// The thread exists only while there is work, so an idle process has none to lose in a `fork`.
pub(super) struct Writer {
    folder: Arc<Folder>,
    backlog: Arc<Mutex<Backlog>>,
    /// The most bytes that wait, unless one entry is more.
    limit: u64,
    thread: Option<JoinHandle<()>>,
}

struct Backlog {
    /// What the thread is writing. There is a thread at work exactly when there is one.
    current: Option<Arc<Entry>>,
    waiting: Shelf,
}

impl Writer {
    pub fn new(folder: Folder, limit: u64, budget: &Budget) -> Self {
        let backlog = Arc::new(Mutex::new(Backlog { current: None, waiting: Shelf::new(folder.rewinds()) }));
        budget.add_cache(Arc::<Mutex<Backlog>>::downgrade(&backlog));
        Self { folder: Arc::new(folder), backlog, limit, thread: None }
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.folder
    }

    /// Of the entries that may not be in the folder yet, the one that serves the most of `wanted`.
    pub fn best(&self, wanted: &[u32]) -> Option<(usize, Arc<Entry>)> {
        let backlog = lock(&self.backlog);
        let current = backlog.current.clone().map(|entry| (common_len(&entry.tokens, wanted), entry));
        let usable =
            current.filter(|(len, entry)| *len > 0 && (self.folder.rewinds() || *len == entry.tokens.len()));
        usable.into_iter().chain(backlog.waiting.best(0, wanted)).max_by_key(|&(len, _)| len)
    }

    /// Sees to it that `entry` becomes the folder's most recently used. When the disk cannot keep up,
    /// the entries that have waited longest are never written.
    pub fn keep(&mut self, entry: Arc<Entry>) {
        let mut backlog = lock(&self.backlog);
        if backlog.current.is_some() {
            return backlog.push(entry, self.limit);
        }
        let (folder, rest, first) = (self.folder.clone(), self.backlog.clone(), entry.clone());
        let thread = thread::Builder::new().name("redpoll-cache".into());
        if let Ok(thread) = thread.spawn(move || write_all(&folder, first, &rest)) {
            backlog.current = Some(entry);
            self.thread = Some(thread);
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            // A panic there has been reported, and has cost only entries.
            let _ = thread.join();
        }
    }
}

fn write_all(folder: &Folder, first: Arc<Entry>, rest: &Mutex<Backlog>) {
    let mut next = Some(first);
    while let Some(entry) = next {
        folder.keep(&entry);
        let mut backlog = lock(rest);
        next = backlog.waiting.pop_oldest();
        backlog.current.clone_from(&next);
    }
}

impl Backlog {
    fn push(&mut self, entry: Arc<Entry>, limit: u64) {
        let limit = limit.max(entry.bytes());
        self.waiting.put(entry);
        self.waiting.shrink_to(limit);
    }
}

impl Evictable for Mutex<Backlog> {
    fn bytes(&self) -> u64 {
        lock(self).waiting.bytes()
    }

    fn evict(&self, bytes: u64) {
        let waiting = &mut lock(self).waiting;
        waiting.shrink_to(waiting.bytes().saturating_sub(bytes));
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;
    use crate::state::tests::{after, rwkv};

    #[test]
    fn a_full_backlog_loses_its_oldest_entry_but_never_its_only_one() {
        let model = rwkv();
        let entry =
            |token| Arc::new(Entry { origin: None, tokens: [token].into(), state: after(&model, &[token]) });
        let written = |pushes: &[(u32, u64)]| {
            let mut backlog = Backlog { current: None, waiting: Shelf::new(false) };
            for &(token, room) in pushes {
                backlog.push(entry(token), room * entry(0).bytes());
            }
            iter::from_fn(|| backlog.waiting.pop_oldest()).map(|entry| entry.tokens[0]).collect::<Vec<_>>()
        };
        assert_eq!(written(&[(1, 3), (2, 3), (3, 3), (2, 3), (4, 3)]), [3, 2, 4]);
        assert_eq!(written(&[(1, 3), (2, 3), (5, 0)]), [5]);
    }
}
