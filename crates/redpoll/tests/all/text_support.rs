//! Shorthands for the suites that generate text.

use std::{collections::BTreeMap, ops::ControlFlow};

use redpoll::{
    Completion, DType, Event, GenerateOptions, Model, Prompt, Request, RequestId, Result, Scheduler,
    Tokenizer,
};
use redpoll_testkit::{LlamaSpec, Rwkv, RwkvSpec, Tensor, Version};
use tempfile::TempDir;

use crate::support::open;

/// A random RWKV-7 and a random Llama, whose tokens below 256 are bytes.
pub fn models() -> [Model; 2] {
    [open(RwkvSpec::new(Version::V7).build().file()), llama(2048)]
}

pub fn llama(context: usize) -> Model {
    let folder: TempDir = LlamaSpec { context, ..LlamaSpec::default() }.build().folder();
    let model = open(&folder);
    // Before the folder goes.
    model.tokenizer().unwrap();
    model
}

/// Exactly `tokens` sampled letters, with log-probabilities that show any change in the logits.
pub fn letters(model: &Model, tokens: usize) -> GenerateOptions {
    let others = (0..model.info().vocab_size as u32).filter(|id| !(97..=122).contains(id));
    let options =
        GenerateOptions::default().max_tokens(tokens).seed(5).temperature(1.0).top_p(0.9).logprobs(1);
    others.fold(options, GenerateOptions::ban)
}

/// An RWKV with the World vocabulary that says `script`, of distinct tokens, over and over. Its layers
/// add nothing, so each token alone decides the next.
pub fn scripted(script: &[u32]) -> Rwkv {
    const WIDTH: usize = 16;
    let spec = RwkvSpec { vocab: 65_536, width: WIDTH, layers: 1, ..RwkvSpec::new(Version::V4) };
    let mut model = spec.build();
    let (mut embedding, mut head) = (vec![0.0; spec.vocab * WIDTH], vec![0.0; spec.vocab * WIDTH]);
    embedding.iter_mut().step_by(WIDTH).for_each(|value| *value = 1.0);
    for (channel, &token) in script.iter().enumerate() {
        assert!(channel < WIDTH && !script[..channel].contains(&token), "{script:?}");
        head[token as usize * WIDTH + channel] = 10.0;
        embedding[token as usize * WIDTH..][..WIDTH].rotate_right((channel + 1) % script.len());
    }
    for (name, tensor) in &mut model.tensors {
        let is_gain = name.contains("ln") && name.ends_with("weight");
        let constant = vec![f32::from(is_gain); tensor.values.len()];
        let values = match name.as_str() {
            "emb.weight" => &embedding,
            "head.weight" => &head,
            _ => &constant,
        };
        *tensor = Tensor::new(&tensor.shape, DType::F32, values);
    }
    model
}

/// A model that says `pieces` and then ends its text.
pub fn saying(pieces: &[&str]) -> Model {
    let world = Tokenizer::open("world").unwrap();
    let script: Vec<_> = pieces.iter().flat_map(|piece| world.encode(piece).unwrap()).chain([0]).collect();
    open(scripted(&script).file())
}

pub fn go_on(_: Event<'_>) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

pub fn complete(
    scheduler: &mut Scheduler,
    prompt: impl Into<Prompt>,
    options: &GenerateOptions,
) -> Completion {
    let request = Request::new(scheduler.runner().model(), prompt, options).unwrap();
    scheduler.run(request, go_on).unwrap()
}

/// Steps until it is idle.
pub fn finish_all(scheduler: &mut Scheduler) -> BTreeMap<RequestId, Result<Completion>> {
    let mut results = BTreeMap::new();
    while !scheduler.is_idle() {
        scheduler.step(|id, event| {
            if let Event::Finished(result) = event {
                assert!(results.insert(id, result.map(|completion| *completion)).is_none());
            }
        });
    }
    results
}

#[track_caller]
pub fn assert_same(a: &Completion, b: &Completion) {
    assert!(!a.logprobs.is_empty());
    assert_eq!((&a.text, &a.tokens, &a.logprobs), (&b.text, &b.tokens, &b.logprobs));
}
