//! Distances between results. The expected side always comes first, and a NaN gives a NaN, which
//! fails any `< limit`.

use crate::math::{dot, widen, zip};

/// ‖actual − expected‖ / ‖expected‖, and 0 where the two are equal.
pub fn relative_error(expected: &[impl Copy + Into<f64>], actual: &[impl Copy + Into<f64>]) -> f64 {
    let expected = widen(expected);
    let miss = zip(&expected, &widen(actual), |a, b| a - b);
    let squares = dot(&miss, &miss);
    if squares == 0.0 { 0.0 } else { (squares / dot(&expected, &expected)).sqrt() }
}

/// KL(softmax(expected) ‖ softmax(actual)) in nats, from two rows of logits.
pub fn kl(expected: &[f32], actual: &[f32]) -> f64 {
    let log_softmax = |logits: &[f32]| {
        let logits = widen(logits);
        let top = logits.iter().copied().fold(f64::MIN, f64::max);
        let total = top + logits.iter().map(|x| (x - top).exp()).sum::<f64>().ln();
        logits.iter().map(|x| x - total).collect::<Vec<_>>()
    };
    zip(&log_softmax(expected), &log_softmax(actual), |p, q| p.exp() * (p - q)).iter().sum()
}

/// The mean of [`kl`] over rows.
pub fn mean_kl(expected: &[impl AsRef<[f32]>], actual: &[impl AsRef<[f32]>]) -> f64 {
    assert_eq!(expected.len(), actual.len(), "rows");
    expected.iter().zip(actual).map(|(p, q)| kl(p.as_ref(), q.as_ref())).sum::<f64>() / expected.len() as f64
}

/// The id of the greatest logit, the lowest among equals.
pub fn argmax(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measures_give_known_values() {
        assert_eq!(relative_error(&[3.0, 4.0], &[3.0f32, 5.0]), 0.2);
        // (1/2, 1/2) against (1/4, 3/4).
        assert!((kl(&[7.0, 7.0], &[0.0, 3f32.ln()]) - (4.0f64 / 3.0).ln() / 2.0).abs() < 1e-7);
        assert_eq!(argmax(&[1.0, 2.0, 2.0]), 1);
        assert!(relative_error(&[1.0], &[f32::NAN]).is_nan() && kl(&[1.0, 2.0], &[1.0, f32::NAN]).is_nan());
    }
}
