//! Calibration and the rotated types, from a model's files to its logits.

use std::{
    fs,
    ops::ControlFlow,
    path::Path,
    sync::{Arc, Mutex},
};

use redpoll::{Converted, DType, DownloadStage, LoadOptions, Model, Result};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Tensor, Version, fixtures, mean_kl};
use tempfile::TempDir;

use crate::support::{bits, open, run};

/// More than 256 tokens, since these models read bytes.
pub const TEXT: &str = include_str!("../../../../NOTICE");

fn llama() -> LlamaSpec {
    LlamaSpec {
        width: 128,
        hidden: 192,
        heads: 4,
        head_size: 32,
        layers: 2,
        context: 256,
        tied: true,
        ..LlamaSpec::default()
    }
}

fn convert(input: impl AsRef<Path>, output: &Path, options: &LoadOptions) -> Result<Converted> {
    redpoll::convert(input.as_ref(), output, options, |_| ControlFlow::Continue(()))
}

fn quant(dtype: DType) -> LoadOptions {
    LoadOptions::default().quant(dtype)
}

fn bytes_of(text: &str) -> Vec<u32> {
    text.bytes().take(200).map(u32::from).collect()
}

#[test]
fn a_file_is_the_same_on_any_number_of_threads_and_runs_as_quantizing_on_load_does() {
    let (scratch, reference) = (TempDir::new().unwrap(), llama().build());
    let (folder, tokens) = (reference.folder(), bytes_of(TEXT));
    let exact = reference.run(&tokens).logits;
    let mut divergences = Vec::new();
    for dtype in [DType::R4, DType::R5, DType::R8] {
        let options = quant(dtype).calibrate_on(TEXT);
        let [alone, together] = [1, 3].map(|threads| {
            let path = scratch.path().join(format!("{threads}.gguf"));
            assert_eq!(convert(&folder, &path, &options.clone().threads(threads)).unwrap().warnings, [""; 0]);
            path
        });
        assert!(fs::read(&alone).unwrap() == fs::read(together).unwrap(), "{dtype}");
        let (from_file, on_load) = (open(&alone), Model::open(&folder, &options).unwrap());
        assert_eq!(from_file.info().parameters, open(&folder).info().parameters);
        let logits = run(&from_file, &tokens).logits;
        assert!(bits(&logits.concat()) == bits(&run(&on_load, &tokens).logits.concat()), "{dtype}");

        // A state is tied to the weights, wherever they came from.
        on_load.new_state().unwrap().save(scratch.path().join("state")).unwrap();
        redpoll::State::load(&from_file, scratch.path().join("state")).unwrap();
        // Widening folds the balances into the weights. Only the rounding of inputs differs then.
        let widened = run(&Model::open(&alone, &quant(DType::F32)).unwrap(), &tokens).logits;
        divergences.push([mean_kl(&exact, &logits), mean_kl(&widened, &logits)]);
    }
    let [[r4, r4_inputs], [r5, _], [r8, _]] = divergences[..] else { unreachable!() };
    assert!(r8 < r5 / 4.0 && r5 < r4 / 2.0 && r4_inputs < 2.0 * r8, "{divergences:?}");
}

#[test]
fn only_a_calibrated_q4_k_gives_values_and_down_projections_a_fifth_bit() {
    let reference = LlamaSpec { width: 256, hidden: 256, kv_heads: 4, head_size: 64, ..llama() }.build();
    let (folder, tokens) = (reference.folder(), bytes_of(TEXT));
    let exact = reference.run(&tokens).logits;
    let [plain, calibrated] = [quant(DType::Q4_K), quant(DType::Q4_K).calibrate_on(TEXT)]
        .map(|options| Model::open(&folder, &options).unwrap());
    let five_bits = |model: &Model| {
        model.info().weight_bytes.iter().find(|(dtype, _)| *dtype == DType::Q5_K).map(|(_, bytes)| *bytes)
    };
    assert_eq!(five_bits(&plain), None);
    // Two matrices in each of two layers, with 176 bytes in a row.
    assert_eq!(five_bits(&calibrated), Some(2 * 2 * 256 * 176));
    assert!(
        mean_kl(&exact, &run(&calibrated, &tokens).logits) < mean_kl(&exact, &run(&plain, &tokens).logits)
    );
}

#[test]
fn an_adapter_changes_a_calibrated_file_as_it_changes_the_original() {
    let (scratch, mut rng) = (TempDir::new().unwrap(), Rng::new(3));
    let (folder, tokens) = (llama().build().folder(), bytes_of(TEXT));
    let (file, adapter) = (scratch.path().join("model.gguf"), scratch.path().join("adapter.safetensors"));
    convert(&folder, &file, &quant(DType::R8).calibrate_on(TEXT)).unwrap();
    let names = ["A", "B"].map(|part| format!("model.layers.0.mlp.down_proj.lora_{part}.weight"));
    let parts = [[4, 192], [128, 4]]
        .map(|shape| Tensor::new(&shape, DType::F32, &rng.normals(shape[0] * shape[1], 0.2)));
    redpoll_testkit::write_safetensors(&adapter, &[(&names[0], &parts[0]), (&names[1], &parts[1])]);

    let options = LoadOptions::default().lora(&adapter, None);
    let expected = run(&Model::open(&folder, &options).unwrap(), &tokens).logits;
    let with = mean_kl(&expected, &run(&Model::open(&file, &options).unwrap(), &tokens).logits);
    let without = mean_kl(&expected, &run(&open(&file), &tokens).logits);
    assert!(with < without / 50.0, "{with} with the adapter, {without} without");
}

#[test]
fn without_a_text_the_model_writes_one_and_the_work_is_reported() {
    let stages = Arc::new(Mutex::new(Vec::new()));
    let seen = stages.clone();
    let options =
        quant(DType::R4).on_download(move |at| seen.lock().unwrap().push((at.stage, at.done, at.total)));
    let reference = LlamaSpec { context: 24, ..llama() }.build();
    let model = Model::open(reference.folder(), &options).unwrap();
    assert_eq!(model.info().weight_bytes[0].0, DType::R4);
    let stages = stages.lock().unwrap();
    assert!(stages.contains(&(DownloadStage::Writing, 64 * 24, 64 * 24)), "{stages:?}");
    assert_eq!(stages.last(), Some(&(DownloadStage::Calibrating, 3, 3)));
}

#[test]
fn every_rwkv_is_nearer_to_its_original_for_being_calibrated() {
    let tokens = bytes_of(TEXT);
    for version in Version::ALL {
        let reference = RwkvSpec { width: 128, hidden: 256, layers: 2, ..RwkvSpec::new(version) }.build();
        let (file, exact) = (reference.file(), reference.run(&tokens).logits);
        let kl = |options: LoadOptions| {
            mean_kl(&exact, &run(&Model::open(&file, &options).unwrap(), &tokens).logits)
        };
        let plain = kl(quant(DType::Q4_0));
        for dtype in [DType::Q4_0, DType::R4] {
            let calibrated = kl(quant(dtype).calibrate_on(TEXT));
            assert!(calibrated < 0.8 * plain, "{version:?} {dtype}: {calibrated:e} against {plain:e}");
        }
    }
}

/// Trained RWKVs have outliers, and a chunk of rotated inputs has only one scale.
#[test]
fn a_trained_rwkv_gains_on_a_text_that_calibration_has_not_seen() {
    let Some(fixtures) = fixtures() else { return };
    let tokens = bytes_of(
        "It was late when we came to the house, and there was no light in any of the windows. \
        I knocked on the door and waited, but nobody came, so we went back down the road to the town.",
    );
    // The RWKV-7 hardly notices any rounding of its layers, so it cannot tell four-bit types apart.
    for (name, is_sensitive) in [("4v0-660K", true), ("5v2-730K", true), ("7v0-834K", false)] {
        let path = fixtures.join(format!("ggmf/tiny-rwkv-{name}-FP32.bin"));
        let exact = run(&open(&path), &tokens).logits;
        let kl = |options: LoadOptions| {
            mean_kl(&exact, &run(&Model::open(&path, &options).unwrap(), &tokens).logits)
        };
        let text = include_str!("../../../../LICENSE");
        let [q4, r4, q8, r8] =
            [quant(DType::Q4_0), quant(DType::R4).calibrate_on(text), quant(DType::Q8_0), quant(DType::R8)]
                .map(kl);
        println!("{name}: Q4_0 {q4:.1e}, R4 {r4:.1e}, Q8_0 {q8:.1e}, R8 {r8:.1e}");
        assert!(r8 < 2.5 * q8 && (r4 < 0.7 * q4 || !is_sensitive), "{name}");
    }
}

#[test]
fn an_input_that_is_always_zero_gets_a_warning_and_plain_rounding() {
    let (scratch, mut reference) = (TempDir::new().unwrap(), llama().build());
    let up = Tensor::new(&[192, 128], DType::F32, &vec![0.0; 192 * 128]);
    reference.tensors.insert("model.layers.1.mlp.up_proj.weight".into(), up);
    let (output, tokens) = (scratch.path().join("out.gguf"), Rng::new(1).tokens(20, 256));
    let warnings =
        convert(reference.folder(), &output, &quant(DType::R5).calibrate_on(TEXT)).unwrap().warnings;
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.ends_with("always zero: model.layers.1.mlp.down_proj.weight"), "{warning}");
    assert!(mean_kl(&reference.run(&tokens).logits, &run(&open(&output), &tokens).logits) < 0.05);
}

#[test]
fn what_cannot_work_is_refused_before_any_calibration_and_leaves_no_file() {
    let scratch = TempDir::new().unwrap();
    let (folder, rwkv4) = (llama().build().folder(), RwkvSpec::new(Version::V4).build().file());
    let mute = LlamaSpec { tokenizer: false, ..llama() }.build().folder();
    let cases: [(&Path, &str, LoadOptions, &str); 7] = [
        (
            folder.as_ref(),
            "a.gguf",
            quant(DType::R4).calibrate_on("Too short."),
            "10 tokens, and needs at least 256",
        ),
        (folder.as_ref(), "a.gguf", quant(DType::R4).calibrate_on(&"a".repeat(17 << 20)), "limit of 16 MiB"),
        (folder.as_ref(), "a.gguf", quant(DType::F16).calibrate(), "needs a quantized type"),
        (folder.as_ref(), "absent/a.gguf", quant(DType::R4), "absent"),
        (mute.as_ref(), "a.gguf", quant(DType::R4), "needs a tokenizer"),
        (rwkv4.as_ref(), "a.bin", quant(DType::R4), "ggmf has no type R4"),
        (rwkv4.as_ref(), "a.gguf", quant(DType::Q4_0).calibrate(), "only RWKV 6 and 7"),
    ];
    for (input, output, options, cause) in cases {
        let options = options.on_download(move |at| panic!("{cause}: {:?} has begun", at.stage));
        let error = convert(input, &scratch.path().join(output), &options).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}
