//! Options, prompts and results as JSON.

use redpoll::{ErrorKind, GenerateOptions, Message, Prompt, Tool, ToolCall, ToolChoice, internal::json};
use serde_json::{Value, json};

use crate::text_support::{letters, models};

#[track_caller]
fn assert_reads(value: Value, is_chat: bool, expected: GenerateOptions) {
    assert_eq!(format!("{:?}", json::generate_options(&value, is_chat).unwrap()), format!("{expected:?}"));
}

#[test]
fn every_option_reaches_its_setter() {
    let all = json!({
        "max_tokens": 20.0, "temperature": 2, "top_k": 3, "top_p": 0.4, "min_p": 0.05, "typical_p": 0.6,
        "repeat_penalty": 1.7, "repeat_window": 8, "presence_penalty": -0.9, "frequency_penalty": 0.1,
        "penalty_decay": 0.11, "seed": u64::MAX, "thinking": true, "thinking_budget": 12, "logprobs": 13,
        "logit_bias": {"14": -1.5}, "ban": [15], "stop": ["x", "y"], "stop_token": [16],
        "cfg_scale": 1.5, "negative_prompt": "no",
    });
    let none = GenerateOptions::default;
    let expected = (none().max_tokens(20).temperature(2.0).top_k(3).top_p(0.4).min_p(0.05).typical_p(0.6))
        .repeat_penalty(1.7)
        .repeat_window(8)
        .presence_penalty(-0.9)
        .frequency_penalty(0.1)
        .penalty_decay(0.11);
    let expected = expected.seed(u64::MAX).thinking(true).thinking_budget(12).logprobs(13);
    let expected = expected.logit_bias(14, -1.5).ban(15).stop("x").stop("y").stop_token(16);
    assert_reads(all.clone(), false, expected.clone().guidance(1.5, "no"));
    assert_reads(all, true, expected.guidance(1.5, Message::user("no")));
    assert_reads(json!({"stop": "x", "seed": null, "cfg_scale": 1}), false, none().stop("x"));
    assert_reads(Value::Null, false, none());
}

#[test]
fn schemas_and_tools_are_read() {
    let (none, schema) = (GenerateOptions::default, json!({"type": "object"}));
    for value in [schema.clone(), json!(schema.to_string())] {
        assert_reads(json!({"json_schema": value}), false, none().json_schema(schema.to_string()));
    }
    assert_reads(
        json!({"json_object": true, "tool_choice": "none"}),
        true,
        none().json_object().tool_choice(ToolChoice::None),
    );
    let tools = json!([{"name": "a"}, {"name": "b", "description": "c", "parameters": schema}]);
    let expected = none().tool(Tool::new("a", "", "")).tool(Tool::new("b", "c", schema.to_string()));
    let expected = expected.tool_choice(ToolChoice::Named("b".into())).parallel_tool_calls(false);
    assert_reads(
        json!({"tools": tools, "tool_choice": {"name": "b"}, "parallel_tool_calls": false}),
        true,
        expected,
    );
}

#[test]
fn wrong_options_are_refused_by_name() {
    for (value, expected) in [
        (json!([]), "the options must be an object, not []"),
        (json!({"temp": null}), "unknown name \"temp\" in the options; the names are max_tokens, "),
        (json!({"max_tokens": -1}), "`max_tokens` in the options must be a whole number, 0 or more, not -1"),
        (json!({"top_k": 1.5}), "`top_k`"),
        (json!({"seed": 1e17}), "`seed`"),
        (json!({"top_p": "é".repeat(99)}), "éé..."),
        (json!({"ban": [1u64 << 32]}), "`ban` in the options must be a list, each item a token id"),
        (json!({"stop": [1]}), "`stop`"),
        (json!({"logit_bias": {"a": 1}}), "`logit_bias`"),
        (json!({"json_schema": 1}), "`json_schema`"),
        (json!({"tool_choice": "any"}), "`tool_choice`"),
        (json!({"tools": [{"name": "a", "strict": true}]}), "unknown name \"strict\" in tools[0]"),
        (json!({"cfg_scale": 2}), "guidance needs both"),
        (json!({"cfg_scale": 2, "negative_prompt": 3}), "`negative_prompt` must be"),
    ] {
        let error = json::generate_options(&value, false).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(expected),
            "{error}"
        );
    }
}

#[test]
fn prompts_are_text_tokens_or_messages() {
    let call = Message::assistant("").with_tool_calls([ToolCall::new("1", "get", "{}")]);
    let turns = vec![Message::system("a\0"), Message::user("b"), call, Message::tool("1", "c")];
    assert_eq!(json::prompt(&turns.iter().map(json::message).collect()).unwrap(), Prompt::Messages(turns));
    assert_eq!(json::prompt(&json!("a")).unwrap(), Prompt::from("a"));
    assert_eq!(json::prompt(&json!([1, 2])).unwrap(), Prompt::Tokens(vec![1, 2]));
    for (value, expected) in [
        (json!(["a"]), "the prompt must be"),
        (json!([{"role": "user"}]), "`content` is missing from messages[0]"),
        (json!([{"role": "bot", "content": ""}]), "the role \"bot\""),
        (json!([{"role": "user", "content": "", "mood": 1}]), "unknown name \"mood\""),
        (json!([{"role": "user", "content": ""}, 4]), "messages[1] must be an object"),
    ] {
        let error = json::prompt(&value).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_completion_keeps_its_numbers() {
    let [model, _] = &models();
    let completion = model.generate("abc", &letters(model, 2).prompt_logprobs(0)).unwrap();
    let value = json::completion(&completion);
    assert_eq!((&value["text"], &value["tokens"]), (&json!(completion.text), &json!(completion.tokens)));
    assert_eq!((&value["prompt_tokens"], &value["finish_reason"]), (&json!(3), &json!("length")));
    assert_eq!(value["logprobs"][1]["logprob"].as_f64().unwrap() as f32, completion.logprobs[1].chosen);
    let scored = json::number(completion.prompt_logprobs[1].chosen);
    assert_eq!(value["prompt_logprobs"][1], json!({"logprob": scored, "top": []}));
    assert_eq!(value["logprobs"][1]["top"][0]["token"], completion.logprobs[1].top[0].0);
}
