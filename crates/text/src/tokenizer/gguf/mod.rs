//! Tokenizers as GGUF files hold them.

mod bert;
mod export;
mod recipes;

use recipes::Recipe;

use super::{
    Encoder, Tokenizer,
    framing::Frames,
    ranked::{Entry, Form, RankedBpe},
    scored::{Pieces, Spaces},
    vocabulary::{Kind, MAX_TOKENS, Vocabulary},
    words::Cutter,
    world::{Hex, unescape},
};
use crate::error::{Error, Parsed, Result, one_line};

/// The `tokenizer.ggml.*` values of a GGUF file, each named after its key. An absent array is empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct GgufVocabulary {
    /// `rwkv`, `llama`, `gpt2` or `bert`.
    pub model: String,
    pub pre: Option<String>,
    pub tokens: Vec<String>,
    pub scores: Vec<f32>,
    pub token_type: Vec<i32>,
    pub merges: Vec<String>,
    pub bos_token_id: Option<u32>,
    pub eos_token_id: Option<u32>,
    pub eot_token_id: Option<u32>,
    pub eom_token_id: Option<u32>,
    pub unknown_token_id: Option<u32>,
    pub separator_token_id: Option<u32>,
    pub add_bos_token: Option<bool>,
    pub add_eos_token: Option<bool>,
    pub add_space_prefix: Option<bool>,
    pub normalizer_nfc: Option<bool>,
    pub normalizer_lowercase: Option<bool>,
    pub normalizer_strip_accents: Option<bool>,
}

/// Control tokens that end a reply whether or not a file declares them, as in llama.cpp.
const END_NAMES: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
    "</s>",
];

const START_NAMES: [&str; 2] = ["<|im_start|>", "<start_of_turn>"];

const GUESSED_WORDS: &str = "the GGUF file names no pre-tokenizer (tokenizer.ggml.pre), so how it cuts text into \
    words is a guess that may spoil answers; convert the model again, or pass its tokenizer.json as --tokenizer";

impl Tokenizer {
    /// Builds the tokenizer that a GGUF file describes.
    pub fn from_gguf(gguf: &GgufVocabulary) -> Result<Self> {
        import(gguf).map_err(|reason| Error::Gguf(one_line(reason)))
    }

    /// Describes the tokenizer for a GGUF file, padded with unused tokens to the model's `vocab_size`.
    pub fn to_gguf(&self, vocab_size: usize) -> Result<GgufVocabulary> {
        export::export(self, vocab_size).map_err(|reason| Error::Gguf(one_line(reason)))
    }
}

fn import(gguf: &GgufVocabulary) -> Parsed<Tokenizer> {
    let import_model = match gguf.model.as_str() {
        "rwkv" => import_rwkv,
        "llama" => import_llama,
        "gpt2" => import_gpt2,
        "bert" => bert::import,
        other => {
            return Err(format!(
                "the tokenizer model `{other}` is not supported (rwkv, llama, gpt2 and bert are)"
            ));
        }
    };
    let len = gguf.tokens.len();
    if !(1..=MAX_TOKENS).contains(&len) {
        return Err(format!("{len} tokens, where 1 to {MAX_TOKENS} are allowed"));
    }
    for (name, count) in [("scores", gguf.scores.len()), ("token types", gguf.token_type.len())] {
        if count != 0 && count != len {
            return Err(format!("{len} tokens but {count} {name}"));
        }
    }
    let ends = [gguf.eos_token_id, gguf.eot_token_id, gguf.eom_token_id];
    if let Some(id) = ends.iter().chain([&gguf.bos_token_id]).flatten().find(|&&id| id as usize >= len) {
        return Err(format!("the special token id {id} is outside the {len} tokens"));
    }
    let kinds = (0..len).map(|id| Kind::from_number(gguf.token_type.get(id).map_or(1, |&kind| kind.into())));

    let mut kinds = kinds.collect::<Parsed<Vec<_>>>()?;
    // Some converters wrote these as ordinary added tokens, which a message could then spell.
    // Gemma's `</s>` is no such case: it has HTML's tags as added tokens.
    let is_gemma = gguf.tokens.iter().any(|token| token == "<end_of_turn>");
    for (kind, token) in kinds.iter_mut().zip(&gguf.tokens) {
        let is_mark = END_NAMES.contains(&token.as_str()) || START_NAMES.contains(&token.as_str());
        if *kind == Kind::UserDefined && is_mark && !(is_gemma && token == "</s>") {
            *kind = Kind::Control;
        }
    }

    let tokenizer = import_model(gguf, &kinds)?;
    let declared = [gguf.eos_token_id.or(tokenizer.eos.first().copied()), ends[1], ends[2]];
    let ends = declared.into_iter().chain(END_NAMES.map(|name| tokenizer.control_id(name)));
    let mut tokenizer = tokenizer.with_special_ids(gguf.bos_token_id, gguf.add_bos_token, ends.flatten());
    tokenizer.starts_chats = true;
    if tokenizer.frames.is_none() && gguf.add_eos_token == Some(true) {
        let opening = tokenizer.bos.filter(|_| tokenizer.add_bos);
        tokenizer.frames = Some(Frames::around(opening, gguf.eos_token_id).into());
    }
    Ok(tokenizer)
}

fn import_rwkv(gguf: &GgufVocabulary, kinds: &[Kind]) -> Parsed<Tokenizer> {
    let (mut vocabulary, mut bytes) = (Vocabulary::default(), Vec::new());
    for (id, (token, &kind)) in gguf.tokens.iter().zip(kinds).enumerate() {
        if id == 0 && token == "<s>" {
            vocabulary.push(Kind::Control, b"");
        } else if token.starts_with("[PAD") && *token == format!("[PAD{id}]") {
            vocabulary.push(Kind::Unused, b"");
        } else if kind.has_text() {
            unescape(token.as_bytes(), Hex::Byte, &mut bytes)
                .ok_or_else(|| format!("token {id} has a bad escape"))?;
            vocabulary.push(Kind::Normal, &bytes);
        } else {
            vocabulary.push(kind, b"");
        }
    }
    Tokenizer::greedy(vocabulary)
}

fn import_llama(gguf: &GgufVocabulary, kinds: &[Kind]) -> Parsed<Tokenizer> {
    let mut pieces = Pieces::default();
    for (id, (token, &kind)) in gguf.tokens.iter().zip(kinds).enumerate() {
        pieces.push(kind, token, gguf.scores.get(id).copied().unwrap_or_default())?;
    }
    let prefix = gguf.add_space_prefix.unwrap_or(true);
    let spaces = Spaces { prefix, prefix_after_controls: true, collapse: false, metaspace: true };
    Ok(Tokenizer::scored(pieces, spaces)?.with_special_ids(Some(1), Some(true), [2]))
}

fn import_gpt2(gguf: &GgufVocabulary, kinds: &[Kind]) -> Parsed<Tokenizer> {
    let name = gguf.pre.as_deref().filter(|name| !name.is_empty());
    let recipe = Recipe::named(name.unwrap_or("default"))?;
    let form = Form::Bytes {
        cutters: recipe.patterns.iter().map(|pattern| Cutter::new(pattern)).collect::<Parsed<_>>()?,
        nfc: gguf.normalizer_nfc.unwrap_or(recipe.nfc),
        ignore_merges: recipe.ignore_merges,
    };
    let entries: Vec<_> =
        gguf.tokens.iter().zip(kinds).map(|(piece, &kind)| Entry::new(piece, kind)).collect();
    let merges = gguf.merges.iter().map(|merge| merge.split_once(' ').unwrap_or_default().into());
    let (bpe, vocabulary) = RankedBpe::new(&entries, merges, form)?;
    let tokenizer = Tokenizer::new(vocabulary, Encoder::Ranked(Box::new(bpe)), false)?;
    Ok(Tokenizer { add_bos: recipe.adds_bos, guess: name.is_none().then_some(GUESSED_WORDS), ..tokenizer })
}
