//! BERT's WordPiece. GGUF marks a piece that starts a word with `▁`, where BERT marks the others with `##`.

use serde_json::json;
use tokenizers::{
    AddedToken,
    models::{bpe::Vocab, wordpiece::WordPiece},
    normalizers::BertNormalizer,
    pre_tokenizers::bert::BertPreTokenizer,
};

use super::GgufVocabulary;
use crate::{
    error::Parsed,
    tokenizer::{
        Tokenizer,
        framing::Frames,
        pipeline::{self, Pipeline},
        spelling::METASPACE,
        vocabulary::Kind,
    },
};

pub fn import(gguf: &GgufVocabulary, kinds: &[Kind]) -> Parsed<Tokenizer> {
    let mut vocab = Vocab::default();
    let mut controls = Vec::new();
    for (id, (token, &kind)) in (0..).zip(gguf.tokens.iter().zip(kinds)) {
        let piece = match token.strip_prefix(METASPACE) {
            _ if kind == Kind::Unused => continue,
            Some(word) => word.to_owned(),
            None if kind.is_control() => token.clone(),
            None => format!("##{token}"),
        };
        if kind.is_control() {
            controls.push(AddedToken::from(&piece, true));
        }
        vocab.insert(piece, id);
    }
    // Converters copy ids from `config.json`, where they may be left over from another model.
    let id = |declared: Option<u32>, name: &str| {
        let id = vocab.get(name).copied().or(declared).filter(|&id| (id as usize) < kinds.len());
        id.ok_or_else(|| format!("there is no {name} token"))
    };
    let frames =
        Frames::around(Some(id(gguf.bos_token_id, "[CLS]")?), Some(id(gguf.separator_token_id, "[SEP]")?));
    let unknown = gguf.tokens[id(gguf.unknown_token_id, "[UNK]")? as usize].clone();

    let lowercase = gguf.normalizer_lowercase.unwrap_or(true);
    let stages = pipeline::without_panics(|| {
        let mut stages =
            tokenizers::Tokenizer::new(WordPiece::builder().vocab(vocab).unk_token(unknown).build()?);
        stages.with_normalizer(Some(BertNormalizer::new(
            true,
            true,
            gguf.normalizer_strip_accents,
            lowercase,
        )))?;
        stages.with_pre_tokenizer(Some(BertPreTokenizer));
        stages.add_tokens(controls)?;
        Ok(stages)
    })?;
    Ok(pipeline::build(stages)?.framed_by(frames))
}

pub fn describe(pipeline: &Pipeline, gguf: &mut GgufVocabulary) -> Parsed<()> {
    let normalizer = json!(pipeline.stages.get_normalizer());
    let pre_tokenizer = json!(pipeline.stages.get_pre_tokenizer());
    let is_berts = normalizer["clean_text"] == true
        && normalizer["handle_chinese_chars"] == true
        && pre_tokenizer["type"] == "BertPreTokenizer";
    if !is_berts {
        return Err("llama.cpp has WordPiece only with BERT's own normalizer and pre-tokenizer".into());
    }
    gguf.model = "bert".into();
    gguf.normalizer_lowercase = normalizer["lowercase"].as_bool();
    gguf.normalizer_strip_accents = normalizer["strip_accents"].as_bool();
    gguf.add_eos_token = None;
    Ok(())
}
