//! Conversations to prompts, and replies to reasoning and answers.

mod jinja;
mod literal;
mod probe;
mod python;
mod reasoning;
mod rwkv;
mod tools;

use std::sync::{Arc, OnceLock};

use jinja::Jinja;
pub use reasoning::{ReasoningSplitter, Split};
pub use rwkv::RoleNames;
pub use tools::{CallSyntax, Repetition, Tool, ToolCall};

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
    /// The result of a [`ToolCall`].
    Tool,
}

impl Role {
    /// The role whose [`as_str`](Self::as_str) is `name`.
    pub fn named(name: &str) -> Option<Self> {
        [Self::System, Self::User, Self::Assistant, Self::Tool].into_iter().find(|role| role.as_str() == name)
    }

    /// The role's name in chat templates and OpenAI's API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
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
    /// The calls that follow an assistant's text.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), tool_calls: Vec::new(), tool_call_id: None }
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

    /// The result of the call with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    /// Adds calls to an assistant's turn.
    #[must_use]
    pub fn with_tool_calls(mut self, calls: impl IntoIterator<Item = ToolCall>) -> Self {
        self.tool_calls.extend(calls);
        self
    }

    /// Whether it is a call or a result.
    pub(crate) fn involves_tools(&self) -> bool {
        self.role == Role::Tool || !self.tool_calls.is_empty()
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
pub struct ChatTemplate {
    style: Arc<Style>,
    tools: Arc<[Tool]>,
}

#[derive(Debug)]
enum Style {
    Rwkv(RoleNames),
    Jinja(Box<Jinja>, Probed),
}

/// What trial renderings show of a template, once it is first asked for.
#[derive(Debug, Default)]
struct Probed {
    /// Its own way to write calls, if it has one.
    call_syntax: OnceLock<Option<CallSyntax>>,
    has_system_turn: OnceLock<bool>,
}

impl ChatTemplate {
    /// RWKV's official template.
    pub fn rwkv(names: RoleNames) -> Self {
        Self::new(Style::Rwkv(names))
    }

    /// A model's own template, rendered as `transformers` renders it.
    pub fn jinja(source: &str) -> Result<Self> {
        Ok(Self::new(Style::Jinja(Box::new(Jinja::new(source)?), Probed::default())))
    }

    fn new(style: Style) -> Self {
        Self { style: Arc::new(style), tools: Arc::default() }
    }

    /// The same template, showing these tools to the model.
    #[must_use]
    pub fn with_tools(&self, tools: &[Tool]) -> Self {
        Self { style: self.style.clone(), tools: tools.into() }
    }

    /// How the model is to write calls.
    pub fn call_syntax(&self) -> CallSyntax {
        self.own_call_syntax().cloned().unwrap_or_else(CallSyntax::plain)
    }

    fn has_system_turn(&self) -> bool {
        match &*self.style {
            Style::Rwkv(_) => true,
            Style::Jinja(jinja, probed) => {
                *probed.has_system_turn.get_or_init(|| probe::has_system_turn(jinja))
            }
        }
    }

    fn own_call_syntax(&self) -> Option<&CallSyntax> {
        match &*self.style {
            Style::Rwkv(_) => None,
            Style::Jinja(jinja, probed) => {
                probed.call_syntax.get_or_init(|| probe::call_syntax(jinja)).as_ref()
            }
        }
    }

    /// Writes `messages` and opens the assistant's next turn.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message], thinking: Thinking) -> Result<Prompt> {
        let (text, tokens) = self.render(tokenizer, messages, Some(thinking))?;
        let splitter = match *self.style {
            Style::Rwkv(_) => ReasoningSplitter::after_rwkv_prompt(thinking),
            Style::Jinja(..) => ReasoningSplitter::after_prompt(&text),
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
        match &*self.style {
            Style::Rwkv(names) => names.stop_strings(),
            Style::Jinja(..) => Vec::new(),
        }
    }

    fn render(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        reply: Option<Thinking>,
    ) -> Result<(String, Vec<u32>)> {
        let involves_tools = !self.tools.is_empty() || messages.iter().any(Message::involves_tools);
        let plain = (involves_tools && self.own_call_syntax().is_none())
            .then(|| tools::in_plain_form(messages, &self.tools, self.has_system_turn()));
        let (messages, tools) = plain.as_ref().map_or((messages, &*self.tools), |plain| (plain, &[]));
        match &*self.style {
            Style::Rwkv(names) => {
                let text = names.render(messages, reply);
                let options = EncodeOptions { bos: tokenizer.adds_bos(), parse_special: false };
                let tokens = tokenizer.encode_with(&text, options)?;
                Ok((text, tokens))
            }
            Style::Jinja(jinja, _) => {
                let (text, literal) = literal::unmark(&jinja.render(tokenizer, messages, tools, reply)?);
                let tokens = tokenizer.encode_marked(&text, &literal)?;
                Ok((text, tokens))
            }
        }
    }
}
