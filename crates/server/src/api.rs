//! OpenAI's requests and responses, to and from the library's.

mod body;
mod chat;
mod completions;
mod embeddings;
mod fields;
mod generate;
mod messages;
mod models;
mod sampling;
mod usage;

use redpoll::Tokenizer;

pub use self::{
    chat::Chat,
    completions::Completions,
    embeddings::embed,
    generate::generate,
    models::{describe_model, list_models},
};

/// The most alternatives for a token's log-probability, as at OpenAI.
const MAX_ALTERNATIVES: usize = 20;

/// A token as log-probabilities show it. OpenAI spells out bytes that are not whole characters.
fn token_text(tokenizer: &Tokenizer, id: u32, bytes: &[u8]) -> String {
    match (tokenizer.control_name(id), str::from_utf8(bytes)) {
        (Some(name), _) => name.into(),
        (None, Ok(text)) => text.into(),
        (None, Err(_)) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
