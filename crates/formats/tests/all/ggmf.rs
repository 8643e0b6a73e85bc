use std::fs;

use redpoll_core::DType;
use redpoll_formats::{Architecture, Checkpoint, ErrorKind, RwkvVersion, ggmf};
use redpoll_testkit::{Rwkv, RwkvSpec, Version, fixtures};
use tempfile::tempdir;

use crate::{assert_holds, assert_refused, files::*, go_on};

#[test]
fn every_version_is_detected_read_and_written_back() {
    let versions = [RwkvVersion::V4, RwkvVersion::V5_1, RwkvVersion::V5_2, RwkvVersion::V6, RwkvVersion::V7];
    let folder = tempdir().unwrap();
    for (version, expected) in Version::ALL.into_iter().zip(versions) {
        let model =
            RwkvSpec { dtype: DType::Q5_1, embedding_dtype: DType::F16, ..RwkvSpec::new(version) }.build();
        let checkpoint = open_rwkv(&model);
        let Architecture::Rwkv(config) = &checkpoint.architecture else { panic!() };
        let heads = if version == Version::V4 { 1 } else { 4 };
        assert_eq!(
            (config.version, config.vocab, config.width, config.layers, config.heads),
            (expected, 256, 64, 3, heads)
        );
        assert_eq!(config.group_norm_eps == 1e-5, matches!(version, Version::V5_1 | Version::V5_2));
        assert_eq!(checkpoint.ggmf_type, Some(DType::Q5_1));
        assert_holds(&checkpoint, &model.tensors, 0.0);

        let path = folder.path().join("model");
        ggmf::write(&checkpoint, &path, go_on).unwrap();
        assert!(Rwkv::read(&path) == model, "{version:?}");
    }
}

#[test]
fn each_fault_has_the_kind_that_librwkv_reports() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model");
    assert_refused(Checkpoint::open(&path), ErrorKind::Open, "model: cannot be opened");
    ggmf::write(&open_rwkv(&tiny_rwkv(Version::V4)), &path, go_on).unwrap();
    let file = fs::read(&path).unwrap();
    let head = end_of(&file, "head.weight") - "head.weight".len() - 20;
    for (bytes, kind, words) in [
        (vec![], ErrorKind::ShortHeader, "empty"),
        (file[..3].to_vec(), ErrorKind::ShortHeader, "3 bytes"),
        (file[..23].to_vec(), ErrorKind::ShortHeader, "header"),
        (patched(&file, 0, 0), ErrorKind::BadMagic, "not a model"),
        (b"\n<!DOCTYPE html><html>Not found</html>".to_vec(), ErrorKind::BadMagic, "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), ErrorKind::BadMagic, "Git LFS"),
        (patched(&file, 4, 102), ErrorKind::BadVersion, "102"),
        (patched(&file, 8, 6), ErrorKind::EmbeddingShape, "[6, 4]"),
        (patched(&file, 16, 0), ErrorKind::Invalid, "layers"),
        (patched(&file, 16, u32::MAX), ErrorKind::MissingTensor, "blocks.2.ln1.weight"),
        (patched(&file, 20, 5), ErrorKind::BadHeaderType, "Q4_2"),
        (patched(&patched(&file, 4, 100), 20, 2), ErrorKind::BadHeaderType, "version 100"),
        (patched(&file, 24, 4), ErrorKind::BadRank, "4 axes"),
        (patched(&file, 32, 99), ErrorKind::BadTensorType, "emb.weight"),
        (file[..30].to_vec(), ErrorKind::TensorHeaderCut, "byte 24"),
        (file[..60].to_vec(), ErrorKind::TensorDataCut, "emb.weight"),
        (file[..head].to_vec(), ErrorKind::MissingTensor, "head.weight"),
        (file[..file.len() - 1].to_vec(), ErrorKind::LastTensorCut, "head.weight"),
        ([&file, &file[head..]].concat(), ErrorKind::Invalid, "twice"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(Checkpoint::open(&path), kind, words);
        assert_refused(Checkpoint::open(&path), kind, &path.display().to_string());
    }
}

#[test]
fn what_rwkv_cpp_would_ignore_is_not_written() {
    let folder = tempdir().unwrap();
    for name in ["blocks.0.att.time_state", "blocks.1.ffn.s_emb.weight"] {
        let mut model = tiny_rwkv(Version::V7);
        model.tensors.insert(name.to_owned(), f32_tensor(&[2, 2, 2], &[0.0; 8]));
        assert_refused(
            ggmf::write(&open_rwkv(&model), &folder.path().join("out"), go_on),
            ErrorKind::Unsupported,
            name,
        );
    }
}

#[test]
fn rwkv_cpps_own_files_are_written_back_unchanged() {
    let Some(fixtures) = fixtures() else { return };
    let folder = tempdir().unwrap();
    for name in ["4v0-660K-FP16", "5v1-730K-Q5_0", "5v2-730K-FP32", "6v0-3m-Q5_1", "7v0-834K-FP16"] {
        let (original, copy) =
            (fixtures.join(format!("ggmf/tiny-rwkv-{name}.bin")), folder.path().join(name));
        ggmf::write(&Checkpoint::open(&original).unwrap(), &copy, go_on).unwrap();
        assert!(Rwkv::read(&copy) == Rwkv::read(&original), "{name}");
        assert_eq!(fs::read(&copy).unwrap()[8..24], fs::read(&original).unwrap()[8..24], "{name}");
    }
}

#[test]
fn quantizing_reproduces_rwkv_cpps_files() {
    let Some(fixtures) = fixtures() else { return };
    let folder = tempdir().unwrap();
    let path = folder.path().join("out");
    for name in ["4v0-660K", "5v1-730K", "5v2-730K", "7v0-834K"] {
        let fixture = |dtype: &str| fixtures.join(format!("ggmf/tiny-rwkv-{name}-{dtype}.bin"));
        let file = ggmf::File::open(&fixture("FP32")).unwrap();
        file.quantized(DType::Q5_0).unwrap().write(&path, go_on).unwrap();
        assert!(fs::read(&path).unwrap() == fs::read(fixture("Q5_0")).unwrap(), "{name}");
        assert_refused(
            ggmf::File::open(&path).unwrap().quantized(DType::Q4_0),
            ErrorKind::Unsupported,
            "already",
        );
        assert_refused(file.quantized(DType::Q4_K), ErrorKind::BadShape, "not whole Q4_K blocks");
    }
    let v6 = ggmf::File::open(&fixtures.join("ggmf/tiny-rwkv-6v0-3m-Q5_1.bin")).unwrap();
    for (name, tensor) in &v6.tensors {
        let float = tensor.converted(DType::F32, Default::default()).unwrap();
        assert_eq!(ggmf::is_quantizable(name, &float), tensor.dtype().is_quantized(), "{name}");
    }
}
