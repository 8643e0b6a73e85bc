//! llama2.c's `tokenizer.bin`: the longest length, then each token's score, length and bytes.

use super::{
    Tokenizer,
    scored::{Pieces, Spaces},
    vocabulary::{Kind, fallback_byte},
};
use crate::error::Parsed;

const BOS: u32 = 1;
const EOS: u32 = 2;

/// The format has no magic number, but its first token is always `<unk>`.
pub fn is_tokenizer(file: &[u8]) -> bool {
    file.get(8..17) == Some(b"\x05\0\0\0<unk>")
}

pub fn parse(file: &[u8]) -> Parsed<Tokenizer> {
    let mut pieces = Pieces::default();
    let mut rest = &file[4..];
    while !rest.is_empty() {
        let id = pieces.scores.len() as u32;
        let (score, piece) =
            next_token(&mut rest).ok_or_else(|| format!("token {id} is cut short or damaged"))?;
        match id {
            0 => pieces.push(Kind::Unknown, piece, score),
            // The exporter puts a newline on each side of these two names.
            BOS | EOS => pieces.push(Kind::Control, piece.trim(), score),
            _ if fallback_byte(piece.as_bytes()).is_some() => pieces.push(Kind::Byte, piece, score),
            _ => pieces.push(Kind::Normal, piece, score),
        }?;
    }
    if pieces.scores.len() < 259 {
        return Err(format!("cut short: {} tokens, of at least 259", pieces.scores.len()));
    }
    let spaces = Spaces { prefix: true, prefix_after_controls: true, collapse: false, metaspace: false };
    let tokenizer = Tokenizer::scored(pieces, spaces)?;
    // llama2.c's stories are separated by BOS, so that ends a text too.
    Ok(Tokenizer { bos: Some(BOS), add_bos: true, eos: [EOS, BOS].into(), ..tokenizer })
}

fn next_token<'a>(rest: &mut &'a [u8]) -> Option<(f32, &'a str)> {
    let mut word = || <[u8; 4]>::try_from(rest.split_off(..4)?).ok();
    let (score, len) = (f32::from_le_bytes(word()?), u32::from_le_bytes(word()?));
    Some((score, str::from_utf8(rest.split_off(..len as usize)?).ok()?))
}
