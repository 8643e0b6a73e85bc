//! Anthropic's `/v1/messages`.

mod request;

use axum::http::StatusCode;
use redpoll::{Completion, FinishReason};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::request::Request;
use super::{
    events::Events,
    reply::{Dialect, Order},
    sampling, to_json, tools,
};
use crate::{
    error::{ApiError, Result},
    generation::{Delta, Piece, Usage},
    incoming::{Context, Fields},
};

/// Clients send a thinking block back only if it has a signature. Nothing checks this one.
const SIGNATURE: &str = "unsigned";

const THREAD_NOT_FOUND: &str = "thread_not_found";

/// These are about bookkeeping, speed, or trimming a history that is refused here if it is too long.
const HARMLESS: [&str; 10] = [
    "anthropic_version",
    "billing_policy",
    "cache_control",
    "context_management",
    "diagnostics",
    "inference_geo",
    "server_timeout_minutes",
    "speed",
    "user_profile_id",
    "workspace_id",
];

pub fn error_json(error: &ApiError) -> Value {
    json!({"type": "error", "error": error_object(error)})
}

fn error_object(error: &ApiError) -> Value {
    let kind = match error.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    // This API has no codes, so agents look for these words to know that they must shorten a history.
    let opening = if error.code == "context_length_exceeded" { "prompt is too long: " } else { "" };
    let mut object = json!({"type": kind, "message": format!("{opening}{}", error.message)});
    if error.code == THREAD_NOT_FOUND {
        object["details"] = json!({"error_code": THREAD_NOT_FOUND});
    }
    object
}

/// A client's wish that the server hold its history.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", expecting = "an object with a `type`")]
enum Thread {
    Create {},
    Continue {},
}

/// No thread is held. A client that is told so sends its whole history, whose start is in the cache.
fn check_thread(fields: &mut Fields) -> Result<()> {
    let Some(Thread::Continue {}) = fields.get("thread")? else { return Ok(()) };
    let message = "this server holds no threads; send the whole history";
    Err(ApiError::new(StatusCode::NOT_FOUND, THREAD_NOT_FOUND, message))
}

pub struct Messages {
    id: String,
    model: String,
    shows_thinking: bool,
    /// The client's own stop sequences. A template's end a turn.
    stops: Vec<String>,
    /// The kind of the last block that a stream has started, and its index.
    open: Option<(Kind, usize)>,
    end: Option<Box<Completion>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse,
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<Block<'a>>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: Counts,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: Map<String, Value> },
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum BlockDelta<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

#[derive(Default, Serialize)]
struct Stop<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

/// Here, unlike at OpenAI, `input_tokens` leaves out those that came from the cache.
#[derive(Serialize)]
struct Counts {
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

impl From<&Usage> for Counts {
    fn from(usage: &Usage) -> Self {
        Self {
            input_tokens: usage.read_tokens(),
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: usage.cached_tokens,
            output_tokens: usage.completion_tokens,
        }
    }
}

impl Dialect for Messages {
    const PROMPT: &str = "messages";
    const NAMES: &[(&str, &str)] = &[
        ("continue_final_message", "messages"),
        ("json_schema", "output_config.format"),
        ("stop", "stop_sequences"),
    ];
    const KEEP_ALIVE: &str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Order)> {
        check_thread(fields)?;
        let request: Request = fields.take()?;
        let reply = Self {
            id: format!("msg_{}", context.ticket.id),
            model: context.served.name.clone(),
            shows_thinking: request.shows_thinking(),
            stops: request.stop_sequences.clone(),
            open: None,
            end: None,
        };
        fields.ignore(&HARMLESS);
        fields.allow_off(&["container", "mcp_servers"])?;
        fields.set("stop", json!(reply.stops));
        Ok((reply, request.into_order(sampling::options::<Self>(fields, context)?)))
    }

    fn write_start(&mut self, usage: &Usage, events: &mut Events) {
        events.named("message_start", json!({"message": self.message(Vec::new(), usage)}));
    }

    fn write(&mut self, delta: Delta, _: &Usage, events: &mut Events) {
        for piece in delta.pieces() {
            match piece {
                Piece::Reasoning(_) if !self.shows_thinking => {}
                Piece::Reasoning(thinking) => {
                    self.enter(Kind::Thinking, Block::Thinking { thinking: "", signature: "" }, events);
                    self.extend(BlockDelta::Thinking { thinking }, events);
                }
                Piece::Text(text) => {
                    self.enter(Kind::Text, Block::Text { text: "" }, events);
                    self.extend(BlockDelta::Text { text }, events);
                }
                Piece::Call { id, name } => {
                    self.enter(Kind::ToolUse, Block::ToolUse { id, name, input: Map::new() }, events);
                }
                Piece::Arguments(partial_json) => self.extend(BlockDelta::Input { partial_json }, events),
            }
        }
        self.end = delta.end;
    }

    fn write_end(&mut self, usage: &Usage, events: &mut Events) {
        self.close(events);
        events.named("message_delta", json!({"delta": self.stop(), "usage": Counts::from(usage)}));
        events.named("message_stop", json!({}));
    }

    fn write_error(&mut self, error: &ApiError, events: &mut Events) {
        events.named("error", json!({"error": error_object(error)}));
    }

    fn whole(mut self, mut deltas: Vec<Delta>, usage: &Usage) -> String {
        self.end = deltas.pop().and_then(|delta| delta.end);
        let mut blocks = Vec::new();
        if let Some(end) = &self.end {
            if self.shows_thinking && !end.reasoning.is_empty() {
                blocks.push(Block::Thinking { thinking: &end.reasoning, signature: SIGNATURE });
            }
            if !end.text.is_empty() {
                blocks.push(Block::Text { text: &end.text });
            }
            for call in &end.tool_calls {
                let input = tools::arguments(&call.arguments).unwrap_or_default();
                blocks.push(Block::ToolUse { id: &call.id, name: &call.name, input });
            }
        }
        to_json(&self.message(blocks, usage))
    }
}

impl Messages {
    fn message<'a>(&'a self, content: Vec<Block<'a>>, usage: &Usage) -> Message<'a> {
        Message {
            id: &self.id,
            kind: "message",
            role: "assistant",
            model: &self.model,
            content,
            stop: self.stop(),
            usage: usage.into(),
        }
    }

    fn stop(&self) -> Stop<'_> {
        let Some(end) = &self.end else { return Stop::default() };
        let stop_sequence =
            end.stop_string.as_deref().filter(|stop| self.stops.iter().any(|own| own == stop));
        let reason = match end.finish_reason {
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Length => "max_tokens",
            _ if stop_sequence.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        Stop { stop_reason: Some(reason), stop_sequence }
    }

    /// Starts the block `empty`, unless thinking or text goes on in the open one.
    fn enter(&mut self, kind: Kind, empty: Block<'_>, events: &mut Events) {
        let index = match self.open {
            Some((open, _)) if open == kind && kind != Kind::ToolUse => return,
            Some((_, index)) => index + 1,
            None => 0,
        };
        self.close(events);
        events.named("content_block_start", json!({"index": index, "content_block": empty}));
        self.open = Some((kind, index));
    }

    fn extend(&self, delta: BlockDelta<'_>, events: &mut Events) {
        #[derive(Serialize)]
        struct Event<'a> {
            index: usize,
            delta: BlockDelta<'a>,
        }
        if let Some((_, index)) = self.open {
            events.named("content_block_delta", Event { index, delta });
        }
    }

    fn close(&self, events: &mut Events) {
        let Some((kind, index)) = self.open else { return };
        if kind == Kind::Thinking {
            self.extend(BlockDelta::Signature { signature: SIGNATURE }, events);
        }
        events.named("content_block_stop", json!({"index": index}));
    }
}
