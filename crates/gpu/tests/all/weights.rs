//! Matrices of random codes and factors, which cover more than a quantizer would choose.

use half::f16;
use redpoll_core::{
    ALL_TYPES, DType, Scales,
    backend::{Backend, BackendError, Weights},
    blocks::{Blocks, RUN, Run, Scale},
    quantize::{Rounding, quantize},
};
use redpoll_testkit::Rng;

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
            bytes[1..].chunks_mut(dtype.block_bytes()).for_each(|block| write_block(rng, dtype, block));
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

fn write_block(rng: &mut Rng, dtype: DType, block: &mut [u8]) {
    let blocks = Blocks::of(dtype);
    let coding = blocks.coding;
    let noise: Vec<_> = block.iter().map(|_| rng.bits() as u8).collect();
    let mut runs: Vec<_> = (0..coding.scales.block_runs()).map(|part| blocks.read(&noise, part)).collect();
    let size = |integers: &[i8]| integers.iter().map(|&x| f32::from(x).abs()).fold(1.0, f32::max);
    let most = |of: &dyn Fn(&Run) -> f32| runs.iter().map(of).fold(1.0, f32::max);
    let reach = most(&|run| size(&coding.levels_of(run.codes)) * size(&run.sub_scales)) * coding.unit();
    let scale = rng.uniform(-2.0, 2.0) / reach;
    let min = rng.uniform(-1.0, 1.0) / most(&|run| size(&run.sub_mins));
    for (part, run) in runs.iter_mut().enumerate() {
        run.scale = match coding.scales {
            Scales::Single => Scale::Single(scale),
            _ => Scale::Half(f16::from_f32(scale)),
        };
        run.min = f16::from_f32(min);
        blocks.write(run, block, part);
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
