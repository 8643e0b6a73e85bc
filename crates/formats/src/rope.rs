//! The ways of stretching rotary position encoding, each reduced to one divisor a frequency.

use std::f64::consts::TAU;

use crate::{
    Rope,
    error::{Result, ensure},
};

/// A stretch by some factor of the `trained` context.
pub(crate) enum Scaling {
    /// Every frequency alike.
    Linear,
    /// Frequencies that turn fewer than `low` times in the trained context are stretched, those
    /// above `high` are kept, and those between are blended by their number of turns.
    Llama3 { trained: f64, low: f64, high: f64 },
    /// Likewise between `slow` and `fast` turns, but blended by index, which `truncate` rounds.
    Yarn { trained: f64, slow: f64, fast: f64, truncate: bool },
}

/// YaRN's gain on queries and keys.
pub(crate) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl Rope {
    pub(crate) fn plain(base: f32) -> Self {
        Self { base, divisors: None, magnitude: 1.0 }
    }

    /// Applies `scaling` on top of the present divisors.
    pub(crate) fn stretch(&mut self, head_size: usize, factor: f64, scaling: &Scaling) {
        let (base, size) = (f64::from(self.base), head_size as f64);
        let stretched_share = |index: f64| match *scaling {
            Scaling::Linear => 1.0,
            Scaling::Llama3 { trained, low, high } => {
                let turns = trained * base.powf(-2.0 * index / size) / TAU;
                (high - turns) / (high - low)
            }
            Scaling::Yarn { trained, slow, fast, truncate } => {
                let index_of = |turns: f64| size * (trained / (turns * TAU)).ln() / (2.0 * base.ln());
                let (first, last) = (index_of(fast), index_of(slow));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(size - 1.0));
                (index - first) / (last - first).max(0.001)
            }
        };
        let divisors = self.divisors.get_or_insert_with(|| vec![1.0; head_size / 2]);
        for (index, divisor) in divisors.iter_mut().enumerate() {
            let share = stretched_share(index as f64).clamp(0.0, 1.0);
            *divisor = (f64::from(*divisor) / (share / factor + (1.0 - share))) as f32;
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let mut numbers = self.divisors.iter().flatten().chain([&self.magnitude]);
        let sound = numbers.all(|number| number.is_finite() && *number > 0.0);
        ensure!(sound, Invalid, "the RoPE scaling has a factor that is not a positive number");
        Ok(())
    }
}
