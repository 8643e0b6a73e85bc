//! What a run of a model gives.

use std::path::Path;

use crate::{Tensor, safetensors};

/// The result of a reference run, or of another implementation's as a fixture records it.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The input.
    pub tokens: Vec<u32>,
    /// One row after each token.
    pub logits: Vec<Vec<f32>>,
    /// After the last token, in librwkv's flat layout. Empty for Llama.
    pub state: Vec<f32>,
}

impl Output {
    /// Reads the `*.expected.safetensors` file that goes with the fixture `model`, or is it.
    pub fn expected(model: impl AsRef<Path>) -> Self {
        let mut path = model.as_ref().to_owned();
        if !path.to_string_lossy().ends_with(".expected.safetensors") {
            path.set_extension("expected.safetensors");
        }
        let entries = safetensors::read(&path);
        let Tensor { shape, values, .. } = entries["logits"].tensor();
        Self {
            tokens: entries["tokens"].bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect(),
            logits: values.chunks(shape[1]).map(<[f32]>::to_vec).collect(),
            state: entries["state"].tensor().values,
        }
    }

    /// The logits after the last token.
    pub fn last(&self) -> &[f32] {
        self.logits.last().expect("no tokens were run")
    }
}
