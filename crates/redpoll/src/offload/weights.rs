//! The weights on a GPU.

use std::sync::Arc;

use redpoll_core::backend::{BackendError, CacheShape, StateShape};
use redpoll_formats::Architecture;
use redpoll_gpu::{Device, Gpu};

use super::Upload;
use crate::{
    Result,
    arch::{Head, Layer, Ledger, LoadError, Loaded, Loader},
    runner::{HEAD_ROWS, STEP_ROWS},
};

/// A layer counts as fitting if there is also room for one sequence of this many tokens.
const RESERVED_TOKENS: usize = 2048;
/// Room for each token's activations, in widths of the model. They take about 30, and twice that while
/// their buffer moves to a larger one.
const SCRATCH_WIDTHS: usize = 80;

/// A model's last layers, and perhaps its head. Clones share them.
#[derive(Clone)]
pub(crate) struct Offloaded {
    pub(super) device: Device,
    pub(super) first_layer: usize,
    pub(super) layers: Vec<Arc<Layer<Gpu>>>,
    pub(super) head: Option<Arc<Head<Gpu>>>,
    pub(super) state_shape: StateShape,
}

impl Offloaded {
    /// None yet of a model's `layers`.
    pub fn new(device: Device, state_shape: StateShape, layers: usize) -> Self {
        Self { device, first_layer: layers, layers: Vec::new(), head: None, state_shape }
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
    fn add(&mut self, Upload { architecture, layers, head }: Upload<'_>, ledger: &mut Ledger) -> Loaded<()> {
        let (width, vocab, context) = match architecture {
            Architecture::Rwkv(config) => (config.width, config.vocab, 0),
            other => (other.width(), other.vocab(), other.context().unwrap_or(0)),
        };
        let layer_state_bytes = match self.state_shape {
            StateShape::Recurrent(shape) => 4 * shape.flat_layer_len(),
            StateShape::Cache(shape) => {
                CacheShape { layers: 1, ..shape }.token_bytes() * context.min(RESERVED_TOKENS)
            }
        };
        let scratch_bytes = 4 * STEP_ROWS * SCRATCH_WIDTHS * width;
        let mut reserved = vec![self.device.reserve(scratch_bytes + self.layers.len() * layer_state_bytes)?];
        let mut gpu = Gpu::new(&self.device);
        for tensors in layers.into_iter().rev() {
            reserved.push(self.device.reserve(layer_state_bytes)?);
            let layer =
                Layer::load(&mut Loader::new(&mut gpu, tensors, ledger), architecture, self.first_layer - 1)?;
            self.layers.insert(0, Arc::new(layer));
            self.first_layer -= 1;
        }
        if let Some(tensors) = head {
            reserved.push(self.device.reserve(4 * HEAD_ROWS * vocab)?);
            self.head =
                Some(Arc::new(Head::load(&mut Loader::new(&mut gpu, tensors, ledger), architecture)?));
        }
        Ok(gpu.finish()?)
    }
}
