//! A back end that computes nothing, and learns how much scratch memory a network needs on the CPU.
//!
//! Operators cannot fail, so their memory is reserved before a step starts. Running the same layers here
//! first finds out how much, and no layer has to declare it.

use redpoll_core::backend::{
    Attention, Backend, BackendError, Convolution, Experts, GatedDelta, Linear, Norm, Segment, Shifted,
    Sublayer, Weights, Wkv4, Wkv6, Wkv7,
};

use crate::{Cpu, buffer::reserve, experts, memory::Line};

/// A product prepares its input in chunks of at most this many columns.
const CHUNK_COLUMNS: usize = 512;
/// The most lines that such a chunk of one row takes, which is as floats.
const CHUNK_LINES: usize = 34;

/// What a [`Cpu`] needs for itself to run the operators that this has been given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizer {
    /// For each row, the most that the prepared inputs of one job take.
    input_lines: usize,
    experts: experts::Sizes,
}

/// A buffer's stand-in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    width: usize,
    /// The most values that a row has had.
    pub widest: usize,
}

impl Extent {
    fn set(&mut self, width: usize) {
        *self = Self { width, widest: self.widest.max(width) };
    }
}

impl Sizer {
    /// The bytes that [`Cpu::reserve`] takes.
    pub fn bytes(&self, rows: usize) -> usize {
        rows * self.input_lines * Line::BYTES + self.experts.bytes(rows)
    }

    fn prepare(&mut self, inputs: impl Iterator<Item = usize>) {
        let lines = inputs.map(|columns| columns.div_ceil(CHUNK_COLUMNS) * CHUNK_LINES).sum();
        self.input_lines = self.input_lines.max(lines);
    }
}

impl Cpu {
    /// Makes room for steps of up to `rows`, or fails where an operator would abort.
    pub fn reserve(&mut self, sizes: &Sizer, rows: usize) -> Result<(), BackendError> {
        reserve(&mut self.inputs, rows * sizes.input_lines)?;
        self.experts.reserve(sizes.experts, rows)
    }

    /// Frees what [`Cpu::reserve`] took.
    pub fn release(&mut self) {
        self.inputs = Vec::new();
        self.experts = experts::Scratch::default();
    }
}

impl Backend for Sizer {
    /// Outputs and inputs. The weights' bytes are not read, so there need not be any.
    type Matrix = [usize; 2];
    type Vector = usize;
    type Buffer = Extent;
    type State = ();

    const RUNS_ROTATED: bool = true;

    fn matrix(&mut self, weights: Weights<'_>) -> Result<[usize; 2], BackendError> {
        Ok([weights.rows, weights.columns])
    }

    fn vector(&mut self, values: &[f32]) -> Result<usize, BackendError> {
        Ok(values.len())
    }

    fn begin(&mut self, _: &mut [Segment<'_, Self>]) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&mut self, _: &[f32], width: usize, out: &mut Extent) {
        out.set(width);
    }

    fn read(&mut self, _: &Extent, _: &mut [f32]) -> Result<(), BackendError> {
        Err(BackendError::new("a sizer has no values"))
    }

    fn embed(&mut self, &[_, columns]: &[usize; 2], _: &[u32], out: &mut Extent) {
        out.set(columns);
    }

    fn gather(&mut self, x: &Extent, _: &[u32], out: &mut Extent) {
        out.set(x.width);
    }

    fn norm(&mut self, x: &Extent, _: &Norm<Self>, out: &mut Extent) {
        out.set(x.width);
    }

    fn add_norm(&mut self, _: &Extent, _: &Norm<Self>, _: &mut Extent) {}

    fn norm_heads(&mut self, _: &mut Extent, _: &Norm<Self>) {}

    fn norm_shift(
        &mut self,
        _: &mut [Segment<'_, Self>],
        _: (usize, Sublayer),
        x: &Extent,
        _: &Norm<Self>,
        out: &mut Shifted<Self>,
    ) {
        out.current.set(x.width);
        out.previous.set(x.width);
    }

    fn linear(&mut self, group: &mut [Linear<'_, Self>]) {
        self.prepare(group.iter().map(|linear| linear.matrix[1]));
        group.iter_mut().for_each(|linear| linear.output.set(linear.matrix[0]));
    }

    fn row_products(&mut self, x: &Extent, matrices: &Extent, out: &mut Extent) {
        out.set(matrices.width / x.width);
    }

    fn add_experts(&mut self, op: Experts<'_, Self>, _: &mut Extent) {
        let [hidden, width] = op.experts[0].gate;
        self.prepare([width; 2 * experts::TOGETHER].into_iter());
        self.prepare([hidden; experts::TOGETHER].into_iter());
        let before = self.experts;
        self.experts =
            experts::Sizes { width, hidden: hidden.max(before.hidden), chosen: op.chosen.max(before.chosen) };
    }

    fn wkv4(&mut self, _: &mut [Segment<'_, Self>], op: Wkv4<'_, Self>, out: &mut Extent) {
        out.set(op.value.width);
    }

    fn wkv6(&mut self, _: &mut [Segment<'_, Self>], op: Wkv6<'_, Self>, out: &mut Extent) {
        out.set(op.value.width);
    }

    fn wkv7(&mut self, _: &mut [Segment<'_, Self>], op: Wkv7<'_, Self>, out: &mut Extent) {
        out.set(op.value.width);
    }

    fn convolve(&mut self, _: &mut [Segment<'_, Self>], op: Convolution<'_, Self>, out: &mut Extent) {
        out.set(op.x.width);
    }

    fn gated_delta(&mut self, _: &mut [Segment<'_, Self>], op: GatedDelta<'_, Self>, out: &mut Extent) {
        out.set(op.rate.width * op.norm.weight);
    }

    fn attention(&mut self, _: &mut [Segment<'_, Self>], op: Attention<'_, Self>, out: &mut Extent) {
        out.set(op.query.width);
    }
}
