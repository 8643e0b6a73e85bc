//! Every family of models against what `transformers` and llama.cpp's converter made of the same weights.

mod calibration;
mod decoders;
mod encoders;
mod promises;

use std::{ops::ControlFlow, path::Path};

use redpoll::{LoadOptions, Model, Result};
use tempfile::TempPath;

/// Opens a model with keys and values in F32, as the references keep them.
fn open_exact(path: impl AsRef<Path>) -> Model {
    Model::open(path, &LoadOptions::default().exact_cache(true)).unwrap()
}

/// A GGUF file of the model at `path`, as `options` would load it.
fn converted(path: impl AsRef<Path>, options: &LoadOptions) -> Result<TempPath> {
    let output = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
    redpoll::convert(path.as_ref(), &output, options, |_| ControlFlow::Continue(()))?;
    Ok(output)
}

/// Asserts that no value is further than `limit` from the expected one.
#[track_caller]
fn assert_close(expected: &[Vec<f32>], actual: &[Vec<f32>], limit: f32, what: &str) {
    let lengths = |rows: &[Vec<f32>]| rows.iter().map(Vec::len).collect::<Vec<_>>();
    assert_eq!(lengths(expected), lengths(actual), "{what}");
    for (row, (expected, actual)) in expected.iter().zip(actual).enumerate() {
        let close = expected.iter().zip(actual).all(|(expected, actual)| (expected - actual).abs() <= limit);
        assert!(close, "{what}, row {row}: {actual:?} is not {expected:?}");
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
