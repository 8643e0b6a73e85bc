//! `redpoll bench` and the choice of kernels. No test here depends on how long anything takes.

use redpoll_testkit::LlamaSpec;

use crate::support::{Finish, redpoll, rwkv};

#[test]
fn bench_needs_no_tokenizer_and_reports_what_it_ran() {
    let model = rwkv(300);
    let args = ["--prompt=9", "--generate=3", "--batch=5", "--threads=2", "--json"];
    let report = redpoll("bench", model.path(), &args).env("REDPOLL_ISA", "portable").json("");
    assert_eq!(
        (&report["kernels"], &report["batch"], &report["threads"]),
        (&"portable".into(), &5.into(), &2.into())
    );
    assert!(["prefill_tok_s", "decode_tok_s"].iter().all(|key| report[key].as_f64().unwrap() > 0.0));
    // Random weights make about half of the pre-activations negative.
    assert!((0.4..0.6).contains(&report["ffn_zero_share"].as_f64().unwrap()), "{report}");
}

#[test]
fn bench_refuses_unknown_kernels_and_more_tokens_than_fit() {
    let model = LlamaSpec { context: 16, ..LlamaSpec::default() }.build().folder();
    redpoll("bench", model.path(), &[])
        .env("REDPOLL_ISA", "mmx")
        .fails("", &["REDPOLL_ISA", "mmx", "portable"]);
    redpoll("bench", model.path(), &["--prompt=17"]).fails("", &["17", "16"]);
}

#[test]
fn a_random_model_has_the_released_shape() {
    let args = ["--quant=Q8_0", "--prompt=1", "--generate=1", "--repeat=1", "--json"];
    let report = redpoll("bench", "random:rwkv7-0.1b", &args).json("");
    let bytes = 1e9 * report["decode_gb_s"].as_f64().unwrap() / report["decode_tok_s"].as_f64().unwrap();
    // Twelve squares in each of 12 layers and the head, at 34 bytes for 32, and the low ranks in F16.
    let expected = (12 * 12 * 768 + 65_536) * 768 / 32 * 34 + (12 * 288 - 32) * 2 * 768 * 2;
    assert_eq!(bytes.round(), f64::from(expected));
    assert!((0.3..0.7).contains(&report["ffn_zero_share"].as_f64().unwrap()), "{report}");
    redpoll("bench", "random:rwkv9", &[]).fails("", &["rwkv9", "rwkv7-7.2b"]);
}
