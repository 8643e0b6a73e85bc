use std::fs;

use redpoll_core::{DType, quantize::Rounding};
use redpoll_formats::{Architecture, Checkpoint, ErrorKind, Metadata, Tensor, Value, gguf};
use redpoll_testkit::{LlamaSpec, Rng, RopeScaling, RwkvSpec, Version};
use tempfile::tempdir;

use crate::{assert_holds, assert_refused, files::*, go_on};

pub fn written(checkpoint: &Checkpoint, extra: &Metadata) -> Vec<u8> {
    let folder = tempdir().unwrap();
    gguf::write(checkpoint, extra, &folder.path().join("out"), go_on).unwrap();
    fs::read(folder.path().join("out")).unwrap()
}

#[test]
fn rwkv_and_its_metadata_survive_writing() {
    let extra = Metadata::from([
        ("tokenizer.ggml.model".to_owned(), "rwkv".into()),
        ("tokenizer.ggml.tokens".to_owned(), vec!["é".to_owned(), String::new()].into()),
        ("tokenizer.ggml.token_type".to_owned(), vec![1, -3].into()),
        ("tokenizer.ggml.add_bos_token".to_owned(), false.into()),
        ("some.number".to_owned(), Value::F64(0.1)),
    ]);
    for version in [Version::V6, Version::V7] {
        let model =
            RwkvSpec { dtype: DType::Q4_1, low_rank_dtype: DType::F16, ..RwkvSpec::new(version) }.build();
        let original = open_rwkv(&model);
        let file = written(&original, &extra);
        let copy = Checkpoint::from_bytes(file.clone()).unwrap();
        assert_holds(&copy, &model.tensors, 0.0);
        assert_eq!(copy.architecture, original.architecture);
        assert_eq!(copy.tensors["blocks.1.ffn.key.weight"].dtype(), DType::Q4_1);
        assert!(extra.iter().all(|(key, value)| copy.metadata[key] == *value));
        assert!(written(&copy, &Metadata::new()) == file);
    }
}

#[test]
fn llama_is_stored_with_interleaved_pairs() {
    let rope_scaling = Some(RopeScaling::Llama3 { factor: 8.0, low: 1.0, high: 4.0, original_context: 64 });
    let model =
        LlamaSpec { rope_scaling, head_size: 8, attention_bias: true, ..LlamaSpec::default() }.build();
    let folder = model.folder();
    let mut original = Checkpoint::open(folder.path()).unwrap();
    let Architecture::Decoder(config) = &mut original.architecture else { panic!() };
    config.ropes[0].magnitude = 1.25;
    let file = written(&original, &Metadata::new());
    for name in ["model.layers.1.self_attn.k_proj.weight", "model.layers.0.self_attn.q_proj.bias"] {
        let values = interleaved(name, &model.tensors[name], 8);
        let stored = f32_tensor(&[values.len()], &values).bytes;
        assert!(file.windows(stored.len()).step_by(32).any(|window| window == stored), "{name}");
    }
    let copy = Checkpoint::from_bytes(file).unwrap();
    assert_holds(&copy, &model.tensors, 0.0);
    assert_eq!(copy.architecture, original.architecture);
}

#[test]
fn v6s_rescaling_is_undone_exactly_in_every_type() {
    let mut checkpoint = open_rwkv(&RwkvSpec { hidden: 256, vocab: 4, ..RwkvSpec::new(Version::V6) }.build());
    let matrix = Tensor::from_f32(&[64, 256], &Rng::new(1).normals(64 * 256, 0.1));
    for &dtype in DType::NAMED {
        let stored = matrix.converted(dtype, Rounding::Extremes).unwrap();
        for layer in [0, 2] {
            checkpoint.tensors.insert(format!("blocks.{layer}.ffn.value.weight"), stored.clone());
        }
        let file = written(&checkpoint, &Metadata::new());
        let copy =
            Checkpoint::from_bytes(patched(&file, end_of(&file, "rescale_every_n_layers") + 4, 1)).unwrap();
        for (layer, factor) in [(0, 1.0), (2, 4.0)] {
            let tensor = &copy.tensors[&format!("blocks.{layer}.ffn.value.weight")];
            let expected: Vec<_> = stored.to_f32().unwrap().iter().map(|value| value * factor).collect();
            assert!(tensor.dtype() == dtype && tensor.to_f32().unwrap() == expected, "{dtype}");
        }
    }
}

#[test]
fn v6s_rescaling_is_undone_in_the_types_that_are_only_read() {
    let mut checkpoint = open_rwkv(&RwkvSpec { hidden: 256, vocab: 4, ..RwkvSpec::new(Version::V6) }.build());
    let (mut rng, name) = (Rng::new(2), "blocks.2.ffn.value.weight");
    for dtype in [DType::Q2_K, DType::Q3_K, DType::IQ4_NL, DType::IQ4_XS] {
        let mut bytes = vec![0; dtype.bytes_for(64 * 256).unwrap()];
        for block in bytes.chunks_mut(dtype.block_bytes()) {
            redpoll_testkit::write_random_block(&mut rng, dtype, None, block);
        }
        let stored = Tensor::from_bytes(dtype, &[64, 256], bytes).unwrap();
        checkpoint.tensors.insert(name.into(), stored.clone());
        let file = written(&checkpoint, &Metadata::new());
        let copy =
            Checkpoint::from_bytes(patched(&file, end_of(&file, "rescale_every_n_layers") + 4, 1)).unwrap();
        let expected: Vec<_> = stored.to_f32().unwrap().iter().map(|value| value * 4.0).collect();
        assert!(copy.tensors[name].to_f32().unwrap() == expected, "{dtype}");
    }
}

#[test]
fn what_cannot_be_read_or_written_is_named() {
    let mut checkpoint = open_rwkv(&tiny_rwkv(Version::V7));
    let file = written(&checkpoint, &Metadata::new());
    let entry = end_of(&file, "token_embd.weight");
    for (bytes, kind, words) in [
        (patched(&file, 4, 1), ErrorKind::BadVersion, "version 1"),
        (
            patched(&file, end_of(&file, "rwkv7") - 4, u32::from_le_bytes(*b"wkv8")),
            ErrorKind::Unsupported,
            "rwkv8",
        ),
        (patched(&file, entry + 20, 15), ErrorKind::BadTensorType, "\"token_embd.weight\": type Q8_K"),
        (patched(&file, entry + 24, 0), ErrorKind::Invalid, "overlaps"),
        (patched(&file, end_of(&file, "wkv.head_size") + 4, 3), ErrorKind::BadShape, "head size of 3"),
        (file[..file.len() - 32].to_vec(), ErrorKind::TensorDataCut, "blk.1."),
    ] {
        assert_refused(Checkpoint::from_bytes(bytes), kind, words);
    }

    let folder = tempdir().unwrap();
    let write = |checkpoint: &Checkpoint| {
        gguf::write(checkpoint, &Metadata::new(), &folder.path().join("out"), go_on)
    };
    checkpoint.tensors.insert("blocks.0.ffn.s0".into(), Tensor::from_f32(&[1], &[0.0]));
    assert_refused(write(&checkpoint), ErrorKind::Unsupported, "blocks.0.ffn.s0");
    assert_refused(write(&open_rwkv(&tiny_rwkv(Version::V5_2))), ErrorKind::Unsupported, "ggmf");
}
