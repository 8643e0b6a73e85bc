//! Where a packed matrix keeps each bit.
//!
//! A matrix is cut into *panels* of 32 rows, in two *halves* of 16: one row for each lane of a vector.
//! A panel is one contiguous stream of cache lines, and its product needs no sums across lanes. Packing
//! changes no value, and adds at most 4% to the size unless the type is
//! [widened](DType::widened_bytes).

use redpoll_core::{Coding, DType, Descriptor, Levels, Scales, blocks::RUN, rotated::Rotated};

use crate::isa::LANES;

/// Rows in a panel.
pub(crate) const PANEL: usize = 2 * LANES;
/// Quads in a run. A *quad* is four consecutive columns of one row: a lane of a dot instruction.
pub(crate) const QUADS: usize = RUN / 4;

/// A float panel is its columns in order, each as 32 values. For quantized ones see [`Codes`]
/// and `rotated/layout.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    F32,
    F16,
    BF16,
    /// An index into [`KERNELS`].
    Codes(usize),
    Rotated(Rotated),
}

/// A quantized panel is a sequence of blocks, each covering one or eight runs of 32 columns:
///
/// | Lines | Hold |
/// |---|---|
/// | 1 (2 for `f32`) | the 32 rows' scales |
/// | 1, with a minimum | their minimums |
///
/// and then, for each run:
///
/// | Lines | Hold |
/// |---|---|
/// | 1, with nested scales | [small factors](SmallFactors), 32 of one kind and 32 of another |
/// | 4, 8 or 16 | each code's low 2, 4 or 8 bits; 8 bits are a signed byte |
/// | 0, 2 or 4 | each code's other bits |
///
/// A line of codes has four bytes for each lane, and so a quad for each row of a half. Its bytes are
/// filled from bit 0 up, in the order `2 · quad + half`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Codes {
    pub bits: usize,
    pub meaning: Meaning,
    pub scales: Scales,
}

/// [`Levels`] without its table, which a kernel is given at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    Centred,
    FromMinimum,
    Table,
}

/// What the two halves of a run's line of small factors hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SmallFactors {
    /// There is no such line.
    None,
    /// The sub-scales, and the sub-minimums.
    ScaleAndMinimum,
    /// The sub-scales of each group.
    TwoScales,
    /// For each group, a sub-scale in the low nibble and a negated sub-minimum in the high one.
    TwoOfEach,
    /// The sub-scales of this run, and of the next, which has no line of its own.
    TwoRuns,
}

/// The codings that have kernels. Weight types with the same coding share them.
pub(crate) const KERNELS: [Codes; 14] = {
    use {Meaning::*, Scales::*};
    const fn codes(bits: usize, meaning: Meaning, scales: Scales) -> Codes {
        Codes { bits, meaning, scales }
    }
    [
        codes(2, FromMinimum, NestedHalves),
        codes(3, Centred, NestedHalves),
        codes(4, Centred, Half),
        codes(4, FromMinimum, Half),
        codes(4, FromMinimum, Nested),
        codes(4, Table, Half),
        codes(4, Table, Nested),
        codes(4, Table, NestedHalves),
        codes(5, Centred, Half),
        codes(5, FromMinimum, Half),
        codes(5, FromMinimum, Nested),
        codes(6, Centred, NestedHalves),
        codes(8, Centred, Half),
        codes(8, Centred, Single),
    ]
};

/// Evaluates `$body` with `$K` a constant equal to `$kernel`, an index into [`KERNELS`].
macro_rules! with_kernel {
    ($kernel:expr, $K:ident => $body:expr) => { with_kernel!(@ $kernel, $K, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13) };
    (@ $kernel:expr, $K:ident, $body:expr, $($index:literal)*) => {{
        const { assert!([$($index),*].len() == $crate::matmul::layout::KERNELS.len()) };
        match $kernel {
            $($index => {
                const $K: usize = $index;
                $body
            })*
            _ => unreachable!("it is an index into KERNELS"),
        }
    }};
}

pub(super) use with_kernel;

impl Layout {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            _ if dtype.is_rotated() => Rotated::of(dtype).map(Self::Rotated),
            _ => {
                let wanted = Codes::of(Descriptor::of(dtype).blocks?.coding);
                KERNELS.iter().position(|&codes| codes == wanted).map(Self::Codes)
            }
        }
    }

    /// Cache lines in a panel of `columns`.
    #[inline(always)]
    pub const fn panel_lines(self, columns: usize) -> usize {
        match self {
            Self::F32 => 2 * columns,
            Self::F16 | Self::BF16 => columns,
            Self::Codes(kernel) => KERNELS[kernel].lines(columns / RUN),
            Self::Rotated(rotated) => super::rotated::panel_lines(rotated.bits, columns),
        }
    }
}

/// Some bits of each byte of a line.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    /// Counted from the run's first line of codes.
    pub line: usize,
    pub shift: u32,
    pub len: u32,
}

impl Codes {
    /// The simplest with codes of `bits`. All that have as many bits put their codes in the same places.
    #[inline(always)]
    pub const fn plain(bits: usize) -> Self {
        Self { bits, meaning: Meaning::Centred, scales: Scales::Half }
    }

    fn of(coding: Coding) -> Self {
        let meaning = match coding.levels {
            Levels::Centred => Meaning::Centred,
            Levels::FromMinimum => Meaning::FromMinimum,
            Levels::Table(_) => Meaning::Table,
        };
        Self { bits: coding.bits, meaning, scales: coding.scales }
    }

    #[inline(always)]
    pub const fn has_minimum(self) -> bool {
        matches!(self.meaning, Meaning::FromMinimum)
    }

    #[inline(always)]
    pub const fn is_looked_up(self) -> bool {
        matches!(self.meaning, Meaning::Table)
    }

    #[inline(always)]
    pub const fn small_factors(self) -> SmallFactors {
        match (self.scales, self.has_minimum()) {
            (Scales::Half | Scales::Single, _) => SmallFactors::None,
            (Scales::Nested, true) => SmallFactors::ScaleAndMinimum,
            (Scales::Nested, false) => SmallFactors::TwoRuns,
            (Scales::NestedHalves, true) => SmallFactors::TwoOfEach,
            (Scales::NestedHalves, false) => SmallFactors::TwoScales,
        }
    }

    /// Lines before a block's first run.
    #[inline(always)]
    pub const fn header_lines(self) -> usize {
        1 + matches!(self.scales, Scales::Single) as usize + self.has_minimum() as usize
    }

    /// Lines of codes in a run.
    #[inline(always)]
    pub const fn code_lines(self) -> usize {
        2 * self.bits
    }

    /// Runs that share a line of small factors.
    #[inline(always)]
    pub const fn sharing_runs(self) -> usize {
        if matches!(self.small_factors(), SmallFactors::TwoRuns) { 2 } else { 1 }
    }

    /// Lines in those runs, the shared one included.
    #[inline(always)]
    const fn sharing_lines(self) -> usize {
        self.scales.are_nested() as usize + self.sharing_runs() * self.code_lines()
    }

    #[inline(always)]
    pub const fn block_lines(self) -> usize {
        self.header_lines() + self.scales.block_runs() / self.sharing_runs() * self.sharing_lines()
    }

    /// Lines in the whole blocks among the first `runs`: where the block of run `runs` starts.
    #[inline(always)]
    pub const fn lines(self, runs: usize) -> usize {
        runs / self.scales.block_runs() * self.block_lines()
    }

    /// The line of a run's small factors, counted from its block's start.
    #[inline(always)]
    pub const fn small_factor_line(self, run: usize) -> usize {
        self.header_lines() + run % self.scales.block_runs() / self.sharing_runs() * self.sharing_lines()
    }

    /// A run's first line of codes, counted from its block's start.
    #[inline(always)]
    pub const fn first_code_line(self, run: usize) -> usize {
        let first = self.small_factor_line(run) + self.scales.are_nested() as usize;
        first + run % self.sharing_runs() * self.code_lines()
    }

    /// Where a quad has the low bits of its codes, and where the others, of which there may be none.
    #[inline(always)]
    pub const fn fields(self, quad: usize, half: usize) -> [Field; 2] {
        let index = 2 * quad + half;
        let low_len = 1 << self.bits.ilog2();
        let high_len = self.bits - low_len;
        let low = index * low_len;
        let high = if high_len == 0 { 0 } else { 2 * QUADS * low_len + index * high_len };
        [
            Field { line: low / 8, shift: (low % 8) as u32, len: low_len as u32 },
            Field { line: high / 8, shift: (high % 8) as u32, len: high_len as u32 },
        ]
    }
}
