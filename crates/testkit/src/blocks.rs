//! Quantized blocks with codes and factors that no quantizer would choose.

use half::f16;
use redpoll_core::{
    DType, Scales,
    blocks::{Blocks, Run, Scale},
};

use crate::Rng;

/// Writes one `block` of a quantized `dtype`, with weights of a size near 1. Every byte of its codes is
/// `fill`, or is random.
pub fn write_random_block(rng: &mut Rng, dtype: DType, fill: Option<u8>, block: &mut [u8]) {
    block.fill_with(|| fill.unwrap_or_else(|| rng.bits() as u8));
    let blocks = Blocks::of(dtype);
    let coding = blocks.coding;
    let mut noise = vec![0; block.len()];
    noise.fill_with(|| rng.bits() as u8);
    // Only the codes are the block's own. Its small factors are random, and its float ones are chosen.
    let mut runs: Vec<_> = (0..coding.scales.block_runs())
        .map(|part| Run { codes: blocks.read(block, part).codes, ..blocks.read(&noise, part) })
        .collect();
    let size = |integers: &[i8]| integers.iter().map(|&x| f32::from(x).abs()).fold(1.0, f32::max);
    let most = |of: &dyn Fn(&Run) -> f32| runs.iter().map(of).fold(1.0, f32::max);
    let mut factor = |reach: f32| rng.uniform(0.5, 2.0) / reach * [1.0, -1.0][rng.below(2)];
    let scale =
        factor(most(&|run| size(&coding.levels_of(run.codes)) * size(&run.sub_scales)) * coding.unit());
    let min = factor(most(&|run| size(&run.sub_mins)));
    block.fill(0);
    for (part, run) in runs.iter_mut().enumerate() {
        run.scale = match coding.scales {
            Scales::Single => Scale::Single(scale),
            _ => Scale::Half(f16::from_f32(scale)),
        };
        run.min = f16::from_f32(min);
        blocks.write(run, block, part);
    }
}
