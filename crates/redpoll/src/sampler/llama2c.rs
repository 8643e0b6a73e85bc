//! llama2.c's draw. It sums in `f32` from left to right, which loses enough small terms to move the
//! cutoff, so more exact arithmetic would give a seed other tokens.

use super::{Logits, key};

pub fn draw(logits: &mut Logits, max: f32, temperature: f32, top_p: f32, coin: f32) -> u32 {
    let Logits { values, weights, keys, .. } = logits;
    // A temperature that would overflow a logit is raised to one that is as good as greedy.
    let temperature = temperature.max(1e-20);
    for (weight, logit) in weights.iter_mut().zip(&*values) {
        *weight = (logit / temperature - max / temperature).exp();
    }
    let total: f32 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= total);

    let has_cutoff = top_p > 0.0 && top_p < 1.0;
    let floor = if has_cutoff { (1.0 - top_p) / (weights.len() - 1) as f32 } else { 0.0 };
    let floor = floor.min(1.0 / total).max(f32::MIN_POSITIVE);
    keys.clear();
    keys.extend(
        (0..).zip(&*weights).filter(|&(_, &weight)| weight >= floor).map(|(id, &weight)| key(-weight, id)),
    );
    // The first key at which the running sum passes `target`, or else the last; and the sum there.
    let walk = |keys: &[u64], target: f32| {
        let mut sum = 0.0;
        let passed = keys.iter().position(|&key| {
            sum += weights[key as u32 as usize];
            sum > target
        });
        (passed.unwrap_or(keys.len() - 1), sum)
    };
    let mut kept = 1.0;
    if has_cutoff {
        keys.sort_unstable();
        let (last, sum) = walk(keys, top_p);
        keys.truncate(last + 1);
        kept = sum;
    }
    keys[walk(keys, coin * kept).0] as u32
}
