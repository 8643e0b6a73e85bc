//! Work that advances as it is polled: generating, embedding and reranking.

use std::{
    mem::MaybeUninit,
    sync::{Mutex, OnceLock},
    task::Poll,
};

use redpoll::{Completion, Request, StreamEvent};
use serde_json::json;

use crate::{
    arguments::{CArray, CText, Out, free, given, produce},
    boundary::lock,
    buffer::Buffer,
    conversation::Conversation,
    error::{Failure, Result, Status, attempt},
    model::Model,
    state::State,
    vectors::Floats,
};

/// `REDPOLL_EVENT_*`.
#[derive(Clone, Copy)]
enum Event {
    Pending = 0,
    Text = 1,
    Reasoning = 2,
    End = 3,
    ToolCall = 4,
    ToolArguments = 5,
}

/// What a completion is added to.
pub enum Sequel {
    Conversation(Conversation),
    State(State),
}

/// `redpoll_stream`.
pub enum Stream {
    Generation(Box<Generation>),
    Floats(Floats),
}

pub struct Generation {
    events: redpoll::Stream,
    /// The sequel before it has the completion, and after.
    begun: Mutex<Option<Sequel>>,
    completed: OnceLock<Sequel>,
}

pub fn has_ended() -> Failure {
    Failure::argument("the stream has ended")
}

impl Stream {
    pub fn generating(model: &Model, request: Request, sequel: Option<Sequel>) -> Self {
        let events = model.engine.submit(request);
        Self::Generation(Box::new(Generation {
            events,
            begun: Mutex::new(sequel),
            completed: OnceLock::new(),
        }))
    }

    /// Its sequel, once that has the completion.
    pub fn sequel(&self) -> Option<&Sequel> {
        match self {
            Self::Generation(generation) => generation.completed.get(),
            Self::Floats(_) => None,
        }
    }
}

impl Generation {
    fn poll(&self) -> Result<Option<(Event, Buffer)>> {
        let Poll::Ready(event) = self.events.poll() else { return Ok(None) };
        Ok(match event.ok_or_else(has_ended)? {
            StreamEvent::Text(piece) => Some((Event::Text, Buffer::text(&piece))),
            StreamEvent::Reasoning(piece) => Some((Event::Reasoning, Buffer::text(&piece))),
            StreamEvent::ToolCall { index, id, name, .. } => {
                Some((Event::ToolCall, Buffer::json(&json!({"index": index, "id": id, "name": name}))))
            }
            StreamEvent::ToolArguments { piece, .. } => Some((Event::ToolArguments, Buffer::text(&piece))),
            StreamEvent::Finished(result) => Some((Event::End, self.complete(*result?))),
            _ => None,
        })
    }

    fn complete(&self, mut completion: Completion) -> Buffer {
        if let Some(mut sequel) = lock(&self.begun).take() {
            match &mut sequel {
                Sequel::Conversation(conversation) => conversation.turns.record(&mut completion),
                Sequel::State(state) => state.transcript.record(&mut completion),
            }
            self.completed.get_or_init(|| sequel);
        }
        Buffer::json(&completion)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn redpoll_generate(
    model: Option<&Model>,
    text: CArray<u8>,
    size: usize,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        // SAFETY: the size came with the pointer.
        let (model, text) = (given(model, "model")?, unsafe { text.text(size) }?);
        let request = Request::new(&model.weights, text, &options.generate_options()?)?;
        Ok(Stream::generating(model, request, None))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_chat(
    model: Option<&Model>,
    messages: CText,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        let model = given(model, "model")?;
        let request = Request::new(&model.weights, messages.messages()?, &options.generate_options()?)?;
        Ok(Stream::generating(model, request, None))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_stream_poll(
    stream: Option<&Stream>,
    event: Option<&mut MaybeUninit<i32>>,
    data: Out<'_, Buffer>,
) -> Status {
    let (event, data) =
        (event.map(|place| place.write(Event::End as i32)), data.map(|place| place.write(None)));
    attempt(|| {
        let (event, data) = (given(event, "pointer for the event")?, given(data, "pointer for the data")?);
        let polled = match given(stream, "stream")? {
            Stream::Generation(generation) => generation.poll()?,
            Stream::Floats(floats) => floats.poll()?.map(|buffer| (Event::End, buffer)),
        };
        let (kind, buffer) = polled.unzip();
        (*event, *data) = (kind.unwrap_or(Event::Pending) as i32, buffer.map(Box::new));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_stream_cancel(stream: Option<&Stream>) {
    match stream {
        Some(Stream::Generation(generation)) => generation.events.cancel(),
        Some(Stream::Floats(floats)) => floats.cancel(),
        None => {}
    }
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_stream_free(stream: Option<Box<Stream>>) {
    free(stream);
}

/// The header lets threads share every object, which no signature here would check.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Stream, Model, Conversation, State, redpoll::Tokenizer)>();
};
