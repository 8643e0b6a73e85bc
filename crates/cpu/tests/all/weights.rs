//! Matrices made of random bytes, so that they have codes and factors which no quantizer would choose.

use half::{bf16, f16};
use redpoll_core::{
    ALL_TYPES, DType,
    backend::{Backend, Weights},
    blocks::dequantize,
};
use redpoll_cpu::{Cpu, Matrix};
use redpoll_testkit::{Rng, write_random_block};

use crate::rig::{Expected, Table, dot, widen};

/// The rotated types have tests of their own.
pub fn every_dtype() -> impl Iterator<Item = DType> {
    ALL_TYPES.iter().copied().filter(|dtype| !dtype.is_rotated())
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

    pub fn weights(&self) -> Weights<'_> {
        Weights::new(self.dtype, [self.table.rows(), self.table.width], &self.bytes[1..])
    }

    pub fn upload(&self, cpu: &mut Cpu) -> Matrix {
        cpu.matrix(self.weights()).unwrap()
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
        DType::F32 => block.copy_from_slice(&rng.normal().to_le_bytes()),
        DType::F16 => block.copy_from_slice(&f16::from_f32(rng.normal()).to_le_bytes()),
        DType::BF16 => block.copy_from_slice(&bf16::from_f32(rng.normal()).to_le_bytes()),
        _ => write_random_block(rng, dtype, fill, block),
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

#[test]
fn a_matrix_stays_near_its_stored_size_or_says_what_it_is_widened_to() {
    let (mut rng, mut cpu) = (Rng::new(10), Cpu::new(redpoll_cpu::Isa::best(), 1));
    for dtype in every_dtype() {
        let stored = dtype.bytes_for(32 * 256).unwrap() as u64;
        let packed = Stored::random(&mut rng, dtype, 32, 256).upload(&mut cpu).bytes() as u64;
        match dtype.widened_bytes(stored) {
            Some(widened) => assert_eq!(packed, widened, "{dtype}"),
            None => assert!(packed * 100 <= stored * 104, "{dtype}: {packed} of {stored}"),
        }
    }
}
