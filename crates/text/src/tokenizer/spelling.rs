//! How files write a token's bytes as text. The written form is called a piece.

use std::borrow::Cow;

use super::vocabulary::{Kind, fallback_byte};

/// What SentencePiece writes in place of a space.
pub const METASPACE: &str = "\u{2581}";

#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Text with `▁` for a space, and perhaps `<0xNN>` for a byte.
    Metaspace { byte_fallback: bool },
    /// A piece starts a word unless it starts with `##`, as in BERT.
    WordPiece,
}

impl Spelling {
    /// The kind of a piece that was not added by hand.
    pub fn kind_of(self, piece: &str) -> Kind {
        match self {
            Self::Metaspace { byte_fallback: true } if fallback_byte(piece.as_bytes()).is_some() => {
                Kind::Byte
            }
            _ => Kind::Normal,
        }
    }

    /// What a piece stands for if its kind has text, and otherwise its name.
    pub fn bytes(self, kind: Kind, piece: &str) -> Cow<'_, [u8]> {
        let decoded = match (kind, self) {
            (Kind::Byte, _) => fallback_byte(piece.as_bytes()).map(|byte| vec![byte]),
            (Kind::Normal, Self::ByteLevel) => piece.chars().map(byte_of).collect(),
            (Kind::Normal | Kind::UserDefined, Self::Metaspace { .. }) => {
                Some(piece.replace(METASPACE, " ").into())
            }
            (Kind::Normal, Self::WordPiece) => {
                Some(piece.strip_prefix("##").map_or_else(|| format!(" {piece}"), String::from).into())
            }
            _ => None,
        };
        decoded.map_or(piece.as_bytes().into(), Cow::Owned)
    }
}

/// GPT-2's alphabet: printable Latin-1 is itself, and the other 68 bytes follow U+00FF in order.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// The character of GPT-2's alphabet for each byte.
pub fn alphabet() -> [char; 256] {
    let mut alphabet = ['\0'; 256];
    for character in '!'..='\u{143}' {
        if let Some(byte) = byte_of(character) {
            alphabet[usize::from(byte)] = character;
        }
    }
    alphabet
}
