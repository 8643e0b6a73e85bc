//! Lazy rearrangements of tensors. Shapes are checked at once; the work waits for `bytes`.

use half::f16;
use redpoll_core::DType;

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
        let shape = self.shape().to_vec();
        let tensor = if shape.len() == 1 && self.dtype().is_quantized() { self.map(|x| x) } else { self };
        let (dtype, rows) = (tensor.dtype(), shape[0]);
        tensor.derive(dtype, &shape, move |tensor| {
            let bytes = tensor.bytes()?;
            let size = bytes.len() / rows;
            let mut gathered = Vec::with_capacity(bytes.len());
            (0..rows).for_each(|row| gathered.extend_from_slice(&bytes[from(row) * size..][..size]));
            Ok(gathered)
        })
    }

    /// Every value times 2^`exponent`, exactly. An f16 value or block scale takes the factor as it
    /// is; one that would overflow was never the result of dividing an f16 model, and is refused.
    pub(crate) fn times_power_of_two(self, exponent: usize) -> Result<Self> {
        ensure!(exponent < 64, Invalid, "it cannot have been divided by 2^{exponent}");
        let factor = (1u64 << exponent) as f32;
        let halves: &[usize] = match self.dtype() {
            _ if exponent == 0 => return Ok(self),
            DType::F16 | DType::Q4_0 | DType::Q5_0 | DType::Q8_0 => &[0],
            DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K => &[0, 2],
            DType::Q6_K => &[208],
            DType::BF16 => return Ok(self.scale_bf16(factor)),
            _ => return Ok(self.map(move |value| value * factor)),
        };
        let (dtype, shape) = (self.dtype(), self.shape().to_vec());
        Ok(self.derive(dtype, &shape, move |tensor| {
            let mut bytes = tensor.bytes()?.to_vec();
            for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
                for &at in halves {
                    let stored = f16::from_le_bytes([block[at], block[at + 1]]);
                    let scaled = f16::from_f32(stored.to_f32() * factor);
                    ensure!(scaled.is_finite(), Invalid, "{stored} times {factor} does not fit in {dtype}");
                    block[at..at + 2].copy_from_slice(&scaled.to_le_bytes());
                }
            }
            Ok(bytes)
        }))
    }

    fn scale_bf16(self, factor: f32) -> Self {
        let shape = self.shape().to_vec();
        self.derive(DType::BF16, &shape, move |tensor| {
            let values = tensor.to_f32()?.into_iter();
            Ok(values.flat_map(|value| half::bf16::from_f32(value * factor).to_le_bytes()).collect())
        })
    }
}
