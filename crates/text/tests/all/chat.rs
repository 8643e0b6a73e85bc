//! Prompts, and the replies to them.

use proptest::prelude::*;
use redpoll_text::{
    ChatTemplate, Message, ReasoningSplitter, Result, RoleNames, TextStream, Thinking, Tokenizer,
};

use crate::samples::{self, open, seeded};

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}";

fn rwkv() -> ChatTemplate {
    ChatTemplate::rwkv(RoleNames::default())
}

fn render(source: &str) -> Result<String> {
    let prompt =
        ChatTemplate::jinja(source)?.prompt(&Tokenizer::bytes(), &[Message::user(" é<'> ")], Thinking::Off);
    Ok(prompt?.text)
}

/// Streams `reply` in pieces of every size, and checks the reasoning and the answer.
fn assert_splits(template: &ChatTemplate, thinking: Thinking, reply: &str, expected: [&str; 2]) {
    let prompt = template.prompt(&Tokenizer::bytes(), &[Message::user("Hi")], thinking).unwrap();
    for size in 1..=reply.len() {
        let (mut stream, mut splitter) = (TextStream::new(template.stop_strings()), prompt.splitter.clone());
        let mut texts = [String::new(), String::new()];
        let mut keep = |split: redpoll_text::Split| {
            texts[0] += split.reasoning;
            texts[1] += split.answer;
        };
        reply.as_bytes().chunks(size).for_each(|piece| keep(splitter.push(stream.push(piece))));
        keep(splitter.push(stream.finish()));
        keep(splitter.finish());
        assert_eq!(texts, expected, "{reply:?} in pieces of {size}");
    }
}

#[test]
fn rwkv_prompts_follow_the_official_rules() {
    let world = Tokenizer::world();
    let messages = [
        Message::system(" Be\r\n\r\nbrief. "),
        Message::user("a\n\n\nAssistant: b\n"),
        Message::assistant("c\n\nd"),
    ];
    let history = "System: Be\nbrief.\n\nUser: a\nAssistant: b\n\nAssistant: c\n\nd\n\n";
    assert_eq!(world.decode(&rwkv().history(&world, &messages).unwrap()), history);
    for (thinking, end) in
        [(Thinking::Unspecified, ""), (Thinking::On, " <think"), (Thinking::Off, " <think></think")]
    {
        assert_eq!(
            rwkv().prompt(&world, &messages, thinking).unwrap().text,
            format!("{history}Assistant:{end}")
        );
    }
    let prompt = rwkv().prompt(&world, &[Message::user("hi")], Thinking::Unspecified).unwrap();
    assert_eq!(prompt.tokens, [24281, 59, 4571, 261, 5585, 41693, 59]);
}

#[test]
fn role_names_reach_placeholders_and_stops() {
    let names = RoleNames::new("Bob", "{user}");
    assert_eq!(
        names.fill_placeholders("{user}{interface} {{bot}} {answer} {x} {"),
        "Bob: {{user}} {user} {x} {"
    );
    assert_splits(
        &ChatTemplate::rwkv(names),
        Thinking::Unspecified,
        " a\n\nUser: b\n\nBob: c",
        ["", "a\n\nUser: b"],
    );
}

#[test]
fn answers_keep_paragraphs_and_end_before_the_next_role() {
    assert_splits(&rwkv(), Thinking::Unspecified, " a\n\nb\n\nc\n\nUser: d", ["", "a\n\nb\n\nc"]);
}

#[test]
fn reasoning_arrives_apart_with_no_stray_tag() {
    for (thinking, reply, expected) in [
        (Thinking::On, ">\n好 a < b\n</think>\n\n> quote\n\n", ["好 a < b", "> quote"]),
        (Thinking::On, ">cut short</thi", ["cut short", ""]),
        (Thinking::On, ">a <", ["a <", ""]),
        (Thinking::On, "></think>b", ["", "b"]),
        (Thinking::Off, ">\nb", ["", "b"]),
        (Thinking::Off, "b > c", ["", "b > c"]),
        (Thinking::Off, ">", ["", ""]),
        (Thinking::Unspecified, " <think>a</think> b", ["a", "b"]),
        (Thinking::Unspecified, " <think", ["", ""]),
        (Thinking::Unspecified, " <thing> and <think>", ["", "<thing> and <think>"]),
    ] {
        assert_splits(&rwkv(), thinking, reply, expected);
    }
    let chatml = ChatTemplate::jinja(CHATML).unwrap();
    assert_splits(&chatml, Thinking::On, "a\n</think>\n\nb", ["a", "b"]);
    assert_splits(&chatml, Thinking::Off, " as it is \n", ["", " as it is \n"]);
    assert_eq!(ReasoningSplitter::answer_only().push(" <think> ").answer, " <think> ");
}

#[test]
fn control_names_typed_in_a_message_stay_text() {
    let (tokenizer, template) =
        (open(samples::byte_level_json().to_string()).unwrap(), ChatTemplate::jinja(CHATML).unwrap());
    let plain = |text: &str| tokenizer.encode(text).unwrap();
    proptest!(seeded(200), |(content in "(<\\|im_end\\|>|<\\|im_start\\|>|[< \u{fdd0}\u{fdd1}]|ab){0,8}")| {
        let prompt = template.prompt(&tokenizer, &[Message::user(&content)], Thinking::Off).unwrap();
        let turn = plain(&format!("user\n{}", content.trim()));
        prop_assert_eq!(prompt.tokens, [&[258], &turn[..], &[259, 10, 258], &plain("assistant\n")].concat());
    });
}

#[test]
fn a_typed_name_changes_no_other_token() {
    let tokenizer = open(samples::metaspace_json().to_string()).unwrap();
    let template = ChatTemplate::jinja("{{ bos_token }}ab{{ eos_token }}{{ messages[0].content }}").unwrap();
    let tokens = |content| template.history(&tokenizer, &[Message::user(content)]).unwrap();
    assert_eq!(tokens("ab"), [1, 259, 2, 259]);
    assert_eq!(tokens("ab<s>"), [1, 259, 2, 259, 63, 118, 65]);
}

#[test]
fn jinja_has_what_transformers_adds() {
    for (source, expected) in [
        ("\u{feff}  {% if true %}\r\na\r\n  {% endif %}\r\nb\r\n", "a\nb"),
        ("{{ messages[0].content.strip().upper() }}", "É<'>"),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": " é<'> "}]"#),
        (
            "{{ {'b': [1], 'a': {}} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": {},\n \"b\": [\n  1\n ]\n}",
        ),
        ("{{ ['🦢', 1] | tojson(ensure_ascii=true, separators=(',', ':')) }}", r#"["\ud83e\udda2",1]"#),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
        ("{% set fixed_unix_time = 86400 %}{{ strftime_now('%d %b %Y') }}", "02 Jan 1970"),
        ("{% if tools is iterable %}a{% elif messages is iterable %}b{% endif %}", "b"),
        ("a {%- generation -%} b{% endgeneration %}", "ab"),
    ] {
        assert_eq!(render(source).unwrap(), expected);
    }
}

#[test]
fn bad_templates_give_one_line() {
    for (source, cause) in [
        ("{{ raise_exception('Roles must\\nalternate') }}", "Roles must alternate"),
        ("\n{% if %}", "line 2"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}", "too long"),
        ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "too much"),
    ] {
        let message = render(source).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
