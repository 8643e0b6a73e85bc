//! Text to token ids and back.

use std::path::Path;

use crate::Result;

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
    /// Opens `world` or `bytes`, which are built in, or else a tokenizer file or a folder with one.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        Ok(Self(match name.to_str() {
            Some("world") => redpoll_text::Tokenizer::world(),
            Some("bytes") => redpoll_text::Tokenizer::bytes(),
            _ => redpoll_text::Tokenizer::open(name)?,
        }))
    }

    /// Encodes plain text: there is no BOS, and the name of a control token is only its characters.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode(text)?)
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
