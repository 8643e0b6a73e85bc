//! A sequence's logits are the same bits however they are computed.

use redpoll::{DType, LoadOptions, Model, Output, Runner, Segment};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Version};

use crate::support::{bits, open};

fn models() -> Vec<Model> {
    let dtypes = [DType::Q5_1, DType::F32, DType::Q8_0, DType::F16, DType::Q4_0];
    let rwkv = Version::ALL
        .into_iter()
        .zip(dtypes)
        .map(|(version, dtype)| RwkvSpec { dtype, ..RwkvSpec::new(version) });
    let mut models: Vec<_> = rwkv.map(|spec| open(spec.build().file())).collect();
    let folder = LlamaSpec { width: 256, context: 1024, ..LlamaSpec::default() }.build().folder();
    for quant in [None, Some(DType::Q4_K)] {
        models.push(Model::open(&folder, &LoadOptions::default().quant(quant)).unwrap());
    }
    models
}

/// The logits after each token, one token at a time on one thread.
fn alone(model: &Model, tokens: &[u32]) -> Vec<u32> {
    let (mut runner, mut state) = (Runner::new(model, 1), model.new_state().unwrap());
    tokens.iter().flat_map(|&token| bits(runner.eval(&mut state, &[token]).unwrap())).collect()
}

#[test]
fn threads_and_chunks_change_nothing() {
    let tokens = Rng::new(1).tokens(300, 256);
    for model in models() {
        let expected = alone(&model, &tokens);
        for (threads, chunk) in [(2, 1), (3, 2), (1, 63), (2, 64), (5, 65), (2, 257), (8, 300)] {
            let (mut runner, mut state, mut actual) =
                (Runner::new(&model, threads), model.new_state().unwrap(), Vec::new());
            for tokens in tokens.chunks(chunk) {
                let outputs =
                    runner.forward(&mut [Segment::new(&mut state, tokens, Output::AllLogits)]).unwrap();
                actual.extend(bits(outputs.get(0)));
            }
            assert!(actual == expected, "{model:?}: {threads} threads, chunks of {chunk}");
            assert_eq!(state.position(), tokens.len());
        }
    }
}

#[test]
fn neighbours_in_a_batch_change_nothing() {
    let mut rng = Rng::new(2);
    // More sequences than a step has rows, and some that straddle steps.
    let lengths = [1, 2, 63, 64, 65, 200].into_iter().chain([1; 260]);
    let prompts: Vec<_> = lengths.map(|len| rng.tokens(len + 1, 256)).collect();
    let wanted = [Output::AllLogits, Output::LastLogits, Output::Nothing, Output::AllLogits];
    for model in models() {
        let (mut runner, vocab) = (Runner::new(&model, 3), model.info().vocab_size);
        let expected: Vec<_> = prompts.iter().map(|tokens| alone(&model, tokens)).collect();
        let mut states: Vec<_> = prompts.iter().map(|_| model.new_state().unwrap()).collect();

        let inputs = states.iter_mut().zip(&prompts).zip(wanted.into_iter().cycle());
        let mut segments: Vec<_> = inputs
            .map(|((state, tokens), output)| Segment::new(state, &tokens[..tokens.len() - 1], output))
            .collect();
        let outputs = runner.forward(&mut segments).unwrap();
        for (index, expected) in expected.iter().enumerate() {
            let end = expected.len() - vocab;
            let start = [0, end - vocab, end, 0][index % 4];
            assert!(bits(outputs.get(index)) == expected[start..end], "{model:?}: prompt {index}");
        }

        let inputs = states.iter_mut().zip(&prompts);
        let mut segments: Vec<_> = inputs
            .map(|(state, tokens)| Segment::new(state, &tokens[tokens.len() - 1..], Output::LastLogits))
            .collect();
        let outputs = runner.forward(&mut segments).unwrap();
        for (index, expected) in expected.iter().enumerate() {
            assert!(
                bits(outputs.get(index)) == expected[expected.len() - vocab..],
                "{model:?}: sequence {index}"
            );
        }
    }
}

#[test]
fn forks_and_resets_leak_nothing() {
    let tokens = Rng::new(3).tokens(80, 256);
    for model in models() {
        let (mut runner, mut state) = (Runner::new(&model, 2), model.new_state().unwrap());
        let expected = bits(runner.eval(&mut state.clone(), &tokens).unwrap());
        runner.eval(&mut state, &tokens[..70]).unwrap();
        let mut fork = state.clone();
        runner.eval(&mut state, &tokens[70..75]).unwrap();
        runner.eval(&mut fork, &[9; 70]).unwrap();
        assert!(bits(runner.eval(&mut state, &tokens[75..]).unwrap()) == expected, "{model:?}");
        fork.reset();
        assert!(bits(runner.eval(&mut fork, &tokens).unwrap()) == expected, "{model:?}");
    }
}
