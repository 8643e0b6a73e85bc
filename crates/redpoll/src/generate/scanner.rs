//! Takes apart the text that a grammar has allowed. The grammar vouches for its shape, so nothing here checks it.

use super::{Completion, Event};
use crate::{ToolCall, grammar::LEAD, sampler::Random};

#[derive(Clone)]
pub(super) struct Scanner {
    place: Place,
    start: Start,
    /// Of the JSON that is being read.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// What has been read in this place, and not delivered.
    piece: String,
    /// The source of calls' ids.
    pub random: Random,
}

/// What the text turns out to be.
#[derive(Clone, Copy)]
pub(super) enum Start {
    Answer,
    Calls,
    /// Calls if this is its first character.
    Either(char),
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Lead,
    Answer,
    /// Anywhere before a call's `"name"`.
    Frame,
    BeforeName,
    Name,
    BeforeArguments,
    Arguments,
}

impl Scanner {
    pub fn new(start: Start, random: Random) -> Self {
        let piece = String::new();
        Self { place: Place::Lead, start, depth: 0, in_string: false, is_escaped: false, piece, random }
    }

    pub fn is_inside_json(&self) -> bool {
        self.depth > 0 || self.in_string
    }

    pub fn push(&mut self, text: &str, completion: &mut Completion, emit: &mut dyn FnMut(Event<'_>)) {
        for character in text.chars() {
            self.take(character, completion, emit);
        }
        self.deliver(completion, emit);
    }

    /// Takes the start of an answer, which is not to be delivered.
    pub fn skip(&mut self, text: &str) {
        if !text.trim().is_empty() {
            text.chars().for_each(|character| self.take_json(character));
            self.enter(Place::Answer);
        }
    }

    fn take(&mut self, character: char, completion: &mut Completion, emit: &mut dyn FnMut(Event<'_>)) {
        match (self.place, character) {
            (Place::Lead | Place::Answer, _) if character.is_whitespace() && !self.is_inside_json() => {}
            (Place::Lead, _) if LEAD.contains(character) => {}
            (Place::Lead, _) => {
                self.place = match self.start {
                    Start::Calls => Place::Frame,
                    Start::Either(first) if first == character => Place::Frame,
                    _ => Place::Answer,
                };
                self.take(character, completion, emit);
            }
            (Place::Answer, _) => self.take_json(character),
            (Place::Frame, _) => {
                self.piece.push(character);
                if self.piece.ends_with("\"name\"") {
                    self.enter(Place::BeforeName);
                }
            }
            (Place::BeforeName, '"') => self.enter(Place::Name),
            (Place::Name, '"') => {
                let (index, id) = (completion.tool_calls.len(), self.new_id());
                emit(Event::ToolCall { index, id: &id, name: &self.piece });
                let mut call = ToolCall::new(id, &self.piece, "");
                call.arguments.clear();
                completion.tool_calls.push(call);
                self.enter(Place::BeforeArguments);
            }
            (Place::Name, _) => self.piece.push(character),
            (Place::BeforeArguments, '{') | (Place::Arguments, _) => {
                self.place = Place::Arguments;
                self.take_json(character);
                if !self.is_inside_json() {
                    self.deliver(completion, emit);
                    self.enter(Place::Frame);
                }
            }
            (Place::BeforeName | Place::BeforeArguments, _) => {}
        }
    }

    fn take_json(&mut self, character: char) {
        self.piece.push(character);
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = character == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth -= 1,
            _ => {}
        }
    }

    fn enter(&mut self, place: Place) {
        self.place = place;
        self.piece.clear();
    }

    fn deliver(&mut self, completion: &mut Completion, emit: &mut dyn FnMut(Event<'_>)) {
        match (self.place, completion.tool_calls.iter_mut().enumerate().next_back()) {
            _ if self.piece.is_empty() => return,
            (Place::Answer, _) => {
                completion.text.push_str(&self.piece);
                emit(Event::Text(&self.piece));
            }
            (Place::Arguments, Some((index, call))) => {
                call.arguments.push_str(&self.piece);
                emit(Event::ToolArguments { index, piece: &self.piece });
            }
            _ => return,
        }
        self.piece.clear();
    }

    /// Nine letters and digits, which is all that Mistral's templates accept.
    fn new_id(&mut self) -> String {
        const ALPHABET: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
        (0..9).map(|_| char::from(ALPHABET[(self.random.bits() % 62) as usize])).collect()
    }
}
