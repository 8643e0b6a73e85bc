//! Guessing changes no result, whether the guesses are right, wrong or partly right.

use std::fs;

use redpoll::{
    Completion, Conversation, Engine, EngineOptions, ErrorKind, FinishReason, GenerateOptions, LoadOptions,
    Message, Model, Request, Runner, StreamEvent,
};
use redpoll_testkit::{LlamaSpec, Recorded, Rng, RwkvSpec, Version};
use serde_json::{Map, json};

use crate::{
    support::open,
    text_support::{assert_same, letters, models, saying},
};

fn options() -> EngineOptions {
    EngineOptions::default().load(LoadOptions::default().threads(2))
}

/// A sampler over so few tokens that earlier text often, but not always, tells the next.
fn random_options(model: &Model, rng: &mut Rng) -> GenerateOptions {
    let allowed = 2 + rng.below(3) as u32;
    let a = letter_a(model);
    let others = (0..model.info().vocab_size as u32).filter(|id| !(a..a + allowed).contains(id));
    let options =
        GenerateOptions::default().max_tokens(1 + rng.below(70)).seed(rng.below(99) as u64).logprobs(2);
    let options = others.fold(options, GenerateOptions::ban);
    match rng.below(4) {
        0 => options.temperature(0.0),
        1 => options.temperature(0.3).top_p(0.9).stop("abba"),
        2 => options.temperature(0.0).frequency_penalty(0.2).repeat_penalty(1.3).repeat_window(5),
        _ => options.temperature(1.0).top_p(1.0).logit_bias(a, 3.0),
    }
}

/// Runs random requests in small batches, each twice so that the second starts from a cached state that
/// guesses went into. Returns the guesses made and kept.
fn assert_changes_nothing(model: &Model, engine: &Engine, seed: u64) -> (u64, u64) {
    let mut rng = Rng::new(seed);
    for _ in 0..3 {
        let mut jobs = Vec::new();
        for _ in 0..1 + rng.below(3) {
            let len = 1 + rng.below(60);
            let prompt: Vec<u32> = rng.tokens(len, 2).iter().map(|token| token + letter_a(model)).collect();
            jobs.push((prompt, random_options(model, &mut rng)));
        }
        for _ in 0..2 {
            let requests =
                jobs.iter().map(|(prompt, options)| Request::new(model, prompt.clone(), options).unwrap());
            for (stream, (prompt, options)) in engine.submit_all(requests).iter().zip(&mut jobs) {
                let guessed = stream.finish().unwrap();
                let plain = model.generate(prompt.clone(), options).unwrap();
                assert_same(&guessed, &plain);
                assert_eq!(guessed.finish_reason, plain.finish_reason);
                prompt.extend(guessed.tokens);
            }
        }
    }
    (engine.stats().guesses_made, engine.stats().guesses_kept)
}

fn letter_a(model: &Model) -> u32 {
    model.tokenizer().unwrap().encode("a").unwrap()[0]
}

/// A recorded model, with a character for each of its 48 tokens.
fn recorded(name: &'static str) -> Model {
    let folder = Recorded::named(name).folder();
    let vocab: Map<_, _> = ('O'..='~').zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "pre_tokenizer": bytes, "decoder": bytes});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let model = open(&folder);
    // Before the folder goes.
    model.tokenizer().unwrap();
    model
}

#[test]
fn guesses_from_earlier_text_change_nothing_for_any_kind_of_layer() {
    let rwkv = Version::ALL.map(|version| open(RwkvSpec::new(version).build().file()));
    let decoders = Recorded::DECODERS.map(recorded);
    for (seed, model) in (0..).zip(rwkv.iter().chain(&decoders)) {
        let (made, kept) = assert_changes_nothing(model, &Engine::new(&options()).unwrap(), seed);
        assert!(0 < kept && kept < made, "{model:?} kept {kept} of {made}");
    }
}

#[test]
fn a_draft_changes_nothing_whether_it_is_right_or_wrong() {
    let [llama, other_llama] = [1, 2].map(|seed| LlamaSpec { seed, ..LlamaSpec::default() }.build().folder());
    let [rwkv, other_rwkv] =
        [1, 2].map(|seed| RwkvSpec { seed, ..RwkvSpec::new(Version::V7) }.build().file());
    for [main, other] in [[llama.path(), other_llama.path()], [&*rwkv, &*other_rwkv]] {
        let model = &open(main);
        for draft in [main, other] {
            let (made, kept) =
                assert_changes_nothing(model, &Engine::new(&options().draft(draft)).unwrap(), 7);
            assert!(0 < kept && kept <= made, "kept {kept} of {made}");
        }
        // Sampled letters do not repeat, so these guesses are the draft's, drawn with the same numbers.
        let engine = Engine::new(&options().draft(main)).unwrap();
        let reply = engine.submit(Request::new(model, "a", &letters(model, 100)).unwrap()).finish().unwrap();
        assert_same(&reply, &model.generate("a", &letters(model, 100)).unwrap());
        assert!(reply.guesses_kept > 35, "kept {} of {}", reply.guesses_kept, reply.guesses_made);
    }
}

#[test]
fn a_cancelled_reply_is_a_start_of_the_whole_and_leaves_a_sound_state() {
    for model in &models() {
        let engine = Engine::new(&options()).unwrap();
        let mut rng = Rng::new(1);
        for _ in 0..6 {
            let options = random_options(model, &mut rng).max_tokens(200);
            let mut chat = Conversation::raw(model, "abababab");
            let mut stream = engine.submit(chat.request(&options).unwrap());
            let tokens = stream.by_ref().filter(|event| matches!(event, StreamEvent::Token { .. }));
            if tokens.take(12).count() < 12 {
                continue;
            }
            stream.cancel();
            let mut cut = stream.finish().unwrap();
            let whole = model.generate("abababab", &options).unwrap();
            assert!(whole.logprobs.starts_with(&cut.logprobs) && cut.finish_reason != FinishReason::Length);
            chat.record(&mut cut);
            let mut runner = Runner::new(model, 1);
            let mut fresh =
                Conversation::raw(model, &format!("abababab{}", cut.text)).state(&mut runner).unwrap();
            let mut kept = chat.state(&mut runner).unwrap();
            assert_eq!(
                runner.eval(&mut kept, &[97]).unwrap().to_vec(),
                runner.eval(&mut fresh, &[97]).unwrap()
            );
        }
    }
}

#[test]
fn guesses_stop_at_the_end_of_the_context_and_under_a_schema() {
    let run = |model: &Model, prompt: redpoll::Prompt, options: &GenerateOptions| -> Completion {
        let request = Request::new(model, prompt.clone(), options).unwrap();
        let reply = Engine::new(&self::options()).unwrap().submit(request).finish().unwrap();
        assert_same(&reply, &model.generate(prompt, options).unwrap());
        assert!(reply.guesses_kept > 0);
        reply
    };
    let short = &crate::text_support::llama(40);
    let reply = run(short, "aaaaaaaaaaaa".into(), &letters(short, 99).logit_bias(97, 50.0));
    assert_eq!(reply.tokens.len(), 40 - 12 + 1);

    let [model, _] = &models();
    let text = "a finch sat on the fence and sang";
    let options =
        GenerateOptions::default().logprobs(1).seed(1).json_schema(format!(r#"{{"const": "{text}"}}"#));
    assert_eq!(run(model, Message::user(text).into(), &options).text, format!("{text:?}"));

    // Nothing here repeats, so only the schema can tell what comes next.
    let text = "abcdefghijklmnopqrstuvwxyz";
    let options =
        GenerateOptions::default().logprobs(1).seed(1).json_schema(format!(r#"{{"const": "{text}"}}"#));
    assert!(run(model, Message::user("?").into(), &options).guesses_kept >= 20);
}

#[test]
fn guessing_can_be_turned_off_and_stops_in_a_busy_batch() {
    let [model, _] = &models();
    let request = || Request::new(model, "aaaaaaaaaaaa", &letters(model, 20).logit_bias(97, 50.0)).unwrap();
    let guesses = |options: EngineOptions, count| {
        let engine = Engine::new(&options).unwrap();
        let streams = engine.submit_all(request().choices(count));
        streams.iter().map(|stream| stream.finish().unwrap().guesses_made).sum::<usize>()
    };
    assert!(guesses(options(), 1) > 10);
    assert_eq!((guesses(options().speculate(false), 1), guesses(options(), 8)), (0, 0));
}

#[test]
fn a_draft_with_another_vocabulary_or_too_large_is_refused_by_name() {
    let draft = LlamaSpec::default().build().folder();
    let name = draft.path().to_str().unwrap();
    let error = Engine::new(&options().draft(name)).unwrap().add(&saying(&["hi"])).unwrap_err();
    assert!(error.to_string().contains(&format!("{name} has another vocabulary")), "{error}");
    let error = Engine::new(&options().draft(name).memory(1000)).unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("the draft model"),
        "{error}"
    );
}
