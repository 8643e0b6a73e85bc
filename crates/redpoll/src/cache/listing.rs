//! What a cache folder was last seen to hold.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::SystemTime,
};

use twox_hash::XxHash3_128;

use super::index::Index;

const ENTRY_SUFFIX: &str = ".redpoll-cache";

/// An entry's name, as its two hashes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Name {
    /// Of everything but the tokens that decides the bits of a state.
    pub key: u128,
    /// Of the file's extra bytes.
    content: u128,
}

impl Name {
    pub fn of(key: u128, tokens: &[u32]) -> Self {
        Self { key, content: XxHash3_128::oneshot(&extra_bytes(key, tokens)) }
    }

    /// `None` unless `file_name` is that of an entry, of any model and release.
    pub fn parse(file_name: &str) -> Option<Self> {
        let (key, content) = file_name.strip_suffix(ENTRY_SUFFIX)?.split_once('-')?;
        let hash = |digits| u128::from_str_radix(digits, 16).ok();
        Some(Self { key: hash(key)?, content: hash(content)? }).filter(|name| name.file_name() == file_name)
    }

    pub fn file_name(self) -> String {
        format!("{:032x}-{:032x}{ENTRY_SUFFIX}", self.key, self.content)
    }
}

/// What an entry adds to a state file.
pub(super) fn extra_bytes(key: u128, tokens: &[u32]) -> Vec<u8> {
    key.to_le_bytes().into_iter().chain(tokens.iter().flat_map(|token| token.to_le_bytes())).collect()
}

pub(super) struct Listed {
    pub used: SystemTime,
    pub bytes: u64,
    /// Kept only where a state serves every prefix of them. Other entries are found by their names.
    pub tokens: Option<Arc<[u32]>>,
}

pub(super) struct Listing {
    files: HashMap<Name, Listed>,
    by_use: BTreeSet<(SystemTime, Name)>,
    by_tokens: Index<Name>,
    bytes: u64,
    /// Uses that are left before the folder is listed again.
    pub fresh_for: usize,
}

impl Listing {
    pub fn new() -> Self {
        Self {
            files: HashMap::new(),
            by_use: BTreeSet::new(),
            by_tokens: Index::new(true),
            bytes: 0,
            fresh_for: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn insert(&mut self, name: Name, listed: Listed) {
        self.remove(name);
        self.bytes = self.bytes.saturating_add(listed.bytes);
        self.by_use.insert((listed.used, name));
        if let Some(tokens) = &listed.tokens {
            self.by_tokens.insert(tokens.clone(), name);
        }
        self.files.insert(name, listed);
    }

    pub fn remove(&mut self, name: Name) -> Option<Listed> {
        let listed = self.files.remove(&name)?;
        self.bytes = self.bytes.saturating_sub(listed.bytes);
        self.by_use.remove(&(listed.used, name));
        if let Some(tokens) = &listed.tokens {
            self.by_tokens.remove(tokens);
        }
        Some(listed)
    }

    /// The least recently used entry, if together they take more than `limit`.
    pub fn surplus(&self, limit: u64) -> Option<Name> {
        self.by_use.first().map(|&(_, name)| name).filter(|_| self.bytes > limit)
    }

    pub fn by_tokens(&self) -> &Index<Name> {
        &self.by_tokens
    }

    /// The longest prefix of `wanted` that has an entry of its own, if that is longer than `to_beat`.
    pub fn longest_whole(&self, key: u128, wanted: &[u32], to_beat: usize) -> Option<(usize, Name)> {
        let mut hasher = XxHash3_128::new();
        hasher.write(&extra_bytes(key, &wanted[..to_beat]));
        let mut longest = None;
        for (index, token) in wanted.iter().enumerate().skip(to_beat) {
            hasher.write(&token.to_le_bytes());
            let name = Name { key, content: hasher.finish_128() };
            if self.files.contains_key(&name) {
                longest = Some((index + 1, name));
            }
        }
        longest
    }
}
