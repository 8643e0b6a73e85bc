//! `tokenizer.json`, run by the `tokenizers` crate.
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
    scored::METASPACE,
    vocabulary::{Kind, MAX_TOKENS, Vocabulary, fallback_byte},
};
use crate::error::Parsed;

pub struct Pipeline {
    pub stages: tokenizers::Tokenizer,
    pub spelling: Spelling,
    /// The added tokens, less the control tokens.
    plain: AddedVocabulary,
    /// The pre-tokenizer for text that follows a control token.
    later: Option<PreTokenizerWrapper>,
}

/// How the model's pieces spell bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Text with `▁` for a space, and perhaps `<0xNN>` for a byte.
    Metaspace { byte_fallback: bool },
}

pub fn parse(file: &[u8]) -> Parsed<Tokenizer> {
    let stages = without_panics(|| tokenizers::Tokenizer::from_bytes(file))
        .map_err(|reason| format!("not a valid tokenizer.json: {reason}"))?;
    build(stages, &[])
}

/// The `tokenizers` crate indexes and unwraps on what a file says.
pub fn without_panics<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Parsed<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "its parts contradict each other")?;
    result.map_err(|error| error.to_string())
}

/// `kinds`, where given, overrules what the stages imply.
pub fn build(mut stages: tokenizers::Tokenizer, kinds: &[Kind]) -> Parsed<Tokenizer> {
    stages.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
    let pre_tokenizer = serde_json::to_value(stages.get_pre_tokenizer()).unwrap_or_default();
    let decoder = serde_json::to_value(stages.get_decoder()).unwrap_or_default();
    let (spelling, drops_first_space) =
        read_decoder(if decoder.is_null() { &pre_tokenizer } else { &decoder }, decoder.is_null())?;
    let vocabulary = read_vocabulary(&stages, spelling, kinds)?;

    let mut plain = stages.get_added_vocabulary().clone();
    plain.set_encode_special_tokens(true);
    let later =
        pre_tokenizer.to_string().replace(r#""prepend_scheme":"first""#, r#""prepend_scheme":"never""#);
    let later = serde_json::from_str(&later).map_err(|error| error.to_string())?;

    // The post-processor shows its BOS by what it puts before a text.
    let probe = without_panics(|| stages.encode_fast("a", true))?;
    let bos = (probe.get_special_tokens_mask().first() == Some(&1)).then(|| probe.get_ids()[0]);
    let pipeline = Box::new(Pipeline { stages, spelling, plain, later });
    let tokenizer = Tokenizer::new(vocabulary, Encoder::Pipeline(pipeline), drops_first_space)?;
    let eos = ["<|endoftext|>", "<|end_of_text|>", "</s>"].iter().find_map(|name| tokenizer.control_id(name));
    Ok(Tokenizer { bos, add_bos: bos.is_some(), eos: eos.into_iter().collect(), ..tokenizer })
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
/// `guessed` from its pre-tokenizer.
fn read_decoder(decoder: &Value, guessed: bool) -> Parsed<(Spelling, bool)> {
    let (mut byte_fallback, mut drops_first_space) = (false, false);
    for step in steps(decoder) {
        match step["type"].as_str().unwrap_or_default() {
            "ByteLevel" => return Ok((Spelling::ByteLevel, false)),
            "ByteFallback" => byte_fallback = true,
            "Metaspace" if step["replacement"] == METASPACE => {
                drops_first_space = step["prepend_scheme"] != "never";
            }
            "Strip" if step["content"] == " " => drops_first_space = step["start"] != 0,
            "Replace" if step["pattern"]["String"] == METASPACE && step["content"] == " " => {}
            "Fuse" => {}
            _ if guessed => {}
            other => return Err(format!("the decoder `{other}` is not supported")),
        }
    }
    Ok((Spelling::Metaspace { byte_fallback }, drops_first_space))
}

fn read_vocabulary(stages: &tokenizers::Tokenizer, spelling: Spelling, kinds: &[Kind]) -> Parsed<Vocabulary> {
    let (model, added) = (stages.get_model(), stages.get_added_vocabulary().get_added_tokens_decoder());
    let listed = model.get_vocab().into_values().chain(added.keys().copied());
    let len = listed.max().ok_or("the vocabulary is empty")? as usize + 1;
    if len > MAX_TOKENS {
        return Err(format!("token id {} is not below {MAX_TOKENS}", len - 1));
    }
    let unknown = match model {
        ModelWrapper::BPE(bpe) => bpe.unk_token.as_deref(),
        _ => None,
    };

    let mut vocabulary = Vocabulary::default();
    for id in 0..len as u32 {
        let added = added.get(&id);
        let piece = added.map(|token| token.content.clone()).or_else(|| model.id_to_token(id));
        let piece = piece.unwrap_or_default();
        let byte = fallback_byte(piece.as_bytes())
            .filter(|_| spelling == Spelling::Metaspace { byte_fallback: true });
        let kind = match added {
            _ if piece.is_empty() || kinds.get(id as usize) == Some(&Kind::Unused) => Kind::Unused,
            _ if unknown == Some(&piece) => Kind::Unknown,
            Some(token) if token.special => Kind::Control,
            Some(_) => Kind::UserDefined,
            None if byte.is_some() => Kind::Byte,
            None => Kind::Normal,
        };
        let bytes = match (kind, spelling) {
            (Kind::Byte, _) => byte.into_iter().collect(),
            (Kind::Normal, Spelling::ByteLevel) => piece
                .chars()
                .map(byte_level_byte)
                .collect::<Option<_>>()
                .unwrap_or_else(|| piece.into_bytes()),
            (Kind::Normal | Kind::UserDefined, Spelling::Metaspace { .. }) => {
                piece.replace(METASPACE, " ").into_bytes()
            }
            _ => piece.into_bytes(),
        };
        vocabulary.push(kind, &bytes);
    }
    vocabulary.pad_to(kinds.len());
    Ok(vocabulary)
}

/// GPT-2's alphabet: printable Latin-1 is itself, and the other 68 bytes follow U+00FF in order.
fn byte_level_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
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
