//! How an engine runs.

use std::{fmt, path::PathBuf, sync::Arc};

use serde_json::Value;

use super::EngineStats;
use crate::{
    CacheOptions, LoadOptions, Result, Setting,
    json::{Bytes, Fields, Rule, deserialize_with_json, rules},
};

type StepObserver = Arc<dyn Fn(&EngineStats) + Send + Sync>;

/// Settings for an [`Engine`](crate::Engine).
#[derive(Clone)]
#[must_use]
pub struct EngineOptions {
    pub(super) load: LoadOptions,
    pub(super) memory: Option<u64>,
    pub(super) max_batch: usize,
    pub(super) cache: CacheOptions,
    pub(super) speculates: bool,
    pub(super) draft: Option<PathBuf>,
    pub(super) has_own_thread: bool,
    pub(super) on_step: Option<StepObserver>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            load: LoadOptions::default(),
            memory: None,
            max_batch: 16,
            cache: CacheOptions::default(),
            speculates: true,
            draft: None,
            has_own_thread: false,
            on_step: None,
        }
    }
}

const RULES: &[Rule<EngineOptions>] = rules! {
    memory: Bytes,
        "The most memory for weights, states, scratch, the cache and replies. The default is what the system allows.",
        |options, Bytes(bytes)| options.memory(bytes);
    max_batch: usize, "The most requests that a model runs at once. The default is 16.",
        |options, count| options.max_batch(count);
    cache_bytes: Bytes, "The most memory for each model's cache of prompts. The default is 512 MiB.",
        |options, Bytes(bytes)| EngineOptions { cache: options.cache.memory_bytes(bytes), ..options };
    cache_folder: String, "Also keeps that cache in this folder, for later runs.",
        |options, path| EngineOptions { cache: options.cache.folder(path), ..options };
    cache_folder_bytes: Bytes, "The most space that the folder takes. The default is 4 GiB.",
        |options, Bytes(bytes)| EngineOptions { cache: options.cache.folder_bytes(bytes), ..options };
    speculate: bool, "Whether to guess tokens ahead and check them together, which changes no result. It is on by default.",
        |options, flag| options.speculate(flag);
    draft: String, "Also takes guesses from this small model, which must have the same vocabulary.",
        |options, name| options.draft(name);
};

impl EngineOptions {
    /// How the engine loads models. It runs on their [`threads`](LoadOptions::threads) too.
    pub fn load(self, options: LoadOptions) -> Self {
        Self { load: options, ..self }
    }

    /// What [`load`](Self::load) set.
    pub fn load_options(&self) -> &LoadOptions {
        &self.load
    }

    /// The most memory for weights, states, scratch, the cache and replies. The default is the least that
    /// the machine, the control group and the limit on the address space allow.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Runs up to this many of each model's requests at once, 16 by default.
    pub fn max_batch(self, requests: usize) -> Self {
        Self { max_batch: requests, ..self }
    }

    /// Each model's cache of prompts. One with no memory and no folder is no cache.
    pub fn cache(self, options: CacheOptions) -> Self {
        Self { cache: options, ..self }
    }

    /// Whether to guess a reply's next tokens from earlier text and check them in one step, as it does by
    /// default. That changes the time, and never a result.
    pub fn speculate(self, speculates: bool) -> Self {
        Self { speculates, ..self }
    }

    /// Also takes guesses from this small model, named as for [`Model::load`](crate::Model::load). A
    /// model with another vocabulary is then refused.
    pub fn draft(self, name: impl Into<PathBuf>) -> Self {
        Self { draft: Some(name.into()), ..self }
    }

    /// Has the engine run its steps on a thread of its own, which asynchronous callers need. Without
    /// one, whichever caller is waiting runs the next step for all, and the engine survives a `fork`.
    pub fn own_thread(self, has_own_thread: bool) -> Self {
        Self { has_own_thread, ..self }
    }

    /// Calls `observe` after each step, before any stream has that step's events. It must not call the engine.
    pub fn on_step(self, observe: impl Fn(&EngineStats) + Send + Sync + 'static) -> Self {
        Self { on_step: Some(Arc::new(observe)), ..self }
    }

    /// Puts the fields of a JSON object over these options. It may have those of [`LoadOptions`] too.
    pub fn with_json(self, object: &Value) -> Result<Self> {
        let mut fields = Fields::new(object, "the options")?;
        let load = self.load.take_from(&mut fields)?;
        let options = Rule::apply_all(RULES, Self { load, ..self }, &mut fields)?;
        fields.finish()?;
        Ok(options)
    }

    /// The fields that [`with_json`](Self::with_json) takes besides [`LoadOptions::settings`].
    pub fn settings() -> impl Iterator<Item = Setting> {
        RULES.iter().map(|rule| rule.setting)
    }
}

deserialize_with_json!(EngineOptions);

impl fmt::Debug for EngineOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("EngineOptions");
        fields.field("load", &self.load).field("memory", &self.memory).field("max_batch", &self.max_batch);
        fields.field("cache", &self.cache).finish_non_exhaustive()
    }
}
