//! The weights on a GPU.

use std::{ops::Range, sync::Arc};

use redpoll_core::backend::{BackendError, SlotShape};
use redpoll_cpu::State as Memory;
use redpoll_gpu::{Device, Gpu};

use super::Upload;
use crate::{
    Result,
    arch::{HEAD_ROWS, Head, Layer, Ledger, LoadError, Loaded, Loader, STEP_ROWS},
};

/// A layer counts as fitting if there is also room for one sequence of this many tokens.
const RESERVED_TOKENS: usize = 2048;

/// A model's last layers, and perhaps its head. Clones share them.
#[derive(Clone)]
pub(crate) struct Offloaded {
    pub(super) device: Device,
    pub(super) first_layer: usize,
    pub(super) layers: Vec<Arc<Layer<Gpu>>>,
    pub(super) head: Option<Arc<Head<Gpu>>>,
    pub(super) state_shape: Arc<[SlotShape]>,
}

impl Offloaded {
    /// None yet of the layers that have these slots.
    pub fn new(device: Device, state_shape: &[SlotShape]) -> Self {
        Self {
            device,
            first_layer: state_shape.len(),
            layers: Vec::new(),
            head: None,
            state_shape: state_shape.into(),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn adapter(&self) -> &str {
        &self.device.info().name
    }

    /// Fails if the device is lost.
    pub fn check(&self) -> Result<()> {
        Ok(self.device.check()?)
    }

    /// Bytes a second that the device reads from its memory.
    pub fn measure_bandwidth(&self) -> Result<f64> {
        Ok(self.device.measure_bandwidth()?)
    }

    pub fn with(mut self, upload: Upload<'_>, ledger: &mut Ledger) -> Loaded<Self> {
        let total = self.first_layer + self.layers.len();
        match self.add(upload, ledger) {
            Ok(()) => Ok(self),
            Err(LoadError::Backend(error)) if error.out_of_memory => {
                let (adapter, fitting) = (self.adapter(), self.layers.len());
                let head = if fitting == total { ", but not its head" } else { "" };
                let message = format!(
                    "{adapter} has too little memory: {fitting} of the model's {total} layers would fit{head}"
                );
                Err(BackendError::out_of_memory(message).into())
            }
            Err(error) => Err(error),
        }
    }

    /// Goes from the last layer back, and meanwhile holds the memory that running will need. So if
    /// memory runs out, the layers so far are a number that works.
    fn add(&mut self, upload: Upload<'_>, ledger: &mut Ledger) -> Loaded<()> {
        let Upload { blueprint, scratch, layers, head } = upload;
        let tokens = blueprint.context.unwrap_or(0).min(RESERVED_TOKENS);
        let shapes = self.state_shape.clone();
        let state_bytes = |layers: Range<usize>| Memory::most_bytes(&shapes[layers], tokens, STEP_ROWS);
        // Activations take twice their size while their buffer moves to a larger one.
        let scratch_bytes = 2 * scratch.bytes(STEP_ROWS, 0);
        let mut reserved =
            vec![self.device.reserve(scratch_bytes + state_bytes(self.first_layer..shapes.len()))?];
        let mut gpu = Gpu::new(&self.device);
        for tensors in layers.into_iter().rev() {
            reserved.push(self.device.reserve(state_bytes(self.first_layer - 1..self.first_layer))?);
            let layer =
                Layer::load(&mut Loader::new(&mut gpu, tensors, ledger), blueprint, self.first_layer - 1)?;
            self.layers.insert(0, Arc::new(layer));
            self.first_layer -= 1;
        }
        if let Some(tensors) = head {
            reserved.push(self.device.reserve(4 * HEAD_ROWS * blueprint.vocab)?);
            self.head = Some(Arc::new(Head::load(&mut Loader::new(&mut gpu, tensors, ledger), blueprint)?));
        }
        Ok(gpu.finish()?)
    }
}
