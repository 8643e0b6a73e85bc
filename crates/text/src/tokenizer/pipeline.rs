//! Any `tokenizer.json` that is not of a common shape, run by the `tokenizers` crate.
//!
//! The stages are called one by one here, which avoids that crate's padding, truncation and thread
//! pool, and lets one copy of the model serve with control tokens parsed or not.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;
use tokenizers::{
    AddedVocabulary, Model, ModelWrapper, OffsetReferential, OffsetType, PreTokenizer, PreTokenizerWrapper,
};

use super::{
    Encoder, Tokenizer,
    framing::Frames,
    spelling::{METASPACE, Spelling},
    vocabulary::{Kind, MAX_TOKENS, Vocabulary},
};
use crate::error::Parsed;

pub struct Pipeline {
    pub stages: tokenizers::Tokenizer,
    pub spelling: Spelling,
    /// Whether it encodes every character that it has a token for, and changes none but by NFC.
    pub keeps_text: bool,
    /// The added tokens, less the control tokens.
    plain: AddedVocabulary,
    /// The pre-tokenizer for text that follows a control token.
    later: Option<PreTokenizerWrapper>,
}

pub fn parse(file: &[u8]) -> Parsed<Tokenizer> {
    let stages = without_panics(|| tokenizers::Tokenizer::from_bytes(file))
        .map_err(|reason| format!("not a valid tokenizer.json: {reason}"))?;
    build(stages)
}

/// The `tokenizers` crate indexes and unwraps on what a file says.
pub fn without_panics<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Parsed<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "its parts contradict each other")?;
    result.map_err(|error| error.to_string())
}

pub fn build(mut stages: tokenizers::Tokenizer) -> Parsed<Tokenizer> {
    stages.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
    let pre_tokenizer = serde_json::to_value(stages.get_pre_tokenizer()).unwrap_or_default();
    let decoder = serde_json::to_value(stages.get_decoder()).unwrap_or_default();
    let normalizer = serde_json::to_value(stages.get_normalizer()).unwrap_or_default();
    let (spelling, drops_first_space) = match stages.get_model() {
        ModelWrapper::WordPiece(model) if model.continuing_subword_prefix == "##" => {
            (Spelling::WordPiece, true)
        }
        _ => read_decoder(&decoder, &pre_tokenizer)?,
    };
    let vocabulary = read_vocabulary(&stages, spelling)?;
    let keeps_text = matches!(stages.get_model(), ModelWrapper::BPE(bpe)
        if bpe.continuing_subword_prefix.is_none() && bpe.end_of_word_suffix.is_none())
        && steps(&normalizer).into_iter().chain(steps(&pre_tokenizer)).all(keeps_text);

    let mut plain = stages.get_added_vocabulary().clone();
    plain.set_encode_special_tokens(true);
    let later =
        pre_tokenizer.to_string().replace(r#""prepend_scheme":"first""#, r#""prepend_scheme":"never""#);
    let later = serde_json::from_str(&later).map_err(|error| error.to_string())?;

    let frames = Frames::of(stages.get_post_processor())?;
    let pipeline = Box::new(Pipeline { stages, spelling, keeps_text, plain, later });
    Ok(Tokenizer::new(vocabulary, Encoder::Pipeline(pipeline), drops_first_space)?.framed_by(frames))
}

fn keeps_text(step: &Value) -> bool {
    match step["type"].as_str().unwrap_or_default() {
        "NFC" | "Prepend" | "ByteLevel" | "Metaspace" | "Digits" => true,
        "Replace" => step["pattern"]["String"] == " " && step["content"] == METASPACE,
        "Split" | "Punctuation" => step["behavior"] != "Removed",
        _ => false,
    }
}

/// The steps of a normalizer, pre-tokenizer or decoder, with sequences flattened.
pub fn steps(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "decoders"].iter().find_map(|key| stage[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

/// Returns the spelling, and whether decoding drops a text's first space. A file with no decoder is
/// read from its pre-tokenizer.
pub fn read_decoder(decoder: &Value, pre_tokenizer: &Value) -> Parsed<(Spelling, bool)> {
    let mut byte_fallback = false;
    let mut drops_first_space = false;
    for step in steps(if decoder.is_null() { pre_tokenizer } else { decoder }) {
        match step["type"].as_str().unwrap_or_default() {
            "ByteLevel" => return Ok((Spelling::ByteLevel, false)),
            "ByteFallback" => byte_fallback = true,
            "Metaspace" if step["replacement"] == METASPACE => {
                drops_first_space = step["prepend_scheme"] != "never";
            }
            "Strip" if step["content"] == " " => drops_first_space = step["start"] != 0,
            "Replace" if step["pattern"]["String"] == METASPACE && step["content"] == " " => {}
            "Fuse" => {}
            _ if decoder.is_null() => {}
            other => return Err(format!("the decoder `{other}` is not supported")),
        }
    }
    Ok((Spelling::Metaspace { byte_fallback }, drops_first_space))
}

fn read_vocabulary(stages: &tokenizers::Tokenizer, spelling: Spelling) -> Parsed<Vocabulary> {
    let (model, added) = (stages.get_model(), stages.get_added_vocabulary().get_added_tokens_decoder());
    let listed = model.get_vocab().into_values().chain(added.keys().copied());
    let len = listed.max().ok_or("the vocabulary is empty")? as usize + 1;
    if len > MAX_TOKENS {
        return Err(format!("token id {} is not below {MAX_TOKENS}", len - 1));
    }
    let unknown = match model {
        ModelWrapper::BPE(bpe) => bpe.unk_token.as_deref(),
        ModelWrapper::WordPiece(pieces) => Some(pieces.unk_token.as_str()),
        _ => None,
    };

    let mut vocabulary = Vocabulary::default();
    for id in 0..len as u32 {
        let added = added.get(&id);
        let piece = added.map(|token| token.content.clone()).or_else(|| model.id_to_token(id));
        let piece = piece.unwrap_or_default();
        let kind = match added {
            _ if piece.is_empty() => Kind::Unused,
            _ if unknown == Some(&piece) => Kind::Unknown,
            Some(token) if token.special => Kind::Control,
            Some(_) => Kind::UserDefined,
            None => spelling.kind_of(&piece),
        };
        vocabulary.push(kind, &spelling.bytes(kind, &piece));
    }
    Ok(vocabulary)
}

impl Pipeline {
    /// Encodes a whole text, control tokens included.
    pub fn encode_with_controls(&self, text: &str, ids: &mut Vec<u32>) -> Parsed<()> {
        self.run(self.stages.get_added_vocabulary(), self.stages.get_pre_tokenizer(), text, ids)
    }

    /// Encodes the plain text between two control tokens, or an end of the text and one.
    pub fn encode_between(&self, around: [Option<u32>; 2], mut text: &str, ids: &mut Vec<u32>) -> Parsed<()> {
        let [before, after] = around.map(|id| self.plain.get_added_tokens_decoder().get(&id?));
        if before.is_some_and(|token| token.rstrip) {
            text = text.trim_start();
        }
        if after.is_some_and(|token| token.lstrip) {
            text = text.trim_end();
        }
        let pre_tokenizer =
            if before.is_some() { self.later.as_ref() } else { self.stages.get_pre_tokenizer() };
        self.run(&self.plain, pre_tokenizer, text, ids)
    }

    fn run(
        &self,
        added: &AddedVocabulary,
        pre_tokenizer: Option<&PreTokenizerWrapper>,
        text: &str,
        ids: &mut Vec<u32>,
    ) -> Parsed<()> {
        without_panics(|| {
            let mut words = added.extract_and_normalize(self.stages.get_normalizer(), text);
            if let Some(pre_tokenizer) = pre_tokenizer {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| self.stages.get_model().tokenize(word.get()))?;
            for (_, _, tokens) in words.get_splits(OffsetReferential::Original, OffsetType::None) {
                ids.extend(tokens.iter().flatten().map(|token| token.id));
            }
            Ok(())
        })
    }
}
