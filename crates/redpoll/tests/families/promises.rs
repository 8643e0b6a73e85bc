//! For every family, a sequence's logits are the same bits however they are reached.

use std::ops::ControlFlow;

use redpoll::{
    CacheOptions, DType, GenerateOptions, LoadOptions, Model, Output, Request, Runner, Scheduler, Segment,
    State,
};
use redpoll_testkit::{Recorded, Rng};

use crate::bits;

const VOCAB: usize = 48;

/// Each family in floats, and with the matrices that allow it in Q8_0.
fn models() -> impl Iterator<Item = (String, Model)> {
    Recorded::DECODERS.into_iter().flat_map(|name| {
        let folder = Recorded::named(name).folder();
        [None, Some(DType::Q8_0)].map(|quant| {
            (
                format!("{name} in {quant:?}"),
                Model::open(&folder, &LoadOptions::default().quant(quant)).unwrap(),
            )
        })
    })
}

/// The logits after each token, one token at a time on one thread.
fn alone(model: &Model, tokens: &[u32]) -> Vec<u32> {
    let mut runner = Runner::new(model, 1);
    let mut state = model.new_state().unwrap();
    tokens.iter().flat_map(|&token| bits(runner.eval(&mut state, &[token]).unwrap())).collect()
}

fn all_logits(runner: &mut Runner, state: &mut State, tokens: &[u32]) -> Vec<u32> {
    bits(runner.forward(&mut [Segment::new(state, tokens, Output::AllLogits)]).unwrap().get(0))
}

#[test]
fn threads_and_chunks_change_nothing() {
    let tokens = Rng::new(1).tokens(280, VOCAB);
    for (name, model) in models() {
        let expected = alone(&model, &tokens);
        for (threads, chunk) in [(2, 3), (1, 63), (3, 65), (2, 280)] {
            let mut runner = Runner::new(&model, threads);
            let mut state = model.new_state().unwrap();
            let actual: Vec<_> =
                tokens.chunks(chunk).flat_map(|tokens| all_logits(&mut runner, &mut state, tokens)).collect();
            assert!(actual == expected, "{name}: {threads} threads, chunks of {chunk}");
        }
    }
}

#[test]
fn neighbours_in_a_batch_change_nothing() {
    let mut rng = Rng::new(2);
    let prompts = [2, 3, 90, 2, 170, 21].map(|len| rng.tokens(len, VOCAB));
    for (name, model) in models() {
        let mut runner = Runner::new(&model, 2);
        let mut states: Vec<_> = prompts.iter().map(|_| model.new_state().unwrap()).collect();
        let mut actual = vec![Vec::new(); prompts.len()];
        // All but the last token of each in one call, and then the last ones.
        for is_last in [false, true] {
            let segments = states.iter_mut().zip(&prompts).map(|(state, tokens)| {
                let (start, last) = tokens.split_at(tokens.len() - 1);
                Segment::new(state, if is_last { last } else { start }, Output::AllLogits)
            });
            let outputs = runner.forward(&mut segments.collect::<Vec<_>>()).unwrap();
            actual.iter_mut().enumerate().for_each(|(index, actual)| actual.extend(bits(outputs.get(index))));
        }
        for (index, tokens) in prompts.iter().enumerate() {
            assert!(actual[index] == alone(&model, tokens), "{name}: prompt {index}");
        }
    }
}

#[test]
fn forks_and_saved_states_go_on_alike() {
    let tokens = Rng::new(3).tokens(220, VOCAB);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    for (name, model) in models() {
        let mut runner = Runner::new(&model, 2);
        let expected = all_logits(&mut runner, &mut model.new_state().unwrap(), &tokens);
        // Inside the first window, and after a window has dropped its first page.
        for cut in [5, 205] {
            let mut state = model.new_state().unwrap();
            for tokens in tokens[..cut].chunks(50) {
                runner.eval(&mut state, tokens).unwrap();
            }
            state.save(&path).unwrap();
            let mut fork = state.clone();
            runner.eval(&mut fork, &[9; 80]).unwrap();
            fork.reset();
            runner.eval(&mut fork, &tokens[..cut]).unwrap();
            for (kind, mut state) in
                [("forked", state), ("loaded", State::load(&model, &path).unwrap()), ("reset", fork)]
            {
                let actual = all_logits(&mut runner, &mut state, &tokens[cut..]);
                assert!(actual == expected[cut * VOCAB..], "{name}: {kind} after {cut}");
            }
        }
    }
}

#[test]
fn the_cache_changes_nothing_and_a_follow_up_reads_only_what_is_new() {
    let tokenizer = Recorded::named("bert-mean").files["tokenizer.json"].clone();
    let tokens = Rng::new(4).tokens(260, 32);
    let edited = [&tokens[..100], &[1; 20]].concat();
    let options = GenerateOptions::default().temperature(0.0).max_tokens(3).logprobs(2);
    for mut recorded in Recorded::DECODERS.map(Recorded::named) {
        recorded.files.insert("tokenizer.json".into(), tokenizer.clone());
        let folder = recorded.folder();
        let model = Model::open(&folder, &LoadOptions::default()).unwrap();
        let mut cached = Scheduler::new(&model, 2).cache(&CacheOptions::default()).unwrap();
        for (prompt, least_cached) in
            [(&tokens[..230], 0), (&tokens[..], 229), (&edited, 0), (&tokens[..], 229)]
        {
            let request = Request::new(&model, prompt.to_vec(), &options).unwrap();
            let actual = cached.run(request, |_| ControlFlow::Continue(())).unwrap();
            let expected = model.generate(prompt.to_vec(), &options).unwrap();
            assert_eq!(
                (&actual.tokens, &actual.logprobs),
                (&expected.tokens, &expected.logprobs),
                "{}",
                recorded.name
            );
            assert!(
                actual.cached_tokens >= least_cached,
                "{}: {} were cached",
                recorded.name,
                actual.cached_tokens
            );
        }
    }
}

#[test]
fn a_state_is_refused_by_a_model_with_other_settings() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    for (name, key, value) in [
        ("mistral", "sliding_window", serde_json::json!(21)),
        ("smollm3", "no_rope_layers", serde_json::json!([1, 0, 1, 1])),
        ("gemma3", "query_pre_attn_scalar", serde_json::json!(9)),
        ("gemma3", "rope_local_base_freq", serde_json::json!(99)),
        ("qwen3-moe", "num_experts_per_tok", serde_json::json!(3)),
        ("qwen3-moe", "norm_topk_prob", serde_json::json!(false)),
    ] {
        let mut recorded = Recorded::named(name);
        let open = |recorded: &Recorded| Model::open(recorded.folder(), &LoadOptions::default()).unwrap();
        open(&recorded).new_state().unwrap().save(&path).unwrap();
        assert!(State::load(&open(&recorded), &path).is_ok(), "{name}");
        recorded.config()[key] = value;
        assert!(State::load(&open(&recorded), &path).is_err(), "{name} with another {key}");
    }
}
