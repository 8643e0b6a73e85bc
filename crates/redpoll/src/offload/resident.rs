//! The part of a state that is on a GPU.

use std::{ops::Range, sync::Arc};

use redpoll_core::backend::{CacheShape, StateShape};
use redpoll_cpu::State as Memory;
use redpoll_gpu::{Device, State};

use super::Offloaded;
use crate::Result;

/// Keys and values cross between devices in pieces of about this size.
const PIECE_BYTES: usize = 16 << 20;

/// A state's layers from `first_layer` on. While it exists, those layers are out of date in the
/// state's own memory. Clones share it until one of them advances.
#[derive(Clone)]
pub(crate) struct Resident {
    memory: Arc<State>,
    device: Device,
    shape: StateShape,
    first_layer: usize,
    /// The tokens that it came with, whose keys and values the state's own memory still has.
    uploaded: usize,
}

impl Resident {
    /// Copies the layers of `host` that `weights` has.
    pub fn upload(weights: &Offloaded, host: &Memory, position: usize) -> Result<Self> {
        let Offloaded { ref device, first_layer, state_shape: shape, .. } = *weights;
        let mut memory = State::new(device, shape, first_layer)?;
        match host {
            Memory::Recurrent(recurrent) => {
                let mut flat = vec![0.0; weights.layers.len() * recurrent.shape().flat_layer_len()];
                recurrent.export(first_layer, &mut flat, None);
                memory.import_flat(&flat)?;
            }
            Memory::Cache(cache) => in_pieces(cache.shape(), first_layer, 0..position, |first, bytes| {
                cache.export(first_layer, first, bytes);
                Ok(memory.import_tokens(first, bytes)?)
            })?,
        }
        Ok(Self { memory: Arc::new(memory), device: device.clone(), shape, first_layer, uploaded: position })
    }

    /// Brings `host` up to date.
    pub fn download(&self, host: &mut Memory, position: usize) -> Result<()> {
        match host {
            Memory::Recurrent(recurrent) => {
                let shape = recurrent.shape();
                let mut flat = vec![0.0; (shape.layers - self.first_layer) * shape.flat_layer_len()];
                self.memory.export_flat(&mut flat)?;
                recurrent.import(self.first_layer, &flat, None);
                Ok(())
            }
            Memory::Cache(cache) => {
                in_pieces(cache.shape(), self.first_layer, self.uploaded..position, |first, bytes| {
                    self.memory.export_tokens(first, bytes)?;
                    Ok(cache.import(self.first_layer, first, bytes)?)
                })
            }
        }
    }

    /// Writes its layers of a whole flat RWKV state, and returns the floats of the others.
    pub fn export_flat<'a>(&self, flat: &'a mut [f32]) -> Result<&'a mut [f32]> {
        let StateShape::Recurrent(shape) = self.shape else { return Ok(flat) };
        let (others, own) = flat.split_at_mut(self.first_layer * shape.flat_layer_len());
        self.memory.export_flat(own)?;
        Ok(others)
    }

    /// Whether it is the layers that `weights` advances, on their device.
    pub fn serves(&self, weights: &Offloaded) -> bool {
        self.first_layer == weights.first_layer && self.device.same(&weights.device)
    }

    /// Its memory, which is first copied if a clone shares it.
    pub(super) fn own(&mut self) -> Result<&mut State> {
        if Arc::get_mut(&mut self.memory).is_none() {
            self.memory = Arc::new(self.memory.try_clone()?);
        }
        Ok(Arc::get_mut(&mut self.memory).expect("nothing shares it"))
    }
}

/// Calls `copy` with the first position of each piece of `positions`, and room for its tokens.
fn in_pieces(
    shape: CacheShape,
    first_layer: usize,
    positions: Range<usize>,
    mut copy: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let token_bytes = CacheShape { layers: shape.layers - first_layer, ..shape }.token_bytes();
    let (most, mut bytes) = (PIECE_BYTES.div_ceil(token_bytes), Vec::new());
    positions.clone().step_by(most).try_for_each(|first| {
        bytes.resize(most.min(positions.end - first) * token_bytes, 0);
        copy(first, &mut bytes)
    })
}
