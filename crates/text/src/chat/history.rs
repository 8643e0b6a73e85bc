//! Rewrites a conversation for a template that lacks tools, calls, results or a system turn.

use serde_json::Value;

use super::{CallSyntax, Message, Role, Tool, ToolCall, calls::spaced_json, tools::ToolUse};

/// For a model with no syntax of its own. Without it, SmolLM2 makes the same call again for ever.
const AFTER_RESULTS: &str =
    "\n\nNow tell me the result in plain words, unless you still need a different tool.";

/// The conversation with what the template does not write put into the text of its turns.
pub fn for_template(
    messages: &[Message],
    template: &ToolUse,
    mut write_calls: impl FnMut(&[ToolCall]) -> String,
) -> Vec<Message> {
    let needs_advice = template.syntax == CallSyntax::generic();
    let mut turns = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        if message.role == Role::Tool && !template.shows_results {
            // Results share a turn, because some templates insist that the speakers alternate.
            if index == 0 || messages[index - 1].role != Role::Tool {
                turns.push(Message::user(""));
            }
            let is_last = messages.get(index + 1).is_none_or(|next| next.role != Role::Tool);
            let end = if is_last && needs_advice { AFTER_RESULTS } else { "" };
            add_lines(turns.last_mut(), &format!("Function output:\n{}{end}", message.content));
        } else if message.tool_calls.is_empty() || template.writes_calls {
            turns.push(message.clone());
        } else {
            turns.push(Message::new(message.role, &message.content).with_reasoning(&message.reasoning));
            add_lines(turns.last_mut(), &write_calls(&message.tool_calls));
        }
    }
    turns
}

/// Adds `text` to the system turn, or makes one of it.
pub fn add_to_system_turn(turns: &mut Vec<Message>, text: &str) {
    if turns.first().is_none_or(|first| first.role != Role::System) {
        turns.insert(0, Message::system(""));
    }
    add_lines(turns.first_mut(), text);
}

fn add_lines(turn: Option<&mut Message>, lines: &str) {
    if let Some(Message { content, .. }) = turn {
        if !content.is_empty() {
            content.push('\n');
        }
        content.push_str(lines);
    }
}

/// Puts the opening system text at the start of the user's first turn.
pub fn without_system_turn(messages: &[Message]) -> Vec<Message> {
    let system = messages.iter().take_while(|message| message.role == Role::System).count();
    let joined = system + usize::from(messages.get(system).is_some_and(|next| next.role == Role::User));
    let texts = messages[..joined].iter().map(|message| message.content.as_str());
    let first = Message::user(texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n"));
    [&[first], &messages[joined..]].concat()
}

/// The tools, as RWKV was trained to read them.
pub fn offer_to_rwkv(tools: &[Tool]) -> String {
    let list: Value = tools.iter().map(Tool::to_json).collect();
    format!(
        "Tools:\n{list}\nTo use a tool, return only a JSON function call, \
         {{\"name\": ..., \"arguments\": {{...}}}}, in a json code block."
    )
}

/// Calls, as RWKV was trained to write them.
pub fn calls_of_rwkv(calls: &[ToolCall]) -> String {
    calls.iter().map(|call| format!("```json\n{}\n```", call.to_json())).collect::<Vec<_>>().join("\n")
}

/// The tools, for any other model whose template does not show them.
pub fn offer(tools: &[Tool]) -> String {
    let list: Vec<_> = tools.iter().map(|tool| spaced_json(&tool.to_json())).collect();
    format!(
        "You can use these tools:\n{}\n\n\
         When a tool is needed, reply with only a call: {{\"name\": \"tool name\", \"arguments\": {{...}}}}\n\
         General knowledge, explanations, maths and small talk need no tool: answer them in plain words.",
        list.join("\n")
    )
}
