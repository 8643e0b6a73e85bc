//! The messages of a chat. Clients keep bookkeeping of their own in them, so unknown fields are ignored,
//! but those that carry something for the model are refused.

use redpoll::{Message, Role, ToolCall};
use serde::Deserialize;

use crate::{
    api::tools::FunctionKind,
    incoming::{Content, Off},
};

#[derive(Deserialize)]
#[serde(try_from = "Fields")]
pub struct ChatMessage(pub Message);

#[derive(Deserialize)]
#[serde(expecting = "a message with a `role`")]
struct Fields {
    role: Speaker,
    content: Option<Content>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
    #[serde(default, rename = "images")]
    _images: Off,
    #[serde(default, rename = "audio")]
    _audio: Off,
    #[serde(default, rename = "function_call")]
    _function_call: Off,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl From<Speaker> for Role {
    fn from(speaker: Speaker) -> Self {
        match speaker {
            Speaker::System | Speaker::Developer => Self::System,
            Speaker::User => Self::User,
            Speaker::Assistant => Self::Assistant,
            Speaker::Tool => Self::Tool,
        }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a call with an `id` and a `function`")]
struct Call {
    id: String,
    #[serde(rename = "type")]
    _kind: Option<FunctionKind>,
    function: CalledFunction,
}

#[derive(Deserialize)]
#[serde(expecting = "a function with a `name` and `arguments`")]
struct CalledFunction {
    name: String,
    arguments: String,
}

impl TryFrom<Fields> for ChatMessage {
    type Error = &'static str;

    fn try_from(fields: Fields) -> Result<Self, Self::Error> {
        let calls = fields.tool_calls.unwrap_or_default();
        let content = match fields.content {
            Some(content) => content.0,
            None if !calls.is_empty() => String::new(),
            None => return Err("missing field `content`"),
        };
        let message = match fields.role.into() {
            Role::Tool => Message::tool(fields.tool_call_id.ok_or("missing field `tool_call_id`")?, content),
            Role::Assistant => {
                Message::assistant(content).with_reasoning(fields.reasoning_content.unwrap_or_default())
            }
            role => Message::new(role, content),
        };
        let calls =
            calls.into_iter().map(|call| ToolCall::new(call.id, call.function.name, call.function.arguments));
        Ok(Self(message.with_tool_calls(calls)))
    }
}
