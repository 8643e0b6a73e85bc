//! Conversations to prompts, and replies to reasoning and answers.

mod calls;
mod history;
mod jinja;
mod literal;
mod probe;
mod python;
mod reasoning;
mod rwkv;
mod tools;
mod variables;

use std::{
    borrow::Cow,
    hash::{BuildHasher, RandomState},
    sync::{Arc, OnceLock},
};

pub use calls::{
    CallPiece, CallReader, CallSyntax, Frame, Mark, Pairs, Piece, Signature, TextMarks, ValueKind,
    ValueReader,
};
use jinja::Jinja;
pub use reasoning::{ReasoningSplitter, Split};
pub use rwkv::RoleNames;
use serde_json::{Map, Value};
use tools::ToolUse;
pub use tools::{Tool, ToolCall};
use variables::Demands;

use crate::{EncodeOptions, Error, Result, Tokenizer};

/// Shows where a message ends in a template's output. It is a Unicode noncharacter.
const END_OF_TEXT: char = '\u{fdd2}';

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
    /// What an assistant thought before its text. The template decides whether the model sees it again.
    pub reasoning: String,
    /// The calls that follow an assistant's text.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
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

    /// Sets an assistant's [`reasoning`](Self::reasoning).
    #[must_use]
    pub fn with_reasoning(self, reasoning: impl Into<String>) -> Self {
        Self { reasoning: reasoning.into(), ..self }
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
    variables: Arc<Map<String, Value>>,
}

#[derive(Debug)]
enum Style {
    Rwkv(RoleNames),
    Jinja(Box<Jinja>, Box<Probed>),
}

/// What trial renderings show of a template, once it is first asked for.
#[derive(Debug, Default)]
struct Probed {
    tool_use: OnceLock<ToolUse>,
    has_system_turn: OnceLock<bool>,
}

impl ChatTemplate {
    /// RWKV's official template.
    pub fn rwkv(names: RoleNames) -> Self {
        Self::new(Style::Rwkv(names))
    }

    /// A model's own template, rendered as `transformers` renders it.
    pub fn jinja(source: &str) -> Result<Self> {
        Ok(Self::new(Style::Jinja(Box::new(Jinja::new(source)?), Box::default())))
    }

    fn new(style: Style) -> Self {
        Self { style: Arc::new(style), tools: Arc::default(), variables: Arc::default() }
    }

    /// The same template, showing these tools to the model.
    #[must_use]
    pub fn with_tools(&self, tools: &[Tool]) -> Self {
        Self { tools: tools.into(), ..self.clone() }
    }

    /// The same template, with these of its own variables set. Those that hold the conversation are refused.
    pub fn with_variables(&self, variables: Map<String, Value>) -> Result<Self> {
        match variables::RESERVED.iter().find(|&&name| variables.contains_key(name)) {
            Some(name) => Err(Error::Template(format!("the variable `{name}` cannot be set"))),
            None => Ok(Self { variables: variables.into(), ..self.clone() }),
        }
    }

    /// How the model is to write calls.
    pub fn call_syntax(&self) -> CallSyntax {
        self.tool_use().syntax.clone()
    }

    fn has_system_turn(&self) -> bool {
        match &*self.style {
            Style::Rwkv(_) => true,
            Style::Jinja(jinja, probed) => {
                *probed.has_system_turn.get_or_init(|| probe::has_system_turn(jinja))
            }
        }
    }

    fn tool_use(&self) -> &ToolUse {
        static RWKV: OnceLock<ToolUse> = OnceLock::new();
        match &*self.style {
            Style::Rwkv(_) => RWKV.get_or_init(|| ToolUse::plain(CallSyntax::fenced())),
            Style::Jinja(jinja, probed) => probed.tool_use.get_or_init(|| {
                probe::tool_use(jinja).unwrap_or_else(|| ToolUse::plain(CallSyntax::generic()))
            }),
        }
    }

    /// Writes `messages` and opens the assistant's next turn.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message], thinking: Thinking) -> Result<Prompt> {
        let (text, tokens) = self.encode(tokenizer, self.render(tokenizer, messages, Some(thinking))?)?;
        let splitter = match *self.style {
            Style::Rwkv(_) => ReasoningSplitter::after_rwkv_prompt(thinking),
            Style::Jinja(..) => ReasoningSplitter::after_prompt(&text),
        };
        Ok(Prompt { text, tokens, splitter })
    }

    /// Writes `messages` up to the end of the last one's text, for the model to go on in the same turn.
    pub fn continuation(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Prompt> {
        let mut messages = messages.to_vec();
        let last = messages.last_mut().ok_or(Error::Template("there is no message to continue".into()))?;
        let splitter = ReasoningSplitter::within_turn(&last.content);
        last.content.push(END_OF_TEXT);
        let mut rendered = self.render(tokenizer, &messages, None)?;
        let end = rendered.rfind(END_OF_TEXT);
        rendered.truncate(end.ok_or(Error::Template("it does not show the message to continue".into()))?);
        let (text, tokens) = self.encode(tokenizer, rendered)?;
        Ok(Prompt { text, tokens, splitter })
    }

    /// The tokens of `messages` alone, with no turn opened. What they share with a longer conversation's
    /// prompt shows where these messages end in it.
    pub fn history(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.encode(tokenizer, self.render(tokenizer, messages, None)?)?.1)
    }

    /// Whether, without tools, a conversation's text is that of each of its turns, one after another.
    pub fn is_turn_by_turn(&self) -> bool {
        matches!(*self.style, Style::Rwkv(_))
    }

    /// Text that ends the assistant's turn, besides [`Tokenizer::eos`].
    pub fn stop_strings(&self) -> Vec<String> {
        match &*self.style {
            Style::Rwkv(names) => names.stop_strings(),
            Style::Jinja(..) => Vec::new(),
        }
    }

    fn render(&self, tokenizer: &Tokenizer, messages: &[Message], reply: Option<Thinking>) -> Result<String> {
        let involves_tools = !self.tools.is_empty() || messages.iter().any(Message::involves_tools);
        let tool_use = involves_tools.then(|| self.tool_use());
        let mut messages = Cow::Borrowed(messages);
        let jinja = match &*self.style {
            Style::Jinja(jinja, _) => jinja,
            Style::Rwkv(names) => {
                if let Some(tool_use) = tool_use {
                    messages = history::for_template(&messages, tool_use, history::calls_of_rwkv).into();
                }
                if !self.tools.is_empty() {
                    history::add_to_system_turn(messages.to_mut(), &history::offer_to_rwkv(&self.tools));
                }
                return Ok(names.render(&messages, reply));
            }
        };

        // The marks of a call can be control tokens, which a message's text never holds. So calls pass
        // through the template as numbers between placeholders that no message can foresee.
        let placeholder = format!("CALLS{:016x}", RandomState::new().hash_one(()));
        let mut written = Vec::new();
        let mut tools = &*self.tools;
        if let Some(tool_use) = tool_use {
            let write = |calls: &[ToolCall]| {
                written.push(tool_use.syntax.write(calls, |text| literal::mark(tokenizer, text)));
                format!("{placeholder}{}{placeholder}", written.len() - 1)
            };
            messages = history::for_template(&messages, tool_use, write).into();
            if !tool_use.shows_tools && !tools.is_empty() {
                history::add_to_system_turn(messages.to_mut(), &history::offer(tools));
                tools = &[];
            }
        }
        if messages.first().is_some_and(|first| first.role == Role::System) && !self.has_system_turn() {
            messages = history::without_system_turn(&messages).into();
        }
        let mut variables = Map::clone(&self.variables);
        let demands = tool_use.map_or_else(Demands::default, |tool_use| tool_use.demands);
        variables.extend(variables::of(&messages, tools, reply, demands));
        let rendered = jinja.render(tokenizer, variables)?;
        if written.is_empty() {
            return Ok(rendered);
        }
        let parts = rendered.split(&placeholder).enumerate().map(|(index, part)| {
            let calls = part.parse().ok().and_then(|number: usize| written.get(number));
            calls.filter(|_| index % 2 == 1).map_or(part, String::as_str)
        });
        Ok(parts.collect())
    }

    /// The text and the tokens of what [`render`](Self::render) wrote.
    fn encode(&self, tokenizer: &Tokenizer, rendered: String) -> Result<(String, Vec<u32>)> {
        match &*self.style {
            Style::Rwkv(_) => {
                let options = EncodeOptions { bos: tokenizer.adds_bos(), parse_special: false };
                let tokens = tokenizer.encode_with(&rendered, options)?;
                Ok((rendered, tokens))
            }
            Style::Jinja(..) => {
                let (text, literal) = literal::unmark(&rendered);
                let tokens = tokenizer.encode_marked(&text, &literal)?;
                Ok((text, tokens))
            }
        }
    }
}
