//! Tokenizer and settings files as people have them.

use std::fs;

use proptest::{prelude::*, sample::Index};
use redpoll_text::{TextSettings, Tokenizer};
use serde_json::json;

use crate::samples::{self, open, seeded};

fn as_windows_saves(text: &str) -> String {
    format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n"))
}

#[test]
fn text_files_may_have_a_bom_crlf_and_no_last_newline() {
    let world = open(as_windows_saves(&samples::world_vocabulary())).unwrap();
    assert_eq!(world.encode("a b'\u{80}\na ").unwrap(), [257, 259, 98, 33]);
    assert_eq!(world.unused_ids(261), [258, 260]);
    let json = open(as_windows_saves(&format!("{:#}", samples::byte_level_json()))).unwrap();
    assert_eq!(json.encode("ab ab\n").unwrap(), [256, 257, 10]);
}

#[test]
fn wrong_files_are_named_for_what_they_are() {
    let world = samples::world_vocabulary();
    let files: [(Vec<u8>, &str); 10] = [
        (vec![], "empty"),
        ("<!DOCTYPE html>".into(), "web page"),
        ("version https://git-lfs.github.com/spec/v1".into(), "LFS"),
        ("{\"model\": ".into(), "tokenizer.json"),
        (samples::sentencepiece(1), "unigram"),
        (samples::sentencepiece(2)[..500].into(), "cut short"),
        (samples::llama2c()[..500].into(), "cut short"),
        (world.replace("'a b' 3", "'a b' 4").into(), "line 257"),
        (world.replace("259 ", "4000000000 ").into(), "id 4000000000"),
        ("1 'a' 1".into(), "byte 0x00"),
    ];
    for (file, cause) in files {
        let message = open(file).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("模型 é"), "{message}");
    }
}

#[test]
fn damaged_files_work_or_give_one_line() {
    let files = samples::every_file();
    proptest!(seeded(400), |(file in 0..files.len(), at: Index, byte: Option<u8>)| {
        let mut file = files[file].clone();
        let at = at.index(file.len());
        match byte {
            Some(byte) => file[at] = byte,
            None => file.truncate(at),
        }
        if let Err(error) = open(file).and_then(|tokenizer| tokenizer.encode("ab é🦢<s>")) {
            prop_assert!(!error.to_string().contains('\n'));
        }
    });
}

#[test]
fn a_folders_settings_are_merged() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: String| fs::write(folder.path().join(name), as_windows_saves(&text)).unwrap();
    assert_eq!(TextSettings::read(folder.path()).unwrap(), TextSettings::default());
    assert!(Tokenizer::open(folder.path()).unwrap_err().to_string().contains("holds no tokenizer"));

    let templates = json!([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]);
    let config = json!({"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>",
                        "add_bos_token": true, "chat_template": templates});
    write("tokenizer.json", samples::byte_level_json().to_string());
    write("tokenizer_config.json", format!("{config:#}"));
    write(
        "generation_config.json",
        json!({"eos_token_id": [258, 259], "temperature": 0.5, "top_k": 20}).to_string(),
    );
    write("config.json", json!({"bos_token_id": -1, "eos_token_id": 10}).to_string());
    let tokenizer = Tokenizer::open(folder.path()).unwrap();
    assert_eq!(
        (tokenizer.bos(), tokenizer.adds_bos(), tokenizer.eos()),
        (Some(258), true, &[259, 258, 10][..])
    );
    let TextSettings { chat_template, sampling, .. } = TextSettings::read(folder.path()).unwrap();
    assert_eq!(chat_template.unwrap(), "b");
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (Some(0.5), Some(20), None));

    write("chat_template.jinja", "c".into());
    assert_eq!(TextSettings::read(folder.path()).unwrap().chat_template.unwrap(), "c");
    write("generation_config.json", json!({"top_p": "high"}).to_string());
    let message = TextSettings::read(folder.path()).unwrap_err().to_string();
    assert!(message.ends_with("generation_config.json: `top_p` should be a number"), "{message}");
}
