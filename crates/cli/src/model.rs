//! The arguments that name a model and say how to load it.

use std::{ops::Deref, path::PathBuf};

use redpoll::{DType, LoadOptions, Model, ModelInfo, internal};

use crate::progress;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A file, a folder, or OWNER/REPO[/FILE] on the Hugging Face hub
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
    /// Convert the weights to this type while loading, such as Q8_0 or Q4_0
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
    #[arg(long, value_name = "N|all", value_parser = internal::parse_gpu_layers)]
    gpu_layers: Option<usize>,
    /// Use the GPU whose name contains this, as `redpoll info` lists it; implies `--gpu-layers all`
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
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
}

impl ModelArgs {
    pub fn load(&self) -> anyhow::Result<Model> {
        self.load_with(&self.options())
    }

    pub fn load_with(&self, options: &LoadOptions) -> anyhow::Result<Model> {
        Ok(Model::load(&self.model, options)?)
    }
}

/// What a model has on a GPU, in words.
pub fn gpu_use(info: &ModelInfo) -> Option<String> {
    let head = if info.gpu_head { " and the head" } else { "" };
    Some(format!("{} of {} layers{head} on {}", info.gpu_layers, info.layers, info.gpu.as_ref()?))
}
