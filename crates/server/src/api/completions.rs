//! `/v1/completions`.

use std::{iter, sync::Arc};

use redpoll::{GenerateOptions, Logprobs, Prompt, Request, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    MAX_ALTERNATIVES,
    fields::{Field, Fields},
    generate::{Dialect, MAX_CHOICES, MAX_PROMPT_TOKENS},
    messages::response_format,
    sampling, token_text,
};
use crate::{app::App, error::Result, worker::Delta};

/// In one response, alternatives included. Each takes some hundreds of bytes while it is written.
const MAX_PROMPT_LOGPROBS: usize = 1 << 20;

pub struct Completions {
    tokenizer: Tokenizer,
    echoes: bool,
    alternatives: Option<usize>,
    choices: Vec<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    /// The prompt's text and tokens, if it is to be echoed.
    echo: Option<Arc<(String, Vec<u32>)>>,
    /// Characters of the prompt and of the tokens so far.
    offset: usize,
}

/// A column for each property of the tokens.
#[derive(Default, Serialize)]
struct Table {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl Dialect for Completions {
    const PROMPT: &str = "prompt";
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn parse(fields: &mut Fields, app: &App, n: usize) -> Result<(Self, Vec<Prompt>, GenerateOptions)> {
        let prompts = fields.require("prompt")?.prompts(MAX_CHOICES, Field::prompt)?;
        let options = sampling::options(fields, app, Field::prompt)?;
        let options = response_format(fields, options)?;
        // LangChain sends 1 whatever `n` is. Neither value asks for a selection.
        if let Some(best_of) = fields.take("best_of").filter(|field| field.value != 1 && field.value != n) {
            return Err(best_of.unsupported("only 1, or the value of `n`, is supported"));
        }
        fields.allow_only("suffix", "")?;
        let echoes = fields.read("echo", Field::flag)?.unwrap_or(false);
        let alternatives = fields.read("logprobs", |field| field.count(0..=MAX_ALTERNATIVES))?;
        let options = options.logprobs(alternatives).prompt_logprobs(alternatives.filter(|_| echoes));
        Ok((
            Self { tokenizer: app.tokenizer.clone(), echoes, alternatives, choices: Vec::new() },
            prompts,
            options,
        ))
    }

    fn max_prompt_tokens(&self) -> usize {
        match self.alternatives {
            Some(alternatives) if self.echoes => MAX_PROMPT_LOGPROBS / (1 + alternatives),
            _ => MAX_PROMPT_TOKENS,
        }
    }

    fn add_prompt(&mut self, prompt: &Prompt, request: &Request, n: usize) {
        let mut progress = Progress::default();
        if self.echoes || self.alternatives.is_some() {
            let text = match prompt {
                Prompt::Text(text) => text.clone(),
                _ => self.tokenizer.decode(request.prompt_tokens()),
            };
            progress.offset = text.chars().count();
            progress.echo = self.echoes.then(|| Arc::new((text, request.prompt_tokens().into())));
        }
        self.choices.extend(iter::repeat_n(progress, n));
    }

    fn choice(&mut self, delta: &Delta, _: bool) -> Value {
        let (progress, tokenizer) = (&mut self.choices[delta.index], &self.tokenizer);
        let (echo, mut table) = (progress.echo.take(), self.alternatives.map(|_| Table::default()));
        if let Some(table) = &mut table {
            if let Some((text, tokens)) = echo.as_deref() {
                let logprobs = iter::once(None).chain(delta.prompt_logprobs.iter().map(Some));
                for ((&id, logprobs), offset) in
                    tokens.iter().zip(logprobs).zip(offsets(tokenizer, text, tokens))
                {
                    table.push(tokenizer, id, tokenizer.token_bytes(id), logprobs, offset);
                }
            }
            for token in &delta.scored {
                table.push(tokenizer, token.id, &token.bytes, Some(&token.logprobs), progress.offset);
                progress.offset += characters(&token.bytes);
            }
        }
        let text = [echo.as_deref().map_or("", |(text, _)| text), &delta.text].concat();
        json!({"index": delta.index, "text": text, "logprobs": table, "finish_reason": delta.finish_reason()})
    }
}

impl Table {
    fn push(
        &mut self,
        tokenizer: &Tokenizer,
        id: u32,
        bytes: &[u8],
        logprobs: Option<&Logprobs>,
        offset: usize,
    ) {
        let text = |other| {
            token_text(tokenizer, other, if other == id { bytes } else { tokenizer.token_bytes(other) })
        };
        self.tokens.push(text(id));
        self.text_offset.push(offset);
        self.token_logprobs.push(logprobs.map(|logprobs| logprobs.chosen));
        // As at OpenAI, the token itself is always listed. Of two with the same text, the likelier is.
        self.top_logprobs.push(logprobs.map(|logprobs| {
            let mut top = Map::new();
            for &(id, logprob) in logprobs.top.iter().chain([&(id, logprobs.chosen)]) {
                top.entry(text(id)).or_insert(logprob.into());
            }
            top
        }));
    }
}

/// The characters that start in these bytes of UTF-8.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

/// Where each token of a prompt starts in its text, in characters. The text may lack an added BOS, the
/// names of control tokens, and the space that SentencePiece puts before a word.
fn offsets(tokenizer: &Tokenizer, text: &str, tokens: &[u32]) -> impl Iterator<Item = usize> {
    let (mut rest, mut offset) = (text.as_bytes(), 0);
    tokens.iter().map(move |&id| {
        let bytes = tokenizer.token_bytes(id);
        let spellings =
            [tokenizer.control_name(id).map(str::as_bytes), Some(bytes), bytes.strip_prefix(b" ")];
        let found = spellings.into_iter().flatten().find(|spelling| rest.starts_with(spelling));
        let (start, own) = (offset, rest.split_off(..found.unwrap_or(bytes).len().min(rest.len())));
        offset += characters(own.unwrap_or_default());
        start
    })
}
