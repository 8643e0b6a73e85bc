//! The text-side settings in a Hugging Face model folder.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Error, Result, read_file, without_bom};

/// What a model's folder says about its text. Anything it leaves out is `None` or empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TextSettings {
    /// The Jinja source for [`ChatTemplate::jinja`](crate::ChatTemplate::jinja).
    pub chat_template: Option<String>,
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
    /// `generation_config.json`, `config.json` and `chat_template.jinja`.
    pub fn read(folder: &Path) -> Result<Self> {
        let tokenizer = JsonFile::read(folder, "tokenizer_config.json")?;
        let special = JsonFile::read(folder, "special_tokens_map.json")?;
        let generation = JsonFile::read(folder, "generation_config.json")?;
        let model = JsonFile::read(folder, "config.json")?;

        let name =
            |key| Ok(tokenizer.get(key, "a token", token_name)?.or(special.get(key, "a token", token_name)?));
        let ids = |key| -> Result<Vec<u32>> {
            let lists =
                [generation.get(key, "token ids", token_ids)?, model.get(key, "token ids", token_ids)?];
            Ok(lists.into_iter().flatten().flatten().collect())
        };
        let number = |key| generation.get(key, "a number", |value| Some(value.as_f64()? as f32));
        let greedy = generation.get("do_sample", "true or false", Value::as_bool)? == Some(false);
        Ok(Self {
            chat_template: match read_text(&folder.join("chat_template.jinja"))? {
                Some(source) => Some(source),
                None => tokenizer.get(
                    "chat_template",
                    "a template, or a list with a default",
                    default_template,
                )?,
            },
            bos_token: name("bos_token")?,
            eos_token: name("eos_token")?,
            add_bos: tokenizer.get("add_bos_token", "true or false", Value::as_bool)?,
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
        })
    }
}

fn read_text(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    let text = String::from_utf8(without_bom(&read_file(path)?).into());
    text.map(Some).map_err(|_| Error::file(path, "the file is not UTF-8"))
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

fn default_template(value: &Value) -> Option<String> {
    let template = match value.as_array() {
        Some(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        None => value,
    };
    template.as_str().map(String::from)
}
