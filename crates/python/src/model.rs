//! A model, and the one scheduler that all of Python's threads share.

use std::{
    panic,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use numpy::{IntoPyArray, PyArray2, PyArrayMethods};
use pyo3::prelude::*;
use redpoll::{
    CacheOptions, DType, LoadOptions, Pooling, Request, RoleNames, Scheduler,
    internal::{Embedder, SharedScheduler, json},
};

use crate::{
    arguments::{Json, count},
    error::{OrRaise, invalid},
    stream::Stream,
    tokenizer::Tokenizer,
    waiting::{Signals, in_background},
};

/// The tokens that are read before other threads' work and signals get a turn.
pub const SLICE: usize = 256;

/// How a model's scheduler is made.
#[derive(Clone)]
pub struct Plan {
    threads: usize,
    pub max_batch: usize,
    cache: CacheOptions,
}

impl Plan {
    pub fn scheduler(&self, model: &redpoll::Model) -> redpoll::Result<Scheduler> {
        Scheduler::new(model, self.threads).max_batch(self.max_batch).cache(&self.cache)
    }
}

#[pyclass(frozen, module = "redpoll._native")]
pub struct Model {
    pub model: redpoll::Model,
    pub plan: Plan,
    pub scheduler: SharedScheduler,
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (
        name, *, quant, threads, gpu_layers, gpu, loras, tuned_state, tokenizer, role_names, max_batch,
        cache_bytes, cache_dir
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        py: Python<'_>,
        name: PathBuf,
        quant: Option<&str>,
        threads: i128,
        gpu_layers: Option<i128>,
        gpu: Option<String>,
        loras: Vec<(PathBuf, Option<f32>)>,
        tuned_state: Option<PathBuf>,
        tokenizer: Option<PathBuf>,
        role_names: Option<(String, String)>,
        max_batch: i128,
        cache_bytes: Option<i128>,
        cache_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let threads = count("threads", threads)?;
        let mut options = LoadOptions::default()
            .quant(quant.map(str::parse::<DType>).transpose().map_err(invalid)?)
            .threads(threads)
            .gpu_layers(gpu_layers.map_or(Ok(usize::MAX), |layers| count("gpu_layers", layers))?);
        options = gpu.into_iter().fold(options, LoadOptions::gpu);
        options = loras.into_iter().fold(options, |options, (path, alpha)| options.lora(path, alpha));
        options = tuned_state.into_iter().fold(options, LoadOptions::tuned_state);
        options = tokenizer.into_iter().fold(options, LoadOptions::tokenizer);
        if let Some(given) = role_names {
            let mut names = RoleNames::default();
            (names.user, names.assistant) = given;
            options = options.role_names(names);
        }

        let mut cache = cache_dir.into_iter().fold(CacheOptions::default(), CacheOptions::folder);
        if let Some(bytes) = cache_bytes {
            cache = cache.memory_bytes(count("cache_bytes", bytes)?);
        }
        let plan = Plan { threads, max_batch: count("max_batch", max_batch)?, cache };
        py.detach(|| {
            let model = load(name, options)?;
            let (weights, recipe) = (model.clone(), plan.clone());
            let scheduler = SharedScheduler::new(move || recipe.scheduler(&weights)).or_raise()?;
            Ok(Self { model, plan, scheduler })
        })
    }

    /// The fields of `redpoll.ModelInfo`, as JSON.
    fn info(&self) -> String {
        json::info(self.model.info()).to_string()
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
            let prompt = if is_chat { json::messages(&prompt.0)?.into() } else { json::prompt(&prompt.0)? };
            let request = Request::new(&self.model, prompt, &json::generate_options(&options.0, is_chat)?)?;
            Ok(Stream::submit(self, request, None))
        })
        .or_raise()
    }

    /// A row for each text.
    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<Json>,
        pooling: &str,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let pooling = match pooling {
            "mean" => Pooling::Mean,
            "last" => Pooling::Last,
            "state" => Pooling::State,
            _ => return Err(invalid(format!("pooling must be mean, last or state, not {pooling:?}"))),
        };
        let (values, len) = py.detach(|| {
            let prompts = texts.iter().map(|text| json::prompt(&text.0)).collect::<Result<Vec<_>, _>>();
            let mut embedder = Embedder::new(&self.model, prompts.or_raise()?, pooling).or_raise()?;
            let mut signals = Signals::new();
            loop {
                match self.scheduler.with_runner(|runner| embedder.step(runner, SLICE)).or_raise()? {
                    Some(vectors) => return PyResult::Ok((vectors.concat(), embedder.vector_len())),
                    None => signals.check()?,
                }
            }
        })?;
        values.into_pyarray(py).reshape([texts.len(), len])
    }
}

fn load(name: PathBuf, options: LoadOptions) -> PyResult<redpoll::Model> {
    let interrupted = Arc::new(AtomicBool::new(false));
    let (show, stop) = (redpoll_cli::show_downloads(), interrupted.clone());
    let options = options.on_download(move |progress| {
        // A callback has no other way to end a download. This prints nothing, and a later one resumes.
        if stop.load(Relaxed) {
            panic::resume_unwind(Box::new(()));
        }
        show(progress);
    });
    in_background(move || redpoll::Model::load(name, &options))
        .inspect_err(|_| interrupted.store(true, Relaxed))?
        .or_raise()
}
