//! Byte-pair encoding by a ranked list of merges, as in `tokenizer.json` and GGUF's `gpt2` model.
//!
//! The `tokenizers` crate gives the same ids, but tracks every byte's offset through every stage, which
//! takes about 400 bytes of memory for each byte of text.

use std::borrow::Cow;

use ahash::AHashMap;
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::{
    merge::{Join, Merger, Seams},
    spelling::{METASPACE, Spelling},
    vocabulary::{Finder, Kind, Vocabulary},
    words::{self, Cutter},
};
use crate::error::Parsed;

/// A token as its file lists it.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub piece: &'a str,
    pub kind: Kind,
    /// Whether it swallows the white space before it, and after it.
    pub strips: [bool; 2],
}

impl<'a> Entry<'a> {
    pub fn new(piece: &'a str, kind: Kind) -> Self {
        Self { piece, kind, strips: [false; 2] }
    }
}

/// How a text becomes the symbols that are merged.
pub enum Form {
    /// It is cut into words, whose bytes are the symbols.
    Bytes {
        cutters: Vec<Cutter>,
        nfc: bool,
        /// A word that is a token is taken whole.
        ignore_merges: bool,
    },
    /// Its characters are the symbols, or the bytes of those that are no token.
    Characters(Prefix),
}

/// When a space is put before a stretch of text between added tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefix {
    Never,
    Always,
    IfMissing,
    IfMissingAtStart,
}

pub struct RankedBpe {
    pub form: Form,
    joins: AHashMap<[u32; 2], Join>,
    byte_ids: Vec<Option<u32>>,
    /// The tokens that are taken without merging: every word for `ignore_merges`, or every character.
    whole: AHashMap<Box<[u8]>, u32>,
    user_defined: Finder,
    strips: AHashMap<u32, [bool; 2]>,
    seams: Option<Seams>,
}

impl RankedBpe {
    pub fn new<'a>(
        entries: &[Entry<'_>],
        merges: impl ExactSizeIterator<Item = [&'a str; 2]>,
        form: Form,
    ) -> Parsed<(Self, Vocabulary)> {
        let (spelling, symbol_kind) = match form {
            Form::Bytes { .. } => (Spelling::ByteLevel, Kind::Normal),
            Form::Characters(_) => (Spelling::Metaspace { byte_fallback: true }, Kind::Byte),
        };
        let mut vocabulary = Vocabulary::default();
        let mut byte_ids = vec![None; 256];
        let mut whole = AHashMap::new();
        for (id, &Entry { piece, kind, .. }) in (0..).zip(entries) {
            let bytes = spelling.bytes(kind, piece);
            vocabulary.push(kind, &bytes);
            // A piece with a plain space was added by hand, and is not what text is spelled as.
            if !kind.has_text() || piece.contains(' ') {
                continue;
            }
            if let [byte] = *bytes
                && kind == symbol_kind
            {
                byte_ids[usize::from(byte)] = Some(id);
            }
            let is_whole = match form {
                Form::Bytes { ignore_merges, .. } => ignore_merges && kind == Kind::Normal,
                Form::Characters(_) => piece.chars().nth(1).is_none(),
            };
            if is_whole {
                whole.insert(bytes.into(), id);
            }
        }

        let numbered = || (0..).zip(entries);
        let user_defined = numbered().filter(|(_, entry)| entry.kind == Kind::UserDefined);
        let stripping = numbered().filter(|(_, entry)| entry.strips != [false; 2]);
        let bpe = Self {
            joins: index_merges(entries, merges)?,
            byte_ids,
            whole,
            user_defined: Finder::of(user_defined.map(|(id, entry)| (id, entry.piece)))?,
            strips: stripping.map(|(id, entry)| (id, entry.strips)).collect(),
            seams: matches!(form, Form::Characters(_)).then(|| Seams::of(&vocabulary)),
            form,
        };
        Ok((bpe, vocabulary))
    }

    /// The two tokens of each merge and their union, in order of rank.
    pub fn merges(&self) -> Vec<([u32; 2], u32)> {
        let mut joins: Vec<_> = self.joins.iter().collect();
        joins.sort_unstable_by_key(|(_, join)| join.rank);
        joins.into_iter().map(|(&pair, join)| (pair, join.id)).collect()
    }

    /// Whether every text can be encoded. Otherwise a byte that has no token is left out.
    pub fn has_every_byte(&self) -> bool {
        let is_character = |byte: u8| self.seams.is_some() && self.whole.contains_key(&[byte][..]);
        (0..=u8::MAX).all(|byte| self.byte_ids[usize::from(byte)].is_some() || is_character(byte))
    }

    pub fn strips_spaces(&self) -> bool {
        !self.strips.is_empty()
    }

    /// Encodes the plain text between two control tokens, or an end of the text and one.
    pub fn encode_between(&self, [mut before, after]: [Option<u32>; 2], text: &str, ids: &mut Vec<u32>) {
        let mut merger = Merger::default();
        let mut done = 0;
        while let Some(found) = self.user_defined.find(text, done) {
            self.encode_stretch([before, Some(found.id)], &text[done..found.start], &mut merger, ids);
            ids.push(found.id);
            before = Some(found.id);
            done = found.end;
        }
        self.encode_stretch([before, after], &text[done..], &mut merger, ids);
    }

    /// Encodes text that holds no added token.
    fn encode_stretch(
        &self,
        around: [Option<u32>; 2],
        mut text: &str,
        merger: &mut Merger,
        ids: &mut Vec<u32>,
    ) {
        let [before, after] = around.map(|id| self.strips.get(&id?));
        if let Some([_, true]) = before {
            text = text.trim_start();
        }
        if let Some([true, _]) = after {
            text = text.trim_end();
        }
        match &self.form {
            _ if text.is_empty() => {}
            Form::Bytes { cutters, nfc, .. } => {
                let text = if *nfc { composed(text) } else { text.into() };
                words::cut(cutters, &text, &mut |word| self.merge(self.symbols_of(word), merger, ids));
            }
            Form::Characters(prefix) => {
                let text = prefix.apply(text.replace(METASPACE, " "), around[0].is_none());
                for word in self.seams.iter().flat_map(|seams| seams.cut(&text)) {
                    // Splitting after every character yields each as a string.
                    let characters = word.split_inclusive(|_| true);
                    self.merge(characters.flat_map(|character| self.symbols_of(character)), merger, ids);
                }
            }
        }
    }

    /// The token that is taken whole for `text`, or else those of its bytes.
    fn symbols_of(&self, text: &str) -> impl Iterator<Item = u32> {
        let whole = self.whole.get(text.as_bytes()).copied();
        let bytes = if whole.is_some() { "" } else { text }.bytes();
        whole.into_iter().chain(bytes.filter_map(|byte| self.byte_ids[usize::from(byte)]))
    }

    fn merge(&self, symbols: impl Iterator<Item = u32>, merger: &mut Merger, ids: &mut Vec<u32>) {
        merger.merge(
            symbols.map(|id| (id, 1)),
            |pair, _| self.joins.get(&pair).copied(),
            |id, _| ids.push(id),
        );
    }
}

impl Prefix {
    fn apply(self, mut text: String, is_start: bool) -> String {
        let is_needed = match self {
            Self::Never => false,
            Self::Always => true,
            Self::IfMissing => !text.starts_with(' '),
            Self::IfMissingAtStart => is_start && !text.starts_with(' '),
        };
        if is_needed {
            text.insert(0, ' ');
        }
        text
    }
}

fn index_merges<'a>(
    entries: &[Entry<'_>],
    merges: impl ExactSizeIterator<Item = [&'a str; 2]>,
) -> Parsed<AHashMap<[u32; 2], Join>> {
    let ids: AHashMap<&str, u32> = entries.iter().map(|entry| entry.piece).zip(0..).collect();
    let mut joins = AHashMap::with_capacity(merges.len());
    let mut union = String::new();
    for (rank, [left, right]) in (0..).zip(merges) {
        union.clear();
        union.extend([left, right]);
        let [Some(&left), Some(&right), Some(&id)] = [left, right, &union].map(|piece| ids.get(piece)) else {
            return Err(format!("merge {rank} does not make a token"));
        };
        // Plain text must not add up to a control token.
        if entries[id as usize].kind.has_text() {
            joins.insert([left, right], Join { rank, id });
        }
    }
    Ok(joins)
}

/// `text` in Unicode's composed form, NFC.
pub fn composed(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes {
        return text.into();
    }
    text.nfc().map(|(character, _)| character).collect::<String>().into()
}
