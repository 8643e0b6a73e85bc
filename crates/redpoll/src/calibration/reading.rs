//! Reads every window through one layer before the next, so that only one layer's moments are held.

use std::{collections::BTreeMap, sync::Arc};

use redpoll_calibration::Moments;
use redpoll_core::backend::{Backend, FixedShape, Segment, SlotShape};
use redpoll_cpu::{Cpu, State as Memory};

use crate::{
    Model, Result,
    arch::Scratch,
    encoder::{self, Text},
    network::Network,
};

/// The moments of each input, under the names of the matrices that read it.
pub(super) type Inputs = BTreeMap<Vec<Arc<str>>, Moments>;

/// Windows of tokens on their way through a network.
pub(super) struct Reading<'a> {
    network: &'a Network,
    /// Each window's tokens, and what its layers so far have left for the later ones.
    windows: Vec<(Vec<u32>, Scratch<Cpu>)>,
    scratch: Scratch<Cpu>,
}

impl<'a> Reading<'a> {
    pub fn new(model: &'a Model, windows: Vec<Vec<u32>>, cpu: &mut Cpu) -> Result<Self> {
        let network = &model.0.network;
        let mut windows: Vec<_> = windows.into_iter().map(|tokens| (tokens, Scratch::default())).collect();
        if network.encoder.is_none() {
            for (tokens, lasting) in &mut windows {
                let segment = Segment { state: &mut Memory::new(&[])?, position: 0, rows: 0..tokens.len() };
                network.entrance.run(cpu, &[segment], tokens, lasting);
            }
        }
        Ok(Self { network, windows, scratch: Scratch::default() })
    }

    /// The layers and then the head. An encoder is small, and is one stage.
    pub fn stages(&self) -> usize {
        self.network.layers.len() + 1
    }

    /// Runs the next `stage`, and sums the inputs of the matrices that are `wanted`.
    pub fn read(&mut self, stage: usize, cpu: &mut Cpu, wanted: impl Fn(&str) -> bool) -> Result<Inputs> {
        let Self { network, windows, scratch } = self;
        // A step claims memory in every slot, so the other layers get the smallest that there is.
        let mut shapes = vec![SlotShape::Fixed(FixedShape::convolution(1, 2)); stage];
        shapes.extend(network.state_shape.get(stage));
        let mut inputs = Inputs::new();
        for (tokens, lasting) in windows {
            let mut segments =
                [Segment { state: &mut Memory::new(&shapes)?, position: 0, rows: 0..tokens.len() }];
            cpu.begin(&mut segments)?;
            scratch.swap_lasting(lasting);
            let observed = cpu.observe(|cpu| {
                if let Some(layer) = network.layers.get(stage) {
                    layer.run(cpu, &mut segments, tokens, scratch);
                } else if let Some(head) = &network.head {
                    head.run(cpu, &(0..tokens.len() as u32).collect::<Vec<_>>(), true, scratch);
                } else if let Some(encoder) = &network.encoder {
                    let text = Text { tokens: tokens.clone(), types: vec![0; tokens.len()] };
                    encoder.run(cpu, &[text], &mut encoder::Scratch::default());
                }
            });
            scratch.swap_lasting(lasting);
            for seen in observed.into_iter().filter(|seen| seen.matrices.iter().any(|name| wanted(name))) {
                let moments =
                    inputs.entry(seen.matrices).or_insert_with(|| Moments::new(seen.inputs.width()));
                moments.add(cpu, seen.inputs.values())?;
            }
        }
        Ok(inputs)
    }
}
