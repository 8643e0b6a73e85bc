//! A network that no family has, whose layers alternate between RWKV-7 and attention. Nothing outside
//! this file knows of it, so what works for it works for any list of layers.

use std::{ops::ControlFlow, path::Path};

use redpoll_formats::{Checkpoint, LayerConfig, Rope, Tensors};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Version};

use super::{Blueprint, LayerPlan};
use crate::{
    CacheOptions, GenerateOptions, LoadOptions, Model, Output, Request, Runner, Scheduler, Segment, State,
};

const LAYERS: usize = 4;

fn llama_spec() -> LlamaSpec {
    LlamaSpec { layers: LAYERS, ..LlamaSpec::default() }
}

/// Makes an attention layer of each of an RWKV's layers that has a Llama's tensors.
pub(super) fn with_attention_layers(mut blueprint: Blueprint, tensors: &Tensors) -> Blueprint {
    let LlamaSpec { heads, kv_heads, head_size, hidden, .. } = llama_spec();
    for (index, layer) in blueprint.layers.iter_mut().enumerate() {
        if matches!(layer, LayerPlan::Rwkv(_))
            && tensors.contains_key(&format!("model.layers.{index}.input_layernorm.weight"))
        {
            let config = LayerConfig::plain(heads, kv_heads, head_size, hidden);
            *layer = LayerPlan::Decoder { config, norm_eps: 1e-5 };
            blueprint.ropes =
                vec![Rope { size: head_size, base: 1e4, divisors: None, magnitude: 1.0, stretch: None }];
        }
    }
    blueprint
}

fn alternating() -> Model {
    let file = RwkvSpec { layers: LAYERS, ..RwkvSpec::new(Version::V7) }.build().file();
    let folder = llama_spec().build().folder();
    let mut checkpoint = Checkpoint::open(file.as_ref()).unwrap();
    let llama = Checkpoint::open(folder.as_ref()).unwrap();
    for layer in (1..LAYERS).step_by(2) {
        checkpoint.tensors.retain(|name, _| !name.starts_with(&format!("blocks.{layer}.")));
        let taken =
            llama.tensors.iter().filter(|(name, _)| name.starts_with(&format!("model.layers.{layer}.")));
        checkpoint.tensors.extend(taken.map(|(name, tensor)| (name.clone(), tensor.clone())));
    }
    Model::from_checkpoint(checkpoint, Path::new("alternating"), &LoadOptions::default()).unwrap()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The last logits, from a new state and one token at a time.
fn alone(model: &Model, tokens: &[u32]) -> Vec<u32> {
    let mut runner = Runner::new(model, 1);
    let mut state = model.new_state().unwrap();
    let mut logits = Vec::new();
    for &token in tokens {
        logits = bits(runner.eval(&mut state, &[token]).unwrap());
    }
    logits
}

#[test]
fn its_state_has_slots_of_both_kinds() {
    let model = alternating();
    let is_fixed: Vec<_> = model.0.network.state_shape.iter().map(|slot| slot.fixed().is_some()).collect();
    assert_eq!(is_fixed, [true, false, true, false]);
    assert!(!model.rewinds() && model.info().flat_state_len.is_none());
    let mut state = model.new_state().unwrap();
    assert_eq!(state.bytes(), model.state_bytes(0));
    Runner::new(&model, 1).eval(&mut state, &[7; 65]).unwrap();
    assert!(state.bytes() == model.state_bytes(65) && state.bytes() > model.state_bytes(64));
    assert_eq!(state.pages().map(|(_, bytes)| bytes).sum::<usize>(), state.bytes());
    assert_eq!(state.earliest(), 65);
}

#[test]
fn forks_and_a_saved_state_go_on_in_one_batch() {
    let model = alternating();
    let mut rng = Rng::new(1);
    let start = rng.tokens(70, 256);
    let endings = [1, 300, 9].map(|len| rng.tokens(len, 256));
    let mut runner = Runner::new(&model, 3);
    let mut state = model.new_state().unwrap();
    runner.eval(&mut state, &start).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    state.save(&path).unwrap();

    let mut states = [state.clone(), State::load(&model, &path).unwrap(), state];
    let segments = states
        .iter_mut()
        .zip(&endings)
        .map(|(state, tokens)| Segment::new(state, tokens, Output::LastLogits));
    let outputs = runner.forward(&mut segments.collect::<Vec<_>>()).unwrap();
    for (index, ending) in endings.iter().enumerate() {
        assert!(bits(outputs.get(index)) == alone(&model, &[&start[..], ending].concat()), "ending {index}");
    }
}

#[test]
fn the_prefix_cache_serves_it_from_memory_and_from_a_folder() {
    let model = alternating();
    let options = GenerateOptions::default().max_tokens(4).temperature(0.0);
    let folder = tempfile::tempdir().unwrap();
    let cached = || Scheduler::new(&model, 1).cache(&CacheOptions::default().folder(folder.path())).unwrap();
    let complete = |scheduler: &mut Scheduler, text: &str| {
        let request = Request::new(&model, text, &options).unwrap();
        let reply = scheduler.run(request, |_| ControlFlow::Continue(())).unwrap();
        assert_eq!(reply.tokens, model.generate(text, &options).unwrap().tokens);
        reply.cached_tokens
    };
    let text = "A finch of the north. ".repeat(15);
    let mut scheduler = cached();
    assert_eq!(complete(&mut scheduler, &text), 0);
    assert!(complete(&mut scheduler, &text) >= 256);
    drop(scheduler);
    assert!(complete(&mut cached(), &text) >= 256);
}
