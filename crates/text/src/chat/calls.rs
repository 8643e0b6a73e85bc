//! How a model writes calls. One [`CallSyntax`] makes the grammar that enforces them, drives the
//! [`CallReader`] that takes them apart, and writes them into a history where the template does not.
//!
//! ```text
//! opener NAME after_name ARGUMENTS between NAME after_name ARGUMENTS closer
//! ```

mod known;
mod mark;
mod reader;
mod value;

pub(super) use mark::ID;
pub use mark::{Mark, Piece};
pub use reader::{CallPiece, CallReader, Signature, ValueKind};
use serde_json::Value;
pub use value::ValueReader;
pub(super) use value::spaced_json;

use super::ToolCall;

/// A model's way to write calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSyntax {
    /// What may surround a turn's calls. Histories are written with the first.
    pub frames: Vec<Frame>,
    /// Between a tool's name and its arguments.
    pub after_name: Mark,
    /// How arguments are written one by one. Without it, they are a JSON object.
    pub pairs: Option<Pairs>,
}

/// The text around a turn's calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Up to the first name.
    pub opener: Mark,
    /// From one call's arguments to the next name, if a turn can hold several calls.
    pub between: Option<Mark>,
    /// After the last arguments.
    pub closer: Mark,
    /// The start of the opener, if that alone shows that free text has become a call. Otherwise only
    /// the opener, the name of a tool and what follows a name do.
    pub sign: Option<String>,
}

/// Arguments as `before_key KEY before_value VALUE after_value`, as in XML or Python.
///
/// A value is JSON, or Python's spelling of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairs {
    /// Such as `<parameter=`.
    pub before_key: Mark,
    /// Such as `>` or `=`.
    pub before_value: Mark,
    /// Such as `</parameter>`.
    pub after_value: Mark,
    /// Between two pairs.
    pub separator: Mark,
    /// What surrounds a string instead, if strings are written as they are, with no quotes or escapes.
    pub text: Option<TextMarks>,
}

/// What surrounds a string that has no escapes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextMarks {
    /// Between the key and the string.
    pub start: Mark,
    /// White space that is no part of the string, if it comes first.
    pub first_pad: String,
    /// Likewise, if it comes last.
    pub last_pad: String,
    /// Ends the string, which therefore cannot hold it.
    pub end: String,
}

impl Pairs {
    /// Whether a reader can tell where this key starts and ends.
    pub fn can_write(&self, key: &str) -> bool {
        let is_plain = |character: char| !"<>()".contains(character) && Some(character) != self.end_of_key();
        !key.is_empty() && key == key.trim() && key.chars().all(is_plain)
    }

    fn end_of_key(&self) -> Option<char> {
        self.before_value.written().trim_start().chars().next()
    }
}

impl CallSyntax {
    /// The texts, without white space, at which free text becomes a call to one of `names`.
    pub fn triggers(&self, names: &[&str]) -> Vec<String> {
        let mut triggers = Vec::new();
        for frame in &self.frames {
            if let Some(sign) = &frame.sign {
                triggers.push(sign.clone());
                continue;
            }
            for opener in frame.opener.squeezed() {
                for after in self.after_name.squeezed() {
                    triggers.extend(names.iter().map(|name| format!("{opener}{name}{after}")));
                }
            }
        }
        triggers
    }

    /// Whether `text`, such as a control token's name, is part of what surrounds names and values.
    pub fn uses(&self, text: &str) -> bool {
        let mut marks = vec![&self.after_name];
        for frame in &self.frames {
            marks.extend([&frame.opener, &frame.closer].into_iter().chain(&frame.between));
        }
        let mut text_marks = None;
        if let Some(pairs) = &self.pairs {
            marks.extend([&pairs.before_key, &pairs.before_value, &pairs.after_value, &pairs.separator]);
            text_marks = pairs.text.as_ref();
        }
        marks.extend(text_marks.map(|marks| &marks.start));
        marks.iter().flat_map(|mark| mark.squeezed()).any(|mark| mark.contains(text))
            || text_marks.is_some_and(|marks| marks.end.contains(text))
    }

    /// Cuts the closers short at this name of a token that ends the model's turn.
    pub fn end_before(&mut self, end: &str) {
        for frame in &mut self.frames {
            if let Some((closer, _)) = frame.closer.written().split_once(end) {
                frame.closer = Mark::new(closer.trim_end());
            }
        }
    }

    /// The calls of one turn. Names and arguments pass through `quote`.
    pub(super) fn write(&self, calls: &[ToolCall], quote: impl Fn(&str) -> String) -> String {
        let frame = &self.frames[0];
        let between = frame.between.as_ref().map_or("\n", Mark::written);
        let write_one = |call: &ToolCall| {
            let arguments = self.write_arguments(&call.parsed_arguments());
            [&quote(&call.name), self.after_name.written(), &quote(&arguments)].concat()
        };
        let calls: Vec<_> = calls.iter().map(write_one).collect();
        [frame.opener.written(), &calls.join(between), frame.closer.written()].concat()
    }

    fn write_arguments(&self, arguments: &Value) -> String {
        let (Some(pairs), Some(entries)) = (&self.pairs, arguments.as_object()) else {
            return spaced_json(arguments);
        };
        let write_pair = |(key, value): (&String, &Value)| {
            let value = [pairs.before_value.written(), &value::python(value), pairs.after_value.written()];
            [pairs.before_key.written(), key, &value.concat()].concat()
        };
        entries.iter().map(write_pair).collect::<Vec<_>>().join(pairs.separator.written())
    }
}
