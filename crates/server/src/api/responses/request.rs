//! A request for a response, whose input is a list of items that may follow those of a kept one.

use std::{collections::BTreeMap, sync::Arc};

use redpoll::{Message, Role, ToolCall};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{Responses, items::Item, store::Kept};
use crate::{
    api::{
        history::{join, last_of},
        openai::Speaker,
        reply::Order,
        sampling::{self, Effort, Thinking},
        tools::{self, Format, Function, Selection},
    },
    error::{ApiError, Result},
    incoming::{Content, Context, Fields, TextOr},
};

#[derive(Deserialize)]
struct Request {
    instructions: Option<String>,
    previous_response_id: Option<String>,
    input: Option<TextOr<Input>>,
    tools: Option<Vec<Function>>,
    tool_choice: Option<Selection>,
    #[serde(default)]
    text: TextConfig,
    #[serde(default)]
    reasoning: ReasoningConfig,
    #[serde(default)]
    include: Vec<String>,
    store: Option<bool>,
    #[serde(default)]
    stream: bool,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct TextConfig {
    format: Option<Format>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct ReasoningConfig {
    effort: Option<Effort>,
}

/// An item of a conversation.
#[derive(Clone)]
pub enum Entry {
    Message(Message),
    Reasoning(String),
    Call(ToolCall),
}

#[derive(Deserialize)]
#[serde(try_from = "InputFields")]
enum Input {
    Entry(Entry),
    /// The id of an item in a kept response.
    Reference(String),
}

#[derive(Deserialize)]
#[serde(expecting = "an item with a `role` or a `type`")]
struct InputFields {
    #[serde(rename = "type")]
    kind: Option<InputKind>,
    id: Option<String>,
    role: Option<Speaker>,
    content: Option<Content>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    output: Option<Content>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum InputKind {
    Message,
    Reasoning,
    FunctionCall,
    FunctionCallOutput,
    ItemReference,
}

impl TryFrom<InputFields> for Input {
    type Error = &'static str;

    fn try_from(item: InputFields) -> Result<Self, Self::Error> {
        let is_reference = item.id.is_some() && item.role.is_none();
        let implied = if is_reference { InputKind::ItemReference } else { InputKind::Message };
        let call_id = item.call_id.ok_or("missing field `call_id`");
        Ok(Self::Entry(match item.kind.unwrap_or(implied) {
            InputKind::Message => {
                let role = item.role.ok_or("missing field `role`")?;
                Entry::Message(Message::new(role.into(), item.content.ok_or("missing field `content`")?.0))
            }
            InputKind::Reasoning => Entry::Reasoning(item.content.unwrap_or_default().0),
            InputKind::FunctionCall => {
                let name = item.name.ok_or("missing field `name`")?;
                Entry::Call(ToolCall::new(call_id?, name, item.arguments.ok_or("missing field `arguments`")?))
            }
            InputKind::FunctionCallOutput => {
                Entry::Message(Message::tool(call_id?, item.output.ok_or("missing field `output`")?.0))
            }
            InputKind::ItemReference => return item.id.map(Self::Reference).ok_or("missing field `id`"),
        }))
    }
}

impl From<&Item> for Entry {
    fn from(item: &Item) -> Self {
        match item {
            Item::Reasoning { .. } => Self::Reasoning(item.text().into()),
            Item::Message { .. } => Self::Message(Message::assistant(item.text())),
            Item::FunctionCall { call_id, name, arguments, .. } => {
                Self::Call(ToolCall::new(call_id, name, arguments))
            }
        }
    }
}

impl Entry {
    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        let text = match self {
            Self::Message(message) => {
                message.content.len() + message.tool_call_id.as_ref().map_or(0, String::len)
            }
            Self::Reasoning(text) => text.len(),
            Self::Call(call) => call.id.len() + call.name.len() + call.arguments.len(),
        };
        size_of::<Self>() + text
    }

    /// Reasoning, text and calls in a row are one turn of the assistant's. System messages in a row are
    /// one too, since many templates take no second one.
    fn add_to(&self, messages: &mut Vec<Message>) {
        match self {
            Self::Message(message) if matches!(message.role, Role::Assistant | Role::System) => {
                join(&mut last_of(messages, message.role).content, &message.content);
            }
            Self::Message(message) => messages.push(message.clone()),
            Self::Reasoning(text) if text.is_empty() => {}
            Self::Reasoning(text) => join(&mut last_of(messages, Role::Assistant).reasoning, text),
            Self::Call(call) => last_of(messages, Role::Assistant).tool_calls.push(call.clone()),
        }
    }
}

/// All that comes before a response's output, but for its instructions, which are not carried over.
pub struct Past {
    pub previous: Option<Arc<Kept>>,
    pub input: Vec<Entry>,
}

/// The settings that a response repeats. Those that clients require have OpenAI's defaults.
pub fn repeated_settings(fields: &Fields) -> BTreeMap<&'static str, Box<RawValue>> {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("previous_response_id", Value::Null),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ];
    // As text, since a parsed schema takes many times the memory that the reply has reserved for it.
    defaults.into_iter().map(|(name, default)| (name, raw(fields.peek(name).unwrap_or(&default)))).collect()
}

fn raw(value: &Value) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("a value is valid JSON")
}

/// Also returns the response's past, if it is to be kept.
pub fn read(fields: &mut Fields, context: &Context) -> Result<(Order, Option<Past>)> {
    let request: Request = fields.take()?;
    if request.include.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(ApiError::unsupported("include", "only chat completions have log-probabilities"));
    }
    // With no tools of the server's own, `max_tool_calls` limits nothing. A history that is too long is
    // refused, whatever `truncation` allows.
    fields.ignore(&["client_metadata", "max_tool_calls", "stream_options", "truncation"]);
    fields.allow_off(&["background", "context_management", "conversation", "prompt", "top_logprobs"])?;

    let mut options = tools::offer(sampling::options::<Responses>(fields, context)?, request.tools);
    options = tools::constrain(options, request.text.format);
    options = Thinking { effort: request.reasoning.effort, ..Thinking::default() }.apply(options);
    if let Some(selection) = request.tool_choice {
        options = selection.apply(options);
    }

    let past = Past::read(request.previous_response_id, request.input, context)?;
    let mut messages: Vec<_> =
        request.instructions.filter(|text| !text.is_empty()).map(Message::system).into_iter().collect();
    for entry in past.previous.iter().flat_map(|previous| previous.conversation()).chain(&past.input) {
        entry.add_to(&mut messages);
    }
    Ok((Order::one(messages, options, request.stream), request.store.unwrap_or(true).then_some(past)))
}

impl Past {
    /// Kept text counts towards the limit of a body, or a short request could name any amount of it.
    fn read(previous_id: Option<String>, input: Option<TextOr<Input>>, context: &Context) -> Result<Self> {
        let store = &context.app.responses;
        let previous = previous_id.map(|id| store.previous(&id)).transpose()?;
        if previous.is_none() && input.is_none() {
            return Err(ApiError::missing("input"));
        }
        let limit = context.app.options.max_body_bytes;
        let too_long = || {
            let problem =
                format!("with the kept items that it follows or names, it has more than {limit} bytes");
            ApiError::invalid("input", problem).with_code("context_length_exceeded")
        };
        let kept = previous.iter().flat_map(|previous| previous.conversation());
        let mut room = limit.checked_sub(kept.map(Entry::bytes).sum()).ok_or_else(too_long)?;

        let mut entries = Vec::new();
        let as_user = |text| Input::Entry(Entry::Message(Message::user(text)));
        for item in input.into_iter().flat_map(|input| input.into_list(as_user)) {
            entries.push(match item {
                Input::Entry(entry) => entry,
                Input::Reference(id) => {
                    let entry = store.item(&id)?;
                    room = room.checked_sub(entry.bytes()).ok_or_else(too_long)?;
                    entry
                }
            });
        }
        Ok(Self { previous, input: entries })
    }
}
