//! Embeddings.

use redpoll::{DType, Embedder, Pooling, Runner};
use redpoll_testkit::{Rng, RwkvSpec, Tensor, Version, relative_error};

use crate::{support::open, text_support::models};

#[test]
fn each_pooling_matches_the_f64_reference() {
    // With the identity for a head, the reference's logits are the hidden states.
    let mut reference = RwkvSpec { vocab: 256, width: 256, layers: 1, ..RwkvSpec::new(Version::V7) }.build();
    let identity: Vec<_> = (0..256 * 256).map(|index| f32::from(index % 257 == 0)).collect();
    reference.tensors.insert("head.weight".into(), Tensor::new(&[256, 256], DType::F32, &identity));
    let unit = |vector: Vec<f32>| {
        let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
        vector.into_iter().map(|value| value / length).collect::<Vec<_>>()
    };
    let mut runner = Runner::new(&open(reference.file()), 2);
    for len in [1, 256, 300] {
        let tokens = Rng::new(1).tokens(len, 256);
        let output = reference.run(&tokens);
        let sum = (0..256).map(|channel| output.logits.iter().map(|row| row[channel]).sum()).collect();
        let last = output.logits[len - 1].clone();
        for (pooling, expected) in
            [(Pooling::Mean, unit(sum)), (Pooling::Last, unit(last)), (Pooling::State, output.state)]
        {
            let error = relative_error(&expected, &runner.embed([tokens.clone()], pooling).unwrap()[0]);
            assert!(error < 1e-4, "{pooling:?} of {len}: {error}");
        }
    }
}

#[test]
fn a_text_has_the_same_vector_in_any_company_and_in_slices() {
    for model in models() {
        let mut runner = Runner::new(&model, 2);
        let texts: Vec<_> = (0..20).map(|index| "ab".repeat(1 + index * index % 150)).collect();
        for pooling in [Pooling::Mean, Pooling::Last] {
            let together = runner.embed(texts.clone(), pooling).unwrap();
            let alone = texts.iter().flat_map(|text| runner.embed([text.as_str()], pooling).unwrap());
            assert_eq!(together, alone.collect::<Vec<_>>());

            let mut embedder = Embedder::new(&model, texts.clone(), pooling).unwrap();
            for _ in 1..embedder.tokens().div_ceil(37) {
                assert_eq!(embedder.step(&mut runner, 37).unwrap(), None);
            }
            assert_eq!(embedder.step(&mut runner, 37).unwrap(), Some(together));
        }
        assert_eq!(runner.embed(["a"], Pooling::State).is_ok(), model.info().context.is_none());
    }
}
