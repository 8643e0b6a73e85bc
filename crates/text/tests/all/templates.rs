//! Jinja as Python runs it. Each expected text is what jinja2 3.1 writes with the settings of `transformers`.

use redpoll_text::{ChatTemplate, Message, Result, Thinking, Tokenizer};

fn render(source: &str) -> Result<String> {
    let messages = [Message::user("a"), Message::assistant("b"), Message::user("c")];
    Ok(ChatTemplate::jinja(source)?.prompt(&Tokenizer::bytes(), &messages, Thinking::Off)?.text)
}

#[test]
fn values_slices_and_methods_are_pythons() {
    for (source, expected) in [
        (
            r#"{% for m in messages[::-1] %}{{ m.content }}{% endfor %}{{ messages[:0][::-1] | length }}"#,
            r#"cba0"#,
        ),
        (r#"{{ 'abcd'[3:0:-1] }} {{ 'abcd'[1:3:-1] }}|{{ ''[::-1] }}"#, r#"dcb |"#),
        (
            r#"{{ {'a': "it's", 'b': [false, none, (1, 2.0)]} }}"#,
            r#"{'a': "it's", 'b': [False, None, (1, 2.0)]}"#,
        ),
        (r#"{{ '' ~ messages[0] }} {{ ['x'] | string }}"#, r#"{'role': 'user', 'content': 'a'} ['x']"#),
        (
            r#"{{ 1e-7 }} {{ 1e16 | string }} {{ [0.0001, 2.5e-5, 3.0] | tojson }}"#,
            r#"1e-07 1e+16 [0.0001, 2.5e-05, 3.0]"#,
        ),
        (
            r#"{{ {1: 'é'} | tojson(true) }} {{ {'a': 1}.items() | list | tojson }}"#,
            r#"{"1": "\u00e9"} [["a", 1]]"#,
        ),
        (r#"{{ 'a' is sequence }} {{ {} is sequence }} {{ none is sequence }}"#, r#"True True False"#),
        (
            r#"{{ 'a.b.c'.rsplit('.', 1) }} {{ 'a.b.c'.rpartition('.') }}"#,
            r#"['a.b', 'c'] ('a.b', '.', 'c')"#,
        ),
        (r#"{{ 'éab'.index('b') }} {{ 'aab'.removeprefix('a') }} {{ [5, 6].index(6) }}"#, r#"2 ab 1"#),
    ] {
        assert_eq!(render(source).unwrap(), expected);
    }
}

#[test]
fn hostile_templates_are_errors() {
    let repeat = |step: &str, end: &str| {
        format!(
            "{{% set n = namespace(x='ab') %}}{{% for _ in range(300) %}}{{% set n.x = {step} %}}{{% endfor %}}{end}"
        )
    };
    for source in [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        format!("{{{{ {}1{} }}}}", "(".repeat(100_000), ")".repeat(100_000)),
        format!("{{{{ 1{} }}}}{{{{ 1 // 0 }}}}", "+x".repeat(3000)),
        "{{ 'a' * 99999999999 }}".into(),
        "{{ range(9999999999) | list }}".into(),
        repeat("[n.x]", "{{ n.x | tojson }}"),
    ] {
        assert!(render(&source).is_err(), "{source:.80}");
    }
}
