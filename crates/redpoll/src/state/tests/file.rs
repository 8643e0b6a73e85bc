//! Saved states. What is pinned here is on users' disks: it must never be updated to pass.

use std::fs;

use redpoll_testkit::{Llama, Recorded, RopeScaling, Tensor, Tensors, relative_error};
use tempfile::tempdir;
use twox_hash::XxHash3_128;

use super::*;
use crate::{DType, ErrorKind, Result};

fn version_1(model: &Model, kind: u8, position: u64, extra: &[u8], blocks: &[&[u8]]) -> Vec<u8> {
    of_version(1, model, kind, position, extra, blocks)
}

/// A file, from its description in `docs/state.md`.
fn of_version(
    version: u8,
    model: &Model,
    kind: u8,
    position: u64,
    extra: &[u8],
    blocks: &[&[u8]],
) -> Vec<u8> {
    let mut bytes = [&b"RPLSTATE"[..], &[version, 0, 0, 0, kind, 0, 0, 0]].concat();
    bytes.extend(model.0.network.fingerprint.to_le_bytes());
    bytes.extend([position, extra.len() as u64].map(u64::to_le_bytes).as_flattened());
    for block in [&[extra], blocks].concat() {
        bytes.extend(block);
        bytes.extend(XxHash3_128::oneshot(&bytes).to_le_bytes());
    }
    bytes
}

fn saved(state: &State, extra: &[u8]) -> Vec<u8> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("Загрузки é.state");
    state.save_with(&path, extra).unwrap();
    fs::read(path).unwrap()
}

fn loaded(model: &Model, bytes: &[u8]) -> Result<(State, Vec<u8>)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    State::load_with(model, &file)
}

#[track_caller]
fn assert_refused(model: &Model, bytes: &[u8], kind: ErrorKind, words: &str) {
    let error = loaded(model, bytes).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_loaded_state_goes_on_to_the_same_bits() {
    let rwkvs = Version::ALL.map(|version| rwkv_from(RwkvSpec::new(version), &LoadOptions::default()));
    let llamas = [(16, false), (16, true), (2, false), (80, false), (80, true)]
        .map(|(head_size, exact)| llama_from(LlamaSpec { head_size, ..LlamaSpec::default() }, exact));
    for model in rwkvs.iter().chain(&llamas) {
        for len in [0, 1, 64, 129] {
            let tokens = text(1, len + 2);
            let (state, extra) = loaded(model, &saved(&after(model, &tokens[..len]), b"notes")).unwrap();
            assert_eq!((state.position(), &extra[..]), (len, &b"notes"[..]));
            assert_continues(state, &tokens);
        }
    }
}

#[test]
fn version_1_holds_rwkv_in_the_flat_order() {
    for version in [Version::V4, Version::V6, Version::V7] {
        let model = rwkv_from(RwkvSpec::new(version), &LoadOptions::default());
        let flat = Rng::new(1).normals(model.info().flat_state_len.unwrap(), 1.0);
        let block: Vec<u8> = flat.iter().flat_map(|value| value.to_le_bytes()).collect();
        let bytes = version_1(&model, 0, 1234, b"extra", &[&block]);
        let (state, extra) = loaded(&model, &bytes).unwrap();
        let mut exported = vec![0.0; flat.len()];
        state.export_flat(&mut exported).unwrap();
        assert!(exported == flat && state.position() == 1234 && extra == b"extra");
        assert!(saved(&state, b"extra") == bytes);
    }
}

/// The rotated keys and then the values that `layer` makes from a token's embedding.
fn keys_and_values(llama: &Llama, layer: usize, token: u32, position: usize) -> Vec<f64> {
    let LlamaSpec { width, head_size, norm_eps, rope_base, .. } = llama.spec;
    let widen = |values: &[f32]| values.iter().copied().map(f64::from).collect::<Vec<_>>();
    let tensor = |name: &str| widen(&llama.tensors[&format!("model.layers.{layer}.{name}.weight")].values);
    let x = widen(&llama.tensors["model.embed_tokens.weight"].values[token as usize * width..][..width]);
    let size = (x.iter().map(|x| x * x).sum::<f64>() / width as f64 + norm_eps).sqrt();
    let x: Vec<f64> = x.iter().zip(tensor("input_layernorm")).map(|(x, weight)| x / size * weight).collect();
    let [mut keys, values] = ["self_attn.k_proj", "self_attn.v_proj"].map(|name| {
        tensor(name)
            .chunks(width)
            .map(|row| row.iter().zip(&x).map(|(w, x)| w * x).sum())
            .collect::<Vec<f64>>()
    });
    for head in keys.chunks_mut(head_size) {
        for (i, j) in (0..head_size / 2).zip(head_size / 2..) {
            let (sin, cos) = (position as f64 * rope_base.powf(-2.0 * i as f64 / head_size as f64)).sin_cos();
            (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
        }
    }
    [keys, values].concat()
}

#[test]
fn version_1_holds_a_llama_token_by_token() {
    let mut llama = LlamaSpec { width: 8, hidden: 8, head_size: 40, ..LlamaSpec::default() }.build();
    // With a first layer that adds nothing, both layers read the embedding.
    for name in ["self_attn.o_proj", "mlp.down_proj"] {
        let tensor = llama.tensors.get_mut(&format!("model.layers.0.{name}.weight")).unwrap();
        *tensor = Tensor::new(&tensor.shape, DType::F32, &vec![0.0; tensor.values.len()]);
    }
    let tokens = text(1, 70);
    let expected: Vec<f64> = (0..2 * 70)
        .flat_map(|index| keys_and_values(&llama, index % 2, tokens[index / 2], index / 2))
        .collect();
    for (kind, dtype, tolerance) in [(1, DType::F16, 5e-4), (2, DType::F32, 5e-6)] {
        let model = Model::open(llama.folder(), &LoadOptions::default().exact_cache(kind == 2)).unwrap();
        let bytes = saved(&after(&model, &tokens), &[]);
        let token = 2 * 2 * 2 * 40 * dtype.block_bytes();
        let blocks = [&bytes[64..][..64 * token], &bytes[64 + 64 * token + 16..][..6 * token]];
        assert!(bytes == version_1(&model, kind, 70, &[], &blocks));
        let mut values = vec![0.0; expected.len()];
        redpoll_core::blocks::dequantize(dtype, &blocks.concat(), &mut values);
        assert!(relative_error(&expected, &values) < tolerance);
    }
}

#[test]
fn version_2_holds_the_fixed_slots_and_then_what_each_window_needs() {
    for name in ["lfm2", "gemma3", "mistral"] {
        let model = Model::open(Recorded::named(name).folder(), &LoadOptions::default()).unwrap();
        let state = after(&model, &Rng::new(1).tokens(200, 48));
        let slots = &model.0.network.state_shape;
        let mut flat = vec![0.0; state.memory.flat_len(0..slots.len())];
        state.memory.export_flat(0..slots.len(), &mut flat, None);
        let mut blocks: Vec<Vec<u8>> = vec![flat.iter().flat_map(|value| value.to_le_bytes()).collect()];
        for (first, end) in [(0, 64), (64, 128), (128, 192), (192, 200)] {
            let mut block = Vec::new();
            for (position, layer) in
                (first..end).flat_map(|at| (0..slots.len()).map(move |layer| (at, layer)))
            {
                // The next token is the 201st, and sees the last `window` of those.
                let is_seen = |window: usize| first + 64 + window > 201;
                if let Some(shape) = slots[layer].paged().filter(|shape| shape.window.is_none_or(is_seen)) {
                    let mut token = vec![0; shape.token_bytes()];
                    state.memory.export_tokens(&[layer], position, &mut token);
                    block.extend(token);
                }
            }
            blocks.push(block);
        }
        let blocks: Vec<_> = blocks.iter().map(Vec::as_slice).filter(|block| !block.is_empty()).collect();
        assert!(saved(&state, &[]) == of_version(2, &model, 1, 200, &[], &blocks), "{name}");
    }
}

#[test]
fn fingerprints_never_change() {
    /// Replaces the drawn values with ones that depend on the name and the index alone.
    fn fill(tensors: &mut Tensors) {
        for (name, tensor) in tensors {
            let offset: usize = name.bytes().map(usize::from).sum();
            let values: Vec<_> =
                (0..tensor.values.len()).map(|i| ((offset + 7 * i) % 17) as f32 / 16.0).collect();
            *tensor = Tensor::new(&tensor.shape, tensor.dtype, &values);
        }
    }
    let rwkvs = Version::ALL.map(|version| {
        let (ranks, dtype) = ([4, 4, 4, 4], DType::Q8_0);
        let spec = RwkvSpec {
            vocab: 4,
            width: 32,
            hidden: 32,
            head_size: 16,
            layers: 2,
            ranks,
            dtype,
            ..RwkvSpec::new(version)
        };
        let mut rwkv = spec.build();
        fill(&mut rwkv.tensors);
        Model::open(rwkv.file(), &LoadOptions::default()).unwrap()
    });
    let llamas = [None, Some(RopeScaling::Linear(2.0))].map(|rope_scaling| {
        let sizes = LlamaSpec {
            vocab: 4,
            width: 4,
            hidden: 2,
            layers: 1,
            heads: 2,
            kv_heads: 1,
            head_size: 2,
            ..LlamaSpec::default()
        };
        let mut llama = LlamaSpec { rope_scaling, dtype: DType::F16, tokenizer: false, ..sizes }.build();
        fill(&mut llama.tensors);
        Model::open(llama.folder(), &LoadOptions::default()).unwrap()
    });
    let fingerprints: Vec<_> =
        rwkvs.iter().chain(&llamas).map(|model| format!("{:032x}", model.0.network.fingerprint)).collect();
    let pinned = [
        "f6c68ffaab35c8b5ef2d77f9139c902b",
        "b799d8f41281e44a3a497dd4aff3d08e",
        "fc8f25dabf41c4797a6f03f59d3cb68b",
        "9b11c612d6ece2792fe6af4763bb7ab5",
        "f1fd44d23daf4f794215efc93a2a6c2b",
        "e49c13d0603832c68244e5aa4bf99322",
        "68265ce9fa852c0a9493c2faf96e20a6",
    ];
    assert_eq!(fingerprints, pinned);
}

#[test]
fn a_state_that_does_not_fit_is_refused() {
    let (spec, plain) = (RwkvSpec::new(Version::V7), LoadOptions::default());
    let mut tuned = spec.build();
    for layer in 0..spec.layers {
        let state = Tensor::new(&[4, 16, 16], DType::F32, &[0.5; 1024]);
        tuned.tensors.insert(format!("blocks.{layer}.att.time_state"), state);
    }
    let bytes = saved(&after(&rwkv(), &[1]), &[]);
    for other in [
        rwkv_from(RwkvSpec { seed: 1, ..spec }, &plain),
        rwkv_from(spec, &plain.clone().quant(DType::Q8_0)),
        Model::open(tuned.file(), &plain).unwrap(),
        llama(),
    ] {
        assert_refused(&other, &bytes, ErrorKind::InvalidArgument, "another model");
    }

    let (spec, bytes) = (LlamaSpec::default(), saved(&after(&llama(), &text(1, 9)), &[]));
    let other_base = llama_from(LlamaSpec { rope_base: 500.0, ..spec }, false);
    assert_refused(&other_base, &bytes, ErrorKind::InvalidArgument, "another model");
    assert_refused(&llama_from(spec, true), &bytes, ErrorKind::InvalidArgument, "in f16");
    let short = llama_from(LlamaSpec { context: 8, ..spec }, false);
    assert_refused(&short, &bytes, ErrorKind::ContextFull, "9 tokens");
}

#[test]
fn every_cut_and_every_changed_byte_is_refused() {
    let tiny_rwkv = RwkvSpec { width: 4, layers: 1, ..RwkvSpec::new(Version::V4) };
    let tiny_llama = LlamaSpec { layers: 1, kv_heads: 1, head_size: 2, ..LlamaSpec::default() };
    for model in [rwkv_from(tiny_rwkv, &LoadOptions::default()), llama_from(tiny_llama, false)] {
        let bytes = saved(&after(&model, &text(1, 66)), b"extra");
        for at in 0..bytes.len() {
            assert_refused(&model, &bytes[..at], ErrorKind::BadFile, "");
            let mut changed = bytes.clone();
            changed[at] ^= 0x80;
            match at {
                0..8 => assert_refused(&model, &changed, ErrorKind::BadFile, "not a saved"),
                8..12 => assert_refused(&model, &changed, ErrorKind::Unsupported, "version"),
                _ => assert_refused(&model, &changed, ErrorKind::BadFile, "damaged"),
            }
        }
        assert_refused(&model, &[&bytes[..], &[0]].concat(), ErrorKind::BadFile, "bytes, not");
    }
}

#[test]
fn sizes_are_checked_even_under_a_good_checksum() {
    let (rwkv, llama) = (rwkv(), llama_from(LlamaSpec { context: 1 << 20, ..LlamaSpec::default() }, false));
    let flat = vec![0; 4 * rwkv.info().flat_state_len.unwrap()];
    assert_refused(&rwkv, &version_1(&rwkv, 0, u64::MAX, &[], &[&flat]), ErrorKind::BadFile, "position");
    assert_refused(&rwkv, &version_1(&rwkv, 1, 1, &[], &[&flat]), ErrorKind::BadFile, "kind");
    assert_refused(&llama, &version_1(&llama, 1, 1 << 20, &[], &[]), ErrorKind::BadFile, "bytes, not");
}

#[test]
fn saving_replaces_a_file_and_leaves_nothing_else() {
    let (model, folder) = (rwkv(), tempdir().unwrap());
    let path = folder.path().join("chat.state");
    assert_eq!(State::load(&model, &path).unwrap_err().kind(), ErrorKind::Io);
    for len in [1, 2] {
        after(&model, &text(1, len)).save(&path).unwrap();
        assert_eq!(State::load(&model, &path).unwrap().position(), len);
    }
    for bad in [folder.path(), &folder.path().join("missing/chat.state")] {
        let error = after(&model, &[]).save(bad).unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("cannot be written"), "{error}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_disk_that_fills_at_any_point_is_an_error() {
    for model in [rwkv(), llama()] {
        let state = after(&model, &text(1, 65));
        let len = saved(&state, &[]).len();
        for room in [0, 60, len / 2, len - 1, len] {
            let written = crate::state::file::write(&state, &[], &mut vec![0; room][..]);
            assert_eq!(written.is_ok(), room == len);
        }
    }
}
