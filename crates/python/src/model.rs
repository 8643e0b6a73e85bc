//! A model, and the one engine that all of Python's threads share for it.

use std::{
    panic,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use numpy::{IntoPyArray, PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;
use redpoll::{
    CacheOptions, Embedder, Engine, EngineOptions, LoadOptions, Prompt, Request, Reranker, Runner,
};
use serde_json::json;

use crate::{
    arguments::Json,
    error::{OrRaise, invalid},
    stream::Stream,
    tokenizer::Tokenizer,
    waiting::{finish, in_background},
};

#[pyclass(frozen, module = "redpoll._native")]
pub struct Model {
    pub model: redpoll::Model,
    pub engine: Engine,
    pub options: EngineOptions,
    pub max_batch: usize,
}

impl Model {
    pub fn with_runner<T>(&self, work: impl FnOnce(&mut Runner) -> redpoll::Result<T>) -> redpoll::Result<T> {
        self.engine.with_runner(&self.model, work)
    }
}

#[pymethods]
impl Model {
    /// Paths come apart from the other options, since they need not be UTF-8 as JSON is.
    #[new]
    fn new(
        py: Python<'_>,
        name: PathBuf,
        options: Json,
        loras: Vec<(PathBuf, Option<f32>)>,
        tuned_state: Option<PathBuf>,
        tokenizer: Option<PathBuf>,
        cache_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let max_batch = options.0["max_batch"].as_u64().map_or(16, |count| count as usize);
        let interrupted = Arc::new(AtomicBool::new(false));
        let mut load = downloading_until(interrupted.clone());
        load = loras.into_iter().fold(load, |load, (path, alpha)| load.lora(path, alpha));
        load = tuned_state.into_iter().fold(load, LoadOptions::tuned_state);
        load = tokenizer.into_iter().fold(load, LoadOptions::tokenizer);
        let cache = cache_dir.into_iter().fold(CacheOptions::default(), CacheOptions::folder);
        let options = EngineOptions::default().load(load).cache(cache).with_json(&options.0).or_raise()?;
        let start = move || {
            let engine = Engine::new(&options)?;
            Ok(Self { model: engine.load(name)?, engine, options, max_batch })
        };
        py.detach(|| in_background(start)).inspect_err(|_| interrupted.store(true, Relaxed))?.or_raise()
    }

    /// The fields of `redpoll.ModelInfo`, as JSON.
    fn info(&self) -> String {
        json!(self.model.info()).to_string()
    }

    fn tokenizer(&self, py: Python<'_>) -> PyResult<Tokenizer> {
        py.detach(|| self.model.tokenizer().cloned()).map(Tokenizer).or_raise()
    }

    /// Queues messages, or else a text or token ids. Nothing runs until some stream is read.
    fn submit(&self, py: Python<'_>, prompt: Json, is_chat: bool, options: Json) -> PyResult<Stream> {
        if !is_chat && prompt.0[0].is_object() {
            return Err(invalid("messages go to `chat`, not to `generate`"));
        }
        py.detach(|| {
            let prompt = if is_chat { prompt.messages()?.into() } else { Prompt::from_json(&prompt.0)? };
            Stream::submit(self, Request::new(&self.model, prompt, &options.generate_options()?)?, None)
        })
        .or_raise()
    }

    /// A row for each text.
    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<Json>,
        pooling: &str,
        truncate: bool,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let embedder = py.detach(|| {
            let prompts =
                texts.iter().map(|text| Prompt::from_json(&text.0)).collect::<Result<Vec<_>, _>>()?;
            let build = if truncate { Embedder::truncating } else { Embedder::new };
            build(&self.model, prompts, pooling.parse()?)
        });
        let embedder = embedder.or_raise()?;
        let shape = [texts.len(), embedder.vector_len()];
        let vectors = py.detach(|| finish(self.engine.embed(embedder)))?;
        vectors.concat().into_pyarray(py).reshape(shape)
    }

    /// A score for each document.
    fn rerank<'py>(
        &self,
        py: Python<'py>,
        query: Json,
        documents: Json,
        truncate: bool,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let query = query.0.as_str().ok_or_else(|| invalid("the query must be a string"))?;
        let documents: Vec<String> = serde_json::from_value(documents.0)
            .map_err(|_| invalid("the documents must be a list of strings"))?;
        let reranker = py.detach(|| Reranker::new(&self.model, query, documents, truncate)).or_raise()?;
        Ok(py.detach(|| finish(self.engine.rerank(reranker)))?.into_pyarray(py))
    }
}

fn downloading_until(interrupted: Arc<AtomicBool>) -> LoadOptions {
    let show = redpoll_cli::show_downloads();
    LoadOptions::default().on_download(move |progress| {
        // A callback has no other way to end a download. This prints nothing, and a later one resumes.
        if interrupted.load(Relaxed) {
            panic::resume_unwind(Box::new(()));
        }
        show(progress);
    })
}
