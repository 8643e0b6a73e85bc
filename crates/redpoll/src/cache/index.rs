//! Finds, among many token sequences, the one that saves the most reading.

use std::{
    cmp::Ordering,
    collections::BTreeMap,
    ops::Bound::{Included, Unbounded},
    sync::Arc,
};

use twox_hash::XxHash3_128;

/// Tokens that are compared or hashed at a time, which is many times faster than one by one.
const CHUNK: usize = 256;

/// How many tokens both start with.
pub(crate) fn common_len(a: &[u32], b: &[u32]) -> usize {
    let chunks = a.chunks_exact(CHUNK).zip(b.chunks_exact(CHUNK));
    let whole = CHUNK * chunks.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

/// Tokens in dictionary order, in which the sequences that share most with one are its two neighbours.
///
/// A conversation's entries all share its beginning, so a comparison skips that by digests. Only the order
/// depends on them: what an entry serves is always found from its tokens.
#[derive(PartialEq, Eq)]
struct Key {
    tokens: Arc<[u32]>,
    /// For each whole chunk, a hash of the tokens up to its end.
    digests: Vec<u128>,
}

impl Key {
    fn new(tokens: impl Into<Arc<[u32]>>) -> Self {
        let tokens = tokens.into();
        let mut digest = 0;
        let digests = tokens.chunks_exact(CHUNK).map(|chunk| {
            let own = XxHash3_128::oneshot(bytemuck::cast_slice(chunk));
            digest = XxHash3_128::oneshot(bytemuck::cast_slice(&[digest, own]));
            digest
        });
        Self { digests: digests.collect(), tokens }
    }

    /// How many whole chunks both start with, by bisection.
    fn common_chunks(&self, other: &Self) -> usize {
        let mut known = 0;
        let mut most = self.digests.len().min(other.digests.len());
        while known < most {
            let middle = (known + most) / 2;
            if self.digests[middle] == other.digests[middle] {
                known = middle + 1;
            } else {
                most = middle;
            }
        }
        known
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        let skipped = CHUNK * self.common_chunks(other);
        let shared = skipped + common_len(&self.tokens[skipped..], &other.tokens[skipped..]);
        self.tokens.get(shared).cmp(&other.tokens.get(shared))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Values that stand for states, by the tokens that those have read. Each operation takes a time that
/// grows with the logarithm of their number.
pub(super) struct Index<T> {
    /// Whether a state serves every prefix of its tokens, rather than only the whole.
    rewinds: bool,
    map: BTreeMap<Key, T>,
}

impl<T: Copy> Index<T> {
    pub fn new(rewinds: bool) -> Self {
        Self { rewinds, map: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    pub fn insert(&mut self, tokens: Arc<[u32]>, value: T) {
        self.map.insert(Key::new(tokens), value);
    }

    pub fn remove(&mut self, tokens: &Arc<[u32]>) {
        self.map.remove(&Key::new(tokens.clone()));
    }

    /// The state that serves the most of `wanted`, and how much that is.
    pub fn best(&self, wanted: &[u32]) -> Option<(usize, T)> {
        if !self.rewinds {
            return self.longest_prefix(wanted);
        }
        let key = Key::new(wanted);
        let neighbours = self.at_or_before(&key).into_iter().chain(self.at_or_after(&key));
        let served = neighbours.map(|(stored, value)| (common_len(stored, wanted), value));
        served.max_by_key(|&(len, _)| len).filter(|&(len, _)| len > 0)
    }

    /// A state that makes one for `tokens` needless.
    pub fn covering(&self, tokens: &[u32]) -> Option<T> {
        let (stored, value) = self.at_or_after(&Key::new(tokens))?;
        let covers = if self.rewinds { stored.starts_with(tokens) } else { stored == tokens };
        covers.then_some(value)
    }

    /// A state that one for `tokens` makes needless.
    pub fn covered_by(&self, tokens: &[u32]) -> Option<T> {
        if self.rewinds { self.longest_prefix(tokens).map(|(_, value)| value) } else { self.covering(tokens) }
    }

    /// The longest stored sequence that `wanted` starts with.
    fn longest_prefix(&self, mut wanted: &[u32]) -> Option<(usize, T)> {
        loop {
            let (stored, value) = self.at_or_before(&Key::new(wanted))?;
            let shared = common_len(stored, wanted);
            if shared == stored.len() {
                return Some((shared, value));
            }
            // A longer prefix than `shared` would lie between the two.
            wanted = &wanted[..shared];
        }
    }

    fn at_or_before(&self, key: &Key) -> Option<(&[u32], T)> {
        self.map.range((Unbounded, Included(key))).next_back().map(|(key, &value)| (&*key.tokens, value))
    }

    fn at_or_after(&self, key: &Key) -> Option<(&[u32], T)> {
        self.map.range((Included(key), Unbounded)).next().map(|(key, &value)| (&*key.tokens, value))
    }
}

#[cfg(test)]
mod tests {
    use redpoll_testkit::Rng;

    use super::*;

    #[test]
    fn it_finds_what_a_search_of_every_entry_finds() {
        let mut rng = Rng::new(3);
        // A long common start crosses a chunk, and two letters make many shared prefixes.
        let mut text = || {
            let len = 1 + rng.below(8);
            [vec![7; 253], rng.tokens(len, 2)].concat()
        };
        for rewinds in [false, true] {
            let mut index = Index::new(rewinds);
            let mut all: Vec<Vec<u32>> = Vec::new();
            for _ in 0..200 {
                let wanted = text();
                let served = |stored: &Vec<u32>| {
                    let shared = stored.iter().zip(&wanted).take_while(|(a, b)| a == b).count();
                    (rewinds || shared == stored.len()).then_some(shared)
                };
                let found = index.best(&wanted);
                assert_eq!(found.map(|(len, _)| len), all.iter().filter_map(served).max());
                assert!(found.is_none_or(|(len, at): (_, usize)| served(&all[at]) == Some(len)));
                let is_covered = all.iter().any(|stored| served(stored) == Some(wanted.len()));
                assert_eq!(index.covering(&wanted).is_some(), is_covered);
                index.insert(wanted[..].into(), all.len());
                all.push(wanted);
            }
        }
    }

    #[test]
    fn long_keys_sort_as_their_tokens_do() {
        let mut rng = Rng::new(4);
        let stem = rng.tokens(5 * CHUNK, 3);
        let mut branch = || {
            let kept = (CHUNK * rng.below(5) + rng.below(3)).saturating_sub(1);
            let added = rng.below(2) * rng.below(2 * CHUNK);
            [&stem[..kept], &rng.tokens(added, 3)].concat()
        };
        for _ in 0..300 {
            let (a, b) = (branch(), branch());
            assert_eq!(Key::new(&a[..]).cmp(&Key::new(&b[..])), a.cmp(&b));
        }
    }
}
