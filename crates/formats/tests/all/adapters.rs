use std::fs;

use redpoll_core::DType;
use redpoll_formats::{Checkpoint, ErrorKind};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Tensor, Tensors, Version};
use serde_json::json;
use tempfile::tempdir;

use crate::{assert_holds, assert_refused, files::*, rwkv::web_rwkv};

const RANK: usize = 4;

/// Draws `A` and `B`, and adds their product times `scale` to `matrix`.
fn update(matrix: &mut Tensor, scale: f32) -> (Tensor, Tensor) {
    let (rows, columns, mut rng) = (matrix.shape[0], matrix.shape[1], Rng::new(7));
    let (a, b) = (rng.normals(RANK * columns, 0.2), rng.normals(rows * RANK, 0.2));
    for (i, value) in matrix.values.iter_mut().enumerate() {
        *value +=
            scale * (0..RANK).map(|r| b[i / columns * RANK + r] * a[r * columns + i % columns]).sum::<f32>();
    }
    (f32_tensor(&[RANK, columns], &a), f32_tensor(&[rows, RANK], &b))
}

#[test]
fn rwkv_adapters_add_to_matrices_and_replace_the_rest() {
    let folder = tempdir().unwrap();
    // A feed-forward matrix this large is merged in several tasks.
    let spec = RwkvSpec { hidden: 1056, layers: 1, vocab: 4, ..RwkvSpec::new(Version::V5_2) };
    for (dtype, alpha, merged, tolerance) in
        [(DType::F16, Some(6.0), DType::F32, 1e-6), (DType::Q4_0, None, DType::Q8_0, 0.007)]
    {
        let mut model = RwkvSpec { dtype, ..spec }.build();
        let base = open_rwkv(&model);
        let other = RwkvSpec { seed: 1, ..spec }.build();
        let is_replaced = |name: &str| name.contains("time_");
        let mut adapter = blinkdl(&other);
        adapter.retain(|name, _| is_replaced(name));
        model.tensors.extend(other.tensors.into_iter().filter(|(name, _)| is_replaced(name)));
        let (a, b) = update(
            model.tensors.get_mut("blocks.0.ffn.key.weight").unwrap(),
            alpha.map_or(1.0, |alpha| alpha / 4.0),
        );
        adapter
            .extend([("blocks.0.ffn.key.lora_A".to_owned(), a), ("blocks.0.ffn.key.lora_B".to_owned(), b)]);

        for (name, bytes) in [("pth", Torch::of(&adapter).bytes()), ("st", safetensors(&web_rwkv(&adapter)))]
        {
            let (mut checkpoint, path) = (base.clone(), folder.path().join(format!("{dtype}.{name}")));
            fs::write(&path, bytes).unwrap();
            checkpoint.merge_lora(&path, alpha).unwrap();
            assert_holds(&checkpoint, &model.tensors, tolerance);
            assert_eq!(checkpoint.tensors["blocks.0.ffn.key.weight"].dtype(), merged);
        }
    }
}

#[test]
fn peft_adapters_follow_their_config_and_end_a_tie() {
    let mut model = LlamaSpec { tied: true, ..LlamaSpec::default() }.build();
    let (base, folder) = (model.folder(), tempdir().unwrap());
    model.tensors.insert("lm_head.weight".to_owned(), model.tensors["model.embed_tokens.weight"].clone());
    let (a, b) = update(model.tensors.get_mut("model.layers.1.self_attn.k_proj.weight").unwrap(), 3.0);
    let (rows, tokens) = update(model.tensors.get_mut("model.embed_tokens.weight").unwrap(), 3.0);
    let adapter = [
        ("layers.1.self_attn.k_proj.lora_A.weight", a),
        ("layers.1.self_attn.k_proj.lora_B.weight", b),
        ("embed_tokens.lora_embedding_A", transpose(&tokens)),
        ("embed_tokens.lora_embedding_B", transpose(&rows)),
    ];
    let adapter =
        Tensors::from(adapter.map(|(name, tensor)| (format!("base_model.model.model.{name}"), tensor)));
    fs::write(folder.path().join("adapter_model.safetensors"), safetensors(&adapter)).unwrap();
    let merge = |config: serde_json::Value, alpha| {
        fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
        let mut checkpoint = Checkpoint::open(base.path()).unwrap();
        checkpoint.merge_lora(folder.path(), alpha).map(|()| checkpoint)
    };
    for (config, alpha) in [
        (json!({"peft_type": "LORA", "lora_alpha": 12, "alpha_pattern": {}}), None),
        (json!({"lora_alpha": 6, "use_rslora": true}), None),
        (json!({"lora_alpha": 1}), Some(12.0)),
    ] {
        assert_holds(&merge(config, alpha).unwrap(), &model.tensors, 1e-6);
    }
    assert_refused(merge(json!({"use_dora": true}), None), ErrorKind::Unsupported, "use_dora");
    assert_refused(merge(json!({}), Some(f32::NAN)), ErrorKind::Invalid, "alpha");
}

#[test]
fn an_adapter_for_another_model_changes_nothing() {
    let (model, folder) = (tiny_rwkv(Version::V6), tempdir().unwrap());
    let (mut checkpoint, path) = (open_rwkv(&model), folder.path().join("adapter"));
    let (a, b) = update(&mut model.tensors["blocks.0.att.key.weight"].clone(), 1.0);
    for (module, kind) in
        [("blocks.1.ffn.key", ErrorKind::BadShape), ("blocks.2.att.key", ErrorKind::MissingTensor)]
    {
        let pair =
            |module| [(format!("{module}.lora_A"), a.clone()), (format!("{module}.lora_B"), b.clone())];
        fs::write(
            &path,
            Torch::of(&Tensors::from_iter([pair("blocks.0.att.key"), pair(module)].concat())).bytes(),
        )
        .unwrap();
        assert_refused(checkpoint.merge_lora(&path, None), kind, module);
        assert_holds(&checkpoint, &model.tensors, 0.0);
    }
    assert_refused(Checkpoint::open(&path), ErrorKind::MissingTensor, "LoRA adapter");
}

#[test]
fn tuned_states_take_the_flat_states_orientation() {
    let folder = tempdir().unwrap();
    let state = f32_tensor(&[2, 2, 2], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    let states = |layers| {
        Tensors::from_iter((0..layers).map(|i| (format!("blocks.{i}.att.time_state"), state.clone())))
    };
    let write = |name: &str, bytes| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let files =
        [write("pth", Torch::of(&states(2)).bytes()), write("st", safetensors(&web_rwkv(&states(2))))];
    for (version, expected) in [(Version::V6, [0.0, 2.0, 1.0, 3.0]), (Version::V7, [0.0, 1.0, 2.0, 3.0])] {
        for file in &files {
            let mut checkpoint = open_rwkv(&tiny_rwkv(version));
            checkpoint.load_state(file).unwrap();
            assert_eq!(checkpoint.tensors["blocks.1.att.time_state"].to_f32().unwrap()[..4], expected);
        }
    }
    let mut v7 = open_rwkv(&tiny_rwkv(Version::V7));
    assert_refused(
        v7.load_state(&write("1", Torch::of(&states(1)).bytes())),
        ErrorKind::MissingTensor,
        "blocks.1.",
    );
    assert_refused(
        v7.load_state(&write("3", Torch::of(&states(3)).bytes())),
        ErrorKind::Invalid,
        "blocks.2.",
    );
    assert_refused(
        open_rwkv(&RwkvSpec::new(Version::V7).build()).load_state(&files[0]),
        ErrorKind::BadShape,
        "[4, 16, 16]",
    );
    assert_refused(
        open_rwkv(&tiny_rwkv(Version::V4)).load_state(&files[0]),
        ErrorKind::Unsupported,
        "RWKV 5",
    );
}
