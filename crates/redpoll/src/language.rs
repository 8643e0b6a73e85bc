//! Finds a model's tokenizer and chat template.

mod template;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use redpoll_formats::{Architecture, Checkpoint, Metadata};
use redpoll_text::{ChatTemplate, EncodeOptions, TextSettings, Tokenizer as Tables};

use crate::{
    Error, ErrorKind, LoadOptions, Result, Tokenizer,
    grammar::Compiler,
    tokenizer::{gguf, warn},
};

/// The vocabulary of the Pile models, and the sizes that it has been padded to.
const PILE_SIZES: [usize; 3] = [50_277, 50_304, 50_432];

/// Downloads a file.
pub(crate) type Fetch = fn(&LoadOptions) -> Result<PathBuf>;

/// What a family of models implies about its text.
#[derive(Clone, Copy)]
struct Defaults {
    /// The tokenizer of a model whose files have none.
    tokenizer: Option<Implied>,
    /// Whether it has RWKV's prompts and end of text, whatever its files say. They are often wrong.
    has_rwkv_prompts: bool,
    /// The token that its authors score a text from, if that is not BOS.
    start_token: Option<u32>,
}

#[derive(Clone, Copy)]
enum Implied {
    Bytes,
    World,
    Pile,
}

impl Defaults {
    fn of(architecture: &Architecture) -> Self {
        let is_rwkv = matches!(architecture, Architecture::Rwkv(_));
        let tokenizer = match architecture.vocab() {
            256 => Some(Implied::Bytes),
            65_536 if is_rwkv => Some(Implied::World),
            size if is_rwkv && PILE_SIZES.contains(&size) => Some(Implied::Pile),
            _ => None,
        };
        Self { tokenizer, has_rwkv_prompts: is_rwkv, start_token: is_rwkv.then_some(0) }
    }
}

/// What is known of a model's text before any of it is read.
pub(crate) struct Clues {
    defaults: Defaults,
    vocab_size: usize,
    folder: PathBuf,
    /// A GGUF file's keys about text.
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
    /// What the model reads before a text that is to be scored.
    #[allow(dead_code, reason = "for perplexity")]
    pub start_token: Option<u32>,
    vocab_size: usize,
    compiler: OnceLock<Result<Arc<Compiler>>>,
}

impl Language {
    pub fn template(&self) -> Result<&ChatTemplate> {
        match &self.template {
            Some(template) => template.as_ref().map_err(Error::clone),
            None => Err(Error::invalid(
                "the model has no chat template: give it raw text, role names or a template",
            )),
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

    /// The tokenizer, the chat template and the recommended sampling, under GGUF's keys.
    pub fn gguf_metadata(&self) -> Result<Metadata> {
        Ok(gguf::metadata(self.tokenizer.0.to_gguf(self.vocab_size)?, &self.settings))
    }
}

impl Clues {
    /// Takes the tokenizer's keys out of the checkpoint's metadata.
    pub fn take(checkpoint: &mut Checkpoint, options: &LoadOptions, fetch_20b: Option<Fetch>) -> Self {
        let mut metadata: Metadata =
            checkpoint.metadata.extract_if(.., |key, _| key.starts_with("tokenizer.")).collect();
        let sampling = checkpoint.metadata.iter().filter(|(key, _)| key.starts_with("general.sampling."));
        metadata.extend(sampling.map(|(key, value)| (key.clone(), value.clone())));
        Self {
            defaults: Defaults::of(&checkpoint.architecture),
            vocab_size: checkpoint.architecture.vocab(),
            // The working directory may change before the tokenizer is needed.
            folder: std::path::absolute(&checkpoint.folder).unwrap_or_else(|_| checkpoint.folder.clone()),
            metadata,
            options: options.clone(),
            fetch_20b,
        }
    }

    pub fn find(&self) -> Result<Language> {
        let vocabulary = gguf::vocabulary(&self.metadata);
        let mut settings = match &vocabulary {
            None if !self.defaults.has_rwkv_prompts => TextSettings::read(&self.folder)?,
            _ => gguf::settings(&self.metadata),
        };
        let tables = match (&self.options.tokenizer, &vocabulary) {
            (Some(name), _) => {
                self.checked(Tokenizer::open(name)?.0, name.display())?.with_settings(&settings)
            }
            (None, Some(vocabulary)) => self.checked(Tables::from_gguf(vocabulary)?, "in the GGUF file")?,
            (None, None) => self
                .beside(&settings)
                .or_else(|error| Ok::<_, Error>(self.implied(error)?.with_settings(&settings)))?,
        };
        if let Some(guess) = tables.guess().filter(|_| self.options.tokenizer.is_none()) {
            warn(guess);
        }

        if let Some(source) = &self.options.chat_template {
            template::replace(&mut settings, source);
        } else if self.defaults.has_rwkv_prompts {
            template::replace(&mut settings, template::RWKV);
        } else if vocabulary.is_some() && settings.chat_template.is_none() && template::is_chatml(&tables) {
            warn("the GGUF file has no chat template, so ChatML is assumed; --chat-template gives another");
            template::replace(&mut settings, template::CHATML);
        }
        let template = template::choose(&settings, self.options.role_names.as_ref());
        let turn_end = template.iter().flatten().find_map(|template| template::turn_end(template, &tables));
        let ends = tables.eos().iter().copied().chain(turn_end);
        let tables = tables.with_ends(ends.filter(|&id| (id as usize) < self.vocab_size));
        Ok(Language {
            unused_ids: tables.unused_ids(self.vocab_size),
            start_token: self.defaults.start_token.or(tables.bos().filter(|_| tables.adds_bos())),
            tokenizer: Tokenizer(tables),
            settings,
            template,
            vocab_size: self.vocab_size,
            compiler: OnceLock::new(),
        })
    }

    fn checked(&self, tables: Tables, name: impl Display) -> Result<Tables> {
        if tables.fits(self.vocab_size) {
            return Ok(tables);
        }
        let (has, needs) = (tables.vocab_size(), self.vocab_size);
        Err(Error::invalid(format!("the tokenizer {name} has {has} tokens, but the model has {needs}")))
    }

    /// The best tokenizer in the model's folder that fits it: models may share a folder.
    fn beside(&self, settings: &TextSettings) -> Result<Tables> {
        let open = |file: &Path| self.checked(Tables::open_with(file, settings)?, file.display());
        let mut first_error = None;
        for file in Tables::files_in(&self.folder) {
            match open(&file) {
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
        match self.defaults.tokenizer {
            Some(Implied::Bytes) => Ok(Tables::bytes()),
            Some(Implied::World) => Ok(Tables::world()),
            Some(Implied::Pile) => {
                let path = self.fetch_20b.map_or(Err(missing), |fetch| fetch(&self.options));
                let path = path.map_err(|error| advise(error, "the path of 20B_tokenizer.json"))?;
                self.checked(Tables::open(&path)?, path.display())
            }
            None => Err(advise(missing, "the path of the model's tokenizer")),
        }
    }
}
