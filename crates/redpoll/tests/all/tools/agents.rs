//! What agents' clients ask for: other syntaxes, loose schemas, allowed tools and continued messages.

use redpoll::{FinishReason, GenerateOptions, Message, Request, Tokenizer, Tool, ToolChoice};
use serde_json::{Value, json};

use super::{TAG, llama_writing, reply, tagged, with_tools};
use crate::text_support::{assert_same, letters, models, saying};

#[test]
fn noise_gives_valid_calls_in_syntaxes_that_are_not_json() {
    let xml = "{% for c in m.tool_calls %}<call><f={{ c.function.name }}>{% for k, v in c.function.arguments | items %}\
        <p={{ k }}>\n{{ v }}\n</p>{% endfor %}</f></call>{% endfor %}";
    let python = "<call>[{% for c in m.tool_calls %}{{ c.function.name }}({% for k, v in c.function.arguments | items %}\
        {{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]</call>";
    let named = "{% for c in m.tool_calls %}<call>{{ c.function.name }}[CALL_ID]{{ c.id }}</call>\
        {{ c.function.arguments | tojson }}{% endfor %}";
    for source in [xml, python, named] {
        let model = llama_writing(source);
        for seed in 0..8 {
            let options = with_tools().seed(seed).tool_choice(ToolChoice::Required);
            let completion = reply(&model, &options.parallel_tool_calls(false));
            assert_eq!((completion.text.as_str(), completion.finish_reason), ("", FinishReason::ToolCalls));
        }
        let again = if source == python { b','.into() } else { TAG };
        let eager = with_tools().seed(1).tool_choice(ToolChoice::Required).logit_bias(again, 100.0);
        assert!(reply(&model, &eager).tool_calls.len() > 2, "{source}");
    }
}

#[test]
fn a_call_without_a_fence_is_one_only_if_it_names_a_tool() {
    let script = |name| ["So", "\n", "{\"", "name", "\":\"", name, "\",\"", "arguments", "\":", "{}", "}"];
    let greedy = with_tools().temperature(0.0);
    let called = reply(&saying(&script("get")), &greedy);
    assert_eq!((called.text.as_str(), called.finish_reason), ("So", FinishReason::ToolCalls));
    assert_eq!(reply(&saying(&script("Bob")), &greedy).text, script("Bob").concat());
}

#[test]
fn only_allowed_tools_are_called_though_all_are_shown() {
    let model = tagged();
    let required = with_tools().tool_choice(ToolChoice::Required);
    let all = Request::new(&model, Message::user("Hi"), &required).unwrap();
    for seed in 0..4 {
        let completion = reply(&model, &required.clone().seed(seed).allowed_tools(["note"]));
        assert!(completion.tool_calls.iter().map(|call| call.name == "note").min().unwrap());
        assert_eq!(completion.prompt_tokens, all.prompt_tokens().len());
    }
    let error = Request::new(&model, Message::user("Hi"), &required.allowed_tools(["fly"])).unwrap_err();
    assert_eq!(error.field(), Some("allowed_tools"));
}

#[test]
fn a_loose_tool_that_exhausts_the_matcher_still_gets_its_call() {
    let [model, _] = models();
    // Patterns leave the object to llguidance, whose parser has no room for so many optional properties.
    let properties: Value = (0..900).map(|index| (format!("p{index}"), json!({}))).collect();
    let wide = json!({"type": "object", "properties": properties, "patternProperties": {"^x": {}}});
    let tool = Tool::new("f", "", json!({"properties": {"v": wide}, "required": ["v"]}).to_string());
    let options = GenerateOptions::default().temperature(0.0).tool_choice(ToolChoice::Named("f".into()));
    let generate = |tool| {
        model.generate(Message::user("Hi"), &options.clone().logit_bias(b'}'.into(), 100.0).tool(tool))
    };
    assert!(generate(tool.clone()).unwrap_err().to_string().contains("too complex"));
    let completion = generate(tool.with_strict(false)).unwrap();
    let arguments: Value = serde_json::from_str(&completion.tool_calls[0].arguments).unwrap();
    assert_eq!(arguments, json!({"v": {}}));
}

#[test]
fn many_large_tools_can_be_called() {
    let [model, _] = models();
    let tools = (0..128).map(|tool| {
        let properties: Value = (0..100).map(|index| (format!("p{index}"), json!({}))).collect();
        Tool::new(format!("t{tool}"), "", json!({"properties": properties}).to_string())
    });
    let options =
        tools.fold(GenerateOptions::default().tool_choice(ToolChoice::Required), GenerateOptions::tool);
    Request::new(&model, Message::user("Hi"), &options).unwrap();
}

#[test]
fn a_continued_message_is_read_as_the_start_of_the_reply() {
    let [model, _] = models();
    let messages = vec![Message::user("Hi"), Message::assistant("Good")];
    let continuing = |options: GenerateOptions| options.continue_final_message(true);
    let continued = model.generate(messages.clone(), &continuing(letters(&model, 6))).unwrap();
    assert_same(&continued, &model.generate("User: Hi\n\nAssistant: Good", &letters(&model, 6)).unwrap());

    let greedy = continuing(GenerateOptions::default().temperature(0.0));
    assert_eq!(saying(&[" day"]).generate(messages.clone(), &greedy).unwrap().text, " day");
    let held = greedy.clone().json_schema(r#"{"const": ["a b"]}"#).logit_bias(b']'.into(), 100.0);
    let begun = vec![Message::user("Hi"), Message::assistant("[\"a")];
    assert_eq!(model.generate(begun, &held).unwrap().text, " b\"]");
    for error in [Request::new(&model, messages, &held), Request::new(&model, Message::user("Hi"), &greedy)] {
        assert_eq!(error.unwrap_err().field(), Some("continue_final_message"));
    }
}

#[test]
fn a_negative_text_follows_the_system_message() {
    for model in models() {
        let turns = |text| vec![Message::system("Be brief."), Message::user(text)];
        let generate = |options| model.generate(turns("Hi"), &options).unwrap();
        let expected = generate(letters(&model, 4).guidance(3.0, turns("No")));
        assert_same(&generate(letters(&model, 4).guidance_text(3.0, "No")), &expected);
        assert_ne!(
            generate(letters(&model, 4).guidance(3.0, Message::user("No"))).logprobs,
            expected.logprobs
        );
        let raw = |options| model.generate("Hi", &options).unwrap();
        assert_same(
            &raw(letters(&model, 4).guidance_text(3.0, "No")),
            &raw(letters(&model, 4).guidance(3.0, "No")),
        );
    }
}

#[test]
fn the_stop_string_that_ends_a_reply_is_reported_even_if_it_names_a_control_token() {
    let greedy = GenerateOptions::default().temperature(0.0).max_tokens(4).stop("never");
    let stopped = saying(&["One", ",", " two"]).generate("?", &greedy.clone().stop(", t")).unwrap();
    assert_eq!((stopped.text.as_str(), stopped.stop_string.as_deref()), ("One", Some(", t")));
    for (stop, tokens) in [("<call>", 1), ("<call><call>", 2)] {
        let stopped = tagged().generate("?", &greedy.clone().stop(stop).logit_bias(TAG, 100.0)).unwrap();
        assert_eq!((stopped.text.as_str(), stopped.tokens), ("", vec![TAG; tokens]));
        assert_eq!(stopped.stop_string.as_deref(), Some(stop));
    }
}

#[test]
fn a_templates_variables_must_be_an_object_and_can_turn_thinking_off() {
    let model = saying(&["Yes"]);
    let request = |object| {
        Request::new(&model, Message::user("Hi"), &GenerateOptions::default().template_variables(object))
    };
    let tokens = request(r#"{"enable_thinking": false}"#).unwrap().prompt_tokens().to_vec();
    assert!(Tokenizer::open("world").unwrap().decode(&tokens).ends_with("<think></think"));
    for object in ["[]", r#"{"tools": []}"#] {
        assert_eq!(request(object).unwrap_err().field(), Some("template_variables"));
    }
}
