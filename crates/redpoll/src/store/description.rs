//! What can be told of a model without loading it.

use std::path::Path;

use redpoll_formats::{Architecture, Checkpoint, FeedForward, Format, Mixer, Readout};

use crate::{
    DType, ModelKind, Result, hub,
    options::{chosen_isa, thread_count},
};

/// A model, as far as its settings and headers tell.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Description {
    /// Its full name.
    pub name: String,
    /// Whether it can be loaded with no download.
    pub is_stored: bool,
    /// If it cannot, the name and size of each file that it needs.
    pub files: Vec<(String, u64)>,
    /// The kind of file that has its weights. Before a download, only their names tell.
    pub format: Option<String>,
    /// As in [`ModelInfo`](crate::ModelInfo). Of a bare checkpoint on the hub, nothing from here on is known.
    pub architecture: Option<String>,
    /// What it is for.
    pub kind: Option<ModelKind>,
    /// Number of layers. RWKV's sizes are known only from its weights.
    pub layers: Option<usize>,
    /// Each way in which layers look at other tokens, in words, with the number of layers that use it.
    pub mixers: Vec<(String, usize)>,
    /// How many experts a token takes, and how many a layer has.
    pub experts: Option<(usize, usize)>,
    /// How an embedding model that is on disk makes a vector, in words.
    pub pooling: Option<String>,
    /// Channels of the hidden state.
    pub width: Option<usize>,
    /// Heads of the recurrence, or query heads.
    pub heads: Option<usize>,
    /// The instruction set that it would run on.
    pub kernels: &'static str,
    /// The threads that it would run on by default.
    pub threads: usize,
    /// Number of tokens.
    pub vocab_size: Option<usize>,
    /// The most tokens in a sequence.
    pub context: Option<usize>,
    /// Number of weights. A `config.json` tells it only roughly.
    pub parameters: Option<u64>,
    /// The bytes of weights in each type, most first, for a GGUF file in one part on the hub.
    pub weight_bytes: Vec<(DType, u64)>,
}

/// Describes a model from its headers, and downloads no weights. One that is on disk needs no network.
/// A model that cannot run is an error that says why.
pub fn describe(name: &Path) -> Result<Description> {
    let Some(source) = hub::source_of(name)? else { return of_path(name.display().to_string(), name) };
    let hub = hub::from_env();
    let explain = |error| hub::explain(error, &source, &hub);
    let path =
        if hub.offline { Some(hub.fetch(&source, |_| {}).map_err(explain)?) } else { hub.cached(&source) };
    if let Some(path) = path {
        return of_path(source.to_string(), &path);
    }

    let preview = hub.preview(&source).map_err(explain)?;
    let format = preview.files.iter().find_map(|(name, _)| format_named(name));
    let mut description = Description {
        format: format.map(|format| format.to_string()),
        files: preview.files,
        ..Description::named(source.to_string())?
    };
    let Some((file, start)) = preview.description else { return Ok(description) };
    let Some(summary) = hub::summarize(&file, &start)? else { return Ok(description) };
    description.architecture = Some(summary.name.into());
    description.kind = Some(ModelKind::Chat);
    description.parameters = Some(summary.parameters).filter(|&count| count > 0);
    description.weight_bytes = summary.weight_bytes;
    if let Some(architecture) = &summary.architecture {
        description.take_from(architecture);
    }
    // Files beside an embedding model's `config.json` may change both.
    if description.pooling.take().is_some() && !file.ends_with(".gguf") {
        description.context = None;
    }
    Ok(description)
}

fn of_path(name: String, path: &Path) -> Result<Description> {
    let checkpoint = Checkpoint::open(path)?;
    let mut description = Description {
        is_stored: true,
        format: Some(checkpoint.format.to_string()),
        architecture: Some(checkpoint.architecture.name().into()),
        parameters: Some(checkpoint.weights().map(|tensor| tensor.count() as u64).sum()),
        ..Description::named(name)?
    };
    description.take_from(&checkpoint.architecture);
    Ok(description)
}

/// Other files that end in `.bin` may be rwkv.cpp's or llama2.c's.
fn format_named(file: &str) -> Option<Format> {
    match file.rsplit_once('.')? {
        (_, "gguf") => Some(Format::Gguf),
        (_, "safetensors" | "st") => Some(Format::Safetensors),
        (_, "pth") => Some(Format::PyTorch),
        (stem, "bin") if stem.contains("pytorch_model") => Some(Format::PyTorch),
        _ => None,
    }
}

impl Description {
    fn named(name: String) -> Result<Self> {
        Ok(Self { name, kernels: chosen_isa()?.name(), threads: thread_count(0), ..Default::default() })
    }

    fn take_from(&mut self, architecture: &Architecture) {
        self.kind = Some(ModelKind::Chat);
        self.layers = Some(architecture.layers());
        self.width = Some(architecture.width());
        self.heads = Some(architecture.heads());
        self.vocab_size = Some(architecture.vocab());
        self.context = architecture.context();
        match architecture {
            Architecture::Rwkv(config) => self.count("RWKV".into(), config.layers),
            Architecture::Decoder(config) => {
                for layer in &config.layers {
                    self.count(mixer_name(&layer.mixer), 1);
                    if let FeedForward::Experts(experts) = layer.feed_forward {
                        self.experts = Some((experts.chosen, experts.count));
                    }
                }
            }
            Architecture::Encoder(config) => {
                self.count("two-way attention".into(), config.layers);
                self.kind = Some(ModelKind::of(config.readout));
                if let Readout::Vector { first_token, normalised } = config.readout {
                    let pooled = if first_token { "the first token" } else { "the mean of the tokens" };
                    let scaled = if normalised { "scaled to length 1" } else { "not scaled" };
                    self.pooling = Some(format!("{pooled}, {scaled}"));
                }
            }
        }
    }

    fn count(&mut self, mixer: String, layers: usize) {
        match self.mixers.iter_mut().find(|(seen, _)| *seen == mixer) {
            Some((_, count)) => *count += layers,
            None => self.mixers.push((mixer, layers)),
        }
    }
}

fn mixer_name(mixer: &Mixer) -> String {
    match mixer {
        Mixer::Attention(attention) => match attention.window {
            Some(tokens) => format!("attention over {tokens} tokens"),
            None => "attention".into(),
        },
        Mixer::ShortConv(_) => "short convolution".into(),
        Mixer::DeltaNet(_) => "Gated DeltaNet".into(),
    }
}
