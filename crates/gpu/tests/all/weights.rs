//! Matrices of random codes and factors, which cover more than a quantizer would choose.

use redpoll_core::{
    ALL_TYPES, DType,
    backend::{Backend, BackendError, Weights},
    blocks::RUN,
    quantize::{Rounding, quantize},
};
use redpoll_testkit::{Rng, write_random_block};

pub fn every_dtype() -> impl Iterator<Item = DType> {
    ALL_TYPES.iter().copied().filter(|dtype| !dtype.is_rotated())
}

pub struct Stored {
    dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// After one spare byte, since a file's tensors can have any alignment.
    bytes: Vec<u8>,
}

impl Stored {
    /// Weights of a size near 1.
    pub fn random(rng: &mut Rng, dtype: DType, rows: usize, columns: usize) -> Self {
        let mut bytes = vec![0; 1 + dtype.bytes_for(rows * columns).unwrap()];
        if dtype.is_quantized() {
            bytes[1..]
                .chunks_mut(dtype.block_bytes())
                .for_each(|block| write_random_block(rng, dtype, None, block));
        } else {
            quantize(dtype, Rounding::default(), &rng.normals(rows * columns, 1.0), &mut bytes[1..]);
        }
        Self { dtype, rows, columns, bytes }
    }

    pub fn try_upload<B: Backend>(&self, backend: &mut B) -> Result<B::Matrix, BackendError> {
        let &Self { dtype, rows, columns, .. } = self;
        backend.matrix(Weights::new(dtype, [rows, columns], &self.bytes[1..]))
    }

    pub fn upload<B: Backend>(&self, backend: &mut B) -> B::Matrix {
        self.try_upload(backend).unwrap()
    }
}

/// Rows whose 8-bit rounding changes them, but is far from any tie, where back ends may differ.
pub fn untied_inputs(rng: &mut Rng, len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    for run in values.chunks_mut(RUN) {
        let scale = rng.uniform(0.005, 0.02);
        run.fill_with(|| scale * (rng.below(253) as f32 - 126.0 + rng.uniform(-0.45, 0.45)));
        run[rng.below(run.len())] = scale * [127.0, -127.0][rng.below(2)];
    }
    values
}
