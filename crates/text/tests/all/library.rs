//! Redpoll's own encoders against the `tokenizers` crate, on vocabularies in which every cut shows.

use proptest::prelude::*;
use redpoll_text::{EncodeOptions, Tokenizer};
use serde_json::{Value, json};

use crate::samples::{self, added, open, seeded};

const RAW: EncodeOptions = EncodeOptions { bos: false, parse_special: true };
const PARTS: &[&str] = &[
    "a",
    "b",
    "A",
    "B",
    "1",
    "1",
    " ",
    " ",
    " ",
    "\n",
    "\r",
    "\t",
    "'s",
    "'S",
    ".",
    "/",
    "é",
    "▁",
    "好",
    "\u{301}",
    "\u{a0}",
    "ab",
    "aba",
    "<|im_end|>",
    "</s>",
    "<t>",
];
const TAIL: &str = r"|\s*[\r\n]+|\s+(?!\S)|\s+";

fn assert_agrees(file: &Value, others: &[Tokenizer]) {
    let library: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    let own = open(file.to_string()).unwrap();
    proptest!(seeded(200), |(text in samples::texts(PARTS, 24))| {
        let expected = library.encode_fast(text.as_str(), false).unwrap();
        for tokenizer in others.iter().chain([&own]) {
            prop_assert_eq!(tokenizer.encode_with(&text, RAW).unwrap(), expected.get_ids());
            prop_assert!(tokenizer.fewest_tokens(&text) <= expected.len());
        }
    });
}

fn user_defined(id: usize) -> Value {
    let mut token = added(id, "<t>");
    token["special"] = false.into();
    token
}

/// Any two of the bytes in [`PARTS`] merge. `aba` is a token that no merge makes.
fn byte_level(pattern: &str, nfc: bool, ignore_merges: bool) -> Value {
    let mut pieces = samples::alphabet();
    let mut bytes = "abAB1 \n\r\t'sS./é▁好\u{301}\u{a0}".as_bytes().to_vec();
    bytes.sort_unstable();
    bytes.dedup();
    let letters: Vec<_> = bytes.iter().map(|&byte| pieces[usize::from(byte)].clone()).collect();
    let merges: Vec<_> = letters.iter().flat_map(|a| letters.iter().map(move |b| [a.as_str(), b])).collect();
    pieces.extend(merges.iter().map(|pair| pair.concat()).chain(["aba".into()]));
    let to_bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({
        "added_tokens": [added(pieces.len(), "<|im_end|>"), user_defined(pieces.len() + 1)],
        "normalizer": nfc.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]},
        "decoder": to_bytes,
        "model": {"type": "BPE", "vocab": pieces.into_iter().zip(0..).collect::<Value>(), "merges": merges,
                  "ignore_merges": ignore_merges},
    })
}

#[test]
fn each_familys_words_agree_from_json_and_through_gguf() {
    let words = |letters: &str, digits: &str, marks: &str| {
        format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*{TAIL}"
        )
    };
    let [lead, upper, lower] =
        [r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"];
    let tekken = format!(
        r"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{TAIL}"
    );
    for (name, pattern, nfc, ignore_merges) in [
        ("llama-bpe", words(r"\p{L}", r"\p{N}{1,3}", ""), false, true),
        ("smaug-bpe", words(r"\p{L}", r"\p{N}{1,3}", ""), true, false),
        ("qwen2", words(r"\p{L}", r"\p{N}", ""), true, false),
        ("qwen35", words(r"[\p{L}\p{M}]", r"\p{N}", r"\p{M}"), true, false),
        ("tekken", tekken, false, true),
    ] {
        let file = byte_level(&pattern, nfc, ignore_merges);
        let own = open(file.to_string()).unwrap();
        let gguf = own.to_gguf(own.vocab_size()).unwrap();
        assert_eq!(gguf.pre.as_deref(), Some(name));
        assert_agrees(&file, &[Tokenizer::from_gguf(&gguf).unwrap()]);
    }
}

#[test]
fn patterns_with_gaps_or_backtracking_agree() {
    for pattern in [r"\p{N}{1,2}|a+b", r"a++b|\S(?=1)"] {
        assert_agrees(&byte_level(pattern, false, false), &[]);
    }
}

#[test]
fn every_way_to_write_spaces_agrees() {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let prepend = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    let gemma = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let metaspace =
        |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    for (normalizer, pre_tokenizer, strips) in [
        (Value::Null, metaspace("first"), false),
        (Value::Null, metaspace("always"), true),
        (Value::Null, metaspace("never"), false),
        (prepend.clone(), Value::Null, false),
        (prepend, Value::Null, true),
        (replace, gemma, false),
    ] {
        let mut file = samples::metaspace_json();
        file["normalizer"] = normalizer;
        file["pre_tokenizer"] = pre_tokenizer;
        file["added_tokens"].as_array_mut().unwrap().push(user_defined(270));
        file["added_tokens"][2]["rstrip"] = strips.into();
        file["added_tokens"][3]["lstrip"] = strips.into();
        assert_agrees(&file, &[]);
    }
}

#[test]
fn added_tokens_with_conditions_agree_and_can_be_exported() {
    let mut file = samples::metaspace_json();
    file["added_tokens"][2]["single_word"] = true.into();
    assert_agrees(&file, &[]);
    assert_eq!(open(file.to_string()).unwrap().to_gguf(270).unwrap().tokens[264], "▁ab");
}

/// A backtracking matcher gives up on a run this long.
#[test]
fn a_huge_run_of_spaces_leaves_its_last_to_the_word() {
    let ids = open(samples::byte_level_json().to_string())
        .unwrap()
        .encode(&(" ".repeat(1_100_000) + "ab"))
        .unwrap();
    assert_eq!((ids.len(), ids.last()), (1_100_000, Some(&257)));
}
