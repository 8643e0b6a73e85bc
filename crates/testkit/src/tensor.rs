//! Tensors in memory.

use std::collections::BTreeMap;

use redpoll_core::DType;
use redpoll_core::blocks::dequantize;
use redpoll_core::quantize::{Rounding, quantize};

use crate::Rng;
use crate::math::{dot, round_to_8_bits, widen};

/// A model's tensors, under the names that its file has. Tests may edit them before writing it.
pub type Tensors = BTreeMap<String, Tensor>;

/// A tensor as a file stores it, and the values that this stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// Outermost first; a matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// The type of `bytes`.
    pub dtype: DType,
    /// What writers store.
    pub bytes: Vec<u8>,
    /// What the references compute with.
    pub values: Vec<f32>,
}

impl Tensor {
    /// Rounds `values` to `dtype` as rwkv.cpp would.
    pub fn new(shape: &[usize], dtype: DType, values: &[f32]) -> Self {
        Self::rounded(shape, dtype, Rounding::Extremes, values)
    }

    /// This tensor in another type.
    pub fn converted(&self, dtype: DType, rounding: Rounding) -> Self {
        Self::rounded(&self.shape, dtype, rounding, &self.values)
    }

    fn rounded(shape: &[usize], dtype: DType, rounding: Rounding, values: &[f32]) -> Self {
        assert!(dtype.bytes_for(shape[shape.len() - 1]).is_some(), "rows of {shape:?} cannot be {dtype}");
        let mut bytes = vec![0; dtype.bytes_for(values.len()).unwrap()];
        quantize(dtype, rounding, values, &mut bytes);
        Self::stored(shape, dtype, bytes)
    }

    pub(crate) fn stored(shape: &[usize], dtype: DType, bytes: Vec<u8>) -> Self {
        let mut values = vec![0.0; shape.iter().product()];
        dequantize(dtype, &bytes, &mut values);
        Self { shape: shape.to_vec(), dtype, bytes, values }
    }

    /// A random matrix, or a stack of them, that multiplies the size of its input by about `gain`.
    pub(crate) fn matrix(rng: &mut Rng, shape: &[usize], dtype: DType, gain: f32) -> Self {
        let deviation = gain / (shape[shape.len() - 1] as f32).sqrt();
        Self::new(shape, dtype, &rng.normals(shape.iter().product(), deviation))
    }
}

/// The tensors whose names start with a prefix, as a reference sees them.
pub(crate) struct Scope<'a> {
    pub tensors: &'a Tensors,
    pub prefix: String,
    pub round_activations: bool,
}

impl Scope<'_> {
    pub fn within(&self, part: &str) -> Self {
        Self { prefix: format!("{}{part}.", self.prefix), ..*self }
    }

    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(&format!("{}{name}", self.prefix))
    }

    pub fn get(&self, name: &str) -> &Tensor {
        self.find(name).unwrap_or_else(|| panic!("no tensor {}{name}", self.prefix))
    }

    pub fn vector(&self, name: &str) -> Vec<f64> {
        widen(&self.get(name).values)
    }

    /// Entry `index` of the outermost dimension.
    pub fn row(&self, name: &str, index: usize) -> Vec<f64> {
        let Tensor { shape, values, .. } = self.get(name);
        let len = values.len() / shape[0];
        widen(&values[index * len..][..len])
    }

    /// The matrix `name` times `x`.
    pub fn times(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let Tensor { shape, dtype, values, .. } = self.get(name);
        let x = if self.round_activations && dtype.is_quantized() { &round_to_8_bits(x) } else { x };
        values.chunks(shape[1]).map(|row| dot(row, x)).collect()
    }
}
