//! `tokenizer.json`. The three shapes that language models use get Redpoll's own encoders, and any other
//! gets the general [`pipeline`].

use ahash::AHashMap;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::PostProcessorWrapper;

use super::{
    Encoder, Tokenizer,
    framing::Frames,
    pipeline::{self, read_decoder, steps},
    ranked::{Entry, Form, Prefix, RankedBpe},
    spelling::{METASPACE, Spelling},
    vocabulary::{Kind, MAX_TOKENS, Vocabulary},
    words::{Cutter, GPT2_WORDS, ONE_DIGIT},
    world,
};
use crate::{TextSettings, error::Parsed, settings::AddedToken};

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    decoder: Value,
    post_processor: Option<PostProcessorWrapper>,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    vocab: AHashMap<String, u32>,
    /// Only byte-pair encodings have them.
    merges: Option<Vec<Merge>>,
    unk_token: Option<String>,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    byte_fallback: bool,
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair([String; 2]),
    /// The older form: `left right`.
    Joined(String),
}

pub fn parse(text: &str, settings: &TextSettings) -> Parsed<Tokenizer> {
    let file = serde_json::from_str::<File>(text).ok();
    let own = file.filter(File::has_plain_added_tokens).and_then(|file| file.build(settings));
    own.map_or_else(|| pipeline::parse(text.as_bytes()), Ok)
}

/// Redpoll's own encoder for a file, whatever conditions it sets for matching its added tokens.
pub fn parse_loosely(text: &str) -> Option<Tokenizer> {
    serde_json::from_str::<File>(text).ok()?.build(&TextSettings::default())
}

impl File {
    /// Whether each added token is matched wherever it is typed.
    fn has_plain_added_tokens(&self) -> bool {
        let respells = steps(&self.normalizer).iter().any(|step| step["type"] != "NFC");
        !self.added_tokens.iter().any(|token| token.single_word || (token.normalized && respells))
    }

    /// `None` if the file has another shape, or is damaged: the pipeline then runs it, or says why not.
    fn build(&self, settings: &TextSettings) -> Option<Tokenizer> {
        let (spelling, drops_first_space) = read_decoder(&self.decoder, &self.pre_tokenizer).ok()?;
        let entries = self.entries(spelling, settings)?;
        let form = self.form(spelling)?;
        let tokenizer = match &self.model.merges {
            Some(merges) => self.ranked(&entries, merges, form, drops_first_space)?,
            None => self.greedy(&entries, &form)?,
        };
        Some(tokenizer.framed_by(Frames::of(self.post_processor.as_ref()).ok()?))
    }

    /// The tokens by id: the model's, then the file's added ones, then any that only `settings` have.
    fn entries<'a>(&'a self, spelling: Spelling, settings: &'a TextSettings) -> Option<Vec<Entry<'a>>> {
        let added = self.added_tokens.iter().chain(&settings.added_tokens);
        let id_of = |token: &AddedToken| self.model.vocab.get(&token.content).copied().unwrap_or(token.id);
        let last = self.model.vocab.values().copied().chain(added.clone().map(id_of)).max()? as usize;
        let mut entries = (last < MAX_TOKENS).then(|| vec![Entry::new("", Kind::Unused); last + 1])?;
        for (piece, &id) in self.model.vocab.iter().filter(|(piece, _)| !piece.is_empty()) {
            entries[id as usize] = Entry::new(piece, spelling.kind_of(piece));
        }
        for token in added.filter(|token| !token.content.is_empty()) {
            let entry = &mut entries[id_of(token) as usize];
            if entry.kind != Kind::Unused && entry.piece != token.content {
                continue;
            }
            if !matches!(entry.kind, Kind::Control | Kind::UserDefined) {
                let strips = [token.lstrip, token.rstrip];
                *entry = Entry { piece: &token.content, kind: Kind::UserDefined, strips };
            }
            if token.special || settings.names_as_end_or_start(&token.content) {
                entry.kind = Kind::Control;
            }
        }
        // A greedy encoding has no use for an unknown token, and World's is its end of text.
        let unknown = self.model.unk_token.as_ref().filter(|_| self.model.merges.is_some());
        if let Some(&id) = unknown.and_then(|name| self.model.vocab.get(name)) {
            entries[id as usize].kind = Kind::Unknown;
        }
        Some(entries)
    }

    fn form(&self, spelling: Spelling) -> Option<Form> {
        let Model { dropout, continuing_subword_prefix, end_of_word_suffix, .. } = &self.model;
        let has_affix = [continuing_subword_prefix, end_of_word_suffix]
            .into_iter()
            .flatten()
            .any(|affix| !affix.is_empty());
        let preparation = [steps(&self.normalizer), steps(&self.pre_tokenizer)].concat();
        match spelling {
            _ if has_affix || dropout.is_some_and(|share| share > 0.0) => None,
            Spelling::ByteLevel => byte_form(&preparation, self.model.ignore_merges),
            Spelling::Metaspace { byte_fallback: true }
                if self.model.byte_fallback && !self.model.ignore_merges =>
            {
                prefix_of(&preparation).map(Form::Characters)
            }
            _ => None,
        }
    }

    fn ranked(
        &self,
        entries: &[Entry<'_>],
        merges: &[Merge],
        form: Form,
        drops_first_space: bool,
    ) -> Option<Tokenizer> {
        let pairs = merges.iter().map(|merge| match merge {
            Merge::Pair([left, right]) => [left.as_str(), right],
            Merge::Joined(merge) => merge.split_once(' ').unwrap_or_default().into(),
        });
        let (bpe, vocabulary) = RankedBpe::new(entries, pairs, form).ok()?;
        if self.model.unk_token.is_some() && !bpe.has_every_byte() {
            return None;
        }
        Tokenizer::new(vocabulary, Encoder::Ranked(Box::new(bpe)), drops_first_space).ok()
    }

    /// RWKV's folders store World as a WordPiece model that takes the whole text for one word.
    fn greedy(&self, entries: &[Entry<'_>], form: &Form) -> Option<Tokenizer> {
        let is_one_word = matches!(form, Form::Bytes { cutters, nfc: false, .. } if cutters.is_empty());
        if !is_one_word || self.model.continuing_subword_prefix.is_none() {
            return None;
        }
        let mut vocabulary = Vocabulary::default();
        for (id, entry) in entries.iter().enumerate() {
            let kind = match entry.kind {
                _ if id == 0 && self.model.unk_token.as_deref() == Some(entry.piece) => Kind::Control,
                _ if entries.len() == world::ROWS && id >= world::LISTED && is_filler(entry) => Kind::Unused,
                kind => kind,
            };
            vocabulary.push(kind, &Spelling::ByteLevel.bytes(kind, entry.piece));
        }
        Tokenizer::greedy(vocabulary).ok()
    }
}

/// Whether one of World's last six ids only fills the table, and is no token that a fine-tune added.
fn is_filler(entry: &Entry<'_>) -> bool {
    let name = entry.piece.to_ascii_lowercase();
    entry.kind == Kind::Normal
        || ["unused", "reserved", "pad", "placeholder"].iter().any(|word| name.contains(word))
}

fn byte_form(preparation: &[&Value], ignore_merges: bool) -> Option<Form> {
    let (last, earlier) = preparation.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
        return None;
    }
    let mut patterns = Vec::new();
    let mut nfc = false;
    for step in earlier {
        match step["type"].as_str()? {
            "NFC" => nfc = true,
            "Digits" if step["individual_digits"] == true => patterns.push(ONE_DIGIT),
            "Split" if step["behavior"] == "Isolated" && step["invert"] == false => {
                patterns.push(step["pattern"]["Regex"].as_str().filter(|pattern| !is_possessive(pattern))?);
            }
            _ => return None,
        }
    }
    if last["use_regex"] != false {
        patterns.push(GPT2_WORDS);
    }
    let cutters = patterns.into_iter().map(|pattern| Cutter::new(pattern).ok()).collect::<Option<_>>()?;
    Some(Form::Bytes { cutters, nfc, ignore_merges })
}

/// An automaton would read `a++` as `(a+)+`.
fn is_possessive(pattern: &str) -> bool {
    ["?+", "++", "*+"].iter().any(|quantifier| pattern.contains(quantifier))
}

/// How the steps put a space before a text, if all else that they do is to write spaces as `▁`.
fn prefix_of(preparation: &[&Value]) -> Option<Prefix> {
    let mut prefix = Prefix::Never;
    let mut is_respelled = false;
    for step in preparation {
        let is_about_spaces = step["pattern"]["String"] == " ";
        match step["type"].as_str()? {
            "Prepend" if step["prepend"] == METASPACE && prefix == Prefix::Never => prefix = Prefix::Always,
            "Replace" if is_about_spaces && step["content"] == METASPACE => is_respelled = true,
            // Gemma splits at spaces when none are left.
            "Split" if is_about_spaces && is_respelled && step["invert"] == false => {}
            "Metaspace" if step["replacement"] == METASPACE && step["split"] == false => {
                is_respelled = true;
                prefix = match step["prepend_scheme"].as_str()? {
                    "always" if prefix == Prefix::Never => Prefix::IfMissing,
                    "first" if prefix == Prefix::Never => Prefix::IfMissingAtStart,
                    _ => prefix,
                };
            }
            _ => return None,
        }
    }
    is_respelled.then_some(prefix)
}
