//! Describes a tokenizer as GGUF does.

use super::{GgufVocabulary, bert, recipes::Recipe};
use crate::{
    error::Parsed,
    tokenizer::{
        Encoder, Tables, Tokenizer, json,
        ranked::{Form, Prefix, RankedBpe},
        spelling::{METASPACE, Spelling, alphabet},
        vocabulary::{Kind, Vocabulary},
    },
};

pub fn export(tokenizer: &Tokenizer, vocab_size: usize) -> Parsed<GgufVocabulary> {
    tokenizer.check_fits(vocab_size)?;
    let vocabulary = &tokenizer.tables.vocabulary;
    let mut ids = 0..vocab_size as u32;
    let has_row = |id: &u32| (*id as usize) < vocab_size;
    let mut ends = tokenizer.eos.iter().copied().filter(has_row);
    let mut gguf = GgufVocabulary {
        token_type: ids.clone().map(|id| vocabulary.kind(id) as i32).collect(),
        bos_token_id: tokenizer.bos.filter(has_row),
        eos_token_id: ends.next(),
        eot_token_id: ends.next(),
        eom_token_id: ends.next(),
        unknown_token_id: ids.find(|&id| vocabulary.kind(id) == Kind::Unknown),
        add_bos_token: Some(tokenizer.adds_bos()),
        ..Default::default()
    };
    gguf.separator_token_id = tokenizer.frames.as_ref().and_then(|frames| frames.closing());
    if gguf.separator_token_id.is_some() {
        gguf.add_eos_token = Some(true);
        let opening = tokenizer.frames.as_ref().and_then(|frames| frames.opening());
        gguf.bos_token_id = opening.or(gguf.bos_token_id);
    }
    describe_encoder(&tokenizer.tables, &mut gguf)?;
    Ok(gguf)
}

fn describe_encoder(Tables { vocabulary, encoder, .. }: &Tables, gguf: &mut GgufVocabulary) -> Parsed<()> {
    let len = gguf.token_type.len();
    match encoder {
        Encoder::Greedy(_) => {
            gguf.model = "rwkv".into();
            gguf.tokens = (0..len as u32).map(|id| rwkv_piece(vocabulary, id)).collect();
        }
        Encoder::Scored(bpe) if bpe.spaces.collapse => {
            return Err("llama.cpp does not follow SentencePiece's `remove_extra_whitespaces`".into());
        }
        Encoder::Scored(bpe) => {
            gguf.model = "llama".into();
            gguf.tokens = pieces(vocabulary, len, with_metaspaces);
            gguf.scores = bpe.scores.clone();
            gguf.scores.resize(len, 0.0);
            gguf.add_space_prefix = Some(bpe.spaces.prefix);
        }
        Encoder::Ranked(bpe) => describe_merges(bpe, vocabulary, gguf)?,
        Encoder::Pipeline(pipeline) if pipeline.spelling == Spelling::WordPiece => {
            gguf.tokens = pieces(vocabulary, len, with_metaspaces);
            bert::describe(pipeline, gguf)?;
        }
        Encoder::Pipeline(pipeline) => {
            // GGUF has no conditions for added tokens, so those cannot stand in the way.
            let nearest = pipeline.stages.to_string(false).ok().and_then(|file| json::parse_loosely(&file));
            describe_encoder(
                &nearest.ok_or("llama.cpp has no equivalent of the tokenizer's steps")?.tables,
                gguf,
            )?;
        }
    }
    Ok(())
}

fn describe_merges(bpe: &RankedBpe, vocabulary: &Vocabulary, gguf: &mut GgufVocabulary) -> Parsed<()> {
    let len = gguf.token_type.len();
    let mut merges = bpe.merges();
    merges.retain(|&([left, right], union)| (left.max(right).max(union) as usize) < len);
    match &bpe.form {
        Form::Bytes { cutters, nfc, ignore_merges } => {
            let patterns: Vec<_> = cutters.iter().map(|cutter| cutter.pattern.as_str()).collect();
            let recipe = Recipe::describing(&patterns, *ignore_merges, *nfc)?;
            let alphabet = alphabet();
            let spell = |bytes: &[u8]| bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect();
            let tokens = pieces(vocabulary, len, spell);
            let written =
                |[left, right]: [u32; 2]| format!("{} {}", tokens[left as usize], tokens[right as usize]);
            gguf.model = "gpt2".into();
            gguf.pre = Some(recipe.names[0].into());
            gguf.normalizer_nfc = (*nfc || recipe.nfc).then_some(*nfc);
            gguf.merges = merges.into_iter().map(|(pair, _)| written(pair)).collect();
            gguf.tokens = tokens;
        }
        Form::Characters(prefix) => {
            gguf.model = "llama".into();
            gguf.add_space_prefix = Some(*prefix != Prefix::Never);
            gguf.tokens = pieces(vocabulary, len, with_metaspaces);
            // A token scores by the first merge that makes it.
            gguf.scores = vec![-(merges.len() as f32); len];
            for (rank, &(_, union)) in merges.iter().enumerate().rev() {
                gguf.scores[union as usize] = -(rank as f32);
            }
        }
    }
    Ok(())
}

/// The first `len` tokens as GGUF lists them. `spell` writes the ordinary ones.
fn pieces(vocabulary: &Vocabulary, len: usize, spell: impl Fn(&[u8]) -> String) -> Vec<String> {
    let piece = |id| match (vocabulary.kind(id), vocabulary.spelling(id)) {
        (Kind::Unused, _) => format!("[PAD{id}]"),
        (Kind::Normal, bytes) => spell(bytes),
        (Kind::Byte, [byte]) => format!("<0x{byte:02X}>"),
        (_, name) => String::from_utf8_lossy(name).into_owned(),
    };
    (0..len as u32).map(piece).collect()
}

fn with_metaspaces(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(' ', METASPACE)
}

/// llama.cpp matches every name in ordinary text, so names start with 0xff, which no UTF-8 text holds.
fn rwkv_piece(vocabulary: &Vocabulary, id: u32) -> String {
    match vocabulary.kind(id) {
        Kind::Control if id == 0 => r"\xff<s>".into(),
        kind if kind.has_text() => vocabulary.spelling(id).escape_ascii().to_string().replace("\\\"", "\""),
        _ => format!(r"\xff[PAD{id}]"),
    }
}
