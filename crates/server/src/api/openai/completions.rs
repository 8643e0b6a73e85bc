//! `/v1/completions`.

use std::{iter, sync::Arc};

use redpoll::{FinishReason, Logprobs, Prompt, Request, Tokenizer};
use serde::{Deserialize, Serialize, Serializer};

use super::{
    envelope::{Envelope, ResponseFormat},
    prompts,
};
use crate::{
    api::{
        events::Events,
        logprobs::{MAX_ALTERNATIVES, token_text},
        reply::{Dialect, MAX_PROMPT_TOKENS, Order},
        sampling, tools,
    },
    error::{ApiError, Result},
    generation::{Delta, Usage},
    incoming::{Context, Count, Fields},
};

/// In one response, alternatives included. Each takes some hundreds of bytes while it is written.
const MAX_PROMPT_LOGPROBS: usize = 1 << 20;

#[derive(Deserialize)]
struct Settings {
    response_format: Option<ResponseFormat>,
    best_of: Option<Count>,
    #[serde(default)]
    echo: bool,
    logprobs: Option<Count>,
}

pub struct Completions {
    envelope: Envelope,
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

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Table>,
    finish_reason: Option<&'static str>,
}

/// A column for each property of the tokens.
#[derive(Default, Serialize)]
struct Table {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Alternatives>>,
    text_offset: Vec<usize>,
}

/// An object of texts and their log-probabilities. Evaluators compare these with `token_logprobs` for
/// equality, so they must be written as `f32` too, which a JSON value would not do.
struct Alternatives(Vec<(String, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}

impl Dialect for Completions {
    const PROMPT: &str = "prompt";

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Order)> {
        let envelope = Envelope::read(fields, context, "cmpl", ["text_completion"; 2])?;
        let prompts = prompts(fields, "prompt")?;
        let settings: Settings = fields.take()?;
        // LangChain sends 1 whatever `n` is. Neither value asks for a selection.
        if settings.best_of.is_some_and(|best_of| best_of.0 != 1 && best_of.0 != envelope.n) {
            return Err(ApiError::unsupported("best_of", "only 1, or the value of `n`, is supported"));
        }
        fields.allow_off(&["suffix"])?;
        let alternatives =
            settings.logprobs.map(|count| count.within("logprobs", 0..=MAX_ALTERNATIVES)).transpose()?;
        let options = sampling::raw_options::<Self>(fields, context)?
            .logprobs(alternatives)
            .prompt_logprobs(alternatives.filter(|_| settings.echo));
        let options = tools::constrain(options, settings.response_format.map(|format| format.0));

        let order = Order { prompts, options, n: envelope.n, is_streamed: envelope.is_streamed };
        let tokenizer = context.tokenizer()?.clone();
        Ok((Self { envelope, tokenizer, echoes: settings.echo, alternatives, choices: Vec::new() }, order))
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

    fn echoed_bytes(&self) -> usize {
        self.choices.iter().filter_map(|choice| choice.echo.as_deref()).map(|(text, _)| text.len()).sum()
    }

    fn write(&mut self, delta: Delta, usage: &Usage, events: &mut Events) {
        let choice = self.choice(delta);
        self.envelope.write(choice, usage, events);
    }

    fn write_end(&mut self, usage: &Usage, events: &mut Events) {
        self.envelope.write_end(usage, events);
    }

    fn write_error(&mut self, error: &ApiError, events: &mut Events) {
        Envelope::write_error(error, events);
    }

    fn whole(mut self, deltas: Vec<Delta>, usage: &Usage) -> String {
        let choices: Vec<_> = deltas.into_iter().map(|delta| self.choice(delta)).collect();
        self.envelope.whole(&choices, usage)
    }
}

impl Completions {
    fn choice(&mut self, delta: Delta) -> Choice {
        let tokenizer = &self.tokenizer;
        let progress = &mut self.choices[delta.index];
        let echo = progress.echo.take();
        let mut table = self.alternatives.map(|_| Table::default());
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
        let finish_reason = delta.finish_reason().map(FinishReason::as_str);
        Choice { index: delta.index, text, logprobs: table, finish_reason }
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
                .into_owned()
        };
        self.tokens.push(text(id));
        self.text_offset.push(offset);
        self.token_logprobs.push(logprobs.map(|logprobs| logprobs.chosen));
        // As at OpenAI, the token itself is always listed. Of two with the same text, the likelier is.
        self.top_logprobs.push(logprobs.map(|logprobs| {
            let mut top = Vec::<(String, f32)>::new();
            for &(id, logprob) in logprobs.top.iter().chain([&(id, logprobs.chosen)]) {
                let text = text(id);
                if top.iter().all(|(listed, _)| *listed != text) {
                    top.push((text, logprob));
                }
            }
            Alternatives(top)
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
