//! Rounds a matrix so that its outputs change least, for the inputs that it is likely to get.
//!
//! With `H` the mean of `xᵀx` over those inputs, an error `e` in a row of weights costs `e H eᵀ`.
//! [`Moments`] sums `H`, and a [`Metric`] factors it and rounds with error feedback, as GPTQ does.
//!
//! Tasks divide rows and tiles of fixed sizes, never a sum. So no result depends on the number of threads.
#![allow(clippy::needless_range_loop, reason = "arrays of lanes are indexed side by side")]

mod algebra;
mod feedback;
mod grid;
mod metric;
mod moments;
mod original;

pub use metric::Metric;
pub use moments::{Moments, Summed};
pub use original::Damaged;

/// Why a matrix cannot be calibrated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    /// See [`Moments::FEWEST_TOKENS`].
    #[error("fewer than {} tokens reached it", Moments::FEWEST_TOKENS)]
    TooFewTokens,
    /// See [`Moments::MOST_COLUMNS`].
    #[error("it has more than {} inputs", Moments::MOST_COLUMNS)]
    TooWide,
    /// There is nothing to weigh errors by.
    #[error("its inputs were always zero")]
    AlwaysZero,
    /// The model overflowed, or has damaged weights.
    #[error("its inputs were not finite")]
    NotFinite,
    /// Rounding errors have outgrown the damping.
    #[error("the moments of its inputs could not be factored")]
    NotDefinite,
}
