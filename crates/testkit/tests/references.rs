//! Proves the references against other implementations, and the generated models fit for testing.

use std::fs;

use redpoll_core::DType;
use redpoll_core::quantize::Rounding;
use redpoll_testkit::{
    Llama, LlamaSpec, Output, Rng, RopeScaling, Rwkv, RwkvSpec, Tensor, Tensors, Version, argmax, fixtures,
    mean_kl, relative_error, smollm2,
};
use serde_json::{Value, from_value};

const F32_FIXTURES: [&str; 4] = ["4v0-660K", "5v1-730K", "5v2-730K", "7v0-834K"];

fn distance(expected: &Output, actual: &Output) -> f64 {
    relative_error(&expected.logits.concat(), &actual.logits.concat())
}

#[test]
fn rwkv_agrees_with_rwkv_cpp_on_f32_files() {
    let Some(fixtures) = fixtures() else { return };
    for name in F32_FIXTURES {
        let path = fixtures.join(format!("ggmf/tiny-rwkv-{name}-FP32.bin"));
        let expected = Output::expected(&path);
        let actual = Rwkv::read(&path).run(&expected.tokens);
        let errors = [distance(&expected, &actual), relative_error(&expected.state, &actual.state)];
        println!("{name}: logits and state differ by {errors:?}");
        assert!(errors.iter().all(|&error| error < 1e-5), "{name}: {errors:?}");
    }
}

#[test]
fn rwkv_6_agrees_with_rwkv_cpp_up_to_its_activation_rounding() {
    let Some(fixtures) = fixtures() else { return };
    let path = fixtures.join("ggmf/tiny-rwkv-6v0-3m-Q5_1.bin");
    let expected = Output::expected(&path);
    let actual = Rwkv::read(&path).run(&expected.tokens);
    let (kl, state) =
        (mean_kl(&expected.logits, &actual.logits), relative_error(&expected.state, &actual.state));
    println!("KL {kl}, state {state}");
    assert!(kl < 1e-4 && state < 3e-3, "KL {kl}, state {state}");
}

#[test]
fn rounding_from_the_extremes_reproduces_rwkv_cpp_files() {
    let Some(fixtures) = fixtures() else { return };
    for name in F32_FIXTURES {
        let read = |dtype| Rwkv::read(fixtures.join(format!("ggmf/tiny-rwkv-{name}-{dtype}.bin"))).tensors;
        let (floats, mut theirs) = (read("FP32"), read("Q5_0"));
        theirs.retain(|_, tensor| tensor.dtype == DType::Q5_0);
        assert!(theirs.len() > 20);
        for (key, tensor) in theirs {
            assert!(
                floats[&key].converted(DType::Q5_0, Rounding::Extremes).bytes == tensor.bytes,
                "{name} {key}"
            );
        }
    }
}

#[test]
fn llama_agrees_with_transformers_on_smollm2() {
    let (Some(fixtures), Some(folder)) = (fixtures(), smollm2()) else { return };
    let cases = fs::read(fixtures.join("llama/smollm2-135m-greedy.json")).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&cases).unwrap();
    // One case is enough, at a tenth of a second a token.
    let case = cases.iter().find(|case| case["chat"] == false).unwrap();
    let [prompt, answer] =
        ["prompt_tokens", "tokens"].map(|key| from_value::<Vec<u32>>(case[key].clone()).unwrap());
    let output = Llama::read(folder).run(&[&prompt, &answer[..answer.len() - 1]].concat());
    let greedy: Vec<u32> = output.logits[prompt.len() - 1..].iter().map(|row| argmax(row)).collect();
    assert_eq!(greedy, answer);
}

/// Zeroing any one tensor must move the logits far more than the engine's tests tolerate.
fn assert_every_tensor_matters(tensors: &Tensors, run: impl Fn(Tensors) -> Output) {
    let whole = run(tensors.clone());
    for (name, Tensor { shape, dtype, values, .. }) in tensors {
        let mut damaged = tensors.clone();
        damaged.insert(name.clone(), Tensor::new(shape, *dtype, &vec![0.0; values.len()]));
        let moved = distance(&whole, &run(damaged));
        assert!(moved > 2e-3, "{name} moves the logits by {moved}");
    }
}

#[test]
fn generated_rwkv_models_use_every_tensor() {
    let tokens = Rng::new(1).tokens(8, 256);
    for version in Version::ALL {
        let model = RwkvSpec { layers: 2, ..RwkvSpec::new(version) }.build();
        assert_eq!(model.version(), version);
        assert_every_tensor_matters(&model.tensors, |tensors| {
            let mut model = model.clone();
            model.tensors = tensors;
            model.run(&tokens)
        });
    }
}

#[test]
fn generated_rwkv_models_survive_a_file_and_a_flat_state() {
    let tokens = Rng::new(2).tokens(12, 99);
    for version in Version::ALL {
        let spec =
            RwkvSpec { vocab: 99, width: 96, head_size: 24, dtype: DType::Q5_1, ..RwkvSpec::new(version) };
        let model = RwkvSpec { embedding_dtype: DType::F16, ..spec }.build();
        assert!(Rwkv::read(model.file()) == model, "{version:?}");
        let resumed = model.run_from(&model.run(&tokens[..7]).state, &tokens[7..]);
        assert!(relative_error(model.run(&tokens).last(), resumed.last()) < 1e-6, "{version:?}");
    }
}

#[test]
fn eight_bit_activations_disturb_only_quantized_models_and_only_slightly() {
    let tokens = Rng::new(3).tokens(100, 256);
    for version in Version::ALL {
        let [float, quantized] = [DType::F16, DType::Q8_0].map(|dtype| {
            let model = RwkvSpec { dtype, ..RwkvSpec::new(version) }.build();
            distance(&model.run(&tokens), &model.with_8_bit_activations().run(&tokens))
        });
        println!("{version:?}: {quantized}");
        assert!(float == 0.0 && (1e-3..3e-2).contains(&quantized), "{version:?}: {float}, {quantized}");
    }
}

#[test]
fn generated_llama_models_survive_a_folder_and_use_every_tensor() {
    let llama3 = RopeScaling::Llama3 { factor: 8.0, low: 1.0, high: 4.0, original_context: 64 };
    let plain = LlamaSpec::default();
    let tokens = Rng::new(4).tokens(24, 256);
    for spec in [
        LlamaSpec { attention_bias: true, mlp_bias: true, dtype: DType::BF16, shards: 3, ..plain },
        LlamaSpec { head_size: 24, kv_heads: 1, tied: true, rope_scaling: Some(llama3), ..plain },
        LlamaSpec {
            rope_base: 500.0,
            rope_scaling: Some(RopeScaling::Linear(2.0)),
            tokenizer: false,
            ..plain
        },
    ] {
        let model = spec.build();
        assert!(Llama::read(model.folder()) == model, "{spec:?}");
        assert_every_tensor_matters(&model.tensors, |tensors| {
            let mut model = model.clone();
            model.tensors = tensors;
            model.run(&tokens)
        });
    }
}
