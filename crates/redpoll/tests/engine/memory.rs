//! One limit on memory.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use redpoll::{
    Engine, EngineOptions, ErrorKind, GenerateOptions, LoadOptions, Message, Model, Prompt, Request, Stream,
    StreamEvent,
};
use redpoll_testkit::{LlamaSpec, RwkvSpec, Version};

use crate::{
    support::open,
    text_support::{assert_same, letters, models},
};

fn options() -> EngineOptions {
    EngineOptions::default().load(LoadOptions::default().threads(1))
}

fn weights(model: &Model) -> u64 {
    model.info().weight_bytes.iter().map(|(_, bytes)| bytes).sum()
}

/// A Llama whose states are far larger than its scratch memory and its replies.
fn deep_llama() -> Model {
    let spec =
        LlamaSpec { context: 2048, layers: 12, heads: 4, kv_heads: 4, head_size: 32, ..LlamaSpec::default() };
    let folder = spec.build().folder();
    let model = open(&folder);
    model.tokenizer().unwrap();
    model
}

/// An engine with `room` bytes besides the weights, and the most memory that it has counted after a step.
fn tight(model: &Model, room: usize) -> (Engine, Arc<AtomicU64>) {
    let peak = Arc::new(AtomicU64::new(0));
    let seen = peak.clone();
    let limited = options().memory(weights(model) + room as u64);
    let engine =
        Engine::new(&limited.on_step(move |stats| _ = seen.fetch_max(stats.memory_bytes, Relaxed))).unwrap();
    engine.add(model).unwrap();
    (engine, peak)
}

fn start(engine: &Engine, model: &Model, prompt: &str, tokens: usize) -> Stream {
    engine.submit(Request::new(model, prompt, &letters(model, tokens)).unwrap())
}

#[test]
fn requests_that_outgrow_the_limit_together_take_turns_and_get_the_same_text() {
    let model = &deep_llama();
    // Each starts with one page and ends with three.
    let (engine, peak) = tight(model, model.state_bytes(64 * 6));
    let streams = ["a", "b", "c"].map(|prompt| (prompt, start(&engine, model, prompt, 140)));
    let _ = streams[0].1.poll();
    assert_eq!(engine.stats().running, 3);
    for (prompt, stream) in streams {
        assert_same(&stream.finish().unwrap(), &model.generate(prompt, &letters(model, 140)).unwrap());
    }
    assert!(peak.load(Relaxed) <= engine.memory_limit());
}

#[test]
fn a_request_waits_for_memory_that_another_holds() {
    for model in &models() {
        let (engine, _) = tight(model, 8 << 20);
        let stream = start(&engine, model, "a", 5);
        let held = engine.reserve(engine.memory_limit() - engine.stats().memory_bytes).unwrap();
        assert!(engine.reserve(1).unwrap_err().is_transient());
        assert!(stream.poll().is_pending());
        assert_eq!((engine.stats().running, engine.stats().waiting), (0, 1));
        drop(held);
        assert_eq!(stream.finish().unwrap().tokens.len(), 5);
    }
}

#[test]
fn what_can_never_fit_is_refused_at_once_and_names_the_limit() {
    let model = &deep_llama();
    let (engine, _) = tight(model, model.state_bytes(200));
    let Some(redpoll::StreamEvent::Finished(Err(error))) =
        start(&engine, model, &"a".repeat(400), 1).try_next()
    else {
        panic!("it was not refused before a step");
    };
    assert!(error.kind() == ErrorKind::OutOfMemory && !error.is_transient(), "{error}");
    assert!(error.to_string().contains("the memory limit of"), "{error}");
    let outgrown = start(&engine, model, "a", 1000).finish().unwrap_err();
    assert_eq!(outgrown.kind(), ErrorKind::OutOfMemory);
    assert_eq!(start(&engine, model, "a", 3).finish().unwrap().tokens.len(), 3);
}

#[test]
fn the_cache_gives_way_to_requests_and_to_reservations() {
    let model = &deep_llama();
    let (engine, peak) = tight(model, model.state_bytes(64 * 5));
    for letter in 'a'..='l' {
        start(&engine, model, &letter.to_string(), 2).finish().unwrap();
    }
    assert!(peak.load(Relaxed) <= engine.memory_limit());
    let stats = engine.stats();
    assert!(stats.cache_bytes >= model.state_bytes(64 * 2) as u64, "{stats:?}");
    let _all = engine.reserve(stats.memory_limit - (stats.memory_bytes - stats.cache_bytes)).unwrap();
    assert_eq!(engine.stats().cache_bytes, 0);
}

#[test]
fn an_unread_reply_that_grows_without_end_fails_alone() {
    let [model, _] = &models();
    let (engine, peak) = tight(model, 2 << 20);
    let endless = engine.submit(Request::new(model, "a", &letters(model, usize::MAX).logprobs(256)).unwrap());
    // Another caller's waiting runs the steps, so nothing reads the endless reply.
    start(&engine, model, "b", 1).finish().unwrap();
    while engine.stats().running > 0 {
        let _ = start(&engine, model, "b", 20).finish();
    }
    assert!(
        matches!(endless.try_next(), Some(StreamEvent::Finished(Err(error))) if error.kind() == ErrorKind::OutOfMemory)
    );
    assert!(peak.load(Relaxed) <= engine.memory_limit());
    assert_eq!(start(&engine, model, "b", 3).finish().unwrap().tokens.len(), 3);
}

#[test]
fn steps_shrink_when_their_scratch_would_not_fit() {
    let model = &open(RwkvSpec { hidden: 16_384, ..RwkvSpec::new(Version::V7) }.build().file());
    // A full step's hidden activations alone would take 16 MiB.
    let (engine, peak) = tight(model, 6 << 20);
    let prompt = "ab".repeat(150);
    assert_same(
        &start(&engine, model, &prompt, 2).finish().unwrap(),
        &model.generate(&*prompt, &letters(model, 2)).unwrap(),
    );
    assert!(peak.load(Relaxed) <= engine.memory_limit());
}

#[test]
fn the_least_recently_used_model_is_unloaded_to_make_room() {
    let files = [1, 2, 3].map(|seed| RwkvSpec { seed, ..RwkvSpec::new(Version::V7) }.build().file());
    let size = weights(&open(&files[0]));
    let engine = Engine::new(&options().memory(size * 5 / 2)).unwrap();
    for (name, file) in ["a", "b", "c"].iter().zip(&files) {
        engine.offer(name, &**file);
    }
    let loaded = || -> String {
        engine.models().into_iter().filter_map(|(name, model)| model.map(|_| name)).collect()
    };
    for (name, expected) in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")] {
        engine.model(name).unwrap().unwrap();
        assert_eq!(loaded(), expected);
    }
    assert!(engine.model("d").unwrap().is_none());

    let error = Engine::new(&options().memory(size - 1)).unwrap().load(&files[0]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("the model needs"),
        "{error}"
    );
}

#[test]
fn a_context_can_be_shortened_and_changes_nothing_before_its_end() {
    let file = RwkvSpec::new(Version::V7).build().file();
    let short = Model::open(&file, &LoadOptions::default().context(10)).unwrap();
    let cut = short.generate("abc", &letters(&short, 50)).unwrap();
    let whole = open(&file);
    assert_same(&cut, &whole.generate("abc", &letters(&whole, 8)).unwrap());
    let error = short.generate("a".repeat(11), &GenerateOptions::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContextFull);
}

#[test]
fn a_prompt_that_is_far_too_long_is_refused_without_an_exact_count() {
    let model = deep_llama();
    let refusal = |prompt: Prompt| {
        let error = Request::new(&model, prompt, &GenerateOptions::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ContextFull);
        error.to_string()
    };
    let huge = "some words ".repeat(100_000);
    assert!(refusal(huge.as_str().into()).contains("has at least"));
    assert!(refusal(Message::user(&huge).into()).contains("has at least"));
    assert!(!refusal(huge[..20_000].into()).contains("at least"));
}
