//! The scheduler: batching, guidance, log-probabilities and the cache.

use std::ops::ControlFlow;

use redpoll::{
    CacheOptions, DType, ErrorKind, Event, FinishReason, GenerateOptions, Message, Model, Request, Runner,
    Scheduler,
};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Tensor, Version, argmax};

use crate::{
    allocations::allocated_by,
    support::open,
    text_support::{assert_same, complete, finish_all, letters, llama, models},
};

fn cached(model: &Model) -> Scheduler {
    Scheduler::new(model, 1).cache(&CacheOptions::default()).unwrap()
}

#[test]
fn guided_tokens_and_log_probabilities_match_the_f64_reference() {
    let reference = RwkvSpec::new(Version::V6).build();
    let model = open(reference.file());
    for (scale, lens) in [(1.0, [5, 3]), (2.5, [1, 1]), (2.5, [3, 300]), (-0.5, [270, 1])] {
        let mut prompts = lens.map(|len| Rng::new(len as u64).tokens(len, 256));
        prompts[1][0] ^= 1;
        let options = GenerateOptions::default().temperature(0.0).max_tokens(4).logprobs(3);
        let result =
            model.generate(prompts[0].clone(), &options.guidance(scale, prompts[1].clone())).unwrap();
        let [own, negative] = prompts.map(|prompt| {
            reference.run(&[&prompt[..], &result.tokens].concat()).logits.split_off(prompt.len() - 1)
        });
        assert_eq!((result.tokens.len(), result.logprobs.len()), (4, 4));
        for (step, (&token, logprobs)) in result.tokens.iter().zip(&result.logprobs).enumerate() {
            let mixed: Vec<_> =
                own[step].iter().zip(&negative[step]).map(|(a, b)| scale * a + (1.0 - scale) * b).collect();
            let log_sum = mixed.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let mut ranked: Vec<_> = (0..).zip(mixed.iter().map(|logit| logit - log_sum)).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            assert_eq!((token, logprobs.top.len(), logprobs.top[0].1), (argmax(&mixed), 3, logprobs.chosen));
            for (actual, expected) in logprobs.top.iter().zip(ranked) {
                assert!(
                    actual.0 == expected.0 && (actual.1 - expected.1).abs() < 1e-3,
                    "{actual:?} {expected:?}"
                );
            }
        }
    }
}

#[test]
fn a_guidance_scale_of_one_changes_nothing() {
    for model in models() {
        let plain = model.generate("abc", &letters(&model, 8)).unwrap();
        assert_same(&plain, &model.generate("abc", &letters(&model, 8).guidance(1.0, "xyz")).unwrap());
    }
}

#[test]
fn rwkv_cuts_before_the_temperature_and_llama_after() {
    // Near-infinite heat makes all tokens alike, so a cut that follows it keeps more than the first.
    for (model, cuts_first) in models().into_iter().zip([true, false]) {
        let options = letters(&model, 20).top_k(0).logit_bias(97, 30.0).temperature(1000.0).top_p(0.5);
        assert_eq!(model.generate("abc", &options).unwrap().text == "a".repeat(20), cuts_first);
    }
}

#[test]
fn requests_that_run_together_match_their_runs_alone() {
    for model in models() {
        let edges = [1, 2, 63, 64, 65, 255, 256, 257, 600];
        // More prompts than a step has rows for.
        let lens = edges.into_iter().chain([3; 70]);
        let cases: Vec<_> = (0..)
            .zip(lens)
            .map(|(index, len)| {
                let options = letters(&model, 2 + index % 5).seed(index as u64);
                let negative = Rng::new(99).tokens(1 + 31 * index % 90, 256);
                (
                    Rng::new(index as u64).tokens(len, 256),
                    if index % 3 == 0 { options.guidance(1.5, negative) } else { options },
                )
            })
            .collect();
        let mut alone = Scheduler::new(&model, 1);
        let expected: Vec<_> =
            cases.iter().map(|(prompt, options)| complete(&mut alone, prompt.clone(), options)).collect();
        for mut scheduler in [Scheduler::new(&model, 2).max_batch(100), cached(&model).max_batch(3)] {
            for (prompt, options) in &cases {
                scheduler.submit(Request::new(&model, prompt.clone(), options).unwrap());
            }
            let results = finish_all(&mut scheduler);
            assert_eq!(results.len(), expected.len());
            results
                .into_values()
                .zip(&expected)
                .for_each(|(result, expected)| assert_same(&result.unwrap(), expected));
        }
    }
}

#[test]
fn nothing_leaks_from_an_earlier_or_cancelled_request() {
    for model in models() {
        let (options, b) = (letters(&model, 8), "the second prompt");
        let fresh = model.generate(b, &options).unwrap();
        for (mut scheduler, hit) in [(Scheduler::new(&model, 1), 0), (cached(&model), b.len() - 1)] {
            let mut count = 0;
            let dropped = scheduler.run(Request::new(&model, b, &options).unwrap(), |event| {
                count += usize::from(matches!(event, Event::Token(_)));
                if count == 3 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            assert_eq!(dropped.unwrap().tokens, fresh.tokens[..3]);
            for _ in 0..2 {
                let again = complete(&mut scheduler, b, &options);
                assert_same(&again, &fresh);
                assert_eq!(again.cached_tokens, hit);
                complete(&mut scheduler, "the first prompt", &options);
            }
        }
    }
}

#[test]
fn a_short_request_streams_while_a_long_prompt_is_read() {
    let [model, _] = models();
    let mut scheduler = Scheduler::new(&model, 1);
    let long = scheduler.submit(Request::new(&model, vec![7; 10_000], &letters(&model, 1)).unwrap());
    scheduler.step(|_, _| {});
    let short = scheduler.submit(Request::new(&model, "short", &letters(&model, 10)).unwrap());
    let mut read = Vec::new();
    for _ in 0..10 {
        let mut tokens = 0;
        scheduler.step(|id, event| match event {
            Event::Token(_) if id == short => tokens += 1,
            Event::Reading { done, total: 10_000, .. } => read.push(done),
            _ => {}
        });
        assert_eq!(tokens, 1);
    }
    assert!(read.len() == 10 && read.windows(2).all(|pair| pair[1] - pair[0] == 64), "{read:?}");
    scheduler.cancel(long);
    assert_eq!(finish_all(&mut scheduler)[&long].as_ref().unwrap().finish_reason, FinishReason::Cancelled);
}

#[test]
fn failures_and_cancellations_affect_no_other_request() {
    let mut damaged = RwkvSpec::new(Version::V7).build();
    let embedding = damaged.tensors.get_mut("emb.weight").unwrap();
    embedding.values[usize::from(b'!') * 64] = f32::NAN;
    *embedding = Tensor::new(&embedding.shape, DType::F32, &embedding.values);
    let (model, other) = (open(damaged.file()), llama(64));
    let options = letters(&model, 5);

    let mut scheduler = Scheduler::new(&model, 1).max_batch(2);
    let [nan, good, foreign, withdrawn] =
        [(&model, "bad!"), (&model, "good"), (&other, "x"), (&model, "never")]
            .map(|(model, prompt)| scheduler.submit(Request::new(model, prompt, &options).unwrap()));
    scheduler.cancel(withdrawn);
    let results = finish_all(&mut scheduler);
    assert!(results[&nan].as_ref().unwrap_err().to_string().contains("NaN"));
    assert!(results[&foreign].as_ref().unwrap_err().to_string().contains("another model"));
    assert_eq!(results[&withdrawn].as_ref().unwrap().finish_reason, FinishReason::Cancelled);
    assert_same(results[&good].as_ref().unwrap(), &model.generate("good", &options).unwrap());
}

#[test]
fn the_end_of_a_context_is_a_length_and_past_it_an_error() {
    let model = llama(64);
    let options = letters(&model, 100);
    for (prompt, negative, tokens) in [(60, 1, 5), (64, 1, 1), (1, 62, 3)] {
        let result =
            model.generate(vec![1; prompt], &options.clone().guidance(2.0, vec![2; negative])).unwrap();
        assert_eq!((result.tokens.len(), result.finish_reason), (tokens, FinishReason::Length));
    }
    let error = model.generate(vec![1; 65], &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContextFull);
    assert!(["65", "64"].iter().all(|number| error.to_string().contains(number)), "{error}");
    assert!(
        [vec![], vec![258]].into_iter().all(|tokens: Vec<u32>| model.generate(tokens, &options).is_err())
    );
}

#[test]
fn a_follow_up_reads_only_the_last_reply_and_the_new_turn() {
    for model in models() {
        // With thinking off, RWKV's prompt has tags that the history will lack, as it would lack reasoning.
        let (mut scheduler, options) = (cached(&model), letters(&model, 10).thinking(false));
        let (mut messages, mut previous) = (vec![Message::system("Be brief. ".repeat(30))], 0);
        for turn in ["one", "two", "three"] {
            messages.push(Message::user(turn));
            let reply = complete(&mut scheduler, messages.clone(), &options);
            assert_same(&reply, &model.generate(messages.clone(), &options).unwrap());
            assert!(reply.cached_tokens + "Assistant: <think></think".len() >= previous, "{reply:?}");
            previous = reply.prompt_tokens;
            messages.push(Message::assistant(reply.text));
        }
        let other = complete(&mut scheduler, vec![messages[0].clone(), Message::user("new")], &options);
        assert!(other.cached_tokens >= 300 && scheduler.cache_bytes() > 0);
    }
}

#[test]
fn a_cache_folder_serves_long_text_after_a_restart() {
    for (model, shared) in models().into_iter().zip([1024, 1100]) {
        let folder = tempfile::tempdir().unwrap();
        let restart =
            || Scheduler::new(&model, 1).cache(&CacheOptions::default().folder(folder.path())).unwrap();
        let (mut prompt, options) = (Rng::new(1).tokens(1200, 256), letters(&model, 3));
        let first = complete(&mut restart(), prompt.clone(), &options);
        let again = complete(&mut restart(), prompt.clone(), &options);
        assert_same(&first, &again);
        prompt[1100] ^= 1;
        let edited = complete(&mut restart(), prompt, &options);
        assert_eq!([first, again, edited].map(|result| result.cached_tokens), [0, 1199, shared]);
    }
}

#[test]
fn retokenized_text_never_takes_a_wrong_state_from_the_cache() {
    let model = open(RwkvSpec { vocab: 65_536, width: 16, ..RwkvSpec::new(Version::V7) }.build().file());
    let (mut scheduler, options) =
        (cached(&model), GenerateOptions::default().max_tokens(1).seed(1).logprobs(2));
    complete(&mut scheduler, "好。", &options);
    let longer = complete(&mut scheduler, "好。\n\nUser:", &options);
    assert_same(&longer, &model.generate("好。\n\nUser:", &options).unwrap());
    assert_eq!(longer.cached_tokens, 1);
}

#[test]
fn steady_generation_allocates_nothing() {
    let folder = LlamaSpec::default().build().folder();
    for model in [open(RwkvSpec::new(Version::V7).build().file()), open(&folder)] {
        let ends = model.tokenizer().unwrap().eos().iter().copied();
        let plain = ends.fold(GenerateOptions::default(), GenerateOptions::ban).seed(1).stop("never this");
        let filtered = plain.clone().temperature(1.5).top_k(200).top_p(0.99).min_p(0.001).typical_p(0.95);
        let penalised =
            filtered.repeat_penalty(1.1).presence_penalty(0.5).frequency_penalty(0.5).guidance(1.5, "b");
        let mut scheduler = cached(&model);
        scheduler.submit(Request::new(&model, Message::user("a"), &plain).unwrap());
        scheduler.submit(Request::new(&model, "a", &penalised).unwrap());
        let mut tokens = 0;
        let mut steps = |count| {
            (0..count).for_each(|_| {
                scheduler.step(|_, event| tokens += usize::from(matches!(event, Event::Token(_))))
            })
        };
        assert!(allocated_by(|| steps(4)) > 0);
        // A Llama's next page is due at 64 tokens.
        assert_eq!(allocated_by(|| steps(35)), 0, "{model:?}");
        assert!(tokens >= 70);
    }
}

#[test]
fn logits_need_no_tokenizer() {
    let model = open(RwkvSpec { vocab: 300, ..RwkvSpec::new(Version::V7) }.build().file());
    assert!(Runner::new(&model, 1).eval(&mut model.new_state().unwrap(), &[299]).is_ok());
    assert!(model.generate("a", &GenerateOptions::default()).unwrap_err().to_string().contains("tokenizer"));
}
