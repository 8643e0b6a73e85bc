//! Conversations to prompts, and replies to reasoning and answers.

mod jinja;
mod literal;
mod python;
mod reasoning;
mod rwkv;

use std::sync::Arc;

use jinja::Jinja;
pub use reasoning::{ReasoningSplitter, Split};
pub use rwkv::RoleNames;

use crate::{EncodeOptions, Result, Tokenizer};

/// Who speaks in a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole conversation.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
}

impl Role {
    /// The role whose [`as_str`](Self::as_str) is `name`.
    pub fn named(name: &str) -> Option<Self> {
        [Self::System, Self::User, Self::Assistant].into_iter().find(|role| role.as_str() == name)
    }

    /// The role's name in chat templates and OpenAI's API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
        }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say. It is always text: a control token's name in it is not that token.
    pub content: String,
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }

    /// A system turn.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// An earlier answer, without its reasoning.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }
}

/// Whether the model reasons before it answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Thinking {
    /// The model or its template decides.
    #[default]
    Unspecified,
    /// The prompt opens the reasoning.
    On,
    /// The prompt asks for a direct answer.
    Off,
}

/// A conversation made ready for the model's reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// For display. Encoding it again would turn names typed in messages into control tokens.
    pub text: String,
    /// What the model reads, with BOS if it needs one.
    pub tokens: Vec<u32>,
    /// Sorts the reply to this prompt into reasoning and answer.
    pub splitter: ReasoningSplitter,
}

/// How a model expects a conversation to be written. Cheap to clone.
#[derive(Clone, Debug)]
pub struct ChatTemplate(Arc<Style>);

#[derive(Debug)]
enum Style {
    Rwkv(RoleNames),
    Jinja(Box<Jinja>),
}

impl ChatTemplate {
    /// RWKV's official template.
    pub fn rwkv(names: RoleNames) -> Self {
        Self(Arc::new(Style::Rwkv(names)))
    }

    /// A model's own template, rendered as `transformers` renders it.
    pub fn jinja(source: &str) -> Result<Self> {
        Ok(Self(Arc::new(Style::Jinja(Box::new(Jinja::new(source)?)))))
    }

    /// Writes `messages` and opens the assistant's next turn.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message], thinking: Thinking) -> Result<Prompt> {
        let (text, tokens) = self.render(tokenizer, messages, Some(thinking))?;
        let splitter = match *self.0 {
            Style::Rwkv(_) => ReasoningSplitter::after_rwkv_prompt(thinking),
            Style::Jinja(_) => ReasoningSplitter::after_prompt(&text),
        };
        Ok(Prompt { text, tokens, splitter })
    }

    /// The tokens of `messages` alone, with no turn opened. What they share with a longer conversation's
    /// prompt shows where these messages end in it.
    pub fn history(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.render(tokenizer, messages, None)?.1)
    }

    /// Text that ends the assistant's turn, besides [`Tokenizer::eos`].
    pub fn stop_strings(&self) -> Vec<String> {
        match &*self.0 {
            Style::Rwkv(names) => names.stop_strings(),
            Style::Jinja(_) => Vec::new(),
        }
    }

    fn render(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        reply: Option<Thinking>,
    ) -> Result<(String, Vec<u32>)> {
        match &*self.0 {
            Style::Rwkv(names) => {
                let text = names.render(messages, reply);
                let options = EncodeOptions { bos: tokenizer.adds_bos(), parse_special: false };
                let tokens = tokenizer.encode_with(&text, options)?;
                Ok((text, tokens))
            }
            Style::Jinja(jinja) => {
                let (text, literal) = literal::unmark(&jinja.render(tokenizer, messages, reply)?);
                let tokens = tokenizer.encode_marked(&text, &literal)?;
                Ok((text, tokens))
            }
        }
    }
}
