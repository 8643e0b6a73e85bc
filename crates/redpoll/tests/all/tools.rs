//! Calls to tools: enforced, streamed, kept out of the text, and remembered.

mod agents;

use std::{fs, ops::ControlFlow};

use redpoll::{
    Completion, Conversation, Event, FinishReason, GenerateOptions, Message, Model, Request, Scheduler, Tool,
    ToolChoice,
};
use redpoll_testkit::LlamaSpec;
use serde_json::{Value, json};

use crate::{
    support::open,
    text_support::{go_on, letters, models, saying},
    validator::assert_valid,
};

const TAG: u32 = 258;

fn tools() -> [Tool; 3] {
    let weather = json!({
        "type": "object",
        "properties": {"name": {"enum": ["}\"{", "Oslo"]}, "days": {"$ref": "#/$defs/days"}},
        "required": ["name"],
        "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
    });
    let note = json!({"properties": {"text": {"type": "string", "maxLength": 12}}, "required": ["text"]});
    [
        Tool::new("get", "", ""),
        Tool::new("get_weather", "Forecasts.", weather.to_string()),
        Tool::new("note", "", note.to_string()),
    ]
}

fn with_tools() -> GenerateOptions {
    let options = GenerateOptions::default().temperature(1.0).top_p(1.0).top_k(0).max_tokens(900);
    tools().into_iter().fold(options, GenerateOptions::tool)
}

/// A random Llama whose template writes a turn's calls with `calls`. `<call>` and `</call>` are control tokens.
fn llama_writing(calls: &str) -> Model {
    let folder = LlamaSpec { vocab: 260, context: 4096, ..LlamaSpec::default() }.build().folder();
    let change = |name: &str, change: &dyn Fn(&mut Value)| {
        let path = folder.path().join(name);
        let mut json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        change(&mut json);
        fs::write(path, json.to_string()).unwrap();
    };
    change("tokenizer.json", &|tokenizer| {
        for (id, name) in [(TAG, "<call>"), (TAG + 1, "</call>")] {
            let mut token = tokenizer["added_tokens"][0].clone();
            (token["id"], token["content"]) = (json!(id), json!(name));
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    let template = format!(
        "{{% for tool in tools or [] %}}{{{{ tool.function.name }}}} {{% endfor %}}{{% for m in messages %}}\
         <|im_start|>{{{{ m.role }}}}:{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}\
         {{% if add_generation_prompt %}}<|im_start|>assistant:{{% endif %}}"
    );
    change("tokenizer_config.json", &|settings| settings["chat_template"] = json!(template));
    let model = open(&folder);
    model.tokenizer().unwrap();
    model
}

fn tagged() -> Model {
    llama_writing("{% for c in m.tool_calls %}<call> {{ c.function | tojson }} </call>{% endfor %}")
}

fn listed() -> Model {
    llama_writing("<call>{{ m.tool_calls | map(attribute='function') | list | tojson }}")
}

fn bare() -> Model {
    llama_writing(
        r#"{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#,
    )
}

/// The reply, whose events are checked to join to it, and whose calls are checked to be valid.
fn reply(model: &Model, options: &GenerateOptions) -> Completion {
    let (mut text, mut calls) = (String::new(), Vec::<[String; 3]>::new());
    let request = Request::new(model, Message::user("Hi"), options).unwrap();
    let completion = Scheduler::new(model, 1).run(request, |event| {
        match event {
            Event::Text(piece) if calls.is_empty() => text += piece,
            Event::ToolCall { index, id, name, .. } => calls.insert(index, [id, name, ""].map(String::from)),
            Event::ToolArguments { index, piece, .. } => calls[index][2] += piece,
            _ => {}
        }
        ControlFlow::Continue(())
    });
    let completion = completion.unwrap();
    let expected: Vec<_> = completion
        .tool_calls
        .iter()
        .map(|call| [&call.id, &call.name, &call.arguments].map(String::clone))
        .collect();
    assert_eq!((&text, &calls), (&completion.text, &expected));
    if completion.finish_reason != FinishReason::Length {
        assert_eq!(completion.finish_reason == FinishReason::ToolCalls, !calls.is_empty());
        for (index, [id, name, arguments]) in calls.iter().enumerate() {
            let tool = tools().into_iter().find(|tool| tool.name == *name).unwrap();
            assert_valid(&serde_json::from_str(&tool.parameters).unwrap(), arguments);
            assert!(id.len() == 9 && calls[..index].iter().all(|[other, ..]| other != id));
        }
    }
    completion
}

#[test]
fn required_calls_are_valid_in_every_syntax() {
    let [rwkv, llama] = models();
    for model in [rwkv, llama, tagged(), listed(), bare()] {
        for seed in 0..9 {
            let options =
                with_tools().seed(seed).tool_choice(ToolChoice::Required).stop("e").stop_token(b'{'.into());
            let options = match seed % 3 {
                0 => options.tool_choice(ToolChoice::Named("get_weather".into())),
                1 => options.thinking_budget(2).parallel_tool_calls(false),
                _ => options.thinking(false),
            };
            let Completion { text, tool_calls, finish_reason, .. } = reply(&model, &options);
            assert_eq!((text.as_str(), finish_reason), ("", FinishReason::ToolCalls));
            assert!(seed % 3 != 0 || tool_calls[0].name == "get_weather");
            assert!(seed % 3 == 2 || tool_calls.len() == 1);
        }
    }
}

#[test]
fn calls_follow_each_other_only_if_they_may() {
    let [rwkv, _] = models();
    for (model, again) in [(rwkv, b'`'.into()), (tagged(), TAG), (listed(), b','.into())] {
        let options = with_tools().seed(1).tool_choice(ToolChoice::Required).logit_bias(again, 100.0);
        assert!(reply(&model, &options).tool_calls.len() > 2);
        assert_eq!(reply(&model, &options.parallel_tool_calls(false)).tool_calls.len(), 1);
    }
}

#[test]
fn a_call_that_the_model_opens_is_enforced_and_kept_out_of_the_text() {
    // After the script, it would call a tool named "Bob".
    let model = saying(&[" Sure", "。\n", "```", "json", "\n", "{\"", "name", "\":\"", "Bob"]);
    let options = with_tools().temperature(0.0).stop("json").parallel_tool_calls(false);
    let options = model
        .tokenizer()
        .unwrap()
        .encode("get\"}")
        .unwrap()
        .into_iter()
        .fold(options, |options, id| options.logit_bias(id, 1.0));
    let called = reply(
        &model,
        &options
            .clone()
            .logit_bias(b'}' as u32 + 1, 0.5)
            .logit_bias(b'{' as u32 + 1, 0.5)
            .logit_bias(b'`' as u32 + 1, 0.5),
    );
    assert_eq!((called.text.as_str(), called.finish_reason), ("Sure。", FinishReason::ToolCalls));
    let unoffered = reply(&model, &options.tool_choice(ToolChoice::None));
    assert_eq!((unoffered.text.as_str(), unoffered.finish_reason), ("Sure。\n```", FinishReason::Stop));

    let (model, mut with_text) = (tagged(), 0);
    for seed in 0..8 {
        let completion = reply(&model, &with_tools().seed(seed).logit_bias(TAG, 4.0).ban(257).ban(TAG + 1));
        assert!(!completion.text.contains("<call>") && completion.finish_reason == FinishReason::ToolCalls);
        with_text += usize::from(!completion.text.is_empty());
    }
    assert!(with_text > 0);
}

#[test]
fn what_only_resembles_a_call_stays_text() {
    let greedy = with_tools().temperature(0.0);
    let block = reply(&saying(&["```", "json", "\n", "{\"", "age", "\":", "3", "}"]), &greedy);
    assert_eq!(block.text, "```json\n{\"age\":3}");
    assert_eq!(reply(&saying(&["Hi", "```", "json"]), &greedy).text, "Hi```json");
    let musing = saying(&[">-", "```", "json", "{\"", "name", "\"", "</", "th", "ink", ">", "No"]);
    let musing = reply(&musing, &greedy.thinking(true));
    assert_eq!((musing.reasoning.as_str(), musing.text.as_str()), ("-```json{\"name\"", "No"));
}

#[test]
fn with_a_schema_too_the_reply_is_an_answer_or_calls() {
    let (schema, [rwkv, _]) =
        (json!({"type": "array", "items": {"type": "boolean"}, "maxItems": 2}), models());
    let options = with_tools().json_schema(schema.to_string());
    for (model, opener) in [(rwkv, b'`'.into()), (tagged(), TAG)] {
        let answer = reply(&model, &options.clone().seed(1).logit_bias(b'['.into(), 100.0));
        assert_valid(&schema, &answer.text);
        let call =
            reply(&model, &options.clone().seed(1).logit_bias(opener, 100.0).parallel_tool_calls(false));
        assert_eq!((answer.tool_calls.len(), call.tool_calls.len(), call.text.as_str()), (0, 1, ""));
    }
    assert_eq!(
        Request::new(&bare(), Message::user("Hi"), &options).unwrap_err().field(),
        Some("json_schema")
    );
}

#[test]
fn bad_tools_are_refused_by_name() {
    let [model, _] = models();
    let adding = |name: &str, parameters: &str| with_tools().tool(Tool::new(name, "", parameters));
    let many = (0..126).fold(with_tools(), |options, n| options.tool(Tool::new(format!("t{n}"), "", "")));
    for (options, field, cause) in [
        (adding("a b", ""), "tools", "tool 3"),
        (adding("get", ""), "tools", "two tools"),
        (adding("bad", r#"{"type": "string"}"#), "tools", "bad"),
        (adding("bad", r#"{"properties": {"a": {"contains": {}}}}"#), "tools", "contains"),
        (many, "tools", "129"),
        (with_tools().json_schema(r#"{"not": {}}"#), "json_schema", "not"),
        (with_tools().tool_choice(ToolChoice::Named("fly".into())), "tool_choice", "fly"),
        (GenerateOptions::default().tool_choice(ToolChoice::Required), "tool_choice", "no tools"),
    ] {
        let error = Request::new(&model, Message::user("Hi"), &options).unwrap_err();
        assert!(error.field() == Some(field) && error.to_string().contains(cause), "{error:?}");
    }
    assert_eq!(Request::new(&model, "raw", &with_tools()).unwrap_err().field(), Some("tools"));
}

#[test]
fn a_conversation_with_calls_is_saved_and_goes_on_where_it_was() {
    let [rwkv, llama] = models();
    for model in [rwkv, llama, tagged()] {
        let (mut scheduler, mut chat) = (Scheduler::new(&model, 1), Conversation::new(&model, []));
        let calling = with_tools().seed(2).tool_choice(ToolChoice::Named("get_weather".into()));
        let first = chat.say(&mut scheduler, "Weather?", &calling, go_on).unwrap();
        assert_eq!(chat.messages()[1].tool_calls, first.tool_calls);
        chat.push(Message::tool(&first.tool_calls[0].id, "Snow"));

        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        chat.save(&file).unwrap();
        let mut loaded = Conversation::load(&model, &file).unwrap();
        assert_eq!(loaded.messages(), chat.messages());
        let answering = tools().into_iter().fold(letters(&model, 5), GenerateOptions::tool);
        let fresh = model.generate(chat.messages().to_vec(), &answering).unwrap();
        let second = loaded.reply(&mut scheduler, &answering, go_on).unwrap();
        assert_eq!(second.logprobs, fresh.logprobs);
        assert!(second.cached_tokens + 15 >= first.prompt_tokens);

        // A call that is cut short is reported, but not remembered.
        let again = chat.clone().reply(&mut scheduler, &calling, go_on).unwrap();
        assert_ne!(again.tool_calls[0].id, first.tool_calls[0].id);
        let spelled = |count| model.tokenizer().unwrap().decode(&again.tokens[..count]);
        let limit = (0..).find(|&count| spelled(count).matches('{').count() == 2).unwrap();
        let cut = chat.reply(&mut scheduler, &calling.max_tokens(limit), go_on).unwrap();
        assert_eq!((cut.finish_reason, cut.tool_calls[0].arguments.as_str()), (FinishReason::Length, "{"));
        assert_eq!(chat.messages().last(), Some(&Message::assistant("")));
    }
}
