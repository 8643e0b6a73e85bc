//! Tools, calls to them, and the plain form that they take where a template has none of its own.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Value, json};

use super::{Message, Role};

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tool {
    /// 1 to 128 ASCII letters, digits and `_-.:`.
    pub name: String,
    /// What it does, for the model to read. It may be empty.
    pub description: String,
    /// The JSON Schema of the object that holds its arguments, as text.
    pub parameters: String,
    /// Whether a schema that cannot be enforced in full fails the request. If not, the keywords that
    /// cannot be enforced are left to the model.
    pub strict: bool,
}

impl Tool {
    /// A [strict](Self::strict) tool. With empty `parameters`, it takes no arguments.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: impl Into<String>,
    ) -> Self {
        let parameters = or_else(parameters.into(), r#"{"type":"object","properties":{}}"#);
        Self { name: name.into(), description: description.into(), parameters, strict: true }
    }

    /// Sets [`strict`](Self::strict).
    #[must_use]
    pub fn with_strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    pub(super) fn to_json(&self) -> Value {
        json!({"name": self.name, "description": self.description, "parameters": parsed(&self.parameters)})
    }
}

/// The model's request to run a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ToolCall {
    /// What the [result](Message::tool) refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl ToolCall {
    /// A call, for a conversation's history. Empty `arguments` are `{}`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: or_else(arguments.into(), "{}") }
    }

    /// `id` if it is nine letters and digits, and otherwise nine that depend on it alone.
    pub(super) fn short_id(id: &str) -> String {
        if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return id.into();
        }
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(id);
        format!("{:09x}", hash >> 28)
    }

    pub(super) fn to_json(&self) -> Value {
        json!({"name": self.name, "arguments": parsed(&self.arguments)})
    }
}

fn or_else(text: String, default: &str) -> String {
    if text.trim().is_empty() { default.into() } else { text }
}

/// A history may hold a call that was cut short, which is shown as the string that it is.
fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// How a model writes calls: each is `{"name": …, KEY: {…}}`, after `opener` and before `closer`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSyntax {
    /// Such as `<tool_call>`. It may be empty.
    pub opener: String,
    /// Such as `</tool_call>`. It may be empty.
    pub closer: String,
    /// `arguments` or `parameters`, as a rule.
    pub key: String,
    /// How a second call follows the first.
    pub repetition: Repetition,
}

/// How one turn holds several calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Repetition {
    /// It cannot.
    Never,
    /// Each has its own opener and closer.
    Whole,
    /// They share one opener and closer, and have this between them.
    Separated(String),
}

const FENCE: &str = "```";
const INSTRUCTION: &str = r#"To use a tool, return only a JSON function call, {"name": ..., "arguments": {...}}, in a json code block."#;

impl CallSyntax {
    /// RWKV's: a fenced block of JSON.
    pub(super) fn plain() -> Self {
        let (opener, closer) = (format!("{FENCE}json"), FENCE.into());
        Self { opener, closer, key: "arguments".into(), repetition: Repetition::Whole }
    }

    /// What shows that free text has become a call, without white space. A tag does, but a fence or
    /// nothing at all needs the start of the object too.
    pub fn trigger(&self) -> String {
        let is_tag = !self.opener.is_empty() && !self.opener.starts_with(FENCE);
        self.opener.split_whitespace().chain((!is_tag).then_some(r#"{"name""#)).collect()
    }
}

/// The conversation in system, user and assistant turns alone, as RWKV was trained to read it.
pub fn in_plain_form(messages: &[Message], tools: &[Tool]) -> Vec<Message> {
    let CallSyntax { opener, closer, .. } = CallSyntax::plain();
    let mut turns = Vec::<Message>::new();
    for (index, message) in messages.iter().enumerate() {
        if message.role == Role::Tool {
            // Results share a turn, because some templates insist that the speakers alternate.
            if index == 0 || messages[index - 1].role != Role::Tool {
                turns.push(Message::user(""));
            }
            add_lines(&mut turns, &format!("Function output:\n{}", message.content));
        } else {
            turns.push(Message::new(message.role, &message.content).with_reasoning(&message.reasoning));
            for call in &message.tool_calls {
                add_lines(&mut turns, &format!("{opener}\n{}\n{closer}", call.to_json()));
            }
        }
    }
    if !tools.is_empty() {
        let list: Value = tools.iter().map(Tool::to_json).collect();
        let offer = format!("Tools:\n{list}\n{INSTRUCTION}");
        match turns.first_mut() {
            Some(first) if first.role == Role::System => add_lines(&mut turns[..1], &offer),
            _ => turns.insert(0, Message::system(offer)),
        }
    }
    turns
}

/// Adds to the last of `turns`.
fn add_lines(turns: &mut [Message], lines: &str) {
    if let Some(Message { content, .. }) = turns.last_mut() {
        if !content.is_empty() {
            content.push('\n');
        }
        content.push_str(lines);
    }
}
