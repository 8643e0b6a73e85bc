//! Text to token ids and back.

use std::path::PathBuf;

use pyo3::prelude::*;
use redpoll::compat;

use crate::{
    arguments::{count, token_ids},
    error::OrRaise,
    waiting::in_background,
};

#[pyclass(frozen, module = "redpoll._native")]
pub struct Tokenizer(pub redpoll::Tokenizer);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, name: PathBuf) -> PyResult<Self> {
        py.detach(|| redpoll::Tokenizer::open(name)).map(Self).or_raise()
    }

    /// The Pile models' tokenizer, from the hub.
    #[staticmethod]
    fn pile(py: Python<'_>) -> PyResult<Self> {
        py.detach(|| in_background(redpoll::Tokenizer::pile))?.map(Self).or_raise()
    }

    /// With `controls`, a name such as `<|endoftext|>` is its token.
    fn encode(&self, py: Python<'_>, text: &str, controls: bool) -> PyResult<Vec<u32>> {
        py.detach(|| if controls { compat::encode_with_controls(&self.0, text) } else { self.0.encode(text) })
            .or_raise()
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<i128>) -> PyResult<String> {
        let tokens = token_ids(tokens)?;
        Ok(py.detach(|| self.0.decode(&tokens)))
    }

    fn token_bytes(&self, token: i128) -> PyResult<&[u8]> {
        Ok(self.0.token_bytes(count("a token", token)?))
    }

    fn bos(&self) -> Option<u32> {
        self.0.bos()
    }

    fn eos(&self) -> Vec<u32> {
        self.0.eos().to_vec()
    }
}
