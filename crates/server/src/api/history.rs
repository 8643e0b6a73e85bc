//! Builds messages from the blocks or items of dialects that list a turn's parts one by one.

use redpoll::{Message, Role};

/// The last message, after adding an empty one if it is not `role`'s.
pub fn last_of(messages: &mut Vec<Message>, role: Role) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != role) {
        messages.push(Message::new(role, ""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

/// Adds a part to a text, on a new line.
pub fn join(text: &mut String, more: &str) {
    if !text.is_empty() {
        text.push('\n');
    }
    text.push_str(more);
}
