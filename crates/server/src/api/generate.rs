//! The life of a request for completions of either kind: checking, queueing, and answering.

use std::{
    convert::Infallible,
    fmt::Write,
    hash::{BuildHasher, RandomState},
    iter,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use redpoll::{GenerateOptions, Prompt, Request};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::timeout,
};

use super::{
    body::Body,
    fields::{Field, Fields},
    usage::Usage,
};
use crate::{
    app::{App, Place, aside, unix_time},
    error::{ApiError, Result},
    worker::{Choice, Delta, Job},
};

/// In one response, over all its prompts.
pub const MAX_CHOICES: usize = 128;
pub const MAX_PROMPT_TOKENS: usize = 1 << 22;

/// A silent stream gets a comment this often, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The most deltas in one write, so that a stream that has fallen behind does not delay the others.
const DELTAS_AT_ONCE: usize = 64;

/// What sets chat apart from plain completions.
pub trait Dialect: Sized + Send + 'static {
    /// The field that has the prompt.
    const PROMPT: &str;
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// Takes its fields from a request for `n` choices of each prompt.
    fn parse(fields: &mut Fields, app: &App, n: usize) -> Result<(Self, Vec<Prompt>, GenerateOptions)>;

    /// The most tokens in the prompts of all choices, each of which holds a copy of its own.
    fn max_prompt_tokens(&self) -> usize {
        MAX_PROMPT_TOKENS
    }

    /// Learns the prompt of the next `n` choices.
    fn add_prompt(&mut self, _prompt: &Prompt, _request: &Request, _n: usize) {}

    /// The item of `choices` that announces a streamed choice.
    fn opening(_index: usize) -> Option<Value> {
        None
    }

    /// An item of `choices`.
    fn choice(&mut self, delta: &Delta, is_streamed: bool) -> Value;
}

/// When a stream reports its usage.
#[derive(Clone, Copy, PartialEq)]
enum Reporting {
    Never,
    AtEnd,
    Always,
}

/// A response in the making. Dropping it cancels the choices that have not ended.
struct Reply<D> {
    dialect: D,
    deltas: UnboundedReceiver<Delta>,
    unfinished: usize,
    /// The choices that a stream has yet to announce.
    unopened: Range<usize>,
    /// Present if it is streamed.
    reporting: Option<Reporting>,
    /// The fields that every chunk repeats.
    head: Value,
    usage: Usage,
    arrived: Instant,
}

pub async fn generate<D: Dialect>(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let place = app.take_place()?;
    let reply = aside(move || Reply::<D>::start(&app, body, place)).await?;
    if reply.reporting.is_some() { Ok(reply.stream()) } else { reply.whole().await }
}

impl<D: Dialect> Reply<D> {
    /// Queues every choice of a request, or none.
    fn start(app: &App, body: Body, place: Place) -> Result<Self> {
        let (arrived, mut fields) = (body.arrived, body.parse()?);
        let most = MAX_CHOICES.min(app.options.max_batch + app.options.max_queue);
        let n = fields.read("n", |field| field.count(1..=most))?.unwrap_or(1);
        let reporting = reporting(&mut fields)?;
        let (mut dialect, prompts, options) = D::parse(&mut fields, app, n)?;
        fields.finish()?;
        let count = n * prompts.len();
        if count > most {
            let problem = format!("{} prompts make {count} choices, but the limit is {most}", prompts.len());
            return Err(ApiError::invalid(if n > 1 { "n" } else { D::PROMPT }, problem));
        }
        let places = iter::once(Ok(place)).chain((1..count).map(|_| app.take_place()));
        let places = places.collect::<Result<Vec<_>>>()?;

        let (mut requests, mut prompt_tokens) = (Vec::new(), 0);
        for (index, prompt) in prompts.iter().enumerate() {
            let request =
                Request::new(&app.model, prompt.clone(), &options).map_err(|error| match prompts.len() {
                    1 => ApiError::refused(&error, D::PROMPT),
                    _ => ApiError::refused(&error, &format!("{}[{index}]", D::PROMPT)),
                })?;
            prompt_tokens += request.prompt_tokens().len();
            let most = dialect.max_prompt_tokens();
            if n * prompt_tokens > most {
                let problem = format!("all the choices together may have at most {most} tokens of prompt");
                return Err(ApiError::invalid(D::PROMPT, problem));
            }
            dialect.add_prompt(prompt, &request, n);
            requests.extend(request.choices(n));
        }
        let (client, deltas) = unbounded_channel();
        let choices = places.into_iter().enumerate().map(|(index, place)| Choice {
            client: client.clone(),
            delta: Delta { index, ..Delta::default() },
            is_streamed: reporting.is_some(),
            counts_prompt: index.is_multiple_of(n),
            arrived,
            place,
        });
        app.submit(Job::Generate(requests.into_iter().zip(choices).collect()))?;

        let head = json!({
            "id": format!("{}-{:016x}", D::ID_PREFIX, RandomState::new().hash_one(arrived)),
            "object": if reporting.is_some() { D::CHUNK_OBJECT } else { D::OBJECT },
            "created": unix_time(),
            "model": app.options.model_name,
        });
        let usage = Usage::new(n, prompt_tokens);
        Ok(Self { dialect, deltas, unfinished: count, unopened: 0..count, reporting, head, usage, arrived })
    }

    /// Fails if a choice has.
    async fn next(&mut self) -> Result<Delta> {
        let delta = self.deltas.recv().await.ok_or_else(ApiError::lost)?;
        if let Some(Err(error)) = &delta.end {
            return Err(ApiError::failed(error, D::PROMPT));
        }
        self.unfinished -= usize::from(delta.end.is_some());
        self.usage.add(&delta);
        Ok(delta)
    }

    async fn whole(mut self) -> Result<Response> {
        let mut deltas = Vec::new();
        while self.unfinished > 0 {
            deltas.push(self.next().await?);
        }
        deltas.sort_by_key(|delta| delta.index);
        // With log-probabilities this can be megabytes.
        aside(move || {
            let mut response = self.head;
            response["choices"] = deltas.iter().map(|delta| self.dialect.choice(delta, false)).collect();
            self.usage.write(&mut response, self.arrived);
            Ok(Json(response).into_response())
        })
        .await
    }

    fn stream(self) -> Response {
        let events = stream::unfold(Some(self), async |reply| {
            let (mut reply, mut events) = (reply?, String::new());
            let goes_on = match reply.write_events(&mut events).await {
                Ok(()) => reply.unfinished > 0,
                // It is too late for a status. OpenAI's clients raise this event as an error.
                Err(error) => {
                    write_event(&mut events, &error.json());
                    false
                }
            };
            if !goes_on {
                events.push_str("data: [DONE]\n\n");
            }
            Some((Ok::<_, Infallible>(events), goes_on.then_some(reply)))
        });
        let headers = [(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
        (headers, axum::body::Body::from_stream(events)).into_response()
    }

    fn chunk(&self, choice: Value) -> Value {
        let mut chunk = self.head.clone();
        chunk["choices"] = vec![choice].into();
        match self.reporting {
            Some(Reporting::Always) => chunk["usage"] = self.usage.so_far(),
            Some(Reporting::AtEnd) => chunk["usage"] = Value::Null,
            _ => {}
        }
        chunk
    }

    /// Waits for a delta, and writes those that are ready.
    async fn write_events(&mut self, events: &mut String) -> Result<()> {
        for _ in 0..self.deltas.len().clamp(1, DELTAS_AT_ONCE) {
            let Ok(delta) = timeout(KEEP_ALIVE, self.next()).await else {
                events.push_str(":\n\n");
                return Ok(());
            };
            let choice = self.dialect.choice(&delta?, true);
            // The `openai` package fails unless it meets the choices in order.
            while let Some(opening) = self.unopened.next().and_then(D::opening) {
                write_event(events, &self.chunk(opening));
            }
            write_event(events, &self.chunk(choice));
        }
        if self.unfinished == 0 && self.reporting != Some(Reporting::Never) {
            let mut chunk = self.head.clone();
            chunk["choices"] = json!([]);
            self.usage.write(&mut chunk, self.arrived);
            write_event(events, &chunk);
        }
        Ok(())
    }
}

/// JSON lets some of Unicode's line ends through, and some clients split lines at them.
fn write_event(events: &mut String, data: &Value) {
    events.push_str("data: ");
    for character in data.to_string().chars() {
        match character {
            '\u{85}' | '\u{2028}' | '\u{2029}' => drop(write!(events, "\\u{:04x}", u32::from(character))),
            _ => events.push(character),
        }
    }
    events.push_str("\n\n");
}

fn reporting(fields: &mut Fields) -> Result<Option<Reporting>> {
    let reporting = fields.read("stream_options", |field| {
        let mut options = field.object()?;
        options.ignore(&["include_obfuscation"]);
        let at_end = options.read("include_usage", Field::flag)?;
        let reporting = match (at_end, options.read("continuous_usage_stats", Field::flag)?) {
            (_, Some(true)) => Reporting::Always,
            (Some(true), _) => Reporting::AtEnd,
            _ => Reporting::Never,
        };
        options.finish().map(|()| reporting)
    })?;
    let is_streamed = fields.read("stream", Field::flag)?.unwrap_or(false);
    Ok(is_streamed.then_some(reporting.unwrap_or(Reporting::Never)))
}
