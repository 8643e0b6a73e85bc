//! What each token id means, whichever algorithm produces the ids.

use aho_corasick::{AhoCorasick, Input, MatchKind};

use crate::error::Parsed;

/// Ids in a file must be below this, which bounds the tables that they index.
pub const MAX_TOKENS: usize = 1 << 22;

/// The kinds of token, numbered as SentencePiece and GGUF number them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    /// Ordinary text that is matched whole before anything is merged.
    UserDefined = 4,
    Unused = 5,
    /// One raw byte, spelled `<0xNN>`.
    Byte = 6,
}

impl Kind {
    pub fn from_number(number: i64) -> Parsed<Self> {
        [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte]
            .into_iter()
            .find(|&kind| kind as i64 == number)
            .ok_or_else(|| format!("unknown token type {number}"))
    }

    pub fn has_text(self) -> bool {
        matches!(self, Self::Normal | Self::UserDefined | Self::Byte)
    }

    /// Whether text spells it only where control tokens are parsed.
    pub fn is_control(self) -> bool {
        matches!(self, Self::Control | Self::Unknown)
    }
}

/// Each token's kind and spelling: the bytes it stands for if it has text, otherwise its name.
#[derive(Default)]
pub struct Vocabulary {
    spellings: Vec<u8>,
    ends: Vec<u32>,
    kinds: Vec<Kind>,
}

impl Vocabulary {
    pub fn push(&mut self, kind: Kind, spelling: &[u8]) {
        self.spellings.extend_from_slice(spelling);
        self.ends.push(self.spellings.len() as u32);
        self.kinds.push(kind);
    }

    pub fn pad_to(&mut self, len: usize) {
        (self.len()..len).for_each(|_| self.push(Kind::Unused, b""));
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Unused)
    }

    pub fn spelling(&self, id: u32) -> &[u8] {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return &[] };
        let start = id.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.spellings[start as usize..end as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, Kind, &[u8])> {
        (0..).zip(&self.kinds).map(|(id, &kind)| (id, kind, self.spelling(id)))
    }
}

/// Finds whole spellings of some tokens in text: the leftmost, and of those the longest.
pub struct Finder {
    automaton: AhoCorasick,
    ids: Vec<u32>,
}

/// A token found in text at `start..end`.
pub struct Found {
    pub id: u32,
    pub start: usize,
    pub end: usize,
}

impl Finder {
    pub fn new(vocabulary: &Vocabulary, kinds: &[Kind]) -> Parsed<Self> {
        // Only whole characters, so that every match lies on character boundaries.
        let tokens = vocabulary.iter().filter(|(_, kind, _)| kinds.contains(kind));
        Self::of(tokens.filter_map(|(id, _, spelling)| Some((id, str::from_utf8(spelling).ok()?))))
    }

    pub fn of<'a>(tokens: impl Iterator<Item = (u32, &'a str)>) -> Parsed<Self> {
        let (ids, spellings): (Vec<u32>, Vec<&str>) = tokens.filter(|(_, name)| !name.is_empty()).unzip();
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Ok(Self { automaton: automaton.map_err(|error| error.to_string())?, ids })
    }

    pub fn find(&self, text: &str, from: usize) -> Option<Found> {
        if self.ids.is_empty() {
            return None;
        }
        let found = self.automaton.find(Input::new(text).range(from..))?;
        Some(Found { id: self.ids[found.pattern()], start: found.start(), end: found.end() })
    }
}

/// The byte that a piece such as `<0x0A>` stands for.
pub fn fallback_byte(piece: &[u8]) -> Option<u8> {
    let digits = piece.strip_prefix(b"<0x")?.strip_suffix(b">").filter(|digits| digits.len() == 2)?;
    hexadecimal(digits).map(|value| value as u8)
}

pub fn hexadecimal(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |value, &digit| Some(value << 4 | char::from(digit).to_digit(16)?))
}
