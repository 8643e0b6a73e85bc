//! Log-probabilities, as OpenAI's chat and Ollama list them.

use std::borrow::Cow;

use redpoll::Tokenizer;
use serde::{Deserialize, Serialize};

use crate::{
    error::{ApiError, Result},
    generation::ScoredToken,
    incoming::{Count, Fields},
};

/// The most alternatives for a token's log-probability, as at OpenAI.
pub const MAX_ALTERNATIVES: usize = 20;

/// How many alternatives a request wants, if it wants log-probabilities.
pub fn wanted(fields: &mut Fields) -> Result<Option<usize>> {
    #[derive(Deserialize)]
    struct Wish {
        #[serde(default)]
        logprobs: bool,
        top_logprobs: Option<Count>,
    }
    let wish: Wish = fields.take()?;
    let alternatives = wish.top_logprobs.unwrap_or(Count(0)).within("top_logprobs", 0..=MAX_ALTERNATIVES)?;
    if alternatives > 0 && !wish.logprobs {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok(wish.logprobs.then_some(alternatives))
}

#[derive(Serialize)]
pub struct Entry<'a> {
    token: Cow<'a, str>,
    id: u32,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

pub fn entries<'a>(tokenizer: &'a Tokenizer, tokens: &'a [ScoredToken]) -> Vec<Entry<'a>> {
    let with_alternatives = |token: &'a ScoredToken| {
        let entry = |id, logprob| {
            let bytes = if id == token.id { &token.bytes } else { tokenizer.token_bytes(id) };
            Entry { token: token_text(tokenizer, id, bytes), id, logprob, bytes, top_logprobs: None }
        };
        let top = token.logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        Entry { top_logprobs: Some(top), ..entry(token.id, token.logprobs.chosen) }
    };
    tokens.iter().map(with_alternatives).collect()
}

/// A token as log-probabilities show it. OpenAI spells out bytes that are not whole characters.
pub fn token_text<'a>(tokenizer: &'a Tokenizer, id: u32, bytes: &'a [u8]) -> Cow<'a, str> {
    match (tokenizer.control_name(id), str::from_utf8(bytes)) {
        (Some(name), _) => name.into(),
        (None, Ok(text)) => text.into(),
        (None, Err(_)) => {
            bytes.iter().fold(String::from("bytes:"), |text, byte| format!("{text}\\x{byte:02x}")).into()
        }
    }
}
