//! SentencePiece's byte-pair encoding: keep joining the adjacent pair whose union scores highest.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, HashMap},
};

use super::vocabulary::{Finder, Kind, Vocabulary, fallback_byte};
use crate::error::Parsed;

/// What SentencePiece writes in place of a space.
pub const METASPACE: &str = "\u{2581}";

/// How spaces are rewritten before encoding.
#[derive(Clone, Copy)]
pub struct Spaces {
    /// Put one before the text.
    pub prefix: bool,
    /// Trim the ends and shorten runs to one.
    pub collapse: bool,
    /// Read a typed [`METASPACE`] as one. llama2.c does not.
    pub metaspace: bool,
}

/// Collects pieces as files spell them.
#[derive(Default)]
pub struct Pieces {
    pub vocabulary: Vocabulary,
    pub scores: Vec<f32>,
}

impl Pieces {
    pub fn push(&mut self, kind: Kind, piece: &str, score: f32) -> Parsed<()> {
        match kind {
            Kind::Byte => {
                let byte = fallback_byte(piece.as_bytes());
                let id = self.scores.len();
                self.vocabulary.push(kind, &[byte.ok_or_else(|| format!("byte token {id} is not <0xNN>"))?]);
            }
            Kind::Normal | Kind::UserDefined => {
                self.vocabulary.push(kind, piece.replace(METASPACE, " ").as_bytes());
            }
            _ => self.vocabulary.push(kind, piece.as_bytes()),
        }
        self.scores.push(score);
        Ok(())
    }
}

pub struct ScoredBpe {
    pub scores: Vec<f32>,
    pub spaces: Spaces,
    pub unknown: Option<u32>,
    ids: HashMap<Box<[u8]>, u32>,
    byte_ids: Vec<Option<u32>>,
    user_defined: Finder,
}

/// Two adjacent symbols, `start..middle` and `middle..end`, whose union is a token.
struct Merge {
    score: f32,
    start: usize,
    middle: usize,
    end: usize,
}

impl Ord for Merge {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.start.cmp(&self.start))
    }
}

impl PartialOrd for Merge {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Merge {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Merge {}

impl ScoredBpe {
    pub fn new(vocabulary: &Vocabulary, mut scores: Vec<f32>, spaces: Spaces) -> Parsed<Self> {
        // Adding zero turns -0 into +0, which `total_cmp` would otherwise rank apart.
        scores.iter_mut().for_each(|score| *score += 0.0);
        let (mut ids, mut byte_ids, mut unknown) =
            (HashMap::with_capacity(vocabulary.len()), vec![None; 256], None);
        for (id, kind, bytes) in vocabulary.iter() {
            match kind {
                Kind::Normal => _ = ids.entry(bytes.into()).or_insert(id),
                Kind::Byte => byte_ids[usize::from(bytes[0])] = Some(id),
                Kind::Unknown => unknown = unknown.or(Some(id)),
                _ => {}
            }
        }
        if unknown.is_none() && byte_ids.contains(&None) {
            return Err("the vocabulary has neither all 256 byte tokens nor an unknown token".into());
        }
        let user_defined = Finder::new(vocabulary, &[Kind::UserDefined])?;
        Ok(Self { scores, spaces, unknown, ids, byte_ids, user_defined })
    }

    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        let text = self.normalize(text);
        let mut done = 0;
        while let Some(found) = self.user_defined.find(&text, done) {
            self.merge(&text[done..found.start], ids);
            ids.push(found.id);
            done = found.end;
        }
        self.merge(&text[done..], ids);
    }

    fn normalize(&self, text: &str) -> String {
        let mut text = if self.spaces.collapse {
            text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
        } else {
            text.to_owned()
        };
        if self.spaces.prefix && !text.is_empty() {
            text.insert(0, ' ');
        }
        if self.spaces.metaspace { text.replace(METASPACE, " ") } else { text }
    }

    /// O(n log n): candidates wait in a heap, and those that an earlier merge spoiled are skipped.
    fn merge(&self, text: &str, ids: &mut Vec<u32>) {
        const GONE: usize = usize::MAX;
        let bytes = text.as_bytes();
        // The symbol that starts at byte `i` ends at `ends[i]` and follows the one at `previous[i]`.
        let (mut ends, mut previous) = (vec![GONE; bytes.len() + 1], vec![GONE; bytes.len() + 1]);
        let candidate = |start: usize, middle: usize, end: usize| {
            let &id = self.ids.get(bytes.get(start..end)?)?;
            Some(Merge { score: self.scores[id as usize], start, middle, end })
        };

        let mut heap = BinaryHeap::new();
        for (start, character) in text.char_indices() {
            let end = start + character.len_utf8();
            (ends[start], previous[end]) = (end, start);
            heap.extend(candidate(previous[start], start, end));
        }
        while let Some(Merge { start, middle, end, .. }) = heap.pop() {
            if ends[start] == middle && ends[middle] == end {
                (ends[start], ends[middle], previous[end]) = (end, GONE, start);
                heap.extend(candidate(previous[start], start, end));
                heap.extend(candidate(start, end, ends[end]));
            }
        }

        let mut start = 0;
        while start < bytes.len() {
            self.emit(&bytes[start..ends[start]], ids);
            start = ends[start];
        }
    }

    fn emit(&self, symbol: &[u8], ids: &mut Vec<u32>) {
        let as_bytes = symbol.iter().map(|&byte| self.byte_ids[usize::from(byte)]);
        if let Some(&id) = self.ids.get(symbol) {
            ids.push(id);
        } else if as_bytes.clone().all(|id| id.is_some()) {
            ids.extend(as_bytes.flatten());
        } else if ids.last().copied() != self.unknown {
            ids.extend(self.unknown);
        }
    }
}
