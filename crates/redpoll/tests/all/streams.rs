//! From tokens to text, on models that follow a script.

use std::ops::ControlFlow;

use redpoll::{Completion, Event, FinishReason, GenerateOptions, Message, Model, Prompt, Request, Scheduler};
use redpoll_formats::{Array, Checkpoint, Metadata, Value, gguf};
use redpoll_testkit::{RwkvSpec, Version};

use crate::{
    support::open,
    text_support::{saying, scripted},
};

fn greedy() -> GenerateOptions {
    GenerateOptions::default().temperature(0.0).max_tokens(30)
}

/// The completion and its pieces of text, which are checked to join to it.
fn stream(model: &Model, prompt: impl Into<Prompt>, options: &GenerateOptions) -> (Completion, Vec<String>) {
    let (mut pieces, mut reasoning, mut tokens) = (Vec::new(), String::new(), Vec::new());
    let completion = Scheduler::new(model, 1).run(Request::new(model, prompt, options).unwrap(), |event| {
        match event {
            Event::Text(piece) => pieces.push(piece.to_owned()),
            Event::Reasoning(piece) => reasoning.push_str(piece),
            Event::Token(token) => tokens.push(token.id),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    let completion = completion.unwrap();
    assert_eq!(
        (&pieces.concat(), &reasoning, &tokens),
        (&completion.text, &completion.reasoning, &completion.tokens)
    );
    (completion, pieces)
}

fn ending(model: &Model, options: GenerateOptions) -> (String, FinishReason) {
    let completion = stream(model, "?", &options).0;
    (completion.text, completion.finish_reason)
}

#[test]
fn held_text_arrives_and_every_kind_of_stop_applies() {
    use FinishReason::{Length, Stop};
    let model = saying(&["one", " two", "。\n", "three"]);
    assert_eq!(ending(&model, greedy().stop("two\nX").max_tokens(2)), ("one two".into(), Length));
    assert_eq!(ending(&model, greedy().stop("three!").stop("")), ("one two。\nthree".into(), Stop));
    assert_eq!(ending(&model, greedy().stop("\n")), ("one two。".into(), Stop));
    assert_eq!(ending(&model, greedy().stop("e t").max_tokens(2)), ("on".into(), Stop));
    assert_eq!(ending(&model, greedy().stop_token(28329)), ("one two".into(), Stop));
    assert_eq!(ending(&model, greedy().max_tokens(0)), (String::new(), Length));
}

#[test]
fn characters_arrive_whole_and_bad_bytes_stall_nothing() {
    let model = open(scripted(&[3319, 167, 163, 256, 19232, 98, 0]).file());
    assert_eq!(stream(&model, "?", &greedy()).1, ["🦢", "\u{fffd}", "\u{fffd}", "a"]);
    assert_eq!(ending(&model, greedy().max_tokens(2)).0, "\u{fffd}");
}

#[test]
fn cancelling_delivers_what_was_held_back() {
    let model = saying(&["one", " two", " three"]);
    let request = Request::new(&model, "?", &greedy().stop("one two!")).unwrap();
    let (mut bytes, mut text) = (Vec::<u8>::new(), String::new());
    let completion = Scheduler::new(&model, 1).run(request, |event| {
        match event {
            Event::Token(token) => bytes.extend(token.bytes),
            Event::Text(piece) => text += piece,
            _ => {}
        }
        if bytes == b"one two" { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert_eq!((text.as_str(), completion.unwrap().finish_reason), ("one two", FinishReason::Cancelled));
}

#[test]
fn ids_without_text_are_never_chosen() {
    let model = open(scripted(&[65_530]).file());
    for options in [greedy(), greedy().temperature(1.0).top_p(1.0), greedy().logit_bias(65_535, 100.0)] {
        assert!(stream(&model, "?", &options.max_tokens(3)).0.tokens.iter().all(|&token| token < 65_530));
    }
}

#[test]
fn an_answer_keeps_its_paragraphs_and_ends_before_the_next_turn() {
    let model = saying(&[" One", "\n\n", "Two", "\n\n\n", "Three", "。\n", "\n", "User", ":", " Bye"]);
    let raw = stream(&model, "?", &greedy()).0;
    assert_eq!(raw.text, " One\n\nTwo\n\n\nThree。\n\nUser: Bye");
    let reply = stream(&model, Message::user("Hi"), &greedy().thinking(false)).0;
    assert_eq!((reply.text.as_str(), reply.finish_reason), ("One\n\nTwo\n\n\nThree。", FinishReason::Stop));
}

#[test]
fn reasoning_is_kept_apart_from_the_answer() {
    let parts = |model: &Model, options: GenerateOptions| {
        let completion = stream(model, Message::user("Hi"), &options).0;
        format!("{}|{}", completion.reasoning, completion.text)
    };
    // The tag that the prompt leaves open ends within the first token.
    let model = saying(&[">-", "Well", "🦢", " so", "</", "th", "ink", ">", "Yes"]);
    assert_eq!(parts(&model, greedy().thinking(true)), "-Well🦢 so|Yes");
    assert_eq!(parts(&model, greedy().thinking(true).max_tokens(8)), "-Well🦢 so|");
    // A budget never cuts a character or the model's own closing tag.
    let budgets = ["-|Yes", "-Well|Yes", "-Well🦢|Yes", "-Well🦢|Yes", "-Well🦢|Yes"];
    for (budget, expected) in (1..12).zip(budgets.into_iter().chain(["-Well🦢 so|Yes"; 6])) {
        assert_eq!(parts(&model, greedy().thinking_budget(budget)), expected, "{budget}");
    }
    let direct = saying(&[">", "\n", "Yes"]);
    assert_eq!(parts(&direct, greedy().thinking(false)), "|Yes");
    assert_eq!(parts(&direct, greedy().thinking_budget(0)), "|Yes");
}

#[test]
fn a_gguf_file_brings_its_vocabulary_but_a_blank_line_ends_nothing() {
    let source = RwkvSpec { vocab: 262, ..RwkvSpec::new(Version::V7) }.build().file();
    let bytes = (0..=255).map(|byte| format!("\\x{byte:02x}"));
    let tokens = ["<s>".to_owned()]
        .into_iter()
        .chain(bytes)
        .chain(["hi", "b1", "b2", "b3", "\\n\\n"].map(String::from));
    let vocabulary = [
        ("model", Value::String("rwkv".into())),
        ("tokens", Value::Array(Array::String(tokens.collect()))),
        ("token_type", Value::Array(Array::I32([vec![3], vec![1; 261]].concat()))),
        ("eos_token_id", Value::U32(0)),
        ("eot_token_id", Value::U32(261)),
    ];
    let metadata: Metadata =
        vocabulary.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    gguf::write(&Checkpoint::open(&source).unwrap(), &metadata, &path, |_| ControlFlow::Continue(()))
        .unwrap();

    let model = open(path);
    assert_eq!(model.tokenizer().unwrap().encode("hi!").unwrap(), [257, 34]);
    assert_eq!(ending(&model, greedy().logit_bias(261, 100.0).max_tokens(2)).0, "\n\n\n\n");
    assert_eq!(ending(&model, greedy().logit_bias(0, 100.0)), (String::new(), FinishReason::Stop));
}
