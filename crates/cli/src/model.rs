//! The arguments that name a model and say how to load it.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{Arg, builder::BoolishValueParser};
use redpoll::{DType, Engine, EngineOptions, LoadOptions, Model, ModelInfo};
use serde_json::json;

use crate::{progress, text::LanguageArgs};

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A file, a folder, a short name such as smollm2:135m, or OWNER/REPO[:TYPE] on the Hugging Face hub
    pub model: PathBuf,
    #[command(flatten)]
    pub load: LoadArgs,
}

/// Lets a command write `model.threads` and `model.options()`.
impl Deref for ModelArgs {
    type Target = LoadArgs;

    fn deref(&self) -> &LoadArgs {
        &self.load
    }
}

#[derive(clap::Args)]
pub struct LoadArgs {
    /// Convert the weights to this type while loading, such as Q8_0, Q4_0 or R4
    #[arg(long, value_name = "TYPE")]
    quant: Option<DType>,
    /// Merge this LoRA file into the weights; may be repeated
    #[arg(long, value_name = "FILE[:ALPHA]")]
    lora: Vec<String>,
    /// Start from the tuned RWKV state in this file
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Threads to run on; 0 is one for each physical core
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub threads: usize,
    /// Run the last N layers on a GPU; `all` moves the head too
    #[arg(long, value_name = "N|all", value_parser = parse_layers)]
    gpu_layers: Option<usize>,
    /// Use the GPU whose name contains this, as `redpoll info` lists it; implies `--gpu-layers all`
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
    /// The most tokens in a text [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The most memory to use, such as 4G [default: what the machine allows]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Whether to guess tokens ahead and check them together, which changes no result [default: on]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    speculate: Option<bool>,
    /// Also take guesses from this small model, which must have the same vocabulary
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,
}

impl LoadArgs {
    pub fn options(&self) -> LoadOptions {
        let mut options =
            LoadOptions::default().quant(self.quant).threads(self.threads).on_download(progress::downloads());
        for lora in &self.lora {
            // A colon that no number follows is part of the path, as on Windows.
            options = match lora.rsplit_once(':').map(|(path, alpha)| (path, alpha.parse())) {
                Some((path, Ok(alpha))) => options.lora(path, Some(alpha)),
                _ => options.lora(lora, None),
            };
        }
        options = match &self.gpu {
            Some(name) => options.gpu(name).gpu_layers(self.gpu_layers.unwrap_or(usize::MAX)),
            None => options.gpu_layers(self.gpu_layers.unwrap_or(0)),
        };
        match &self.state {
            Some(path) => options.tuned_state(path),
            None => options,
        }
    }

    /// Those that load a model with `load`, within the memory budget.
    pub fn budgeted(&self, load: LoadOptions) -> Result<EngineOptions> {
        Ok(EngineOptions::default()
            .load(load)
            .with_json(&json!({"memory": self.memory, "context": self.context}))?)
    }

    /// Those of a command that generates.
    pub fn engine_options(&self, language: &LanguageArgs) -> Result<EngineOptions> {
        let mut options = self.budgeted(language.apply(self.options())?)?;
        if let Some(speculates) = self.speculate {
            options = options.speculate(speculates);
        }
        if let Some(name) = &self.draft {
            options = options.draft(name);
        }
        Ok(options)
    }
}

/// For the help of a command that generates nothing.
pub fn hide_speculation(flag: Arg) -> Arg {
    if matches!(flag.get_id().as_str(), "speculate" | "draft") { flag.hide(true) } else { flag }
}

fn parse_layers(text: &str) -> Result<usize, &'static str> {
    let count = if text.eq_ignore_ascii_case("all") { Ok(usize::MAX) } else { text.parse() };
    count.map_err(|_| "expected a number of layers, or `all`")
}

/// A model, and the engine that runs it.
pub struct Loaded {
    pub engine: Engine,
    pub model: Model,
}

impl Loaded {
    pub fn new(name: &Path, options: &EngineOptions) -> Result<Self> {
        let engine = Engine::new(options)?;
        let _spinner = progress::loading(name);
        Ok(Self { model: engine.load(name)?, engine })
    }
}

/// What a model has on a GPU, in words.
pub fn gpu_use(info: &ModelInfo) -> Option<String> {
    let head = if info.gpu_head { " and the head" } else { "" };
    Some(format!("{} of {} layers{head} on {}", info.gpu_layers, info.layers, info.gpu.as_ref()?))
}
