//! What one sequence remembers, and the places where that is kept for later.

mod file;
mod folder;
mod prefix;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;

use redpoll_cpu::{Pool, State as Memory};

pub use self::prefix::CacheOptions;
pub(crate) use self::prefix::PrefixCache;
use crate::{Error, Model, Result};

/// The tokens that one sequence has read, as its model remembers them.
///
/// Cloning forks the sequence. RWKV's state has a fixed size. A Llama's grows by a page for every
/// 64 tokens, and its clones share their pages.
#[derive(Clone)]
pub struct State {
    pub(crate) model: Model,
    pub(crate) memory: Memory,
    pub(crate) position: usize,
}

impl State {
    pub(crate) fn new(model: &Model) -> Result<Self> {
        let mut state =
            Self { model: model.clone(), memory: Memory::new(model.0.network.state_shape)?, position: 0 };
        if model.0.network.tuned_state.is_some() {
            state.reset();
        }
        Ok(state)
    }

    /// Tokens read since the state was made, reset or imported.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The memory that the state takes, pages shared with its clones included.
    pub fn bytes(&self) -> usize {
        match &self.memory {
            Memory::Recurrent(recurrent) => recurrent.bytes(),
            Memory::Cache(cache) => cache.bytes(),
        }
    }

    /// Forgets every token. A model with a tuned state starts from that again.
    pub fn reset(&mut self) {
        self.position = 0;
        match (&mut self.memory, &self.model.0.network.tuned_state) {
            (Memory::Recurrent(recurrent), Some(tuned)) => recurrent.import(tuned, None),
            (Memory::Recurrent(recurrent), None) => recurrent.reset(),
            (Memory::Cache(cache), _) => cache.truncate(0),
        }
    }

    /// Replaces an RWKV state with one in librwkv's layout, of
    /// [`flat_state_len`](crate::ModelInfo::flat_state_len) floats.
    pub fn import_flat(&mut self, flat: &[f32]) -> Result<()> {
        self.import_flat_on(flat, None)
    }

    /// Writes an RWKV state in librwkv's layout, to
    /// [`flat_state_len`](crate::ModelInfo::flat_state_len) floats.
    pub fn export_flat(&self, flat: &mut [f32]) -> Result<()> {
        self.export_flat_on(flat, None)
    }

    pub(crate) fn import_flat_on(&mut self, flat: &[f32], pool: Option<&mut Pool>) -> Result<()> {
        match &mut self.memory {
            Memory::Recurrent(recurrent) if recurrent.shape().flat_len() == flat.len() => {
                recurrent.import(flat, pool)
            }
            _ => return Err(self.flat_mismatch(flat.len())),
        }
        self.position = 0;
        Ok(())
    }

    pub(crate) fn export_flat_on(&self, flat: &mut [f32], pool: Option<&mut Pool>) -> Result<()> {
        match &self.memory {
            Memory::Recurrent(recurrent) if recurrent.shape().flat_len() == flat.len() => {
                recurrent.export(flat, pool)
            }
            _ => return Err(self.flat_mismatch(flat.len())),
        }
        Ok(())
    }

    /// Forgets the tokens after the first `len`. Only a state that [rewinds] can forget any.
    fn truncate(&mut self, len: usize) {
        if let Memory::Cache(cache) = &mut self.memory {
            cache.truncate(len);
            self.position = self.position.min(len);
        }
        assert_eq!(self.position, len);
    }

    fn flat_mismatch(&self, given: usize) -> Error {
        Error::invalid(match self.model.info().flat_state_len {
            Some(len) => format!("this model's flat state has {len} floats, not {given}"),
            None => "only RWKV has a flat state".to_owned(),
        })
    }
}

/// Whether the model's states can go back to an earlier position.
fn rewinds(model: &Model) -> bool {
    model.info().flat_state_len.is_none()
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("position", &self.position).field("bytes", &self.bytes()).finish()
    }
}
