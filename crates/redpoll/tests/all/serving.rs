//! What a server needs of requests: named errors, scored prompts, choices and tuned states.

use std::{ops::ControlFlow, sync::Arc};

use redpoll::{
    CacheOptions, Completion, DType, Event, FinishReason, GenerateOptions, LoadOptions, Message, Model,
    Prompt, Request, Scheduler, State, ToolCall,
};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Tensor, Version, write_safetensors};

use crate::{
    allocations::allocated_by,
    support::open,
    text_support::{assert_same, complete, finish_all, letters, llama, models},
};

fn cached(model: &Model) -> Scheduler {
    Scheduler::new(model, 1).cache(&CacheOptions::default()).unwrap()
}

/// The completions in order, and the rows that they took.
fn run_all(scheduler: &mut Scheduler, requests: Vec<Request>) -> (Vec<Completion>, usize) {
    requests.into_iter().for_each(|request| _ = scheduler.submit(request));
    let (mut results, mut rows) = (Vec::new(), 0);
    while !scheduler.is_idle() {
        scheduler.step(|id, event| {
            if let Event::Finished(result) = event {
                results.push((id, *result.unwrap()));
            }
        });
        rows += scheduler.last_step_rows();
    }
    results.sort_by_key(|(id, _)| *id);
    (results.into_iter().map(|(_, completion)| completion).collect(), rows)
}

#[test]
fn errors_name_their_field() {
    let (model, plain) = (llama(64), GenerateOptions::default);
    let foreign = llama(64).new_state().unwrap();
    for (options, field) in [
        (plain().temperature(f32::NAN), "temperature"),
        (plain().top_p(1.5), "top_p"),
        (plain().prompt_logprobs(257), "prompt_logprobs"),
        (plain().logit_bias(999, 1.0), "logit_bias"),
        (plain().stop_token(999), "stop_token"),
        (plain().thinking(true), "thinking"),
        (plain().guidance(101.0, "a"), "guidance"),
        (plain().guidance(2.0, vec![1; 65]), "negative_prompt"),
        (plain().initial_state(foreign), "initial_state"),
    ] {
        assert_eq!(Request::new(&model, "a", &options).unwrap_err().field(), Some(field));
    }
    for (prompt, field) in [
        (Prompt::Tokens(vec![999]), "prompt"),
        ("a".repeat(65).into(), "prompt"),
        (Prompt::Messages(Vec::new()), "messages"),
        (Message::user("a").with_tool_calls([ToolCall::new("1", "f", "")]).into(), "messages"),
    ] {
        assert_eq!(Request::new(&model, prompt, &plain()).unwrap_err().field(), Some(field));
    }
}

#[test]
fn prompt_log_probabilities_match_the_f64_reference() {
    let prompt = Rng::new(1).tokens(270, 256);
    let (rwkv, llama) =
        (RwkvSpec::new(Version::V7).build(), LlamaSpec { context: 270, ..LlamaSpec::default() }.build());
    let folder = llama.folder();
    let exact = Model::open(&folder, &LoadOptions::default().exact_cache(true)).unwrap();
    for (model, expected) in [(open(rwkv.file()), rwkv.run(&prompt)), (exact, llama.run(&prompt))] {
        let options = GenerateOptions::default().max_tokens(0).prompt_logprobs(2);
        let result = model.generate(prompt.clone(), &options).unwrap();
        assert_eq!((result.prompt_logprobs.len(), result.tokens.len()), (269, 0));
        for ((actual, logits), &token) in
            result.prompt_logprobs.iter().zip(&expected.logits).zip(&prompt[1..])
        {
            let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
            let mut ranked = logits.clone();
            ranked.sort_by(|a, b| b.total_cmp(a));
            let is_near = |logprob: f32, logit: f32| (logprob - (logit - log_sum)).abs() < 1e-3;
            assert!(is_near(actual.chosen, logits[token as usize]) && actual.top.len() == 2);
            for (&(id, logprob), best) in actual.top.iter().zip(ranked) {
                assert!(is_near(logprob, best) && is_near(logprob, logits[id as usize]));
            }
        }
        assert!(model.generate(vec![1], &options).unwrap().prompt_logprobs.is_empty());
    }
}

#[test]
fn prompt_log_probabilities_are_the_same_bits_however_they_are_run() {
    for model in models() {
        let (prompt, plain) = (Rng::new(2).tokens(300, 256), letters(&model, 3));
        let scored = plain.clone().prompt_logprobs(1);
        let (mut streamed, request) =
            (Vec::new(), |options| Request::new(&model, prompt.clone(), options).unwrap());
        let alone = Scheduler::new(&model, 1).run(request(&scored), |event| {
            match event {
                Event::PromptLogprobs(scores) => streamed.extend_from_slice(scores),
                Event::Token(_) => assert_eq!(streamed.len(), 299),
                _ => {}
            }
            ControlFlow::Continue(())
        });
        let alone = alone.unwrap();
        assert_eq!(streamed, alone.prompt_logprobs);

        let (mut scheduler, guided) = (cached(&model), scored.clone().guidance(2.0, vec![3; 400]));
        assert_same(&complete(&mut scheduler, prompt.clone(), &plain), &alone);
        scheduler.submit(Request::new(&model, "other", &letters(&model, 30)).unwrap());
        let (results, _) = run_all(&mut scheduler, [&plain, &guided, &scored, &scored].map(request).into());
        assert!(results[1].prompt_logprobs.is_empty());
        assert!(results[2..].iter().all(|result| result.prompt_logprobs == alone.prompt_logprobs));
        assert_same(&results[4], &alone);
    }
}

#[test]
fn scoring_never_holds_all_the_logits_of_a_prompt() {
    let [model, _] = models();
    let (mut scheduler, options) =
        (Scheduler::new(&model, 1), GenerateOptions::default().max_tokens(0).prompt_logprobs(0));
    complete(&mut scheduler, vec![1; 256], &options);
    let bytes = allocated_by(|| drop(complete(&mut scheduler, vec![1; 2000], &options)));
    // A row of logits has 1,024 bytes.
    assert!(bytes < 2000 * 200, "{bytes}");
}

#[test]
fn choices_differ_are_repeatable_and_read_the_prompt_once() {
    for model in models() {
        let (prompt, options) = (Rng::new(3).tokens(300, 256), letters(&model, 12));
        let choices =
            |seed| Request::new(&model, prompt.clone(), &options.clone().seed(seed)).unwrap().choices(4);
        let one_by_one = |seed| {
            choices(seed)
                .into_iter()
                .map(|request| run_all(&mut Scheduler::new(&model, 1), vec![request]).0.remove(0))
        };
        let alone: Vec<_> = one_by_one(5).collect();
        assert_same(&alone[0], &model.generate(prompt.clone(), &options).unwrap());
        let mut texts: Vec<_> =
            alone.iter().cloned().chain(one_by_one(6)).map(|choice| choice.text).collect();
        texts.sort();
        texts.dedup();
        assert_eq!(texts.len(), 8);

        for mut scheduler in
            [Scheduler::new(&model, 1), Scheduler::new(&model, 1).max_batch(1), cached(&model).max_batch(3)]
        {
            let (together, rows) = run_all(&mut scheduler, choices(5));
            together.iter().zip(&alone).for_each(|(together, alone)| assert_same(together, alone));
            assert_eq!(rows, 299 + 4 * 12);
        }

        // When the reader goes, the next takes over.
        let mut scheduler = Scheduler::new(&model, 1);
        let ids: Vec<_> = choices(5).into_iter().map(|request| scheduler.submit(request)).collect();
        scheduler.step(|_, _| {});
        assert_eq!((scheduler.running(), scheduler.waiting(), scheduler.last_step_rows()), (1, 3, 256));
        scheduler.cancel(ids[0]);
        let results: Vec<_> = finish_all(&mut scheduler).into_values().map(Result::unwrap).collect();
        assert_eq!(results[0].finish_reason, FinishReason::Cancelled);
        results.iter().zip(&alone).skip(1).for_each(|(result, alone)| assert_same(result, alone));
    }
}

#[test]
fn tuned_states_match_tuned_models_and_never_mix_in_the_cache() {
    for version in [Version::V6, Version::V7] {
        let (spec, folder) = (RwkvSpec::new(version), tempfile::tempdir().unwrap());
        let file = spec.build().file();
        let model = open(&file);
        let options = letters(&model, 4).guidance(1.5, "no");
        let mut cases = vec![(options.clone(), model.generate("a prompt", &options).unwrap())];
        for seed in 0..2 {
            let shape = [model.info().heads, spec.head_size, spec.head_size];
            let state = Tensor::new(&shape, DType::F32, &Rng::new(seed).normals(shape.iter().product(), 1.0));
            let names: Vec<_> =
                (0..spec.layers).map(|layer| format!("blocks.{layer}.att.time_state")).collect();
            let path = folder.path().join(format!("{seed}.st"));
            write_safetensors(&path, &names.iter().map(|name| (name, &state)).collect::<Vec<_>>());
            let tuned = Model::open(&file, &LoadOptions::default().tuned_state(&path)).unwrap();
            let state = Arc::new(State::load_tuned(&model, &path).unwrap());
            cases.push((options.clone().initial_state(state), tuned.generate("a prompt", &options).unwrap()));
            assert_ne!(cases[0].1.logprobs, cases.last().unwrap().1.logprobs);
            assert!(State::load_tuned(&llama(64), &path).is_err());
        }

        let restart = || {
            Scheduler::new(&model, 1)
                .cache(&CacheOptions::default().folder(folder.path().join("cache")))
                .unwrap()
        };
        let check = |scheduler: &mut Scheduler, hits: [usize; 3]| {
            // The tuned ones first, so that theirs would be the entries in the folder.
            let requests =
                cases.iter().rev().map(|(options, _)| Request::new(&model, "a prompt", options).unwrap());
            let results = run_all(scheduler, requests.collect()).0;
            for ((result, (_, expected)), hit) in results.iter().rev().zip(&cases).zip(hits) {
                assert_same(result, expected);
                assert_eq!(result.cached_tokens, hit);
            }
        };
        let mut scheduler = restart();
        check(&mut scheduler, [0, 0, 0]);
        check(&mut scheduler, [7, 7, 7]);
        drop(scheduler);
        check(&mut restart(), [7, 0, 0]);
    }
}
