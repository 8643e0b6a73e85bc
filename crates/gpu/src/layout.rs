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
//! Nothing is rounded, and no type takes over 3% more than in its file.

use redpoll_core::{
    DType,
    blocks::{RUN, Run, Scale, read_run},
};

use crate::QUAD;

/// Rows in a band.
pub(crate) const BAND: usize = 4;
/// Columns in a step of floats.
pub(crate) const FLOAT_STEP: usize = 8;
/// Runs that share the outer scales of a K type.
const OUTER_RUNS: usize = 8;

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
    /// half's scale. A last plane has the `f16` scale and minimum of each [`OUTER_RUNS`] steps.
    Nested,
}

#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// `format` is the number in `floats.wgsl`.
    Floats { format: u32, bytes: usize },
    /// 8-bit codes are signed. Narrower ones are not, and `zero` is the one that stands for zero.
    Codes { bits: usize, zero: u8, scales: Scales },
}

impl Layout {
    #[inline(always)]
    pub fn of(dtype: DType) -> Self {
        let floats = |format| Self::Floats { format, bytes: dtype.block_bytes() };
        let codes = |bits, zero, scales| Self::Codes { bits, zero, scales };
        match dtype {
            DType::F32 => floats(0),
            DType::F16 => floats(1),
            DType::BF16 => floats(2),
            DType::Q4_0 => codes(4, 8, Scales::Half),
            DType::Q4_1 => codes(4, 0, Scales::HalfAndMin),
            DType::Q5_0 => codes(5, 16, Scales::Half),
            DType::Q5_1 => codes(5, 0, Scales::HalfAndMin),
            DType::Q8_0 => codes(8, 0, Scales::Half),
            DType::Q8_F32 => codes(8, 0, Scales::Single),
            DType::Q4_K => codes(4, 0, Scales::Nested),
            DType::Q5_K => codes(5, 0, Scales::Nested),
            DType::Q6_K => codes(6, 32, Scales::Nested),
            _ => unreachable!("{dtype} has no layout on the GPU"),
        }
    }

    /// Its description in WGSL.
    pub fn constants(self) -> String {
        match self {
            Self::Floats { format, .. } => format!("const FORMAT = {format}u;"),
            Self::Codes { bits, zero, scales } => {
                format!("const BITS = {bits}u;\nconst ZERO = {zero}f;\nconst SCALES = {}u;", scales as u32)
            }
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
                    Scales::Nested => steps / 2 + steps / OUTER_RUNS,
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
    // With the type a constant, each loop loses its branches.
    macro_rules! specialized {
        ($($name:ident),*) => {
            match dtype {
                $(DType::$name => repack_as(DType::$name, columns, rows, bands),)*
                _ => repack_as(dtype, columns, rows, bands),
            }
        };
    }
    specialized!(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K)
}

#[inline(always)]
fn repack_as(dtype: DType, columns: usize, rows: &[u8], bands: &mut [[u32; 4]]) {
    let layout = Layout::of(dtype);
    let (row_bytes, steps) = (columns / dtype.block_len() * dtype.block_bytes(), layout.steps(columns));
    for (rows, band) in rows.chunks(BAND * row_bytes).zip(bands.chunks_mut(layout.band_bytes(columns) / QUAD))
    {
        for (row, stored) in rows.chunks(row_bytes).enumerate() {
            match layout {
                Layout::Floats { bytes, .. } => {
                    let padded = &mut bytemuck::cast_slice_mut(band)[row * steps * FLOAT_STEP * bytes..];
                    padded[..row_bytes].copy_from_slice(stored);
                }
                Layout::Codes { bits, scales, .. } => {
                    let (codes, factors) = band.split_at_mut(bits * steps);
                    for step in 0..steps {
                        let run = read_run(dtype, stored, step);
                        pack_codes(&run, bits, row, &mut codes[step..], steps);
                        pack_factors(&run, (bits, scales), row, factors, (step, steps));
                    }
                }
            }
        }
    }
}

/// `planes` starts at the run's quad of the first plane.
#[inline(always)]
fn pack_codes(run: &Run, bits: usize, row: usize, planes: &mut [[u32; 4]], steps: usize) {
    const EACH_BYTE: u32 = 0x0101_0101;
    let [first, second]: [[u32; 4]; 2] = bytemuck::cast(run.codes);
    if bits == 8 {
        planes[row * steps] = first.map(|word| word ^ (128 * EACH_BYTE));
        planes[(BAND + row) * steps] = second.map(|word| word ^ (128 * EACH_BYTE));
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
    (bits, scales): (usize, Scales),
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
        Scales::Nested => {
            let other = if bits == 6 { run.sub_scales[1] } else { run.sub_min };
            let pair = u16::from_le_bytes([run.sub_scales[0] as u8, other as u8]);
            factors[step / 2][row] |= u32::from(pair) << (step % 2 * 16);
            factors[steps / 2 + step / OUTER_RUNS][row] = word;
        }
    }
}
