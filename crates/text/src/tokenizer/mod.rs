//! Text to token ids and back.

mod bound;
mod framing;
mod gguf;
mod json;
mod llama2c;
mod merge;
mod open;
mod pipeline;
mod ranked;
mod scored;
mod sentencepiece;
mod spelling;
mod trie;
mod vocabulary;
mod words;
mod world;

use std::{
    fmt, iter,
    sync::{Arc, OnceLock},
};

use bound::Shares;
pub use framing::Encoded;
use framing::Frames;
pub use gguf::GgufVocabulary;
use pipeline::Pipeline;
use ranked::RankedBpe;
use scored::{Pieces, ScoredBpe, Spaces};
use trie::Trie;
use vocabulary::{Finder, Kind, Vocabulary};

use crate::{
    TextSettings,
    error::{Error, Parsed, Result, one_line},
};

/// The longest text that is encoded. Offsets in it are 32 bits wide, and NFC can triple it.
const MAX_TEXT_BYTES: usize = 1 << 30;

/// Turns text into token ids and ids into bytes. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer {
    tables: Arc<Tables>,
    bos: Option<u32>,
    add_bos: bool,
    /// A chat starts with BOS even if its template writes none, as in llama.cpp.
    starts_chats: bool,
    eos: Arc<[u32]>,
    /// What a file puts around the input of an encoder model, if it says.
    frames: Option<Arc<Frames>>,
    guess: Option<&'static str>,
}

struct Tables {
    vocabulary: Vocabulary,
    controls: Finder,
    encoder: Encoder,
    /// Encoding puts a space before a text, which decoding must take away.
    drops_first_space: bool,
    /// Made when a text is first measured.
    shares: OnceLock<Shares>,
}

enum Encoder {
    Greedy(Trie),
    Scored(ScoredBpe),
    Ranked(Box<RankedBpe>),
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
            vocabulary.pad_to(world::ROWS);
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

    fn new(vocabulary: Vocabulary, encoder: Encoder, drops_first_space: bool) -> Parsed<Self> {
        let controls = Finder::new(&vocabulary, &[Kind::Control, Kind::Unknown])?;
        let tables =
            Arc::new(Tables { vocabulary, controls, encoder, drops_first_space, shares: OnceLock::new() });
        Ok(Self {
            tables,
            bos: None,
            add_bos: false,
            starts_chats: false,
            eos: Arc::default(),
            frames: None,
            guess: None,
        })
    }

    /// Takes BOS from a `tokenizer.json`'s post-processor, and the end of text from its usual names.
    fn framed_by(self, frames: Frames) -> Self {
        let end = ["<|endoftext|>", "<|end_of_text|>", "</s>"].iter().find_map(|name| self.control_id(name));
        let tokenizer = self.with_special_ids(frames.opening(), Some(frames.opening().is_some()), end);
        Self { frames: Some(Arc::new(frames)), ..tokenizer }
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

    /// The same tokenizer, for which `ends` are the tokens that end a text.
    #[must_use]
    pub fn with_ends(&self, ends: impl IntoIterator<Item = u32>) -> Self {
        Self { eos: Arc::default(), ..self.clone() }.with_special_ids(None, None, ends)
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
            bos: bos.filter(usable).or(self.bos),
            add_bos: add_bos.unwrap_or(self.add_bos),
            eos: if eos.is_empty() { self.eos.clone() } else { eos.into() },
            ..self.clone()
        }
    }

    /// Encodes plain text: no BOS, and no control tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// Encodes text, perhaps with BOS and control tokens.
    pub fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        check_len(text)?;
        let mut ids = Vec::new();
        if options.parse_special {
            ids = self.encode_with_controls(text, &[])?;
        } else {
            self.encode_between([None, None], text, &mut ids)?;
        }
        Ok(if options.bos { self.with_bos(ids) } else { ids })
    }

    /// Encodes what a chat template wrote. The names that start at the sorted offsets `literal` are text.
    pub(crate) fn encode_marked(&self, text: &str, literal: &[usize]) -> Result<Vec<u32>> {
        check_len(text)?;
        let ids = self.encode_with_controls(text, literal)?;
        Ok(if self.starts_chats && self.add_bos { self.with_bos(ids) } else { ids })
    }

    fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    fn encode_with_controls(&self, text: &str, literal: &[usize]) -> Result<Vec<u32>> {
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
            Encoder::Scored(bpe) => bpe.encode(text, controls[0].is_some(), ids),
            Encoder::Ranked(bpe) => bpe.encode_between(controls, text, ids),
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
        let is_control = vocabulary.kind(id).is_control();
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

    /// Whether this can be the tokenizer of a model with `vocab_size` rows: the model has every token
    /// but those added later, and at most 1,024 rows, or a sixteenth, of padding.
    pub fn fits(&self, vocab_size: usize) -> bool {
        self.check_fits(vocab_size).is_ok() && vocab_size <= self.vocab_size() + (vocab_size / 16).max(1024)
    }

    fn check_fits(&self, vocab_size: usize) -> Parsed<()> {
        let mut beyond = (vocab_size..self.vocab_size()).map(|id| self.tables.vocabulary.kind(id as u32));
        // A padding or image token is often added to a tokenizer, and not to its model.
        if beyond.any(|kind| matches!(kind, Kind::Normal | Kind::Byte)) {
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

    /// What its file left out and had to be guessed, as a sentence for the user.
    pub fn guess(&self) -> Option<&str> {
        self.guess
    }
}

fn check_len(text: &str) -> Result<()> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Error::Encode("it is longer than 1 GiB".into()));
    }
    Ok(())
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
