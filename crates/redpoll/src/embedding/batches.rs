//! Many texts through an encoder, a batch at a time.

use std::{fmt, mem, sync::Arc};

use redpoll_cpu::Cpu;

use crate::{
    Error, ErrorKind, Model, Result,
    encoder::{Encoder, Scratch, Text},
};

/// The most rows in a batch of several texts. Its activations then stay in the second-level cache.
const BATCH_ROWS: usize = 256;

impl Text {
    /// Tokenizes one text or a pair. `what` names it in errors.
    pub fn encode(
        model: &Model,
        what: &str,
        first: &str,
        second: Option<&str>,
        truncates: bool,
    ) -> Result<Self> {
        let context = model.info().context.unwrap_or(usize::MAX);
        let encoded = model.tokenizer()?.0.encode_for_encoder(first, second, context)?;
        if encoded.truncated && !truncates {
            return Err(too_long(what, context));
        }
        Ok(Self { types: encoded.type_ids, ..Self::from_tokens(model, what, encoded.ids, false)? })
    }

    pub fn from_tokens(model: &Model, what: &str, mut tokens: Vec<u32>, truncates: bool) -> Result<Self> {
        let context = model.info().context.unwrap_or(usize::MAX);
        if tokens.len() > context && !truncates {
            return Err(too_long(what, context));
        }
        tokens.truncate(context);
        if tokens.is_empty() {
            return Err(Error::invalid(format!("{what} is empty")));
        }
        let vocab = model.info().vocab_size;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab) {
            return Err(Error::invalid(format!(
                "{what} has token {token}, which is outside the vocabulary of {vocab}"
            )));
        }
        Ok(Self { types: vec![0; tokens.len()], tokens })
    }
}

fn too_long(what: &str, context: usize) -> Error {
    let message = format!(
        "{what} is longer than the model's context of {context} tokens: shorten it, or ask to truncate"
    );
    Error::new(ErrorKind::ContextFull, message)
}

/// Texts, and the results of those that have been read.
pub(crate) struct Batches {
    encoder: Arc<Encoder>,
    texts: Vec<Text>,
    results: Vec<Vec<f32>>,
    scratch: Scratch,
}

impl Batches {
    pub fn new(encoder: &Arc<Encoder>, texts: Vec<Text>) -> Self {
        Self { encoder: encoder.clone(), texts, results: Vec::new(), scratch: Scratch::default() }
    }

    pub fn len(&self) -> usize {
        self.texts.len()
    }

    pub fn tokens(&self) -> usize {
        self.texts.iter().map(|text| text.tokens.len()).sum()
    }

    /// The most memory that it holds at any time.
    pub fn bytes(&self) -> u64 {
        let longest = self.texts.iter().map(|text| text.tokens.len()).max().unwrap_or(0);
        let rows = longest.max(BATCH_ROWS).min(self.tokens());
        let values = 2 * self.tokens() + self.len() * self.encoder.result_len();
        (size_of::<f32>() * values + self.encoder.scratch_bytes(rows)) as u64
    }

    /// Reads the next texts that fit in `rows`, and at least one. Returns the results once none are left.
    pub fn step(&mut self, cpu: &mut Cpu, rows: usize) -> Result<Option<Vec<Vec<f32>>>> {
        let unread = &self.texts[self.results.len()..];
        let mut taken = 0;
        let fitting = unread.iter().take_while(|text| {
            taken += text.tokens.len();
            taken <= rows.min(BATCH_ROWS)
        });
        let count = fitting.count().max(1).min(unread.len());
        if count > 0 {
            let values = self.encoder.run(cpu, &unread[..count], &mut self.scratch);
            if !values.iter().all(|value| value.is_finite()) {
                return Err(Error::not_finite());
            }
            self.results.extend(values.chunks(self.encoder.result_len()).map(<[f32]>::to_vec));
        }
        Ok((self.results.len() == self.texts.len()).then(|| mem::take(&mut self.results)))
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("texts", &self.len()).field("read", &self.results.len()).finish()
    }
}
