//! Prompts, checked and tokenized.

use std::{fmt, sync::Arc};

use redpoll_text::{ReasoningSplitter, Thinking};

use super::{Snapshot, options::check_tokens, reply::Reply};
use crate::{Error, ErrorKind, GenerateOptions, Message, Model, Result, Role, sampler::Sampler};

/// What the model continues.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// Raw text. It gets BOS if the model expects that, and names such as `<|im_end|>` in it are
    /// control tokens. Strings convert to this.
    Text(String),
    /// A conversation, which the model's chat template opens for a reply. A [`Message`] or a list of
    /// them converts to this.
    Messages(Vec<Message>),
    /// Exactly these token ids.
    Tokens(Vec<u32>),
}

macro_rules! conversions {
    ($($source:ty => |$value:ident| $prompt:expr,)+) => {$(
        impl From<$source> for Prompt {
            fn from($value: $source) -> Self {
                $prompt
            }
        }
    )+};
}

conversions! {
    &str => |text| Self::Text(text.into()),
    String => |text| Self::Text(text),
    Message => |message| Self::Messages(vec![message]),
    Vec<Message> => |messages| Self::Messages(messages),
    Vec<u32> => |tokens| Self::Tokens(tokens),
}

/// A prompt as the model reads it.
#[derive(Clone, Debug)]
pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    /// The lengths of prefixes that later prompts are likely to share.
    pub marks: Vec<usize>,
    splitter: ReasoningSplitter,
}

impl Encoded {
    /// The tokens up to its last mark: all that a follow-up is sure to share.
    pub fn shared_tokens(&self) -> &[u32] {
        &self.tokens[..self.marks.iter().copied().max().unwrap_or(0)]
    }
}

impl Prompt {
    pub(crate) fn tokens(&self, model: &Model) -> Result<Vec<u32>> {
        Ok(self.encode(model, Thinking::Unspecified, "the text")?.tokens)
    }

    /// Tokenizes the prompt, and checks it against the model. `what` names it in errors.
    fn encode(&self, model: &Model, thinking: Thinking, what: &str) -> Result<Encoded> {
        let (language, info) = (model.language()?, model.info());
        let tokenizer = &language.tokenizer.0;
        let raw = |tokens: Vec<u32>| {
            let marks = vec![tokens.len().saturating_sub(1)];
            Encoded { tokens, marks, splitter: ReasoningSplitter::answer_only() }
        };
        let encoded = match self {
            Self::Tokens(tokens) => raw(tokens.clone()),
            Self::Text(text) => raw(language.encode_raw(text, true)?),
            Self::Messages(messages) if messages.is_empty() => raw(Vec::new()),
            Self::Messages(messages) => {
                let template = language.template()?;
                let prompt = template.prompt(tokenizer, messages, thinking)?;
                // Other conversations share the system turn, an edit shares all but the last message,
                // and a follow-up shares every message.
                let system = messages.iter().take_while(|message| message.role == Role::System).count();
                let marks = [system, messages.len() - 1, messages.len()].into_iter().filter_map(|count| {
                    let history = template.history(tokenizer, &messages[..count]).ok()?;
                    let shared = history.iter().zip(&prompt.tokens).take_while(|(a, b)| a == b).count();
                    Some(shared.min(prompt.tokens.len().saturating_sub(1)))
                });
                Encoded { marks: marks.collect(), tokens: prompt.tokens, splitter: prompt.splitter }
            }
        };
        check_tokens(&format!("{what}'s token"), &encoded.tokens, info.vocab_size)?;
        check_len(what, encoded.tokens.len(), model)?;
        Ok(encoded)
    }
}

fn check_len(what: &str, len: usize, model: &Model) -> Result<()> {
    match model.info().context {
        _ if len == 0 => Err(Error::invalid(format!("{what} is empty"))),
        Some(context) if len > context => Err(Error::new(
            ErrorKind::ContextFull,
            format!("{what} has {len} tokens, but the model's context holds {context}"),
        )),
        _ => Ok(()),
    }
}

/// A prompt and its settings, ready for a [`Scheduler`](crate::Scheduler).
///
/// Making one does the checking and tokenizing, so a server can keep that off the scheduler's thread.
pub struct Request {
    pub(super) model: Model,
    pub(crate) prompt: Encoded,
    pub(super) guidance: Option<(f32, Encoded)>,
    pub(super) sampler: Sampler,
    pub(super) reply: Reply,
    /// A state to go on from, and the first tokens of the prompt, which it has read.
    pub(super) start: Option<Arc<Snapshot>>,
    /// Return the states at the prompt's last mark and at the end.
    pub(super) keeps_snapshots: bool,
}

impl Request {
    /// Fails if an option is out of range, or the prompt is empty or longer than the model's context.
    pub fn new(model: &Model, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Self> {
        let (prompt, language, thinking) = (prompt.into(), model.language()?, options.thinking_mode());
        let is_chat = matches!(prompt, Prompt::Messages(_));
        options.check(model.info().vocab_size)?;
        if !is_chat && thinking == Thinking::On {
            return Err(Error::invalid("thinking needs messages, not a raw prompt"));
        }
        let prompt = prompt.encode(model, thinking, "the prompt")?;
        let guidance = match &options.guidance {
            Some((scale, negative)) if *scale != 1.0 => {
                Some((*scale, negative.encode(model, thinking, "the negative prompt")?))
            }
            _ => None,
        };
        Ok(Self {
            model: model.clone(),
            sampler: options.sampler(model.info(), language, is_chat)?,
            reply: Reply::new(language, options, prompt.splitter.clone(), &prompt.tokens, is_chat)?,
            prompt,
            guidance,
            start: None,
            keeps_snapshots: false,
        })
    }

    /// Makes it a conversation's request.
    pub(crate) fn go_on_from(&mut self, start: Option<Arc<Snapshot>>) -> Result<()> {
        let before = start.as_ref().map_or(0, |start| start.state.position() - start.tokens.len());
        check_len("the prompt", before + self.prompt.tokens.len(), &self.model)?;
        (self.start, self.keeps_snapshots) = (start, true);
        Ok(())
    }

    /// The tokens that the model will read.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt.tokens
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("prompt_tokens", &self.prompt.tokens.len()).finish_non_exhaustive()
    }
}
