//! The balance of a rotated matrix: a factor for each column, which calibration has taken out of the weights.
//!
//! The matrix called `NAME` stands for `unrotate(row) · balance`, where `balance` is the vector called
//! `NAME.balance`, if there is one.

use redpoll_core::{DType, quantize::Rounding};

use crate::{
    Tensor, Tensors,
    error::{Result, ensure},
};

const SUFFIX: &str = ".balance";

/// The name of the balance of the matrix called `matrix`.
pub fn name(matrix: &str) -> String {
    format!("{matrix}{SUFFIX}")
}

/// Whether the tensor called `name` is a balance, and so no weight of the model.
pub(crate) fn is_balance(name: &str) -> bool {
    name.ends_with(SUFFIX)
}

/// Takes every balance out of `tensors`.
pub(crate) fn take_all(tensors: &mut Tensors) -> Tensors {
    tensors.extract_if(.., |name, _| is_balance(name)).collect()
}

/// The weights that `matrix` and its `balance` stand for, as `dtype`.
pub fn folded(matrix: &Tensor, balance: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    let Some(balance) = balance.cloned() else { return matrix.converted(dtype, Rounding::default()) };
    let fits = matrix.shape().len() == 2 && balance.shape() == &matrix.shape()[1..];
    ensure!(fits, BadShape, "a balance of shape {:?} does not fit {:?}", balance.shape(), matrix.shape());
    Ok(matrix.clone().derive(dtype, matrix.shape(), move |matrix| {
        let balance = balance.to_f32()?;
        matrix.rewrite(dtype, Rounding::default(), &|_, rows: &mut [f32]| {
            rows.iter_mut().zip(balance.iter().cycle()).for_each(|(value, factor)| *value *= factor);
        })
    }))
}
