//! Work that advances as it is polled: generating, and embedding.

use std::{
    mem::MaybeUninit,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
};

use redpoll::{
    Completion, Pooling, Request,
    internal::{
        self, Embedder, SharedScheduler, StreamEvent,
        json::{self, Field, Fields},
    },
};

use crate::{
    arguments::{CArray, CText, Out, free, given, produce},
    boundary::lock,
    buffer::Buffer,
    conversation::Conversation,
    error::{Code, Failure, Result, Status, attempt},
    model::Model,
    state::State,
};

/// The tokens that an embedding reads in one poll: enough for the matrix kernels' full speed, and few
/// enough that other streams do not stall.
const EMBEDDING_ROWS: usize = 64;

/// `REDPOLL_EVENT_*`.
#[derive(Clone, Copy)]
enum Event {
    Pending = 0,
    Text = 1,
    Reasoning = 2,
    End = 3,
}

/// What a completion is added to.
pub enum Sequel {
    Conversation(Conversation),
    State(State),
}

/// `redpoll_stream`.
pub enum Stream {
    Generation(Box<Generation>),
    Embedding(Box<Embedding>),
}

pub struct Generation {
    events: internal::Stream,
    /// The sequel before it has the completion, and after.
    begun: Mutex<Option<Sequel>>,
    completed: OnceLock<Sequel>,
}

pub struct Embedding {
    scheduler: SharedScheduler,
    /// `None` after the end.
    embedder: Mutex<Option<Embedder>>,
    is_cancelled: AtomicBool,
}

fn has_ended() -> Failure {
    Failure::argument("the stream has ended")
}

impl Stream {
    pub fn generating(model: &Model, request: Request, sequel: Option<Sequel>) -> Self {
        let events = model.scheduler.submit(request);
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
            Self::Embedding(_) => None,
        }
    }
}

impl Generation {
    fn poll(&self) -> Result<Option<(Event, Buffer)>> {
        let Poll::Ready(event) = self.events.poll() else { return Ok(None) };
        Ok(match event.ok_or_else(has_ended)? {
            StreamEvent::Text(piece) => Some((Event::Text, Buffer::text(&piece))),
            StreamEvent::Reasoning(piece) => Some((Event::Reasoning, Buffer::text(&piece))),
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
        Buffer::json(&json::completion(&completion))
    }
}

impl Embedding {
    fn poll(&self) -> Result<Option<(Event, Buffer)>> {
        let mut place = lock(&self.embedder);
        let mut embedder = place.take().ok_or_else(has_ended)?;
        if self.is_cancelled.load(Relaxed) {
            return Err(Failure::new(Code::Cancelled, "the embedding was cancelled"));
        }
        let vectors = self.scheduler.with_runner(|runner| embedder.step(runner, EMBEDDING_ROWS))?;
        *place = vectors.is_none().then_some(embedder);
        Ok(vectors.map(|vectors| (Event::End, Buffer::floats(vectors.into_iter().flatten()))))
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
        let request = Request::new(&model.weights, text, &options.generate_options(false)?)?;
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
        let (model, messages) = (given(model, "model")?, json::messages(&messages.json("messages")?)?);
        let request = Request::new(&model.weights, messages, &options.generate_options(true)?)?;
        Ok(Stream::generating(model, request, None))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_embed(
    model: Option<&Model>,
    texts: CText,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        let (model, options) = (given(model, "model")?, options.json("options")?);
        let texts = Vec::<String>::read(&texts.json("texts")?)
            .ok_or_else(|| Failure::argument("the texts must be a list of strings"))?;
        let mut fields = Fields::new(&options, "the options")?;
        let pooling = match fields.take::<String>("pooling")?.as_deref() {
            None | Some("mean") => Pooling::Mean,
            Some("last") => Pooling::Last,
            Some("state") => Pooling::State,
            Some(other) => {
                return Err(Failure::argument(format!("`pooling` is {other:?}, not mean, last or state")));
            }
        };
        fields.finish()?;
        Ok(Stream::Embedding(Box::new(Embedding {
            scheduler: model.scheduler.clone(),
            embedder: Mutex::new(Some(Embedder::new(&model.weights, texts, pooling)?)),
            is_cancelled: AtomicBool::new(false),
        })))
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
            Stream::Embedding(embedding) => embedding.poll()?,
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
        Some(Stream::Embedding(embedding)) => embedding.is_cancelled.store(true, Relaxed),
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
