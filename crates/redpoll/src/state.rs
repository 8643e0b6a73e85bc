//! What one sequence remembers, and the places where that is kept for later.

mod file;
mod folder;
mod prefix;
#[cfg(test)]
mod tests;
mod tuned;
mod writer;

use std::{borrow::Cow, fmt};

use redpoll_cpu::{Pool, State as Memory};

pub use self::prefix::CacheOptions;
pub(crate) use self::prefix::PrefixCache;
use crate::{Error, ErrorKind, Model, Result, offload::Resident};

/// The tokens that one sequence has read, as its model remembers them.
///
/// Cloning forks the sequence. RWKV's state has a fixed size. A Llama's grows by a page for every
/// 64 tokens, and its clones share their pages.
///
/// A runner moves the state to wherever its model's layers are, and it stays there between calls.
#[derive(Clone)]
pub struct State {
    pub(crate) model: Model,
    pub(crate) memory: Memory,
    /// The layers that are on a GPU.
    pub(crate) resident: Option<Resident>,
    pub(crate) position: usize,
    /// A GPU failed in the middle of a step, so some layers have read more than others.
    pub(crate) is_spoilt: bool,
}

impl State {
    pub(crate) fn new(model: &Model) -> Result<Self> {
        let mut state = Self::with(model, Memory::new(model.0.network.state_shape)?, 0);
        if model.0.network.entrance.tuned_state.is_some() {
            state.reset();
        }
        Ok(state)
    }

    fn with(model: &Model, memory: Memory, position: usize) -> Self {
        Self { model: model.clone(), memory, resident: None, position, is_spoilt: false }
    }

    /// Moves each layer's memory to where `model`, a placement of its own model, has that layer.
    pub(crate) fn place(&mut self, model: &Model) -> Result<()> {
        self.check_sound()?;
        let wanted = model.0.network.offloaded.as_ref();
        if let Some(resident) = &self.resident
            && !wanted.is_some_and(|weights| resident.serves(weights))
        {
            resident.download(&mut self.memory, self.position)?;
            self.resident = None;
        }
        if let (None, Some(weights)) = (&self.resident, wanted) {
            self.resident = Some(Resident::upload(weights, &self.memory, self.position)?);
        }
        // The earlier placement's weights can go once nothing else uses them.
        self.model.clone_from(model);
        Ok(())
    }

    /// The state with nothing on a GPU.
    fn on_cpu(&self) -> Result<Cow<'_, Self>> {
        self.check_sound()?;
        let Some(resident) = &self.resident else { return Ok(Cow::Borrowed(self)) };
        let mut memory = self.memory.clone();
        resident.download(&mut memory, self.position)?;
        Ok(Cow::Owned(Self::with(&self.model, memory, self.position)))
    }

    fn check_sound(&self) -> Result<()> {
        if self.is_spoilt {
            return Err(Error::new(ErrorKind::Device, "the state was lost when the GPU failed: reset it"));
        }
        Ok(())
    }

    /// Notes that its own memory alone holds all of a state at position 0.
    fn start_again(&mut self) {
        (self.position, self.resident, self.is_spoilt) = (0, None, false);
    }

    /// Tokens read since the state was made, reset or imported.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The memory that the state takes, pages shared with its clones included. Layers on a GPU take
    /// about as much there again.
    pub fn bytes(&self) -> usize {
        match &self.memory {
            Memory::Recurrent(recurrent) => recurrent.bytes(),
            Memory::Cache(cache) => cache.bytes(),
        }
    }

    /// Forgets every token. A model with a tuned state starts from that again.
    pub fn reset(&mut self) {
        self.start_again();
        match (&mut self.memory, &self.model.0.network.entrance.tuned_state) {
            (Memory::Recurrent(recurrent), Some(tuned)) => recurrent.import(0, tuned, None),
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
                recurrent.import(0, flat, pool)
            }
            _ => return Err(self.flat_mismatch(flat.len())),
        }
        self.start_again();
        Ok(())
    }

    pub(crate) fn export_flat_on(&self, flat: &mut [f32], pool: Option<&mut Pool>) -> Result<()> {
        match &self.memory {
            Memory::Recurrent(recurrent) if recurrent.shape().flat_len() == flat.len() => {
                self.check_sound()?;
                let own = match &self.resident {
                    Some(resident) => resident.export_flat(flat)?,
                    None => flat,
                };
                recurrent.export(0, own, pool)
            }
            _ => return Err(self.flat_mismatch(flat.len())),
        }
        Ok(())
    }

    /// Forgets the tokens after the first `len`. Only a state that [rewinds] can forget any.
    fn truncate(&mut self, len: usize) {
        assert!(self.resident.is_none());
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
