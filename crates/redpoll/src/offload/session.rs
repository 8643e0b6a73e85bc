//! A runner's work on a GPU.

use std::mem;

use redpoll_core::{
    backend::{Backend, Segment},
    recycle,
};
use redpoll_cpu::Cpu;
use redpoll_gpu::Gpu;

use super::{Offloaded, Share};
use crate::{Result, arch::Scratch};

/// The GPU's half of a runner.
pub(crate) struct Session {
    weights: Offloaded,
    gpu: Gpu,
    scratch: Scratch<Gpu>,
    /// Kept for its memory.
    segments: Vec<Segment<'static, Gpu>>,
}

impl Session {
    pub fn new(weights: &Offloaded) -> Self {
        Self {
            weights: weights.clone(),
            gpu: Gpu::new(&weights.device),
            scratch: Scratch::default(),
            segments: Vec::new(),
        }
    }

    /// Makes room in the states, which are on the device, for their rows of a step.
    pub fn begin<'a>(&mut self, states: impl Iterator<Item = Share<'a>>) -> Result<()> {
        let mut batch = self.batch(states)?;
        self.gpu.begin(&mut batch)?;
        self.segments = recycle(batch);
        Ok(())
    }

    /// Records the rest of the step that the CPU has taken as far as `from`.
    pub fn run_layers<'a>(
        &mut self,
        states: impl Iterator<Item = Share<'a>>,
        tokens: &[u32],
        from: &Scratch<Cpu>,
    ) -> Result<()> {
        let mut batch = self.batch(states)?;
        self.scratch.take_over(&mut self.gpu, from);
        for layer in &self.weights.layers {
            layer.run(&mut self.gpu, &mut batch, tokens, &mut self.scratch);
        }
        self.segments = recycle(batch);
        Ok(())
    }

    fn batch<'a>(&mut self, states: impl Iterator<Item = Share<'a>>) -> Result<Vec<Segment<'a, Gpu>>> {
        let mut batch = recycle(mem::take(&mut self.segments));
        for (resident, position, rows) in states {
            let state = resident.as_mut().expect("the runner has placed its states").own()?;
            batch.push(Segment { state, position, rows });
        }
        Ok(batch)
    }

    /// Runs the head, which must be on the device, over some `rows` of the step.
    pub fn read_head(&mut self, rows: &[u32], wants_logits: bool, values: &mut [f32]) -> Result<()> {
        let head = self.weights.head.as_ref().expect("one device has the head");
        let output = head.run(&mut self.gpu, rows, wants_logits, &mut self.scratch);
        Ok(self.gpu.read(output, values)?)
    }

    /// Gives the CPU's head some `rows` of the step.
    pub fn hand_back(&mut self, rows: &[u32], to: &mut Scratch<Cpu>) -> Result<()> {
        Ok(self.scratch.hand_back(&mut self.gpu, rows, to)?)
    }

    /// Submits a step of which nothing is read.
    pub fn finish(&mut self) -> Result<()> {
        Ok(self.gpu.finish()?)
    }
}
