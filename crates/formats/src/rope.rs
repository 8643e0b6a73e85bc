//! Rotary position encoding, and the ways of stretching it, each reduced to one divisor a frequency.

use std::f64::consts::TAU;

use crate::error::{Result, ensure};

/// Rotary position encoding. For `i < size / 2`, values `i` and `i + size / 2` of each query and key head
/// turn by `position · base^(−2i / size) / divisors[i]`, and are then multiplied by `magnitude`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The channels of a head that turn: even, and at most all of them. The rest stay as they are.
    pub size: usize,
    /// θ.
    pub base: f32,
    /// `size / 2` factors, which express linear, Llama 3 and YaRN scaling; `None` is all ones.
    pub divisors: Option<Vec<f32>>,
    /// 1 except under YaRN.
    pub magnitude: f32,
    /// Where the divisors came from, if GGUF has keys for that. Only a writer needs it.
    pub stretch: Option<Stretch>,
}

/// A stretch of the trained context by some factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub(crate) factor: f64,
    pub(crate) scaling: Scaling,
}

/// Which frequencies a [`Stretch`] slows down.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// An encoding with no scaling.
    pub fn plain(size: usize, base: f32) -> Self {
        Self { size, base, divisors: None, magnitude: 1.0, stretch: None }
    }

    /// Applies `stretch` on top of the present divisors.
    pub(crate) fn apply(&mut self, stretch: Stretch) {
        let Stretch { factor, scaling } = stretch;
        let has_keys = self.divisors.is_none() && !matches!(scaling, Scaling::Llama3 { .. });
        self.stretch = has_keys.then_some(stretch);
        let base = f64::from(self.base);
        let size = self.size as f64;
        let stretched_share = |index: f64| match scaling {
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
        let divisors = self.divisors.get_or_insert_with(|| vec![1.0; self.size / 2]);
        for (index, divisor) in divisors.iter_mut().enumerate() {
            let share = stretched_share(index as f64).clamp(0.0, 1.0);
            *divisor = (f64::from(*divisor) / (share / factor + (1.0 - share))) as f32;
        }
    }

    pub(crate) fn check(&self, head_size: usize) -> Result<()> {
        let Self { size, base, .. } = *self;
        let fits = (2..=head_size).contains(&size) && size.is_multiple_of(2);
        ensure!(fits, Invalid, "RoPE cannot turn {size} of a head's {head_size} channels");
        ensure!(base.is_finite() && base > 1.0, Invalid, "the RoPE base is {base}");
        let mut numbers = self.divisors.iter().flatten().chain([&self.magnitude]);
        let sound = numbers.all(|number| number.is_finite() && *number > 0.0);
        ensure!(sound, Invalid, "the RoPE scaling has a factor that is not a positive number");
        Ok(())
    }
}
