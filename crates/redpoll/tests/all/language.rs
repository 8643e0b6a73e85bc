//! The tokenizer, template and defaults that a model's files and options give it.

use std::{fs, ops::ControlFlow, path::Path};

use redpoll::{GenerateOptions, LoadOptions, Message, Model, Request, Tokenizer, Tool};
use redpoll_testkit::LlamaSpec;
use serde_json::{Value, json};
use tempfile::TempDir;

const START: u32 = 256;
const END: u32 = 257;

/// A model folder whose `tokenizer_config.json` is `settings`.
fn folder_with(settings: Value) -> TempDir {
    let folder = LlamaSpec::default().build().folder();
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    folder
}

fn open(path: impl AsRef<Path>) -> Model {
    Model::open(path, &LoadOptions::default()).unwrap()
}

fn converted(folder: &TempDir) -> std::path::PathBuf {
    let output = folder.path().join("model.gguf");
    redpoll::convert(folder.path(), &output, &LoadOptions::default(), |_| ControlFlow::Continue(())).unwrap();
    output
}

/// The text of the prompt for one message, without its control tokens.
fn prompt(model: &Model, options: &GenerateOptions) -> redpoll::Result<String> {
    let request = Request::new(model, Message::user("Hi"), options)?;
    Ok(model.tokenizer()?.decode(request.prompt_tokens()))
}

#[test]
fn an_option_replaces_the_template_by_source_or_by_name() {
    let folder = folder_with(json!({"chat_template": "{{ 'own' }}"}));
    let with = |source| {
        let model = Model::open(&folder, &LoadOptions::default().chat_template(source)).unwrap();
        prompt(&model, &GenerateOptions::default())
    };
    assert_eq!(with("Q: {{ messages[0].content }}").unwrap(), "Q: Hi");
    assert_eq!(with("chatml").unwrap(), "user\nHi\nassistant\n");
    assert_eq!(with("rwkv-world").unwrap(), "User: Hi\n\nAssistant:");
    assert!(with("chat.jinja").unwrap_err().to_string().contains("\"chat.jinja\" is not Jinja"));
}

#[test]
fn tools_select_their_own_template_also_after_converting() {
    let source = |name| format!("{name} {{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}\n");
    let calls = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}\
        {% for c in m.tool_calls %}<c>{{ c.function | tojson }}</c>{% endfor %}<|im_end|>{% endfor %}\
        {% if add_generation_prompt %}<|im_start|>{% endif %}";
    let templates =
        json!([{"name": "default", "template": source("plain")}, {"name": "tool_use", "template": calls}]);
    let folder = folder_with(json!({"chat_template": templates}));
    for model in [open(&folder), open(converted(&folder))] {
        assert_eq!(prompt(&model, &GenerateOptions::default()).unwrap(), "plain Hi");
        let tools = GenerateOptions::default().tool(Tool::new("f", "", r#"{"type":"object"}"#));
        assert!(prompt(&model, &tools).unwrap().starts_with(r#"[{"type": "function""#));
    }
}

#[test]
fn the_token_that_a_template_writes_after_an_answer_ends_it() {
    let folder = folder_with(
        json!({"chat_template": "{% for m in messages %}{{ m.content }}\n<|im_start|>{% endfor %}"}),
    );
    assert_eq!(open(&folder).tokenizer().unwrap().eos(), [END, START]);
}

#[test]
fn an_added_token_needs_no_row_in_the_model() {
    let padding = json!({"258": {"content": "<pad>", "special": true}});
    let folder = folder_with(json!({"added_tokens_decoder": padding, "eos_token": "<pad>"}));
    let model = open(&folder);
    assert_eq!(model.tokenizer().unwrap().eos(), [END]);
    let options = GenerateOptions::default().max_tokens(1);
    model.generate("Hi", &options).unwrap();
    assert!(model.generate("Hi<pad>", &options).unwrap_err().to_string().contains("258"));
}

#[test]
fn a_gguf_file_is_a_tokenizer_and_chats_in_chatml_if_it_ends_so() {
    let folder = folder_with(json!({}));
    assert!(!open(&folder).has_chat_template().unwrap());
    let file = converted(&folder);
    assert_eq!(prompt(&open(&file), &GenerateOptions::default()).unwrap(), "user\nHi\nassistant\n");
    assert_eq!(Tokenizer::open(&file).unwrap().encode_raw("a<|im_end|>", true).unwrap(), [97, END]);
}

#[test]
fn recommended_sampling_survives_converting() {
    let folder = LlamaSpec::default().build().folder();
    let options = GenerateOptions::default().seed(1).max_tokens(24);
    let tokens = |model: Model| model.generate("Hi", &options).unwrap().tokens;
    let usual = tokens(open(&folder));
    let recommended = json!({"temperature": 1.5, "top_k": 5, "top_p": 0.75, "repetition_penalty": 1.5});
    fs::write(folder.path().join("generation_config.json"), recommended.to_string()).unwrap();
    let expected = tokens(open(&folder));
    assert_ne!(expected, usual);
    assert_eq!(tokens(open(converted(&folder))), expected);
}
