//! `/v1/chat/completions`.

use redpoll::{GenerateOptions, Message, Prompt, Role, Tokenizer};
use serde_json::{Value, json};

use super::{
    MAX_ALTERNATIVES,
    fields::{Field, Fields},
    generate::Dialect,
    messages::{constrain, messages},
    sampling, token_text,
};
use crate::{
    app::App,
    error::{ApiError, Result},
    worker::{CallDelta, Delta, ScoredToken},
};

/// The tokens of reasoning for each `reasoning_effort`.
const EFFORTS: [(&str, Option<usize>); 7] = [
    ("none", Some(0)),
    ("minimal", Some(128)),
    ("low", Some(512)),
    ("medium", Some(2048)),
    ("high", None),
    ("xhigh", None),
    ("max", None),
];

pub struct Chat {
    tokenizer: Tokenizer,
    has_logprobs: bool,
}

impl Dialect for Chat {
    const PROMPT: &str = "messages";
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn parse(fields: &mut Fields, app: &App, _: usize) -> Result<(Self, Vec<Prompt>, GenerateOptions)> {
        let turns = messages(fields.require("messages")?)?;
        if turns.last().is_some_and(|last| last.role == Role::User && last.content.is_empty()) {
            return Err(ApiError::invalid(
                &format!("messages[{}].content", turns.len() - 1),
                "must not be empty",
            ));
        }
        let negative = |field: Field| {
            if field.value.is_array() {
                return Ok(messages(field)?.into());
            }
            let system = turns.iter().take_while(|turn| turn.role == Role::System).cloned();
            Ok(system.chain([Message::user(field.text()?)]).collect::<Vec<_>>().into())
        };
        let options = sampling::options(fields, app, negative)?;
        let options = constrain(fields, options)?;
        let options = thinking(fields, options)?;
        fields.allow_only("modalities", ["text"])?;
        fields.allow_only("verbosity", "medium")?;

        let has_logprobs = fields.read("logprobs", Field::flag)?.unwrap_or(false);
        let alternatives =
            fields.read("top_logprobs", |field| field.count(0..=MAX_ALTERNATIVES))?.unwrap_or(0);
        if alternatives > 0 && !has_logprobs {
            return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
        }
        let options = options.logprobs(has_logprobs.then_some(alternatives));
        Ok((Self { tokenizer: app.tokenizer.clone(), has_logprobs }, vec![turns.into()], options))
    }

    fn opening(index: usize) -> Option<Value> {
        let delta = json!({"role": "assistant", "content": ""});
        Some(json!({"index": index, "logprobs": null, "finish_reason": null, "delta": delta}))
    }

    fn choice(&mut self, delta: &Delta, is_streamed: bool) -> Value {
        let mut message = if is_streamed { json!({}) } else { json!({"role": "assistant", "content": ""}) };
        if !delta.text.is_empty() {
            message["content"] = delta.text.as_str().into();
        } else if !delta.calls.is_empty() && !is_streamed {
            message["content"] = Value::Null;
        }
        if !delta.reasoning.is_empty() {
            message["reasoning_content"] = delta.reasoning.as_str().into();
        }
        if !delta.calls.is_empty() {
            message["tool_calls"] = delta.calls.iter().map(|call| tool_call(call, is_streamed)).collect();
        }
        let mut choice =
            json!({"index": delta.index, "logprobs": null, "finish_reason": delta.finish_reason()});
        choice[if is_streamed { "delta" } else { "message" }] = message;
        if self.has_logprobs {
            choice["logprobs"]["content"] = delta.scored.iter().map(|token| self.logprobs(token)).collect();
        }
        choice
    }
}

impl Chat {
    fn logprobs(&self, token: &ScoredToken) -> Value {
        let entry = |id, logprob: f32| {
            let bytes = if id == token.id { &token.bytes } else { self.tokenizer.token_bytes(id) };
            json!({"token": token_text(&self.tokenizer, id, bytes), "id": id, "logprob": logprob, "bytes": bytes})
        };
        let mut chosen = entry(token.id, token.logprobs.chosen);
        chosen["top_logprobs"] = token.logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        chosen
    }
}

fn tool_call(call: &CallDelta, is_streamed: bool) -> Value {
    let mut object = match &call.opening {
        Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
        None => json!({}),
    };
    object["function"]["arguments"] = call.arguments.as_str().into();
    if is_streamed {
        object["index"] = call.index.into();
    }
    object
}

/// Reads the fields of OpenAI, of vLLM and llama.cpp, and our own. Any of them can turn thinking off.
fn thinking(fields: &mut Fields, options: GenerateOptions) -> Result<GenerateOptions> {
    let effort = fields.read("reasoning_effort", |field| field.word(&EFFORTS))?;
    let enabled = fields.read("chat_template_kwargs", |field| {
        let mut variables = field.object()?;
        let enabled = variables.read("enable_thinking", Field::flag)?;
        variables.finish().map(|()| enabled)
    })?;
    let own = fields.read("thinking", Field::flag)?;
    let wishes = [effort.map(|budget| budget != Some(0)), enabled.flatten(), own];
    let budget = fields.read("thinking_budget", |field| field.count(0..=sampling::MAX_TOKENS))?;
    Ok(options.thinking(wishes.into_iter().flatten().min()).thinking_budget(budget.or(effort.flatten())))
}
