//! The operands of the operators that mix tokens or choose experts, each with its formula.

use super::{Activation, Backend, Norm};

/// For each channel, an average of past values weighted by `exp(key + age · decay)`, in which the
/// current token has `exp(key + bonus)`.
pub struct Wkv4<'a, B: Backend> {
    /// Whose slot to use.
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
    /// Whose slot to use.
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
    /// Whose slot to use.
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

/// Causal grouped-query attention, over the window of the layer's slot.
pub struct Attention<'a, B: Backend> {
    /// Whose slot to use.
    pub layer: usize,
    /// All query heads; consecutive ones share a key head.
    pub query: &'a B::Buffer,
    /// The new keys.
    pub key: &'a B::Buffer,
    /// The new values.
    pub value: &'a B::Buffer,
    /// For each token, `n` cosines and then `n` sines. Pair `i` turns channel `i` of each query and key
    /// head with channel `i + n`. Channels from `2n` on stay as they are, and so do all without this.
    pub rotations: Option<&'a B::Buffer>,
    /// Multiplies the scores.
    pub scale: f32,
}

/// A causal convolution in which each channel has its own weights:
/// `out[t] = activation(Σᵢ taps[i] · u[t − (n − 1) + i])`, where `u = x · times`.
pub struct Convolution<'a, B: Backend> {
    /// Whose slot to use. It keeps the last `n − 1` rows of `u`.
    pub layer: usize,
    /// One row for each token.
    pub x: &'a B::Buffer,
    /// Multiplies `x`.
    pub times: Option<&'a B::Buffer>,
    /// `[n][channel]`. The last row weighs the current token.
    pub taps: &'a B::Vector,
    /// Applied to each sum.
    pub activation: Activation,
}

/// The gated delta rule. Value head `h` uses query and key head `h % key_heads`, each divided by
/// `√(Σx² + 1e-6)`, and the query also by the root of its size. With `α = exp(decay · softplus(time_step))`:
/// `S ← α · S`, then `S ← S + kᵀ · β(v − k · S)`, and the result is `norm(q · S)`.
pub struct GatedDelta<'a, B: Backend> {
    /// Whose slot to use.
    pub layer: usize,
    /// For each token, all query heads, then all key heads, then all value heads.
    pub qkv: &'a B::Buffer,
    /// Query and key heads.
    pub key_heads: usize,
    /// `β`, for each token and value head.
    pub rate: &'a B::Buffer,
    /// For each token and value head.
    pub time_step: &'a B::Buffer,
    /// Negative, for each value head.
    pub decay: &'a B::Vector,
    /// An RMS norm of one head's size, which all heads share.
    pub norm: &'a Norm<B>,
}

/// `down · (silu(gate · x) · up · x)`.
pub struct Expert<B: Backend> {
    /// `[hidden, width]`.
    pub gate: B::Matrix,
    /// `[hidden, width]`.
    pub up: B::Matrix,
    /// `[width, hidden]`.
    pub down: B::Matrix,
}

/// Each token takes the `chosen` experts with the highest scores, the earlier of two equal ones, and
/// weighs their results by their shares of `softmax(scores)`.
pub struct Experts<'a, B: Backend> {
    /// One row for each token.
    pub x: &'a B::Buffer,
    /// For each token and expert.
    pub scores: &'a B::Buffer,
    /// All of one shape.
    pub experts: &'a [Expert<B>],
    /// At least 1, and at most their number.
    pub chosen: usize,
    /// Whether the softmax is over the chosen scores alone.
    pub normalised: bool,
    /// The result of an expert that every token takes, and its one weight for each token.
    pub shared: Option<[&'a B::Buffer; 2]>,
}
