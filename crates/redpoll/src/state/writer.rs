//! Writes to the cache folder on another thread, so that generation never waits for a disk.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use super::{
    folder::Folder,
    prefix::{Entry, covers},
};

/// The thread exists only while there is work, so an idle process has none to lose in a `fork`.
pub(super) struct Writer {
    shared: Arc<Shared>,
    /// The most bytes that wait, unless one entry is more.
    limit: u64,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    folder: Folder,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    /// What the thread is writing. There is a thread at work exactly when there is one.
    current: Option<Arc<Entry>>,
    waiting: VecDeque<Arc<Entry>>,
}

impl Writer {
    pub fn new(folder: Folder, limit: u64) -> Self {
        Self { shared: Arc::new(Shared { folder, backlog: Mutex::default() }), limit, thread: None }
    }

    pub fn folder(&self) -> &Folder {
        &self.shared.folder
    }

    /// The entries that may not be in the folder yet.
    pub fn backlog(&self) -> Vec<Arc<Entry>> {
        let backlog = self.shared.backlog();
        backlog.current.iter().chain(&backlog.waiting).cloned().collect()
    }

    /// Sees to it that `entry` becomes the folder's most recently used. When the disk cannot keep up,
    /// the entries that have waited longest are never written.
    pub fn keep(&mut self, entry: Arc<Entry>) {
        let mut backlog = self.shared.backlog();
        if backlog.current.is_some() {
            return backlog.push(entry, self.limit);
        }
        let (shared, first) = (self.shared.clone(), entry.clone());
        let thread = thread::Builder::new().name("redpoll-cache".into()).spawn(move || shared.work(first));
        if let Ok(thread) = thread {
            (backlog.current, self.thread) = (Some(entry), Some(thread));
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

impl Shared {
    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, first: Arc<Entry>) {
        let mut next = Some(first);
        while let Some(entry) = next {
            self.folder.keep(&entry);
            let mut backlog = self.backlog();
            next = backlog.waiting.pop_front();
            backlog.current.clone_from(&next);
        }
    }
}

impl Backlog {
    fn push(&mut self, entry: Arc<Entry>, limit: u64) {
        self.waiting.retain(|old| !covers(&entry.state.model, &entry.tokens, &old.tokens));
        self.waiting.push_back(entry);
        while self.waiting.len() > 1 && self.waiting.iter().map(|entry| entry.bytes()).sum::<u64>() > limit {
            self.waiting.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::{after, rwkv};

    #[test]
    fn a_full_backlog_loses_its_oldest_entry_but_never_its_only_one() {
        let model = rwkv();
        let entry =
            |token| Arc::new(Entry { origin: None, tokens: [token].into(), state: after(&model, &[token]) });
        let tokens =
            |backlog: &Backlog| backlog.waiting.iter().map(|entry| entry.tokens[0]).collect::<Vec<_>>();
        let mut backlog = Backlog::default();
        for token in [1, 2, 3, 2, 4] {
            backlog.push(entry(token), 3 * entry(0).bytes());
        }
        assert_eq!(tokens(&backlog), [3, 2, 4]);
        backlog.push(entry(5), 0);
        assert_eq!(tokens(&backlog), [5]);
    }
}
