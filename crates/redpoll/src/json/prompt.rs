//! Prompts and messages. Saved conversations hold messages in this form, so it may only gain fields.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use super::{
    Field, Fields,
    fields::{Object, excerpt, read_objects},
};
use crate::{Error, Message, Prompt, Result, Role, ToolCall};

impl Prompt {
    /// Reads a string of raw text, a list of token ids, or a list of [messages](Self::messages_from_json).
    pub fn from_json(value: &Value) -> Result<Self> {
        named_prompt(value, "the prompt")
    }

    /// Reads a list of objects, each with a `role` and a `content`, and perhaps `reasoning_content`,
    /// `tool_calls` or a `tool_call_id`. A call is `{id, name, arguments}`, or in OpenAI's shape.
    pub fn messages_from_json(value: &Value) -> Result<Vec<Message>> {
        let Some(list) = value.as_array() else {
            return Err(Error::invalid(format!("the messages must be a list, not {}", excerpt(value))));
        };
        read_objects(list, "messages", read_message)
    }
}

pub(super) fn named_prompt(value: &Value, what: &str) -> Result<Prompt> {
    if value[0].is_object() {
        Prompt::messages_from_json(value).map(Prompt::Messages)
    } else if let Some(text) = String::read(value) {
        Ok(Prompt::Text(text))
    } else if let Some(tokens) = Vec::<u32>::read(value) {
        Ok(Prompt::Tokens(tokens))
    } else {
        Err(Error::invalid(format!("{what} must be a string, token ids or messages, not {}", excerpt(value))))
    }
}

fn read_message(fields: &mut Fields<'_>) -> Result<Message> {
    let name: String = fields.require("role")?;
    let Some(role) = Role::named(&name) else {
        let what = fields.what;
        return Err(Error::invalid(format!(
            "the role {name:?} in {what} is not system, user, assistant or tool"
        )));
    };
    let calls: Vec<Value> = fields.take("tool_calls")?.unwrap_or_default();
    let calls = read_objects(&calls, "tool_calls", read_call)?;
    let content: String = if calls.is_empty() {
        fields.require("content")?
    } else {
        fields.take("content")?.unwrap_or_default()
    };
    let mut message = Message::new(role, content).with_tool_calls(calls);
    message.tool_call_id = fields.take("tool_call_id")?;
    message.reasoning = fields.take("reasoning_content")?.unwrap_or_default();
    Ok(message)
}

fn read_call(fields: &mut Fields<'_>) -> Result<ToolCall> {
    let id: String = fields.require("id")?;
    fields.function(|fields| {
        let name: String = fields.require("name")?;
        let Object(arguments) = fields.require("arguments")?;
        Ok(ToolCall::new(&id, name, arguments))
    })
}

pub(crate) fn message(message: &Message) -> Value {
    let mut object = json!({"role": message.role.as_str(), "content": message.content});
    if !message.reasoning.is_empty() {
        object["reasoning_content"] = json!(message.reasoning);
    }
    if !message.tool_calls.is_empty() {
        object["tool_calls"] = message.tool_calls.iter().map(tool_call).collect();
    }
    if let Some(id) = &message.tool_call_id {
        object["tool_call_id"] = json!(id);
    }
    object
}

pub(super) fn tool_call(call: &ToolCall) -> Value {
    json!({"id": call.id, "name": call.name, "arguments": call.arguments})
}

impl Serialize for Prompt {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Text(text) => text.serialize(output),
            Self::Tokens(tokens) => tokens.serialize(output),
            Self::Messages(messages) => output.collect_seq(messages.iter().map(message)),
        }
    }
}

impl<'de> Deserialize<'de> for Prompt {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::from_json(&Value::deserialize(input)?).map_err(de::Error::custom)
    }
}
