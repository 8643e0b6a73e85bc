//! Small tokenizer files, written from their formats' descriptions.

use std::fs;

use proptest::{
    collection::vec,
    prelude::Strategy,
    sample::select,
    test_runner::{Config, RngSeed},
};
use redpoll_text::{Result, Tokenizer};
use serde_json::{Value, json};

/// In falling order of score. Their ids start at 259.
pub const PIECES: [&str; 11] = ["ab", "aa", " a", "bb", "aab", " ab", "abab", "é", " ", "a", "b"];

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Texts of up to `most` of the `parts`.
pub fn texts(parts: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    vec(select(parts), 0..=most).prop_map(|parts| parts.concat())
}

pub fn open(file: impl AsRef<[u8]>) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("模型 é");
    fs::write(&path, file).unwrap();
    Tokenizer::open(path)
}

/// Each token's text, score and SentencePiece type.
fn scored_tokens() -> impl Iterator<Item = (String, f32, u8)> {
    let special = [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(|(name, kind)| (name.into(), 0.0, kind));
    let bytes = (0..256).map(|byte| (format!("<0x{byte:02X}>"), 0.0, 6));
    let pieces = PIECES.iter().enumerate().map(|(rank, &piece)| (piece.into(), -(rank as f32), 1));
    special.into_iter().chain(bytes).chain(pieces)
}

pub fn llama2c() -> Vec<u8> {
    let token = |(text, score, _): (String, f32, u8)| {
        [&score.to_le_bytes()[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
    };
    [6, 0, 0, 0].into_iter().chain(scored_tokens().flat_map(token)).collect()
}

pub fn sentencepiece(model_type: u8) -> Vec<u8> {
    let field = |number: u8, body: &[u8]| [&[number << 3 | 2, body.len() as u8], body].concat();
    let piece = |(text, score, kind): (String, f32, u8)| {
        let text = field(1, text.replace(' ', "▁").as_bytes());
        field(1, &[&text[..], &[0x15], &score.to_le_bytes(), &[0x18, kind]].concat())
    };
    scored_tokens().flat_map(piece).chain(field(2, &[0x18, model_type])).chain(field(3, &[0x20, 0])).collect()
}

pub fn added(id: usize, name: &str) -> Value {
    json!({"id": id, "content": name, "special": true, "normalized": false,
           "single_word": false, "lstrip": false, "rstrip": false})
}

/// The same tokens as [`llama2c`], as `transformers` writes them.
pub fn metaspace_json() -> Value {
    let ids: Value = scored_tokens().enumerate().map(|(id, token)| (token.0.replace(' ', "▁"), id)).collect();
    json!({
        "added_tokens": [added(0, "<unk>"), added(1, "<s>"), added(2, "</s>")],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "pair": [],
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true, "vocab": ids,
            "merges": ["a b", "a a", "▁ a", "b b", "a ab", "aa b", "▁ ab", "▁a b", "ab ab"]},
    })
}

/// GPT-2's character for each byte.
pub fn alphabet() -> Vec<String> {
    let mut stand_ins = 'Ā'..;
    let letter = |byte| match byte {
        '!'..='~' | '¡'..='¬' | '®'..='ÿ' => byte.to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    };
    (0..=255).map(char::from).map(letter).collect()
}

/// Ids 0 to 255 are bytes, then `ab`, ` ab`, `<|im_start|>` and `<|im_end|>`.
pub fn byte_level_json() -> Value {
    let ids: Value = alphabet().into_iter().chain(["ab".into(), "Ġab".into()]).zip(0..).collect();
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "added_tokens": [added(258, "<|im_start|>"), added(259, "<|im_end|>")],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": ["a b", "Ġ ab"]},
    })
}

pub fn world_vocabulary() -> String {
    let bytes: String = (0..256).map(|byte| format!("{} b'\\x{byte:02x}' 1\n", byte + 1)).collect();
    bytes + "257 'a b' 3\n259 \"'\\x80\\n\" 4\n"
}

pub fn every_file() -> [Vec<u8>; 5] {
    let [metaspace, byte_level] =
        [metaspace_json(), byte_level_json()].map(|json| json.to_string().into_bytes());
    [llama2c(), sentencepiece(2), metaspace, byte_level, world_vocabulary().into()]
}

pub fn every_tokenizer() -> Vec<Tokenizer> {
    every_file()
        .iter()
        .map(|file| open(file).unwrap())
        .chain([Tokenizer::world(), Tokenizer::bytes()])
        .collect()
}

/// The tokenizer of a folder with these files.
pub fn open_folder(files: &[(&str, Vec<u8>)]) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    Tokenizer::open(folder.path()).unwrap()
}
