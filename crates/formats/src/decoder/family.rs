//! The families of decoders, and what sets each apart from Llama.

/// A line of models whose files name things alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Llama 2 and 3, Mistral, SmolLM2 and many more.
    Llama,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// Qwen3.
    Qwen3,
    /// Qwen3 with experts.
    Qwen3Moe,
    /// Qwen3.5.
    Qwen35,
    /// Qwen3.5 with experts.
    Qwen35Moe,
    /// SmolLM3.
    SmolLm3,
    /// Gemma 3.
    Gemma3,
    /// LFM2.
    Lfm2,
    /// ERNIE 4.5 without experts.
    Ernie45,
}

/// What every model of a family has. Sizes, windows and the order of layers come from its file.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    /// GGUF's name for the family.
    pub name: &'static str,
    /// Whether GGUF keeps the two values of a rotated pair side by side.
    pub interleaved_pairs: bool,
    /// Whether a folder does so too.
    pub interleaved_in_folders: bool,
    /// Whether a folder's norm weights are the multiplier minus 1.
    pub norms_from_zero: bool,
    pub head_norms: bool,
    pub gated_attention: bool,
    /// Every this many layers, one is not told positions, unless the file lists them.
    pub unrotated_every: Option<usize>,
    /// A scaled embedding, norms on each half's output, GELU, and a second RoPE for windowed layers.
    pub gemma_layers: bool,
    pub recurrence: Option<Recurrence>,
    pub experts: bool,
    pub shared_expert: bool,
}

/// What a hybrid has between its attention layers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recurrence {
    ShortConv,
    DeltaNet,
}

const PLAIN: Traits = Traits {
    name: "",
    interleaved_pairs: false,
    interleaved_in_folders: false,
    norms_from_zero: false,
    head_norms: false,
    gated_attention: false,
    unrotated_every: None,
    gemma_layers: false,
    recurrence: None,
    experts: false,
    shared_expert: false,
};

const QWEN35: Traits = Traits {
    name: "qwen35",
    norms_from_zero: true,
    head_norms: true,
    gated_attention: true,
    recurrence: Some(Recurrence::DeltaNet),
    ..PLAIN
};

impl Family {
    /// Every family.
    pub const ALL: [Self; 10] = [
        Self::Llama,
        Self::Qwen2,
        Self::Qwen3,
        Self::Qwen3Moe,
        Self::Qwen35,
        Self::Qwen35Moe,
        Self::SmolLm3,
        Self::Gemma3,
        Self::Lfm2,
        Self::Ernie45,
    ];

    /// Its name in GGUF files, which is also the one that users see.
    pub fn name(self) -> &'static str {
        self.traits().name
    }

    pub(crate) fn traits(self) -> Traits {
        match self {
            Self::Llama => Traits { name: "llama", interleaved_pairs: true, ..PLAIN },
            Self::Qwen2 => Traits { name: "qwen2", ..PLAIN },
            Self::Qwen3 => Traits { name: "qwen3", head_norms: true, ..PLAIN },
            Self::Qwen3Moe => Traits { name: "qwen3moe", head_norms: true, experts: true, ..PLAIN },
            Self::Qwen35 => QWEN35,
            Self::Qwen35Moe => Traits { name: "qwen35moe", experts: true, shared_expert: true, ..QWEN35 },
            Self::SmolLm3 => {
                Traits { name: "smollm3", interleaved_pairs: true, unrotated_every: Some(4), ..PLAIN }
            }
            Self::Gemma3 => Traits {
                name: "gemma3",
                norms_from_zero: true,
                head_norms: true,
                gemma_layers: true,
                ..PLAIN
            },
            Self::Lfm2 => {
                Traits { name: "lfm2", head_norms: true, recurrence: Some(Recurrence::ShortConv), ..PLAIN }
            }
            Self::Ernie45 => {
                Traits { name: "ernie4_5", interleaved_pairs: true, interleaved_in_folders: true, ..PLAIN }
            }
        }
    }
}
