//! The sampler against one that sorts the whole vocabulary in `f64`.

use redpoll_testkit::Rng;

use super::*;

/// The tokens that survive, each with its probability.
fn reference(logits: &[f32], steps: &[Step]) -> Vec<(u32, f64)> {
    let softmax = |tokens: &[(u32, f64)]| -> Vec<f64> {
        let max = tokens.iter().map(|token| token.1).fold(f64::MIN, f64::max);
        let total: f64 = tokens.iter().map(|token| (token.1 - max).exp()).sum();
        tokens.iter().map(|token| (token.1 - max).exp() / total).collect()
    };
    let reaching = |probabilities: Vec<f64>, p: f32| {
        let sums = probabilities.iter().scan(0.0, |sum, p| Some(std::mem::replace(sum, *sum + p)));
        sums.take_while(|&before| before < f64::from(p)).count().max(1)
    };
    let mut tokens: Vec<(u32, f64)> = (0..).zip(logits.iter().map(|&logit| logit.into())).collect();
    for &step in steps {
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let probabilities = softmax(&tokens);
        match step {
            Step::Temperature(t) => tokens.iter_mut().for_each(|token| token.1 /= f64::from(t)),
            Step::TopK(count) => tokens.truncate(count),
            Step::TopP(p) => tokens.truncate(reaching(probabilities, p)),
            Step::MinP(p) => tokens
                .truncate(probabilities.iter().filter(|&&q| q >= f64::from(p) * probabilities[0]).count()),
            Step::Typical(p) => {
                let entropy: f64 = probabilities.iter().map(|p| -p * p.ln()).sum();
                let offset = probabilities[0].ln() - tokens[0].1;
                let distance = |token: &(u32, f64)| (-(token.1 + offset) - entropy).abs();
                tokens.sort_by(|a, b| distance(a).total_cmp(&distance(b)).then(a.0.cmp(&b.0)));
                tokens.truncate(reaching(softmax(&tokens), p));
            }
        }
    }
    tokens.sort_by_key(|token| token.0);
    tokens.iter().map(|token| token.0).zip(softmax(&tokens)).collect()
}

fn loaded(values: &[f32]) -> Logits {
    let mut logits = Logits::new(values.len());
    logits.set(values, None).unwrap();
    logits
}

fn sampler(draw: Draw, penalties: Penalties) -> Sampler {
    Sampler::new(Vec::new(), penalties, draw, Random::SplitMix(1))
}

#[test]
fn any_steps_in_any_order_match_a_full_sort() {
    let mut rng = Rng::new(1);
    for case in 0..600 {
        let len = [1, 2, 17, 255, 300, 3000][case % 6];
        let mut values = rng.normals(len, [0.1, 1.0, 2.5][case / 6 % 3]);
        if case % 5 == 0 {
            // Many ties.
            values.iter_mut().for_each(|value| *value = value.round() + 0.0);
        }
        let mut steps = vec![
            Step::Temperature(rng.uniform(0.5, 2.0)),
            Step::TopK(1 + rng.below(400)),
            Step::TopP(rng.uniform(-0.1, 1.0).max(0.0)),
            Step::MinP(rng.uniform(0.0, 0.2)),
            Step::Typical(rng.uniform(0.0, 1.0)),
        ];
        let steps: Vec<_> = (0..rng.below(6)).map(|_| steps.swap_remove(rng.below(steps.len()))).collect();
        let (expected, mut logits) = (reference(&values, &steps), loaded(&values));
        logits.filter(&steps, dense::max(&values));
        assert_eq!(
            logits.candidates,
            expected.iter().map(|token| token.0).collect::<Vec<_>>(),
            "{case}: {steps:?}"
        );
        let total: f64 = logits.candidate_weights().map(f64::from).sum();
        for (weight, (_, probability)) in logits.candidate_weights().zip(expected) {
            assert!((f64::from(weight) / total / probability - 1.0).abs() < 2e-5, "{case}: {steps:?}");
        }
    }
}

#[test]
fn draws_follow_the_probabilities() {
    const DRAWS: usize = 20_000;
    let (values, steps) = ([0.0, 2.0, -9.0, 1.0, 0.5], [Step::TopK(4), Step::Temperature(0.8)]);
    let (mut sampler, mut counts) = (sampler(Draw::Weighted(steps.into()), Penalties::NONE), [0.0; 5]);
    (0..DRAWS)
        .for_each(|_| counts[sampler.sample(&mut loaded(&values), &[], |_| true).unwrap() as usize] += 1.0);
    assert_eq!(counts[2], 0.0);
    for (token, probability) in reference(&values, &steps) {
        let expected = probability * DRAWS as f64;
        assert!((counts[token as usize] - expected).abs() < 4.0 * expected.sqrt(), "{counts:?}");
    }
}

#[test]
fn ties_go_to_the_lower_id_and_extremes_are_safe() {
    let values = [-1e30, -0.0, 0.0, -3.0];
    let filters =
        [Step::TopK(1), Step::TopP(0.0), Step::Typical(0.0)].map(|step| vec![Step::Temperature(1e-40), step]);
    let llama2c = Draw::Llama2c { temperature: 1e-40, top_p: 0.1 };
    for draw in filters.map(Draw::Weighted).into_iter().chain([Draw::Greedy, llama2c]) {
        assert_eq!(
            sampler(draw.clone(), Penalties::NONE).sample(&mut loaded(&values), &[], |_| true).unwrap(),
            1,
            "{draw:?}"
        );
    }
    assert_eq!(loaded(&values).highest(3).map(|(token, _)| token).collect::<Vec<_>>(), [1, 2, 3]);
}

#[test]
fn nan_and_a_ban_on_everything_are_errors() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert!(Logits::new(3).set(&[0.0, bad, 1.0], None).is_err());
    }
    let mut sampler =
        Sampler::new(vec![(0, f32::NEG_INFINITY)], Penalties::NONE, Draw::Greedy, Random::SplitMix(0));
    assert!(sampler.sample(&mut loaded(&[1.0]), &[], |_| true).is_err());
}

#[test]
fn penalties_follow_their_formulas() {
    let counted = Penalties { presence: 0.25, frequency: 1.0, decay: 0.5, ..Penalties::NONE };
    let mut counting = sampler(Draw::Greedy, counted);
    for wanted in [0, 1, 0] {
        let mut values = [0.0; 3];
        values[wanted] = 9.0;
        assert_eq!(counting.sample(&mut loaded(&values), &[2], |_| true).unwrap(), wanted as u32);
    }
    let mut logits = loaded(&[0.0; 3]);
    counting.sample(&mut logits, &[2], |_| true).unwrap();
    assert_eq!(logits.values(), [-0.25 - 1.25, -0.25 - 0.5, 0.0]);

    let mut logits = loaded(&[4.0, 4.0, -4.0, 4.0]);
    let repeat = Penalties { repeat: 2.0, window: 3, ..Penalties::NONE };
    sampler(Draw::Greedy, repeat).sample(&mut logits, &[0, 1, 2, 1], |_| true).unwrap();
    assert_eq!(logits.values(), [4.0, 2.0, -8.0, 4.0]);
}

#[test]
fn splitmix_gives_its_published_numbers() {
    let mut random = Random::SplitMix(0);
    for bits in [0xe220_a839_7b1d_cdaf_u64, 0x6e78_9e6a_a1b9_65f4] {
        assert_eq!(random.next(), (bits >> 11) as f64 / 2f64.powi(53));
    }
}
