//! OpenAI's `/v1/responses`.

mod items;
mod request;
mod store;

use std::{collections::BTreeMap, sync::Arc};

use redpoll::FinishReason;
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

pub use self::store::{Store, delete, retrieve};
use self::{
    items::{Item, Part, Status},
    request::Past,
};
use super::{
    events::Events,
    reply::{Dialect, Order},
    to_json,
};
use crate::{
    app::{App, new_id, unix_time},
    error::{ApiError, Result},
    generation::{Delta, Piece, Usage},
    incoming::{Context, Fields},
};

pub struct Responses {
    app: Arc<App>,
    response: Response,
    /// What came before this response's output, if it is to be kept.
    past: Option<Past>,
    /// The events so far.
    sequence_number: usize,
}

#[derive(Serialize)]
struct Response {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    status: Status,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    /// The last is open while it is in progress.
    output: Vec<Item>,
    usage: Option<Counts>,
    store: bool,
    /// The settings of the request that a response repeats.
    #[serde(flatten)]
    settings: BTreeMap<&'static str, Box<RawValue>>,
}

#[derive(Serialize)]
struct Counts {
    input_tokens: usize,
    input_tokens_details: Value,
    output_tokens: usize,
    output_tokens_details: Value,
    total_tokens: usize,
}

impl From<&Usage> for Counts {
    fn from(usage: &Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: json!({"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}),
            output_tokens: usage.completion_tokens,
            output_tokens_details: json!({"reasoning_tokens": usage.reasoning_tokens}),
            total_tokens: usage.total_tokens(),
        }
    }
}

/// The fields that a stream's events have. Each kind of event has a few of them.
#[derive(Default, Serialize)]
struct Event<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<&'a Response>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    item: Option<&'a Item>,
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    part: Option<&'a Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arguments: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
    sequence_number: usize,
}

impl<'a> Event<'a> {
    fn about_item(output_index: usize, item: &'a Item) -> Self {
        Self { output_index: Some(output_index), item: Some(item), ..Self::default() }
    }

    /// About the text of an item, which has one part unless it is a call.
    fn within_item(output_index: usize, item: &'a Item) -> Self {
        Self {
            output_index: Some(output_index),
            item_id: Some(item.id()),
            content_index: item.part().and(Some(0)),
            logprobs: matches!(item, Item::Message { .. }).then_some([]),
            ..Self::default()
        }
    }

    fn send(self, name: &str, sequence_number: &mut usize, events: &mut Events) {
        events.named(name, Self { sequence_number: *sequence_number, ..self });
        *sequence_number += 1;
    }
}

impl Dialect for Responses {
    const PROMPT: &str = "input";
    const NAMES: &[(&str, &str)] = &[("json_schema", "text.format"), ("max_tokens", "max_output_tokens")];

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Order)> {
        let settings = request::repeated_settings(fields);
        let (order, past) = request::read(fields, context)?;
        let response = Response {
            // Whoever knows it can read the response, so it is not the request's id, which is logged.
            id: format!("resp_{}{}", new_id(), new_id()),
            object: "response",
            created_at: unix_time(),
            model: context.served.name.clone(),
            status: Status::InProgress,
            error: None,
            incomplete_details: None,
            output: Vec::new(),
            usage: None,
            store: past.is_some(),
            settings,
        };
        Ok((Self { app: context.app.clone(), response, past, sequence_number: 0 }, order))
    }

    fn write_start(&mut self, _: &Usage, events: &mut Events) {
        self.send_response("response.created", events);
        self.send_response("response.in_progress", events);
    }

    fn write(&mut self, delta: Delta, usage: &Usage, events: &mut Events) {
        for piece in delta.pieces() {
            match (piece, self.response.output.last()) {
                (Piece::Reasoning(_), Some(Item::Reasoning { .. }))
                | (Piece::Text(_), Some(Item::Message { .. }))
                | (Piece::Arguments(_), _) => {}
                _ => self.open(piece, events),
            }
            if let Piece::Reasoning(text) | Piece::Text(text) | Piece::Arguments(text) = piece {
                self.extend(text, events);
            }
        }
        if let Some(reason) = delta.finish_reason() {
            self.finish(reason, usage, events);
        }
    }

    fn write_end(&mut self, _: &Usage, events: &mut Events) {
        let is_whole = self.response.status == Status::Completed;
        self.send_response(if is_whole { "response.completed" } else { "response.incomplete" }, events);
    }

    fn write_error(&mut self, error: &ApiError, events: &mut Events) {
        self.response.status = Status::Failed;
        self.response.error = Some(json!({"code": "server_error", "message": error.message}));
        self.send_response("response.failed", events);
    }

    fn whole(mut self, deltas: Vec<Delta>, usage: &Usage) -> String {
        for delta in deltas {
            self.write(delta, usage, &mut Events::unsent());
        }
        to_json(&self.response)
    }
}

impl Responses {
    fn send_response(&mut self, name: &str, events: &mut Events) {
        Event { response: Some(&self.response), ..Event::default() }.send(
            name,
            &mut self.sequence_number,
            events,
        );
    }

    /// Closes the last item, and starts an empty one for this piece.
    fn open(&mut self, piece: Piece<'_>, events: &mut Events) {
        self.close(Status::Completed, events);
        let index = self.response.output.len();
        let number = &mut self.sequence_number;
        let mut item = Item::new(piece, &self.response.id, index);
        Event::about_item(index, &item).send("response.output_item.added", number, events);
        item.add_part();
        if let Some(part) = item.part() {
            let event = Event { part: Some(part), logprobs: None, ..Event::within_item(index, &item) };
            event.send("response.content_part.added", number, events);
        }
        self.response.output.push(item);
    }

    fn extend(&mut self, text: &str, events: &mut Events) {
        let Some((index, item)) = self.response.output.iter_mut().enumerate().next_back() else { return };
        item.push_text(text);
        let event = Event { delta: Some(text), ..Event::within_item(index, item) };
        event.send(item.event_names().0, &mut self.sequence_number, events);
    }

    fn close(&mut self, status: Status, events: &mut Events) {
        let Some((index, item)) = self.response.output.iter_mut().enumerate().next_back() else { return };
        item.set_status(status);
        let number = &mut self.sequence_number;
        let within = || Event::within_item(index, item);
        let done = match &*item {
            Item::FunctionCall { name, arguments, .. } => {
                Event { name: Some(name), arguments: Some(arguments), ..within() }
            }
            _ => Event { text: Some(item.text()), ..within() },
        };
        done.send(item.event_names().1, number, events);
        if let Some(part) = item.part() {
            Event { part: Some(part), logprobs: None, ..within() }.send(
                "response.content_part.done",
                number,
                events,
            );
        }
        Event::about_item(index, item).send("response.output_item.done", number, events);
    }

    /// Keeps the response before the client hears of its end, since it may go on from it at once.
    fn finish(&mut self, reason: FinishReason, usage: &Usage, events: &mut Events) {
        let is_cut = reason == FinishReason::Length;
        // An agent's loop ends at a message, so even an empty answer is one.
        if !is_cut && self.response.output.iter().all(|item| matches!(item, Item::Reasoning { .. })) {
            self.open(Piece::Text(""), events);
        }
        let status = if is_cut { Status::Incomplete } else { Status::Completed };
        self.close(status, events);
        let response = &mut self.response;
        response.status = status;
        response.incomplete_details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
        response.usage = Some(usage.into());
        if let Some(past) = self.past.take() {
            response.store = self.app.responses.keep(&response.id, to_json(response), past, &response.output);
        }
    }
}
