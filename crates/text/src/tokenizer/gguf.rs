//! Tokenizers as GGUF files hold them, in both directions.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenizers::{
    AddedToken, Model, PreTokenizerWrapper,
    models::bpe::{BPE, Vocab},
    normalizers::NFC,
};

use super::{
    Encoder, Tokenizer,
    pipeline::{self, Pipeline, Spelling, steps},
    scored::{METASPACE, Pieces, Spaces},
    vocabulary::{Kind, MAX_TOKENS, Vocabulary},
    world::{Hex, unescape},
};
use crate::error::{Error, Parsed, Result, one_line};

/// The `tokenizer.ggml.*` values of a GGUF file, each named after its key. An absent array is empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct GgufVocabulary {
    /// `rwkv`, `llama` or `gpt2`.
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
    pub add_bos_token: Option<bool>,
    pub add_space_prefix: Option<bool>,
}

/// Control tokens that end a reply whether or not a file declares them, as in llama.cpp.
const END_NAMES: [&str; 8] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "</s>",
];

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What a `tokenizer.ggml.pre` name stands for.
struct Recipe {
    /// The first is the one written.
    names: &'static [&'static str],
    /// Patterns that cut the text into words, in turn.
    splits: &'static [&'static str],
    nfc: bool,
    /// A word that is a token is taken whole.
    ignore_merges: bool,
}

const RECIPES: [Recipe; 5] = [
    Recipe { names: &["gpt-2"], splits: &[GPT2_WORDS], nfc: false, ignore_merges: false },
    Recipe { names: &["olmo", "mpt"], splits: &[GPT2_WORDS], nfc: true, ignore_merges: false },
    Recipe { names: &["smollm"], splits: &[r"\p{N}", GPT2_WORDS], nfc: false, ignore_merges: false },
    Recipe {
        names: &["llama-bpe", "llama3", "llama-v3"],
        splits: &[LLAMA3_WORDS],
        nfc: false,
        ignore_merges: true,
    },
    Recipe {
        names: &["default"],
        splits: &[r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]"],
        nfc: false,
        ignore_merges: false,
    },
];

impl Tokenizer {
    /// Builds the tokenizer that a GGUF file describes.
    pub fn from_gguf(gguf: &GgufVocabulary) -> Result<Self> {
        import(gguf).map_err(|reason| Error::Gguf(one_line(reason)))
    }

    /// Describes the tokenizer for a GGUF file, padded with unused tokens to the model's `vocab_size`.
    pub fn to_gguf(&self, vocab_size: usize) -> Result<GgufVocabulary> {
        export(self, vocab_size).map_err(|reason| Error::Gguf(one_line(reason)))
    }
}

fn import(gguf: &GgufVocabulary) -> Parsed<Tokenizer> {
    let import_model = match gguf.model.as_str() {
        "rwkv" => import_rwkv,
        "llama" => import_llama,
        "gpt2" => import_gpt2,
        other => {
            return Err(format!("the tokenizer model `{other}` is not supported (rwkv, llama and gpt2 are)"));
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
    for (kind, token) in kinds.iter_mut().zip(&gguf.tokens) {
        if *kind == Kind::UserDefined && END_NAMES.contains(&token.as_str()) {
            *kind = Kind::Control;
        }
    }

    let tokenizer = import_model(gguf, &kinds)?;
    let declared = [gguf.eos_token_id.or(tokenizer.eos.first().copied()), ends[1], ends[2]];
    let ends = declared.into_iter().chain(END_NAMES.map(|name| tokenizer.control_id(name)));
    Ok(tokenizer.with_special_ids(gguf.bos_token_id, gguf.add_bos_token, ends.flatten()))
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
    let spaces = Spaces { prefix: gguf.add_space_prefix.unwrap_or(true), collapse: false, metaspace: true };
    Ok(Tokenizer::scored(pieces, spaces)?.with_special_ids(Some(1), Some(true), [2]))
}

fn import_gpt2(gguf: &GgufVocabulary, kinds: &[Kind]) -> Parsed<Tokenizer> {
    let name = gguf.pre.as_deref().filter(|name| !name.is_empty()).unwrap_or("default");
    let recipe = RECIPES.iter().find(|recipe| recipe.names.contains(&name)).ok_or_else(|| {
        let known = RECIPES.map(|recipe| recipe.names[0]).join(", ");
        format!("the pre-tokenizer `{name}` is not supported ({known} are)")
    })?;
    let ids: Vocab = gguf.tokens.iter().cloned().zip(0..).collect();
    let merges = gguf.merges.iter().enumerate().map(|(rank, merge)| {
        let pair = merge.split_once(' ').filter(|(left, right)| ids.contains_key(&[*left, *right].concat()));
        let (left, right) = pair.ok_or_else(|| format!("merge {rank} does not make a token"))?;
        Ok((left.to_owned(), right.to_owned()))
    });
    let merges = merges.collect::<Parsed<Vec<_>>>()?;

    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let sequence: Vec<Value> = recipe.splits.iter().map(split).chain([bytes]).collect();
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": sequence}).to_string();
    let added = gguf.tokens.iter().zip(kinds).filter_map(|(token, kind)| match kind {
        Kind::Control | Kind::Unknown => Some(AddedToken::from(token, true)),
        Kind::UserDefined => Some(AddedToken::from(token, false)),
        _ => None,
    });
    let stages = pipeline::without_panics(|| {
        let model =
            BPE::builder().vocab_and_merges(ids, merges).ignore_merges(recipe.ignore_merges).build()?;
        let mut stages = tokenizers::Tokenizer::new(model);
        stages.with_normalizer(recipe.nfc.then_some(NFC))?;
        stages.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(&pre_tokenizer)?));
        stages.add_tokens(added)?;
        Ok(stages)
    })?;
    // Llama 3 files from before `add_bos_token` was written rely on this default.
    Ok(Tokenizer { add_bos: recipe.names[0] == "llama-bpe", ..pipeline::build(stages, kinds)? })
}

fn export(tokenizer: &Tokenizer, vocab_size: usize) -> Parsed<GgufVocabulary> {
    tokenizer.check_fits(vocab_size)?;
    let vocabulary = &tokenizer.tables.vocabulary;
    let ids = 0..vocab_size as u32;
    let spell = |text: &dyn Fn(u32) -> String| -> Vec<String> {
        ids.clone()
            .map(|id| if vocabulary.kind(id) == Kind::Unused { format!("[PAD{id}]") } else { text(id) })
            .collect()
    };
    let plain = |id| String::from_utf8_lossy(vocabulary.spelling(id)).into_owned();
    let piece = |id| match vocabulary.kind(id) {
        Kind::Byte => format!("<0x{:02X}>", vocabulary.spelling(id)[0]),
        Kind::Normal => plain(id).replace(' ', METASPACE),
        _ => plain(id),
    };
    let mut gguf = GgufVocabulary {
        token_type: ids.clone().map(|id| vocabulary.kind(id) as i32).collect(),
        bos_token_id: tokenizer.bos,
        eos_token_id: tokenizer.eos.first().copied(),
        eot_token_id: tokenizer.eos.get(1).copied(),
        eom_token_id: tokenizer.eos.get(2).copied(),
        unknown_token_id: ids.clone().find(|&id| vocabulary.kind(id) == Kind::Unknown),
        add_bos_token: Some(tokenizer.adds_bos()),
        ..Default::default()
    };

    match &tokenizer.tables.encoder {
        Encoder::Greedy(_) => {
            gguf.model = "rwkv".into();
            // llama.cpp matches every name in ordinary text. No UTF-8 text holds the byte 0xff.
            let name = |id| match vocabulary.kind(id) {
                Kind::Control if id == 0 => r"\xff<s>".into(),
                kind if kind.has_text() => {
                    vocabulary.spelling(id).escape_ascii().to_string().replace("\\\"", "\"")
                }
                _ => format!(r"\xff[PAD{id}]"),
            };
            gguf.tokens = ids.clone().map(name).collect();
        }
        Encoder::Scored(bpe) if bpe.spaces.collapse => {
            return Err("llama.cpp does not follow SentencePiece's `remove_extra_whitespaces`".into());
        }
        Encoder::Scored(bpe) => {
            gguf.model = "llama".into();
            gguf.tokens = spell(&piece);
            gguf.scores = bpe.scores.clone();
            gguf.scores.resize(vocab_size, 0.0);
            gguf.add_space_prefix = Some(bpe.spaces.prefix);
        }
        Encoder::Pipeline(pipeline) => {
            let model = serde_json::to_value(pipeline.stages.get_model()).unwrap_or_default();
            let merges = merges_of(&model)?;
            if pipeline.spelling == Spelling::ByteLevel {
                gguf.model = "gpt2".into();
                gguf.pre = Some(recipe_of(pipeline, &model)?.names[0].into());
                gguf.tokens = spell(&|id| match vocabulary.kind(id) {
                    Kind::Normal => pipeline.stages.get_model().id_to_token(id).unwrap_or_default(),
                    _ => plain(id),
                });
                gguf.merges = merges.iter().map(|pair| pair.join(" ")).collect();
            } else {
                gguf.model = "llama".into();
                gguf.add_space_prefix = Some(space_prefix_of(pipeline)?);
                gguf.tokens = spell(&piece);
                // A token scores by the first merge that makes it.
                let ranks: HashMap<String, usize> =
                    merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
                let score = |token| -(ranks.get(token).copied().unwrap_or(merges.len()) as f32);
                gguf.scores = gguf.tokens.iter().map(score).collect();
            }
        }
    }
    Ok(gguf)
}

fn merges_of(model: &Value) -> Parsed<Vec<[&str; 2]>> {
    let merges =
        model["merges"].as_array().ok_or_else(|| format!("a {} model cannot be stored", model["type"]))?;
    Ok(merges.iter().map(|pair| [0, 1].map(|side| pair[side].as_str().unwrap_or_default())).collect())
}

/// The steps that run before the model: the normalizer's, then the pre-tokenizer's.
fn preparation(pipeline: &Pipeline) -> Vec<Value> {
    let normalizer = serde_json::to_value(pipeline.stages.get_normalizer()).unwrap_or_default();
    let pre_tokenizer = serde_json::to_value(pipeline.stages.get_pre_tokenizer()).unwrap_or_default();
    steps(&normalizer).into_iter().chain(steps(&pre_tokenizer)).cloned().collect()
}

fn unknown_step<T>(step: &Value) -> Parsed<T> {
    Err(format!("llama.cpp has no equivalent of the tokenizer's step {step}"))
}

fn recipe_of(pipeline: &Pipeline, model: &Value) -> Parsed<&'static Recipe> {
    let preparation = preparation(pipeline);
    let (mut splits, mut nfc) = (Vec::new(), false);
    for step in &preparation {
        match step["type"].as_str().unwrap_or_default() {
            "NFC" => nfc = true,
            "Digits" if step["individual_digits"] == true => splits.push(r"\p{N}"),
            "Split" if step["behavior"] == "Isolated" && step["invert"] == false => {
                splits.push(step["pattern"]["Regex"].as_str().unwrap_or_default());
            }
            "ByteLevel" if step["add_prefix_space"] == false => {
                splits.extend((step["use_regex"] == true).then_some(GPT2_WORDS));
            }
            _ => return unknown_step(step),
        }
    }
    let ignore_merges = model["ignore_merges"] == true;
    (RECIPES.iter())
        .find(|recipe| recipe.splits == splits && recipe.nfc == nfc && recipe.ignore_merges == ignore_merges)
        .ok_or_else(|| format!("no supported pre-tokenizer splits text by {splits:?}"))
}

fn space_prefix_of(pipeline: &Pipeline) -> Parsed<bool> {
    let mut prefix = false;
    for step in &preparation(pipeline) {
        match step["type"].as_str().unwrap_or_default() {
            "Prepend" if step["prepend"] == METASPACE => prefix = true,
            "Replace" if step["pattern"]["String"] == " " && step["content"] == METASPACE => {}
            "Metaspace" if step["split"] == false => prefix |= step["prepend_scheme"] != "never",
            _ => return unknown_step(step),
        }
    }
    Ok(prefix)
}
