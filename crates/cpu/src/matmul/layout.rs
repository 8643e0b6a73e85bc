//! Where a packed matrix keeps each bit.
//!
//! A matrix is cut into panels of 32 rows, in two halves of 16: one row for each lane. A panel is
//! one contiguous stream of cache lines, and its product needs no sums across lanes. Packing only
//! moves bits, so a matrix keeps its values and, to within 3%, its size.

use redpoll_core::{DType, blocks::RUN};

use crate::isa::LANES;

/// Rows in a panel.
pub(crate) const PANEL: usize = 2 * LANES;
/// A quad is four consecutive columns of one row: a lane of a dot instruction.
pub(crate) const QUADS: usize = RUN / 4;

/// A float panel is its columns in order, each as 32 values. For quantized ones see [`Codes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    F32,
    F16,
    BF16,
    Codes(Codes),
}

/// A quantized panel is a sequence of blocks, each covering one or eight runs of 32 columns:
///
/// | Lines | Hold |
/// |---|---|
/// | 1 (2 with [`F32_SCALES`]) | the 32 rows' scales |
/// | 1, if `min` | their minimums |
///
/// and then, for each run:
///
/// | Lines | Hold |
/// |---|---|
/// | 1, with [`SUB_SCALES`] | 32 sub-scales, then 32 sub-minimums or (6 bits) the last 16 columns' sub-scales |
/// | 16, for 8 bits | signed bytes: line `2 · quad + half` |
/// | 8, for fewer | a quad's low nibbles: the first half in bits 0–3, the second in bits 4–7 |
/// | 2 for 5 bits, 4 for 6 | the high bits, in the order `2 · quad + half` from bit 0 of the first line |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Codes {
    pub bits: usize,
    /// Whether values have a minimum added. Otherwise the middle code stands for zero.
    pub min: bool,
    /// One of the three constants below; they are numbers to serve as const generics.
    pub scales: u8,
}

pub(crate) const F16_SCALES: u8 = 0;
pub(crate) const F32_SCALES: u8 = 1;
/// An `f16` for eight runs, times a signed byte for each.
pub(crate) const SUB_SCALES: u8 = 2;

/// The one table of quantized types: calls `$then!` with a row `TYPE bits min scales` for each.
macro_rules! quantized_types {
    ($then:ident) => {
        $then! {
            Q4_0 4 false F16_SCALES,
            Q4_1 4 true F16_SCALES,
            Q5_0 5 false F16_SCALES,
            Q5_1 5 true F16_SCALES,
            Q8_0 8 false F16_SCALES,
            Q8_F32 8 false F32_SCALES,
            Q4_K 4 true SUB_SCALES,
            Q5_K 5 true SUB_SCALES,
            Q6_K 6 false SUB_SCALES
        }
    };
}

pub(super) use quantized_types;

impl Layout {
    pub const fn of(dtype: DType) -> Option<Self> {
        macro_rules! table {
            ($($name:ident $bits:literal $min:literal $scales:ident),*) => {
                match dtype {
                    DType::F32 => Some(Self::F32),
                    DType::F16 => Some(Self::F16),
                    DType::BF16 => Some(Self::BF16),
                    $(DType::$name => Some(Self::Codes(Codes { bits: $bits, min: $min, scales: $scales })),)*
                    _ => None,
                }
            };
        }
        quantized_types!(table)
    }

    /// Cache lines in a panel of `columns`.
    pub const fn panel_lines(self, columns: usize) -> usize {
        match self {
            Self::F32 => 2 * columns,
            Self::F16 | Self::BF16 => columns,
            Self::Codes(codes) => codes.lines(columns / RUN),
        }
    }
}

impl Codes {
    /// The code that stands for zero.
    pub const fn zero(self) -> i32 {
        if self.min { 0 } else { 1 << (self.bits - 1) }
    }

    /// Scales in a run: two for the 6-bit type, whose groups are 16 columns.
    pub const fn groups(self) -> usize {
        if self.bits == 6 { 2 } else { 1 }
    }

    pub const fn runs_per_block(self) -> usize {
        if self.scales == SUB_SCALES { 8 } else { 1 }
    }

    /// Lines before a block's first run.
    pub const fn header_lines(self) -> usize {
        1 + (self.scales == F32_SCALES) as usize + self.min as usize
    }

    /// Lines before a run's codes.
    pub const fn sub_scale_lines(self) -> usize {
        (self.scales == SUB_SCALES) as usize
    }

    pub const fn run_lines(self) -> usize {
        self.sub_scale_lines() + 2 * self.bits
    }

    /// Lines in the whole blocks among the first `runs`: where the block of run `runs` starts.
    pub const fn lines(self, runs: usize) -> usize {
        runs / self.runs_per_block() * (self.header_lines() + self.runs_per_block() * self.run_lines())
    }

    /// The line at which a run starts, counted from its block's start.
    pub const fn run_start(self, run: usize) -> usize {
        self.header_lines() + run % self.runs_per_block() * self.run_lines()
    }

    /// Where a quad's codes lie among a run's code lines, as `(line, first bit, bits)`: first the
    /// low part and then the high one, which may have no bits.
    pub const fn fields(self, quad: usize, half: usize) -> [(usize, u32, u32); 2] {
        let index = 2 * quad + half;
        if self.bits == 8 {
            return [(index, 0, 8), (0, 0, 0)];
        }
        let high_bits = self.bits - 4;
        let high = index * high_bits;
        [
            (quad, 4 * half as u32, 4),
            ((QUADS + high / 8) % (2 * self.bits), (high % 8) as u32, high_bits as u32),
        ]
    }
}
