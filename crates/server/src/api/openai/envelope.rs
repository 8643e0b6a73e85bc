//! What chat and plain completions have around their choices.

use serde::{Deserialize, Serialize};

use super::error_json;
use crate::{
    api::{
        events::Events,
        reply::MAX_CHOICES,
        to_json,
        tools::{Format, FormatFields, FormatKind},
    },
    app::unix_time,
    error::{ApiError, Result},
    generation::{Timings, Usage},
    incoming::{Context, Count, Fields, Schema},
};

#[derive(Deserialize)]
struct Request {
    n: Option<Count>,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    stream_options: StreamOptions,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// `response_format`, which nests its schema.
#[derive(Deserialize)]
#[serde(try_from = "ResponseFormatFields")]
pub struct ResponseFormat(pub Format);

#[derive(Deserialize)]
#[serde(expecting = "a format with a `type`")]
struct ResponseFormatFields {
    #[serde(rename = "type")]
    kind: FormatKind,
    json_schema: Option<NamedSchema>,
    schema: Option<Schema>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `schema`")]
struct NamedSchema {
    schema: Schema,
}

impl TryFrom<ResponseFormatFields> for ResponseFormat {
    type Error = &'static str;

    fn try_from(format: ResponseFormatFields) -> Result<Self, Self::Error> {
        let schema = format.json_schema.map(|named| named.schema).or(format.schema);
        let flat = FormatFields { kind: format.kind, schema };
        flat.try_into().map(Self).map_err(|_| "missing field `json_schema`")
    }
}

/// When a stream reports its usage.
#[derive(Clone, Copy, PartialEq)]
enum Reporting {
    Never,
    AtEnd,
    Always,
}

pub struct Envelope {
    pub n: usize,
    pub is_streamed: bool,
    reporting: Reporting,
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

#[derive(Serialize)]
struct Body<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    /// It is null in the chunks before the one that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Counts>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

#[derive(Serialize)]
struct Counts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Counts {
    fn so_far(usage: &Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.total_tokens(),
            prompt_tokens_details: None,
        }
    }
}

impl Envelope {
    /// `objects` are the names of a whole reply and of a chunk.
    pub fn read(
        fields: &mut Fields,
        context: &Context,
        id_prefix: &str,
        objects: [&'static str; 2],
    ) -> Result<Self> {
        let request: Request = fields.take()?;
        Ok(Self {
            n: request.n.unwrap_or(Count(1)).within("n", 1..=MAX_CHOICES)?,
            is_streamed: request.stream,
            reporting: match request.stream_options {
                StreamOptions { continuous_usage_stats: Some(true), .. } => Reporting::Always,
                StreamOptions { include_usage: Some(true), .. } => Reporting::AtEnd,
                _ => Reporting::Never,
            },
            id: format!("{id_prefix}-{}", context.ticket.id),
            object: objects[usize::from(request.stream)],
            created: unix_time(),
            model: context.served.name.clone(),
        })
    }

    pub fn write(&self, choice: impl Serialize, usage: &Usage, events: &mut Events) {
        let usage = match self.reporting {
            Reporting::Never => None,
            Reporting::AtEnd => Some(None),
            Reporting::Always => Some(Some(Counts::so_far(usage))),
        };
        events.data(&Body { usage, ..self.body(&[choice]) });
    }

    pub fn write_end(&self, usage: &Usage, events: &mut Events) {
        if self.reporting != Reporting::Never {
            events.data(&self.last_body::<()>(&[], usage));
        }
        events.raw("data: [DONE]\n\n");
    }

    /// OpenAI's clients raise this event as an error.
    pub fn write_error(error: &ApiError, events: &mut Events) {
        events.data(&error_json(error));
        events.raw("data: [DONE]\n\n");
    }

    pub fn whole(&self, choices: &[impl Serialize], usage: &Usage) -> String {
        to_json(&self.last_body(choices, usage))
    }

    fn body<'a, C>(&'a self, choices: &'a [C]) -> Body<'a, C> {
        let Self { id, object, created, model, .. } = self;
        Body { id, object, created: *created, model, choices, usage: None, timings: None }
    }

    fn last_body<'a, C>(&'a self, choices: &'a [C], usage: &Usage) -> Body<'a, C> {
        let details = PromptDetails { cached_tokens: usage.cached_tokens };
        let counts = Counts { prompt_tokens_details: Some(details), ..Counts::so_far(usage) };
        Body { usage: Some(Some(counts)), timings: Some(usage.timings()), ..self.body(choices) }
    }
}
