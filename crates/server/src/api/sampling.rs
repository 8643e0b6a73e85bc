//! The fields that both kinds of completion have.

use redpoll::{GenerateOptions, Prompt};

use super::fields::{Field, Fields};
use crate::{
    app::App,
    error::{ApiError, Result},
};

/// RWKV has no context to end a reply, and a reply is held in memory.
pub const MAX_TOKENS: usize = 131_072;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Every choice gets a copy of the negative prompt.
const MAX_NEGATIVE_BYTES: usize = 256 << 10;

/// These are about bookkeeping or speed, at OpenAI, Open WebUI, Ollama or llama.cpp.
const HARMLESS: &[&str] = &[
    "cache_prompt",
    "chat_id",
    "keep_alive",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "user",
];

/// `negative` reads the negative prompt, if there is one.
pub fn options(
    fields: &mut Fields,
    app: &App,
    negative: impl FnOnce(Field) -> Result<Prompt>,
) -> Result<GenerateOptions> {
    fields.ignore(HARMLESS);
    let any_count = |field: Field| field.count(0..=u32::MAX as usize);
    let limit = |field: Field| field.count(0..=MAX_TOKENS);
    let mut options = GenerateOptions::default()
        .max_tokens(fields.read_either(["max_completion_tokens", "max_tokens"], limit)?)
        .temperature(fields.read("temperature", Field::number)?)
        .top_k(fields.read("top_k", any_count)?)
        .top_p(fields.read("top_p", Field::number)?)
        .min_p(fields.read("min_p", Field::number)?)
        .typical_p(fields.read("typical_p", Field::number)?)
        .repeat_penalty(fields.read_either(["repeat_penalty", "repetition_penalty"], Field::number)?)
        .repeat_window(fields.read("repeat_window", any_count)?)
        .presence_penalty(fields.read("presence_penalty", Field::number)?)
        .frequency_penalty(fields.read("frequency_penalty", Field::number)?)
        .penalty_decay(fields.read("penalty_decay", Field::number)?)
        .seed(fields.read("seed", Field::bits)?);
    if fields.read("ignore_eos", Field::flag)? == Some(true) {
        options = app.tokenizer.eos().iter().copied().fold(options, GenerateOptions::ban);
    }

    for (id, bias) in fields.read("logit_bias", Field::object)?.into_iter().flat_map(Fields::entries) {
        let id = id.parse().map_err(|_| bias.invalid("the key must be a token id"))?;
        options = options.logit_bias(id, bias.number()?);
    }
    let stops = fields.read("stop", stops)?.unwrap_or_default();
    options = stops.into_iter().fold(options, GenerateOptions::stop);
    let stop_tokens = fields.read("stop_token_ids", Field::tokens)?.unwrap_or_default();
    if stop_tokens.len() > MAX_STOPS {
        return Err(ApiError::invalid("stop_token_ids", format!("has more than {MAX_STOPS} items")));
    }
    options = stop_tokens.into_iter().fold(options, GenerateOptions::stop_token);

    let negative = |field: Field| match field.value.to_string().len() {
        ..=MAX_NEGATIVE_BYTES => negative(field),
        _ => Err(field.invalid(format!("is longer than {MAX_NEGATIVE_BYTES} bytes"))),
    };
    options = match (fields.read("cfg_scale", Field::number)?, fields.read("negative_prompt", negative)?) {
        (Some(scale), Some(negative)) => options.guidance(scale, negative),
        (None | Some(1.0), None) => options,
        (Some(_), None) => return Err(ApiError::invalid("cfg_scale", "needs `negative_prompt`")),
        (None, Some(_)) => return Err(ApiError::invalid("negative_prompt", "needs `cfg_scale`")),
    };

    // Any other name is the model itself: many clients cannot help asking for one of OpenAI's.
    let by_model = fields.read("model", Field::text)?.and_then(|name| app.state(&name));
    let by_name = fields.read("state", |field| {
        let state = field.value.as_str().and_then(|name| app.state(name));
        state.ok_or_else(|| field.expected("the name of a tuned state in /v1/models"))
    })?;
    Ok(by_name.or(by_model).into_iter().fold(options, |options, state| options.initial_state(state.clone())))
}

fn stops(field: Field) -> Result<Vec<String>> {
    let stop = |field: Field| match field.value.as_str() {
        Some(text) if text.len() > MAX_STOP_BYTES => {
            Err(field.invalid(format!("is longer than {MAX_STOP_BYTES} bytes")))
        }
        _ => field.text(),
    };
    if field.value.is_array() { field.list(MAX_STOPS, stop) } else { Ok(vec![stop(field)?]) }
}
