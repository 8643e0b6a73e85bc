//! Takes calls apart while they stream. A grammar vouches for their shape, so nothing here checks it.

use std::{collections::HashMap, mem, sync::Arc};

use serde_json::Value;

use super::{CallSyntax, Pairs, TextMarks, ValueReader, value::push_escaped};

/// What a reader must know of a tool.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    /// The tool's.
    pub name: String,
    /// How its listed arguments are written, in a syntax that has [`TextMarks`].
    pub kinds: HashMap<String, ValueKind>,
    /// How any others are.
    pub other_kind: ValueKind,
}

/// How an argument's value is written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ValueKind {
    /// As JSON, or Python's spelling of it.
    #[default]
    Literal,
    /// As it is. It is a string, unless it spells a value of one of these JSON Schema types.
    Text(Vec<&'static str>),
}

/// What a [`CallReader`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallPiece<'a> {
    /// A call to this tool begins.
    Name(&'a str),
    /// More of the last call's arguments, as a JSON object.
    Arguments(&'a str),
}

/// Reads one turn's calls, from their opener on. The result does not depend on how the text is cut.
#[derive(Clone, Debug)]
pub struct CallReader {
    syntax: Arc<CallSyntax>,
    tools: Arc<[Signature]>,
    place: Place,
    /// What has been read in this place.
    held: String,
    /// Arguments that have yet to be delivered.
    json: String,
    /// The index of the last call's tool.
    tool: Option<usize>,
    has_pair: bool,
    value: ValueReader,
}

#[derive(Clone, Debug)]
enum Place {
    BeforeName,
    AfterName,
    /// Another pair may follow, or the call may end.
    BeforeKey,
    Literal,
    AfterLiteral,
    Text {
        other_types: Vec<&'static str>,
        /// How many bytes of the string are in the JSON.
        written: usize,
    },
}

type Emit<'a> = &'a mut dyn FnMut(CallPiece<'_>);

impl CallReader {
    /// A reader of calls to `tools`.
    pub fn new(syntax: CallSyntax, tools: Vec<Signature>) -> Self {
        Self {
            syntax: syntax.into(),
            tools: tools.into(),
            place: Place::BeforeName,
            held: String::new(),
            json: String::new(),
            tool: None,
            has_pair: false,
            value: ValueReader::default(),
        }
    }

    /// Whether a JSON string, list or object is open, so that no mark can come next.
    pub fn is_inside_json(&self) -> bool {
        self.value.is_open()
    }

    /// Takes more text, and reports what is now certain.
    pub fn push(&mut self, text: &str, emit: Emit<'_>) {
        let syntax = self.syntax.clone();
        text.chars().for_each(|character| self.take(character, &syntax, emit));
        self.deliver(emit);
    }

    fn take(&mut self, character: char, syntax: &CallSyntax, emit: Emit<'_>) {
        self.held.push(character);
        let next = match (&self.place, &syntax.pairs) {
            (Place::BeforeName, _) => self.read_name(syntax, emit),
            (Place::AfterName, _) => self.read_after_name(syntax),
            (Place::Literal, None) => self.read_literal(character).map(|rest| (Place::BeforeName, rest)),
            (Place::Literal, Some(_)) => self.read_literal(character).map(|rest| (Place::AfterLiteral, rest)),
            (Place::AfterLiteral, Some(pairs)) => {
                pairs.after_value.strip(&self.held).map(|rest| (Place::BeforeKey, rest.len()))
            }
            (Place::BeforeKey, Some(pairs)) => self.read_end(syntax).or_else(|| self.read_key(pairs)),
            (Place::Text { .. }, Some(Pairs { text: Some(marks), .. })) => self.read_text(marks),
            _ => None,
        };
        // Each of those gives the next place, and how many of the held bytes belong to it.
        if let Some((place, rest)) = next {
            let held = mem::take(&mut self.held);
            self.place = place;
            held[held.len() - rest..].chars().for_each(|character| self.take(character, syntax, emit));
        }
    }

    fn read_name(&mut self, syntax: &CallSyntax, emit: Emit<'_>) -> Option<(Place, usize)> {
        let mut marks = syntax.frames.iter().filter_map(|frame| match self.tool {
            None => Some(&frame.opener),
            Some(_) => frame.between.as_ref(),
        });
        let (tool, rest) = marks.find_map(|mark| {
            let text = mark.strip(&self.held)?.trim_start();
            // One name may be the start of another.
            if self.tools.iter().any(|tool| tool.name.starts_with(text)) {
                return None;
            }
            let rests = self.tools.iter().map(|tool| text.strip_prefix(&tool.name));
            rests
                .enumerate()
                .filter_map(|(tool, rest)| Some((tool, rest?.len())))
                .min_by_key(|&(_, rest)| rest)
        })?;
        self.deliver(emit);
        emit(CallPiece::Name(&self.tools[tool].name));
        self.tool = Some(tool);
        Some((Place::AfterName, rest))
    }

    fn read_after_name(&mut self, syntax: &CallSyntax) -> Option<(Place, usize)> {
        let rest = syntax.after_name.strip(&self.held)?;
        if syntax.pairs.is_none() {
            return (rest.trim_start() == "{").then_some((Place::Literal, 1));
        }
        self.json.push('{');
        self.has_pair = false;
        Some((Place::BeforeKey, rest.len()))
    }

    fn read_literal(&mut self, character: char) -> Option<usize> {
        let is_in_word = character.is_ascii_alphanumeric() || "+-.".contains(character);
        if !self.value.is_open() && !is_in_word {
            match self.held.trim_start().chars().count() {
                0 => return None,
                1 => {}
                // A number or a constant ends only where something else starts.
                _ => return Some(character.len_utf8()),
            }
        }
        self.value.push(character, &mut self.json);
        (!self.value.is_open() && !is_in_word).then_some(0)
    }

    fn read_end(&mut self, syntax: &CallSyntax) -> Option<(Place, usize)> {
        let mut ends = syntax.frames.iter().flat_map(|frame| frame.between.iter().chain([&frame.closer]));
        ends.find_map(|mark| mark.strip(&self.held))?;
        self.json.push('}');
        Some((Place::BeforeName, self.held.len()))
    }

    fn read_key(&mut self, pairs: &Pairs) -> Option<(Place, usize)> {
        let text = if self.has_pair { pairs.separator.strip(&self.held)? } else { &self.held };
        let text = pairs.before_key.strip(text)?;
        let (key, rest) = text.split_at(text.find(pairs.end_of_key()?)?);
        let tool = &self.tools[self.tool?];
        let (mark, place) = match (tool.kinds.get(key.trim()).unwrap_or(&tool.other_kind), &pairs.text) {
            (ValueKind::Text(types), Some(marks)) => {
                (&marks.start, Place::Text { other_types: types.clone(), written: 0 })
            }
            _ => (&pairs.before_value, Place::Literal),
        };
        mark.strip(rest)?;
        self.json.push_str(if self.has_pair { ", \"" } else { "\"" });
        push_escaped(key.trim(), &mut self.json);
        self.json.push_str("\": ");
        if matches!(&place, Place::Text { other_types, .. } if other_types.is_empty()) {
            self.json.push('"');
        }
        self.has_pair = true;
        Some((place, 0))
    }

    fn read_text(&mut self, marks: &TextMarks) -> Option<(Place, usize)> {
        let Place::Text { other_types, written } = &mut self.place else { return None };
        if marks.first_pad.starts_with(&self.held) {
            return None;
        }
        let text = self.held.strip_prefix(&marks.first_pad).unwrap_or(&self.held);
        if let Some(padded) = text.strip_suffix(&marks.end) {
            let text = padded.strip_suffix(&marks.last_pad).unwrap_or(padded);
            if other_types.is_empty() {
                push_escaped(&text[*written..], &mut self.json);
                self.json.push('"');
            } else {
                self.json.push_str(&typed(text, other_types).unwrap_or(text.into()).to_string());
            }
            return Some((Place::BeforeKey, 0));
        }
        // A value that may be of another type waits for its end.
        if other_types.is_empty() {
            let may_end = |rest: &str| {
                let after_pad = rest.strip_prefix(&marks.last_pad).unwrap_or(rest);
                marks.last_pad.starts_with(rest) || marks.end.starts_with(after_pad)
            };
            let new = &text[*written..];
            let certain = new.char_indices().map(|(start, _)| start).find(|&start| may_end(&new[start..]));
            let certain = &new[..certain.unwrap_or(new.len())];
            push_escaped(certain, &mut self.json);
            *written += certain.len();
        }
        None
    }

    fn deliver(&mut self, emit: Emit<'_>) {
        if !self.json.is_empty() {
            emit(CallPiece::Arguments(&self.json));
            self.json.clear();
        }
    }
}

/// The value that `text` spells, if that is of one of the `types`.
fn typed(text: &str, types: &[&str]) -> Option<Value> {
    let value = match text.trim() {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        json => serde_json::from_str(json).ok()?,
    };
    let name = match &value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() || types.contains(&"number") => "number",
        Value::Number(_) => "integer",
        Value::String(_) => return None,
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    types.contains(&name).then_some(value)
}
