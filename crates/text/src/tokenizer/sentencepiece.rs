//! SentencePiece's `tokenizer.model`, a protocol buffer. Field numbers are from its `ModelProto`.

use super::{
    Tokenizer,
    scored::{Pieces, Spaces},
    vocabulary::{Kind, MAX_TOKENS},
};
use crate::{TextSettings, error::Parsed};

const DAMAGED: &str = "the SentencePiece model is cut short or damaged";

enum Field<'a> {
    Integer(u64),
    Float(f32),
    Bytes(&'a [u8]),
}
use Field::{Bytes, Float, Integer};

/// A model starts with field 1, a piece, which starts with field 1, its text.
pub fn is_model(file: &[u8]) -> bool {
    matches!(file, [0x0a, piece_len, 0x0a, text_len, ..] if text_len < piece_len)
}

pub fn parse(file: &[u8], settings: &TextSettings) -> Parsed<Tokenizer> {
    let mut listed = Vec::new();
    let (mut trainer, mut normalizer) = (None, None);
    for field in fields(file)? {
        match field {
            (1, Bytes(piece)) => listed.push(read_piece(piece)?),
            (2, Bytes(spec)) => trainer = Some(spec),
            (3, Bytes(spec)) => normalizer = Some(spec),
            _ => {}
        }
    }

    let (mut model_type, mut bos, mut eos) = (1, 1, 2);
    for field in fields(trainer.ok_or(DAMAGED)?)? {
        match field {
            (3, Integer(value)) => model_type = value,
            (24, Integer(1)) => return Err("`treat_whitespace_as_suffix` is not supported".into()),
            (41, Integer(id)) => bos = id,
            (42, Integer(id)) => eos = id,
            _ => {}
        }
    }
    if model_type != 2 {
        let name = if model_type == 1 { "unigram" } else { "word or character" };
        return Err(format!("a SentencePiece {name} model is not supported; use its tokenizer.json"));
    }

    let prefix_after_controls = settings.legacy.unwrap_or(true);
    let mut spaces = Spaces { prefix: true, prefix_after_controls, collapse: true, metaspace: true };
    for field in fields(normalizer.ok_or(DAMAGED)?)? {
        match field {
            (2, Bytes([_, ..])) => {
                return Err("SentencePiece normalization rules are not supported; use tokenizer.json".into());
            }
            (3, Integer(value)) => spaces.prefix = value != 0,
            (4, Integer(value)) => spaces.collapse = value != 0,
            _ => {}
        }
    }
    spaces.prefix &= settings.add_prefix_space.unwrap_or(true);

    add_tokens(&mut listed, settings)?;
    let mut pieces = Pieces::default();
    for piece in listed {
        pieces.push(piece.kind, piece.text, piece.score)?;
    }

    // An absent token has the id -1.
    let [bos, eos] = [bos, eos].map(|id| (id < pieces.scores.len() as u64).then_some(id as u32));
    let tokenizer = Tokenizer::scored(pieces, spaces)?;
    Ok(Tokenizer { bos, add_bos: bos.is_some(), eos: eos.into_iter().collect(), ..tokenizer })
}

#[derive(Clone, Copy)]
struct Piece<'a> {
    text: &'a str,
    score: f32,
    kind: Kind,
}

fn read_piece(message: &[u8]) -> Parsed<Piece<'_>> {
    let mut piece = Piece { text: "", score: 0.0, kind: Kind::Normal };
    for field in fields(message)? {
        match field {
            (1, Bytes(bytes)) => piece.text = str::from_utf8(bytes).map_err(|_| DAMAGED)?,
            (2, Float(value)) => piece.score = value,
            (3, Integer(number)) => piece.kind = Kind::from_number(number as i64)?,
            _ => {}
        }
    }
    Ok(piece)
}

/// A fine-tune leaves `tokenizer.model` as it was, and lists its own tokens beside it.
fn add_tokens<'a>(pieces: &mut Vec<Piece<'a>>, settings: &'a TextSettings) -> Parsed<()> {
    for token in &settings.added_tokens {
        let id = token.id as usize;
        if id >= MAX_TOKENS {
            return Err(format!("the added token id {id} is not below {MAX_TOKENS}"));
        }
        if id >= pieces.len() {
            pieces.resize(id + 1, Piece { text: "", score: 0.0, kind: Kind::Unused });
        }
        let piece = &mut pieces[id];
        piece.kind = match piece.kind {
            Kind::Unknown | Kind::Byte => continue,
            Kind::Control => Kind::Control,
            _ if token.special => Kind::Control,
            _ => Kind::UserDefined,
        };
        piece.text = &token.content;
    }
    Ok(())
}

fn fields(mut message: &[u8]) -> Parsed<Vec<(u64, Field<'_>)>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        fields.push(next_field(&mut message).ok_or(DAMAGED)?);
    }
    Ok(fields)
}

fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let tag = varint(rest)?;
    let field = match tag & 7 {
        0 => Integer(varint(rest)?),
        1 => Integer(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?)),
        2 => {
            let len = usize::try_from(varint(rest)?).ok()?;
            Bytes(rest.split_off(..len)?)
        }
        5 => Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    };
    Some((tag >> 3, field))
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let len = rest.iter().take(10).position(|&byte| byte < 0x80)? + 1;
    Some(rest.split_off(..len)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
