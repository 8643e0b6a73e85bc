//! The text-side settings in a Hugging Face model folder.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result, read_file};

/// What a model's folder says about its text. Anything it leaves out is `None` or empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TextSettings {
    /// The Jinja source for [`ChatTemplate::jinja`](crate::ChatTemplate::jinja).
    pub chat_template: Option<String>,
    /// The source that replaces it when there are tools.
    pub tool_template: Option<String>,
    /// The tokenizer's name for BOS.
    pub bos_token: Option<String>,
    /// The tokenizer's name for the end of text.
    pub eos_token: Option<String>,
    /// Whether a raw prompt starts with BOS.
    pub add_bos: Option<bool>,
    /// The model's id for BOS.
    pub bos_id: Option<u32>,
    /// The model's ids that end a text.
    pub eos_ids: Vec<u32>,
    /// From `generation_config.json`.
    pub sampling: RecommendedSampling,
    /// By rising id.
    pub(crate) added_tokens: Vec<AddedToken>,
    /// Whether SentencePiece puts a space after each control token, and before the text.
    pub(crate) legacy: Option<bool>,
    pub(crate) add_prefix_space: Option<bool>,
}

/// A token that is matched whole, as `tokenizer.json` and `tokenizer_config.json` list it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct AddedToken {
    pub id: u32,
    pub content: String,
    /// Whether it is a control token.
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub single_word: bool,
    pub normalized: bool,
}

/// The sampling settings that a model's authors recommend, named as in `generation_config.json`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct RecommendedSampling {
    /// 0 where `do_sample` is false.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl TextSettings {
    /// Reads the files that `folder` has, of `tokenizer_config.json`, `special_tokens_map.json`,
    /// `added_tokens.json`, `generation_config.json`, `config.json` and the chat templates.
    pub fn read(folder: &Path) -> Result<Self> {
        let tokenizer = JsonFile::read(folder, "tokenizer_config.json")?;
        let special = JsonFile::read(folder, "special_tokens_map.json")?;
        let generation = JsonFile::read(folder, "generation_config.json")?;
        let model = JsonFile::read(folder, "config.json")?;

        let name =
            |key| Ok(tokenizer.get(key, "a token", token_name)?.or(special.get(key, "a token", token_name)?));
        let ids = |key| -> Result<Vec<u32>> {
            let lists = [
                generation.get(key, "token ids", token_ids)?,
                model.get(key, "token ids", token_ids)?,
                token_ids(&model.root["text_config"][key]),
            ];
            Ok(lists.into_iter().flatten().flatten().collect())
        };
        let number = |key| generation.get(key, "a number", |value| Some(value.as_f64()? as f32));
        let greedy = generation.get("do_sample", "true or false", Value::as_bool)? == Some(false);
        let flag = |key| tokenizer.get(key, "true or false", Value::as_bool);
        let mut settings = Self {
            chat_template: template(folder, "chat_template.jinja", "default", &tokenizer)?,
            tool_template: template(
                folder,
                "additional_chat_templates/tool_use.jinja",
                "tool_use",
                &tokenizer,
            )?,
            bos_token: name("bos_token")?,
            eos_token: name("eos_token")?,
            add_bos: flag("add_bos_token")?,
            bos_id: ids("bos_token_id")?.first().copied(),
            eos_ids: ids("eos_token_id")?,
            sampling: RecommendedSampling {
                temperature: if greedy { Some(0.0) } else { number("temperature")? },
                top_p: number("top_p")?,
                top_k: number("top_k")?.map(|count| count as u32),
                min_p: number("min_p")?,
                typical_p: number("typical_p")?,
                repetition_penalty: number("repetition_penalty")?,
            },
            added_tokens: added_tokens(folder, &tokenizer)?,
            legacy: flag("legacy")?,
            add_prefix_space: flag("add_prefix_space")?,
        };
        let others = [&tokenizer, &special].map(|file| file.root["additional_special_tokens"].as_array());
        let mut controls: Vec<_> = others.into_iter().flatten().flatten().filter_map(token_name).collect();
        controls.extend([&settings.bos_token, &settings.eos_token].into_iter().flatten().cloned());
        for token in &mut settings.added_tokens {
            token.special |= controls.contains(&token.content);
        }
        Ok(settings)
    }

    pub(crate) fn names_as_end_or_start(&self, name: &str) -> bool {
        [&self.bos_token, &self.eos_token].into_iter().flatten().any(|token| token == name)
    }
}

/// The template in `file`, or else the one called `name` in a settings file.
fn template(folder: &Path, file: &str, name: &str, tokenizer: &JsonFile) -> Result<Option<String>> {
    if let Some(source) = read_text(&folder.join(file))? {
        return Ok(Some(source));
    }
    // A model that also has vision may keep it with its processor's settings.
    let processor = JsonFile::read(folder, "chat_template.json")?;
    let settings = if tokenizer.root["chat_template"].is_null() { &processor } else { tokenizer };
    let choose = |value: &Value| match value {
        Value::String(source) => Some((name == "default").then(|| source.clone())),
        Value::Array(named) => {
            let entry = named.iter().find(|entry| entry["name"] == name);
            Some(entry.and_then(|entry| entry["template"].as_str()).map(String::from))
        }
        _ => None,
    };
    Ok(settings.get("chat_template", "a template, or a list of named ones", choose)?.flatten())
}

/// The tokens of `added_tokens_decoder`, and those that only the older `added_tokens.json` has.
fn added_tokens(folder: &Path, tokenizer: &JsonFile) -> Result<Vec<AddedToken>> {
    let mut tokens = BTreeMap::new();
    let older = JsonFile::read(folder, "added_tokens.json")?;
    for name in older.root.as_object().into_iter().flat_map(|names| names.keys()) {
        if let Some(id) = older.get(name, "a token id", |id| id.as_u64()?.try_into().ok())? {
            // This file does not say which are control tokens.
            let special = name.starts_with("<|") && name.ends_with("|>");
            tokens.insert(id, AddedToken { content: name.clone(), special, ..AddedToken::default() });
        }
    }
    let by_id = |value: &Value| BTreeMap::<u32, AddedToken>::deserialize(value).ok();
    tokens.extend(tokenizer.get("added_tokens_decoder", "tokens by their ids", by_id)?.unwrap_or_default());
    Ok(tokens.into_iter().map(|(id, token)| AddedToken { id, ..token }).collect())
}

fn read_text(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    let bytes = read_file(path)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(Some(text.into_owned())),
        _ => Err(Error::file(path, "the file is not UTF-8")),
    }
}

/// A settings file; an absent one has no keys.
struct JsonFile {
    path: PathBuf,
    root: Value,
}

impl JsonFile {
    fn read(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        let root = serde_json::from_str(read_text(&path)?.as_deref().unwrap_or("{}"))
            .map_err(|error| Error::file(&path, format!("not a JSON object: {error}")))?;
        Ok(Self { path, root: Value::Object(root) })
    }

    fn get<T>(&self, key: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.root.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        convert(value)
            .map(Some)
            .ok_or_else(|| Error::file(&self.path, format!("`{key}` should be {expected}")))
    }
}

fn token_name(value: &Value) -> Option<String> {
    value.as_str().or(value["content"].as_str()).map(String::from)
}

/// One id or a list. Old configurations write -1 for none.
fn token_ids(value: &Value) -> Option<Vec<u32>> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let ids: Vec<i64> = values.iter().map(Value::as_i64).collect::<Option<_>>()?;
    Some(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}
