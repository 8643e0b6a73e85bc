//! Looks tensors up by name, checks their shapes, and copies them to a back end.

use std::{collections::BTreeMap, fmt::Display, mem, path::Path};

use redpoll_core::backend::{Backend, BackendError, Norm, Weights};
use redpoll_cpu::{Cpu, Matrix, Pool, Sizer};
use redpoll_formats::{Error as FileError, ErrorKind, Tensor, Tensors, balance};
use twox_hash::XxHash3_128;

use crate::{DType, Error};

/// What a rotated matrix becomes on a back end that cannot run it.
const WIDENED: DType = DType::Q8_0;

/// A fault of the file stays apart until the caller has added the file's name.
pub(crate) enum LoadError {
    File(FileError),
    Backend(BackendError),
    Other(Error),
}

impl LoadError {
    pub fn in_file(self, path: &Path) -> Error {
        match self {
            Self::File(error) => error.in_file(path).into(),
            other => other.into(),
        }
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::File(error) => error.into(),
            LoadError::Backend(error) => error.into(),
            LoadError::Other(error) => error,
        }
    }
}

pub(crate) type Loaded<T> = Result<T, LoadError>;

impl From<FileError> for LoadError {
    fn from(error: FileError) -> Self {
        Self::File(error)
    }
}

impl From<BackendError> for LoadError {
    fn from(error: BackendError) -> Self {
        Self::Backend(error)
    }
}

/// What the matrices ask of the hardware for one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Bytes of weights that are multiplied, the head's included. Embeddings are only looked up.
    pub bytes: u64,
    /// Multiply-adds with quantized weights, without the head's.
    pub int_products: u64,
    /// Multiply-adds with float weights, without the head's.
    pub float_products: u64,
}

/// What all the loaders of one checkpoint have read.
#[derive(Default)]
pub(crate) struct Ledger {
    /// A hash of each tensor's type and bytes.
    digests: BTreeMap<String, u128>,
    pub cost: Cost,
}

impl Ledger {
    /// A hash of all the tensors that does not depend on their order. One that was never read is an error.
    pub fn close(&self, tensors: &Tensors) -> Loaded<u128> {
        if let Some(name) = tensors.keys().find(|name| !self.digests.contains_key(*name)) {
            let name: String = name.chars().take(120).collect();
            let message = format!(
                "tensor \"{name}\" is not part of this architecture: the model may be an unsupported variant"
            );
            return Err(FileError::new(ErrorKind::Unsupported, message).into());
        }
        let records = self.digests.iter().flat_map(|(name, digest)| name.bytes().chain(digest.to_le_bytes()));
        Ok(XxHash3_128::oneshot(&records.collect::<Vec<u8>>()))
    }
}

/// What a matrix will be multiplied with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Inputs {
    Dense,
    MostlyZero,
}

/// Gives a tensor like the first argument, whose bytes come from the matrices that it was loaded into.
type ReadBack<B> = Box<dyn Fn(&Tensor, &[<B as Backend>::Matrix]) -> Tensor>;

pub(crate) struct Loader<'a, B: Backend> {
    backend: &'a mut B,
    tensors: &'a Tensors,
    ledger: &'a mut Ledger,
    /// Goes before every name.
    prefix: String,
    read_back: Option<ReadBack<B>>,
    kept: Tensors,
    /// Whether the back end is given only the shapes of matrices.
    skips_matrices: bool,
}

impl Loader<'_, Cpu> {
    /// Keeps a handle on each tensor that it loads, which needs neither the file nor a copy of a matrix.
    pub fn keeping(self) -> Self {
        let threads = self.backend.threads();
        let read_back = move |tensor: &Tensor, parts: &[Matrix]| {
            let (parts, len) = (parts.to_vec(), tensor.byte_len());
            Tensor::computed(tensor.dtype(), tensor.shape(), move || {
                let (mut bytes, mut pool) = (vec![0; len], Pool::new(threads));
                for (part, bytes) in parts.iter().zip(bytes.chunks_mut(len / parts.len())) {
                    part.unpack(bytes, &mut pool);
                }
                Ok(bytes)
            })
        };
        Self { read_back: Some(Box::new(read_back)), ..self }
    }
}

impl<'a> Loader<'a, Sizer> {
    /// A loader that checks matrices without reading them.
    pub fn sizing(sizer: &'a mut Sizer, tensors: &'a Tensors, ledger: &'a mut Ledger) -> Self {
        Self { skips_matrices: true, ..Self::new(sizer, tensors, ledger) }
    }
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: &'a mut B, tensors: &'a Tensors, ledger: &'a mut Ledger) -> Self {
        Self {
            backend,
            tensors,
            ledger,
            prefix: String::new(),
            read_back: None,
            kept: Tensors::new(),
            skips_matrices: false,
        }
    }

    /// Makes later names relative to `prefix`.
    pub fn at(&mut self, prefix: impl Display) -> &mut Self {
        self.prefix = prefix.to_string();
        self
    }

    /// The handles that it has kept since the last call.
    pub fn take_kept(&mut self) -> Tensors {
        mem::take(&mut self.kept)
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&format!("{}{name}", self.prefix))
    }

    fn find(&self, name: &str) -> Loaded<&'a Tensor> {
        let name = format!("{}{name}", self.prefix);
        let missing = || FileError::new(ErrorKind::MissingTensor, format!("tensor \"{name}\" is missing"));
        Ok(self.tensors.get(&name).ok_or_else(missing)?)
    }

    fn shaped(&self, name: &str, shape: &[usize]) -> Loaded<&'a Tensor> {
        let tensor = self.find(name)?;
        if tensor.shape() != shape {
            let message =
                format!("tensor \"{}{name}\" has shape {:?}, not {shape:?}", self.prefix, tensor.shape());
            return Err(FileError::new(ErrorKind::BadShape, message).into());
        }
        Ok(tensor)
    }

    /// The outermost size of a tensor, for widths that only the tensors give.
    pub fn rows(&self, name: &str) -> Loaded<usize> {
        Ok(self.find(name)?.shape().first().copied().unwrap_or(1))
    }

    pub fn values(&mut self, name: &str, shape: &[usize]) -> Loaded<Vec<f32>> {
        let values = self.shaped(name, shape)?.to_f32()?;
        let tensor = Tensor::from_f32(shape, &values);
        self.record(name, DType::F32, &tensor.bytes()?);
        if self.read_back.is_some() {
            self.kept.insert(format!("{}{name}", self.prefix), tensor);
        }
        Ok(values)
    }

    fn record(&mut self, name: &str, dtype: DType, bytes: &[u8]) {
        let digest = XxHash3_128::oneshot(bytes) ^ XxHash3_128::oneshot(dtype.to_string().as_bytes());
        self.ledger.digests.insert(format!("{}{name}", self.prefix), digest);
    }

    fn keep(&mut self, name: &str, tensor: &Tensor, parts: &[B::Matrix]) {
        if let Some(read_back) = &self.read_back {
            self.kept.insert(format!("{}{name}", self.prefix), read_back(tensor, parts));
        }
    }

    pub fn upload(&mut self, values: &[f32]) -> Loaded<B::Vector> {
        Ok(self.backend.vector(values)?)
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Loaded<B::Vector> {
        let values = self.values(name, &[len])?;
        self.upload(&values)
    }

    pub fn optional_vector(&mut self, name: &str, len: usize) -> Loaded<Option<B::Vector>> {
        self.has(name).then(|| self.vector(name, len)).transpose()
    }

    pub fn layer_norm(&mut self, name: &str, width: usize, eps: f32) -> Loaded<Norm<B>> {
        let bias = Some(self.vector(&format!("{name}.bias"), width)?);
        Ok(Norm { bias, ..self.rms_norm(name, width, eps)? })
    }

    pub fn rms_norm(&mut self, name: &str, width: usize, eps: f32) -> Loaded<Norm<B>> {
        Ok(Norm { weight: self.vector(&format!("{name}.weight"), width)?, bias: None, eps })
    }

    /// A matrix that every token is multiplied with.
    pub fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Loaded<B::Matrix> {
        let [matrix] = self.matrices(name, &shape)?;
        Ok(matrix)
    }

    /// The same, for a matrix whose inputs are mostly zero.
    pub fn matrix_after_relu(&mut self, name: &str, shape: [usize; 2]) -> Loaded<B::Matrix> {
        let tensor = self.multiplied(name, &shape)?;
        let [matrix] = self.split(name, tensor, Inputs::MostlyZero)?;
        Ok(matrix)
    }

    /// A tensor whose rows are those of `N` matrices, one after another.
    pub fn matrices<const N: usize>(&mut self, name: &str, shape: &[usize]) -> Loaded<[B::Matrix; N]> {
        let tensor = self.multiplied(name, shape)?;
        self.split(name, tensor, Inputs::Dense)
    }

    /// Finds a tensor that every token is multiplied with, and counts its cost.
    fn multiplied(&mut self, name: &str, shape: &[usize]) -> Loaded<&'a Tensor> {
        let tensor = self.shaped(name, shape)?;
        let products = if tensor.dtype().is_quantized() {
            &mut self.ledger.cost.int_products
        } else {
            &mut self.ledger.cost.float_products
        };
        *products += tensor.count() as u64;
        self.ledger.cost.bytes += tensor.byte_len() as u64;
        Ok(tensor)
    }

    /// Has `load` read matrices of which a token is multiplied with only `some` in every `all`.
    pub fn taking<T>(
        &mut self,
        some: usize,
        all: usize,
        load: impl FnOnce(&mut Self) -> Loaded<T>,
    ) -> Loaded<T> {
        let before = mem::take(&mut self.ledger.cost);
        let loaded = load(self);
        let added = self.ledger.cost;
        let share = |amount: u64| amount / all as u64 * some as u64;
        self.ledger.cost = Cost {
            bytes: before.bytes + share(added.bytes),
            int_products: before.int_products + share(added.int_products),
            float_products: before.float_products + share(added.float_products),
        };
        loaded
    }

    /// A matrix that only gives logits. It is `present` if the back end has it as the embedding.
    pub fn head(&mut self, name: &str, shape: [usize; 2], present: Option<B::Matrix>) -> Loaded<B::Matrix> {
        let tensor = self.shaped(name, &shape)?;
        self.ledger.cost.bytes += tensor.byte_len() as u64;
        let Some(matrix) = present else { return self.table(name, shape) };
        self.keep(name, tensor, std::slice::from_ref(&matrix));
        self.balance(name, tensor)?;
        Ok(matrix)
    }

    /// A matrix whose rows are only looked up.
    pub fn table(&mut self, name: &str, shape: [usize; 2]) -> Loaded<B::Matrix> {
        let tensor = self.shaped(name, &shape)?;
        let [table] = self.split(name, tensor, Inputs::Dense)?;
        Ok(table)
    }

    /// The balance of a rotated matrix, if it has one.
    fn balance(&mut self, name: &str, matrix: &Tensor) -> Loaded<Option<Vec<f32>>> {
        let name = balance::name(name);
        if !matrix.dtype().is_rotated() || !self.has(&name) {
            return Ok(None);
        }
        if self.skips_matrices {
            // It is made with its matrix, so reading it could start a calibration.
            self.shaped(&name, &[matrix.columns()])?;
            self.record(&name, DType::F32, &[]);
            return Ok(None);
        }
        self.values(&name, &[matrix.columns()]).map(Some)
    }

    fn split<const N: usize>(
        &mut self,
        name: &str,
        tensor: &Tensor,
        inputs: Inputs,
    ) -> Loaded<[B::Matrix; N]> {
        let dtype = tensor.dtype();
        let stored = (!self.skips_matrices).then(|| tensor.bytes()).transpose()?;
        let bytes: &[u8] = stored.as_deref().unwrap_or_default();
        let shape = [tensor.count() / tensor.columns() / N, tensor.columns()];
        let balance = self.balance(name, tensor)?;
        let widened = (dtype.is_rotated() && !B::RUNS_ROTATED)
            .then(|| widen(tensor, bytes, balance.as_deref()))
            .transpose()?;
        let whole = match &widened {
            Some(bytes) => Weights::new(WIDENED, shape, bytes),
            None => Weights { balance: balance.as_deref(), ..Weights::new(dtype, shape, bytes) },
        };
        let full_name = format!("{}{name}", self.prefix);
        let len = whole.bytes.len() / N;
        let part = |index| {
            let bytes = &whole.bytes[index * len..][..len];
            self.backend.matrix(Weights {
                bytes,
                name: &full_name,
                sparse_inputs: inputs == Inputs::MostlyZero,
                ..whole
            })
        };
        let parts = (0..N).map(part).collect::<Result<Vec<_>, _>>()?;
        self.keep(name, tensor, &parts);
        // After the back end, whose threads have brought the pages in.
        self.record(name, dtype, bytes);
        Ok(array(parts))
    }

    /// `N` vectors, from `values(0)`, `values(1)`, ….
    pub fn vectors<const N: usize>(
        &mut self,
        mut values: impl FnMut(&mut Self, usize) -> Loaded<Vec<f32>>,
    ) -> Loaded<[B::Vector; N]> {
        let vectors = (0..N).map(|index| values(self, index).and_then(|values| self.upload(&values)));
        Ok(array(vectors.collect::<Loaded<_>>()?))
    }
}

/// The weights that the `bytes` of a rotated `matrix` and its `balance` stand for, as [`WIDENED`].
fn widen(matrix: &Tensor, bytes: &[u8], balance: Option<&[f32]>) -> Loaded<Vec<u8>> {
    let rows = matrix.count() / matrix.columns();
    let matrix = Tensor::from_bytes(matrix.dtype(), &[rows, matrix.columns()], bytes.to_vec())?;
    let balance = balance.map(|factors| Tensor::from_f32(&[factors.len()], factors));
    Ok(balance::folded(&matrix, balance.as_ref(), WIDENED)?.bytes()?.to_vec())
}

fn array<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|items: Vec<T>| panic!("{} items for an array of {N}", items.len()))
}
