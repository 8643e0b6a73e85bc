//! Passes over the whole vocabulary, written in lanes so that the compiler vectorises them.

const LANES: usize = 16;
/// The greatest count for which [`floor_of_highest`] has a useful answer.
pub const MOST_HIGHEST: usize = 256;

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
    let mut maxima = lane_maxima::<MOST_HIGHEST>(values);
    if count > MOST_HIGHEST {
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

/// A bound such that the weights which reach it make up `share` of their `total`, and are not many more
/// than that needs.
pub fn floor_of_share(weights: &[f32], total: f64, share: f64) -> f32 {
    // All the weights below this together have less than the rest.
    let mut floor = (((1.0 - share) * total / weights.len() as f64) as f32).max(f32::MIN_POSITIVE);
    // Selecting among the few that a sharp distribution leaves is cheaper than another pass.
    while weights.iter().step_by(64).filter(|&&weight| weight >= floor).count() > 16 {
        let higher = 4.0 * floor;
        // The margin covers the rounding of the sums.
        if sum(weights, |weight| if weight >= higher { weight } else { 0.0 }) < (share + 1e-5) * total {
            break;
        }
        floor = higher;
    }
    floor
}

/// Short runs are summed in `f32`, which is faster and loses little.
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let run_sum = |run: &[f32]| -> f64 {
        let (chunks, rest) = run.as_chunks::<LANES>();
        let mut sums = [0.0; LANES];
        for chunk in chunks {
            sums.iter_mut().zip(chunk).for_each(|(sum, &value)| *sum += term(value));
        }
        sums.into_iter().chain(rest.iter().map(|&value| term(value))).map(f64::from).sum()
    };
    values.chunks(64 * LANES).map(run_sum).sum()
}

/// Sets each weight to `exp((logit − max) / temperature)`, and returns their sum.
pub fn exponentiate(logits: &[f32], max: f32, temperature: f32, weights: &mut [f32]) -> f64 {
    let scale = exponent_scale(temperature);
    for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = exp2((logit - max) * scale);
    }
    sum(weights, |weight| weight)
}

/// What makes a logit a power of two.
pub fn exponent_scale(temperature: f32) -> f32 {
    (std::f32::consts::LOG2_E / temperature).min(f32::MAX)
}

/// `2ˣ` for `x ≤ 0`: exactly 1 at 0, and 0 from −126.5 down. Unlike the system's, it vectorises, and is
/// the same on every system.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    // Adding 1.5 · 2²³ rounds to a whole number n, and leaves n + 127 in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // (2ʳ − 1) / r for |r| ≤ ½, fitted to a relative error of 1e-7 in 2ʳ.
    #[allow(clippy::approx_constant, reason = "the fit moved it off ln 2")]
    const C: [f32; 5] = [0.693_147, 0.240_222_42, 0.055_507_336, 0.009_671_513, 0.001_326_472_7];
    let x = if x > -127.0 { x } else { -127.0 };
    let rounded = x + ROUNDER;
    let r = x - (rounded - ROUNDER);
    // In pairs rather than by Horner's rule, whose long chain leaves the CPU waiting.
    let square = r * r;
    let series = (1.0 + C[0] * r) + square * ((C[1] + C[2] * r) + square * (C[3] + C[4] * r));
    series * f32::from_bits(rounded.to_bits() << 23)
}
