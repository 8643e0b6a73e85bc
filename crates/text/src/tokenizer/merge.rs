//! The loop of every byte-pair encoding.
//!
//! ```text
//! start with one symbol for each byte or character of a word
//! while two neighbours can be joined: join the pair of lowest rank, the leftmost of equals
//! ```

use std::{cmp::Reverse, collections::BinaryHeap, iter, ops::Range};

use super::vocabulary::Vocabulary;

/// The token that two neighbours make, and how soon.
#[derive(Clone, Copy)]
pub struct Join {
    pub rank: u32,
    pub id: u32,
}

const NO_JOIN: Join = Join { rank: u32::MAX, id: 0 };

/// A symbol covers the positions from its index to `next`.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    previous: u32,
    next: u32,
    /// What it makes with the next symbol.
    join: Join,
}

/// Scratch memory, about 32 bytes for each byte of the longest word.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    /// Each entry is a rank, above the index of the left symbol.
    waiting: BinaryHeap<Reverse<u64>>,
}

impl Merger {
    /// Merges one word in O(n log n). `first` gives each symbol's id and width, `join` sees two neighbours'
    /// ids and the positions that they cover, and `emit` gets the symbols that are left.
    pub fn merge(
        &mut self,
        first: impl Iterator<Item = (u32, usize)>,
        join: impl Fn([u32; 2], Range<usize>) -> Option<Join>,
        mut emit: impl FnMut(u32, Range<usize>),
    ) {
        self.symbols.clear();
        let mut previous = 0;
        for (id, width) in first {
            let start = self.symbols.len();
            let symbol = Symbol { id, previous, next: (start + width) as u32, join: NO_JOIN };
            self.symbols.resize(start + width, symbol);
            if start > 0 {
                self.consider(previous as usize, &join);
            }
            previous = start as u32;
        }

        while let Some(Reverse(entry)) = self.waiting.pop() {
            let start = entry as u32 as usize;
            let left = self.symbols[start];
            // An earlier merge may have taken either symbol.
            if left.join.rank != (entry >> 32) as u32 {
                continue;
            }
            let right = &mut self.symbols[left.next as usize];
            right.join = NO_JOIN;
            let end = right.next;
            self.symbols[start] = Symbol { id: left.join.id, next: end, join: NO_JOIN, ..left };
            if let Some(following) = self.symbols.get_mut(end as usize) {
                following.previous = start as u32;
                self.consider(start, &join);
            }
            if start > 0 {
                self.consider(left.previous as usize, &join);
            }
        }

        let mut start = 0;
        while let Some(symbol) = self.symbols.get(start) {
            emit(symbol.id, start..symbol.next as usize);
            start = symbol.next as usize;
        }
    }

    /// Looks up what the symbol at `start` makes with the next.
    fn consider(&mut self, start: usize, join: impl Fn([u32; 2], Range<usize>) -> Option<Join>) {
        let left = self.symbols[start];
        let right = self.symbols[left.next as usize];
        let found = join([left.id, right.id], start..right.next as usize).unwrap_or(NO_JOIN);
        self.symbols[start].join = found;
        if found.rank != NO_JOIN.rank {
            self.waiting.push(Reverse(u64::from(found.rank) << 32 | start as u64));
        }
    }
}

/// A seam lies between two bytes that no token holds side by side. No merge crosses one, so a tokenizer
/// that takes a whole text for one word can merge it a few bytes at a time.
pub struct Seams {
    /// By [`pair_index`].
    is_inside_token: Vec<bool>,
}

impl Seams {
    pub fn of(vocabulary: &Vocabulary) -> Self {
        let mut is_inside_token = vec![false; 1 << 16];
        for (_, _, bytes) in vocabulary.iter().filter(|(_, kind, _)| kind.has_text()) {
            for pair in bytes.windows(2) {
                is_inside_token[pair_index(pair[0], pair[1])] = true;
            }
        }
        Self { is_inside_token }
    }

    /// The parts of `text` between the seams that are not inside a character.
    pub fn cut<'a>(&self, mut text: &'a str) -> impl Iterator<Item = &'a str> {
        iter::from_fn(move || {
            let bytes = text.as_bytes();
            let is_seam = |&at: &usize| {
                !self.is_inside_token[pair_index(bytes[at - 1], bytes[at])] && text.is_char_boundary(at)
            };
            let (word, rest) = text.split_at((1..bytes.len()).find(is_seam).unwrap_or(bytes.len()));
            text = rest;
            (!word.is_empty()).then_some(word)
        })
    }
}

/// The place of two bytes in a table of all 65,536 pairs.
pub fn pair_index(left: u8, right: u8) -> usize {
    usize::from(left) << 8 | usize::from(right)
}
