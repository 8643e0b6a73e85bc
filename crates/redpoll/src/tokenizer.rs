//! Text to token ids and back.

pub(crate) mod gguf;

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use redpoll_formats::gguf::read_metadata;
use redpoll_text::EncodeOptions;

use crate::{Error, ErrorKind, Result};

/// Turns text into token ids, and ids into bytes. Cheap to clone.
///
/// ```
/// let world = redpoll::Tokenizer::open("world")?;
/// assert_eq!(world.encode("User: hi")?, [24281, 59, 4571]);
/// assert_eq!(world.decode(&[3319, 167, 163]), "🦢");
/// # Ok::<(), redpoll::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tokenizer(pub(crate) redpoll_text::Tokenizer);

impl Tokenizer {
    /// Opens `world` or `bytes`, which are built in, or else a tokenizer file, a folder with one, or a GGUF file.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        Ok(Self(match name.to_str() {
            Some("world") => redpoll_text::Tokenizer::world(),
            Some("bytes") => redpoll_text::Tokenizer::bytes(),
            _ if is_gguf(name) => open_gguf(name)?,
            _ => redpoll_text::Tokenizer::open(name)?,
        }))
    }

    /// Encodes plain text: there is no BOS, and the name of a control token is only its characters.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode(text)?)
    }

    /// Encodes text as a raw prompt is: the name of a control token is that token. With `bos`, the text starts
    /// with BOS if the model expects one.
    pub fn encode_raw(&self, text: &str, bos: bool) -> Result<Vec<u32>> {
        Ok(self.0.encode_with(text, EncodeOptions { bos: bos && self.0.adds_bos(), parse_special: true })?)
    }

    /// The text of a whole sequence, with U+FFFD for invalid bytes. Control tokens have none.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.0.decode(tokens)
    }

    /// The bytes that a token adds to a text. They need not be whole characters.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.token_bytes(token)
    }

    /// The name of a control token, such as `<|im_end|>`.
    pub fn control_name(&self, token: u32) -> Option<&str> {
        self.0.control_name(token)
    }

    /// The token that starts a text.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos()
    }

    /// Every token that ends a text or a turn, the usual one first.
    pub fn eos(&self) -> &[u32] {
        self.0.eos()
    }
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    // Reading a pipe would take its first bytes away.
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"GGUF"
}

fn open_gguf(path: &Path) -> Result<redpoll_text::Tokenizer> {
    let vocabulary = gguf::vocabulary(&read_metadata(path)?)
        .ok_or_else(|| Error::new(ErrorKind::BadFile, format!("{} holds no vocabulary", path.display())))?;
    let tables = redpoll_text::Tokenizer::from_gguf(&vocabulary)?;
    tables.guess().into_iter().for_each(warn);
    Ok(tables)
}

/// Tells the user of a guess about a model's text, which no front end may leave silent.
pub(crate) fn warn(guess: &str) {
    // A closed stream is no reason to fail.
    let _ = writeln!(io::stderr(), "redpoll: warning: {guess}");
}
