//! What a Jinja template is given, in the shapes that `transformers` documents.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{Message, Thinking, Tool, ToolCall};

/// The variables that the conversation sets, and a caller cannot.
pub const RESERVED: [&str; 4] = ["messages", "tools", "add_generation_prompt", "documents"];

/// What some templates insist on in a history of calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demands {
    /// Ids of nine letters and digits, as Mistral's do.
    pub short_ids: bool,
    /// Arguments as JSON text, as DeepSeek's do.
    pub text_arguments: bool,
}

/// With a `reply`, the template is to open the assistant's next turn.
pub fn of(
    messages: &[Message],
    tools: &[Tool],
    reply: Option<Thinking>,
    demands: Demands,
) -> Map<String, Value> {
    let describe = |tool: &Tool| json!({"type": "function", "function": tool.to_json()});
    let tools = if tools.is_empty() { Value::Null } else { tools.iter().map(describe).collect() };
    let mut variables = Map::new();
    variables.insert("messages".into(), turns(messages, demands));
    variables.insert("tools".into(), tools);
    variables.insert("documents".into(), Value::Null);
    variables.insert("add_generation_prompt".into(), reply.is_some().into());
    if let Some(thinking @ (Thinking::On | Thinking::Off)) = reply {
        variables.insert("enable_thinking".into(), (thinking == Thinking::On).into());
    }
    variables
}

fn turns(messages: &[Message], demands: Demands) -> Value {
    let shown = |id: &str| if demands.short_ids { ToolCall::short_id(id) } else { id.into() };
    let describe = |call: &ToolCall| {
        let mut function = call.to_json();
        if demands.text_arguments {
            function["arguments"] = json!(call.arguments);
        }
        json!({"id": shown(&call.id), "type": "function", "function": function})
    };
    let mut names_by_id = HashMap::new();
    let mut turns = Vec::new();
    for message in messages {
        let mut turn = json!({"role": message.role.as_str(), "content": message.content});
        if !message.reasoning.is_empty() {
            // Templates differ in which they read.
            turn["reasoning_content"] = json!(message.reasoning);
            turn["thinking"] = json!(message.reasoning);
        }
        if !message.tool_calls.is_empty() {
            turn["tool_calls"] = message.tool_calls.iter().map(describe).collect();
            names_by_id.extend(message.tool_calls.iter().map(|call| (&call.id, &call.name)));
        }
        if let Some(id) = &message.tool_call_id {
            turn["tool_call_id"] = json!(shown(id));
            if let Some(name) = names_by_id.get(id) {
                turn["name"] = json!(name);
            }
        }
        turns.push(turn);
    }
    turns.into()
}
