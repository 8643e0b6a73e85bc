//! Matrices of random codes and factors, which cover more than a quantizer would choose.

use std::array;

use half::f16;
use redpoll_core::{
    DType,
    backend::{Backend, BackendError, Weights},
    blocks::{RUN, Run, Scale},
    quantize::{Rounding, quantize, write_run},
};
use redpoll_testkit::Rng;

pub fn every_dtype() -> impl Iterator<Item = DType> {
    DType::NAMED.iter().copied().chain([DType::Q8_F32])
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
            bytes[1..].chunks_mut(dtype.block_bytes()).for_each(|block| write_block(rng, dtype, block));
        } else {
            quantize(dtype, Rounding::default(), &rng.normals(rows * columns, 1.0), &mut bytes[1..]);
        }
        Self { dtype, rows, columns, bytes }
    }

    pub fn try_upload<B: Backend>(&self, backend: &mut B) -> Result<B::Matrix, BackendError> {
        let &Self { dtype, rows, columns, .. } = self;
        backend.matrix(Weights { dtype, rows, columns, bytes: &self.bytes[1..] })
    }

    pub fn upload<B: Backend>(&self, backend: &mut B) -> B::Matrix {
        self.try_upload(backend).unwrap()
    }
}

fn write_block(rng: &mut Rng, dtype: DType, block: &mut [u8]) {
    let (levels, sub_levels) = match dtype {
        DType::Q4_0 | DType::Q4_1 => (16, 1),
        DType::Q5_0 | DType::Q5_1 => (32, 1),
        DType::Q4_K => (16, 64),
        DType::Q5_K => (32, 64),
        DType::Q6_K => (64, 256),
        _ => (256, 1),
    };
    let scale = rng.uniform(-4.0, 4.0) / (levels * sub_levels) as f32;
    let min = f16::from_f32(rng.uniform(-1.0, 1.0) / sub_levels as f32);
    for index in 0..dtype.block_len() / RUN {
        let run = Run {
            codes: array::from_fn(|_| rng.below(levels) as u8),
            zero: 0,
            scale: if dtype == DType::Q8_F32 {
                Scale::Single(scale)
            } else {
                Scale::Half(f16::from_f32(scale))
            },
            sub_scales: array::from_fn(|_| rng.below(sub_levels) as i8),
            min,
            sub_min: -(rng.below(sub_levels.min(64)) as i8),
        };
        write_run(dtype, &run, block, index);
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
