//! Hugging Face model folders.

use std::{fs, path::Path};

use redpoll_core::DType;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{Llama, LlamaSpec, RopeScaling};
use crate::{Tensors, safetensors};

const START: (usize, &str) = (256, "<|im_start|>");
const END: (usize, &str) = (257, "<|im_end|>");

const CHAT_TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

impl Llama {
    /// Reads the config and the weights in `folder`.
    pub fn read(folder: impl AsRef<Path>) -> Self {
        let folder = folder.as_ref();
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let shards: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors")).collect();
        let entries = shards.iter().flat_map(|path| safetensors::read(path));
        let tensors: Tensors = entries.map(|(name, entry)| (name, entry.tensor())).collect();

        let config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
        let number = |value: &Value| value.as_f64().expect("a number in config.json");
        let size = |key: &str| number(&config[key]) as usize;
        let scaling = &config["rope_scaling"];
        let spec = LlamaSpec {
            vocab: size("vocab_size"),
            width: size("hidden_size"),
            hidden: size("intermediate_size"),
            layers: size("num_hidden_layers"),
            heads: size("num_attention_heads"),
            kv_heads: size("num_key_value_heads"),
            head_size: tensors["model.layers.0.self_attn.q_proj.weight"].shape[0]
                / size("num_attention_heads"),
            context: size("max_position_embeddings"),
            norm_eps: number(&config["rms_norm_eps"]),
            rope_base: number(&config["rope_theta"]),
            rope_scaling: scaling.is_object().then(|| match scaling["rope_type"].as_str() {
                Some("linear") => RopeScaling::Linear(number(&scaling["factor"])),
                Some("llama3") => RopeScaling::Llama3 {
                    factor: number(&scaling["factor"]),
                    low: number(&scaling["low_freq_factor"]),
                    high: number(&scaling["high_freq_factor"]),
                    original_context: number(&scaling["original_max_position_embeddings"]) as usize,
                },
                _ => panic!("the reference lacks {scaling}"),
            }),
            tied: config["tie_word_embeddings"] == true,
            attention_bias: config["attention_bias"] == true,
            mlp_bias: config["mlp_bias"] == true,
            dtype: tensors["model.norm.weight"].dtype,
            shards: shards.len(),
            tokenizer: folder.join("tokenizer.json").exists(),
            seed: 0,
        };
        Self { spec, tensors, round_activations: false }
    }

    /// Writes the model's files into `folder`, creating it if need be.
    pub fn write(&self, folder: impl AsRef<Path>) {
        let (folder, spec) = (folder.as_ref(), &self.spec);
        let write_json =
            |name: &str, value: Value| fs::write(folder.join(name), format!("{value:#}\n")).unwrap();
        fs::create_dir_all(folder).unwrap();
        write_json("config.json", config(spec));
        if spec.tokenizer {
            assert!(spec.vocab > END.0, "the tokenizer needs a vocabulary of {}", END.0 + 1);
            write_json("tokenizer.json", tokenizer());
            let settings = json!({
                "tokenizer_class": "PreTrainedTokenizerFast",
                "bos_token": START.1,
                "eos_token": END.1,
                "chat_template": CHAT_TEMPLATE,
            });
            write_json("tokenizer_config.json", settings);
        }

        let mut index = Map::new();
        for shard in 0..spec.shards {
            let file = match spec.shards {
                1 => "model.safetensors".to_owned(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            let tensors: Vec<_> = self.tensors.iter().skip(shard).step_by(spec.shards).collect();
            safetensors::write(&folder.join(&file), &tensors);
            index.extend(tensors.iter().map(|&(name, _)| (name.clone(), json!(file))));
        }
        if spec.shards > 1 {
            let total: usize = self.tensors.values().map(|tensor| tensor.bytes.len()).sum();
            write_json(
                "model.safetensors.index.json",
                json!({"metadata": {"total_size": total}, "weight_map": index}),
            );
        }
    }

    /// Writes a folder that is deleted when the result is dropped.
    pub fn folder(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        self.write(&folder);
        folder
    }
}

fn config(spec: &LlamaSpec) -> Value {
    let scaling = spec.rope_scaling.map(|scaling| match scaling {
        RopeScaling::Linear(factor) => json!({"rope_type": "linear", "factor": factor}),
        RopeScaling::Llama3 { factor, low, high, original_context } => json!({
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": original_context,
        }),
    });
    let dtype = match spec.dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    let mut config = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "vocab_size": spec.vocab,
        "hidden_size": spec.width,
        "intermediate_size": spec.hidden,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope_base,
        "rope_scaling": scaling,
        "tie_word_embeddings": spec.tied,
        "attention_bias": spec.attention_bias,
        "mlp_bias": spec.mlp_bias,
        "torch_dtype": dtype,
    });
    if spec.heads * spec.head_size != spec.width {
        config["head_dim"] = json!(spec.head_size);
    }
    if spec.tokenizer {
        config["bos_token_id"] = json!(START.0);
        config["eos_token_id"] = json!(END.0);
    }
    config
}

/// Byte-level BPE with no merges.
fn tokenizer() -> Value {
    // A byte that is a visible Latin-1 character is spelled so; the others count up from U+0100.
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
        _ => stand_ins.next().unwrap(),
    };
    let vocab: Map<String, Value> = (0..=255).map(|byte| (spell(byte).to_string(), json!(byte))).collect();
    let specials = [START, END].map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0",
        "added_tokens": specials,
        "normalizer": null,
        "pre_tokenizer": bytes,
        "post_processor": null,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
