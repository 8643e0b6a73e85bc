//! The inputs of encoder models, against the `tokenizers` crate.

use proptest::prelude::*;
use redpoll_text::Tokenizer;
use serde_json::{Value, json};
use tokenizers::TruncationParams;

use crate::samples::{added, open, seeded};

fn bert(lowercase: bool) -> Value {
    let pieces = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "A", "ab", "##a", "##b", "e", ".", "好"];
    json!({
        "added_tokens": [added(0, "[UNK]"), added(1, "[CLS]"), added(2, "[SEP]")],
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": lowercase},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
                  "max_input_chars_per_word": 100, "vocab": pieces.into_iter().zip(0..).collect::<Value>()},
    })
}

#[test]
fn texts_and_pairs_are_framed_and_cut_as_the_library_does() {
    for lowercase in [true, false] {
        let file = bert(lowercase).to_string();
        let own = open(&file).unwrap();
        let through_gguf = Tokenizer::from_gguf(&own.to_gguf(12).unwrap()).unwrap();
        let whole: tokenizers::Tokenizer = file.parse().unwrap();
        let text = "[abA é.好z]{0,24}";
        proptest!(seeded(150), |(first in text, second in proptest::option::of(text), max_length in 4..20usize)| {
            let mut library = whole.clone();
            library.with_truncation(Some(TruncationParams { max_length, ..Default::default() })).unwrap();
            let encode = |library: &tokenizers::Tokenizer| {
                let plain = |text: &str| whole.encode_fast(text, false).unwrap();
                library.post_process(plain(&first), second.as_deref().map(plain), true).unwrap()
            };
            let expected = encode(&library);
            for tokenizer in [&own, &through_gguf] {
                let encoded = tokenizer.encode_for_encoder(&first, second.as_deref(), max_length).unwrap();
                prop_assert_eq!(&encoded.ids, expected.get_ids());
                prop_assert_eq!(&encoded.type_ids, expected.get_type_ids());
                prop_assert_eq!(encoded.truncated, encode(&whole).len() > max_length);
            }
        });
    }
}

#[test]
fn a_long_text_gives_its_start() {
    let tokenizer = open(bert(true).to_string()).unwrap();
    let text = " ".repeat(5000) + &"aba b. ".repeat(500_000);
    let encoded = tokenizer.encode_for_encoder(&text, None, 6).unwrap();
    assert_eq!((&encoded.ids[..], encoded.truncated), (&[1, 6, 7, 4, 10, 2][..], true));
    assert_eq!(tokenizer.decode(&encoded.ids), "aba b .");
    assert!(tokenizer.encode_for_encoder("a", Some("b"), 2).is_err());
}
