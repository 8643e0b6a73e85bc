//! The keys under which a GGUF file keeps its vocabulary, chat templates and recommended sampling.

use redpoll_formats::{Metadata, Value};
use redpoll_text::{GgufVocabulary, TextSettings};

const TEMPLATE: &str = "tokenizer.chat_template";
const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";

/// `None` if the file has no vocabulary.
pub fn vocabulary(metadata: &Metadata) -> Option<GgufVocabulary> {
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}"));
    let text = |key| get(key).and_then(Value::as_str).map(String::from);
    let strings = |key| get(key).and_then(Value::as_strings).unwrap_or_default().to_vec();
    let id = |key| get(key).and_then(as_id);
    let flag = |key| get(key).and_then(Value::as_bool);
    let scores = |value: &Value| match value.as_i32s() {
        Some(scores) => scores.iter().map(|&score| score as f32).collect(),
        None => value.as_f32s().unwrap_or_default().to_vec(),
    };
    Some(GgufVocabulary {
        model: text("model").filter(|model| !["none", "no_vocab"].contains(&model.as_str()))?,
        pre: text("pre"),
        tokens: strings("tokens"),
        scores: get("scores").map(scores).unwrap_or_default(),
        token_type: get("token_type").and_then(Value::as_i32s).unwrap_or_default().to_vec(),
        merges: strings("merges"),
        bos_token_id: id("bos_token_id"),
        eos_token_id: id("eos_token_id"),
        eot_token_id: id("eot_token_id"),
        eom_token_id: id("eom_token_id"),
        unknown_token_id: id("unknown_token_id"),
        // GGUF spells it so.
        separator_token_id: id("seperator_token_id"),
        add_bos_token: flag("add_bos_token"),
        add_eos_token: flag("add_eos_token"),
        add_space_prefix: flag("add_space_prefix"),
        normalizer_nfc: flag("normalizer.nfc"),
        normalizer_lowercase: flag("normalizer.lowercase"),
        normalizer_strip_accents: flag("normalizer.strip_accents"),
    })
}

pub fn settings(metadata: &Metadata) -> TextSettings {
    let text = |key: &str| metadata.get(key).and_then(Value::as_str).map(String::from);
    let id = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}_token_id")).and_then(as_id);
    let recommended = |key: &str| metadata.get(&format!("general.sampling.{key}"));
    let number = |key| recommended(key).and_then(Value::as_f64).map(|number| number as f32);

    let mut settings = TextSettings::default();
    settings.chat_template = text(TEMPLATE);
    settings.tool_template = text(TOOL_TEMPLATE);
    settings.bos_id = id("bos");
    settings.eos_ids = ["eos", "eot", "eom"].into_iter().filter_map(id).collect();
    settings.sampling.temperature = number("temp");
    settings.sampling.top_k = recommended("top_k").and_then(as_id);
    settings.sampling.top_p = number("top_p");
    settings.sampling.min_p = number("min_p");
    settings.sampling.repetition_penalty = number("penalty_repeat");
    settings
}

fn as_id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// What [`vocabulary`] and [`settings`] read back.
pub fn metadata(vocabulary: GgufVocabulary, settings: &TextSettings) -> Metadata {
    fn list<T>(items: Vec<T>) -> Option<Value>
    where
        Value: From<Vec<T>>,
    {
        (!items.is_empty()).then(|| items.into())
    }
    let own = [
        ("model", Some(vocabulary.model.into())),
        ("pre", vocabulary.pre.map(Value::from)),
        ("tokens", list(vocabulary.tokens)),
        ("scores", list(vocabulary.scores)),
        ("token_type", list(vocabulary.token_type)),
        ("merges", list(vocabulary.merges)),
        ("bos_token_id", vocabulary.bos_token_id.map(Value::from)),
        ("eos_token_id", vocabulary.eos_token_id.map(Value::from)),
        ("eot_token_id", vocabulary.eot_token_id.map(Value::from)),
        ("eom_token_id", vocabulary.eom_token_id.map(Value::from)),
        ("unknown_token_id", vocabulary.unknown_token_id.map(Value::from)),
        ("seperator_token_id", vocabulary.separator_token_id.map(Value::from)),
        ("add_bos_token", vocabulary.add_bos_token.map(Value::from)),
        ("add_eos_token", vocabulary.add_eos_token.map(Value::from)),
        ("add_space_prefix", vocabulary.add_space_prefix.map(Value::from)),
        ("normalizer.nfc", vocabulary.normalizer_nfc.map(Value::from)),
        ("normalizer.lowercase", vocabulary.normalizer_lowercase.map(Value::from)),
        ("normalizer.strip_accents", vocabulary.normalizer_strip_accents.map(Value::from)),
    ];
    let sampling = settings.sampling;
    let others = [
        (TEMPLATE, settings.chat_template.clone().map(Value::from)),
        (TOOL_TEMPLATE, settings.tool_template.clone().map(Value::from)),
        ("general.sampling.temp", sampling.temperature.map(Value::from)),
        // llama.cpp reads a signed number.
        (
            "general.sampling.top_k",
            sampling.top_k.and_then(|count| i32::try_from(count).ok()).map(Value::from),
        ),
        ("general.sampling.top_p", sampling.top_p.map(Value::from)),
        ("general.sampling.min_p", sampling.min_p.map(Value::from)),
        ("general.sampling.penalty_repeat", sampling.repetition_penalty.map(Value::from)),
    ];
    let own = own.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    let entries = own.chain(others.map(|(key, value)| (key.to_owned(), value)));
    entries.filter_map(|(key, value)| Some((key, value?))).collect()
}
