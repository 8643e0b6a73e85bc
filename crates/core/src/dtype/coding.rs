//! What the codes and factors of a quantized type mean, wherever its file keeps them.

use crate::blocks::RUN;

/// Runs that share the outer scale of a nested type.
pub const NESTED_RUNS: usize = 8;

/// The arithmetic of a quantized type. Back ends choose their layouts and kernels by this alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coding {
    /// Bits in a code.
    pub bits: usize,
    /// What a code stands for.
    pub levels: Levels,
    /// What multiplies it.
    pub scales: Scales,
}

/// The integer that each code stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Levels {
    /// The code less the middle code.
    Centred,
    /// The code itself. A minimum is added after scaling.
    FromMinimum,
    /// The entry of a table.
    Table(&'static Table),
}

/// Unevenly spaced levels for codes of four bits.
#[derive(Debug, PartialEq)]
pub struct Table {
    /// The level of each code.
    pub levels: [i8; 16],
    /// A power of two that multiplies the scale, so that levels and sub-scales can be integers.
    /// It is 1 unless the scales are nested.
    pub unit: f32,
}

/// The factors of a block. A minimum, if there is one, has the same form as the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// An `f16` for each run.
    Half,
    /// An `f32` for each run.
    Single,
    /// An `f16` for [`NESTED_RUNS`] runs, times a small integer, the sub-scale, for each run.
    Nested,
    /// The same, with a sub-scale for each half of a run.
    NestedHalves,
}

impl Scales {
    /// Whether there are sub-scales.
    #[inline(always)]
    pub const fn are_nested(self) -> bool {
        matches!(self, Self::Nested | Self::NestedHalves)
    }

    /// Groups in a run. A group is the values that share a scale.
    #[inline(always)]
    pub const fn groups(self) -> usize {
        if matches!(self, Self::NestedHalves) { 2 } else { 1 }
    }

    /// Runs in a block.
    #[inline(always)]
    pub const fn block_runs(self) -> usize {
        if self.are_nested() { NESTED_RUNS } else { 1 }
    }
}

impl Coding {
    /// Values in a block.
    #[inline(always)]
    pub const fn block_len(self) -> usize {
        self.scales.block_runs() * RUN
    }

    /// Whether values have a minimum added.
    #[inline(always)]
    pub const fn has_minimum(self) -> bool {
        matches!(self.levels, Levels::FromMinimum)
    }

    /// What is subtracted from a code that is not looked up.
    #[inline(always)]
    pub const fn zero(self) -> u8 {
        if matches!(self.levels, Levels::Centred) { 1 << (self.bits - 1) } else { 0 }
    }

    /// [`Table::unit`], or 1.
    #[inline(always)]
    pub const fn unit(self) -> f32 {
        if let Levels::Table(table) = self.levels { table.unit } else { 1.0 }
    }

    /// The integers that `codes` stand for.
    #[inline]
    pub fn levels_of(self, codes: [u8; RUN]) -> [i8; RUN] {
        match self.levels {
            Levels::Table(table) => codes.map(|code| table.levels[usize::from(code & 15)]),
            _ => codes.map(|code| code.wrapping_sub(self.zero()) as i8),
        }
    }
}
