//! Vocabulary files in the RWKV World format: lines of `id literal byte_length`.

use super::vocabulary::{Kind, MAX_TOKENS, Vocabulary, hexadecimal};
use crate::error::Parsed;

pub const BUILT_IN: &[u8] = include_bytes!("../../data/rwkv_vocab_v20230424.txt");
/// The ids that the built-in vocabulary lists end here.
pub const LISTED: usize = 65_530;
/// The rows of a World model.
pub const ROWS: usize = 65_536;

/// How a backslash escape `\xNN` reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Hex {
    Byte,
    CodePoint,
}

pub fn is_vocabulary(file: &[u8]) -> bool {
    let file = file.trim_ascii_start();
    let digits = file.iter().take_while(|byte| byte.is_ascii_digit()).count();
    digits > 0 && matches!(file[digits..], [b' ', b'\'' | b'"', ..] | [b' ', b'b', b'\'' | b'"', ..])
}

/// Id 0 is the end of text, unless it is listed as a single byte. Skipped ids are unused.
pub fn parse(file: &[u8]) -> Parsed<Vocabulary> {
    let mut vocabulary = Vocabulary::default();
    let mut bytes = Vec::new();
    for (number, line) in (1..).zip(file.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii)) {
        if line.is_empty() {
            continue;
        }
        let (id, len) =
            parse_line(line, &mut bytes).ok_or_else(|| format!("line {number} is not `id 'text' length`"))?;
        if len != bytes.len() {
            return Err(format!("line {number} declares {len} bytes but holds {}", bytes.len()));
        }
        if !(vocabulary.len()..MAX_TOKENS).contains(&id) {
            return Err(format!("line {number} has id {id}; ids must rise, and stay below {MAX_TOKENS}"));
        }
        if vocabulary.len() == 0 && id > 0 {
            vocabulary.push(Kind::Control, b"");
        }
        vocabulary.pad_to(id);
        vocabulary.push(if id == 0 && len != 1 { Kind::Control } else { Kind::Normal }, &bytes);
    }
    Ok(without_shadowed_zero(vocabulary))
}

/// Some files list id 0 as `\x00`, which id 1 is too. Text never encodes to it, so it is the end of text.
fn without_shadowed_zero(listed: Vocabulary) -> Vocabulary {
    if listed.kind(0) != Kind::Normal
        || listed.iter().skip(1).all(|(_, _, bytes)| bytes != listed.spelling(0))
    {
        return listed;
    }
    let mut vocabulary = Vocabulary::default();
    vocabulary.push(Kind::Control, b"");
    listed.iter().skip(1).for_each(|(_, kind, bytes)| vocabulary.push(kind, bytes));
    vocabulary
}

fn parse_line(line: &[u8], bytes: &mut Vec<u8>) -> Option<(usize, usize)> {
    let decimal = |digits: &[u8]| str::from_utf8(digits).ok()?.parse().ok();
    let first_space = line.iter().position(|&byte| byte == b' ')?;
    let last_space = line.iter().rposition(|&byte| byte == b' ')?;
    let (literal, hex) = match line.get(first_space + 1..last_space)? {
        [b'b', literal @ ..] => (literal, Hex::Byte),
        literal => (literal, Hex::CodePoint),
    };
    let ([b'\'', escaped @ .., b'\''] | [b'"', escaped @ .., b'"']) = literal else { return None };
    unescape(escaped, hex, bytes)?;
    Some((decimal(&line[..first_space])?, decimal(&line[last_space + 1..])?))
}

/// Replaces `bytes` by the value of the inside of a Python literal.
pub fn unescape(mut escaped: &[u8], hex: Hex, bytes: &mut Vec<u8>) -> Option<()> {
    bytes.clear();
    while let Some(backslash) = escaped.iter().position(|&byte| byte == b'\\') {
        bytes.extend_from_slice(&escaped[..backslash]);
        let (&letter, rest) = escaped[backslash + 1..].split_first()?;
        let digits = match letter {
            b'x' => 2,
            b'u' => 4,
            b'U' => 8,
            _ => 0,
        };
        let value = hexadecimal(rest.get(..digits)?)?;
        match letter {
            b'n' => bytes.push(b'\n'),
            b'r' => bytes.push(b'\r'),
            b't' => bytes.push(b'\t'),
            b'\\' | b'\'' | b'"' => bytes.push(letter),
            b'x' if hex == Hex::Byte => bytes.push(value as u8),
            b'x' | b'u' | b'U' => bytes.extend(char::from_u32(value)?.encode_utf8(&mut [0; 4]).bytes()),
            _ => return None,
        }
        escaped = &rest[digits..];
    }
    bytes.extend_from_slice(escaped);
    Some(())
}
