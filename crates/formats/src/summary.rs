//! What can be told about a model before its weights are at hand.

use std::cmp::Reverse;

use redpoll_core::DType;

use crate::Architecture;

/// A model that can run, as its `config.json` or the header of its GGUF file describes it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// As [`Architecture::name`], though RWKV's may lack the generation.
    pub name: &'static str,
    /// `None` for RWKV, whose sizes are read from its tensors.
    pub architecture: Option<Architecture>,
    /// Number of weights, or 0 if the settings do not tell. Those of a `config.json` leave biases out.
    pub parameters: u64,
    /// The bytes of weights in each type, most first. It is empty if the settings do not tell, as for one
    /// part of a split file.
    pub weight_bytes: Vec<(DType, u64)>,
}

impl Summary {
    pub(crate) fn rwkv(name: &'static str) -> Self {
        Self { name, architecture: None, parameters: 0, weight_bytes: Vec::new() }
    }

    /// Counts the tensors that `architecture` calls for, which leaves out a decoder's own head.
    pub(crate) fn of(architecture: Architecture) -> Self {
        let shapes: Box<dyn Iterator<Item = (String, Vec<usize>)>> = match &architecture {
            Architecture::Decoder(config) => Box::new(config.tensor_shapes()),
            Architecture::Encoder(config) => Box::new(config.tensor_shapes().into_iter()),
            Architecture::Rwkv(_) => Box::new(std::iter::empty()),
        };
        let parameters = shapes.map(|(_, shape)| count(&shape)).fold(0, u64::saturating_add);
        Self {
            name: architecture.name(),
            architecture: Some(architecture),
            parameters,
            weight_bytes: Vec::new(),
        }
    }

    /// Takes the totals from the type and shape of every tensor.
    pub(crate) fn with_weights<'a>(mut self, tensors: impl Iterator<Item = (DType, &'a [usize])>) -> Self {
        self.parameters = 0;
        for (dtype, shape) in tensors {
            self.parameters = self.parameters.saturating_add(count(shape));
            let bytes = crate::tensor::byte_size(dtype, shape).unwrap_or(0) as u64;
            match self.weight_bytes.iter_mut().find(|(seen, _)| *seen == dtype) {
                Some((_, total)) => *total = total.saturating_add(bytes),
                None => self.weight_bytes.push((dtype, bytes)),
            }
        }
        self.weight_bytes.sort_by_key(|&(_, bytes)| Reverse(bytes));
        self
    }
}

/// The values in a shape that nothing has checked yet.
fn count(shape: &[usize]) -> u64 {
    shape.iter().map(|&axis| axis as u64).fold(1, u64::saturating_mul)
}
