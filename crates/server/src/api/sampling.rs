//! Passes on the fields that are the library's own options, in whichever dialect they come.

use redpoll::GenerateOptions;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::reply::{Dialect, blame};
use crate::{
    error::{ApiError, Result},
    incoming::{Context, Count, Fields},
};

/// RWKV has no context to end a reply, and a reply is held in memory.
const MAX_TOKENS: usize = 131_072;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Every choice gets a copy of the negative prompt, and of the banned tokens.
const MAX_NEGATIVE_BYTES: usize = 256 << 10;
const MAX_BANS: usize = 1 << 16;

/// Other servers' names for options, and the library's.
const ALIASES: [(&str, &str); 8] = [
    ("max_completion_tokens", "max_tokens"),
    ("max_output_tokens", "max_tokens"),
    ("n_predict", "max_tokens"),
    ("num_predict", "max_tokens"),
    ("repeat_last_n", "repeat_window"),
    ("repetition_penalty", "repeat_penalty"),
    ("stop_sequences", "stop"),
    ("stop_token_ids", "stop_token"),
];

/// Options whose results only some routes can show. Those set them themselves.
const NOT_PASSED_ON: [&str; 2] = ["logprobs", "prompt_logprobs"];

/// These are about bookkeeping or speed, at OpenAI, Open WebUI, Ollama, vLLM or llama.cpp.
const HARMLESS: [&str; 17] = [
    "cache_prompt",
    "chat_id",
    "id_slot",
    "keep_alive",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "timings_per_token",
    "user",
];

/// How much to reason, in the words of OpenAI, Anthropic and Ollama.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

/// What a request says of reasoning.
#[derive(Default)]
pub struct Thinking {
    pub is_on: Option<bool>,
    pub effort: Option<Effort>,
    pub budget: Option<Count>,
}

impl Thinking {
    /// Any of its fields can turn thinking off.
    pub fn apply(self, options: GenerateOptions) -> GenerateOptions {
        let effort_budget = match self.effort {
            Some(Effort::Minimal) => Some(128),
            Some(Effort::Low) => Some(512),
            Some(Effort::Medium) => Some(2048),
            _ => None,
        };
        let budget = self.budget.map(|budget| budget.0);
        let wishes =
            [self.is_on, self.effort.map(|effort| effort != Effort::None), budget.map(|tokens| tokens > 0)];
        options.thinking(wishes.into_iter().flatten().min()).thinking_budget(budget.or(effort_budget))
    }
}

/// Takes every field that is an option of the library's, and puts it over the server's defaults.
pub fn options<D: Dialect>(fields: &mut Fields, context: &Context) -> Result<GenerateOptions> {
    over::<D>(context.app.options.defaults.clone(), fields, context)
}

/// As [`options`], for a prompt with no chat template, where the default for thinking does not apply.
pub fn raw_options<D: Dialect>(fields: &mut Fields, context: &Context) -> Result<GenerateOptions> {
    fields.allow_off(&["thinking_budget"])?;
    over::<D>(context.app.options.defaults.clone().thinking(false), fields, context)
}

fn over<D: Dialect>(
    defaults: GenerateOptions,
    fields: &mut Fields,
    context: &Context,
) -> Result<GenerateOptions> {
    fields.ignore(&HARMLESS);
    for (alias, name) in ALIASES {
        fields.rename(alias, name)?;
    }
    let mut given = Map::new();
    for setting in GenerateOptions::settings().filter(|setting| !NOT_PASSED_ON.contains(&setting.name)) {
        if let Some(value) = fields.get::<Value>(setting.name)? {
            let value = meaning(setting.name, value);
            let name =
                D::NAMES.iter().find(|(own, _)| *own == setting.name).map_or(setting.name, |(_, name)| name);
            check_limit(setting.name, &value).map_err(|problem| ApiError::invalid(name, problem))?;
            given.insert(setting.name.into(), value);
        }
    }
    let options = defaults.with_json(&given.into()).map_err(blame::<D>)?;

    let state = match fields.get::<String>("state")? {
        Some(name) => {
            let unknown = || ApiError::invalid("state", "must be the name of a tuned state in /v1/models");
            Some(context.app.catalog()?.state(&name).ok_or_else(unknown)?)
        }
        None => context.served.state.clone(),
    };
    Ok(state.into_iter().fold(options, GenerateOptions::initial_state))
}

/// Other servers give negative numbers a meaning.
fn meaning(name: &str, value: Value) -> Value {
    let Some(number) = value.as_f64().filter(|number| *number < 0.0) else { return value };
    match (name, number) {
        // Ollama's -2 fills the context.
        ("max_tokens", -1.0 | -2.0) => MAX_TOKENS.into(),
        ("top_k", -1.0) => 0.into(),
        ("repeat_window", -1.0) => u32::MAX.into(),
        ("seed", -1.0) => Value::Null,
        // Some clients' seeds are signed.
        ("seed", _) => value.as_i64().map_or(value, |seed| json!(seed.cast_unsigned())),
        _ => value,
    }
}

/// The limits that a server needs and the library does not.
fn check_limit(name: &str, value: &Value) -> Result<(), String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    match name {
        "max_tokens" if value.as_f64().is_some_and(|count| count > MAX_TOKENS as f64) => {
            Err(format!("may be at most {MAX_TOKENS}"))
        }
        "stop" | "stop_token" if items.len() > MAX_STOPS => Err(format!("has more than {MAX_STOPS} items")),
        "stop" if items.iter().filter_map(Value::as_str).any(|stop| stop.len() > MAX_STOP_BYTES) => {
            Err(format!("has a string of more than {MAX_STOP_BYTES} bytes"))
        }
        "ban" if items.len() > MAX_BANS => Err(format!("has more than {MAX_BANS} items")),
        "negative_prompt" if value.to_string().len() > MAX_NEGATIVE_BYTES => {
            Err(format!("is longer than {MAX_NEGATIVE_BYTES} bytes"))
        }
        _ => Ok(()),
    }
}
