//! Matrices made of random bytes, so that they have codes and factors which no quantizer would choose.

use half::{bf16, f16};
use redpoll_core::{
    DType,
    backend::{Backend, Weights},
    blocks::dequantize,
};
use redpoll_cpu::{Cpu, Matrix};
use redpoll_testkit::Rng;

use crate::rig::{Expected, Table, dot, widen};

pub fn every_dtype() -> impl Iterator<Item = DType> {
    DType::NAMED.iter().copied().chain([DType::Q8_F32])
}

/// A stored matrix, and the values that it stands for.
pub struct Stored {
    dtype: DType,
    /// After one spare byte, since a file's tensors can have any alignment.
    bytes: Vec<u8>,
    pub table: Table,
}

impl Stored {
    pub fn new(dtype: DType, columns: usize, bytes: &[u8]) -> Self {
        let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
        dequantize(dtype, bytes, &mut values);
        Self { dtype, bytes: [&[0], bytes].concat(), table: Table { width: columns, values } }
    }

    /// Weights of a size near 1.
    pub fn random(rng: &mut Rng, dtype: DType, rows: usize, columns: usize) -> Self {
        Self::with_codes(rng, dtype, (rows, columns), |_| None)
    }

    /// In each row for which `fill` gives a byte, every byte of codes is that one.
    pub fn with_codes(
        rng: &mut Rng,
        dtype: DType,
        (rows, columns): (usize, usize),
        fill: impl Fn(usize) -> Option<u8>,
    ) -> Self {
        let mut bytes = vec![0; dtype.bytes_for(rows * columns).unwrap()];
        for (index, block) in bytes.chunks_mut(dtype.block_bytes()).enumerate() {
            write_block(rng, dtype, fill(index * dtype.block_len() / columns), block);
        }
        Self::new(dtype, columns, &bytes)
    }

    pub fn upload(&self, cpu: &mut Cpu) -> Matrix {
        let (rows, columns) = (self.table.rows(), self.table.width);
        cpu.matrix(Weights { dtype: self.dtype, rows, columns, bytes: &self.bytes[1..] }).unwrap()
    }

    /// The matrix times each of `inputs`.
    pub fn times(&self, inputs: impl Iterator<Item = Vec<f64>>) -> Vec<Expected> {
        let weights = widen(&self.table.values);
        let (largest, mut products) = (largest(&weights), Vec::new());
        for mut x in inputs {
            let doubt =
                if self.dtype.is_quantized() { x.chunks_mut(32).map(round_to_8_bits).sum() } else { 0.0 };
            let slack = largest * (doubt + 3e-7 * x.iter().map(|x| x.abs()).sum::<f64>());
            products.extend(weights.chunks(x.len()).map(|row| Expected { value: dot(row, &x), slack }));
        }
        products
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// Returns the steps of the values that lie so near a tie that `f32` may round them the other way.
fn round_to_8_bits(run: &mut [f64]) -> f64 {
    let (step, mut doubt) = (largest(run) / 127.0, 0.0);
    for value in run.iter_mut().filter(|_| step > 0.0) {
        let steps = *value / step;
        if (steps - steps.round()).abs() > 0.4999 {
            doubt += step;
        }
        *value = steps.round() * step;
    }
    doubt
}

fn write_block(rng: &mut Rng, dtype: DType, fill: Option<u8>, block: &mut [u8]) {
    match dtype {
        DType::F32 => return block.copy_from_slice(&rng.normal().to_le_bytes()),
        DType::F16 => return block.copy_from_slice(&f16::from_f32(rng.normal()).to_le_bytes()),
        DType::BF16 => return block.copy_from_slice(&bf16::from_f32(rng.normal()).to_le_bytes()),
        _ => block.fill_with(|| fill.unwrap_or_else(|| rng.bits() as u8)),
    }
    // Where each float factor is, with the most that it multiplies, and where the sub-scales are.
    let (factors, sub_scales): (&[(usize, f32)], _) = match dtype {
        DType::Q4_0 => (&[(0, 8.0)], 0..0),
        DType::Q4_1 => (&[(0, 15.0), (2, 1.0)], 0..0),
        DType::Q5_0 => (&[(0, 16.0)], 0..0),
        DType::Q5_1 => (&[(0, 31.0), (2, 1.0)], 0..0),
        DType::Q8_0 | DType::Q8_F32 => (&[(0, 128.0)], 0..0),
        DType::Q4_K => (&[(0, 15.0 * 63.0), (2, 63.0)], 4..16),
        DType::Q5_K => (&[(0, 31.0 * 63.0), (2, 63.0)], 4..16),
        DType::Q6_K => (&[(208, 32.0 * 128.0)], 192..208),
        other => panic!("{other} needs a block layout here"),
    };
    block[sub_scales].fill_with(|| rng.bits() as u8);
    for &(at, reach) in factors {
        let factor = rng.uniform(0.5, 2.0) / reach * [1.0, -1.0][rng.below(2)];
        match dtype {
            DType::Q8_F32 => block[..4].copy_from_slice(&factor.to_le_bytes()),
            _ => block[at..at + 2].copy_from_slice(&f16::from_f32(factor).to_le_bytes()),
        }
    }
}

#[test]
fn a_matrix_unpacks_to_the_bytes_that_it_was_packed_from() {
    let (mut rng, mut cpu) = (Rng::new(9), Cpu::new(redpoll_cpu::Isa::best(), 2));
    for dtype in every_dtype() {
        let stored = Stored::random(&mut rng, dtype, 35, if dtype.is_quantized() { 512 } else { 37 });
        let mut bytes = vec![0; stored.bytes.len() - 1];
        stored.upload(&mut cpu).unpack(&mut bytes, cpu.pool());
        assert!(bytes == stored.bytes[1..], "{dtype}");
    }
}
