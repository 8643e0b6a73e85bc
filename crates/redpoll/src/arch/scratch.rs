//! The activations of a step, and the memory that they take.

use std::mem;

use redpoll_core::backend::{Backend, BackendError, Shifted};
use redpoll_cpu::{Cpu, Extent, Sizer};

/// The most tokens in a step. Longer work is cut up, so that memory does not grow with a prompt.
pub(crate) const STEP_ROWS: usize = 256;
/// The most rows of logits computed at once; each is as long as the vocabulary.
pub(crate) const HEAD_ROWS: usize = 64;

/// Buffers with a row for each token, under the papers' names. One that a network does not use takes no memory.
pub(crate) struct Scratch<B: Backend> {
    // These last the whole step.
    /// The residual stream.
    pub(super) x: B::Buffer,
    /// RWKV's embeddings before their norm.
    pub(super) embedded: B::Buffer,
    /// RWKV-7's values in the first layer.
    pub(super) v_first: B::Buffer,
    /// The cosines and sines of each position encoding.
    pub(super) rotations: [B::Buffer; 2],

    // These last for half a layer.
    /// The norm of `x`.
    pub(super) normed: B::Buffer,
    /// The same for RWKV, beside the previous token's.
    pub(super) shifted: Shifted<B>,
    /// Queries, which RWKV calls receptances.
    pub(super) q: B::Buffer,
    /// Keys.
    pub(super) k: B::Buffer,
    /// Values.
    pub(super) v: B::Buffer,
    /// Decays, or the time steps that they come from.
    pub(super) w: B::Buffer,
    /// The learning rates of the delta rule.
    pub(super) a: B::Buffer,
    /// Gates.
    pub(super) g: B::Buffer,
    /// What a feed-forward gate multiplies.
    pub(super) up: B::Buffer,
    /// What a convolution reads.
    pub(super) u: B::Buffer,
    /// Gated DeltaNet's queries, keys and values, after their convolution.
    pub(super) qkv: B::Buffer,
    /// What a mixer's operator gives.
    pub(super) y: B::Buffer,
    /// A result that is normalised or weighed before it joins `x`.
    pub(super) branch: B::Buffer,
    /// Each expert's score, and the shared expert's weight.
    pub(super) routing: [B::Buffer; 2],
    /// The narrow middles of low-rank projections.
    pub(super) low_rank: [B::Buffer; 5],
    /// RWKV's shares that depend on the token: version 6's of the token shift, and 7's of `v_first`.
    pub(super) shares: [B::Buffer; 5],

    // The head's have a row only for each token whose output is wanted.
    /// Those rows of `x`.
    pub(super) picked: B::Buffer,
    /// Their norm.
    pub(super) hidden: B::Buffer,
    pub(super) logits: B::Buffer,
}

impl<B: Backend> Default for Scratch<B> {
    fn default() -> Self {
        let empty = B::Buffer::default;
        Self {
            x: empty(),
            embedded: empty(),
            v_first: empty(),
            rotations: Default::default(),
            normed: empty(),
            shifted: Shifted::default(),
            q: empty(),
            k: empty(),
            v: empty(),
            w: empty(),
            a: empty(),
            g: empty(),
            up: empty(),
            u: empty(),
            qkv: empty(),
            y: empty(),
            branch: empty(),
            routing: Default::default(),
            low_rank: Default::default(),
            shares: Default::default(),
            picked: empty(),
            hidden: empty(),
            logits: empty(),
        }
    }
}

impl<B: Backend> Scratch<B> {
    /// The layers' buffers, and the head's.
    #[rustfmt::skip]
    fn buffers(&mut self) -> (impl Iterator<Item = &mut B::Buffer>, [&mut B::Buffer; 3]) {
        let Self {
            x, embedded, v_first, rotations, normed, shifted: Shifted { current, previous }, q, k, v, w, a, g, up,
            u, qkv, y, branch, routing, low_rank, shares, picked, hidden, logits,
        } = self;
        let single = [x, embedded, v_first, normed, current, previous, q, k, v, w, a, g, up, u, qkv, y, branch];
        (single.into_iter().chain(rotations).chain(routing).chain(low_rank).chain(shares), [picked, hidden, logits])
    }
}

/// The widest that each buffer of a network gets, and what the CPU needs besides.
#[derive(Debug, Default)]
pub(crate) struct ScratchSizes {
    layers: Vec<usize>,
    head: [usize; 3],
    backend: Sizer,
}

impl ScratchSizes {
    /// From a step that `backend` has run.
    pub(super) fn of(mut scratch: Scratch<Sizer>, backend: Sizer) -> Self {
        let (layers, head) = scratch.buffers();
        let widest = |buffer: &mut Extent| buffer.widest;
        Self { layers: layers.map(widest).collect(), head: head.map(widest), backend }
    }

    /// The bytes that [`Scratch::reserve`] takes.
    pub fn bytes(&self, rows: usize, head_rows: usize) -> usize {
        let floats = rows * self.layers.iter().sum::<usize>() + head_rows * self.head.iter().sum::<usize>();
        floats * size_of::<f32>() + self.backend.bytes(rows)
    }
}

impl Scratch<Cpu> {
    /// Exchanges all that later layers read from earlier ones, so that steps can take turns at a layer.
    pub fn swap_lasting(&mut self, other: &mut Self) {
        mem::swap(&mut self.x, &mut other.x);
        mem::swap(&mut self.embedded, &mut other.embedded);
        mem::swap(&mut self.v_first, &mut other.v_first);
        mem::swap(&mut self.rotations, &mut other.rotations);
    }

    /// Makes room for a step of `rows`, and for `head_rows` of output at a time, so that no operator allocates.
    pub fn reserve(
        &mut self,
        cpu: &mut Cpu,
        sizes: &ScratchSizes,
        rows: usize,
        head_rows: usize,
    ) -> Result<(), BackendError> {
        let (layers, head) = self.buffers();
        for (buffer, width) in layers.zip(&sizes.layers) {
            buffer.reserve(rows * width)?;
        }
        for (buffer, width) in head.into_iter().zip(sizes.head) {
            buffer.reserve(head_rows * width)?;
        }
        cpu.reserve(&sizes.backend, rows)
    }
}

/// Crossing between devices.
#[cfg(feature = "gpu")]
impl<B: Backend> Scratch<B> {
    /// Copies all that later layers read from earlier ones.
    pub fn take_over(&mut self, backend: &mut B, from: &Scratch<Cpu>) {
        let lasting = [
            (&from.x, &mut self.x),
            (&from.embedded, &mut self.embedded),
            (&from.v_first, &mut self.v_first),
        ];
        for (from, to) in lasting.into_iter().chain(from.rotations.iter().zip(&mut self.rotations)) {
            if !from.values().is_empty() {
                backend.write(from.values(), from.width(), to);
            }
        }
    }

    /// Makes some `rows` of the residual stream the whole of that in `to`.
    pub fn hand_back(
        &mut self,
        backend: &mut B,
        rows: &[u32],
        to: &mut Scratch<Cpu>,
    ) -> Result<(), BackendError> {
        backend.gather(&self.x, rows, &mut self.picked);
        let width = to.x.width();
        backend.read(&self.picked, to.x.reshape(rows.len(), width))
    }
}
