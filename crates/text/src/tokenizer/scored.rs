//! SentencePiece's byte-pair encoding: keep joining the adjacent pair whose union scores highest.

use std::ops::Range;

use ahash::AHashMap;

use super::{
    merge::{Join, Merger, Seams},
    spelling::METASPACE,
    vocabulary::{Finder, Kind, Vocabulary, fallback_byte},
};
use crate::error::Parsed;

/// How spaces are rewritten before encoding.
#[derive(Clone, Copy)]
pub struct Spaces {
    /// Put one before the text.
    pub prefix: bool,
    /// Put one after a control token too.
    pub prefix_after_controls: bool,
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
    unknown: Option<u32>,
    ids: AHashMap<Box<[u8]>, u32>,
    byte_ids: Vec<Option<u32>>,
    user_defined: Finder,
    seams: Seams,
}

impl ScoredBpe {
    pub fn new(vocabulary: &Vocabulary, scores: Vec<f32>, spaces: Spaces) -> Parsed<Self> {
        let mut ids = AHashMap::with_capacity(vocabulary.len());
        let mut byte_ids = vec![None; 256];
        let mut unknown = None;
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
        Ok(Self { scores, spaces, unknown, ids, byte_ids, user_defined, seams: Seams::of(vocabulary) })
    }

    pub fn encode(&self, text: &str, follows_control: bool, ids: &mut Vec<u32>) {
        let text = self.normalize(text, follows_control);
        let mut merger = Merger::default();
        let mut done = 0;
        while let Some(found) = self.user_defined.find(&text, done) {
            self.merge(&text[done..found.start], &mut merger, ids);
            ids.push(found.id);
            done = found.end;
        }
        self.merge(&text[done..], &mut merger, ids);
    }

    fn normalize(&self, text: &str, follows_control: bool) -> String {
        let mut text = if self.spaces.collapse {
            text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
        } else {
            text.to_owned()
        };
        if self.spaces.prefix && !text.is_empty() && (self.spaces.prefix_after_controls || !follows_control) {
            text.insert(0, ' ');
        }
        if self.spaces.metaspace { text.replace(METASPACE, " ") } else { text }
    }

    fn merge(&self, text: &str, merger: &mut Merger, ids: &mut Vec<u32>) {
        for word in self.seams.cut(text) {
            let bytes = word.as_bytes();
            // Tokens are looked up by their bytes, so a symbol needs no id.
            let characters = word.chars().map(|character| (0, character.len_utf8()));
            let join = |_, span: Range<usize>| {
                let &id = self.ids.get(&bytes[span])?;
                Some(Join { rank: rank_of(self.scores[id as usize]), id })
            };
            merger.merge(characters, join, |_, span| self.emit(&bytes[span], ids));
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

/// An integer that falls as `score` rises.
fn rank_of(score: f32) -> u32 {
    // Adding zero turns -0 into +0, which would otherwise rank apart.
    let score = score + 0.0;
    if score.is_sign_negative() { score.to_bits() } else { i32::MAX as u32 - score.to_bits() }
}
