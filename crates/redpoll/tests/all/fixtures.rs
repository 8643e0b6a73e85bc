//! Models and results that other implementations made.

use std::{fs, path::Path};

use redpoll::{Runner, bench::runner_with_isa};
use redpoll_cpu::Isa;
use redpoll_testkit::{Output, Rwkv, argmax, fixtures, mean_kl, relative_error, smollm2};

use crate::support::{open, run, run_on, worst_error};

const F32_MODELS: [&str; 4] = ["4v0-660K", "5v1-730K", "5v2-730K", "7v0-834K"];

fn assert_matches_everywhere(path: &Path) {
    let (model, expected) = (open(path), Output::expected(path));
    for isa in Isa::available() {
        let error = worst_error(&expected, &run_on(&mut runner_with_isa(&model, 2, isa), &expected.tokens));
        println!("{}, {isa}: {error:.1e}", path.display());
        assert!(error < 1e-4);
    }
}

#[test]
fn f32_logits_and_states_match_rwkv_cpp() {
    let Some(fixtures) = fixtures() else { return };
    for name in F32_MODELS {
        let path = fixtures.join(format!("ggmf/tiny-rwkv-{name}-FP32.bin"));
        assert_matches_everywhere(&path);
        let bytes = fs::read(fixtures.join(format!("ggmf/expected-logits-{name}.bin"))).unwrap();
        let expected: Vec<f32> = bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
        let error = relative_error(&expected, run(&open(&path), &b"\"in".map(u32::from)).last());
        println!("{name} after three tokens: {error:.1e}");
        assert!(error < 1e-4);
    }
}

#[test]
fn pth_checkpoints_match_the_rwkv_package() {
    let Some(fixtures) = fixtures() else { return };
    for name in ["v4", "v5", "v6", "v6-tuned", "v7", "v7a"] {
        assert_matches_everywhere(&fixtures.join(format!("pth/rwkv-{name}.pth")));
    }
}

#[test]
fn quantized_v6_is_near_rwkv_cpp() {
    let Some(fixtures) = fixtures() else { return };
    let path = fixtures.join("ggmf/tiny-rwkv-6v0-3m-Q5_1.bin");
    let expected = Output::expected(&path);
    let kl = mean_kl(&expected.logits, &run(&open(&path), &expected.tokens).logits);
    println!("{kl:.2e}");
    assert!(kl < 1e-3);
}

#[test]
fn f16_files_match_their_f64_run() {
    let Some(fixtures) = fixtures() else { return };
    for name in ["4v0-660K", "7v0-834K"] {
        let path = fixtures.join(format!("ggmf/tiny-rwkv-{name}-FP16.bin"));
        let tokens = b"Half precision".map(u32::from);
        assert!(worst_error(&Rwkv::read(&path).run(&tokens), &run(&open(&path), &tokens)) < 1e-4, "{name}");
    }
}

/// Rounding makes nearby runs drift apart, so the engine cannot follow the rounding reference
/// exactly. It must be about as far from the exact run as that reference is.
#[test]
fn quantized_files_are_as_close_as_8_bit_activations_allow() {
    let Some(fixtures) = fixtures() else { return };
    // The mean KL of the f64 run with 8-bit activations from the exact one.
    let pinned = [
        ("4v0-660K-Q5_0", 5.48e-6),
        ("4v0-660K-Q5_1", 5.79e-6),
        ("5v1-730K-Q5_0", 2.55e-4),
        ("5v1-730K-Q5_1", 2.63e-4),
        ("5v2-730K-Q5_0", 2.16e-4),
        ("5v2-730K-Q5_1", 2.14e-4),
        ("6v0-3m-Q5_1", 6.93e-5),
        ("7v0-834K-Q5_0", 8.28e-8),
        ("7v0-834K-Q5_1", 9.39e-8),
    ];
    let tokens = Output::expected(fixtures.join("ggmf/tiny-rwkv-5v2-730K-FP32.bin")).tokens;
    for (name, pinned) in pinned {
        let path = fixtures.join(format!("ggmf/tiny-rwkv-{name}.bin"));
        let exact = Rwkv::read(&path).run(&tokens).logits;
        let allowed = mean_kl(&exact, &Rwkv::read(&path).with_8_bit_activations().run(&tokens).logits);
        let model = open(&path);
        for isa in Isa::available() {
            let ours = mean_kl(&exact, &run_on(&mut runner_with_isa(&model, 2, isa), &tokens).logits);
            println!("{name}, {isa}: {ours:.2e} against {allowed:.2e}");
            assert!(ours < 1.2 * allowed.min(pinned));
        }
    }
}

#[test]
fn smollm2_chooses_the_tokens_that_transformers_does() {
    let (Some(fixtures), Some(folder)) = (fixtures(), smollm2()) else { return };
    let model = open(folder);
    let cases: Vec<serde_json::Value> =
        serde_json::from_slice(&fs::read(fixtures.join("llama/smollm2-135m-greedy.json")).unwrap()).unwrap();
    for case in cases {
        let ids = |key: &str| serde_json::from_value::<Vec<u32>>(case[key].clone()).unwrap();
        let (mut runner, mut state) = (Runner::new(&model, 2), model.new_state().unwrap());
        let mut input = ids("prompt_tokens");
        for expected in ids("tokens") {
            let logits = runner.eval(&mut state, &input).unwrap();
            let best = argmax(logits);
            let is_near_tie = case["smallest_margin"].as_f64().unwrap() <= 0.02
                && logits[best as usize] - logits[expected as usize] <= 0.02;
            assert!(best == expected || is_near_tie, "{}: {best} for {expected}", case["prompt"]);
            input = vec![expected];
        }
    }
}
