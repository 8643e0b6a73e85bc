//! Learns how a Jinja template writes calls, by having it write some.

use std::ops::Range;

use serde_json::{Deserializer, Map, Value, json};

use super::{
    CallSyntax, Message, Repetition, Tool, ToolCall,
    jinja::Jinja,
    variables::{self, Demands},
};
use crate::Tokenizer;

const NAMES: [&str; 2] = ["probe_first", "probe_second"];
/// Mistral's templates take nine letters or digits, and nothing else.
const IDS: [&str; 2] = ["probe0001", "probe0002"];
const TEXT: &str = "Probe text.";

/// `None` unless the template shows the tools, a result, and a call as a JSON object that starts with its name.
pub fn call_syntax(jinja: &Jinja) -> Option<CallSyntax> {
    let parameters = r#"{"type":"object","properties":{"x":{"type":"integer","description":"X."}}}"#;
    let (tools, tokenizer) = (NAMES.map(|name| Tool::new(name, "A tool.", parameters)), Tokenizer::bytes());
    let render = |turns: &[Message]| {
        jinja
            .render(
                &tokenizer,
                variables::of(&[&[Message::user("Hi")], turns].concat(), &tools, None, Demands::default()),
            )
            .ok()
    };
    let calling = |count| {
        Message::assistant("")
            .with_tool_calls((0..count).map(|n| ToolCall::new(IDS[n], NAMES[n], r#"{"x":1}"#)))
    };

    let answer = render(&[Message::assistant(TEXT)])?;
    let (before, after) = answer.split_once(TEXT)?;
    if !before.contains(NAMES[1]) || !render(&[calling(1), Message::tool(IDS[0], TEXT)])?.contains(TEXT) {
        return None;
    }

    let one = render(&[calling(1)])?;
    let (call, key) = find_call(&one, NAMES[0])?;
    let shared = one.chars().zip(before.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    // `<think>` before a text and `<call>` before a call start alike.
    let opener = one.get(one[..shared].trim_end_matches(['<', '|']).len()..call.start)?.trim();
    let closer = one[call.end..].trim_end().strip_suffix(after.trim())?.trim();

    let two = render(&[calling(2)]).unwrap_or_default();
    let spans = find_call(&two, NAMES[0]).zip(find_call(&two, NAMES[1]));
    let repetition = match spans.and_then(|((first, _), (second, _))| two.get(first.end..second.start)) {
        Some(between) if squeezed(between) == squeezed(closer) + &squeezed(opener) => Repetition::Whole,
        Some(between) if between.trim() == "," => Repetition::Separated(",".into()),
        _ => Repetition::Never,
    };
    // Anything long is not a mark around the call, but text that the template has moved.
    let is_mark = |text: &str| text.len() <= 64 && !text.contains("\"name\"");
    (is_mark(opener) && is_mark(closer)).then(|| CallSyntax {
        opener: opener.into(),
        closer: closer.into(),
        key,
        repetition,
    })
}

/// Whether the template refuses an id of another length.
pub fn demands(jinja: &Jinja) -> Demands {
    let call = Message::assistant("").with_tool_calls([ToolCall::new("1", NAMES[0], "{}")]);
    let messages = [Message::user("Hi"), call, Message::tool("1", TEXT)];
    let variables = variables::of(&messages, &[], None, Demands::default());
    Demands { short_ids: jinja.render(&Tokenizer::bytes(), variables).is_err(), text_arguments: false }
}

/// False if the template shows a user's text, but refuses or drops a system turn.
pub fn has_system_turn(jinja: &Jinja) -> bool {
    let shows_text = |messages: &[Message]| {
        let variables = variables::of(messages, &[], None, Demands::default());
        jinja.render(&Tokenizer::bytes(), variables).is_ok_and(|text| text.contains(TEXT))
    };
    shows_text(&[Message::system(TEXT), Message::user("Hi")]) || !shows_text(&[Message::user(TEXT)])
}

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Where the call to `name` is, and the key of its arguments.
fn find_call(text: &str, name: &str) -> Option<(Range<usize>, String)> {
    text.rmatch_indices('{').find_map(|(start, _)| {
        let mut objects = Deserializer::from_str(&text[start..]).into_iter::<Map<String, Value>>();
        let mut entries = objects.next()?.ok()?.into_iter();
        let (first, (key, arguments)) = (entries.next()?, entries.next()?);
        let is_word = key.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '_');
        (first == ("name".into(), json!(name)) && arguments == json!({"x": 1}) && is_word)
            .then(|| (start..start + objects.byte_offset(), key))
    })
}
