//! The fixed text of a call.

/// Stands for a call's id or number in the text of a [`Mark`]. It is a Unicode noncharacter.
pub const ID: &str = "\u{fdd3}";

/// Text that surrounds names and values. A model may vary its white space, and it may have several spellings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    written: String,
    spellings: Vec<Vec<Piece>>,
}

/// Part of a [`Mark`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// Exactly this text, which has no white space.
    Word(String),
    /// A little white space, or none.
    Gap,
    /// Letters, digits, `_` and `-` of the model's choice.
    Id,
}

impl Mark {
    pub(in crate::chat) fn new(text: &str) -> Self {
        Self { written: text.into(), spellings: vec![pieces(text)] }
    }

    /// Also takes the spelling that has `new` in place of `old`, if there is an `old`.
    pub(in crate::chat) fn or_with(mut self, old: &str, new: &str) -> Self {
        if self.written.contains(old) {
            self.spellings.push(pieces(&self.written.replace(old, new)));
        }
        self
    }

    /// The usual spelling.
    pub fn written(&self) -> &str {
        &self.written
    }

    /// Every spelling, the usual one first.
    pub fn spellings(&self) -> &[Vec<Piece>] {
        &self.spellings
    }

    /// Whether it is white space at most.
    pub fn is_blank(&self) -> bool {
        self.written.trim().is_empty()
    }

    /// The words of every spelling, joined.
    pub(super) fn squeezed(&self) -> impl Iterator<Item = String> {
        self.spellings.iter().map(|pieces| {
            let words =
                pieces.iter().map(|piece| if let Piece::Word(word) = piece { word.as_str() } else { "" });
            words.collect()
        })
    }

    /// What follows it in `text`, if `text` starts with it.
    pub(super) fn strip<'a>(&self, text: &'a str) -> Option<&'a str> {
        let is_in_id = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
        self.spellings.iter().find_map(|pieces| {
            pieces.iter().try_fold(text, |rest, piece| match piece {
                Piece::Word(word) => rest.trim_start().strip_prefix(word),
                Piece::Gap => Some(rest),
                Piece::Id => Some(rest.trim_start().trim_start_matches(is_in_id)),
            })
        })
    }
}

/// There is a gap wherever `text` has white space, and wherever JSON allows it.
fn pieces(text: &str) -> Vec<Piece> {
    let mut spaced = text.replace("\":", "\" : ");
    for punctuation in ["{", "}", ","] {
        spaced = spaced.replace(punctuation, &format!(" {punctuation} "));
    }
    let mut pieces = Vec::new();
    for character in spaced.chars() {
        match pieces.last_mut() {
            Some(Piece::Gap) if character.is_whitespace() => {}
            _ if character.is_whitespace() => pieces.push(Piece::Gap),
            _ if ID.contains(character) => pieces.push(Piece::Id),
            Some(Piece::Word(word)) => word.push(character),
            _ => pieces.push(Piece::Word(character.into())),
        }
    }
    pieces
}
