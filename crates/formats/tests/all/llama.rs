use std::fs;

use redpoll_core::DType;
use redpoll_formats::{Architecture, Checkpoint, DecoderConfig, Error, ErrorKind, Format};
use redpoll_testkit::LlamaSpec;
use serde_json::{Value, json};

use crate::{assert_holds, assert_refused, files::*};

fn small() -> LlamaSpec {
    LlamaSpec { vocab: 16, tokenizer: false, ..LlamaSpec::default() }
}

/// The settings of a model whose `config.json` has the keys of `changes` replaced.
fn config_with(changes: Value) -> Result<DecoderConfig, Error> {
    let folder = LlamaSpec { tied: true, ..small() }.build().folder();
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    let Architecture::Decoder(config) = Checkpoint::open(folder.path())?.architecture else { panic!() };
    Ok(config)
}

#[test]
fn folders_and_their_single_files_are_read() {
    let spec = LlamaSpec { shards: 3, head_size: 8, attention_bias: true, dtype: DType::BF16, ..small() };
    let model = spec.build();
    assert_holds(&Checkpoint::open(model.folder().path()).unwrap(), &model.tensors, 0.0);

    let mut model = LlamaSpec { tied: true, ..small() }.build();
    let expected = model.tensors.clone();
    model.tensors.insert("lm_head.weight".into(), expected["model.embed_tokens.weight"].clone());
    model.tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), f32_tensor(&[1], &[1.0]));
    let folder = model.folder();
    let checkpoint = Checkpoint::open(&folder.path().join("model.safetensors")).unwrap();
    assert_holds(&checkpoint, &expected, 0.0);
    assert_eq!((checkpoint.format, &*checkpoint.folder), (Format::Safetensors, folder.path()));
}

#[test]
fn options_are_followed_or_refused_by_name() {
    assert!(config_with(json!({"model_type": "mistral", "sliding_window": 256})).is_ok());
    assert_eq!(
        config_with(json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})).unwrap().ropes
            [0]
        .base,
        5e5
    );
    for (changes, kind, words) in [
        (
            json!({"model_type": "phi3"}),
            ErrorKind::Unsupported,
            "\"phi3\" is not supported: Redpoll runs rwkv,",
        ),
        (json!({"hidden_act": "gelu"}), ErrorKind::Unsupported, "hidden_act"),
        (json!({"sliding_window": 255}), ErrorKind::Unsupported, "sliding_window = 255"),
        (json!({"partial_rotary_factor": 0.5}), ErrorKind::Unsupported, "partial_rotary_factor"),
        (json!({"quantization_config": {}}), ErrorKind::Unsupported, "quantization_config"),
        (
            json!({"rope_scaling": {"type": "dynamic"}}),
            ErrorKind::Unsupported,
            "rope_scaling.type = \"dynamic\"",
        ),
        (json!({"rope_scaling": {"factor": 2}}), ErrorKind::Unsupported, "rope_scaling.factor"),
        (json!({"rope_scaling": {"type": "linear", "factor": 0}}), ErrorKind::Invalid, "RoPE"),
        (json!({"tie_word_embeddings": false}), ErrorKind::MissingTensor, "lm_head.weight"),
        (json!({"mlp_bias": true}), ErrorKind::MissingTensor, "gate_proj.bias"),
        (json!({"num_attention_heads": 0}), ErrorKind::Invalid, "num_attention_heads is 0"),
        (json!({"num_key_value_heads": 3}), ErrorKind::Invalid, "do not divide"),
        (json!({"num_hidden_layers": i32::MAX}), ErrorKind::Invalid, "2147483647 layers"),
        (json!({"num_hidden_layers": 1000}), ErrorKind::MissingTensor, "model.layers.2."),
        (json!({"head_dim": 1 << 30}), ErrorKind::Unsupported, "at most 256"),
        (json!({"head_dim": 256}), ErrorKind::BadShape, "q_proj"),
        (json!({"vocab_size": -1}), ErrorKind::Invalid, "vocab_size"),
    ] {
        assert_refused(config_with(changes), kind, words);
    }
}

/// Frequency `i` of 8 is 10^(−i/2), so it turns 256 · 10^(−i/2) / 2π times: 40.7, 12.9, 4.07, 1.29, 0.41, …
#[test]
fn rope_scaling_becomes_divisors() {
    let llama3 = json!({"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4});
    for (scaling, divisors, magnitude) in [
        (json!({"type": "linear", "factor": 4}), [4.0; 8], 1.0),
        // Only frequency 3 is blended: (1.2884 − 1) / 3 of it keeps its speed.
        (llama3, [1.0, 1.0, 1.0, 3.1046, 4.0, 4.0, 4.0, 4.0], 1.0),
        // The ramp runs from index 0 to 4: 1 / (1 − 3i / 16).
        (json!({"rope_type": "yarn", "factor": 4}), [1.0, 1.2308, 1.6, 2.2857, 4.0, 4.0, 4.0, 4.0], 1.1386),
    ] {
        let rope = config_with(json!({"rope_scaling": scaling})).unwrap().ropes.remove(0);
        let actual = [rope.divisors.unwrap(), vec![rope.magnitude]].concat();
        let expected = divisors.into_iter().chain([magnitude]);
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{scaling}: {actual:?}");
    }
}

#[test]
fn an_index_cannot_leave_its_folder() {
    let folder = LlamaSpec { shards: 2, ..small() }.build().folder();
    let absolute = folder.path().join("model-00001-of-00002.safetensors");
    for shard in ["../other.safetensors", absolute.to_str().unwrap()] {
        let index = json!({"weight_map": {"lm_head.weight": shard}}).to_string();
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert_refused(Checkpoint::open(folder.path()), ErrorKind::Invalid, "outside the folder");
    }
}

#[test]
fn llama2c_floats_are_read_exactly() {
    for (version, tied) in [(0, false), (0, true), (1, false), (1, true)] {
        let model = LlamaSpec { tied, ..small() }.build();
        let file = llama2c(&model, version, 0);
        let checkpoint = Checkpoint::from_bytes(file.clone()).unwrap();
        assert_holds(&checkpoint, &model.tensors, 0.0);
        assert_eq!(checkpoint.architecture, Checkpoint::open(model.folder().path()).unwrap().architecture);
        assert_refused(
            Checkpoint::from_bytes(file[..file.len() / 2].to_vec()),
            ErrorKind::TensorDataCut,
            "_proj",
        );
        assert_refused(Checkpoint::from_bytes([file, vec![0]].concat()), ErrorKind::Invalid, "bytes");
    }
}

#[test]
fn llama2c_int8_stays_compact_where_its_groups_allow() {
    for (hidden, group, key, down) in [
        (96, 64, DType::Q8_F32, DType::Q8_F32),
        (172, 64, DType::Q8_F32, DType::F32),
        (96, 16, DType::F32, DType::F32),
    ] {
        let model = LlamaSpec { hidden, ..small() }.build();
        let checkpoint = Checkpoint::from_bytes(llama2c(&model, 2, group)).unwrap();
        // Rounding to 1/127 of about 2.5 deviations leaves 2.5 / 127 / √12 = 0.0057.
        assert_holds(&checkpoint, &model.tensors, 0.007);
        let dtype = |name: &str| checkpoint.tensors[&format!("model.layers.1.{name}_proj.weight")].dtype();
        assert_eq!((dtype("self_attn.k"), dtype("mlp.down")), (key, down));
    }
}
