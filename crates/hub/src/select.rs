//! Which of a repository's files a model needs.

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde_json::Value;

use crate::{Error, Result, names::is_relative_path};

const SETTINGS: [&str; 5] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
/// Best first; only one is fetched.
const TOKENIZERS: [&str; 5] =
    ["tokenizer.json", "tokenizer.model", "tokenizer.bin", "rwkv_vocab_v20230424.txt", "20B_tokenizer.json"];
/// Best first. An index lists shards.
const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const MODEL_EXTENSIONS: [&str; 5] = ["gguf", "pth", "st", "safetensors", "bin"];
const NOT_MODELS: [&str; 3] = ["tokenizer.bin", "training_args.bin", "rng_state.pth"];

pub struct Selection {
    /// Weights come last, so a snapshot that has them has the rest.
    pub files: Vec<String>,
    /// The file to open, or `None` for the folder.
    pub entry: Option<String>,
}

impl Selection {
    pub fn one(file: &str) -> Self {
        Self { files: vec![file.into()], entry: Some(file.into()) }
    }

    /// Whether this is a model folder that lacks nothing, whatever else its repository holds.
    pub fn is_whole_folder(&self) -> bool {
        self.entry.is_none() && self.files.iter().any(|file| TOKENIZERS.contains(&file.as_str()))
    }
}

/// Chooses from `listing`. `obtain` brings a shard index onto the disk.
pub fn select(
    repo: &str,
    listing: &[String],
    obtain: impl FnOnce(&str) -> Result<PathBuf>,
) -> Result<Selection> {
    let listed = |name: &&str| listing.iter().any(|file| file == name);
    let companions = SETTINGS.into_iter().filter(listed).chain(TOKENIZERS.into_iter().find(listed));
    let mut files: Vec<String> = companions.map(String::from).collect();

    if let Some(weights) = WEIGHTS.into_iter().find(listed).filter(|_| listed(&"config.json")) {
        files.push(weights.into());
        if weights.ends_with(".index.json") {
            let path = obtain(weights)?;
            let shards = shards(&fs::read(&path).map_err(Error::at(&path))?);
            files.extend(
                shards
                    .ok_or_else(|| Error::bad_reply(repo, format!("{weights} does not name its shards")))?,
            );
        }
        return Ok(Selection { files, entry: None });
    }

    let mut models: Vec<String> = listing.iter().filter(|file| is_model(file)).cloned().collect();
    models.sort();
    match &models[..] {
        [] => Err(Error::NoModel(repo.into())),
        // GGUF holds its own tokenizer and template.
        [model] if model.ends_with(".gguf") => Ok(Selection::one(model)),
        [model] => {
            files.push(model.clone());
            Ok(Selection { files, entry: Some(model.clone()) })
        }
        _ => Err(Error::SeveralModels { repo: repo.into(), files: models }),
    }
}

fn is_model(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file);
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    is_relative_path(file) && MODEL_EXTENSIONS.contains(&extension) && !NOT_MODELS.contains(&name)
}

fn shards(index: &[u8]) -> Option<BTreeSet<String>> {
    let index: Value =
        serde_json::from_slice(index.strip_prefix("\u{feff}".as_bytes()).unwrap_or(index)).ok()?;
    let names = index["weight_map"].as_object().filter(|map| !map.is_empty())?.values();
    names.map(|name| name.as_str().filter(|name| is_relative_path(name)).map(String::from)).collect()
}
