//! Finds the byte at which a reply's free text ends and its grammar takes over.

use std::sync::Arc;

use redpoll_text::ReasoningSplitter;

/// The most white space inside a trigger.
const MAX_BLANKS: usize = 64;

#[derive(Clone)]
pub(super) struct Gate {
    /// The reply's own splitter lags behind, while stop strings and characters are in doubt.
    tracker: ReasoningSplitter,
    /// What opens a call, without white space, sorted. With none, the end of the reasoning opens the gate.
    triggers: Arc<[String]>,
    /// What may be the start of a trigger.
    pub held: Vec<u8>,
}

/// What the held bytes are of a trigger.
#[derive(PartialEq)]
enum Match {
    None,
    Start,
    Whole,
}

impl Gate {
    pub fn after_reasoning(tracker: ReasoningSplitter) -> Self {
        Self::at_call(tracker, Vec::new())
    }

    pub fn at_call(tracker: ReasoningSplitter, mut triggers: Vec<String>) -> Self {
        triggers.sort_unstable();
        Self { tracker, triggers: triggers.into(), held: Vec::new() }
    }

    /// Adds to `free` what is surely free text. If the gate opens, returns the grammar's text so far: the
    /// trigger, and the bytes after it.
    pub fn push(&mut self, bytes: &[u8], free: &mut Vec<u8>) -> Option<Vec<u8>> {
        let opening = bytes.iter().position(|&byte| self.opens_with(byte, free))?;
        Some(self.squeezed().chain(bytes[opening + 1..].iter().copied()).collect())
    }

    fn opens_with(&mut self, byte: u8, free: &mut Vec<u8>) -> bool {
        let was_reasoning = self.tracker.is_reasoning();
        // Tags are ASCII, so other bytes need only hold their place.
        let character = if byte.is_ascii() { char::from(byte) } else { '?' };
        self.tracker.push(character.encode_utf8(&mut [0; 4]));
        if self.triggers.is_empty() || was_reasoning {
            // What opened the reasoning was no trigger.
            free.append(&mut self.held);
            free.push(byte);
            return self.triggers.is_empty() && was_reasoning && !self.tracker.is_reasoning();
        }
        self.held.push(byte);
        loop {
            match self.matched() {
                Match::None => free.push(self.held.remove(0)),
                found => return found == Match::Whole,
            }
        }
    }

    fn squeezed(&self) -> impl Iterator<Item = u8> {
        self.held.iter().copied().filter(|byte| !byte.is_ascii_whitespace())
    }

    fn matched(&self) -> Match {
        let len = self.squeezed().count();
        if self.held.first().is_some_and(u8::is_ascii_whitespace) || self.held.len() - len > MAX_BLANKS {
            return Match::None;
        }
        // Of the triggers that start with these bytes, the shortest sorts first.
        let first = self.triggers.partition_point(|trigger| trigger.bytes().lt(self.squeezed()));
        match self.triggers.get(first).filter(|trigger| trigger.bytes().take(len).eq(self.squeezed())) {
            Some(trigger) if trigger.len() == len => Match::Whole,
            Some(_) => Match::Start,
            None => Match::None,
        }
    }
}
