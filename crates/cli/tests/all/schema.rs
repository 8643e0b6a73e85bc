//! `run --schema` and `run --tools`.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Finish, redpoll, rwkv};

#[test]
fn a_schema_holds_for_one_prompt_and_for_a_batch() {
    let (model, folder) = (rwkv(256), tempfile::tempdir().unwrap());
    let path = folder.path().join("schema.json");
    let run = |args: &[&str]| {
        let mut command = redpoll("run", model.path(), args);
        command.arg("--schema").arg(&path);
        command
    };
    run(&["Hi"]).fails("", &["schema.json"]);
    fs::write(&path, r#"{"uniqueItems": true}"#).unwrap();
    run(&["Hi"]).fails("", &["uniqueItems"]);
    run(&["--batch", "-"]).fails("\"Hi\"\n", &["uniqueItems"]);

    fs::write(&path, "\u{feff}{\r\n  \"const\": {\"bird\": [\"é\"]}\r\n}").unwrap();
    let expected = json!({"bird": ["é"]});
    assert_eq!(run(&["Hi"]).json(""), expected);
    let lines = run(&["--batch", "-"]).text("\"Hi\"\n{\"prompt\": \"Ho\", \"stop\": \"bird\"}\n");
    let answer = |line| {
        let line: Value = serde_json::from_str(line).unwrap();
        serde_json::from_str::<Value>(line["text"].as_str().unwrap()).unwrap()
    };
    assert_eq!(lines.lines().map(answer).collect::<Vec<_>>(), [expected.clone(), expected]);
}

#[test]
fn a_tool_call_is_a_line_of_json() {
    let tools = json!([{"name": "spot", "parameters": {"const": {"bird": "wren"}}}]);
    let flags = ["Look.", "--tools=-", "--tool-choice=required", "--parallel-tool-calls=off", "--seed=1"];
    let call = redpoll("run", rwkv(256).path(), &flags).json(tools.to_string());
    assert_eq!(call, json!({"name": "spot", "arguments": {"bird": "wren"}}));
}
