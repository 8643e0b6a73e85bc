//! Loaded weights.

use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

use redpoll_cpu::{Cpu, Isa};
use redpoll_formats::Checkpoint;

use crate::{
    DType, LoadOptions, ModelKind, Result, Tokenizer,
    arch::LoadError,
    encoder::Encoder,
    hub,
    language::{Clues, Fetch, Language},
    network::Network,
    offload::{self, Device},
    options::{chosen_isa, thread_count},
};

/// A language model. Clones share the weights, and any number of threads may use them at once.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

#[derive(Clone)]
pub(crate) struct Loaded {
    pub network: Network,
    pub isa: Isa,
    pub info: ModelInfo,
    pub threads: usize,
    /// The adapter to offload to.
    gpu: Option<String>,
    clues: Arc<Clues>,
    /// Found when text first needs it.
    language: Arc<OnceLock<Language>>,
}

/// A description of a [`Model`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The family, such as `rwkv5.2`, `rwkv7`, `rwkv7a`, `llama` or `qwen3`.
    pub architecture: &'static str,
    /// The kind of file that it came from, for display.
    pub format: String,
    /// Logits for each token.
    pub vocab_size: usize,
    /// Channels of the hidden state.
    pub width: usize,
    /// Number of layers.
    pub layers: usize,
    /// Heads of the recurrence, or query heads.
    pub heads: usize,
    /// The most tokens in a sequence. RWKV has no limit.
    pub context: Option<usize>,
    /// Floats in an RWKV state in librwkv's flat layout.
    pub flat_state_len: Option<usize>,
    /// Number of weights.
    pub parameters: u64,
    /// The bytes of weights in each type, most first.
    pub weight_bytes: Vec<(DType, u64)>,
    /// The instruction set in use, by the name that `REDPOLL_ISA` takes.
    pub kernels: &'static str,
    /// The adapter that has some of the layers.
    pub gpu: Option<String>,
    /// How many of the layers are on it.
    pub gpu_layers: usize,
    /// Whether the head is too.
    pub gpu_head: bool,
}

impl Model {
    /// Loads a checkpoint whose tensors are final. Of `options`, only those that change none count.
    pub(crate) fn build(
        mut checkpoint: Checkpoint,
        options: &LoadOptions,
        fetch_20b: Option<Fetch>,
    ) -> Result<Self, LoadError> {
        let (isa, threads) = (chosen_isa().map_err(LoadError::Other)?, thread_count(options.threads));
        let gpu = match options.wanted_gpu_layers() {
            0 => None,
            count => {
                offload::open(options.gpu.as_deref()).map_err(LoadError::Other)?.map(|device| (device, count))
            }
        };
        let network = Network::load(&mut Cpu::new(isa, threads), &checkpoint, options.exact_cache, gpu)?;
        let mut info = ModelInfo::of(&checkpoint, &network, isa).placed_as(&network);
        info.context = info.context.into_iter().chain(options.context).min();
        let clues = Arc::new(Clues::take(&mut checkpoint, options, fetch_20b));
        let (gpu, language) = (options.gpu.clone(), Arc::default());
        Ok(Self(Arc::new(Loaded { network, isa, info, threads, gpu, clues, language })))
    }

    /// The same model with at least its last `layers` on a GPU, as [`LoadOptions::gpu_layers`] would
    /// have loaded it. The model's file is not needed.
    ///
    /// This model and its clones stay as they are, and the two share the weights that did not move.
    /// States and requests of either work with both.
    pub fn offload(&self, layers: usize) -> Result<Self> {
        let device = match &self.0.network.offloaded {
            _ if layers == 0 => None,
            Some(offloaded) => Some(offloaded.device().clone()),
            None => offload::open(self.0.gpu.as_deref())?,
        };
        device.map_or_else(|| Ok(self.clone()), |device| self.offload_to(device, layers))
    }

    pub(crate) fn offload_to(&self, device: Device, layers: usize) -> Result<Self> {
        let network = self.0.network.offload(device, layers)?;
        let info = self.info().clone().placed_as(&network);
        Ok(Self(Arc::new(Loaded { network, info, ..Loaded::clone(&self.0) })))
    }

    /// What the model is.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// What the model is for.
    pub fn kind(&self) -> ModelKind {
        self.encoder().map_or(ModelKind::Chat, |encoder| ModelKind::of(encoder.config.readout))
    }

    /// Fails unless the model has states and logits.
    pub(crate) fn check_generates(&self) -> Result<()> {
        match self.kind() {
            ModelKind::Chat => Ok(()),
            kind => Err(kind.refusal("generate text")),
        }
    }

    pub(crate) fn encoder(&self) -> Option<&Arc<Encoder>> {
        self.0.network.encoder.as_ref()
    }

    /// The model's tokenizer. It is found on first use, so logits alone need none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        Ok(&self.language()?.tokenizer)
    }

    /// Whether it can be given messages. If not, as with llama2.c's models, it only continues text.
    pub fn has_chat_template(&self) -> Result<bool> {
        Ok(self.language()?.template.is_some())
    }

    /// The memory that its weights take.
    pub(crate) fn memory(&self) -> u64 {
        self.info().weight_bytes.iter().map(|&(dtype, bytes)| dtype.loaded_bytes(bytes)).sum()
    }

    /// Fails if it has a GPU that was lost, and so can never run again.
    pub(crate) fn check_gpu(&self) -> Result<()> {
        self.0.network.offloaded.iter().try_for_each(|offloaded| offloaded.check())
    }

    /// Whether both come from one loaded model, wherever their layers are.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.network.entrance, &other.0.network.entrance)
    }

    pub(crate) fn language(&self) -> Result<&Language> {
        match self.0.language.get() {
            Some(language) => Ok(language),
            None => self.0.clues.find().map(|found| self.0.language.get_or_init(|| found)),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(self.info()).finish()
    }
}

impl ModelInfo {
    fn of(checkpoint: &Checkpoint, network: &Network, isa: Isa) -> Self {
        let blueprint = &network.blueprint;
        let mut weight_bytes = Vec::<(DType, u64)>::new();
        for tensor in checkpoint.weights() {
            match weight_bytes.iter_mut().find(|(dtype, _)| *dtype == tensor.dtype()) {
                Some((_, bytes)) => *bytes += tensor.byte_len() as u64,
                None => weight_bytes.push((tensor.dtype(), tensor.byte_len() as u64)),
            }
        }
        weight_bytes.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        Self {
            architecture: blueprint.name,
            format: checkpoint.format.to_string(),
            vocab_size: blueprint.vocab,
            width: blueprint.width,
            layers: checkpoint.architecture.layers(),
            heads: checkpoint.architecture.heads(),
            context: blueprint.context,
            flat_state_len: network.flat_state_len(),
            parameters: checkpoint.weights().map(|tensor| tensor.count() as u64).sum(),
            weight_bytes,
            kernels: isa.name(),
            gpu: None,
            gpu_layers: 0,
            gpu_head: false,
        }
    }

    fn placed_as(self, network: &Network) -> Self {
        let gpu = network.offloaded.as_ref().map(|offloaded| offloaded.adapter().to_owned());
        let gpu_head = gpu.is_some() && network.head.is_none();
        Self { gpu, gpu_layers: network.gpu_layers(), gpu_head, ..self }
    }
}

impl Tokenizer {
    /// The tokenizer that [`Model::load`] would find, without loading the weights.
    pub fn of_model(name: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let mut checkpoint = Checkpoint::open(&hub::resolve(name.as_ref(), options)?)?;
        Ok(Clues::take(&mut checkpoint, options, Some(hub::fetch_20b)).find()?.tokenizer)
    }

    /// The tokenizer of the Pile models, from the hub or its cache.
    pub fn pile() -> Result<Self> {
        Self::open(hub::fetch_20b(&LoadOptions::default())?)
    }
}
