//! The life of a request for text in any dialect: checking, queueing, and answering.

use std::{iter, time::Duration};

use axum::{
    Json,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use redpoll::{GenerateOptions, Message, Prompt, Request, Role};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{backlog::Backlog, events::Events, held, json_response};
use crate::{
    error::{ApiError, Result},
    generation::{Choice, Delta, Generation, Plan, Usage},
    helpers::Lane,
    incoming::{Context, Fields, Incoming},
};

/// In one response, over all its prompts.
pub const MAX_CHOICES: usize = 128;
pub const MAX_PROMPT_TOKENS: usize = 1 << 22;
const MAX_MESSAGES: usize = 4096;

/// A silent stream gets [`Dialect::KEEP_ALIVE`] this often, so that proxies keep it open.
const SILENCE: Duration = Duration::from_secs(15);

/// The most deltas in one write, so that a stream that has fallen behind does not delay the others.
const DELTAS_AT_ONCE: usize = 64;

/// The fields that the library's errors mean, unless a dialect has [other names](Dialect::NAMES).
const NAMES: [(&str, &str); 7] = [
    ("allowed_tools", "tool_choice"),
    ("guidance", "cfg_scale"),
    ("initial_state", "state"),
    ("json_schema", "response_format"),
    ("prompt_logprobs", "logprobs"),
    ("stop_token", "stop_token_ids"),
    ("template_variables", "chat_template_kwargs"),
];

/// What a request asks for, in the library's terms.
pub struct Order {
    pub prompts: Vec<Prompt>,
    pub options: GenerateOptions,
    /// Choices for each prompt.
    pub n: usize,
    pub is_streamed: bool,
}

impl Order {
    pub fn one(prompt: impl Into<Prompt>, options: GenerateOptions, is_streamed: bool) -> Self {
        Self { prompts: vec![prompt.into()], options, n: 1, is_streamed }
    }
}

/// One API's way to ask for text and to give it. A value is one reply in the making.
pub trait Dialect: Sized + Send + 'static {
    /// The field that has the prompt.
    const PROMPT: &str;
    /// The library's names for options, and this API's.
    const NAMES: &[(&str, &str)] = &[];
    const STREAM_TYPE: &str = "text/event-stream";
    const KEEP_ALIVE: &str = ":\n\n";

    /// Takes the fields that it knows.
    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Order)>;

    /// The most tokens in the prompts of all choices, each of which holds a copy of its own.
    fn max_prompt_tokens(&self) -> usize {
        MAX_PROMPT_TOKENS
    }

    /// Learns the prompt of the next `n` choices.
    fn add_prompt(&mut self, _prompt: &Prompt, _request: &Request, _n: usize) {}

    /// The bytes of prompt that the reply repeats, over all its choices.
    fn echoed_bytes(&self) -> usize {
        0
    }

    /// Opens a stream, before the prompt is read.
    fn write_start(&mut self, _usage: &Usage, _events: &mut Events) {}

    fn write(&mut self, delta: Delta, usage: &Usage, events: &mut Events);

    /// Closes a stream whose choices have all ended.
    fn write_end(&mut self, usage: &Usage, events: &mut Events);

    /// Closes a stream that has failed, when it is too late for a status.
    fn write_error(&mut self, error: &ApiError, events: &mut Events);

    /// The JSON of a reply that is not streamed, from one delta for each choice.
    fn whole(self, deltas: Vec<Delta>, usage: &Usage) -> String;
}

pub async fn generate<D: Dialect>(incoming: Incoming) -> Result<Response> {
    let reply = incoming.prepare(Reply::<D>::start).await?;
    if reply.is_streamed { Ok(reply.stream()) } else { reply.whole().await }
}

/// Answers with the length of the prompt that [`generate`] would read.
pub async fn count_tokens<D: Dialect>(incoming: Incoming) -> Result<Json<Value>> {
    let count = incoming.prepare(|fields, context| {
        let (mut dialect, order) = read::<D>(fields, &context)?;
        let requests = requests(&mut dialect, &order, &context)?;
        Ok(requests.iter().map(|request| request.prompt_tokens().len()).sum::<usize>())
    });
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count.await?})))
}

/// The library's verdict on a request, about the field that the client knows.
pub fn blame<D: Dialect>(error: redpoll::Error) -> ApiError {
    blame_prompt::<D>(error, D::PROMPT)
}

fn blame_prompt<D: Dialect>(error: redpoll::Error, prompt: &str) -> ApiError {
    let param = match error.field() {
        None | Some("prompt" | "messages") => prompt,
        Some(field) => {
            D::NAMES.iter().chain(&NAMES).find(|(own, _)| *own == field).map_or(field, |(_, name)| name)
        }
    };
    ApiError::about(param, error.clone())
}

fn read<D: Dialect>(mut fields: Fields, context: &Context) -> Result<(D, Order)> {
    let (dialect, mut order) = D::read(&mut fields, context)?;
    fields.finish()?;
    for prompt in &mut order.prompts {
        let Prompt::Messages(messages) = prompt else { continue };
        if !(1..=MAX_MESSAGES).contains(&messages.len()) {
            let problem = format!("must have from 1 to {MAX_MESSAGES} messages, not {}", messages.len());
            return Err(ApiError::invalid(D::PROMPT, problem));
        }
        if let Some(system) = &context.app.options.system
            && messages[0].role != Role::System
        {
            messages.insert(0, Message::system(system));
        }
    }
    Ok((dialect, order))
}

/// Tokenizes each prompt, and compiles its schemas.
fn requests<D: Dialect>(dialect: &mut D, order: &Order, context: &Context) -> Result<Vec<Request>> {
    let mut requests = Vec::new();
    let mut tokens = 0;
    for (index, prompt) in order.prompts.iter().enumerate() {
        let request = Request::new(&context.served.model, prompt.clone(), &order.options).map_err(
            |error| match order.prompts.len() {
                1 => blame::<D>(error),
                _ => blame_prompt::<D>(error, &format!("{}[{index}]", D::PROMPT)),
            },
        )?;
        tokens += order.n * request.prompt_tokens().len();
        let most = dialect.max_prompt_tokens();
        if tokens > most {
            let problem = format!("all the choices together may have at most {most} tokens of prompt");
            return Err(ApiError::invalid(D::PROMPT, problem));
        }
        dialect.add_prompt(prompt, &request, order.n);
        requests.push(request);
    }
    Ok(requests)
}

struct Reply<D> {
    dialect: D,
    generation: Generation,
    is_streamed: bool,
    has_started: bool,
}

impl<D: Dialect> Reply<D> {
    /// Queues every choice of a request, or none.
    fn start(fields: Fields, context: Context) -> Result<Self> {
        context.tokenizer()?;
        let (mut dialect, order) = read::<D>(fields, &context)?;
        let count = order.n * order.prompts.len();
        let most = MAX_CHOICES.min(context.app.options.max_batch + context.app.options.max_queue);
        if count > most {
            let problem = format!("asks for {count} choices, but the limit is {most}");
            return Err(ApiError::invalid(if order.n > 1 { "n" } else { D::PROMPT }, problem));
        }
        let more_places = (1..count).map(|_| context.app.take_place()).collect::<Result<Vec<_>>>()?;
        let requests = requests(&mut dialect, &order, &context)?;

        let Context { app, ticket, place, mut memory, body_bytes, .. } = context;
        // An echo is held as text and as JSON, in a buffer that doubles.
        let kept_bytes = 2 * body_bytes + 4 * dialect.echoed_bytes();
        app.hold_reply(&mut memory, kept_bytes)?;
        let prompt_lens = requests.iter().map(|request| request.prompt_tokens().len()).collect();
        let usage = Usage::new(order.n, prompt_lens, ticket.arrived);
        let streams =
            app.engine.submit_all(requests.into_iter().flat_map(|request| request.choices(order.n)));
        let choices = (streams.into_iter().zip(iter::once(place).chain(more_places)).enumerate())
            .map(|(index, (stream, place))| Choice::new(index, stream, place))
            .collect::<redpoll::Result<_>>()?;

        let is_streamed = order.is_streamed;
        let plan = Plan { app, ticket, usage, is_streamed, memory, kept_bytes, blame: blame::<D> };
        let generation = Generation::new(plan, choices);
        Ok(Self { dialect, generation, is_streamed, has_started: false })
    }

    async fn whole(self) -> Result<Response> {
        let Self { dialect, mut generation, .. } = self;
        let mut deltas = Vec::new();
        while !generation.is_finished() {
            deltas.push(generation.next().await?);
        }
        deltas.sort_by_key(|delta| delta.index);
        let app = generation.app.clone();
        let lane = Lane::for_bytes(generation.unsent_bytes());
        let write = move || held(dialect.whole(deltas, &generation.usage), generation.take_memory()?);
        Ok(json_response(app.helpers.run(lane, write).await?))
    }

    fn stream(self) -> Response {
        let (backlog, body) = Backlog::new();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = backlog.abandoned() => {}
                () = self.write_all(&backlog) => {}
            }
        });
        let headers = [(header::CONTENT_TYPE.as_str(), D::STREAM_TYPE), ("x-accel-buffering", "no")];
        (headers, body).into_response()
    }

    /// Writes whether or not the client reads. Events that were left in the engine could fill its whole
    /// budget, while a backlog fails at one reply's share.
    async fn write_all(mut self, backlog: &Backlog) {
        loop {
            let mut events = Events::new();
            let goes_on = self.write_next(&mut events, backlog).await.unwrap_or_else(|error| {
                error.log(&self.generation.ticket.id, &self.generation.ticket.route);
                self.dialect.write_error(&error, &mut events);
                false
            });
            if !goes_on {
                return backlog.push(events.into_text(), self.generation.take_memory().ok());
            }
            backlog.push(events.into_text(), None);
            tokio::task::yield_now().await;
        }
    }

    /// Waits for a delta, and writes those that are ready. Returns whether more will follow.
    async fn write_next(&mut self, events: &mut Events, backlog: &Backlog) -> Result<bool> {
        let generation = &mut self.generation;
        if !self.has_started {
            self.has_started = true;
            self.dialect.write_start(&generation.usage, events);
            return Ok(true);
        }
        generation.mark_written(backlog.bytes());
        for written in 0..DELTAS_AT_ONCE {
            if generation.is_finished() {
                self.dialect.write_end(&generation.usage, events);
                return Ok(false);
            }
            let delta = match written {
                0 => timeout(SILENCE, generation.next()).await.ok(),
                _ => generation.next().now_or_never(),
            };
            match delta {
                Some(delta) => self.dialect.write(delta?, &generation.usage, events),
                None if written > 0 => break,
                None => {
                    events.raw(D::KEEP_ALIVE);
                    break;
                }
            }
        }
        Ok(true)
    }
}
