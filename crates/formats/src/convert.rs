//! Changing a tensor's type, on all cores.

use std::{num::NonZero, sync::Mutex, thread};

use redpoll_core::{
    DType,
    blocks::dequantize,
    quantize::{Rounding, quantize},
};

use crate::{
    Tensor,
    error::{Result, ensure},
    tensor::byte_size,
};

/// Values in one task: enough to pay for a lock, and few enough to stay in the L2 cache.
const TASK: usize = 1 << 15;

impl Tensor {
    /// The same values stored as `dtype`, whose blocks must divide a row. The work runs on all cores
    /// inside [`bytes`](Self::bytes), which refuses a value that `dtype` cannot hold.
    pub fn converted(&self, dtype: DType, rounding: Rounding) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        byte_size(dtype, self.shape())?;
        Ok(self
            .clone()
            .derive(dtype, self.shape(), move |tensor| tensor.rewrite(dtype, rounding, &|_, _| {})))
    }

    /// The values widened to F32, which loses nothing.
    pub(crate) fn widened(&self) -> Result<Self> {
        self.converted(DType::F32, Rounding::default())
    }

    /// The data as `dtype`, after `edit` has changed it some whole rows at a time, given the index of
    /// the first.
    pub(crate) fn rewrite(
        &self,
        dtype: DType,
        rounding: Rounding,
        edit: &(impl Fn(usize, &mut [f32]) + Sync),
    ) -> Result<Vec<u8>> {
        let columns = self.columns();
        let rows = TASK.div_ceil(columns);
        let (row_in, row_out) = (byte_size(self.dtype(), &[columns])?, byte_size(dtype, &[columns])?);
        let (input, mut output) = (self.bytes()?, vec![0; byte_size(dtype, self.shape())?]);
        let tasks = input.chunks(rows * row_in).zip(output.chunks_mut(rows * row_out)).enumerate();
        // F16 and the block scales end here; floats with more range take anything.
        let limit = (!matches!(dtype, DType::F32 | DType::BF16)).then_some(half::f16::MAX.to_f32());
        in_parallel(tasks, |(index, (input, output))| {
            let mut values = vec![0.0; input.len() / row_in * columns];
            for (row, values) in input.chunks(row_in).zip(values.chunks_mut(columns)) {
                dequantize(self.dtype(), row, values);
            }
            edit(index * rows, &mut values);
            if let Some(limit) = limit {
                let fits = values.iter().fold(true, |fits, value| fits & (value.abs() <= limit));
                ensure!(fits, Invalid, "a value is not finite, or is too large for {dtype}");
            }
            // Other types take all the rows at once, which keeps their search's lanes full.
            let len = if dtype.is_rotated() { columns } else { values.len() };
            for (values, output) in values.chunks(len).zip(output.chunks_mut(len / columns * row_out)) {
                quantize(dtype, rounding, values, output);
            }
            Ok(())
        })?;
        Ok(output)
    }
}

/// Runs `work` on every task. The caller works too, so it is enough if no thread can be started.
fn in_parallel<T>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let cores = if tasks.len() > 1 { thread::available_parallelism().map_or(1, NonZero::get) } else { 1 };
    let helpers = cores.min(tasks.len()).saturating_sub(1);
    let tasks = Mutex::new(tasks);
    let drain = || std::iter::from_fn(|| tasks.lock().ok()?.next()).try_for_each(&work);
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..helpers).flat_map(|_| thread::Builder::new().spawn_scoped(scope, drain)).collect();
        drain()?;
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
