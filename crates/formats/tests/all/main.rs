//! Reads and writes generated models in every container, and the fixtures where they are present.

mod adapters;
mod damage;
mod families;
mod files;
mod ggmf;
mod gguf;
mod llama;
mod output;
mod pytorch;
mod rwkv;

use std::ops::ControlFlow;

use redpoll_formats::{Checkpoint, Error, ErrorKind, Progress};
use redpoll_testkit::{Tensors, relative_error};

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// Asserts that `result` is a one-line error of `kind` that says `words`.
#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("accepted; expected {kind:?} about {words}") };
    let message = error.to_string();
    assert!(message.contains(words) && !message.contains(char::is_control), "{message}");
    assert_eq!(error.kind(), kind, "{message}");
}

/// Asserts that `checkpoint` has the names and values of `expected`, and the shapes of its matrices.
#[track_caller]
fn assert_holds(checkpoint: &Checkpoint, expected: &Tensors, tolerance: f64) {
    assert_eq!(checkpoint.tensors.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
    for (name, tensor) in &checkpoint.tensors {
        let error = relative_error(&expected[name].values, &tensor.to_f32().unwrap());
        assert!(error <= tolerance, "{name} is off by {error}");
        let long_axes: Vec<_> = expected[name].shape.iter().copied().filter(|&axis| axis > 1).collect();
        let is_vector = ["time_decay", "time_faaaa", "r_k"].iter().any(|end| name.ends_with(end));
        assert_eq!(tensor.shape(), if is_vector { vec![tensor.count()] } else { long_axes }, "{name}");
    }
}
