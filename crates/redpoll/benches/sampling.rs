//! What generating a token costs beyond the model's step, on 65,536 logits:
//! `cargo bench -p redpoll --bench sampling`.

use std::time::Instant;

use redpoll::{DType, GenerateOptions, LoadOptions, Model, Request, Result, Scheduler};
use redpoll_testkit::{Rng, RwkvSpec, Tensor, Version};

const VOCAB: usize = 65_536;
const WIDTH: usize = 16;
const TOKENS: usize = 500;

fn main() -> Result<()> {
    let base = || GenerateOptions::default().max_tokens(2 * TOKENS).ban(0).seed(1);
    let settings = [
        ("greedy", base().temperature(0.0)),
        ("top-p 0.28, top-k 32", base()),
        (
            "top-p 0.9, penalties",
            base().temperature(0.96).top_p(0.9).top_k(0).presence_penalty(1.0).frequency_penalty(0.09),
        ),
        ("no filter", base().top_p(1.0).top_k(0)),
        ("top-p 0.28, top-k 32, 5 log-probabilities", base().logprobs(5)),
    ];
    // The logits are normal. With a deviation of 4, some hundreds of tokens make up 90%; with 2, a quarter of all.
    for deviation in [4.0, 2.0] {
        let mut weights =
            RwkvSpec { vocab: VOCAB, width: WIDTH, layers: 1, ..RwkvSpec::new(Version::V7) }.build();
        let head = Rng::new(1).normals(VOCAB * WIDTH, deviation / (WIDTH as f32).sqrt());
        weights.tensors.insert("head.weight".into(), Tensor::new(&[VOCAB, WIDTH], DType::F32, &head));
        let model = Model::open(weights.file(), &LoadOptions::default())?;
        for (name, options) in &settings {
            let (mut scheduler, mut state) = (Scheduler::new(&model, 1), model.new_state()?);
            scheduler.submit(Request::new(&model, "a", options)?);
            let mut extra = Vec::new();
            for _ in 0..TOKENS {
                let start = Instant::now();
                scheduler.runner().eval(&mut state, &[1])?;
                let bare = start.elapsed();
                scheduler.step(|_, _| {});
                extra.push(start.elapsed().saturating_sub(2 * bare));
            }
            extra.sort();
            println!("deviation {deviation}, {name}: {} µs", extra[TOKENS / 2].as_micros());
        }
    }
    Ok(())
}
