//! The replies of `/api/chat` and `/api/generate`: one object, or a line for each token and a last one.

use std::{
    marker::PhantomData,
    time::{Duration, SystemTime},
};

use redpoll::{Completion, FinishReason, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{error_json, request::Route};
use crate::{
    api::{
        events::Events,
        logprobs,
        reply::{Dialect, Order},
        timestamp, to_json, tools,
    },
    error::{ApiError, Result},
    generation::{Delta, Usage},
    incoming::{Context, Fields},
};

pub struct Reply<R> {
    model: String,
    tokenizer: Tokenizer,
    /// From the request's arrival until its model was ready.
    load_time: Duration,
    end: Option<Box<Completion>>,
    route: PhantomData<R>,
}

#[derive(Serialize)]
struct Line<'a> {
    model: &'a str,
    created_at: String,
    #[serde(flatten)]
    output: Output<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<logprobs::Entry<'a>>,
    done: bool,
    #[serde(flatten)]
    summary: Option<Summary>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Output<'a> {
    Chat {
        message: Message<'a>,
    },
    Generate {
        response: &'a str,
        #[serde(skip_serializing_if = "str::is_empty")]
        thinking: &'a str,
    },
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    thinking: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

#[derive(Serialize)]
struct Call<'a> {
    id: &'a str,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    index: usize,
    name: &'a str,
    arguments: Map<String, Value>,
}

/// Times are in nanoseconds.
#[derive(Serialize)]
struct Summary {
    done_reason: &'static str,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
    prompt_eval_cached_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

impl<R: Route> Dialect for Reply<R> {
    const PROMPT: &str = R::PROMPT;
    const NAMES: &[(&str, &str)] = &[
        ("continue_final_message", "messages"),
        ("json_schema", "format"),
        ("max_tokens", "num_predict"),
        ("repeat_window", "repeat_last_n"),
        ("thinking", "think"),
    ];
    const STREAM_TYPE: &str = "application/x-ndjson";
    /// Its clients parse every line, so there is nothing harmless to send.
    const KEEP_ALIVE: &str = "";

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Order)> {
        let load_time = context.ticket.arrived.elapsed();
        let is_streamed = fields.get("stream")?.unwrap_or(true);
        let alternatives = logprobs::wanted(fields)?;
        let (prompt, options) = R::read(fields, context)?;
        let order = Order {
            prompts: prompt.into_iter().collect(),
            options: options.logprobs(alternatives),
            n: 1,
            is_streamed,
        };
        let model = context.served.name.clone();
        let tokenizer = context.tokenizer()?.clone();
        Ok((Self { model, tokenizer, load_time, end: None, route: PhantomData }, order))
    }

    fn write(&mut self, delta: Delta, _: &Usage, events: &mut Events) {
        let has_calls = delta.end.as_ref().is_some_and(|end| !end.tool_calls.is_empty());
        if has_calls || !(delta.text.is_empty() && delta.reasoning.is_empty() && delta.scored.is_empty()) {
            events.line(&self.line(&delta));
        }
        self.end = delta.end;
    }

    fn write_end(&mut self, usage: &Usage, events: &mut Events) {
        events.line(&self.last_line(&Delta::default(), self.end.as_deref(), usage));
    }

    fn write_error(&mut self, error: &ApiError, events: &mut Events) {
        events.line(&error_json(error));
    }

    fn whole(self, mut deltas: Vec<Delta>, usage: &Usage) -> String {
        let delta = deltas.pop().unwrap_or_default();
        to_json(&self.last_line(&delta, delta.end.as_deref(), usage))
    }
}

impl<R: Route> Reply<R> {
    /// Calls are sent whole, with the last delta.
    fn line<'a>(&'a self, delta: &'a Delta) -> Line<'a> {
        let calls =
            delta.end.iter().flat_map(|end| &end.tool_calls).enumerate().filter_map(|(index, call)| {
                let function =
                    Function { index, name: &call.name, arguments: tools::arguments(&call.arguments)? };
                Some(Call { id: &call.id, function })
            });
        let thinking = &delta.reasoning;
        let output = if R::IS_CHAT {
            let message =
                Message { role: "assistant", content: &delta.text, thinking, tool_calls: calls.collect() };
            Output::Chat { message }
        } else {
            Output::Generate { response: &delta.text, thinking }
        };
        Line {
            model: &self.model,
            created_at: timestamp(SystemTime::now()),
            output,
            logprobs: logprobs::entries(&self.tokenizer, &delta.scored),
            done: false,
            summary: None,
        }
    }

    fn last_line<'a>(&'a self, delta: &'a Delta, end: Option<&Completion>, usage: &Usage) -> Line<'a> {
        let nanoseconds = |time: Duration| time.as_nanos() as u64;
        let summary = Summary {
            done_reason: match end.map(|end| end.finish_reason) {
                None => "load",
                Some(FinishReason::Length) => "length",
                Some(_) => "stop",
            },
            total_duration: nanoseconds(usage.arrived.elapsed()),
            load_duration: nanoseconds(self.load_time),
            prompt_eval_count: usage.prompt_tokens,
            prompt_eval_cached_count: usage.cached_tokens,
            prompt_eval_duration: nanoseconds(usage.prompt_time),
            eval_count: usage.completion_tokens,
            eval_duration: nanoseconds(usage.generation_time()),
        };
        Line { done: true, summary: Some(summary), ..self.line(delta) }
    }
}
