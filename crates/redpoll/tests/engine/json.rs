//! Options, prompts and results as JSON.

use redpoll::{
    DType, EngineOptions, ErrorKind, GenerateOptions, LoadOptions, Message, Prompt, Tool, ToolCall,
    ToolChoice,
};
use serde_json::{Value, json};

use crate::text_support::{letters, models};

#[track_caller]
fn assert_reads(value: Value, expected: GenerateOptions) {
    assert_eq!(
        format!("{:?}", GenerateOptions::default().with_json(&value).unwrap()),
        format!("{expected:?}")
    );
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
    assert_reads(all, expected.guidance_text(1.5, "no"));
    assert_reads(json!({"stop": "x", "seed": null}), none().stop("x"));
    assert_reads(Value::Null, none());
}

#[test]
fn schemas_and_tools_are_read() {
    let (none, schema) = (GenerateOptions::default, json!({"type": "object"}));
    for value in [schema.clone(), json!(schema.to_string())] {
        assert_reads(json!({"json_schema": value}), none().json_schema(schema.to_string()));
    }
    assert_reads(
        json!({"json_object": true, "tool_choice": "none"}),
        none().json_object().tool_choice(ToolChoice::None),
    );
    let tools = json!([{"name": "a"}, {"type": "function", "function": {"name": "b", "description": "c", "parameters": schema, "strict": true}}]);
    let expected =
        none().tool(Tool::new("a", "", "").with_strict(false)).tool(Tool::new("b", "c", schema.to_string()));
    let expected = expected.tool_choice(ToolChoice::Named("b".into())).parallel_tool_calls(false);
    assert_reads(
        json!({"tools": tools, "tool_choice": {"name": "b"}, "parallel_tool_calls": false}),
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
        (json!({"tools": [{"name": "a", "loose": true}]}), "unknown name \"loose\" in tools[0]"),
        (json!({"tools": [{"type": "web_search"}]}), "must be \"function\""),
        (json!({"cfg_scale": 2, "negative_prompt": 3}), "`negative_prompt` must be"),
    ] {
        let error = GenerateOptions::default().with_json(&value).unwrap_err();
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
    assert_eq!(Prompt::from_json(&json!(Prompt::Messages(turns.clone()))).unwrap(), Prompt::Messages(turns));
    assert_eq!(Prompt::from_json(&json!("a")).unwrap(), Prompt::from("a"));
    assert_eq!(Prompt::from_json(&json!([1, 2])).unwrap(), Prompt::Tokens(vec![1, 2]));
    for (value, expected) in [
        (json!(["a"]), "the prompt must be"),
        (json!([{"role": "user"}]), "`content` is missing from messages[0]"),
        (json!([{"role": "bot", "content": ""}]), "the role \"bot\""),
        (json!([{"role": "user", "content": "", "mood": 1}]), "unknown name \"mood\""),
        (json!([{"role": "user", "content": ""}, 4]), "messages[1] must be an object"),
    ] {
        let error = Prompt::from_json(&value).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_completion_keeps_its_numbers() {
    let [model, _] = &models();
    let completion = model.generate("abc", &letters(model, 2).prompt_logprobs(0)).unwrap();
    let value = json!(completion);
    assert_eq!((&value["text"], &value["tokens"]), (&json!(completion.text), &json!(completion.tokens)));
    assert_eq!((&value["prompt_tokens"], &value["finish_reason"]), (&json!(3), &json!("length")));
    assert_eq!(value["logprobs"][1]["logprob"].as_f64().unwrap() as f32, completion.logprobs[1].chosen);
    let scored: f64 = completion.prompt_logprobs[1].chosen.to_string().parse().unwrap();
    assert_eq!(value["prompt_logprobs"][1], json!({"token": 99, "text": "c", "logprob": scored, "top": []}));
    assert_eq!(value["logprobs"][1]["top"][0]["token"], completion.logprobs[1].top[0].0);
}

#[test]
fn guidance_may_come_in_layers_but_must_be_whole() {
    let [model, _] = &models();
    let scale = letters(model, 4).with_json(&json!({"cfg_scale": 2})).unwrap();
    assert_eq!(model.generate("a", &scale).unwrap_err().field(), Some("cfg_scale"));
    let both = scale.with_json(&json!({"negative_prompt": "b"})).unwrap();
    let expected = model.generate("a", &letters(model, 4).guidance(2.0, "b")).unwrap();
    assert_eq!(model.generate("a", &both).unwrap().logprobs, expected.logprobs);
}

#[test]
fn one_object_has_the_options_of_the_engine_and_of_loading() {
    let object =
        json!({"memory": "1.5G", "max_batch": 3, "quant": "q8_0", "context": 99, "gpu_layers": "all"});
    let load = LoadOptions::default().quant(DType::Q8_0).context(99).gpu_layers(usize::MAX);
    let expected = EngineOptions::default().memory(3 << 29).max_batch(3).load(load);
    let read: EngineOptions = serde_json::from_value(object).unwrap();
    assert_eq!(format!("{read:?}"), format!("{expected:?}"));
    let error = EngineOptions::default().with_json(&json!({"memory": "lots"})).unwrap_err();
    assert_eq!(error.field(), Some("memory"));
}
