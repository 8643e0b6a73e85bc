//! Typed, shaped bytes that are read or computed only when asked for.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    ops::{Deref, Range},
    sync::Arc,
};

use redpoll_core::{DType, blocks::dequantize};

use crate::{
    Error,
    error::{Result, ensure, error},
    source::Source,
};

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// A handle on a tensor. Clones share the data.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Stored(Source, Range<usize>),
    Computed(Arc<dyn Fn() -> Result<Vec<u8>> + Send + Sync>),
}

/// The size of a tensor, which must be non-empty and have rows of whole blocks.
pub(crate) fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    let columns = shape.last().copied().unwrap_or(1);
    let block = dtype.block_len();
    ensure!(
        columns.is_multiple_of(block),
        BadShape,
        "rows of {columns} values are not whole {dtype} blocks of {block}"
    );
    let mut outer_axes = shape.iter().rev().skip(1);
    let row_bytes = dtype.bytes_for(columns).filter(|_| columns > 0);
    let size = row_bytes.and_then(|row| outer_axes.try_fold(row, |size, &axis| size.checked_mul(axis)));
    let count = shape.iter().try_fold(1, |count: usize, &axis| count.checked_mul(axis));
    let size = count.and(size).filter(|&size| size > 0);
    size.ok_or_else(|| error!(BadShape, "shape {shape:?} is impossible"))
}

impl Tensor {
    /// A tensor that owns its little-endian `bytes`, which must be the size of `shape`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        check_size(dtype, shape, &bytes)?;
        Self::stored(dtype, shape, &Source::Owned(Arc::new(bytes)), 0)
    }

    /// An F32 tensor with a copy of `values`.
    ///
    /// # Panics
    /// If `values` is empty or does not fill `shape`.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Self {
        Self::from_bytes(DType::F32, shape, f32_bytes(values)).expect("the values fill the shape")
    }

    /// A tensor whose every [`bytes`](Self::bytes) calls `compute`, and checks the size of the result.
    pub fn computed(
        dtype: DType,
        shape: &[usize],
        compute: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { dtype, shape: shape.to_vec(), data: Data::Computed(Arc::new(compute)) }
    }

    /// The tensor whose data starts at `offset` in `source`.
    pub(crate) fn stored(dtype: DType, shape: &[usize], source: &Source, offset: usize) -> Result<Self> {
        let end = offset.saturating_add(byte_size(dtype, shape)?);
        let len = source.len();
        ensure!(
            end <= len,
            TensorDataCut,
            "the file is cut short: it has {len} bytes, and the data ends at {end}"
        );
        Ok(Self { dtype, shape: shape.to_vec(), data: Data::Stored(source.clone(), offset..end) })
    }

    /// How the values are stored.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis, outermost first. No axis of a tensor from a file is 0.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of [`bytes`](Self::bytes), found without reading them.
    pub fn byte_len(&self) -> usize {
        byte_size(self.dtype, &self.shape).unwrap_or(0)
    }

    /// Values in a row: the length of the innermost axis.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The row-major, little-endian and possibly unaligned data. Pending transforms run here, anew
    /// on each call; a tensor that has none is borrowed from the file.
    pub fn bytes(&self) -> Result<TensorBytes<'_>> {
        match &self.data {
            Data::Stored(source, range) => Ok(TensorBytes(Held::Stored(source, range.clone()))),
            Data::Computed(compute) => {
                let bytes = compute()?;
                check_size(self.dtype, &self.shape, &bytes)?;
                Ok(TensorBytes(Held::Computed(bytes)))
            }
        }
    }

    /// The values, dequantized.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let bytes = self.bytes()?;
        let mut values = vec![0.0; self.count()];
        let rows = bytes.chunks(byte_size(self.dtype, &[self.columns()])?);
        for (row, values) in rows.zip(values.chunks_mut(self.columns())) {
            dequantize(self.dtype, row, values);
        }
        Ok(values)
    }

    /// Fails unless the outermost axis has `rows` entries, each of whole blocks.
    pub(crate) fn expect_rows(&self, rows: usize) -> Result<()> {
        let fits = self.shape.first() == Some(&rows) && (self.shape.len() > 1 || !self.dtype.is_quantized());
        ensure!(fits, BadShape, "its shape is {:?}, but the settings give {rows} rows", self.shape);
        Ok(())
    }

    /// Some entries of the outermost axis, which must exist and be whole blocks. Stored data is not copied.
    pub(crate) fn slice_rows(&self, rows: Range<usize>) -> Self {
        let row_bytes = self.byte_len() / self.shape[0];
        let bytes = rows.start * row_bytes..rows.end * row_bytes;
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        match &self.data {
            Data::Stored(source, whole) => {
                let data = Data::Stored(source.clone(), whole.start + bytes.start..whole.start + bytes.end);
                Self { dtype: self.dtype, shape, data }
            }
            Data::Computed(_) => self
                .clone()
                .derive(self.dtype, &shape, move |whole| Ok(whole.bytes()?[bytes.clone()].to_vec())),
        }
    }

    /// The same data under another shape.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let fits = byte_size(self.dtype, shape).is_ok_and(|size| size == self.byte_len())
            && (!self.dtype.is_rotated() || shape.last() == self.shape.last());
        ensure!(fits, BadShape, "shape {:?} cannot be read as {shape:?}", self.shape);
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }
}

fn check_size(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    let len = bytes.len();
    ensure!(
        byte_size(dtype, shape)? == len,
        BadShape,
        "{len} bytes are not a {dtype} tensor of shape {shape:?}"
    );
    Ok(())
}

pub(crate) fn f32_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// A tensor's data. Dropping it gives the memory back, the mapped pages of a file included.
pub struct TensorBytes<'a>(Held<'a>);

enum Held<'a> {
    Stored(&'a Source, Range<usize>),
    Computed(Vec<u8>),
}

impl Deref for TensorBytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Held::Stored(source, range) => &source[range.clone()],
            Held::Computed(bytes) => bytes,
        }
    }
}

impl Drop for TensorBytes<'_> {
    fn drop(&mut self) {
        if let Held::Stored(source, range) = &self.0 {
            source.release(range.clone());
        }
    }
}

/// Look-ups and edits that name the tensor when they fail.
pub(crate) trait ByName {
    fn require(&self, name: &str) -> Result<&Tensor>;
    fn take(&mut self, name: &str) -> Result<Tensor>;
    /// Refuses a name that is taken, so that no tensor silently hides another.
    fn add(&mut self, name: String, tensor: Tensor) -> Result<()>;
    /// Replaces each tensor by what `change` makes of it.
    fn update(&mut self, change: impl FnMut(&str, Tensor) -> Result<Tensor>) -> Result<()>;
    fn rename(&mut self, new_name: impl FnMut(&str) -> String) -> Result<()>;
    /// Fails unless each of the named tensors is there, with the given shape.
    fn check_shapes(&self, shapes: impl IntoIterator<Item = (String, Vec<usize>)>) -> Result<()>;
}

impl ByName for Tensors {
    fn require(&self, name: &str) -> Result<&Tensor> {
        self.get(name).ok_or_else(|| Error::missing(name))
    }

    fn take(&mut self, name: &str) -> Result<Tensor> {
        self.remove(name).ok_or_else(|| Error::missing(name))
    }

    fn add(&mut self, name: String, tensor: Tensor) -> Result<()> {
        match self.entry(name) {
            Entry::Occupied(entry) => Err(error!(Invalid, "it appears twice").in_tensor(entry.key())),
            Entry::Vacant(entry) => {
                entry.insert(tensor);
                Ok(())
            }
        }
    }

    fn update(&mut self, mut change: impl FnMut(&str, Tensor) -> Result<Tensor>) -> Result<()> {
        for (name, tensor) in self {
            *tensor = change(name, tensor.clone()).map_err(|error| error.in_tensor(name))?;
        }
        Ok(())
    }

    fn check_shapes(&self, shapes: impl IntoIterator<Item = (String, Vec<usize>)>) -> Result<()> {
        for (name, expected) in shapes {
            let shape = self.require(&name)?.shape();
            ensure!(
                shape == expected,
                BadShape,
                "tensor \"{name}\" has shape {shape:?}, but the settings give {expected:?}"
            );
        }
        Ok(())
    }

    fn rename(&mut self, mut new_name: impl FnMut(&str) -> String) -> Result<()> {
        std::mem::take(self).into_iter().try_for_each(|(name, tensor)| self.add(new_name(&name), tensor))
    }
}

/// Cuts `<prefix><layer>.<field>` into the layer and the field.
pub(crate) fn layer_field<'a>(name: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let (layer, field) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((layer.parse().ok()?, field))
}
