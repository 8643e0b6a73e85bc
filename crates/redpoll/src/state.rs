//! What one sequence remembers.

pub(crate) mod file;
#[cfg(test)]
pub(crate) mod tests;
mod tuned;

use std::{borrow::Cow, fmt};

use redpoll_cpu::{Pool, State as Memory};

use crate::{Error, ErrorKind, Model, Result, arch::STEP_ROWS, offload::Resident};

/// The tokens that one sequence has read, as its model remembers them.
///
/// It has a slot for each layer. A recurrent layer's is fixed in size. An attention layer's grows by a
/// page for every 64 tokens, up to its window if it has one.
///
/// Cloning forks the sequence and copies no slot. Forks share their memory until one of them writes it.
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

impl Model {
    /// The state before any token.
    pub fn new_state(&self) -> Result<State> {
        self.check_generates()?;
        Ok(State::with(self, self.0.network.blank.clone(), 0))
    }

    /// The most memory that a state takes until it has read `tokens`.
    pub fn state_bytes(&self, tokens: usize) -> usize {
        Memory::most_bytes(&self.0.network.state_shape, tokens, STEP_ROWS)
    }

    /// Whether any of its states, saved or not, can go back to any earlier position.
    pub(crate) fn rewinds(&self) -> bool {
        self.0.network.state_shape.iter().all(|slot| slot.paged().is_some_and(|shape| shape.window.is_none()))
    }
}

impl State {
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
        self.memory.own_layers = model.0.network.layers.len();
        // The earlier placement's weights can go once nothing else uses them.
        self.model.clone_from(model);
        Ok(())
    }

    /// The state with nothing on a GPU.
    pub(crate) fn on_cpu(&self) -> Result<Cow<'_, Self>> {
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
        self.position = 0;
        self.resident = None;
        self.is_spoilt = false;
    }

    /// Tokens read since the state was made, reset or imported.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The memory that the state takes, pages shared with its clones and layers on a GPU included.
    pub fn bytes(&self) -> usize {
        match self.resident {
            Some(_) => self.model.state_bytes(self.position),
            None => self.memory.bytes(),
        }
    }

    /// For each page of its memory, a number that is the same in every state that shares it, and its bytes.
    pub(crate) fn pages(&self) -> impl Iterator<Item = (usize, usize)> {
        self.memory.pages()
    }

    /// Gives up its own copy of the pages that the first `len` tokens fill, for those of `other`, which
    /// must have read the same tokens. Neither may be on a GPU.
    pub(crate) fn share_prefix(&mut self, other: &Self, len: usize) {
        self.memory.share_prefix(&other.memory, len);
    }

    /// Forgets every token. A model with a tuned state starts from that again.
    pub fn reset(&mut self) {
        self.start_again();
        self.memory.copy_from(&self.model.0.network.blank);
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
        self.check_flat_len(flat.len())?;
        self.memory.import_flat(0..self.model.info().layers, flat, pool)?;
        self.start_again();
        Ok(())
    }

    pub(crate) fn export_flat_on(&self, flat: &mut [f32], pool: Option<&mut Pool>) -> Result<()> {
        self.check_flat_len(flat.len())?;
        self.check_sound()?;
        let own_layers =
            if self.resident.is_some() { self.memory.own_layers } else { self.model.info().layers };
        let (own, others) = flat.split_at_mut(self.memory.flat_len(0..own_layers));
        self.memory.export_flat(0..own_layers, own, pool);
        self.resident.iter().try_for_each(|resident| resident.export_flat(others))
    }

    fn check_flat_len(&self, given: usize) -> Result<()> {
        match self.model.info().flat_state_len {
            Some(len) if len == given => Ok(()),
            Some(len) => {
                Err(Error::invalid(format!("this model's flat state has {len} floats, not {given}")))
            }
            None => Err(Error::invalid("only RWKV has a flat state")),
        }
    }

    /// The fewest tokens that it can go back to. A fixed slot cannot go back at all, and a window only as
    /// far as the pages that it still has, which on the CPU is at least to the start of the last step.
    pub(crate) fn earliest(&self) -> usize {
        match self.resident {
            Some(_) if !self.model.rewinds() => self.position,
            _ => self.memory.earliest(self.position),
        }
    }

    /// Forgets the tokens after the first `len`.
    ///
    /// # Panics
    /// If it has not read that many, or `len` is less than [`State::earliest`].
    pub(crate) fn truncate(&mut self, len: usize) {
        assert!((self.earliest()..=self.position).contains(&len), "{self:?} cannot go back to {len}");
        self.memory.truncate(len);
        self.resident.iter_mut().for_each(|resident| resident.truncate(len));
        self.position = len;
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("position", &self.position).field("bytes", &self.bytes()).finish()
    }
}
