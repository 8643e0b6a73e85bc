//! What a model is, and what it generated.

use std::{borrow::Cow, str};

use redpoll_text::Tokenizer;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::prompt::tool_call;
use crate::{Completion, Logprobs, ModelInfo};

/// An `f32` with no more digits than it has, even in a [`Value`], which holds an `f64`.
fn short(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}

/// A token with its log-probability.
#[derive(Serialize)]
struct Scored<'a> {
    token: u32,
    text: Cow<'a, str>,
    /// Present if the token is not whole characters, so that `text` has lost something.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<&'a [u8]>,
    logprob: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top: Option<Vec<Scored<'a>>>,
}

impl<'a> Scored<'a> {
    fn new(tokenizer: &'a Tokenizer, token: u32, logprob: f32) -> Self {
        let bytes = tokenizer.control_name(token).map_or_else(|| tokenizer.token_bytes(token), str::as_bytes);
        Self {
            token,
            text: String::from_utf8_lossy(bytes),
            bytes: str::from_utf8(bytes).is_err().then_some(bytes),
            logprob: short(logprob),
            top: None,
        }
    }
}

/// Tokens with their log-probabilities, which are made into text one at a time as they are written.
struct ScoredList<'a> {
    tokenizer: &'a Tokenizer,
    tokens: &'a [u32],
    logprobs: &'a [Logprobs],
}

impl ScoredList<'_> {
    fn is_empty(&self) -> bool {
        self.logprobs.is_empty()
    }
}

impl Serialize for ScoredList<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(self.tokens.iter().zip(self.logprobs).map(|(&token, logprobs)| {
            let top =
                logprobs.top.iter().map(|&(token, logprob)| Scored::new(self.tokenizer, token, logprob));
            Scored { top: Some(top.collect()), ..Scored::new(self.tokenizer, token, logprobs.chosen) }
        }))
    }
}

#[derive(Serialize)]
struct Report<'a> {
    text: &'a str,
    tokens: &'a [u32],
    prompt_tokens: usize,
    cached_tokens: usize,
    finish_reason: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
    #[serde(skip_serializing_if = "ScoredList::is_empty")]
    logprobs: ScoredList<'a>,
    #[serde(skip_serializing_if = "ScoredList::is_empty")]
    prompt_logprobs: ScoredList<'a>,
}

/// The object that `redpoll run --json` prints. The fields after `finish_reason` are left out if empty.
impl Serialize for Completion {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let scored = |tokens, logprobs| ScoredList { tokenizer: &self.tokenizer, tokens, logprobs };
        let report = Report {
            text: &self.text,
            tokens: &self.tokens,
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            finish_reason: self.finish_reason.as_str(),
            reasoning: &self.reasoning,
            tool_calls: self.tool_calls.iter().map(tool_call).collect(),
            logprobs: scored(&self.tokens, &self.logprobs),
            prompt_logprobs: scored(&self.scored_prompt, &self.prompt_logprobs),
        };
        report.serialize(output)
    }
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let top = self.top.iter().map(|&(token, logprob)| json!({"token": token, "logprob": short(logprob)}));
        json!({"logprob": short(self.chosen), "top": top.collect::<Value>()}).serialize(output)
    }
}

/// The object that `redpoll info --json` prints.
impl Serialize for ModelInfo {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let weights = self.weight_bytes.iter().map(|(dtype, bytes)| (dtype.to_string(), json!(bytes)));
        let object = json!({
            "architecture": self.architecture,
            "format": self.format,
            "parameters": self.parameters,
            "weight_bytes": weights.collect::<Map<_, _>>(),
            "layers": self.layers,
            "width": self.width,
            "heads": self.heads,
            "vocab_size": self.vocab_size,
            "context": self.context,
            "flat_state_len": self.flat_state_len,
            "kernels": self.kernels,
            "gpu": self.gpu,
            "gpu_layers": self.gpu_layers,
            "gpu_head": self.gpu_head,
        });
        object.serialize(output)
    }
}
