//! Finds the byte at which a reply's free text ends and its grammar takes over.

use redpoll_text::{CallSyntax, ReasoningSplitter};

/// The most white space inside a trigger.
const MAX_BLANKS: usize = 64;

#[derive(Clone)]
pub(super) struct Gate {
    /// The reply's own splitter lags behind, while stop strings and characters are in doubt.
    tracker: ReasoningSplitter,
    /// What opens a call, without white space. If it is empty, the end of the reasoning opens the gate.
    pub trigger: String,
    /// A call with no opener is one only if it is the whole answer.
    is_anchored: bool,
    has_answer: bool,
    /// What may be the start of the trigger.
    pub held: Vec<u8>,
}

impl Gate {
    pub fn after_reasoning(tracker: ReasoningSplitter) -> Self {
        Self { tracker, trigger: String::new(), is_anchored: false, has_answer: false, held: Vec::new() }
    }

    pub fn at_call(tracker: ReasoningSplitter, syntax: &CallSyntax) -> Self {
        Self {
            trigger: syntax.trigger(),
            is_anchored: syntax.opener.is_empty(),
            ..Self::after_reasoning(tracker)
        }
    }

    /// Adds to `free` what is surely free text. If the gate opens, returns the bytes after that point.
    pub fn push<'a>(&mut self, bytes: &'a [u8], free: &mut Vec<u8>) -> Option<&'a [u8]> {
        let opening = bytes.iter().position(|&byte| self.opens_with(byte, free))?;
        Some(&bytes[opening + 1..])
    }

    fn opens_with(&mut self, byte: u8, free: &mut Vec<u8>) -> bool {
        let (was_reasoning, had_answer) = (self.tracker.is_reasoning(), self.has_answer);
        // Tags are ASCII, so other bytes need only hold their place.
        let character = if byte.is_ascii() { char::from(byte) } else { '?' };
        self.has_answer |= !self.tracker.push(character.encode_utf8(&mut [0; 4])).answer.trim().is_empty();
        if self.trigger.is_empty()
            || was_reasoning
            || (self.is_anchored && had_answer && self.held.is_empty())
        {
            free.push(byte);
            return self.trigger.is_empty() && was_reasoning && !self.tracker.is_reasoning();
        }
        self.held.push(byte);
        loop {
            match self.matched() {
                Some(len) => return len == self.trigger.len(),
                None if self.is_anchored => free.append(&mut self.held),
                None => free.push(self.held.remove(0)),
            }
        }
    }

    /// How much of the trigger the held bytes are, if they are its start.
    fn matched(&self) -> Option<usize> {
        let mut len = 0;
        for (index, byte) in self.held.iter().enumerate() {
            if self.trigger.as_bytes().get(len) == Some(byte) {
                len += 1;
            } else if index == 0 || !byte.is_ascii_whitespace() || index - len >= MAX_BLANKS {
                return None;
            }
        }
        Some(len)
    }
}
