//! `/tokenize` and `/detokenize`, with the fields of both llama.cpp and vLLM.

use axum::response::Response;
use serde::{Deserialize, Serialize};

use super::{held, json_response, logprobs::token_text, to_json};
use crate::{
    error::{ApiError, Result},
    incoming::{Incoming, TokenId},
};

/// The memory that a token takes as JSON, without its text and with it.
const ID_COST: usize = 24;
const PIECE_COST: usize = 160;

#[derive(Deserialize)]
struct Text {
    #[serde(alias = "prompt")]
    content: String,
    #[serde(default, alias = "add_special_tokens")]
    add_special: bool,
    parse_special: Option<bool>,
    #[serde(default)]
    with_pieces: bool,
}

#[derive(Serialize)]
struct Tokens<T> {
    tokens: Vec<T>,
    count: usize,
    max_model_len: Option<usize>,
}

#[derive(Serialize)]
struct Piece<T> {
    id: u32,
    piece: T,
}

pub async fn tokenize(incoming: Incoming) -> Result<Response> {
    let json = incoming.prepare(|mut fields, mut context| {
        let request: Text = fields.take()?;
        fields.finish()?;
        let tokenizer = context.tokenizer()?.clone();
        let encode = |text: &str| {
            let mut ids = Vec::from_iter(tokenizer.bos().filter(|_| request.add_special));
            ids.extend(match request.parse_special {
                Some(false) => tokenizer.encode(text)?,
                _ => redpoll::compat::encode_with_controls(&tokenizer, text)?,
            });
            Ok(ids)
        };
        let ids = encode(&request.content).map_err(|error| ApiError::about("content", error))?;

        let count = ids.len();
        let max_model_len = context.served.model.info().context;
        context.app.hold_reply(
            &mut context.memory,
            count * if request.with_pieces { PIECE_COST } else { ID_COST },
        )?;
        let json = if request.with_pieces {
            let piece = |id| Piece { id, piece: token_text(&tokenizer, id, tokenizer.token_bytes(id)) };
            to_json(&Tokens { tokens: ids.into_iter().map(piece).collect(), count, max_model_len })
        } else {
            to_json(&Tokens { tokens: ids, count, max_model_len })
        };
        held(json, context.memory)
    });
    Ok(json_response(json.await?))
}

#[derive(Serialize)]
struct Decoded<'a> {
    content: &'a str,
    prompt: &'a str,
}

pub async fn detokenize(incoming: Incoming) -> Result<Response> {
    let json = incoming.prepare(|mut fields, mut context| {
        let ids: Vec<_> = fields.require::<Vec<TokenId>>("tokens")?.into_iter().map(|id| id.0).collect();
        fields.finish()?;
        let vocab_size = context.served.model.info().vocab_size;
        if let Some(index) = ids.iter().position(|&id| id as usize >= vocab_size) {
            let problem = format!("is outside the vocabulary of {vocab_size}");
            return Err(ApiError::invalid(&format!("tokens[{index}]"), problem));
        }
        let tokenizer = context.tokenizer()?.clone();
        // The text is written twice, and escaping can make a byte six.
        let bytes: usize = ids.iter().map(|&id| tokenizer.token_bytes(id).len()).sum();
        context.app.hold_reply(&mut context.memory, 16 * bytes)?;
        let text = tokenizer.decode(&ids);
        held(to_json(&Decoded { content: &text, prompt: &text }), context.memory)
    });
    Ok(json_response(json.await?))
}
