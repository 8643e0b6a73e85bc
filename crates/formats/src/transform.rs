//! Lazy rearrangements of tensors. Shapes are checked at once; the work waits for `bytes`.

use redpoll_core::{DType, Descriptor, blocks, quantize::Rounding};

use crate::{
    Tensor,
    error::{Result, ensure},
    tensor::f32_bytes,
};

impl Tensor {
    /// A tensor of the given type and shape, computed from this one.
    pub(crate) fn derive(
        self,
        dtype: DType,
        shape: &[usize],
        compute: impl Fn(&Tensor) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self::computed(dtype, shape, move || compute(&self))
    }

    /// An F32 tensor of the given shape, computed from this one's values.
    pub(crate) fn derive_f32(
        self,
        shape: &[usize],
        compute: impl Fn(Vec<f32>) -> Vec<f32> + Send + Sync + 'static,
    ) -> Self {
        self.derive(DType::F32, shape, move |tensor| Ok(f32_bytes(&compute(tensor.to_f32()?))))
    }

    /// `function` of each value, in F32.
    pub(crate) fn map(self, function: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Self {
        let shape = self.shape().to_vec();
        self.derive_f32(&shape, move |values| values.into_iter().map(&function).collect())
    }

    /// A vector in which each value stands `times` times in a row.
    pub(crate) fn repeat_each(self, times: usize) -> Self {
        let shape = [self.count() * times];
        self.derive_f32(&shape, move |values| {
            values.into_iter().flat_map(|value| std::iter::repeat_n(value, times)).collect()
        })
    }

    /// The tensor as one vector.
    pub(crate) fn flattened(&self) -> Result<Self> {
        self.reshaped(&[self.count()])
    }

    /// Row `index` of the tensor read as `rows` equal rows, in F32.
    pub(crate) fn row(self, index: usize, rows: usize) -> Result<Self> {
        ensure!(self.count().is_multiple_of(rows), BadShape, "shape {:?} is not {rows} rows", self.shape());
        let len = self.count() / rows;
        Ok(self.derive_f32(&[len], move |values| values[index * len..][..len].to_vec()))
    }

    /// Reorders the outermost axis: entry `i` of the result is entry `from(i)`. Quantized blocks
    /// never span rows, so they move unchanged.
    pub(crate) fn gather_rows(self, from: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        let rows = self.shape()[0];
        self.pick_rows(rows, from)
    }

    /// As [`gather_rows`](Self::gather_rows), but the result has `count` entries.
    pub(crate) fn pick_rows(
        self,
        count: usize,
        from: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let shape = [&[count], &self.shape()[1..]].concat();
        let tensor = if shape.len() == 1 && self.dtype().is_quantized() { self.map(|x| x) } else { self };
        let dtype = tensor.dtype();
        tensor.derive(dtype, &shape, move |tensor| {
            let bytes = tensor.bytes()?;
            let size = bytes.len() / tensor.shape()[0];
            let mut gathered = Vec::with_capacity(count * size);
            (0..count).for_each(|row| gathered.extend_from_slice(&bytes[from(row) * size..][..size]));
            Ok(gathered)
        })
    }

    /// Tensors of one shape, joined along the outermost axis. They keep their type if they share one.
    pub(crate) fn concatenated(mut parts: Vec<Self>) -> Result<Self> {
        let mut shape = parts[0].shape().to_vec();
        ensure!(parts.iter().all(|part| part.shape() == shape), BadShape, "its parts differ in shape");
        if parts.iter().any(|part| part.dtype() != parts[0].dtype()) {
            parts = parts.iter().map(Self::widened).collect::<Result<_>>()?;
        }
        shape[0] *= parts.len();
        Ok(Self::computed(parts[0].dtype(), &shape, move || {
            let mut bytes = Vec::with_capacity(parts.len() * parts[0].byte_len());
            for part in &parts {
                bytes.extend_from_slice(&part.bytes()?);
            }
            Ok(bytes)
        }))
    }

    /// Every value times 2^`exponent`, exactly. An f16 value or block scale takes the factor as it
    /// is; one that would overflow was never the result of dividing an f16 model, and is refused.
    pub(crate) fn times_power_of_two(self, exponent: usize) -> Result<Self> {
        ensure!(exponent < 64, Invalid, "it cannot have been divided by 2^{exponent}");
        let factor = (1u64 << exponent) as f32;
        let (dtype, shape) = (self.dtype(), self.shape().to_vec());
        if exponent == 0 {
            return Ok(self);
        }
        Ok(self.derive(dtype, &shape, move |tensor| {
            if Descriptor::of(dtype).blocks.is_none() {
                let scale = |_, values: &mut [f32]| values.iter_mut().for_each(|value| *value *= factor);
                return tensor.rewrite(dtype, Rounding::default(), &scale);
            }
            let mut bytes = tensor.bytes()?.to_vec();
            let fits = blocks::multiply(dtype, &mut bytes, factor);
            ensure!(fits, Invalid, "a scale times {factor} does not fit in {dtype}");
            Ok(bytes)
        }))
    }

    /// Vectors of one length as the rows of an F32 matrix.
    pub(crate) fn stack(rows: Vec<Self>) -> Result<Self> {
        let len = rows.first().map_or(0, Self::count);
        ensure!(rows.iter().all(|row| row.count() == len), BadShape, "its parts differ in size: {rows:?}");
        Ok(Self::computed(DType::F32, &[rows.len(), len], move || {
            Ok(f32_bytes(&rows.iter().map(Self::to_f32).collect::<Result<Vec<_>>>()?.concat()))
        }))
    }

    /// A float tensor with its last two axes swapped.
    pub(crate) fn transposed(self) -> Result<Self> {
        let (mut shape, mut strides) = (self.shape().to_vec(), row_major_strides(self.shape()));
        let rank = shape.len();
        ensure!(rank >= 2, BadShape, "shape {shape:?} is not a matrix");
        shape.swap(rank - 2, rank - 1);
        strides.swap(rank - 2, rank - 1);
        self.strided(&shape, &strides)
    }

    /// A view of a float tensor whose value at an index is this one's at `Σ index · stride`, which
    /// must lie inside it.
    pub(crate) fn strided(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let mut axes = shape.iter().zip(strides).zip(row_major_strides(shape));
        if axes.all(|((&axis, &stride), usual)| axis == 1 || stride == usual) {
            return self.reshaped(shape);
        }
        let axes: Vec<_> = shape.iter().copied().zip(strides.iter().copied()).collect();
        let (dtype, count) = (self.dtype(), shape.iter().product::<usize>());
        Ok(self.derive(dtype, shape, move |tensor| {
            let bytes = tensor.bytes()?;
            Ok(if dtype == DType::F32 {
                gather::<4>(&bytes, &axes, count)
            } else {
                gather::<2>(&bytes, &axes, count)
            })
        }))
    }
}

fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
}

/// The `count` values of `N` bytes that `axes`, as lengths and strides, pick from `bytes`.
fn gather<const N: usize>(bytes: &[u8], axes: &[(usize, usize)], count: usize) -> Vec<u8> {
    fn walk<T: Copy>(values: &[T], axes: &[(usize, usize)], out: &mut Vec<T>) {
        match *axes {
            [] => out.push(values[0]),
            [(len, stride)] => out.extend((0..len).map(|index| values[index * stride])),
            [(len, stride), ref inner @ ..] => {
                (0..len).for_each(|index| walk(&values[index * stride..], inner, out))
            }
        }
    }
    let mut out = Vec::with_capacity(count);
    walk(bytes.as_chunks::<N>().0, axes, &mut out);
    out.into_flattened()
}
