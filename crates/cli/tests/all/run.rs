//! `run`, `tokenize` and `info`.

use std::{fs, io::Read, process::Command};

use redpoll_testkit::{LlamaSpec, fixtures, skip, smollm2};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{Finish, read_json, redpoll, rwkv};

#[test]
fn smollm2_answers_as_transformers_does() {
    let (Some(fixtures), Some(model)) = (fixtures(), smollm2()) else { return };
    for case in read_json(fixtures.join("llama/smollm2-135m-greedy.json")).as_array().unwrap() {
        let (prompt, limit) = (case["prompt"].as_str().unwrap(), case["max_tokens"].to_string());
        let mut command =
            redpoll("run", &model, &[prompt, "--json", "--temperature", "0", "--max-tokens", &limit]);
        let result = command.args((case["chat"] == false).then_some("--raw")).json("");
        assert_eq!(result["prompt_tokens"], case["prompt_tokens"].as_array().unwrap().len(), "{prompt}");
        if case["smallest_margin"].as_f64().unwrap() > 0.02 {
            assert_eq!((&result["tokens"], &result["text"]), (&case["tokens"], &case["text"]));
            let ended = case["tokens"].as_array().unwrap().last().unwrap() == 2;
            assert_eq!(result["finish_reason"], if ended { "stop" } else { "length" });
        }
    }
}

#[test]
fn a_llama2c_checkpoint_continues_as_run_c_does() {
    let Some(fixtures) = fixtures() else { return };
    let (folder, script) = (TempDir::new().unwrap(), fixtures.join("../tools/make_llama2c_model.py"));
    let model = folder.path().join("model.bin");
    if !Command::new("python3").arg(script).arg(&model).status().is_ok_and(|status| status.success()) {
        return skip("its model is made by the fixtures' script, with python3 and NumPy");
    }
    redpoll("run", &model, &["--raw", "Once"]).fails("", &["no tokenizer", "--tokenizer"]);
    for (source, name) in
        [("llama2-tokenizer.bin", "tokenizer.bin"), ("llama2-tokenizer.model", "tokenizer.model")]
    {
        fs::copy(fixtures.join("tokenizers").join(source), folder.path().join(name)).unwrap();
        for case in read_json(fixtures.join("llama/llama2c-greedy.json"))["cases"].as_array().unwrap() {
            let args = ["--raw", "--json", "--temperature", "0", "-n", &case["new_tokens"].to_string()];
            let result = redpoll("run", &model, &args).json(case["prompt"].as_str().unwrap());
            // run.c prints nothing for a stray byte.
            assert_eq!(result["text"].as_str().unwrap().replace('\u{fffd}', ""), case["continuation"]);
        }
    }
    assert_eq!(
        redpoll("run", &model, &["Once upon a time", "--temperature", "0", "-n", "1"]).text(""),
        " hous\n"
    );
    redpoll("run", &model, &["Once", "--system", "Be brief."]).fails("", &["no chat template"]);
}

#[test]
fn a_model_that_never_ends_stops_at_the_default_limit() {
    let model = rwkv(256);
    let result = redpoll("run", model.path(), &["--raw", "The", "--json"]).json("");
    assert_eq!(result["tokens"].as_array().unwrap().len(), 512);
    assert_eq!((&result["finish_reason"], &result["prompt_tokens"]), (&json!("length"), &json!(3)));
}

#[test]
fn streamed_text_is_the_json_text_however_the_prompt_arrives() {
    let model = rwkv(65_536);
    let run = |args: &[&str]| {
        let mut command = redpoll("run", model.path(), &["--seed", "7", "-n", "12"]);
        command.args(args);
        command
    };
    let result = run(&["hi", "--json"]).json("");
    assert_eq!(result["prompt_tokens"], 7);
    let utf16: Vec<u8> = "\u{feff}hi\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for stdin in [&b"hi"[..], b"hi\n", b"\xef\xbb\xbfhi\r\n", &utf16] {
        assert_eq!(run(&[]).text(stdin), format!("{}\n", result["text"].as_str().unwrap()));
    }
    assert_eq!(run(&["-", "--json", "--threads", "3"]).json("hi"), result);
    assert_ne!(redpoll("run", model.path(), &["hi", "--json", "--seed", "8", "-n", "12"]).json(""), result);
}

#[test]
fn json_holds_no_raw_control_character() {
    // The two bytes of U+009B, which starts an escape sequence, take turns.
    let args = "--raw a --json --temperature 0 -n 2 --logit-bias 194=210 --logit-bias 155=160 --presence-penalty 100";
    let text = redpoll("run", rwkv(256).path(), &args.split(' ').collect::<Vec<_>>()).text("");
    assert!(text.contains(r#""text":"\u009b""#), "{text}");
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let model = rwkv(256);
    let mut child = redpoll("run", model.path(), &["--raw", "a", "-n", "4000000000"]).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn mistakes_get_one_line() {
    let (folder, llama) = (rwkv(256), LlamaSpec::default().build().folder());
    let (model, whole) = (folder.path().join("bad.bin"), fs::read(folder.path().join("模型 é.bin")).unwrap());
    let lfs = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    redpoll("run", &model, &["hi"]).fails("", &["bad.bin"]);
    for (bytes, cause) in
        [(&whole[..whole.len() / 2], "cut"), (b"<!DOCTYPE html><html>", "HTML"), (lfs, "LFS")]
    {
        fs::write(&model, bytes).unwrap();
        redpoll("run", &model, &["hi"]).fails("", &["bad.bin", cause]);
    }
    redpoll("run", "owner/repo", &["hi"]).fails("", &["no such file", "owner/repo", "HF_HUB_OFFLINE"]);

    let run = |args: &[&str]| redpoll("run", llama.path(), args);
    run(&["--raw"]).fails("a".repeat(257), &["257", "256"]);
    assert_eq!(run(&["--raw", "--json", "--ban", "257"]).json("a".repeat(256))["finish_reason"], "length");
    run(&["hi", "--tokenizer", "world"]).fails("", &["65536", "258"]);
    run(&["hi", "--top-p", "7"]).fails("", &["top_p", "7"]);
    run(&["hi", "--temperature", "nan"]).fails("", &["temperature"]);
    run(&["hi", "--ban", "258"]).fails("", &["258"]);
    run(&["hi", "--cfg-scale", "2"]).fails("", &["negative_prompt"]);
    run(&["hi", "--memory", "1K"]).fails("", &["memory"]);
    run(&["--raw", "--context", "8"]).fails("a".repeat(9), &["9", "8"]);
    run(&[]).fails("", &["empty"]);
    run(&[]).fails(b"caf\xe9", &["UTF-8"]);
}

#[test]
fn a_pile_model_finds_its_tokenizer_beside_it_or_in_the_hub_cache() {
    let (model, hub) = (rwkv(50_277), TempDir::new().unwrap());
    let run = || redpoll("run", model.path(), &["hi", "--json", "-n", "1"]);
    run().fails("", &["20B_tokenizer.json", "--tokenizer"]);
    let Some(file) = fixtures().map(|folder| folder.join("tokenizers/20B_tokenizer.json")) else { return };

    let (repo, commit) = (hub.path().join("models--EleutherAI--gpt-neox-20b"), "0".repeat(40));
    let snapshot = repo.join("snapshots").join(&commit);
    for folder in [&snapshot, &repo.join("refs")] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(repo.join("refs/main"), commit).unwrap();
    fs::copy(&file, snapshot.join("tokenizer.json")).unwrap();
    assert_eq!(run().env("HF_HUB_CACHE", hub.path()).json("")["prompt_tokens"], 8);

    // Another model's tokenizer in the folder is passed over.
    fs::copy(file.with_file_name("llama2-tokenizer.model"), model.path().join("tokenizer.model")).unwrap();
    fs::copy(&file, model.path().join("20B_tokenizer.json")).unwrap();
    assert_eq!(run().json("")["prompt_tokens"], 8);
}

#[test]
fn tokenize_matches_the_python_packages() {
    assert_eq!(redpoll("tokenize", "--tokenizer", &["bytes"]).text("é\n"), "[195,169,10]\n");
    assert_eq!(redpoll("tokenize", rwkv(65_536).path(), &[]).json("User:"), json!([24281, 59]));
    let Some(folder) = fixtures().map(|folder| folder.join("tokenizers")) else { return };
    for case in read_json(folder.join("cases.json")).as_array().unwrap() {
        for (key, name) in
            [("world", "world"), ("20b", "20B_tokenizer.json"), ("llama2", "llama2-tokenizer.model")]
        {
            let mut command = redpoll("tokenize", "--tokenizer", &[name]);
            assert_eq!(command.current_dir(&folder).json(case["text"].as_str().unwrap()), case[key]);
        }
    }
}

#[test]
fn info_needs_no_tokenizer() {
    let model = rwkv(300);
    let text = redpoll("info", model.path(), &[]).env("REDPOLL_ISA", "portable").text("");
    assert!(["rwkv7", "ggmf", "300 tokens", "portable"].iter().all(|word| text.contains(word)), "{text}");
    assert_eq!(redpoll("info", model.path(), &["--json"]).json("")["vocab_size"], 300);
}

#[test]
fn a_usage_error_passes_on_no_escape_sequence() {
    for argument in ["--max-tokens=1\x1b[2J", "--\x1b]0;title\x07", "--quant=\u{9b}2J"] {
        let output = redpoll("run", "model.bin", &[argument]).env("CLICOLOR_FORCE", "1").finish("");
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && message.starts_with("error: "), "{message:?}");
        assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{message:?}");
    }
}

#[test]
fn guessing_is_counted_and_changes_no_token() {
    let model = LlamaSpec::default().build().folder();
    let run = |flags: &[&str]| {
        let mut command =
            redpoll("run", model.path(), &["--raw", "xxxxxxxxxxxx", "--temperature=0", "-n=40"]);
        let output = command.arg("--logit-bias=120=99").args(flags).finish("");
        (output.stdout, String::from_utf8(output.stderr).unwrap().contains("guessed: "))
    };
    let text = format!("{}\n", "x".repeat(40)).into_bytes();
    assert_eq!(run(&["--speculate", "off"]), (text.clone(), false));
    assert_eq!(run(&[]), (text.clone(), true));
    assert_eq!(run(&["--draft", model.path().to_str().unwrap()]), (text, true));
    redpoll("run", model.path(), &["Hi", "--draft", rwkv(65_536).path().to_str().unwrap()])
        .fails("", &["vocabulary"]);
}

#[test]
fn a_chat_template_comes_from_a_file_however_it_was_saved() {
    let model = LlamaSpec::default().build().folder();
    let file = model.path().join("other.jinja");
    let run = |args: &[&str]| redpoll("run", model.path(), &[args, &["--json", "--seed=1", "-n=4"]].concat());
    let templated = || run(&["Hi", "--chat-template", file.to_str().unwrap()]);
    templated().fails("", &["other.jinja"]);
    fs::write(&file, "\u{feff}Q: {{ messages[0].content }}\r\nA:\r\n").unwrap();
    assert_eq!(templated().json(""), run(&["--raw", "Q: Hi\nA:"]).json(""));
    fs::write(&file, "{% if %}").unwrap();
    templated().fails("", &["template"]);
}
