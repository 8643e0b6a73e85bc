//! Turns the text that a grammar has allowed into an answer or calls.

use std::mem;

use redpoll_text::{CallPiece, CallReader, ValueReader};

use super::{Completion, Event};
use crate::{ToolCall, grammar::LEAD, sampler::Random};

#[derive(Clone)]
pub(super) struct Scanner {
    place: Place,
    /// Text that starts with one of these is calls, and any other is an answer.
    starts_of_calls: Vec<String>,
    calls: Option<CallReader>,
    answer: ValueReader,
    /// What has been read, and not delivered.
    piece: String,
    /// The source of calls' ids.
    pub random: Random,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Lead,
    Answer,
    Calls,
}

impl Scanner {
    pub fn new(calls: Option<CallReader>, starts_of_calls: Vec<String>, random: Random) -> Self {
        let (answer, piece) = (ValueReader::default(), String::new());
        Self { place: Place::Lead, starts_of_calls, calls, answer, piece, random }
    }

    pub fn is_inside_json(&self) -> bool {
        self.answer.is_open() || self.calls.as_ref().is_some_and(CallReader::is_inside_json)
    }

    /// Takes the start of an answer, which is not to be delivered.
    pub fn skip(&mut self, text: &str) {
        if !text.trim().is_empty() {
            self.place = Place::Answer;
            self.take_answer(text);
            self.piece.clear();
        }
    }

    pub fn push(&mut self, text: &str, completion: &mut Completion, emit: &mut dyn FnMut(Event<'_>)) {
        match (self.place, &mut self.calls) {
            (Place::Lead, _) => {
                self.piece.push_str(text);
                if let Some(text) = self.leave_lead() {
                    self.push(&text, completion, emit);
                }
            }
            (Place::Calls, Some(calls)) => {
                calls.push(text, &mut |piece| record(piece, &mut self.random, completion, emit));
            }
            _ => {
                self.take_answer(text);
                if !self.piece.is_empty() {
                    completion.text.push_str(&self.piece);
                    emit(Event::Text(&self.piece));
                    self.piece.clear();
                }
            }
        }
    }

    /// Once it is clear what the text is, returns all that follows the lead.
    fn leave_lead(&mut self) -> Option<String> {
        let text = self.piece.strip_prefix(LEAD).unwrap_or(&self.piece).trim_start();
        self.place = match &self.starts_of_calls {
            _ if text.is_empty() => return None,
            starts if starts.iter().any(|start| text.starts_with(start)) => Place::Calls,
            starts if starts.iter().any(|start| start.starts_with(text)) => return None,
            _ => Place::Answer,
        };
        let lead = self.piece.len() - text.len();
        Some(mem::take(&mut self.piece).split_off(lead))
    }

    fn take_answer(&mut self, text: &str) {
        for character in text.chars() {
            if self.answer.is_open() || !character.is_whitespace() {
                self.answer.push(character, &mut self.piece);
            }
        }
    }
}

fn record(
    piece: CallPiece<'_>,
    random: &mut Random,
    completion: &mut Completion,
    emit: &mut dyn FnMut(Event<'_>),
) {
    let calls = &mut completion.tool_calls;
    match piece {
        CallPiece::Name(name) => {
            let mut call = ToolCall::new(new_id(random), name, "");
            call.arguments.clear();
            emit(Event::ToolCall { index: calls.len(), id: &call.id, name });
            calls.push(call);
        }
        CallPiece::Arguments(piece) => {
            if let Some((index, call)) = calls.iter_mut().enumerate().next_back() {
                call.arguments.push_str(piece);
                emit(Event::ToolArguments { index, piece });
            }
        }
    }
}

/// Nine letters and digits, which is all that Mistral's templates accept.
fn new_id(random: &mut Random) -> String {
    const ALPHABET: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    (0..9).map(|_| char::from(ALPHABET[(random.bits() % 62) as usize])).collect()
}
