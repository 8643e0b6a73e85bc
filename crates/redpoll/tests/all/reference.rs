//! Generated models against the plain f64 references.

use redpoll::{DType, LoadOptions, Model, Output, Runner, Segment, bench::runner_with_isa};
use redpoll_cpu::Isa;
use redpoll_testkit::{LlamaSpec, Rng, RopeScaling, RwkvSpec, Tensor, Version, mean_kl, relative_error};

use crate::support::{open, run, run_on, worst_error};

#[test]
fn every_rwkv_version_matches_at_any_head_size_on_every_instruction_set() {
    let tokens = Rng::new(1).tokens(19, 256);
    for version in Version::ALL {
        for (width, head_size, dtype) in
            [(64, 8, DType::F32), (60, 20, DType::F16), (160, 80, DType::F32), (21, 7, DType::F32)]
        {
            let reference = RwkvSpec { width, head_size, dtype, ..RwkvSpec::new(version) }.build();
            let (model, expected) = (open(reference.file()), reference.run(&tokens));
            for isa in Isa::available() {
                let error = worst_error(&expected, &run_on(&mut runner_with_isa(&model, 2, isa), &tokens));
                // A head's norm magnifies rounding where the first tokens' sums nearly cancel.
                assert!(error < 1e-4, "{version:?}, {width} wide, heads of {head_size}, {isa}: {error:e}");
            }
        }
    }
}

#[test]
fn quantized_rwkv_is_as_close_as_8_bit_activations_allow() {
    let tokens = Rng::new(2).tokens(24, 256);
    for version in Version::ALL {
        for dtype in [DType::Q4_0, DType::Q4_1, DType::Q5_0, DType::Q5_1, DType::Q8_0] {
            let reference = RwkvSpec { dtype, ..RwkvSpec::new(version) }.build();
            let (actual, exact) = (run(&open(reference.file()), &tokens), reference.run(&tokens));
            let allowed = mean_kl(&exact.logits, &reference.with_8_bit_activations().run(&tokens).logits);
            let ours = mean_kl(&exact.logits, &actual.logits);
            assert!(ours < 1.5 * allowed, "{version:?} {dtype}: {ours:e} against {allowed:e}");
        }
    }
}

#[test]
fn llama_variants_match() {
    let base = LlamaSpec::default();
    let llama3 = RopeScaling::Llama3 { factor: 8.0, low: 1.0, high: 4.0, original_context: 32 };
    let specs = [
        base,
        LlamaSpec { tied: true, kv_heads: 1, dtype: DType::BF16, shards: 3, rope_base: 5e5, ..base },
        LlamaSpec {
            kv_heads: 4,
            head_size: 42,
            attention_bias: true,
            mlp_bias: true,
            dtype: DType::F16,
            ..base
        },
        LlamaSpec { width: 50, hidden: 37, heads: 6, head_size: 6, rope_scaling: Some(llama3), ..base },
        LlamaSpec { head_size: 128, rope_scaling: Some(RopeScaling::Linear(4.0)), ..base },
    ];
    let tokens = Rng::new(3).tokens(131, 258);
    for spec in specs {
        let reference = spec.build();
        let (folder, expected) = (reference.folder(), reference.run(&tokens));
        for (exact_cache, limit) in [(true, 2e-5), (false, 2e-3)] {
            let model = Model::open(&folder, &LoadOptions::default().exact_cache(exact_cache)).unwrap();
            let error = worst_error(&expected, &run(&model, &tokens));
            assert!(error < limit, "{spec:?}, exact cache {exact_cache}: {error:e}");
        }
    }
}

#[test]
fn a_flat_state_continues_where_it_left_off() {
    let tokens = Rng::new(4).tokens(12, 256);
    for version in Version::ALL {
        let reference = RwkvSpec { width: 72, head_size: 24, ..RwkvSpec::new(version) }.build();
        let model = open(reference.file());
        let (mut state, mut flat) = (model.new_state().unwrap(), reference.run(&tokens[..7]).state);
        state.import_flat(&flat).unwrap();
        let logits = Runner::new(&model, 1).eval(&mut state, &tokens[7..]).unwrap().to_vec();
        assert!(relative_error(reference.run(&tokens).last(), &logits) < 2e-5, "{version:?}");

        state.reset();
        state.export_flat(&mut flat).unwrap();
        assert_eq!(flat, reference.initial_state());
        assert!(state.import_flat(&flat[1..]).unwrap_err().to_string().contains(&flat.len().to_string()));
    }
}

#[test]
fn hidden_states_are_what_the_head_reads() {
    let reference = RwkvSpec::new(Version::V7).build();
    let (model, tokens) = (open(reference.file()), [5, 6, 7]);
    let [mut all, mut last] = [(); 2].map(|()| model.new_state().unwrap());
    let mut runner = Runner::new(&model, 1);
    let segments = &mut [
        Segment::new(&mut all, &tokens, Output::AllHidden),
        Segment::new(&mut last, &tokens, Output::LastHidden),
    ];
    let outputs = runner.forward(segments).unwrap();
    assert_eq!(outputs.get(1), &outputs.get(0)[2 * 64..]);
    for (hidden, expected) in outputs.get(0).chunks(64).zip(reference.run(&tokens).logits) {
        let rows = reference.tensors["head.weight"].values.chunks(64);
        let logits: Vec<f32> = rows.map(|row| row.iter().zip(hidden).map(|(w, x)| w * x).sum()).collect();
        assert!(relative_error(&expected, &logits) < 2e-5);
    }
}

#[test]
fn activations_beyond_the_range_of_f16_stay_right() {
    for dtype in [DType::F16, DType::Q8_0] {
        let mut reference = RwkvSpec { dtype, ..RwkvSpec::new(Version::V4) }.build();
        for (_, tensor) in reference.tensors.iter_mut().filter(|(name, _)| name.ends_with("ffn.key.weight")) {
            let values: Vec<f32> = tensor.values.iter().map(|value| value * 3000.0).collect();
            *tensor = Tensor::new(&tensor.shape, dtype, &values);
        }
        let tokens = Rng::new(5).tokens(8, 256);
        let kl = mean_kl(&reference.run(&tokens).logits, &run(&open(reference.file()), &tokens).logits);
        assert!(kl < 2e-3, "{dtype}: {kl:e}");
    }
}
