//! The values of `model_type` that name a decoder, with the defaults of the `transformers` package.

use crate::Family;

/// One value of `model_type`.
pub(crate) struct ModelType {
    pub name: &'static str,
    pub family: Family,
    /// Which layers have the window, unless `layer_types` lists them.
    pub windowed: Windowed,
    /// A JSON object of the values that a `config.json` may leave out.
    pub defaults: &'static str,
}

/// The layers that `sliding_window` applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Windowed {
    /// Implementations disagree on whether the key counts, so a window that matters is refused.
    Unclear,
    All,
    /// All from `max_window_layers` on.
    Later,
    /// Those without RoPE.
    Unrotated,
    /// All but the last of every `sliding_window_pattern`.
    Most,
}

const MISTRAL: &str = r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#;
const QWEN35: &str = r#"{"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "norm_topk_prob": true}"#;

pub(crate) const MODEL_TYPES: [ModelType; 12] = [
    ModelType {
        name: "llama",
        family: Family::Llama,
        windowed: Windowed::Unclear,
        defaults: r#"{"max_position_embeddings": 2048}"#,
    },
    ModelType { name: "mistral", family: Family::Llama, windowed: Windowed::All, defaults: MISTRAL },
    ModelType { name: "ministral", family: Family::Llama, windowed: Windowed::All, defaults: MISTRAL },
    ModelType {
        name: "qwen2",
        family: Family::Qwen2,
        windowed: Windowed::Later,
        defaults: r#"{"max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
            "max_window_layers": 28}"#,
    },
    ModelType {
        name: "qwen3",
        family: Family::Qwen3,
        windowed: Windowed::Later,
        defaults: r#"{"max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
            "max_window_layers": 28, "head_dim": 128}"#,
    },
    ModelType {
        name: "qwen3_moe",
        family: Family::Qwen3Moe,
        windowed: Windowed::All,
        defaults: r#"{"max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096}"#,
    },
    ModelType { name: "qwen3_5_text", family: Family::Qwen35, windowed: Windowed::Unclear, defaults: QWEN35 },
    ModelType {
        name: "qwen3_5_moe_text",
        family: Family::Qwen35Moe,
        windowed: Windowed::Unclear,
        defaults: QWEN35,
    },
    ModelType {
        name: "smollm3",
        family: Family::SmolLm3,
        windowed: Windowed::Unrotated,
        defaults: r#"{"max_position_embeddings": 32768, "use_sliding_window": false, "rope_theta": 2e6,
            "tie_word_embeddings": true}"#,
    },
    // The folders of Gemma 3 with vision state only what differs from these.
    ModelType {
        name: "gemma3_text",
        family: Family::Gemma3,
        windowed: Windowed::Most,
        defaults: r#"{"max_position_embeddings": 131072, "vocab_size": 262208, "hidden_size": 2304,
            "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": true}"#,
    },
    ModelType {
        name: "lfm2",
        family: Family::Lfm2,
        windowed: Windowed::Unclear,
        defaults: r#"{"max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
            "tie_word_embeddings": true}"#,
    },
    ModelType {
        name: "ernie4_5",
        family: Family::Ernie45,
        windowed: Windowed::Unclear,
        defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128,
            "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": true}"#,
    },
];

/// Models that also see, each with the type of its `text_config` where that states none.
pub(crate) const WITH_VISION: [(&str, &str); 5] = [
    ("gemma3", "gemma3_text"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("mistral3", "mistral"),
    ("lfm2_vl", "lfm2"),
];
