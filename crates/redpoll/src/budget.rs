//! One limit on the memory of weights, states, scratch, caches and replies.
//!
//! Memory is reserved before it is allocated. A cache reserves nothing: it may fill whatever is not
//! reserved, and gives way as soon as that is needed.

use std::{
    fmt,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{Error, Result, lock};

/// How long work waits for memory that nothing running is about to free, before it fails.
pub(crate) const MEMORY_PATIENCE: Duration = Duration::from_secs(30);

/// Memory that can be given up at any time.
pub(crate) trait Evictable: Send + Sync {
    fn bytes(&self) -> u64;
    /// Frees at least `bytes`, or all that it has.
    fn evict(&self, bytes: u64);
}

/// Clones share the limit.
#[derive(Clone)]
pub(crate) struct Budget(Arc<Ledger>);

struct Ledger {
    limit: u64,
    reserved: AtomicU64,
    /// The part of `reserved` that no request's end will free.
    lasting: AtomicU64,
    caches: Mutex<Vec<Weak<dyn Evictable>>>,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self(Arc::new(Ledger { limit, reserved: 0.into(), lasting: 0.into(), caches: Mutex::default() }))
    }

    pub fn unlimited() -> Self {
        Self::new(u64::MAX)
    }

    pub fn limit(&self) -> u64 {
        self.0.limit
    }

    pub fn reserved(&self) -> u64 {
        self.0.reserved.load(Relaxed)
    }

    /// What could be reserved now, if the caches gave way.
    pub fn free(&self) -> u64 {
        self.0.limit.saturating_sub(self.reserved())
    }

    /// An empty reservation.
    pub fn reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0, is_lasting: false }
    }

    /// An empty reservation for memory that outlives requests, such as weights.
    pub fn lasting_reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0, is_lasting: true }
    }

    /// Fails if `what` could not have `bytes` even if every other request had ended.
    pub fn check_possible(&self, what: &str, bytes: u64) -> Result<()> {
        let most = self.0.limit.saturating_sub(self.0.lasting.load(Relaxed));
        if bytes > most { Err(Error::out_of_memory(self.shortage(what, bytes, most), false)) } else { Ok(()) }
    }

    fn shortage(&self, what: &str, needed: u64, left: u64) -> String {
        let [needed, left, limit] =
            [needed, left, self.0.limit].map(|bytes| bytes as f64 / f64::from(1 << 20));
        format!("{what} needs {needed:.1} MiB, but the memory limit of {limit:.1} MiB leaves {left:.1} MiB")
    }

    pub fn add_cache(&self, cache: Weak<dyn Evictable>) {
        let mut caches = lock(&self.0.caches);
        caches.retain(|old| old.strong_count() > 0);
        caches.push(cache);
    }

    pub fn cache_bytes(&self) -> u64 {
        lock(&self.0.caches).iter().filter_map(Weak::upgrade).map(|cache| cache.bytes()).sum()
    }

    /// Evicts from the caches, the largest first, until they fit in what is not reserved. The caller must
    /// not hold a cache's lock.
    pub fn trim_caches(&self) {
        let mut left_to_try = lock(&self.0.caches).len();
        while left_to_try > 0
            && let excess @ 1.. = self.cache_bytes().saturating_sub(self.free())
        {
            let largest =
                lock(&self.0.caches).iter().filter_map(Weak::upgrade).max_by_key(|cache| cache.bytes());
            if let Some(cache) = largest {
                cache.evict(excess);
            }
            left_to_try -= 1;
        }
    }
}

/// Memory that is counted against an [`Engine`](crate::Engine)'s limit until this is dropped.
pub struct Reservation {
    budget: Budget,
    bytes: u64,
    is_lasting: bool,
}

impl Reservation {
    /// The memory that it stands for.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Makes it `bytes` in all, evicting from the cache if need be. It never waits, and after a failure
    /// the reservation is as it was.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        self.resize_for("the request", bytes)
    }

    /// [`resize`](Self::resize), with `what` named in the error.
    pub(crate) fn resize_for(&mut self, what: &str, bytes: u64) -> Result<()> {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes) else {
            self.set(bytes);
            return Ok(());
        };
        let ledger = &self.budget.0;
        let add = |reserved: u64| reserved.checked_add(more).filter(|&total| total <= ledger.limit);
        if ledger.reserved.fetch_update(Relaxed, Relaxed, add).is_err() {
            self.budget.check_possible(what, if self.is_lasting { more } else { bytes })?;
            let message = self.budget.shortage(what, bytes, self.bytes + self.budget.free());
            return Err(Error::out_of_memory(message + " for now", true));
        }
        self.note(bytes);
        self.budget.trim_caches();
        Ok(())
    }

    /// Makes it `bytes` even past the limit, for memory that is already in use.
    pub(crate) fn set(&mut self, bytes: u64) {
        // Adding a difference that has wrapped round subtracts.
        self.budget.0.reserved.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.note(bytes);
    }

    fn note(&mut self, bytes: u64) {
        if self.is_lasting {
            self.budget.0.lasting.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reservation").field(&self.bytes).finish()
    }
}
