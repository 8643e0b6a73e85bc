//! Activations.

use std::ops::Range;

use redpoll_core::backend::BackendError;

use crate::memory::{Line, Shared, grown};

/// Rows of `f32`, one after another.
#[derive(Default)]
pub struct Buffer {
    lines: Vec<Line>,
    rows: usize,
    width: usize,
}

impl Buffer {
    /// A buffer that holds `values` in rows of `width`.
    pub fn new(width: usize, values: &[f32]) -> Self {
        let mut buffer = Self::default();
        buffer.reshape(values.len() / width, width).copy_from_slice(values);
        buffer
    }

    /// All the rows.
    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.rows * self.width]
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// Values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    /// Makes room for `len` values, so that no shape up to that size allocates. It may lose its values.
    pub fn reserve(&mut self, len: usize) -> Result<(), BackendError> {
        self.reshape(0, 0);
        reserve(&mut self.lines, len.div_ceil(Line::BYTES / size_of::<f32>()))
    }

    /// Gives the buffer a shape. If it had that shape, it keeps its values.
    pub fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        (self.rows, self.width) = (rows, width);
        grown(&mut self.lines, rows * width)
    }

    /// [`Buffer::reshape`], for the tasks of a job to write.
    pub(crate) fn share(&mut self, rows: usize, width: usize) -> SharedBuffer<'_> {
        SharedBuffer { values: Shared::new(self.reshape(rows, width)), width }
    }
}

/// Gives `lines` a capacity of `len`, or fails where growing would abort. It may lose its contents.
pub(crate) fn reserve(lines: &mut Vec<Line>, len: usize) -> Result<(), BackendError> {
    if lines.capacity() >= len {
        return Ok(());
    }
    // Freed first, so that the old and the new size need not fit together.
    *lines = Vec::new();
    lines.try_reserve_exact(len).map_err(|_| {
        let mebibytes = len.div_ceil((1 << 20) / Line::BYTES);
        BackendError::out_of_memory(format!("out of memory: cannot allocate {mebibytes} MiB more"))
    })
}

/// A buffer whose parts are written by different tasks.
pub(crate) struct SharedBuffer<'a> {
    values: Shared<'a, f32>,
    width: usize,
}

impl SharedBuffer<'_> {
    /// # Safety
    /// No other live part may include these columns of this row.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(columns.end <= self.width);
        let start = row * self.width;
        // SAFETY: the columns are within the row, and the caller has them alone.
        unsafe { self.values.part(start + columns.start..start + columns.end) }
    }

    /// The address of one value, for prefetching.
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *const f32 {
        self.values.address(row * self.width + column)
    }
}
