//! Tools, calls to them, and what a template does with both.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Value, json};

use super::{CallSyntax, variables::Demands};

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
        json!({"name": self.name, "arguments": self.parsed_arguments()})
    }

    pub(super) fn parsed_arguments(&self) -> Value {
        parsed(&self.arguments)
    }
}

fn or_else(text: String, default: &str) -> String {
    if text.trim().is_empty() { default.into() } else { text }
}

/// A history may hold a call that was cut short, which is shown as the string that it is.
fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// What a template does with tools. Whatever it leaves out is written into the text of its turns.
#[derive(Debug)]
pub struct ToolUse {
    pub syntax: CallSyntax,
    pub shows_tools: bool,
    pub writes_calls: bool,
    pub shows_results: bool,
    pub demands: Demands,
}

impl ToolUse {
    /// That of a template that knows nothing of tools.
    pub fn plain(syntax: CallSyntax) -> Self {
        Self {
            syntax,
            shows_tools: false,
            writes_calls: false,
            shows_results: false,
            demands: Demands::default(),
        }
    }
}
