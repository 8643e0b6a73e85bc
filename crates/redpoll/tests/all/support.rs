//! Shorthands for the suites that run models.

use std::path::Path;

use redpoll::{LoadOptions, Model, Output, Runner, Segment};
use redpoll_testkit::{self as kit, relative_error};

pub fn open(path: impl AsRef<Path>) -> Model {
    Model::open(path, &LoadOptions::default()).unwrap()
}

/// Reads `tokens` from a new state, in one call.
pub fn run_on(runner: &mut Runner, tokens: &[u32]) -> kit::Output {
    let (mut state, info) = (runner.model().new_state().unwrap(), runner.model().info().clone());
    let outputs = runner.forward(&mut [Segment::new(&mut state, tokens, Output::AllLogits)]).unwrap();
    let logits = outputs.get(0).chunks(info.vocab_size).map(<[f32]>::to_vec).collect();
    let mut flat = vec![0.0; info.flat_state_len.unwrap_or(0)];
    if info.flat_state_len.is_some() {
        state.export_flat(&mut flat).unwrap();
    }
    kit::Output { tokens: tokens.to_vec(), logits, state: flat }
}

pub fn run(model: &Model, tokens: &[u32]) -> kit::Output {
    run_on(&mut Runner::new(model, 2), tokens)
}

/// The largest relative error of any row of logits, or of the state.
pub fn worst_error(expected: &kit::Output, actual: &kit::Output) -> f64 {
    assert_eq!(expected.logits.len(), actual.logits.len());
    let rows = expected.logits.iter().zip(&actual.logits).chain([(&expected.state, &actual.state)]);
    rows.map(|(expected, actual)| relative_error(expected, actual))
        .max_by(|a, b| a.abs().total_cmp(&b.abs()))
        .unwrap()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
