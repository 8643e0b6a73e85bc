//! The commands that take lines: `run --batch`, `embed` and `chat`.

use std::{
    io::{BufRead, BufReader, Write},
    process::Output,
};

use redpoll_testkit::LlamaSpec;
use serde_json::{Value, json};

use crate::support::{Finish, redpoll, rwkv};

fn values(output: &Output) -> Vec<Value> {
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn a_batch_gives_each_line_its_own_result_in_order() {
    let model = rwkv(256);
    let run = |args: &[&str]| {
        let mut command = redpoll("run", model.path(), &["--seed", "3", "--system", "Be brief.", "--json"]);
        command.args(args);
        command
    };
    let file = concat!(
        "\u{feff}{\"id\": \"a\", \"prompt\": \"one\", \"max_tokens\": 30.0, \"logit_bias\": {\"97\": 2}}\r\n\r\n",
        "\"two\"\n",
        r#"{"messages": [{"role": "user", "content": "three"}], "cfg_scale": 2, "negative_prompt": "no", "stop": null}"#,
    );
    let alone = [
        run(&["one", "-n", "30", "--logit-bias", "97=2"]).json(""),
        run(&["two", "-n", "5"]).json(""),
        run(&["three", "-n", "5", "--cfg-scale", "2", "--negative-prompt", "no"]).json(""),
    ];
    for parallel in ["1", "16"] {
        let output = run(&["--batch", "-", "-n", "5", "--parallel", parallel]).finish(file);
        assert!(output.status.success(), "{}", stderr(&output));
        let results = values(&output);
        assert_eq!((results.len(), &results[0]["id"]), (3, &json!("a")));
        for ((result, alone), line) in results.iter().zip(&alone).zip([1, 3, 4]) {
            assert_eq!((&result["tokens"], &result["line"]), (&alone["tokens"], &json!(line)));
        }
    }
}

#[test]
fn a_bad_line_of_a_batch_is_named_and_loses_no_other() {
    let cases: [(&[u8], &str); 10] = [
        (br#"{"prompt": "a", "max_tokens": 2.5}"#, "`max_tokens`"),
        (br#"{"prompt": "cut"#, "JSON"),
        (b"\"caf\xe9\"", "UTF-8"),
        (b"[1]", "object"),
        (br#"{"text": "a"}"#, "`prompt`"),
        (br#"{"prompt": ""}"#, "empty"),
        (br#"{"prompt": "a", "temperature": "hot"}"#, "`temperature`"),
        (br#"{"prompt": "a", "temprature": 1}"#, "temprature"),
        (br#"{"prompt": "a", "top_p": 7}"#, "top_p"),
        (br#"{"messages": [{"role": "tool", "content": "a"}]}"#, "tool"),
    ];
    let file: Vec<u8> = cases.iter().flat_map(|(line, _)| [line, &b"\n\"good\"\n"[..]].concat()).collect();
    let output = redpoll("run", rwkv(256).path(), &["--batch", "-", "-n", "2"]).finish(file);
    let (results, messages) = (values(&output), stderr(&output));
    assert_eq!((output.status.code(), results.len()), (Some(1), 20));
    for ((_, cause), pair) in cases.iter().zip(results.chunks(2)) {
        let error = pair[0]["error"].as_str().unwrap();
        assert!(
            error.contains(cause) && messages.contains(&format!("line {}: {error}", pair[0]["line"])),
            "{error}"
        );
        assert_eq!(pair[1]["finish_reason"], "length");
    }
    redpoll("run", rwkv(256).path(), &["--batch", "-"]).fails("[\n\"a\",\n\"b\"\n]", &["JSON Lines"]);
}

#[test]
fn embed_prints_a_line_for_each_line() {
    let model = LlamaSpec::default().build().folder();
    let embed = |args: &[&str]| redpoll("embed", model.path(), args);
    let (one, two) = (embed(&[]).json("one"), embed(&[]).json("two\n"));
    let length: f64 = one.as_array().unwrap().iter().map(|value| value.as_f64().unwrap().powi(2)).sum();
    assert!((length - 1.0).abs() < 1e-5 && one != two && one != embed(&["--pooling", "last"]).json("one"));

    let output = embed(&[]).finish(format!("\u{feff}one\r\n\r\n{}\r\ntwo", "x".repeat(257)));
    assert_eq!((values(&output), output.status.code()), (vec![one, Value::Null, Value::Null, two], Some(1)));
    assert!(stderr(&output).starts_with("line 3: the text has 257 tokens"), "{}", stderr(&output));
    embed(&["--pooling", "state"]).fails("one\ntwo", &["RWKV"]);
    redpoll("embed", rwkv(300).path(), &[]).fails("one\ntwo", &["--tokenizer"]);
}

/// Eight greedy letters for each answer.
fn letters() -> Vec<String> {
    let others: Vec<_> =
        (0..256).filter(|id| !(97..=122).contains(id)).map(|id: u32| id.to_string()).collect();
    ["--temperature", "0", "-n", "8", "--ban", &others.join(",")].map(String::from).into()
}

#[test]
fn chat_without_a_terminal_answers_each_line_and_obeys_commands() {
    let (model, folder) = (LlamaSpec::default().build().folder(), tempfile::tempdir().unwrap());
    let chat = |script: &str| {
        let mut command = redpoll("chat", model.path(), &["--ban", "256,257"]);
        let text = command.args(letters()).current_dir(&folder).text(script);
        text.lines().map(String::from).collect::<Vec<_>>()
    };
    let answers = chat("\u{feff}one\r\n\n/save \"a file\"\ntwo\n/retry\n/undo\ntwo\n/reset\ntwo\n/help\none");
    let [one, two, retried, undone, fresh, _] = &answers[..] else { panic!("{answers:?}") };
    assert!(two == retried && two == undone && two != fresh && one.len() == 8, "{answers:?}");
    assert_eq!(chat("/load a file\ntwo\n/exit\nthree\n"), [two.as_str()]);

    let output =
        redpoll("chat", model.path(), &[]).args(letters()).finish("/load nothing\n/rest\n/undo\n/usr/bin?\n");
    assert_eq!((output.status.code(), output.stdout.lines().count()), (Some(1), 1));
    assert!(["line 1: ", "line 2: ", "line 3: "].iter().all(|line| stderr(&output).contains(line)));
}

#[test]
fn chat_answers_before_its_input_ends_and_says_when_it_drops_turns() {
    let model = LlamaSpec::default().build().folder();
    let mut child = redpoll("chat", model.path(), &["--ban", "256,257"]).args(letters()).spawn().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for _ in 0..10 {
        writeln!(child.stdin.as_mut().unwrap(), "a line of text").unwrap();
        assert_eq!(answers.next().unwrap().unwrap().len(), 8);
    }
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && stderr(&output).contains("oldest turns are dropped"));
}

#[test]
fn a_cache_folder_outlives_the_process_and_placeholders_are_filled() {
    let (model, cache) = (rwkv(256), tempfile::tempdir().unwrap());
    let run = |args: &[&str]| {
        let mut command =
            redpoll("run", model.path(), &["--raw", "--json", "--seed", "1", "--logprobs", "2", "-n", "3"]);
        command.args(args).arg("--cache-dir").arg(cache.path()).json("")
    };
    let first = run(&["Bob: {x}"]);
    let again = run(&["{user}{interface} {x}", "--placeholders", "--user-name", "Bob"]);
    assert_eq!((&first["cached_tokens"], &again["cached_tokens"]), (&json!(0), &json!(7)));
    assert!(first["logprobs"] == again["logprobs"] && first["logprobs"][2]["top"][1]["logprob"].is_f64());
}

#[test]
fn a_result_is_one_line_for_readers_that_split_at_every_unicode_line_end() {
    let id = "a\u{2028}b\u{2029}c\u{85}d";
    let line = json!({"id": id, "prompt": "Hi", "max_tokens": 1}).to_string();
    let text = redpoll("run", rwkv(256).path(), &["--batch", "-"]).text(line);
    assert!(!text.contains(['\u{2028}', '\u{2029}', '\u{85}']), "{text}");
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["id"], id);
}

#[test]
fn chat_changes_its_options_and_system_message_as_the_flags_would() {
    let model = LlamaSpec::default().build().folder();
    let chat = |flags: &[&str]| {
        let mut command = redpoll("chat", model.path(), &["--ban", "256,257"]);
        command.args(letters()).args(flags);
        command
    };
    let plain = chat(&[]).text("one\ntwo\n");
    let flagged = chat(&["--system", "Be brief.", "--presence-penalty", "9"]).text("one\ntwo\n");
    assert_ne!(flagged, plain);
    assert_eq!(chat(&[]).text("/system Be brief.\r/set presence-penalty 9\rone\rtwo\r/bye\rthree"), flagged);
    assert_eq!(chat(&["--system", "Sing."]).text("/system \"\"\none\n/system ''\ntwo\n"), plain);

    let output = chat(&[]).finish("/set max_tokens 3\n/set top_p 7\n/set colour 1\n/set\none\n");
    assert_eq!(output.stdout, format!("{}\n", &plain[..3]).as_bytes());
    let notes = stderr(&output);
    assert!(
        ["line 2: top_p", "colour", "\nmax_tokens 3\n"].iter().all(|part| notes.contains(part)),
        "{notes}"
    );
}

#[test]
fn a_line_of_a_batch_takes_log_probabilities_a_schema_and_tools() {
    let tool = json!({"type": "function", "function": {"name": "spot"}});
    let lines = [
        json!({"prompt": "a", "logprobs": 1, "max_tokens": 1, "logit_bias": {"120": 99}}),
        json!({"prompt": "a", "json_schema": {"const": "wren"}}),
        json!({"prompt": "a", "tools": [tool], "tool_choice": {"name": "spot"}}),
    ];
    let file = lines.map(|line| line.to_string()).join("\n");
    let results = values(&redpoll("run", rwkv(256).path(), &["--batch", "-", "--seed=1"]).finish(file));
    assert_eq!(results[0]["logprobs"][0]["text"], "x");
    assert_eq!(results[1]["text"], r#""wren""#);
    assert_eq!(results[2]["tool_calls"][0]["name"], "spot");
}
