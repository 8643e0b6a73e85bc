//! Messages and tools.

use redpoll::{GenerateOptions, Message, Role, Tool, ToolCall, ToolChoice};
use serde_json::Value;

use super::fields::{Field, Fields};
use crate::error::{ApiError, Result};

const MAX_MESSAGES: usize = 4096;

const ROLES: [(&str, Role); 5] = [
    ("system", Role::System),
    ("developer", Role::System),
    ("user", Role::User),
    ("assistant", Role::Assistant),
    ("tool", Role::Tool),
];

pub fn messages(field: Field) -> Result<Vec<Message>> {
    field.filled()?.list(MAX_MESSAGES, message)
}

fn message(field: Field) -> Result<Message> {
    let mut fields = field.object()?;
    // Clients send replies back whole. Templates have no place for names or for earlier reasoning.
    fields.ignore(&[
        "name",
        "reasoning_content",
        "reasoning",
        "refusal",
        "annotations",
        "parsed",
        "cache_control",
    ]);
    let message = match fields.require("role")?.word(&ROLES)? {
        Role::Assistant => {
            let calls = fields.read("tool_calls", |calls| calls.list(usize::MAX, call))?.unwrap_or_default();
            let text =
                if calls.is_empty() { Some(fields.require("content")?) } else { fields.take("content") };
            Message::assistant(text.map(content).transpose()?.unwrap_or_default()).with_tool_calls(calls)
        }
        Role::Tool => {
            Message::tool(fields.require("tool_call_id")?.text()?, content(fields.require("content")?)?)
        }
        role => Message::new(role, content(fields.require("content")?)?),
    };
    fields.finish().map(|()| message)
}

fn content(field: Field) -> Result<String> {
    let part = |part: Field| {
        let mut fields = part.object()?;
        fields.ignore(&["cache_control", "annotations"]);
        let kind = fields.require("type")?;
        if kind.value != "text" {
            return Err(kind.unsupported("only \"text\" is supported"));
        }
        let text = fields.require("text")?.text()?;
        fields.finish().map(|()| text)
    };
    match field.value {
        Value::String(text) => Ok(text),
        Value::Array(_) => Ok(field.list(usize::MAX, part)?.join("\n")),
        _ => Err(field.expected("a string or a list of parts")),
    }
}

/// Reads the inside of `{"type": "function", "function": {...}}`, whose other fields have been taken.
fn function<T>(mut outer: Fields, read: impl FnOnce(&mut Fields) -> Result<T>) -> Result<T> {
    outer.allow_only("type", "function")?;
    let mut inner = outer.require("function")?.object()?;
    let value = read(&mut inner)?;
    outer.finish().and(inner.finish()).map(|()| value)
}

fn call(field: Field) -> Result<ToolCall> {
    let mut fields = field.object()?;
    fields.ignore(&["index"]);
    let id = fields.require("id")?.text()?;
    function(fields, |fields| {
        fields.ignore(&["parsed_arguments"]);
        Ok(ToolCall::new(id, fields.require("name")?.text()?, fields.require("arguments")?.text()?))
    })
}

fn tool(field: Field) -> Result<Tool> {
    function(field.object()?, |fields| {
        // Every call is enforced.
        fields.read("strict", Field::flag)?;
        let name = fields.require("name")?.text()?;
        let description = fields.read("description", Field::text)?.unwrap_or_default();
        Ok(Tool::new(name, description, fields.read("parameters", schema)?.unwrap_or_default()))
    })
}

fn schema(field: Field) -> Result<String> {
    if field.value.is_object() { Ok(field.value.to_string()) } else { Err(field.expected("a JSON schema")) }
}

/// Adds the tools and the format that the reply is held to.
pub fn constrain(fields: &mut Fields, options: GenerateOptions) -> Result<GenerateOptions> {
    let tools = fields.read("tools", |tools| tools.list(usize::MAX, tool))?.unwrap_or_default();
    let choice = fields.read("tool_choice", |field| {
        if field.value.is_object() {
            return function(field.object()?, |fields| {
                Ok(ToolChoice::Named(fields.require("name")?.text()?))
            });
        }
        field.word(&[
            ("auto", ToolChoice::Auto),
            ("none", ToolChoice::None),
            ("required", ToolChoice::Required),
        ])
    })?;
    let options = (tools.into_iter().fold(options, GenerateOptions::tool))
        .tool_choice(choice)
        .parallel_tool_calls(fields.read("parallel_tool_calls", Field::flag)?);
    response_format(fields, options)
}

pub fn response_format(fields: &mut Fields, options: GenerateOptions) -> Result<GenerateOptions> {
    type Apply = fn(&mut Fields, GenerateOptions) -> Result<GenerateOptions, ApiError>;
    let kinds: [(&str, Apply); 3] = [
        ("text", |_, options| Ok(options)),
        ("json_object", |_, options| Ok(options.json_object())),
        ("json_schema", |format, options| {
            let mut fields = format.require("json_schema")?.object()?;
            fields.ignore(&["name", "description", "strict"]);
            let schema = schema(fields.require("schema")?)?;
            fields.finish().map(|()| options.json_schema(schema))
        }),
    ];
    let Some(mut format) = fields.read("response_format", Field::object)? else { return Ok(options) };
    let options = format.require("type")?.word(&kinds)?(&mut format, options)?;
    format.finish().map(|()| options)
}
