//! The operators that every architecture is written in.
//!
//! A step works on a flat list of tokens, one buffer row each, cut into [`Segment`]s. Decoding,
//! reading a prompt and serving many sequences differ only in how the rows are cut.
//!
//! Every operator computes a row from that row and its own sequence's past alone. The CPU does so in
//! one fixed order, which is why its results do not depend on threads, chunking or neighbours.

mod operands;
mod slots;

use std::ops::Range;

pub use self::{operands::*, slots::*};
use crate::DType;

/// The most projections in one call of [`Backend::linear`].
pub const MAX_GROUP: usize = 8;

/// The largest head that [`Backend::attention`] takes.
pub const MAX_ATTENTION_HEAD: usize = 256;

/// A device that holds weights and runs operators. It may defer the work until [`Backend::read`].
///
/// Callers check shapes when they load a model, so a mismatch here is a bug and panics.
pub trait Backend: Sized + 'static {
    /// Immutable weights of shape `[outputs, inputs]`, kept in their compact type.
    type Matrix: Send + Sync;
    /// Immutable `f32` weights, one for each channel.
    type Vector: Send + Sync;
    /// Rows of `f32` activations. The operator that writes a buffer gives it its shape, and
    /// allocates only when that is larger than any before.
    type Buffer: Default + Send;
    /// One sequence's memory, with a slot of some [`SlotShape`] for each layer.
    type State: Send;

    /// Whether it runs the [rotated](crate::rotated) types. If not, it must be given them widened.
    const RUNS_ROTATED: bool = false;

    /// Copies a matrix to the device.
    fn matrix(&mut self, weights: Weights<'_>) -> Result<Self::Matrix, BackendError>;
    /// Copies a vector to the device.
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, BackendError>;

    /// Starts a step, and makes room in each state for its segment's tokens.
    fn begin(&mut self, segments: &mut [Segment<'_, Self>]) -> Result<(), BackendError>;
    /// Fills `out` with `values`, in rows of `width`.
    fn write(&mut self, values: &[f32], width: usize, out: &mut Self::Buffer);
    /// Finishes the work so far and copies all of `buffer` to `values`.
    fn read(&mut self, buffer: &Self::Buffer, values: &mut [f32]) -> Result<(), BackendError>;

    /// `out[i] = table[tokens[i]]`.
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Buffer);
    /// `out[i] = x[rows[i]]`.
    fn gather(&mut self, x: &Self::Buffer, rows: &[u32], out: &mut Self::Buffer);
    /// Normalises each row.
    fn norm(&mut self, x: &Self::Buffer, norm: &Norm<Self>, out: &mut Self::Buffer);
    /// `out += norm(x)`.
    fn add_norm(&mut self, x: &Self::Buffer, norm: &Norm<Self>, out: &mut Self::Buffer);
    /// Replaces each head of each row with its norm, an RMS norm of one head's size.
    fn norm_heads(&mut self, x: &mut Self::Buffer, norm: &Norm<Self>);
    /// Normalises each row and pairs it with the one before it in its sequence, which for a
    /// segment's first row comes from the state. The segment's last row takes its place there.
    fn norm_shift(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        slot: (usize, Sublayer),
        x: &Self::Buffer,
        norm: &Norm<Self>,
        out: &mut Shifted<Self>,
    );
    /// Runs up to [`MAX_GROUP`] independent projections as one job.
    fn linear(&mut self, group: &mut [Linear<'_, Self>]);
    /// Multiplies each row of `x` by its own matrix: `out[j] = Σᵢ x[i] · matrices[i · n + j]`.
    fn row_products(&mut self, x: &Self::Buffer, matrices: &Self::Buffer, out: &mut Self::Buffer);
    /// Adds each token's mixture of experts to `out`.
    fn add_experts(&mut self, op: Experts<'_, Self>, out: &mut Self::Buffer);

    /// RWKV-4's recurrence.
    fn wkv4(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv4<'_, Self>, out: &mut Self::Buffer);
    /// The recurrence of RWKV-5 and 6, with the norm of each head.
    fn wkv6(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv6<'_, Self>, out: &mut Self::Buffer);
    /// RWKV-7's recurrence, with the norm of each head and the bonus.
    fn wkv7(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv7<'_, Self>, out: &mut Self::Buffer);

    /// A short convolution along each sequence.
    fn convolve(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        op: Convolution<'_, Self>,
        out: &mut Self::Buffer,
    );
    /// Gated DeltaNet's recurrence, with the norm of each head.
    fn gated_delta(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        op: GatedDelta<'_, Self>,
        out: &mut Self::Buffer,
    );
    /// Rotates queries and keys, appends keys and values to the slot, and attends causally.
    fn attention(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        op: Attention<'_, Self>,
        out: &mut Self::Buffer,
    );
}

/// A device could not do what was asked, such as find memory.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    /// The cause, in one line.
    pub message: String,
    /// Whether asking for less could succeed.
    pub out_of_memory: bool,
}

impl BackendError {
    /// Any failure but a lack of memory.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), out_of_memory: false }
    }

    /// A lack of memory.
    pub fn out_of_memory(message: impl Into<String>) -> Self {
        Self { message: message.into(), out_of_memory: true }
    }
}

/// A matrix as a file stores it: little-endian, row after row, at any alignment.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    /// The stored type.
    pub dtype: DType,
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub columns: usize,
    /// Exactly `rows` rows.
    pub bytes: &'a [u8],
    /// What an observer of its inputs knows it by.
    pub name: &'a str,
    /// For a rotated type, a factor for each input, which is applied before the rotation.
    pub balance: Option<&'a [f32]>,
    /// Whether most of its inputs are likely to be exactly zero. That changes no result.
    pub sparse_inputs: bool,
}

impl<'a> Weights<'a> {
    /// A matrix with no name and no balance.
    pub fn new(dtype: DType, [rows, columns]: [usize; 2], bytes: &'a [u8]) -> Self {
        Self { dtype, rows, columns, bytes, name: "", balance: None, sparse_inputs: false }
    }
}

/// Consecutive tokens of one sequence. The segments of a step cover its rows in order.
pub struct Segment<'a, B: Backend> {
    /// The sequence's memory.
    pub state: &'a mut B::State,
    /// Tokens that the state has already read.
    pub position: usize,
    /// The step's rows that belong to this sequence; never empty.
    pub rows: Range<usize>,
}

/// Layer normalisation, or RMS normalisation when there is no bias.
pub struct Norm<B: Backend> {
    /// Multiplies the normalised values.
    pub weight: B::Vector,
    /// Added last. Its presence also makes the norm subtract the mean.
    pub bias: Option<B::Vector>,
    /// Added to the variance.
    pub eps: f32,
}

/// Each token's normalised input beside its predecessor's.
pub struct Shifted<B: Backend> {
    /// The token's own.
    pub current: B::Buffer,
    /// The previous token's.
    pub previous: B::Buffer,
}

impl<B: Backend> Default for Shifted<B> {
    fn default() -> Self {
        Self { current: Default::default(), previous: Default::default() }
    }
}

impl<B: Backend> Shifted<B> {
    /// The input `current + share · (previous − current)`.
    pub fn mix<'a>(&'a self, share: &'a B::Vector) -> Input<'a, B> {
        Input::Mix { x: self, share, offset: None }
    }
}

/// What a projection reads. The forms are computed on the way in, so they need no buffer.
pub enum Input<'a, B: Backend> {
    /// A buffer as it is.
    Plain(&'a B::Buffer),
    /// The elementwise product of two buffers.
    Product(&'a B::Buffer, &'a B::Buffer),
    /// Token shift: `current + (share + offset) · (previous − current)`.
    Mix {
        /// The two ends.
        x: &'a Shifted<B>,
        /// The previous token's share, for each channel.
        share: &'a B::Vector,
        /// RWKV-6's addition to the share, for each token.
        offset: Option<&'a B::Buffer>,
    },
}

impl<B: Backend> Clone for Input<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Input<'_, B> {}

/// A function applied to each output of a projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x`.
    Identity,
    /// `tanh x`.
    Tanh,
    /// `σ(x)`.
    Sigmoid,
    /// `x · σ(x)`.
    Silu,
    /// `½x · (1 + erf(x / √2))`.
    Gelu,
    /// `½x · (1 + tanh(√(2/π) · (x + 0.044715x³)))`.
    GeluTanh,
    /// `max(x, 0)²`.
    ReluSquared,
    /// RWKV-6's decay, `exp(−exp x)`.
    Decay6,
    /// RWKV-7's decay, `exp(−0.606531 · σ(x))`.
    Decay7,
}

/// `gate · activation(matrix · input + bias)`, stored in or added to `output`.
///
/// Before a quantized matrix, each row of the input is rounded to 8 bits with a scale per 32 values, or
/// for a rotated type, rotated and rounded with a scale per 1,024.
pub struct Linear<'a, B: Backend> {
    /// The weights.
    pub matrix: &'a B::Matrix,
    /// One row for each token.
    pub input: Input<'a, B>,
    /// Added before the activation.
    pub bias: Option<&'a B::Vector>,
    /// Applied to each output.
    pub activation: Activation,
    /// Multiplies the result.
    pub gate: Option<&'a B::Buffer>,
    /// Whether the result is added to what `output` holds.
    pub accumulate: bool,
    /// Receives one row for each token.
    pub output: &'a mut B::Buffer,
}

impl<'a, B: Backend> Linear<'a, B> {
    /// `output = matrix · input`.
    pub fn store(matrix: &'a B::Matrix, input: Input<'a, B>, output: &'a mut B::Buffer) -> Self {
        let activation = Activation::Identity;
        Self { matrix, input, bias: None, activation, gate: None, accumulate: false, output }
    }

    /// `output += matrix · input`.
    pub fn add(matrix: &'a B::Matrix, input: Input<'a, B>, output: &'a mut B::Buffer) -> Self {
        Self { accumulate: true, ..Self::store(matrix, input, output) }
    }

    /// Sets the bias.
    pub fn bias(self, bias: impl Into<Option<&'a B::Vector>>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// Sets the activation.
    pub fn then(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets the gate.
    pub fn gate(self, gate: impl Into<Option<&'a B::Buffer>>) -> Self {
        Self { gate: gate.into(), ..self }
    }
}
