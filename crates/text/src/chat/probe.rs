//! Learns what a Jinja template does with tools and system turns, by having it write some.

use std::{collections::HashMap, ops::Range};

use serde_json::{Deserializer, Value};

use super::{
    Message, Thinking, Tool, ToolCall,
    calls::{CallPiece, CallReader, CallSyntax, Frame, ID, Mark, Pairs, Signature, TextMarks, ValueKind},
    jinja::Jinja,
    reasoning::ReasoningSplitter,
    tools::ToolUse,
    variables::{self, Demands},
};
use crate::Tokenizer;

const NAMES: [&str; 2] = ["probe_first", "probe_second"];
const IDS: [&str; 2] = ["probe0001", "probe0002"];
const TEXT: &str = "Probe text.";
const ARGUMENTS: &str = r#"{"probe_a": "Alpha", "probe_b": 4711, "probe_c": "Gamma"}"#;
/// The keys and values of [`ARGUMENTS`].
const WORDS: [&str; 6] = ["probe_a", "Alpha", "probe_b", "4711", "probe_c", "Gamma"];
const PARAMETERS: &str = r#"{"type": "object", "required": [], "properties": {
    "probe_a": {"type": "string", "description": "A."},
    "probe_b": {"type": "integer", "description": "B."},
    "probe_c": {"type": "string", "description": "C."}}}"#;
/// Anything longer is not a mark around a call, but text that the template has moved.
const MAX_MARK_BYTES: usize = 160;

/// False if the template shows a user's text, but refuses or drops a system turn.
pub fn has_system_turn(jinja: &Jinja) -> bool {
    let shows_text = |messages: &[Message]| {
        let variables = variables::of(messages, &[], None, Demands::default());
        jinja.render(&Tokenizer::bytes(), variables).is_ok_and(|text| text.contains(TEXT))
    };
    shows_text(&[Message::system(TEXT), Message::user("Hi")]) || !shows_text(&[Message::user(TEXT)])
}

/// `None` unless the template shows the tools, and has a syntax for calls that can be read back.
pub fn tool_use(jinja: &Jinja) -> Option<ToolUse> {
    let mut probe = Probe { jinja, tokenizer: Tokenizer::bytes(), demands: Demands::default() };
    let prompt = probe.render(&[], Some(Thinking::Unspecified)).filter(|text| text.contains(NAMES[1]))?;
    let learnt = probe.syntax().or_else(|| {
        probe.demands.text_arguments = true;
        probe.syntax()
    });
    let writes_calls = learnt.is_some();
    let syntax = learnt.or_else(|| CallSyntax::implied_by(&prompt))?;
    let shows_result = |id: &str| {
        let call = Message::assistant("")
            .with_tool_calls(writes_calls.then(|| ToolCall::new(id, NAMES[0], ARGUMENTS)));
        probe.render(&[call, Message::tool(id, TEXT)], None).is_some_and(|text| text.contains(TEXT))
    };
    let shows_results = shows_result(IDS[0]);
    let demands = Demands { short_ids: shows_results && !shows_result("1"), ..probe.demands };
    Some(ToolUse { syntax, shows_tools: true, writes_calls, shows_results, demands })
}

struct Probe<'a> {
    jinja: &'a Jinja,
    tokenizer: Tokenizer,
    demands: Demands,
}

/// The marks of a syntax that depend on how arguments are written.
struct Inside {
    after_name: String,
    pairs: Option<Pairs>,
    between: Option<String>,
    closer: String,
}

impl Probe<'_> {
    /// A user's turn, and then `turns`.
    fn render(&self, turns: &[Message], reply: Option<Thinking>) -> Option<String> {
        let tools = NAMES.map(|name| Tool::new(name, "A tool.", PARAMETERS));
        let messages = [&[Message::user("Hi")], turns].concat();
        self.jinja.render(&self.tokenizer, variables::of(&messages, &tools, reply, self.demands)).ok()
    }

    /// What a model would write for `count` calls: their turn, less what it shares with a turn of text.
    fn calls(&self, count: usize, arguments: &str) -> Option<String> {
        let answer = self.render(&[Message::assistant(TEXT)], None)?;
        let (before, after) = answer.rsplit_once(TEXT)?;
        let calls = (0..count).map(|index| ToolCall::new(IDS[index], NAMES[index], arguments));
        let whole = self.render(&[Message::assistant("").with_tool_calls(calls)], None)?;
        let text = whole[shared_start(&whole, before)..].trim_end();
        let text = &text[..text.len() - shared_end(text, after.trim())];
        let text = text.rsplit(ReasoningSplitter::END_OF_REASONING).next()?.trim();
        // A template that gives each call a turn of its own has no way to write several in one.
        (after.trim().is_empty() || !text.contains(after.trim())).then(|| text.into())
    }

    fn syntax(&self) -> Option<CallSyntax> {
        let one = self.calls(1, ARGUMENTS)?;
        let (opener, rest) = one.split_once(NAMES[0])?;
        let inside = self.json(rest).or_else(|| self.pairs(rest))?;
        let marks = [opener, &inside.after_name, &inside.closer];
        if opener.trim().is_empty() || marks.iter().any(|mark| mark.len() > MAX_MARK_BYTES) {
            return None;
        }
        let mut syntax = CallSyntax {
            frames: vec![Frame {
                opener: mark(opener),
                between: inside.between.filter(|text| !text.trim().is_empty()).as_deref().map(mark),
                closer: mark(&inside.closer),
                sign: sign(opener),
            }],
            after_name: mark(&inside.after_name),
            pairs: inside.pairs,
        };
        if !self.calls(2, ARGUMENTS).is_some_and(|two| reads_back(&syntax, &two, 2)) {
            syntax.frames[0].between = None;
        }
        reads_back(&syntax, &one, 1).then_some(syntax)
    }

    /// `rest` follows the name of a single call.
    fn json(&self, rest: &str) -> Option<Inside> {
        let arguments = find_arguments(rest)?;
        let between = self.calls(2, ARGUMENTS).and_then(|two| {
            let (first, _) = two.split_once(NAMES[1])?;
            Some(first[find_arguments(first)?.end..].into())
        });
        let closer = rest[arguments.end..].into();
        Some(Inside { after_name: rest[..arguments.start].into(), pairs: None, between, closer })
    }

    /// A call with no arguments shows where the marks around pairs end, and those around calls begin.
    fn pairs(&self, mut rest: &str) -> Option<Inside> {
        let mut gaps = [""; WORDS.len()];
        for (gap, word) in gaps.iter_mut().zip(WORDS) {
            (*gap, rest) = rest.split_once(word)?;
        }
        let [before_first, before_text, text_to_key, before_number, number_to_key, _] = gaps;
        let empty = self.calls(1, "{}")?;
        let (_, bare) = empty.split_once(NAMES[0])?;
        let (after_name, closer) = bare.split_at(shared_start(bare, before_first));
        let before_key = before_first[after_name.len()..].trim_start();
        let after_text = rest.strip_suffix(closer.trim())?.trim_end();
        let separator = text_to_key.strip_prefix(after_text)?.strip_suffix(before_key)?;
        let after_number =
            number_to_key.strip_suffix(before_key)?.trim_end().strip_suffix(separator.trim())?;

        let start = before_text.trim_end();
        let end = after_text.trim_start();
        let text = (!["'", "\""].contains(&end)).then(|| TextMarks {
            start: Mark::new(start),
            first_pad: before_text[start.len()..].into(),
            last_pad: after_text[..after_text.len() - end.len()].into(),
            end: end.into(),
        });
        let pairs = Pairs {
            before_key: Mark::new(before_key),
            before_value: Mark::new(before_number),
            after_value: Mark::new(after_number),
            separator: Mark::new(separator),
            text,
        };
        let between = self.calls(2, "{}").and_then(|two| {
            let (_, between) = two.split_once(NAMES[1])?.0.split_once(NAMES[0])?;
            between.strip_prefix(after_name).map(String::from)
        });
        Some(Inside { after_name: after_name.into(), pairs: Some(pairs), between, closer: closer.into() })
    }
}

/// A mark for a template's text, with the spellings that its models also write.
fn mark(text: &str) -> Mark {
    let mut text = IDS.iter().fold(text.to_owned(), |text, id| text.replace(id, ID));
    // Some templates number the calls.
    for number in ["0", "1"] {
        text = text.replace(&format!("\"{number}\""), &format!("\"{ID}\""));
        text = text.replace(&format!(":{number}<"), &format!(":{ID}<"));
    }
    // Mistral's models often leave out the id, and Llama 3's copy the form in which tools are listed.
    Mark::new(&text)
        .or_with(&format!("[CALL_ID]{ID}"), "")
        .or_with(&format!(r#", "id": "{ID}""#), "")
        .or_with(r#"{"name":"#, r#"{"type": "function", "name":"#)
        .or_with(r#"{"name":"#, r#"{"type": "function", "function":"#)
        .or_with(r#""parameters":"#, r#""arguments":"#)
}

/// The tag that starts `opener`, if one does.
fn sign(opener: &str) -> Option<String> {
    let word = opener.split_whitespace().next()?;
    let end = match word.as_bytes() {
        [b'<', ..] => word.find('>'),
        [b'[', b'A'..=b'Z', ..] => word.find(']'),
        _ => None,
    };
    Some(word[..=end?].into())
}

/// Where [`ARGUMENTS`] are in `text`, as JSON.
fn find_arguments(text: &str) -> Option<Range<usize>> {
    text.match_indices('{').find_map(|(start, _)| {
        let mut values = Deserializer::from_str(&text[start..]).into_iter::<Value>();
        are_arguments(&values.next()?.ok()?).then(|| start..start + values.byte_offset())
    })
}

fn are_arguments(value: &Value) -> bool {
    serde_json::from_str::<Value>(ARGUMENTS).is_ok_and(|arguments| arguments == *value)
}

/// Whether `syntax` finds in `text` the `count` calls that the template was given.
fn reads_back(syntax: &CallSyntax, text: &str, count: usize) -> bool {
    let kinds = HashMap::from([WORDS[0], WORDS[4]].map(|key| (key.into(), ValueKind::Text(Vec::new()))));
    let tools =
        NAMES.map(|name| Signature { name: name.into(), kinds: kinds.clone(), ..Signature::default() });
    let mut calls = Vec::<(String, String)>::new();
    CallReader::new(syntax.clone(), tools.into()).push(text, &mut |piece| match (piece, calls.last_mut()) {
        (CallPiece::Name(name), _) => calls.push((name.into(), String::new())),
        (CallPiece::Arguments(json), Some((_, arguments))) => arguments.push_str(json),
        (CallPiece::Arguments(_), None) => {}
    });
    calls.iter().map(|(name, _)| name).eq(&NAMES[..count])
        && calls.iter().all(|(_, json)| serde_json::from_str(json).is_ok_and(|value| are_arguments(&value)))
}

/// The length of what two texts start with. `<think>` and `<call>` share nothing: a tag is not cut.
fn shared_start(text: &str, other: &str) -> usize {
    let len = text.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    text[..len]
        .rfind('<')
        .filter(|&start| !text[start..len].contains('>') && len < other.len())
        .unwrap_or(len)
}

/// As [`shared_start`], for their ends.
fn shared_end(text: &str, other: &str) -> usize {
    let pairs = text.chars().rev().zip(other.chars().rev());
    let len: usize = pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    let shared = &text[text.len() - len..];
    if len == other.len() { len } else { shared.find('<').map_or(0, |start| len - start) }
}
