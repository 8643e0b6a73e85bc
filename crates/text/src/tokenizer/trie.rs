//! Greedy longest-match encoding, as RWKV World models use.

use super::vocabulary::Vocabulary;
use crate::error::Parsed;

const NO_TOKEN: u32 = u32::MAX;

/// A trie in breadth-first order, so that a node's children are adjacent and sorted: 9 bytes a node,
/// 1 MB for the World vocabulary. Node 0 is the root, and node `1 + b` is the byte `b`.
pub struct Trie {
    labels: Vec<u8>,
    tokens: Vec<u32>,
    /// The children of node `n` are `first_child[n]..first_child[n + 1]`.
    first_child: Vec<u32>,
}

impl Trie {
    pub fn new(vocabulary: &Vocabulary) -> Parsed<Self> {
        let mut entries: Vec<(&[u8], u32)> = vocabulary
            .iter()
            .filter(|(_, kind, bytes)| kind.has_text() && !bytes.is_empty())
            .map(|(id, _, bytes)| (bytes, id))
            .collect();
        // World's entries of each length are already sorted, and a stable sort only merges such runs.
        entries.sort_by_key(|entry| entry.0);

        let mut trie = Self { labels: vec![0], tokens: Vec::new(), first_child: Vec::new() };
        let (mut level, mut depth) = (vec![&entries[..]], 0);
        while !level.is_empty() {
            let mut next_level = Vec::new();
            for below in level {
                let ending_here = below.iter().take_while(|entry| entry.0.len() == depth).count();
                trie.tokens.push(below[..ending_here].last().map_or(NO_TOKEN, |entry| entry.1));
                trie.first_child.push(trie.labels.len() as u32);
                for child in below[ending_here..].chunk_by(|a, b| a.0[depth] == b.0[depth]) {
                    trie.labels.push(child[0].0[depth]);
                    next_level.push(child);
                }
            }
            (level, depth) = (next_level, depth + 1);
        }
        trie.first_child.push(trie.labels.len() as u32);

        match (0..=u8::MAX).find(|&byte| trie.child(0, byte).is_none_or(|n| trie.tokens[n] == NO_TOKEN)) {
            Some(byte) => Err(format!("the vocabulary has no token for the byte {byte:#04x}")),
            None => Ok(trie),
        }
    }

    fn child(&self, node: usize, byte: u8) -> Option<usize> {
        let (first, end) = (self.first_child[node] as usize, self.first_child[node + 1] as usize);
        self.labels[first..end].binary_search(&byte).ok().map(|index| first + index)
    }

    pub fn encode(&self, mut text: &[u8], ids: &mut Vec<u32>) {
        while let Some((&first, rest)) = text.split_first() {
            let mut node = 1 + usize::from(first);
            let (mut id, mut len) = (self.tokens[node], 1);
            for (walked, &byte) in (2..).zip(rest) {
                let Some(child) = self.child(node, byte) else { break };
                node = child;
                if self.tokens[node] != NO_TOKEN {
                    (id, len) = (self.tokens[node], walked);
                }
            }
            ids.push(id);
            text = &text[len..];
        }
    }
}
