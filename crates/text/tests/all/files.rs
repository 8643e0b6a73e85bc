//! Tokenizer and settings files as people have them.

use std::fs;

use proptest::{prelude::*, sample::Index};
use redpoll_text::{EncodeOptions, TextSettings, Tokenizer};
use serde_json::{Value, json};

use crate::samples::{self, open, open_folder, seeded};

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
    let TextSettings { chat_template, tool_template, sampling, .. } =
        TextSettings::read(folder.path()).unwrap();
    assert_eq!([chat_template.unwrap(), tool_template.unwrap()], ["b", "a"]);
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (Some(0.5), Some(20), None));

    write("chat_template.jinja", "c".into());
    assert_eq!(TextSettings::read(folder.path()).unwrap().chat_template.unwrap(), "c");
    write("generation_config.json", json!({"top_p": "high"}).to_string());
    let message = TextSettings::read(folder.path()).unwrap_err().to_string();
    assert!(message.ends_with("generation_config.json: `top_p` should be a number"), "{message}");
}

fn encode_raw(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode_with(text, EncodeOptions { bos: false, parse_special: true }).unwrap()
}

#[test]
fn tokens_that_a_fine_tune_lists_beside_its_tokenizer_are_added() {
    let older = json!({"<|end|>": 270, "<tool>": 272});
    let newer = json!({"added_tokens_decoder": {"270": {"content": "<|end|>", "special": true},
                                                "272": {"content": "<tool>", "special": false}}});
    for listing in [("added_tokens.json", older), ("tokenizer_config.json", newer)] {
        for file in [
            ("tokenizer.model", samples::sentencepiece(2)),
            ("tokenizer.json", samples::metaspace_json().to_string().into()),
        ] {
            let ends = ("special_tokens_map.json", json!({"eos_token": "<|end|>"}).to_string().into());
            let tokenizer = open_folder(&[file, (listing.0, listing.1.to_string().into()), ends]);
            assert_eq!(encode_raw(&tokenizer, "ab<tool><|end|>"), [264, 272, 270]);
            assert_eq!(tokenizer.decode(&[270, 272]), "<tool>");
            assert_eq!((tokenizer.eos(), &tokenizer.unused_ids(273)[..]), (&[270][..], &[271][..]));
            // The model need not have a row for them.
            assert!(tokenizer.fits(270) && !tokenizer.fits(269));
        }
    }
}

#[test]
fn settings_decide_where_sentencepiece_puts_a_space() {
    for (settings, ids) in [
        (json!({}), [264, 2, 264]),
        (json!({"legacy": false}), [264, 2, 259]),
        (json!({"add_prefix_space": false}), [259, 2, 259]),
    ] {
        let files = [
            ("tokenizer.model", samples::sentencepiece(2)),
            ("tokenizer_config.json", settings.to_string().into()),
        ];
        assert_eq!(encode_raw(&open_folder(&files), "ab</s>ab"), ids, "{settings}");
    }
}

#[test]
fn a_world_vocabulary_that_lists_id_zero_still_ends_there() {
    for line in ["0 '<|end|>' 7\n", "0 b'' 0\n", "0 '\\x00' 1\n"] {
        let world = open(line.to_owned() + &samples::world_vocabulary()).unwrap();
        assert_eq!((world.eos(), world.token_bytes(0)), (&[0][..], &[][..]), "{line}");
        assert!(!world.encode("\0<|end|>").unwrap().contains(&0));
    }
}

#[test]
fn world_as_a_wordpiece_model_is_world() {
    let world = Tokenizer::world();
    let alphabet = samples::alphabet();
    let piece = |id: u32| match id {
        0 => "<|endoftext|>".to_owned(),
        65_530.. => format!("<|unused_{id}|>"),
        _ => world.token_bytes(id).iter().map(|&byte| alphabet[usize::from(byte)].as_str()).collect(),
    };
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let vocab: Value = (0..65_536).map(|id| (piece(id), id)).collect();
    let file = json!({
        "added_tokens": [samples::added(0, "<|endoftext|>"), samples::added(65_535, "<|unused_65535|>")],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "WordPiece", "unk_token": "<|endoftext|>", "continuing_subword_prefix": "",
                  "max_input_chars_per_word": i32::MAX, "vocab": vocab},
    });
    let tokenizer = open(file.to_string()).unwrap();
    let text = "Redpolls winter in birch woods. 好。\n\n🦢".repeat(1000);
    assert_eq!(tokenizer.encode(&text).unwrap(), world.encode(&text).unwrap());
    assert_eq!(tokenizer.unused_ids(65_536), world.unused_ids(65_536));
    assert!(
        tokenizer.eos() == [0]
            && tokenizer.to_gguf(65_536).unwrap().tokens == world.to_gguf(65_536).unwrap().tokens
    );
}
