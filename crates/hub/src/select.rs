//! Which of a repository's files a model needs.

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde_json::Value;

use crate::{Error, Result, Source, names::is_relative_path};

pub const CONFIG: &str = "config.json";
/// Says how a sentence-transformers model pools.
pub const MODULES: &str = "modules.json";
const SETTINGS: [&str; 11] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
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
/// The type that is taken from a repository of GGUF files when none is named, as in llama.cpp.
const USUAL_TYPE: &str = "Q4_K_M";

pub struct Selection {
    /// Weights come last, so a snapshot that has them has the rest.
    pub files: Vec<String>,
    /// The file to open, or `None` for the folder.
    pub entry: Option<String>,
}

impl Selection {
    /// `file`, or all the parts of the split GGUF file that it is one of.
    pub fn file(file: &str) -> Self {
        let files = match Part::of(file) {
            Some(Part { stem, count, .. }) => {
                (1..=count).map(|n| format!("{stem}-{n:05}-of-{count:05}.gguf")).collect()
            }
            None => vec![file.to_owned()],
        };
        Self { entry: files.first().cloned(), files }
    }

    /// Whether this is a model folder that lacks nothing, whatever else its repository holds.
    pub fn is_whole_folder(&self) -> bool {
        self.entry.is_none() && self.files.iter().any(|file| TOKENIZERS.contains(&file.as_str()))
    }

    /// The file whose start tells whether the model can run, if it has one.
    pub fn description(&self) -> Option<&str> {
        self.entry.as_deref().map_or(Some(CONFIG), |file| is_gguf(file).then_some(file))
    }
}

/// `STEM-00002-of-00003.gguf`.
struct Part<'a> {
    stem: &'a str,
    number: u16,
    count: u16,
}

impl<'a> Part<'a> {
    fn of(file: &'a str) -> Option<Self> {
        let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
        Some(Self { stem, number: parse(number)?, count: parse(count)? })
            .filter(|part| (1..=part.count).contains(&part.number))
    }
}

/// Chooses from `listing` for a source that names no file. `obtain` brings a shard index onto the disk.
pub fn select(
    source: &Source,
    listing: &[String],
    obtain: impl FnOnce(&str) -> Result<PathBuf>,
) -> Result<Selection> {
    let repo = &source.repo;
    let mut models = model_files(listing);
    if let Some(tag) = &source.tag {
        let typed = with_type(&models, tag);
        if typed.is_empty() && !models.is_empty() {
            return Err(Error::NoSuchType { repo: repo.clone(), tag: tag.clone(), files: models });
        }
        models = typed;
    } else if let Some(folder) = select_folder(repo, listing, obtain)? {
        return Ok(folder);
    } else if let usual @ [_] = &with_type(&models, USUAL_TYPE)[..] {
        models = usual.to_vec();
    }
    match &models[..] {
        [] => Err(Error::NoModel(repo.clone())),
        [model] => Ok(with_companions(model, listing)),
        _ => Err(Error::SeveralModels { repo: repo.clone(), files: models }),
    }
}

/// The Hugging Face model folder in `listing`, if there is one.
pub fn select_folder(
    repo: &str,
    listing: &[String],
    obtain: impl FnOnce(&str) -> Result<PathBuf>,
) -> Result<Option<Selection>> {
    let listed = |name: &&str| listing.iter().any(|file| file == name);
    let Some(weights) = WEIGHTS.into_iter().find(listed).filter(|_| listed(&CONFIG)) else { return Ok(None) };
    let mut files = companions(listing);
    files.push(weights.into());
    if weights.ends_with(".index.json") {
        let path = obtain(weights)?;
        let shards = shards(&fs::read(&path).map_err(Error::at(&path))?);
        files.extend(
            shards.ok_or_else(|| Error::bad_reply(repo, format!("{weights} does not name its shards")))?,
        );
    }
    Ok(Some(Selection { files, entry: None }))
}

/// A model file, with the tokenizer and settings beside it. GGUF holds its own.
pub fn with_companions(model: &str, listing: &[String]) -> Selection {
    let mut selection = Selection::file(model);
    if !is_gguf(model) {
        selection.files.splice(..0, companions(listing));
    }
    selection
}

fn companions(listing: &[String]) -> Vec<String> {
    let listed = |name: &&str| listing.iter().any(|file| file == name);
    // A sentence-transformers module keeps its settings in a folder such as `1_Pooling`.
    let modules = listing.iter().map(String::as_str).filter(|file| {
        let is_module = file.starts_with(|c: char| c.is_ascii_digit()) && file.ends_with("/config.json");
        is_module && is_relative_path(file) && listed(&MODULES)
    });
    let settings = SETTINGS.into_iter().filter(listed).chain(modules);
    settings.chain(TOKENIZERS.into_iter().find(listed)).map(String::from).collect()
}

/// The sorted files that may each be a model. A split one counts by its first part.
pub fn model_files(listing: &[String]) -> Vec<String> {
    let is_model = |file: &&String| {
        let name = file.rsplit('/').next().unwrap_or(file);
        // A vision projector and an importance matrix are GGUF files too.
        let is_accessory =
            name.contains("mmproj") || name.ends_with("imatrix.gguf") || NOT_MODELS.contains(&name);
        is_relative_path(file)
            && MODEL_EXTENSIONS.contains(&extension(file))
            && !is_accessory
            && Part::of(file).is_none_or(|part| part.number == 1)
    };
    let mut models: Vec<String> = listing.iter().filter(is_model).cloned().collect();
    models.sort();
    models
}

/// The GGUF files whose names say that they are of the type `tag`, which is in capitals.
pub fn with_type(models: &[String], tag: &str) -> Vec<String> {
    let tag = tag.replace("FP", "F");
    let is_typed = |file: &&String| {
        let name = file.to_ascii_uppercase().replace("FP", "F");
        let is_word = |(at, _): (usize, &str)| {
            let starts_word = !name[..at].ends_with(char::is_alphanumeric);
            starts_word && name[at + tag.len()..].starts_with(['-', '.'])
        };
        is_gguf(file) && name.match_indices(&tag).any(is_word)
    };
    let mut typed: Vec<String> = models.iter().filter(is_typed).cloned().collect();
    // Unsloth publishes `UD-Q4_K_M` beside `Q4_K_M`.
    if typed.iter().any(|file| !file.contains("UD-")) {
        typed.retain(|file| !file.contains("UD-"));
    }
    typed
}

pub fn is_gguf(file: &str) -> bool {
    extension(file) == "gguf"
}

/// Whether a file holds weights, for Redpoll or for another program.
pub fn is_weights(file: &str) -> bool {
    let mut extensions = MODEL_EXTENSIONS.iter().chain(&["onnx", "h5", "msgpack", "ot", "pt", "tflite"]);
    extensions.any(|known| *known == extension(file)) && !NOT_MODELS.contains(&file)
}

fn extension(file: &str) -> &str {
    file.rsplit_once('.').map_or("", |(_, extension)| extension)
}

pub fn parse_json(bytes: &[u8]) -> Value {
    serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0).unwrap_or_default()
}

fn shards(index: &[u8]) -> Option<BTreeSet<String>> {
    let index = parse_json(index);
    let names = index["weight_map"].as_object().filter(|map| !map.is_empty())?.values();
    names.map(|name| name.as_str().filter(|name| is_relative_path(name)).map(String::from)).collect()
}
