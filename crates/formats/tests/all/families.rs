//! The files of each family, before any network runs them.

use std::{fs, path::Path};

use redpoll_core::{DType, quantize::Rounding};
use redpoll_formats::{Architecture, Checkpoint, ErrorKind, Metadata, Value, check_config, gguf};
use redpoll_testkit::{self as kit, LlamaSpec, Recorded, relative_error, write_safetensors};
use serde_json::json;
use tempfile::tempdir;

use crate::{assert_refused, files::f32_tensor, gguf::written};

fn all() -> impl Iterator<Item = Recorded> {
    Recorded::DECODERS.into_iter().chain(Recorded::ENCODERS).map(Recorded::named)
}

fn open(recorded: &Recorded) -> Result<Checkpoint, redpoll_formats::Error> {
    Checkpoint::open(recorded.folder().path())
}

/// Two implementations of `exp` may differ in the last bit, so `decay` is allowed to.
#[track_caller]
fn assert_same_tensors(expected: &Checkpoint, actual: &Checkpoint, what: &str) {
    assert_eq!(
        expected.tensors.keys().collect::<Vec<_>>(),
        actual.tensors.keys().collect::<Vec<_>>(),
        "{what}"
    );
    for ((name, expected), actual) in expected.tensors.iter().zip(actual.tensors.values()) {
        assert_eq!(expected.shape(), actual.shape(), "{what}: {name}");
        let error = relative_error(&expected.to_f32().unwrap(), &actual.to_f32().unwrap());
        assert!(
            error <= if name.ends_with(".decay") { 2e-7 } else { 0.0 },
            "{what}: {name} is off by {error}"
        );
    }
}

#[test]
fn llama_cpps_file_is_the_same_model_as_its_folder() {
    for mut recorded in all() {
        let Some(file) = recorded.converted_by_llama_cpp() else { continue };
        // The converter does not know this limit.
        recorded.files.remove("sentence_bert_config.json");
        let (folder, converted) = (open(&recorded).unwrap(), Checkpoint::open(&file).unwrap());
        assert_eq!(folder.architecture, converted.architecture, "{}", recorded.name);
        assert_same_tensors(&folder, &converted, recorded.name);
    }
}

#[test]
fn our_file_says_what_llama_cpps_does() {
    // These follow from a layer that we drop, from settings for images, or from a width that nothing uses.
    let exceptions = ["block_count", "recurrent_layers", "dimension_sections", "moe.feed_forward_length"];
    for recorded in Recorded::DECODERS.map(Recorded::named) {
        let Some(file) = recorded.converted_by_llama_cpp() else { continue };
        let theirs = gguf::read_metadata(&file).unwrap();
        let ours = Checkpoint::from_bytes(written(&open(&recorded).unwrap(), &Metadata::new())).unwrap();
        let prefix = format!("{}.", ours.architecture.name());
        for (key, value) in theirs.iter().filter(|(key, _)| key.starts_with(&prefix)) {
            if !key.ends_with("nextn_predict_layers") {
                let own = ours.metadata.get(key).unwrap_or_else(|| panic!("{key} is missing"));
                assert!(
                    own == value || exceptions.iter().any(|end| key.ends_with(end)),
                    "{key}: {own:?}, not {value:?}"
                );
            }
        }
    }
}

#[test]
fn every_family_survives_writing_in_floats_and_in_blocks() {
    for recorded in all().filter(|recorded| recorded.name != "qwen3-moe-mixed") {
        let mut original = open(&recorded).unwrap();
        for dtype in [DType::F32, DType::Q4_1] {
            for (name, tensor) in &mut original.tensors {
                if name.ends_with(".weight") && matches!(tensor.shape(), [_, 32]) {
                    *tensor = tensor.converted(dtype, Rounding::Extremes).unwrap();
                }
            }
            let copy = Checkpoint::from_bytes(written(&original, &Metadata::new())).unwrap();
            assert_eq!(original.architecture, copy.architecture, "{}", recorded.name);
            assert_same_tensors(&original, &copy, recorded.name);
            let dtypes = |checkpoint: &Checkpoint| {
                checkpoint.tensors.values().map(|tensor| tensor.dtype()).collect::<Vec<_>>()
            };
            assert_eq!(dtypes(&original), dtypes(&copy), "{}", recorded.name);
        }
    }
}

#[test]
fn a_config_alone_describes_the_model() {
    for recorded in Recorded::DECODERS.map(Recorded::named) {
        let with_mark = format!("\u{feff}{}", recorded.files["config.json"]);
        let summary = check_config(with_mark.as_bytes()).unwrap();
        let checkpoint = open(&recorded).unwrap();
        let weights = checkpoint.tensors.iter().filter(|(name, _)| !name.ends_with(".bias"));
        assert_eq!(
            summary.parameters,
            weights.map(|(_, tensor)| tensor.count() as u64).sum::<u64>(),
            "{}",
            recorded.name
        );
        assert_eq!(summary.architecture, Some(checkpoint.architecture));
    }
    assert_eq!(check_config(br#"{"model_type": "rwkv7"}"#).unwrap().name, "rwkv7");
    assert_refused(check_config(br#"{"model_type": "gpt2"}"#), ErrorKind::Unsupported, "gemma3");
}

#[test]
fn a_header_alone_describes_the_model() {
    let file = fs::read(Recorded::named("lfm2").converted_by_llama_cpp().unwrap()).unwrap();
    let whole = Checkpoint::from_bytes(file.clone()).unwrap();
    let needed = (0..file.len()).find(|&len| gguf::check_header(&file[..len]).unwrap().is_some()).unwrap();
    let summary = gguf::check_header(&file[..needed]).unwrap().unwrap();
    let bytes: usize = whole.tensors.values().map(|tensor| tensor.byte_len()).sum();
    assert!(needed <= file.len() - bytes);
    assert_eq!(summary.weight_bytes.iter().map(|(_, bytes)| *bytes as usize).sum::<usize>(), bytes);
    assert_eq!(summary.architecture, Some(whole.architecture));

    let name = file.windows(4).position(|window| window == b"lfm2").unwrap();
    assert_refused(
        gguf::check_header(&[&file[..name], b"phi3"].concat()),
        ErrorKind::Unsupported,
        "runs rwkv6, rwkv7, llama",
    );
}

#[test]
fn settings_that_cannot_be_followed_are_refused_by_name() {
    for (name, key, value, words) in [
        ("gemma3", "final_logit_softcapping", json!(30), "final_logit_softcapping = 30"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3", "query_pre_attn_scalar", json!(0), "scale of attention"),
        ("gemma3-vision", "model_type", json!("gemma2"), "text_config.model_type = \"gemma2\""),
        ("lfm2", "conv_bias", json!(true), "conv_bias"),
        ("lfm2", "layer_types", json!(["conv", "linear_attention", "conv"]), "layer_types"),
        ("lfm2", "layer_types", json!(["conv"]), "does not cover 3 layers"),
        ("qwen3-moe", "num_experts_per_tok", json!(6), "6 of 5 experts"),
        ("qwen3-moe", "num_experts", json!(1 << 30), "more than the limit"),
        ("qwen3.5", "linear_num_key_heads", json!(4), "do not divide"),
        ("qwen3.5", "linear_num_value_heads", json!(8), "in_proj_qkv"),
        ("qwen3.5", "num_attention_heads", json!(8), "q_proj"),
        ("qwen3.5", "rope_parameters", json!({"partial_rotary_factor": 2}), "32 of a head's 16"),
        ("qwen3.5-moe", "num_experts", json!(4), "not 4 experts"),
        ("bert-mean", "position_embedding_type", json!("relative_key"), "position_embedding_type"),
        ("bert-mean", "architectures", json!(["BertForTokenClassification"]), "neither an embedding model"),
        ("bert-rerank", "id2label", json!({"0": "no", "1": "yes"}), "one label"),
    ] {
        let mut recorded = Recorded::named(name);
        recorded.config()[key] = value;
        let error = open(&recorded).expect_err(key).to_string();
        assert!(error.contains(words), "{error}");
    }
    for (file, content, words) in [
        ("1_Pooling/config.json", json!({"pooling_mode_max_tokens": true}), "pooling_mode_max_tokens"),
        ("modules.json", json!([{"type": "sentence_transformers.models.Dense"}]), "Dense"),
        ("modules.json", json!([{"type": "Pooling", "path": ".."}]), "outside the folder"),
    ] {
        let mut recorded = Recorded::named("bert-mean");
        recorded.files[file] = content;
        let error = open(&recorded).expect_err(file).to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn no_value_of_any_setting_panics() {
    for mut recorded in
        ["qwen3.5-moe", "gemma3-vision", "lfm2", "smollm3", "roberta-rerank"].map(Recorded::named)
    {
        let folder = recorded.folder();
        for (key, sound) in recorded.config().as_object().unwrap().clone() {
            for value in [
                json!(0),
                json!(1),
                json!(3),
                json!(u32::MAX),
                json!(-0.5),
                json!([]),
                json!({}),
                json!(null),
            ] {
                recorded.config()[&key] = value;
                fs::write(folder.path().join("config.json"), recorded.files["config.json"].to_string())
                    .unwrap();
                for tensor in
                    Checkpoint::open(folder.path()).iter().flat_map(|opened| opened.tensors.values())
                {
                    assert_eq!(tensor.bytes().unwrap().len(), tensor.byte_len());
                }
            }
            recorded.config()[&key] = sound;
        }
    }
}

#[test]
fn wrappers_around_names_are_ignored() {
    let plain = Recorded::named("qwen3");
    for (from, to) in [
        ("model.", "_orig_mod.model."),
        ("model.", "model._orig_mod."),
        ("model.", ""),
        ("model.", "language_model.model."),
    ] {
        let tensors = plain.tensors.iter().map(|(name, tensor)| (name.replacen(from, to, 1), tensor.clone()));
        let wrapped = Recorded { tensors: tensors.collect(), ..plain.clone() };
        assert_same_tensors(&open(&plain).unwrap(), &open(&wrapped).unwrap(), to);
    }
}

#[test]
fn a_head_that_is_said_to_be_tied_is_kept_only_if_it_differs() {
    let mut model = LlamaSpec {
        vocab: 5000,
        width: 4,
        head_size: 2,
        tied: true,
        tokenizer: false,
        dtype: DType::BF16,
        ..LlamaSpec::default()
    }
    .build();
    let mut values = model.tensors["model.embed_tokens.weight"].values.clone();
    for differs in [false, true] {
        for dtype in [DType::BF16, DType::F32] {
            model.tensors.insert("lm_head.weight".into(), kit::Tensor::new(&[5000, 4], dtype, &values));
            let checkpoint = Checkpoint::open(model.folder().path()).unwrap();
            assert_eq!(checkpoint.tensors.contains_key("lm_head.weight"), differs, "{dtype}");
        }
        values[19_999] += 1.0;
    }
}

#[test]
fn an_adapter_changes_only_what_is_stored_as_it_expects() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("adapter.safetensors");
    let merged = |name, module: &str, [rows, columns]: [usize; 2]| {
        let names = ["A", "B"].map(|factor| format!("base_model.model.model.{module}.lora_{factor}.weight"));
        let factors =
            [f32_tensor(&[1, columns], &vec![1.0; columns]), f32_tensor(&[rows, 1], &vec![1.0; rows])];
        write_safetensors(&path, &names.iter().zip(&factors).collect::<Vec<_>>());
        let mut checkpoint = open(&Recorded::named(name)).unwrap();
        checkpoint.merge_lora(&path, None).map(|()| checkpoint)
    };
    let lfm2 = merged("lfm2", "layers.1.self_attn.out_proj", [32, 32]).unwrap();
    let before = &Recorded::named("lfm2").tensors["model.layers.1.self_attn.out_proj.weight"].values;
    let after = lfm2.tensors["model.layers.1.self_attn.o_proj.weight"].to_f32().unwrap();
    assert!(before.iter().zip(after).all(|(before, after)| before + 1.0 == after));
    let reordered = merged("qwen3.5", "language_model.layers.0.linear_attn.out_proj", [32, 48]);
    assert_refused(reordered, ErrorKind::Unsupported, "merge it");
    let rotated = merged("ernie4.5", "layers.0.self_attn.k_proj", [32, 32]);
    assert_refused(rotated, ErrorKind::Unsupported, "merge it");
}

/// Writes a tied `checkpoint` as the first of two parts, and a head of twos as the second.
fn write_in_parts(checkpoint: &Checkpoint, first: &Path, second: &Path) {
    let split = [("split.no", Value::U16(0)), ("split.count", Value::U16(2))];
    let whole = written(checkpoint, &split.map(|(key, value)| (key.to_owned(), value)).into());
    fs::write(first, whole).unwrap();

    let text = |text: &str| [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat();
    let key = |name: &str, value: u16| {
        [text(name), 2u32.to_le_bytes().to_vec(), value.to_le_bytes().to_vec()].concat()
    };
    let counts = [&b"GGUF"[..], &3u32.to_le_bytes(), &1u64.to_le_bytes(), &2u64.to_le_bytes()].concat();
    let entry = [
        text("output.weight"),
        2u32.to_le_bytes().to_vec(),
        [32u64, 48].map(u64::to_le_bytes).concat(),
        vec![0; 12],
    ];
    let mut bytes = [counts, key("split.no", 1), key("split.count", 2), entry.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.extend(2f32.to_le_bytes().repeat(48 * 32));
    fs::write(second, bytes).unwrap();
}

#[test]
fn a_split_file_opens_whole_or_not_at_all() {
    let folder = tempdir().unwrap();
    let [first, second] =
        [1, 2].map(|number| folder.path().join(format!("my-model-0000{number}-of-00002.gguf")));
    write_in_parts(&open(&Recorded::named("qwen3")).unwrap(), &first, &second);
    fs::copy(&first, folder.path().join("mmproj-F16.gguf")).unwrap();
    for path in [&first, &second, folder.path()] {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert!(matches!(checkpoint.architecture, Architecture::Decoder(_)));
        assert_eq!(checkpoint.tensors["lm_head.weight"].to_f32().unwrap(), [2.0; 48 * 32]);
    }
    assert_refused(Checkpoint::from_bytes(fs::read(&first).unwrap()), ErrorKind::Open, "one of 2 parts");
    fs::copy(&first, &second).unwrap();
    assert_refused(Checkpoint::open(&first), ErrorKind::Invalid, "not part 2 of 2");
    fs::remove_file(&second).unwrap();
    assert_refused(Checkpoint::open(&first), ErrorKind::Open, "my-model-00002-of-00002.gguf");
}
