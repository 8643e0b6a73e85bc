//! How matrices lie on the device.
//!
//! Rows are taken four at a time, as a *band*, and columns a *step* at a time: 8 floats, or a run of
//! 32 codes. A band of floats is its rows, each padded to whole steps. A band of codes is a list of
//! planes, each with a quad for each step, so that threads on neighbouring steps read neighbouring
//! memory:
//!
//! | Planes | A quad holds |
//! |---|---|
//! | 4, one for each row | Byte `j` has the low 4 bits of codes `j` and `j + 16`; or 8-bit code `j` |
//! | 1 for 5 bits | A word for each row: bit `k` of byte `j` is the top bit of code `4k + j` |
//! | 2 for 6 bits, one for each half | A word for each row: bit pair `k` of byte `j` tops code `4k + j` |
//! | 4 more for 8 bits | Code `j + 16` |
//! | Factors | A word for each row, in the form of [`Scales`] |
//!
//! Nothing is rounded. Codes of two or three bits take four, and codes that are looked up in a table
//! become their 8-bit levels. No other type takes over 3% more than in its file.

use redpoll_core::{
    Coding, DType, Levels, NESTED_RUNS,
    blocks::{Blocks, RUN, Run, Scale},
};

use crate::QUAD;

/// Rows in a band.
pub(crate) const BAND: usize = 4;
/// Columns in a step of floats.
pub(crate) const FLOAT_STEP: usize = 8;

/// What a word of the factors holds. The numbers are those in `codes.wgsl`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scales {
    /// The `f16` scales of two steps.
    Half,
    /// An `f16` scale and minimum.
    HalfAndMin,
    /// An `f32` scale.
    Single,
    /// For each of two steps, an `i8` factor of the scale, and one of the minimum or of the second
    /// half's scale. A last plane has the `f16` scale and minimum of each [`NESTED_RUNS`] steps.
    Nested,
    /// The same, but a step's two bytes are for its halves. Each has the factor of the scale in its low
    /// nibble, and the negated factor of the minimum in its high one.
    NestedNibbles,
}

#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// `format` is the number in `floats.wgsl`.
    Floats { format: u32, bytes: usize },
    /// Codes of 8 `bits` are signed levels. Narrower ones are the codes of `coding`.
    Codes { bits: usize, scales: Scales, coding: Coding },
}

impl Layout {
    pub fn of(dtype: DType) -> Self {
        let floats = |format| Self::Floats { format, bytes: dtype.block_bytes() };
        match dtype {
            DType::F32 => floats(0),
            DType::F16 => floats(1),
            DType::BF16 => floats(2),
            _ => Self::codes(Blocks::of(dtype).coding),
        }
    }

    fn codes(coding: Coding) -> Self {
        let scales = match (coding.scales, coding.has_minimum()) {
            (redpoll_core::Scales::Half, false) => Scales::Half,
            (redpoll_core::Scales::Half, true) => Scales::HalfAndMin,
            (redpoll_core::Scales::Single, _) => Scales::Single,
            (redpoll_core::Scales::NestedHalves, true) => Scales::NestedNibbles,
            (redpoll_core::Scales::Nested | redpoll_core::Scales::NestedHalves, _) => Scales::Nested,
        };
        let bits = if matches!(coding.levels, Levels::Table(_)) { 8 } else { coding.bits.max(4) };
        Self::Codes { bits, scales, coding }
    }

    /// Its description in WGSL.
    pub fn constants(self) -> String {
        match self {
            Self::Floats { format, .. } => format!("const FORMAT = {format}u;"),
            Self::Codes { bits, scales, coding } => [
                format!("const BITS = {bits}u;"),
                format!("const ZERO = {}f;", if bits == 8 { 0 } else { coding.zero() }),
                format!("const SCALES = {}u;", scales as u32),
                format!("const GROUPS = {}u;", coding.scales.groups()),
                format!("const UNIT = {}f;", coding.unit()),
                format!("const HAS_MINIMUM = {};", coding.has_minimum()),
            ]
            .join("\n"),
        }
    }

    pub fn steps(self, columns: usize) -> usize {
        columns.div_ceil(if matches!(self, Self::Floats { .. }) { FLOAT_STEP } else { RUN })
    }

    pub fn band_bytes(self, columns: usize) -> usize {
        let steps = self.steps(columns);
        match self {
            Self::Floats { bytes, .. } => BAND * steps * FLOAT_STEP * bytes,
            Self::Codes { bits, scales, .. } => {
                let factors = match scales {
                    Scales::Half => steps.div_ceil(2),
                    Scales::HalfAndMin | Scales::Single => steps,
                    Scales::Nested | Scales::NestedNibbles => steps / 2 + steps / NESTED_RUNS,
                };
                (bits * steps + factors) * QUAD
            }
        }
    }

    /// Whether a file's rows are already in this layout.
    pub fn is_as_stored(self, columns: usize) -> bool {
        matches!(self, Self::Floats { .. }) && columns.is_multiple_of(FLOAT_STEP)
    }
}

/// Arranges the stored `rows` as `bands`, which start as zeros.
pub(crate) fn repack(dtype: DType, columns: usize, rows: &[u8], bands: &mut [[u32; 4]]) {
    let layout = Layout::of(dtype);
    let row_bytes = columns / dtype.block_len() * dtype.block_bytes();
    let steps = layout.steps(columns);
    for (rows, band) in rows.chunks(BAND * row_bytes).zip(bands.chunks_mut(layout.band_bytes(columns) / QUAD))
    {
        for (row, stored) in rows.chunks(row_bytes).enumerate() {
            match layout {
                Layout::Floats { bytes, .. } => {
                    let padded = &mut bytemuck::cast_slice_mut(band)[row * steps * FLOAT_STEP * bytes..];
                    padded[..row_bytes].copy_from_slice(stored);
                }
                Layout::Codes { bits, scales, coding } => {
                    let blocks = Blocks::of(dtype);
                    let (codes, factors) = band.split_at_mut(bits * steps);
                    for step in 0..steps {
                        let run = blocks.read(stored, step);
                        let bytes =
                            if bits == 8 { bytemuck::cast(coding.levels_of(run.codes)) } else { run.codes };
                        pack_codes(bytes, bits, row, &mut codes[step..], steps);
                        pack_factors(&run, (coding, scales), row, factors, (step, steps));
                    }
                }
            }
        }
    }
}

/// `planes` starts at the run's quad of the first plane.
#[inline(always)]
fn pack_codes(codes: [u8; RUN], bits: usize, row: usize, planes: &mut [[u32; 4]], steps: usize) {
    const EACH_BYTE: u32 = 0x0101_0101;
    let [first, second]: [[u32; 4]; 2] = bytemuck::cast(codes);
    if bits == 8 {
        planes[row * steps] = first;
        planes[(BAND + row) * steps] = second;
        return;
    }
    let low = |i: usize| (first[i] & (15 * EACH_BYTE)) | ((second[i] & (15 * EACH_BYTE)) << 4);
    planes[row * steps] = [low(0), low(1), low(2), low(3)];
    let high = |words: [u32; 4], width: usize| {
        let top = |i: usize| ((words[i] >> 4) & (3 * EACH_BYTE)) << (i * width);
        top(0) | top(1) | top(2) | top(3)
    };
    if bits == 5 {
        planes[BAND * steps][row] = high(first, 1) | (high(second, 1) << 4);
    } else if bits == 6 {
        planes[BAND * steps][row] = high(first, 2);
        planes[(BAND + 1) * steps][row] = high(second, 2);
    }
}

#[inline(always)]
fn pack_factors(
    run: &Run,
    (coding, scales): (Coding, Scales),
    row: usize,
    factors: &mut [[u32; 4]],
    (step, steps): (usize, usize),
) {
    // The minimum is zero in the types that have none.
    let word = match run.scale {
        Scale::Half(scale) => u32::from(scale.to_bits()) | (u32::from(run.min.to_bits()) << 16),
        Scale::Single(scale) => scale.to_bits(),
    };
    match scales {
        Scales::HalfAndMin | Scales::Single => factors[step][row] = word,
        Scales::Half => factors[step / 2][row] |= word << (step % 2 * 16),
        Scales::Nested | Scales::NestedNibbles => {
            let pair = if scales == Scales::NestedNibbles {
                [0, 1].map(|half| run.sub_scales[half] | (-run.sub_mins[half] << 4))
            } else if coding.has_minimum() {
                [run.sub_scales[0], run.sub_mins[0]]
            } else {
                run.sub_scales
            };
            factors[step / 2][row] |= u32::from(u16::from_le_bytes(bytemuck::cast(pair))) << (step % 2 * 16);
            factors[steps / 2 + step / NESTED_RUNS][row] = word;
        }
    }
}
