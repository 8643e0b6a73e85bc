//! Text to token ids and back.

mod gguf;
mod llama2c;
mod pipeline;
mod scored;
mod sentencepiece;
mod trie;
mod vocabulary;
mod world;

use std::{
    fmt, iter,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

pub use gguf::GgufVocabulary;
use pipeline::Pipeline;
use scored::{Pieces, ScoredBpe, Spaces};
use trie::Trie;
use vocabulary::{Finder, Kind, Vocabulary};

use crate::{
    TextSettings,
    error::{Error, Parsed, Result, one_line, read_file, without_bom},
};

/// The names a folder is searched for, best first.
const FILE_NAMES: [&str; 5] =
    ["tokenizer.json", "tokenizer.model", "tokenizer.bin", "rwkv_vocab_v20230424.txt", "20B_tokenizer.json"];

/// Turns text into token ids and ids into bytes. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer {
    tables: Arc<Tables>,
    bos: Option<u32>,
    add_bos: bool,
    eos: Arc<[u32]>,
}

struct Tables {
    vocabulary: Vocabulary,
    controls: Finder,
    encoder: Encoder,
    /// Encoding puts a space before a text, which decoding must take away.
    drops_first_space: bool,
}

enum Encoder {
    Greedy(Trie),
    Scored(ScoredBpe),
    Pipeline(Box<Pipeline>),
}

/// What [`Tokenizer::encode_with`] does besides encoding text.
#[derive(Clone, Copy, Debug, Default)]
pub struct EncodeOptions {
    /// Start with the BOS token, if the tokenizer has one and the text does not already start with it.
    /// For a raw prompt, set this to [`Tokenizer::adds_bos`].
    pub bos: bool,
    /// Read names such as `<|im_end|>` as control tokens rather than as text.
    pub parse_special: bool,
}

impl Tokenizer {
    /// The tokenizer of RWKV World and G1 models.
    pub fn world() -> Self {
        static WORLD: OnceLock<Tokenizer> = OnceLock::new();
        let build = || {
            let mut vocabulary = world::parse(world::BUILT_IN)?;
            vocabulary.pad_to(65_536);
            Self::greedy(vocabulary)
        };
        WORLD.get_or_init(|| build().expect("the built-in vocabulary is valid")).clone()
    }

    /// The tokenizer whose 256 ids are bytes.
    pub fn bytes() -> Self {
        let mut vocabulary = Vocabulary::default();
        (0..=u8::MAX).for_each(|byte| vocabulary.push(Kind::Normal, &[byte]));
        Self::greedy(vocabulary).expect("every byte is a token")
    }

    /// Opens a tokenizer file, recognised by its content, or a folder that holds one. A folder's
    /// [`TextSettings`] are applied.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            return Self::parse(&read_file(path)?).map_err(|reason| Error::file(path, reason));
        }
        let file = Self::find_in(path)
            .ok_or_else(|| Error::file(path, format!("holds no tokenizer ({})", FILE_NAMES.join(", "))))?;
        Ok(Self::open(file)?.with_settings(&TextSettings::read(path)?))
    }

    /// The file that [`open`](Self::open) would read in `folder`.
    pub fn find_in(folder: &Path) -> Option<PathBuf> {
        Self::files_in(folder).next()
    }

    /// The tokenizer files in `folder`, best first.
    pub fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
        FILE_NAMES.iter().map(|name| folder.join(name)).filter(|file| file.is_file())
    }

    fn parse(file: &[u8]) -> Parsed<Self> {
        let text = without_bom(file).trim_ascii_start();
        match text {
            _ if llama2c::is_tokenizer(file) => llama2c::parse(file),
            _ if world::is_vocabulary(text) => Self::greedy(world::parse(text)?),
            [b'{', ..] => pipeline::parse(text),
            _ if sentencepiece::is_model(file) => sentencepiece::parse(file),
            [] => Err("the file is empty".into()),
            [b'<', ..] => Err("this is a web page, not a tokenizer; download the raw file".into()),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err("the file is UTF-16; save it as UTF-8".into()),
            _ if text.starts_with(b"version https://git-lfs") => {
                Err("this is a Git LFS pointer, not a tokenizer; run `git lfs pull`".into())
            }
            _ => Err("not a tokenizer.json, tokenizer.model, tokenizer.bin or World vocabulary".into()),
        }
    }

    fn new(vocabulary: Vocabulary, encoder: Encoder, drops_first_space: bool) -> Parsed<Self> {
        let controls = Finder::new(&vocabulary, &[Kind::Control, Kind::Unknown])?;
        let tables = Arc::new(Tables { vocabulary, controls, encoder, drops_first_space });
        Ok(Self { tables, bos: None, add_bos: false, eos: Arc::default() })
    }

    fn greedy(vocabulary: Vocabulary) -> Parsed<Self> {
        let end = (vocabulary.kind(0) == Kind::Control).then_some(0);
        let encoder = Encoder::Greedy(Trie::new(&vocabulary)?);
        Ok(Self::new(vocabulary, encoder, false)?.with_special_ids(end, None, end))
    }

    fn scored(Pieces { vocabulary, scores }: Pieces, spaces: Spaces) -> Parsed<Self> {
        let encoder = Encoder::Scored(ScoredBpe::new(&vocabulary, scores, spaces)?);
        Self::new(vocabulary, encoder, spaces.prefix)
    }

    /// Takes BOS and the end-of-text ids from a model's settings, where they give them.
    #[must_use]
    pub fn with_settings(&self, settings: &TextSettings) -> Self {
        let named = |name: &Option<String>| self.control_id(name.as_deref()?);
        let ends = named(&settings.eos_token).into_iter().chain(settings.eos_ids.iter().copied());
        self.with_special_ids(named(&settings.bos_token).or(settings.bos_id), settings.add_bos, ends)
    }

    fn with_special_ids(
        &self,
        bos: Option<u32>,
        add_bos: Option<bool>,
        ends: impl IntoIterator<Item = u32>,
    ) -> Self {
        // RWKV files often declare the blank line as an end, which would cut answers at one paragraph.
        let greedy = matches!(self.tables.encoder, Encoder::Greedy(_));
        let usable = |&id: &u32| match self.tables.vocabulary.kind(id) {
            Kind::Unused => false,
            kind => !(greedy && kind.has_text()),
        };
        let mut eos = Vec::new();
        for id in ends.into_iter().filter(usable) {
            if !eos.contains(&id) {
                eos.push(id);
            }
        }
        Self {
            tables: self.tables.clone(),
            bos: bos.filter(usable).or(self.bos),
            add_bos: add_bos.unwrap_or(self.add_bos),
            eos: if eos.is_empty() { self.eos.clone() } else { eos.into() },
        }
    }

    /// Encodes plain text: no BOS, and no control tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// Encodes text, perhaps with BOS and control tokens.
    pub fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        if options.parse_special {
            ids = self.encode_marked(text, &[])?;
        } else {
            self.encode_between([None, None], text, &mut ids)?;
        }
        if let Some(bos) = self.bos.filter(|bos| options.bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// Encodes with control tokens, except those that start at one of the sorted offsets `literal`.
    pub(crate) fn encode_marked(&self, text: &str, literal: &[usize]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        if let (Encoder::Pipeline(pipeline), []) = (&self.tables.encoder, literal) {
            pipeline.encode_with_controls(text, &mut ids).map_err(encode_error)?;
            return Ok(ids);
        }
        let (mut done, mut searched, mut before) = (0, 0, None);
        while let Some(found) = self.tables.controls.find(text, searched) {
            if literal.binary_search(&found.start).is_ok() {
                searched = found.start + 1;
                continue;
            }
            self.encode_between([before, Some(found.id)], &text[done..found.start], &mut ids)?;
            ids.push(found.id);
            (done, searched, before) = (found.end, found.end, Some(found.id));
        }
        self.encode_between([before, None], &text[done..], &mut ids)?;
        Ok(ids)
    }

    fn encode_between(&self, controls: [Option<u32>; 2], text: &str, ids: &mut Vec<u32>) -> Result<()> {
        match &self.tables.encoder {
            Encoder::Greedy(trie) => trie.encode(text.as_bytes(), ids),
            Encoder::Scored(bpe) => bpe.encode(text, ids),
            Encoder::Pipeline(pipeline) => {
                pipeline.encode_between(controls, text, ids).map_err(encode_error)?
            }
        }
        Ok(())
    }

    /// Every offset in `text` at which a control token's name starts, overlapping ones included.
    pub(crate) fn control_starts(&self, text: &str) -> impl Iterator<Item = usize> {
        let next = move |from| self.tables.controls.find(text, from).map(|found| found.start);
        iter::successors(next(0), move |start| next(start + 1))
    }

    /// The bytes that a token adds to a text; none for control tokens and unused ids. They need not be
    /// whole characters.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        let vocabulary = &self.tables.vocabulary;
        if vocabulary.kind(id).has_text() { vocabulary.spelling(id) } else { &[] }
    }

    /// As [`token_bytes`](Self::token_bytes), less the space that SentencePiece puts before a text, when
    /// `previous` is BOS or nothing.
    pub fn token_bytes_after(&self, previous: Option<u32>, id: u32) -> &[u8] {
        match self.token_bytes(id) {
            [b' ', rest @ ..]
                if self.tables.drops_first_space && (previous.is_none() || previous == self.bos) =>
            {
                rest
            }
            bytes => bytes,
        }
    }

    /// The text of a whole sequence, with U+FFFD for invalid bytes.
    pub fn decode(&self, ids: &[u32]) -> String {
        let previous = iter::once(None).chain(ids.iter().copied().map(Some));
        let pieces = previous.zip(ids).flat_map(|(previous, &id)| self.token_bytes_after(previous, id));
        String::from_utf8_lossy(&pieces.copied().collect::<Vec<u8>>()).into_owned()
    }

    /// The name of a control token, such as `<|im_end|>`.
    pub fn control_name(&self, id: u32) -> Option<&str> {
        let vocabulary = &self.tables.vocabulary;
        let is_control = matches!(vocabulary.kind(id), Kind::Control | Kind::Unknown);
        str::from_utf8(vocabulary.spelling(id)).ok().filter(|name| is_control && !name.is_empty())
    }

    /// The control token with this name.
    pub fn control_id(&self, name: &str) -> Option<u32> {
        self.tables
            .controls
            .find(name, 0)
            .filter(|found| found.end - found.start == name.len())
            .map(|found| found.id)
    }

    /// The ids below a model's `vocab_size` that stand for nothing. They must never be sampled.
    pub fn unused_ids(&self, vocab_size: usize) -> Vec<u32> {
        (0..vocab_size as u32).filter(|&id| self.tables.vocabulary.kind(id) == Kind::Unused).collect()
    }

    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        self.tables.vocabulary.len()
    }

    /// Whether this can be the tokenizer of a model with `vocab_size` rows: the model has every token,
    /// and at most 1,024 rows, or a sixteenth, of padding.
    pub fn fits(&self, vocab_size: usize) -> bool {
        self.check_fits(vocab_size).is_ok() && vocab_size <= self.vocab_size() + (vocab_size / 16).max(1024)
    }

    fn check_fits(&self, vocab_size: usize) -> Parsed<()> {
        let mut beyond = (vocab_size..self.vocab_size()).map(|id| self.tables.vocabulary.kind(id as u32));
        if beyond.any(|kind| kind != Kind::Unused) {
            return Err(format!(
                "the tokenizer has {} tokens, but the model only {vocab_size}",
                self.vocab_size()
            ));
        }
        Ok(())
    }

    /// The token that starts a text.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// Whether the model expects BOS before a raw prompt.
    pub fn adds_bos(&self) -> bool {
        self.add_bos && self.bos.is_some()
    }

    /// Every token that ends a text or a turn, the usual one first.
    pub fn eos(&self) -> &[u32] {
        &self.eos
    }
}

fn encode_error(reason: String) -> Error {
    Error::Encode(one_line(reason))
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Tokenizer");
        fields.field("vocab_size", &self.vocab_size()).field("bos", &self.bos).field("eos", &self.eos);
        fields.finish_non_exhaustive()
    }
}
