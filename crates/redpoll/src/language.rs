//! Finds a model's tokenizer and chat template.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use redpoll_formats::{Architecture, Checkpoint, Metadata, Value};
use redpoll_text::{ChatTemplate, EncodeOptions, GgufVocabulary, TextSettings, Tokenizer as Tables};

use crate::{Error, ErrorKind, LoadOptions, Result, Tokenizer, grammar::Compiler};

/// The vocabulary of the Pile models, and the sizes that it has been padded to.
const PILE_SIZES: [usize; 3] = [50_277, 50_304, 50_432];

/// Downloads a file.
pub(crate) type Fetch = fn(&LoadOptions) -> Result<PathBuf>;

/// What is known of a model's text before any of it is read.
pub(crate) struct Clues {
    is_rwkv: bool,
    vocab_size: usize,
    folder: PathBuf,
    /// A GGUF file's `tokenizer.*` keys.
    metadata: Metadata,
    options: LoadOptions,
    fetch_20b: Option<Fetch>,
}

/// Everything between text and a model's tokens.
pub(crate) struct Language {
    pub tokenizer: Tokenizer,
    pub settings: TextSettings,
    /// A missing or broken template stands in the way of messages only.
    pub template: Option<Result<ChatTemplate>>,
    /// The model's ids that stand for nothing.
    pub unused_ids: Vec<u32>,
    vocab_size: usize,
    compiler: OnceLock<Result<Arc<Compiler>>>,
}

impl Language {
    pub fn template(&self) -> Result<&ChatTemplate> {
        match &self.template {
            Some(template) => template.as_ref().map_err(Error::clone),
            None => Err(Error::invalid("the model has no chat template: give it raw text, or role names")),
        }
    }

    /// It sorts the whole vocabulary into a trie, so it is made when a request first needs it.
    pub fn compiler(&self) -> Result<Arc<Compiler>> {
        let build = || {
            let syntax = self.template().ok().map(ChatTemplate::call_syntax);
            Compiler::new(&self.tokenizer.0, self.vocab_size, syntax.as_ref()).map(Arc::new)
        };
        self.compiler.get_or_init(build).clone()
    }

    /// Text in which control tokens can be named. If it `starts` a sequence, it gets any BOS that it needs.
    pub fn encode_raw(&self, text: &str, starts: bool) -> Result<Vec<u32>> {
        let tables = &self.tokenizer.0;
        let bos = starts && (tables.adds_bos() || text.is_empty());
        Ok(tables.encode_with(text, EncodeOptions { bos, parse_special: true })?)
    }
}

impl Clues {
    /// Takes the tokenizer's keys out of the checkpoint's metadata.
    pub fn take(checkpoint: &mut Checkpoint, options: &LoadOptions, fetch_20b: Option<Fetch>) -> Self {
        let (is_rwkv, vocab_size) = match &checkpoint.architecture {
            Architecture::Rwkv(config) => (true, config.vocab),
            other => (false, other.vocab()),
        };
        // The working directory may change before the tokenizer is needed.
        let folder = std::path::absolute(&checkpoint.folder).unwrap_or_else(|_| checkpoint.folder.clone());
        let metadata = checkpoint.metadata.extract_if(.., |key, _| key.starts_with("tokenizer.")).collect();
        Self { is_rwkv, vocab_size, folder, metadata, options: options.clone(), fetch_20b }
    }

    pub fn find(&self) -> Result<Language> {
        let vocabulary = gguf_vocabulary(&self.metadata);
        let mut settings = TextSettings::default();
        if let Some(vocabulary) = &vocabulary {
            let template = self.metadata.get("tokenizer.chat_template").and_then(Value::as_str);
            settings.chat_template = template.map(String::from);
            settings.bos_id = vocabulary.bos_token_id;
            settings.eos_ids.extend([vocabulary.eos_token_id, vocabulary.eot_token_id].iter().flatten());
        } else if !self.is_rwkv {
            settings = TextSettings::read(&self.folder)?;
        }
        let tables = match (&self.options.tokenizer, &vocabulary) {
            (Some(name), _) => {
                self.checked(Tokenizer::open(name)?.0, name.display())?.with_settings(&settings)
            }
            (None, Some(vocabulary)) => self.checked(Tables::from_gguf(vocabulary)?, "in the GGUF file")?,
            (None, None) => self.beside().or_else(|error| self.implied(error))?.with_settings(&settings),
        };
        let template = match (&self.options.role_names, &settings.chat_template) {
            (None, source) if !self.is_rwkv => source.as_ref().map(|source| Ok(ChatTemplate::jinja(source)?)),
            (names, _) => Some(Ok(ChatTemplate::rwkv(names.clone().unwrap_or_default()))),
        };
        let unused_ids = tables.unused_ids(self.vocab_size);
        Ok(Language {
            tokenizer: Tokenizer(tables),
            settings,
            template,
            unused_ids,
            vocab_size: self.vocab_size,
            compiler: OnceLock::new(),
        })
    }

    fn checked(&self, tables: Tables, name: impl std::fmt::Display) -> Result<Tables> {
        if tables.fits(self.vocab_size) {
            return Ok(tables);
        }
        let (has, needs) = (tables.vocab_size(), self.vocab_size);
        Err(Error::invalid(format!("the tokenizer {name} has {has} tokens, but the model has {needs}")))
    }

    /// The best tokenizer in the model's folder that fits it: models may share a folder.
    fn beside(&self) -> Result<Tables> {
        let mut first_error = None;
        for file in Tables::files_in(&self.folder) {
            match Tables::open(&file)
                .map_err(Error::from)
                .and_then(|found| self.checked(found, file.display()))
            {
                Ok(tables) => return Ok(tables),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| {
            Error::new(ErrorKind::Io, format!("there is no tokenizer in {}", self.folder.display()))
        }))
    }

    /// The tokenizer that the size of the vocabulary implies. `missing` is why the folder gave none.
    fn implied(&self, missing: Error) -> Result<Tables> {
        let advise =
            |error: Error, what| Error::new(error.kind(), format!("{error}; pass {what} as --tokenizer"));
        match (self.is_rwkv, self.vocab_size) {
            (_, 256) => Ok(Tables::bytes()),
            (true, 65_536) => Ok(Tables::world()),
            (true, size) if PILE_SIZES.contains(&size) => {
                let path = self.fetch_20b.map_or(Err(missing), |fetch| fetch(&self.options));
                let path = path.map_err(|error| advise(error, "the path of 20B_tokenizer.json"))?;
                self.checked(Tables::open(&path)?, path.display())
            }
            _ => Err(advise(missing, "the path of the model's tokenizer")),
        }
    }
}

fn gguf_vocabulary(metadata: &Metadata) -> Option<GgufVocabulary> {
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let text = |key| get(key).and_then(Value::as_str).map(String::from);
    let strings = |key| get(key).and_then(Value::as_strings).unwrap_or_default().to_vec();
    let id = |key| get(key).and_then(Value::as_u64).and_then(|id| id.try_into().ok());
    Some(GgufVocabulary {
        model: text("model").filter(|model| !["none", "no_vocab"].contains(&model.as_str()))?,
        pre: text("pre"),
        tokens: strings("tokens"),
        scores: get("scores").and_then(Value::as_f32s).unwrap_or_default().to_vec(),
        token_type: get("token_type").and_then(Value::as_i32s).unwrap_or_default().to_vec(),
        merges: strings("merges"),
        bos_token_id: id("bos_token_id"),
        eos_token_id: id("eos_token_id"),
        eot_token_id: id("eot_token_id"),
        eom_token_id: id("eom_token_id"),
        unknown_token_id: id("unknown_token_id"),
        add_bos_token: get("add_bos_token").and_then(Value::as_bool),
        add_space_prefix: get("add_space_prefix").and_then(Value::as_bool),
        ..GgufVocabulary::default()
    })
}
