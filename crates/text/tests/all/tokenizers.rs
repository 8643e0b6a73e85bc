//! Encoding and decoding.

use std::fs;

use proptest::prelude::*;
use redpoll_text::{EncodeOptions, Tokenizer};
use serde_json::Value;

use crate::samples::{self, PIECES, open, seeded};

#[test]
fn ids_match_the_python_packages_also_through_gguf() {
    let Some(fixtures) = redpoll_testkit::fixtures() else { return };
    let folder = fixtures.join("tokenizers");
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
    assert!(!cases.is_empty());
    let open = |file| Tokenizer::open(folder.join(file)).unwrap();
    for (key, tokenizer) in [
        ("world", Tokenizer::world()),
        ("20b", open("20B_tokenizer.json")),
        ("llama2", open("llama2-tokenizer.bin")),
        ("llama2", open("llama2-tokenizer.model")),
    ] {
        let copy = Tokenizer::from_gguf(&tokenizer.to_gguf(tokenizer.vocab_size()).unwrap()).unwrap();
        for case in &cases {
            let text = case["text"].as_str().unwrap();
            let ids: Vec<u32> = serde_json::from_value(case[key].clone()).unwrap();
            for tokenizer in [&tokenizer, &copy] {
                assert_eq!(tokenizer.encode(text).unwrap(), ids, "{key}: {text:?}");
                assert_eq!(tokenizer.decode(&ids), text, "{key}");
            }
        }
    }
}

#[test]
fn world_has_its_known_ids() {
    let world = Tokenizer::world();
    assert_eq!(world.encode("好。").unwrap(), [11685, 10080]);
    assert_eq!(world.encode("好。\n\nUser:").unwrap(), [11685, 28329, 11, 24281, 59]);
    assert_eq!((world.vocab_size(), world.eos(), world.adds_bos()), (65_536, &[0][..], false));
    assert_eq!(world.unused_ids(65_536), [65_530, 65_531, 65_532, 65_533, 65_534, 65_535]);
    assert_eq!(world.decode(&[0, 65_530, 65_535, u32::MAX]), "");
    for id in 1..65_530 {
        if let Ok(text) = str::from_utf8(world.token_bytes(id)) {
            assert_eq!(world.encode(text).unwrap(), [id]);
        }
    }
}

#[test]
fn a_tokenizer_knows_which_models_it_fits() {
    let sizes = [256, 50_277, 65_536];
    assert_eq!(sizes.map(|size| Tokenizer::world().fits(size)), [false, false, true]);
    assert_eq!(sizes.map(|size| Tokenizer::bytes().fits(size)), [true, false, false]);
}

#[test]
fn bos_and_control_tokens_are_optional() {
    let both = EncodeOptions { bos: true, parse_special: true };
    for file in &samples::every_file()[..3] {
        let tokenizer = open(file).unwrap();
        assert!(tokenizer.adds_bos());
        assert_eq!(tokenizer.eos()[0], 2);
        assert_eq!(tokenizer.encode_with("ab</s>", both).unwrap(), [1, 264, 2]);
        assert_eq!(tokenizer.encode_with("<s>", both).unwrap(), [1]);
        assert_eq!(tokenizer.encode_with("", both).unwrap(), [1]);
        assert_eq!(tokenizer.encode("<s>").unwrap(), [267, 63, 118, 65]);
        assert_eq!(tokenizer.decode(&[1, 264, 264, 2]), "ab ab");
    }
}

#[test]
fn one_long_word_is_merged() {
    let ids = open(samples::llama2c()).unwrap().encode(&"ab".repeat(100_000)).unwrap();
    assert_eq!(ids.len(), 50_001);
}

/// The definition: rescan for the best pair after every merge.
fn merge_slowly(text: &str) -> Vec<u32> {
    let rank = |piece: &str| PIECES.iter().position(|known| *known == piece);
    let mut symbols: Vec<String> = format!(" {text}").chars().map(String::from).collect();
    while let Some((_, at)) =
        (1..symbols.len()).filter_map(|at| Some((rank(&symbols[at - 1..=at].concat())?, at))).min()
    {
        let right = symbols.remove(at);
        symbols[at - 1] += &right;
    }
    let ids = |symbol: &String| match rank(symbol) {
        Some(rank) => vec![259 + rank as u32],
        None => symbol.bytes().map(|byte| 3 + u32::from(byte)).collect(),
    };
    symbols.iter().flat_map(ids).collect()
}

#[test]
fn scored_merging_follows_its_definition() {
    let tokenizers = samples::every_tokenizer();
    proptest!(seeded(300), |(text in "[ab][aaabbb é🦢]{0,30}")| {
        for tokenizer in &tokenizers[..3] {
            prop_assert_eq!(tokenizer.encode(&text).unwrap(), merge_slowly(&text));
        }
    });
}

#[test]
fn decoding_undoes_encoding() {
    let tokenizers = samples::every_tokenizer();
    proptest!(seeded(200), |(text in "x([^▁]|[\\x00-\\xff]|ab|<s>|<\\|im_end\\|>){0,30}")| {
        for tokenizer in &tokenizers {
            prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(&text).unwrap()), &text);
        }
    });
}

#[test]
fn the_bound_is_never_above_the_count_and_grows_with_any_text() {
    let tokenizers = samples::every_tokenizer();
    let parts = &["a", "b", "ab", "abab", " ", "  ", "\n", "é", "▁", "🦢", "<s>", "<|im_end|>"];
    proptest!(seeded(100), |(text in samples::texts(parts, 200), around in samples::texts(parts, 2))| {
        for tokenizer in &tokenizers {
            let raw = EncodeOptions { bos: false, parse_special: true };
            let count = tokenizer.encode_with(&format!("{around}{}{around}", text.trim()), raw).unwrap().len();
            prop_assert!(tokenizer.fewest_tokens(&text) <= count);
        }
    });
    for tokenizer in &tokenizers {
        for unit in ["ab", "3.14159,2.71828 ", "好", "Redpolls winter in birch woods. "] {
            let text = unit.repeat(1000);
            assert!(tokenizer.fewest_tokens(&text) > tokenizer.encode(&text).unwrap().len() / 20, "{unit}");
        }
    }
}
