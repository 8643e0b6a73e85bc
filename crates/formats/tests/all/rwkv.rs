use std::fs;

use redpoll_core::DType;
use redpoll_formats::{Architecture, Checkpoint, ErrorKind, RwkvVersion, ggmf};
use redpoll_testkit::{Output, Rng, Rwkv, RwkvSpec, Tensors, Version, fixtures, relative_error};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{assert_holds, assert_refused, files::*, go_on};

/// Decays go through a logarithm and back.
const ROUND_TRIP: f64 = 1e-6;

fn model(version: Version) -> Rwkv {
    RwkvSpec { vocab: 16, layers: 2, ..RwkvSpec::new(version) }.build()
}

fn folder(config: Value, file: &str, bytes: Vec<u8>) -> TempDir {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("config.json"), format!("\u{feff}{config}")).unwrap();
    fs::write(folder.path().join(file), bytes).unwrap();
    folder
}

fn transposed_where(mut tensors: Tensors, parts: &[&str]) -> Tensors {
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| parts.iter().any(|part| name.contains(part))) {
        *tensor = transpose(tensor);
    }
    tensors
}

pub fn web_rwkv(raw: &Tensors) -> Tensors {
    let names =
        [("time_faaaa", "time_first"), ("time_maa", "time_mix"), ("lora_A", "lora.0"), ("lora_B", "lora.1")];
    let parts = ["w1", "w2", "a1", "a2", "g1", "g2", "v1", "v2", "time_state", "lora.0"];
    transposed_where(renamed(raw, &names), &parts)
}

#[test]
fn blinkdls_names_are_read_from_either_container() {
    for version in Version::ALL {
        let model = model(version);
        let raw = blinkdl(&model);
        for bytes in [Torch::of(&raw).bytes(), safetensors(&raw)] {
            let checkpoint = Checkpoint::from_bytes(bytes).unwrap();
            assert_holds(&checkpoint, &model.tensors, ROUND_TRIP);
            let Architecture::Rwkv(config) = checkpoint.architecture else { panic!() };
            assert_eq!(
                (config.heads, config.group_norm_eps),
                (if version == Version::V4 { 1 } else { 4 }, 64e-5)
            );
        }
    }
}

#[test]
fn web_rwkv_files_are_told_from_plain_copies() {
    for version in [Version::V4, Version::V5_2, Version::V6, Version::V7] {
        let mut model = model(version);
        let mut raw = blinkdl(&model);
        if version != Version::V4 {
            let state = f32_tensor(&[4, 16, 16], &Rng::new(1).normals(1024, 1.0));
            let flat = if version == Version::V7 { state.clone() } else { transpose(&state) };
            raw.insert("blocks.0.att.time_state".to_owned(), state);
            model.tensors.insert("blocks.0.att.time_state".to_owned(), flat);
        }
        for tensors in [&web_rwkv(&raw), &raw] {
            assert_holds(&Checkpoint::from_bytes(safetensors(tensors)).unwrap(), &model.tensors, ROUND_TRIP);
        }
    }
}

#[test]
fn a_gated_v5_with_one_decay_a_head_is_broadcast() {
    for (bonus, expected) in [("time_first", 1f32.exp()), ("time_faaaa", 1.0)] {
        let mut raw = blinkdl(&model(Version::V5_2));
        raw.remove("blocks.0.att.time_faaaa");
        raw.insert(format!("blocks.0.att.{bonus}"), f32_tensor(&[4], &[0.0, 1.0, 0.0, 0.0]));
        raw.insert("blocks.0.att.time_decay".to_owned(), f32_tensor(&[4], &[1.0, 1.0, 1.0, 0.0]));
        let checkpoint = Checkpoint::from_bytes(Torch::of(&raw).bytes()).unwrap();
        let Architecture::Rwkv(config) = checkpoint.architecture else { panic!() };
        assert_eq!((config.version, config.heads), (RwkvVersion::V5_2, 4));
        assert_eq!(checkpoint.tensors["blocks.0.att.time_faaaa"].to_f32().unwrap()[16..32], [expected; 16]);
        assert_eq!(
            checkpoint.tensors["blocks.0.att.time_decay"].to_f32().unwrap()[48..],
            [(-1f32).exp(); 16]
        );
    }
}

#[test]
fn hugging_face_folders_are_read_from_pickle_shards() {
    let names = [
        ("emb.", "rwkv.embeddings."),
        ("blocks", "rwkv.blocks"),
        ("ln_out", "rwkv.ln_out"),
        ("ln0", "pre_ln"),
        (".att.", ".attention."),
        (".ffn.", ".feed_forward."),
        ("mix_k", "mix_key"),
        ("mix_v", "mix_value"),
        ("mix_r", "mix_receptance"),
        ("mix_g", "mix_gate"),
    ];
    for (version, model_type) in [(Version::V4, "rwkv"), (Version::V5_2, "rwkv5"), (Version::V6, "rwkv6")] {
        let model = model(version);
        let mut first = renamed(&blinkdl(&model), &names);
        let second = first.split_off("rwkv.blocks.1");
        let config =
            json!({"model_type": model_type, "num_hidden_layers": 2, "head_size": 16, "rescale_every": 1});
        let folder = folder(config, "1.bin", Torch::of(&first).bytes());
        fs::write(folder.path().join("2.bin"), Torch::of(&second).bytes()).unwrap();
        let map = first.keys().map(|name| (name, "1.bin")).chain(second.keys().map(|name| (name, "2.bin")));
        let index = json!({"weight_map": Value::from_iter(map)});
        fs::write(folder.path().join("pytorch_model.bin.index.json"), index.to_string()).unwrap();
        assert_holds(&Checkpoint::open(folder.path()).unwrap(), &model.tensors, ROUND_TRIP);
    }
}

#[test]
fn both_v7_layouts_are_read() {
    let model = model(Version::V7);
    let mut raw = blinkdl(&model);
    let official =
        renamed(&raw, &[("emb.", "rwkv7.emb."), ("blocks", "rwkv7.blocks"), ("ln_out", "rwkv7.ln_out")]);

    // Some of fla's exports fuse the mixes.
    raw.retain(|name, _| !name.starts_with("blocks.1.att.x_"));
    raw.insert(
        "blocks.1.att.x_x".to_owned(),
        f32_tensor(&[6, 64], &model.tensors["blocks.1.att.x_rwkvag"].values),
    );
    for letter in ["w", "a", "v", "g"] {
        for (digit, layer) in [("0", "2.bias"), ("1", "0.weight"), ("2", "2.weight")] {
            raw = renamed(
                &raw,
                &[(&format!("att.{letter}{digit}"), &format!("att.{letter}_lora.lora.{layer}"))],
            );
        }
    }
    let names = [
        ("emb.", "model.embeddings."),
        ("ln_out", "model.norm"),
        ("head", "lm_head"),
        ("blocks", "model.layers"),
        ("att.receptance", "att.r_proj"),
        ("att.key", "att.k_proj"),
        ("att.value", "att.v_proj"),
        ("att.output", "att.o_proj"),
        ("ln_x", "g_norm"),
        (".att.", ".attn."),
        ("ln0", "pre_norm"),
        ("ln1", "attn_norm"),
        ("ln2", "ffn_norm"),
    ];
    let fla = transposed_where(renamed(&raw, &names), &["lora.0.weight", "lora.2.weight"]);

    for (tensors, eps) in [(official, 64e-5), (fla, 16e-5)] {
        let open =
            |config| Checkpoint::open(folder(config, "model.safetensors", safetensors(&tensors)).path());
        let checkpoint =
            open(json!({"model_type": "rwkv7", "head_dim": 16, "norm_eps": 1e-5, "attn": null})).unwrap();
        assert_holds(&checkpoint, &model.tensors, 0.0);
        assert!(
            matches!(checkpoint.architecture, Architecture::Rwkv(config) if config.group_norm_eps == eps)
        );
        for (key, value, kind, words) in [
            ("embedding_layer_norm_fused", json!(true), ErrorKind::Unsupported, "embedding_layer_norm_fused"),
            ("attn", json!({"layers": [1]}), ErrorKind::Unsupported, "attn"),
            ("norm_eps", json!(1e-6), ErrorKind::Unsupported, "epsilon"),
            ("head_dim", json!(32), ErrorKind::BadShape, "head size of 32"),
        ] {
            assert_refused(open(json!({"model_type": "rwkv7", key: value})), kind, words);
        }
    }
}

/// The `rwkv` package's logits pin every name, transpose and exponential. v5 is left out, since the
/// reference runs it with rwkv.cpp's ε.
#[test]
fn pth_fixtures_give_the_rwkv_packages_logits() {
    let Some(fixtures) = fixtures() else { return };
    let folder = tempdir().unwrap();
    for name in ["v4", "v6", "v6-tuned", "v7"] {
        let (original, converted) = (fixtures.join(format!("pth/rwkv-{name}.pth")), folder.path().join(name));
        let mut checkpoint = Checkpoint::open(&original).unwrap();
        assert_eq!(checkpoint.tensors["emb.weight"].dtype(), DType::BF16);
        let tuned = [0, 1].map(|layer| checkpoint.tensors.remove(&format!("blocks.{layer}.att.time_state")));
        ggmf::write(&checkpoint, &converted, go_on).unwrap();

        let model = Rwkv::read(&converted);
        let mut state = model.initial_state();
        let layer_len = state.len() / 2;
        for (layer, tuned) in state.chunks_mut(layer_len).zip(tuned.iter().flatten()) {
            layer[2 * model.width()..].copy_from_slice(&tuned.to_f32().unwrap());
        }
        let expected = Output::expected(&original);
        let actual = model.run_from(&state, &expected.tokens[..4]);
        let error = relative_error(&expected.logits[..4].concat(), &actual.logits.concat());
        assert!(error < 1e-5, "{name}: {error}");
    }
}

#[test]
fn an_unused_first_norm_in_later_blocks_is_dropped() {
    let model = model(Version::V7);
    let mut raw = blinkdl(&model);
    for field in ["weight", "bias"] {
        raw.insert(format!("blocks.1.ln0.{field}"), raw[&format!("blocks.1.ln1.{field}")].clone());
    }
    assert_holds(&Checkpoint::from_bytes(Torch::of(&raw).bytes()).unwrap(), &model.tensors, ROUND_TRIP);
}
