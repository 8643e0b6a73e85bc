//! Streams that end in floats: embedding and reranking.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
};

use redpoll::{Embedder, Reranker, Task};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    arguments::{CArray, CText, Out, given, produce},
    boundary::lock,
    buffer::Buffer,
    error::{Code, Failure, Result, Status},
    model::Model,
    stream::{Stream, has_ended},
};

enum Work {
    Vectors(Task<Vec<Vec<f32>>>),
    Scores(Task<Vec<f32>>),
}

pub struct Floats {
    /// `None` after the end.
    work: Mutex<Option<Work>>,
    is_cancelled: AtomicBool,
}

impl Floats {
    fn stream(work: Work) -> Stream {
        Stream::Floats(Self { work: Mutex::new(Some(work)), is_cancelled: AtomicBool::new(false) })
    }

    pub fn poll(&self) -> Result<Option<Buffer>> {
        let mut place = lock(&self.work);
        let work = place.take().ok_or_else(has_ended)?;
        if self.is_cancelled.load(Relaxed) {
            return Err(Failure::new(Code::Cancelled, "the work was cancelled"));
        }
        let polled = match &work {
            Work::Vectors(task) => task.poll()?.map(|vectors| Buffer::floats(vectors.into_iter().flatten())),
            Work::Scores(task) => task.poll()?.map(Buffer::floats),
        };
        match polled {
            Poll::Ready(floats) => Ok(Some(floats)),
            Poll::Pending => {
                *place = Some(work);
                Ok(None)
            }
        }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct EmbedOptions {
    pooling: Option<String>,
    truncate: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RerankOptions {
    truncate: Option<bool>,
}

fn read<T: Default + DeserializeOwned>(options: &CText) -> Result<T> {
    let options: serde_json::Result<Option<T>> = serde_json::from_value(options.json("options")?);
    options.map(Option::unwrap_or_default).map_err(|error| Failure::argument(format!("the options: {error}")))
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_embed(
    model: Option<&Model>,
    texts: CText,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        let model = given(model, "model")?;
        let EmbedOptions { pooling, truncate } = read(&options)?;
        let pooling = pooling.as_deref().unwrap_or("mean").parse()?;
        let build = if truncate == Some(true) { Embedder::truncating } else { Embedder::new };
        let embedder = build(&model.weights, texts.strings("texts")?, pooling)?;
        Ok(Floats::stream(Work::Vectors(model.engine.embed(embedder))))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn redpoll_rerank(
    model: Option<&Model>,
    query: CArray<u8>,
    size: usize,
    documents: CText,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        let model = given(model, "model")?;
        // SAFETY: the caller's promise.
        let query = unsafe { query.text(size) }?;
        let RerankOptions { truncate } = read(&options)?;
        let reranker =
            Reranker::new(&model.weights, query, documents.strings("documents")?, truncate == Some(true))?;
        Ok(Floats::stream(Work::Scores(model.engine.rerank(reranker))))
    })
}
