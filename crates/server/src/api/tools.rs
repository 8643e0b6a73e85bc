//! Tools and the choice among them, as more than one dialect writes them.

use redpoll::{GenerateOptions, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::incoming::Schema;

/// The `type` of a tool or a call. Tools that would run on the server are refused.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FunctionKind {
    Function,
}

/// A tool as Responses has it, and the inside of a [`NestedTool`].
#[derive(Deserialize)]
#[serde(expecting = "a function with a `name`")]
pub struct Function {
    #[serde(rename = "type")]
    _kind: Option<FunctionKind>,
    name: String,
    description: Option<String>,
    parameters: Option<Schema>,
    strict: Option<bool>,
}

impl From<Function> for Tool {
    fn from(function: Function) -> Self {
        let description = function.description.unwrap_or_default();
        Self::new(function.name, description, function.parameters.unwrap_or_default().0)
            .with_strict(function.strict.unwrap_or(false))
    }
}

/// A tool of OpenAI's chat, and of Ollama's.
#[derive(Deserialize)]
#[serde(expecting = "a tool with a `function`")]
pub struct NestedTool {
    #[serde(rename = "type")]
    _kind: Option<FunctionKind>,
    function: Function,
}

impl From<NestedTool> for Tool {
    fn from(tool: NestedTool) -> Self {
        tool.function.into()
    }
}

pub fn offer(options: GenerateOptions, tools: Option<Vec<impl Into<Tool>>>) -> GenerateOptions {
    tools.into_iter().flatten().map(Into::into).fold(options, GenerateOptions::tool)
}

/// OpenAI's `tool_choice`. Chat nests what Responses writes flat.
#[derive(Deserialize)]
#[serde(untagged, expecting = r#"must be "auto", "none", "required", a function, or allowed tools"#)]
pub enum Selection {
    Mode(Mode),
    One(Name),
    Allowed(Allowed),
    NestedAllowed { allowed_tools: Allowed },
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Name {
    Flat { name: String },
    Nested { function: Box<Name> },
}

#[derive(Deserialize)]
pub struct Allowed {
    mode: Mode,
    tools: Vec<Name>,
}

impl Selection {
    pub fn apply(self, options: GenerateOptions) -> GenerateOptions {
        match self {
            Self::Mode(Mode::Auto) => options.tool_choice(ToolChoice::Auto),
            Self::Mode(Mode::None) => options.tool_choice(ToolChoice::None),
            Self::Mode(Mode::Required) => options.tool_choice(ToolChoice::Required),
            Self::One(name) => options.tool_choice(ToolChoice::Named(name.into_text())),
            Self::Allowed(allowed) | Self::NestedAllowed { allowed_tools: allowed } => {
                let names = allowed.tools.into_iter().map(Name::into_text);
                Self::Mode(allowed.mode).apply(options.allowed_tools(names))
            }
        }
    }
}

impl Name {
    fn into_text(self) -> String {
        match self {
            Self::Flat { name } => name,
            Self::Nested { function } => function.into_text(),
        }
    }
}

/// The form of an answer, as Responses and Anthropic write it: a schema, or none for free text.
#[derive(Deserialize)]
#[serde(try_from = "FormatFields")]
pub struct Format(Option<String>);

#[derive(Deserialize)]
#[serde(expecting = "a format with a `type`")]
pub struct FormatFields {
    #[serde(rename = "type")]
    pub kind: FormatKind,
    pub schema: Option<Schema>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

impl TryFrom<FormatFields> for Format {
    type Error = &'static str;

    fn try_from(format: FormatFields) -> Result<Self, Self::Error> {
        match (format.kind, format.schema) {
            (FormatKind::Text, _) => Ok(Self(None)),
            // llama.cpp's clients send a schema with `json_object` too.
            (_, Some(schema)) => Ok(Self(Some(schema.0))),
            (FormatKind::JsonObject, None) => Ok(Self(Some(r#"{"type":"object"}"#.into()))),
            (FormatKind::JsonSchema, None) => Err("missing field `schema`"),
        }
    }
}

pub fn constrain(options: GenerateOptions, format: Option<Format>) -> GenerateOptions {
    format.and_then(|format| format.0).into_iter().fold(options, GenerateOptions::json_schema)
}

/// A call's arguments for dialects that give them as an object. A call that was cut short has none.
pub fn arguments(json: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(json).ok()
}
