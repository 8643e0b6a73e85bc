//! How a model is loaded.

use std::{
    env, fmt,
    io::{self, Write},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use redpoll_cpu::Isa;
use redpoll_formats::Checkpoint;

use crate::{DType, DownloadProgress, DownloadStage, Error, Result, RoleNames, lock, offload};

/// More threads than this are never started: past it they only take memory.
const MAX_THREADS: usize = 1024;

/// Settings for loading a [`Model`](crate::Model). The default takes the file as it is.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    pub(crate) quant: Option<DType>,
    /// `None` if only the types that need it are calibrated.
    pub(crate) calibration: Option<CalibrationText>,
    pub(crate) threads: usize,
    pub(crate) exact_cache: bool,
    /// `None` if it was never set.
    gpu_layers: Option<usize>,
    /// Without `gpu_layers`, every layer goes to the named GPU if the machine has it.
    prefers_gpu: bool,
    pub(crate) gpu: Option<String>,
    pub(crate) loras: Vec<(PathBuf, Option<f32>)>,
    pub(crate) tuned_state: Option<PathBuf>,
    pub(crate) tokenizer: Option<PathBuf>,
    pub(crate) role_names: Option<RoleNames>,
    pub(crate) chat_template: Option<String>,
    pub(crate) context: Option<usize>,
    pub(crate) on_download: Option<DownloadCallback>,
    before_reading: Option<SizeCheck>,
}

/// What a model is calibrated on.
#[derive(Clone, Debug)]
pub(crate) enum CalibrationText {
    ItsOwn,
    Given(Arc<str>),
}

/// Is told the weights' bytes once, and is then dropped, since a model keeps a copy of its options.
#[derive(Clone)]
struct SizeCheck(Arc<Mutex<Option<CheckFn>>>);

type CheckFn = Box<dyn FnOnce(u64) -> Result<()> + Send>;

impl fmt::Debug for SizeCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SizeCheck")
    }
}

#[derive(Clone)]
pub(crate) struct DownloadCallback(pub Arc<dyn Fn(DownloadProgress<'_>) + Send + Sync>);

impl fmt::Debug for DownloadCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DownloadCallback")
    }
}

impl LoadOptions {
    /// Converts the large matrices to `dtype` while loading, one at a time. The output head keeps
    /// more bits, and a matrix that is already no larger stays as it is. R4 and R5 are always
    /// [calibrated](Self::calibrate).
    pub fn quant(self, dtype: impl Into<Option<DType>>) -> Self {
        Self { quant: dtype.into(), ..self }
    }

    /// Has [`quant`](Self::quant) round each matrix to suit the inputs that it gets on a text which the
    /// model writes itself. That takes minutes, so it is best done once, with [`convert`](crate::convert).
    pub fn calibrate(self) -> Self {
        Self { calibration: Some(CalibrationText::ItsOwn), ..self }
    }

    /// As [`calibrate`](Self::calibrate), but on up to 32,768 tokens from all parts of `text`.
    pub fn calibrate_on(self, text: &str) -> Self {
        Self { calibration: Some(CalibrationText::Given(text.trim().into())), ..self }
    }

    /// Merges a LoRA file into the weights, before any quantizing. Call it again for several.
    /// `alpha` defaults to that of an `adapter_config.json` beside the file, or else to the rank.
    pub fn lora(mut self, path: impl Into<PathBuf>, alpha: Option<f32>) -> Self {
        self.loras.push((path.into(), alpha));
        self
    }

    /// Starts every sequence of an RWKV model from the tuned state in this `.pth` or `.st` file.
    pub fn tuned_state(self, path: impl Into<PathBuf>) -> Self {
        Self { tuned_state: Some(path.into()), ..self }
    }

    /// Uses this tokenizer, named as for [`Tokenizer::open`](crate::Tokenizer::open), instead of finding
    /// the model's. Using it is an error if it does not fit the model's vocabulary.
    pub fn tokenizer(self, name: impl Into<PathBuf>) -> Self {
        Self { tokenizer: Some(name.into()), ..self }
    }

    /// Writes messages as `Name: text`, as RWKV expects, with these names. For a Llama this replaces
    /// its own chat template.
    pub fn role_names(self, names: RoleNames) -> Self {
        Self { role_names: Some(names), ..self }
    }

    /// Replaces the model's chat template with this Jinja text.
    pub fn chat_template(self, source: impl Into<String>) -> Self {
        Self { chat_template: Some(source.into()), ..self }
    }

    /// Limits a sequence to this many tokens, if the model allows more. It changes no result, and 0 is
    /// no limit.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: (tokens > 0).then_some(tokens), ..self }
    }

    /// Calls `report` as files are downloaded, and as weights are quantized.
    pub fn on_download(self, report: impl Fn(DownloadProgress<'_>) + Send + Sync + 'static) -> Self {
        Self { on_download: Some(DownloadCallback(Arc::new(report))), ..self }
    }

    /// Threads to load with, and for [`Model::generate`](crate::Model::generate).
    /// 0, the default, is one for each physical core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Runs the last `layers` on a GPU. Any more than the model has, such as `usize::MAX`, moves the
    /// head too. Without a GPU the model stays on the CPU, and the first to do so says that on
    /// standard error; [`ModelInfo::gpu_layers`](crate::ModelInfo::gpu_layers) tells what happened.
    pub fn gpu_layers(self, layers: usize) -> Self {
        Self { gpu_layers: Some(layers), ..self }
    }

    /// Sets [`gpu_layers`](Self::gpu_layers) from `REDPOLL_GPU_LAYERS`, for interfaces that have no
    /// argument for it.
    pub fn gpu_layers_from_environment(self) -> Result<Self> {
        Ok(self.gpu_layers(offload::gpu_layers_from_environment()?))
    }

    pub(crate) fn gpu_if_present(self, name: String) -> Self {
        Self { prefers_gpu: true, ..self.gpu(name) }
    }

    /// The layers to run on a GPU. A preferred GPU that is absent gets a notice on standard error.
    pub(crate) fn wanted_gpu_layers(&self) -> usize {
        let (None, true, Some(name)) = (self.gpu_layers, self.prefers_gpu, &self.gpu) else {
            return self.gpu_layers.unwrap_or(0);
        };
        let wanted = name.to_lowercase();
        if offload::adapters().iter().any(|adapter| adapter.name.to_lowercase().contains(&wanted)) {
            return usize::MAX;
        }
        let _ = writeln!(io::stderr(), "redpoll: no GPU is called {name:?}, so the model stays on the CPU");
        0
    }

    /// Has loading fail if `check` refuses the memory that the weights will take.
    pub(crate) fn before_reading(self, check: impl FnOnce(u64) -> Result<()> + Send + 'static) -> Self {
        Self { before_reading: Some(SizeCheck(Arc::new(Mutex::new(Some(Box::new(check)))))), ..self }
    }

    /// Offloads to the adapter whose name contains `name`, in any letter case, rather than to the best.
    pub fn gpu(self, name: impl Into<String>) -> Self {
        Self { gpu: Some(name.into()), ..self }
    }

    /// Caches a Llama's keys and values in `f32` rather than `f16`, for exact comparisons.
    pub fn exact_cache(self, exact_cache: bool) -> Self {
        Self { exact_cache, ..self }
    }

    /// Says how far the work of quantizing has come.
    pub(crate) fn report(&self, stage: DownloadStage, done: u64, total: u64) {
        if let (Some(callback), Some(quant)) = (&self.on_download, self.quant) {
            callback.0(DownloadProgress::new(&quant.to_string(), stage, done, total));
        }
    }

    /// Fails if `checkpoint` would take more memory than was allowed.
    pub(crate) fn check_size(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Some(check) = self.before_reading.as_ref().and_then(|check| lock(&check.0).take()) else {
            return Ok(());
        };
        let sizes =
            checkpoint.tensors.values().map(|tensor| tensor.dtype().loaded_bytes(tensor.byte_len() as u64));
        check(sizes.sum())
    }
}

/// The threads to start when `wanted` were asked for.
pub(crate) fn thread_count(wanted: usize) -> usize {
    if wanted == 0 { redpoll_cpu::default_threads() } else { wanted.min(MAX_THREADS) }
}

/// The instruction set that `REDPOLL_ISA` names, or else the fastest.
pub(crate) fn chosen_isa() -> Result<Isa> {
    let Some(name) = env::var_os("REDPOLL_ISA").filter(|name| !name.is_empty()) else {
        return Ok(Isa::best());
    };
    name.to_str().and_then(Isa::named).ok_or_else(|| {
        let names: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
        Error::invalid(format!("REDPOLL_ISA is {name:?}, but this CPU has only {}", names.join(", ")))
    })
}
