//! The weights that are to be rounded.

use redpoll_core::{backend::Weights, blocks::dequantize};

/// The largest `f16`, which is the limit of plain rounding too.
const LARGEST: f32 = 65_504.0;

/// A weight is not finite, or is too large for any quantized type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a value is not finite, or is too large to quantize")]
pub struct Damaged;

/// Fills `values` with one row of `matrix`.
pub(crate) fn read_row(matrix: &Weights<'_>, row: usize, values: &mut [f32]) -> Result<(), Damaged> {
    let row_bytes = matrix.bytes.len() / matrix.rows;
    dequantize(matrix.dtype, &matrix.bytes[row * row_bytes..][..row_bytes], values);
    values.iter_mut().zip(matrix.balance.unwrap_or_default()).for_each(|(value, factor)| *value *= factor);
    let fits = values.iter().fold(true, |fits, value| fits & (value.abs() <= LARGEST));
    if fits { Ok(()) } else { Err(Damaged) }
}
