//! Vocabularies to and from GGUF's arrays.

use redpoll_text::{ChatTemplate, GgufVocabulary, Message, Tokenizer};

use crate::samples::{self, open};

fn byte_level() -> GgufVocabulary {
    open(samples::byte_level_json().to_string()).unwrap().to_gguf(260).unwrap()
}

#[test]
fn every_kind_survives_a_round_trip_with_padding() {
    let text = "ab  abab aab 12345 é🦢\n\n\\x41 'q' \"q\" <s> <|im_end|>";
    for tokenizer in samples::every_tokenizer() {
        let size = tokenizer.vocab_size() + 3;
        let copy = Tokenizer::from_gguf(&tokenizer.to_gguf(size).unwrap()).unwrap();
        assert_eq!(copy.encode(text).unwrap(), tokenizer.encode(text).unwrap());
        assert_eq!(copy.unused_ids(size), tokenizer.unused_ids(size));
        assert_eq!((copy.bos(), copy.adds_bos()), (tokenizer.bos(), tokenizer.adds_bos()));
        assert!(copy.eos().starts_with(tokenizer.eos()));
        assert!((0..size as u32).all(|id| copy.token_bytes(id) == tokenizer.token_bytes(id)));
        assert!(tokenizer.to_gguf(100).is_err());
    }
}

#[test]
fn a_blank_line_does_not_end_an_rwkv_turn() {
    let mut gguf = Tokenizer::world().to_gguf(65_536).unwrap();
    assert_eq!(gguf.tokens[261], r"\n\n");
    (gguf.eos_token_id, gguf.eot_token_id) = (Some(261), Some(261));
    gguf.tokens[0] = "<s>".into();
    let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();
    assert_eq!(tokenizer.eos(), [0]);
    assert_eq!(tokenizer.encode("<s>").unwrap(), [61, 116, 63]);
}

#[test]
fn pre_tokenizers_split_digits_their_own_way_and_keep_their_names() {
    let mut gguf = byte_level();
    gguf.tokens.extend(["11".into(), "1111".into()]);
    gguf.token_type.extend([1, 1]);
    gguf.merges.extend(["1 1".into(), "11 11".into()]);
    let expected: [(&str, &[u32]); 10] = [
        ("gpt-2", &[261]),
        ("olmo", &[261]),
        ("smollm", &[49; 4]),
        ("llama-bpe", &[260, 49, 49]),
        ("default", &[260, 49, 49]),
        ("smaug-bpe", &[260, 49, 49]),
        ("gpt-4o", &[260, 49, 49]),
        ("qwen2", &[49; 4]),
        ("qwen35", &[49; 4]),
        ("tekken", &[49; 4]),
    ];
    for (name, ids) in expected {
        gguf.pre = Some(name.into());
        let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();
        assert_eq!(tokenizer.encode("1111").unwrap(), ids, "{name}");
        assert_eq!(tokenizer.to_gguf(262).unwrap().pre, gguf.pre);
    }
}

#[test]
fn what_is_unsupported_or_damaged_is_named() {
    let refused = |cause: &str, damage: fn(&mut GgufVocabulary)| {
        let mut gguf = byte_level();
        damage(&mut gguf);
        let message = Tokenizer::from_gguf(&gguf).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    };
    refused("`t5`", |gguf| gguf.model = "t5".into());
    refused("`kimi-k2`", |gguf| gguf.pre = Some("kimi-k2".into()));
    refused("0 tokens", |gguf| gguf.tokens.clear());
    refused("1 scores", |gguf| gguf.scores.push(0.0));
    refused("token type -1", |gguf| gguf.token_type[3] = -1);
    refused("id 260", |gguf| gguf.eos_token_id = Some(260));
    refused("merge 2", |gguf| gguf.merges.push("x y".into()));
}

#[test]
fn an_end_of_turn_marked_as_text_is_a_control_token() {
    let mut gguf = byte_level();
    gguf.token_type[259] = 4;
    let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();
    assert_eq!(tokenizer.eos(), [259]);
    assert!(!tokenizer.encode("<|im_end|>").unwrap().contains(&259));
}

#[test]
fn a_missing_pre_tokenizer_is_a_guess() {
    let mut gguf = byte_level();
    assert_eq!(Tokenizer::from_gguf(&gguf).unwrap().guess(), None);
    gguf.pre = None;
    assert!(Tokenizer::from_gguf(&gguf).unwrap().guess().unwrap().contains("tokenizer.ggml.pre"));
}

#[test]
fn a_chat_starts_with_one_bos_if_the_file_adds_it() {
    let mut gguf = byte_level();
    gguf.bos_token_id = Some(258);
    let chat = |gguf: &GgufVocabulary, source| {
        let tokenizer = Tokenizer::from_gguf(gguf).unwrap();
        ChatTemplate::jinja(source).unwrap().history(&tokenizer, &[Message::user("")]).unwrap()
    };
    assert_eq!(chat(&gguf, "ab"), [256]);
    gguf.add_bos_token = Some(true);
    assert_eq!(chat(&gguf, "ab"), [258, 256]);
    assert_eq!(chat(&gguf, "{{ bos_token }}ab"), [258, 256]);
}

#[test]
fn gemmas_html_tag_does_not_end_a_text() {
    let mut gguf = byte_level();
    gguf.tokens.extend(["</s>".into(), "<end_of_turn>".into()]);
    gguf.token_type.extend([4, 4]);
    let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();
    assert_eq!((tokenizer.eos(), tokenizer.token_bytes(260)), (&[259, 261][..], &b"</s>"[..]));
}
