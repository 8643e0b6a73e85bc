//! The quantizers, and the block layouts through them.

mod peers;
mod properties;
mod rotated;

use redpoll_core::DType;
use redpoll_core::blocks::dequantize;
use redpoll_core::quantize::{Rounding, quantize};

fn stored(dtype: DType, rounding: Rounding, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xa5; dtype.bytes_for(values.len()).unwrap()];
    quantize(dtype, rounding, values, &mut bytes);
    bytes
}

fn squared_error(dtype: DType, rounding: Rounding, values: &[f32]) -> f64 {
    let mut read = vec![0.0; values.len()];
    dequantize(dtype, &stored(dtype, rounding, values), &mut read);
    values.iter().zip(read).map(|(a, b)| f64::from(a - b).powi(2)).sum()
}
