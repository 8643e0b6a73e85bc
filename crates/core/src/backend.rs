//! The operators that every architecture is written in.
//!
//! A step works on a flat list of tokens, one buffer row each, cut into [`Segment`]s. Decoding,
//! reading a prompt and serving many sequences differ only in how the rows are cut.
//!
//! Every operator computes a row from that row and its own sequence's past alone. The CPU does so in
//! one fixed order, which is why its results do not depend on threads, chunking or neighbours.

use std::ops::Range;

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
    /// One sequence's memory, of some [`StateShape`].
    type State: Send;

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

    /// RWKV-4's recurrence.
    fn wkv4(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv4<'_, Self>, out: &mut Self::Buffer);
    /// The recurrence of RWKV-5 and 6, with the norm of each head.
    fn wkv6(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv6<'_, Self>, out: &mut Self::Buffer);
    /// RWKV-7's recurrence, with the norm of each head and the bonus.
    fn wkv7(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv7<'_, Self>, out: &mut Self::Buffer);

    /// Rotates queries and keys, appends keys and values to the cache, and attends causally.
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

/// What one sequence remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateShape {
    /// RWKV's fixed-size state.
    Recurrent(RecurrentShape),
    /// A transformer's growing keys and values.
    Cache(CacheShape),
}

/// For each layer: the last input of the feed-forward and mixing sublayers, then a [`Memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentShape {
    /// Number of layers.
    pub layers: usize,
    /// Channels.
    pub width: usize,
    /// Divides `width`.
    pub heads: usize,
    /// What the recurrence keeps.
    pub memory: Memory,
}

/// What a recurrence keeps, named by its order in librwkv's flat state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// RWKV-4: a numerator, a denominator and their shared exponent for each channel.
    Sums,
    /// RWKV-5 and 6: `[head][key][value]`.
    KeyByValue,
    /// RWKV-7: `[head][value][key]`.
    ValueByKey,
}

impl RecurrentShape {
    /// Channels of one head.
    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    /// Floats of one layer in the flat state.
    pub fn flat_layer_len(&self) -> usize {
        let memory_rows = if self.memory == Memory::Sums { 3 } else { self.head_size() };
        (2 + memory_rows) * self.width
    }

    /// Floats in the flat state.
    pub fn flat_len(&self) -> usize {
        self.layers * self.flat_layer_len()
    }
}

/// The keys and values kept for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    /// Number of layers.
    pub layers: usize,
    /// Key and value heads.
    pub heads: usize,
    /// Even, and at most [`MAX_ATTENTION_HEAD`].
    pub head_size: usize,
    /// Whether entries are `f32` rather than `f16`.
    pub exact: bool,
}

impl CacheShape {
    /// The bytes of one token's keys and values.
    pub fn token_bytes(&self) -> usize {
        self.layers * 2 * self.heads * self.head_size * if self.exact { 4 } else { 2 }
    }
}

/// The two halves of an RWKV layer, in the flat state's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sublayer {
    /// The feed-forward half.
    ChannelMix,
    /// The recurrent half.
    TimeMix,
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
    /// `max(x, 0)²`.
    ReluSquared,
    /// RWKV-6's decay, `exp(−exp x)`.
    Decay6,
    /// RWKV-7's decay, `exp(−0.606531 · σ(x))`.
    Decay7,
}

/// `gate · activation(matrix · input + bias)`, stored in or added to `output`.
///
/// Before a quantized matrix, each row of the input is rounded to 8 bits with a scale per 32 values.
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

/// For each channel, an average of past values weighted by `exp(key + age · decay)`, in which the
/// current token has `exp(key + bonus)`.
pub struct Wkv4<'a, B: Backend> {
    /// Whose memory to use.
    pub layer: usize,
    /// `k`.
    pub key: &'a B::Buffer,
    /// `v`.
    pub value: &'a B::Buffer,
    /// Negative.
    pub decay: &'a B::Vector,
    /// `u`.
    pub bonus: &'a B::Vector,
}

/// For each head, `y = r · (S + diag(u) · kᵀv)`, then `S ← diag(w) · S + kᵀv`; the result is `norm(y)`.
pub struct Wkv6<'a, B: Backend> {
    /// Whose memory to use.
    pub layer: usize,
    /// `r`.
    pub receptance: &'a B::Buffer,
    /// `k`.
    pub key: &'a B::Buffer,
    /// `v`.
    pub value: &'a B::Buffer,
    /// `w`.
    pub decay: Decay<'a, B>,
    /// `u`.
    pub bonus: &'a B::Vector,
    /// Applied to each head on its own.
    pub norm: &'a Norm<B>,
}

/// The share of each key's memory that survives a token.
pub enum Decay<'a, B: Backend> {
    /// RWKV-5: the same for every token.
    Fixed(&'a B::Vector),
    /// RWKV-6.
    PerToken(&'a B::Buffer),
}

/// For each head, with `κ = unit(k · removal)` and `k′ = k · (1 + (a − 1) · replacement)`:
/// `S ← diag(w) · S − (κa)ᵀ(κ · S) + k′ᵀv`, and the result is `norm(r · S) + v · Σ(r · k′ · bonus)`.
pub struct Wkv7<'a, B: Backend> {
    /// Whose memory to use.
    pub layer: usize,
    /// `r`.
    pub receptance: &'a B::Buffer,
    /// `w`.
    pub decay: &'a B::Buffer,
    /// `k`.
    pub key: &'a B::Buffer,
    /// `v`.
    pub value: &'a B::Buffer,
    /// `a`, the in-context learning rate.
    pub rate: &'a B::Buffer,
    /// After the first layer, its values and their share: `v ← v + share · (first − v)`.
    pub first_value: Option<[&'a B::Buffer; 2]>,
    /// `k_k`.
    pub removal: &'a B::Vector,
    /// `k_a`.
    pub replacement: &'a B::Vector,
    /// `r_k`.
    pub bonus: &'a B::Vector,
    /// Applied to each head on its own.
    pub norm: &'a Norm<B>,
}

/// Grouped-query attention, scaled by `head_size^−½`.
pub struct Attention<'a, B: Backend> {
    /// Whose cache to use.
    pub layer: usize,
    /// All query heads; consecutive ones share a key head.
    pub query: &'a B::Buffer,
    /// The new keys.
    pub key: &'a B::Buffer,
    /// The new values.
    pub value: &'a B::Buffer,
    /// For each token, `head_size / 2` cosines and then the sines. Pair `i` turns value `i` of a head
    /// with value `i + head_size / 2`.
    pub rotations: &'a B::Buffer,
}
