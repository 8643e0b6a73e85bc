//! Passes over the whole vocabulary, written in lanes so that the compiler vectorises them.

const LANES: usize = 16;

/// The greatest value in each of `N` interleaved lanes.
fn lane_maxima<const N: usize>(values: &[f32]) -> [f32; N] {
    let mut maxima = [f32::NEG_INFINITY; N];
    let mut take = |chunk: &[f32]| {
        for (max, &value) in maxima.iter_mut().zip(chunk) {
            *max = if value > *max { value } else { *max };
        }
    };
    let (chunks, rest) = values.as_chunks::<N>();
    chunks.iter().for_each(|chunk| take(chunk));
    take(rest);
    maxima
}

pub fn max(values: &[f32]) -> f32 {
    lane_maxima::<LANES>(values).into_iter().fold(f32::NEG_INFINITY, f32::max)
}

pub fn all_finite(values: &[f32]) -> bool {
    // Without an early exit, this vectorises.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// A bound that the `count` highest values all reach, and few others do.
pub fn floor_of_highest(values: &[f32], count: usize) -> f32 {
    let mut maxima = lane_maxima::<256>(values);
    if count > maxima.len() {
        return f32::NEG_INFINITY;
    }
    *maxima.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1
}

/// Lists the indices of the values that reach `floor`.
pub fn gather(values: &[f32], floor: f32, indices: &mut Vec<u32>) {
    indices.clear();
    let mut take = |start: usize, chunk: &[f32]| {
        indices.extend(
            (start as u32..).zip(chunk).filter(|&(_, &value)| value >= floor).map(|(index, _)| index),
        );
    };
    let (chunks, rest) = values.as_chunks::<LANES>();
    for (index, chunk) in chunks.iter().enumerate() {
        if chunk.iter().fold(false, |any, &value| any | (value >= floor)) {
            take(index * LANES, chunk);
        }
    }
    take(chunks.len() * LANES, rest);
}

/// Sets each weight to `exp((logit − max) / temperature)`, and returns their sum.
pub fn exponentiate(logits: &[f32], max: f32, temperature: f32, weights: &mut [f32]) -> f64 {
    let scale = temperature.recip().min(f32::MAX);
    for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = exp((logit - max) * scale);
    }
    let (chunks, rest) = weights.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, &weight)| *sum += f64::from(weight));
    }
    sums.into_iter().chain(rest.iter().copied().map(f64::from)).sum()
}

/// `eˣ` for `x ≤ 0`: exactly 1 at 0, and 0 below −60, where no draw could notice it. Unlike the
/// system's, it vectorises, and gives a seed the same tokens on every system.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LEAST: f32 = -60.0;
    // Adding 1.5 · 2²³ rounds to a whole number n, and leaves n + 127 in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let power = (if x > LEAST { x } else { LEAST }) * std::f32::consts::LOG2_E;
    let rounded = power + ROUNDER;
    let r = (power - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let series = 1.0
        + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    if x > LEAST { series * f32::from_bits(rounded.to_bits() << 23) } else { 0.0 }
}
