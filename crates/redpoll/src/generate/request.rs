//! Prompts, checked and tokenized.

use std::{borrow::Cow, fmt, iter, sync::Arc};

use redpoll_text::{ReasoningSplitter, Thinking};

use super::{
    Snapshot, guide,
    options::{Negative, check_tokens},
    reply::Reply,
};
use crate::{
    Error, ErrorKind, GenerateOptions, Message, Model, Result, Role, State, language::Language,
    sampler::Sampler,
};

/// A text up to this size is quick to tokenize, so an error about its length gives the exact count.
const ALWAYS_COUNTED_BYTES: usize = 64 << 10;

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
    pub splitter: ReasoningSplitter,
    /// The start of the reply, if the prompt ends within the assistant's turn.
    pub prefill: String,
}

impl Encoded {
    /// The tokens up to its last mark: all that a follow-up is sure to share.
    pub fn shared_tokens(&self) -> &[u32] {
        &self.tokens[..self.marks.iter().copied().max().unwrap_or(0)]
    }
}

impl Prompt {
    pub(crate) fn tokens(&self, model: &Model) -> Result<Vec<u32>> {
        model.language()?;
        let encoded = self.encode(model, &GenerateOptions::default(), "the text");
        Ok(encoded.map_err(|error| error.about(self.field()))?.tokens)
    }

    /// Its name in [`Error::field`].
    fn field(&self) -> &'static str {
        if matches!(self, Self::Messages(_)) { "messages" } else { "prompt" }
    }

    /// Tokenizes the prompt, and checks it against the model. `what` names it in errors.
    fn encode(&self, model: &Model, options: &GenerateOptions, what: &str) -> Result<Encoded> {
        let (language, info) = (model.language()?, model.info());
        let raw = |tokens: Vec<u32>| {
            let marks = vec![tokens.len().saturating_sub(1)];
            Encoded { tokens, marks, splitter: ReasoningSplitter::answer_only(), prefill: String::new() }
        };
        self.refuse_far_too_long(language, info.context, what)?;
        let encoded = match self {
            Self::Tokens(tokens) => raw(tokens.clone()),
            Self::Text(text) => raw(language.encode_raw(text, true)?),
            Self::Messages(messages) if messages.is_empty() => raw(Vec::new()),
            Self::Messages(messages) => encode_messages(language, messages, options)?,
        };
        check_tokens(&format!("{what}'s token"), &encoded.tokens, info.vocab_size)?;
        check_len(what, options.initial_state.as_deref(), encoded.tokens.len(), model)?;
        Ok(encoded)
    }

    /// Refuses, without tokenizing it, a prompt that cannot fit however it is cut.
    fn refuse_far_too_long(&self, language: &Language, context: Option<usize>, what: &str) -> Result<()> {
        let texts = match self {
            Self::Tokens(_) => Vec::new(),
            Self::Text(text) => vec![text],
            // A template may leave out what the assistant said, such as its reasoning.
            Self::Messages(messages) => messages
                .iter()
                .filter(|turn| turn.role != Role::Assistant)
                .map(|turn| &turn.content)
                .collect(),
        };
        let bytes: usize = texts.iter().map(|text| text.len()).sum();
        let Some(context) = context.filter(|&context| bytes > context.max(ALWAYS_COUNTED_BYTES)) else {
            return Ok(());
        };
        let fewest: usize = texts.iter().map(|text| language.tokenizer.0.fewest_tokens(text)).sum();
        if fewest > context {
            let why = format!("{what} has at least {fewest} tokens, but the model's context holds {context}");
            return Err(Error::new(ErrorKind::ContextFull, why));
        }
        Ok(())
    }
}

impl Negative {
    fn beside(&self, prompt: &Prompt) -> Cow<'_, Prompt> {
        match (self, prompt) {
            (Self::Prompt(negative), _) => Cow::Borrowed(negative),
            (Self::Text(text), Prompt::Messages(messages)) => {
                let mut turns = messages[..system_len(messages)].to_vec();
                turns.push(Message::user(text));
                Cow::Owned(turns.into())
            }
            (Self::Text(text), _) => Cow::Owned(text.as_str().into()),
        }
    }
}

fn system_len(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}

fn encode_messages(
    language: &Language,
    mut messages: &[Message],
    options: &GenerateOptions,
) -> Result<Encoded> {
    if messages.iter().any(|turn| turn.role != Role::Assistant && !turn.tool_calls.is_empty()) {
        return Err(Error::invalid("only an assistant's message can have tool calls"));
    }
    if messages.iter().any(|turn| turn.role == Role::Tool && turn.tool_call_id.is_none()) {
        return Err(Error::invalid("a tool's message needs the id of the call that it answers"));
    }
    let mut prefill = "";
    if options.continue_final_message == Some(true)
        && let [earlier @ .., last] = messages
        && last.role == Role::Assistant
    {
        prefill = &last.content;
        if prefill.is_empty() {
            messages = earlier;
        }
    }
    let tokenizer = &language.tokenizer.0;
    let template =
        language.template()?.with_tools(options.offered_tools()).with_variables(options.variables()?)?;
    let prompt = match prefill {
        "" => template.prompt(tokenizer, messages, options.thinking_mode())?,
        _ => template.continuation(tokenizer, messages)?,
    };
    // Other conversations share the system turn, an edit shares all but the last message, and a
    // follow-up shares every message.
    let counts = [system_len(messages), messages.len().saturating_sub(1), messages.len()];
    let marks = counts.into_iter().filter_map(|count| {
        let history = template.history(tokenizer, &messages[..count]).ok()?;
        let shared = history.iter().zip(&prompt.tokens).take_while(|(a, b)| a == b).count();
        Some(shared.min(prompt.tokens.len().saturating_sub(1)))
    });
    Ok(Encoded {
        marks: marks.collect(),
        tokens: prompt.tokens,
        splitter: prompt.splitter,
        prefill: prefill.into(),
    })
}

/// Checks the options that say how messages are written.
fn check_chat_options(prompt: &Prompt, language: &Language, options: &GenerateOptions) -> Result<()> {
    let refuse = |why: &str, field| Err(Error::invalid(why).about(field));
    let variables = options.variables()?;
    let continues = options.continue_final_message == Some(true);
    let Prompt::Messages(messages) = prompt else {
        return if options.thinking_mode() == Thinking::On {
            refuse("thinking needs messages, not a raw prompt", "thinking")
        } else if !options.tools.is_empty() {
            refuse("tools need messages, not a raw prompt", "tools")
        } else {
            Ok(())
        };
    };
    let is_open = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    if continues && !messages.last().is_some_and(is_open) {
        return refuse("the last message must be the assistant's, with no calls", "continue_final_message");
    }
    match language.template().map(|template| template.with_variables(variables)) {
        Ok(Err(error)) => Err(Error::from(error).about("template_variables")),
        _ => Ok(()),
    }
}

fn check_len(what: &str, origin: Option<&State>, own_len: usize, model: &Model) -> Result<()> {
    let len = own_len + origin.map_or(0, State::position);
    match model.info().context {
        _ if own_len == 0 => Err(Error::invalid(format!("{what} is empty"))),
        Some(context) if len > context => Err(Error::new(
            ErrorKind::ContextFull,
            format!("{what} has {len} tokens, but the model's context holds {context}"),
        )),
        _ => Ok(()),
    }
}

/// A prompt and its settings, ready for a [`Scheduler`](crate::Scheduler).
///
/// Making one does the checking, tokenizing and compiling of schemas, so a server can keep that off the
/// scheduler's thread.
pub struct Request {
    pub(super) model: Model,
    pub(crate) prompt: Encoded,
    pub(super) guidance: Option<(f32, Encoded)>,
    pub(super) sampler: Sampler,
    pub(super) reply: Reply,
    /// The state before the prompt, if not the model's initial one.
    pub(super) origin: Option<Arc<State>>,
    /// A state to go on from, and the first tokens of the prompt, which it has read.
    pub(super) start: Option<Arc<Snapshot>>,
    /// Return the states at the prompt's last mark and at the end.
    pub(super) keeps_snapshots: bool,
}

impl Request {
    /// Fails if an option is out of range, a schema cannot be enforced, or the prompt is empty or longer
    /// than the model's context. [`Error::field`] says which.
    pub fn new(model: &Model, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Self> {
        model.check_generates()?;
        let (prompt, language) = (prompt.into(), model.language()?);
        let is_chat = matches!(prompt, Prompt::Messages(_));
        options.check(model.info().vocab_size)?;
        check_chat_options(&prompt, language, options)?;
        if options.initial_state.as_ref().is_some_and(|state| !state.model.is(model)) {
            return Err(Error::invalid("the state belongs to another model").about("initial_state"));
        }
        guide::check_tools(options)?;
        let encoded =
            prompt.encode(model, options, "the prompt").map_err(|error| error.about(prompt.field()))?;
        let guidance = match options.steering()? {
            Some((scale, negative)) => {
                let mut negative = negative.beside(&prompt);
                // Both prompts are followed by the same reply, and so by its start.
                if let (false, Prompt::Messages(turns)) = (encoded.prefill.is_empty(), negative.to_mut())
                    && turns.last().is_some_and(|last| last.role != Role::Assistant)
                {
                    turns.push(Message::assistant(&encoded.prefill));
                }
                let negative = negative.encode(model, options, "the negative prompt");
                Some((scale, negative.map_err(|error| error.about("negative_prompt"))?))
            }
            _ => None,
        };
        let mut sampler = options.sampler(model, language, is_chat)?;
        Ok(Self {
            model: model.clone(),
            reply: Reply::new(language, options, &encoded, is_chat, *sampler.random())?,
            sampler,
            prompt: encoded,
            guidance,
            origin: options.initial_state.clone(),
            start: None,
            keeps_snapshots: false,
        })
    }

    /// `count` requests like this one, which is the first. The others have random streams of their own,
    /// which its seed decides. Submitted together, they read the prompt once.
    pub fn choices(self, count: usize) -> Vec<Self> {
        let others: Vec<_> = (1..count as u64).map(|index| self.branch(index)).collect();
        iter::once(self).chain(others).take(count).collect()
    }

    fn branch(&self, label: u64) -> Self {
        let mut sampler = self.sampler.clone();
        *sampler.random() = sampler.random().branch(label);
        Self {
            model: self.model.clone(),
            prompt: self.prompt.clone(),
            guidance: self.guidance.clone(),
            sampler,
            reply: self.reply.branch(label),
            origin: self.origin.clone(),
            start: self.start.clone(),
            keeps_snapshots: self.keeps_snapshots,
        }
    }

    /// Puts `tokens` in place of the prompt's first `len`.
    pub(crate) fn replace_start(&mut self, len: usize, tokens: &[u32]) {
        let Encoded { tokens: prompt, marks, .. } = &mut self.prompt;
        *prompt = [tokens, &prompt[len..]].concat();
        marks.retain(|&mark| mark > len);
        marks.iter_mut().for_each(|mark| *mark += tokens.len() - len);
        self.reply.completion.prompt_tokens = prompt.len();
        if self.reply.prompt_alternatives.is_some() {
            self.reply.completion.scored_prompt = prompt[1..].into();
        }
    }

    /// Makes it a conversation's request.
    pub(crate) fn go_on_from(&mut self, start: Option<Arc<Snapshot>>) -> Result<()> {
        if self.origin.is_some() {
            return Err(
                Error::invalid("a conversation takes its initial state from `after`").about("initial_state")
            );
        }
        self.origin = start.as_ref().and_then(|start| start.origin.clone());
        check_len("the prompt", self.origin.as_deref(), self.prompt.tokens.len(), &self.model)?;
        self.start = start.filter(|_| self.reply.prompt_alternatives.is_none());
        self.keeps_snapshots = true;
        Ok(())
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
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
