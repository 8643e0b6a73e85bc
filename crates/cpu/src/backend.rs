//! The CPU as a [`Backend`]. Every operator has finished when it returns.

use std::mem;

use redpoll_core::backend::{
    Activation, Attention, Backend, BackendError, Convolution, Experts, GatedDelta, Linear, Norm, Segment,
    Shifted, Sublayer, Weights, Wkv4, Wkv6, Wkv7,
};

use crate::{
    Buffer, Isa, Matrix, Observed, Pool, State, attention, convolution, delta, experts, heads, matmul,
    memory::{Arena, Line, Shared},
    norm, os, wkv,
};

/// Values that one task of a simple row-by-row operator handles, at least.
pub(crate) const TASK_VALUES: usize = 4096;
/// Values that one task copies.
const COPY_VALUES: usize = 1 << 15;

/// Threads, an instruction set, and the scratch memory of the operators.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    /// How many of the pool's threads can run at once.
    pub(crate) running_threads: usize,
    /// How many threads the process may run at once.
    cores: usize,
    arena: Arena,
    pub(crate) inputs: Vec<Line>,
    pub(crate) slots: heads::Slots<'static>,
    pub(crate) experts: experts::Scratch,
    pub(crate) attention_tasks: Vec<attention::Task>,
    /// While it is `Some`, counts the outputs of squared ReLUs: the zeros, and all.
    pub(crate) zeros: Option<[usize; 2]>,
    /// While it is `Some`, collects the inputs of products.
    pub(crate) observed: Option<Vec<Observed>>,
}

impl Cpu {
    /// A back end that runs on `threads`, the caller's included.
    pub fn new(isa: Isa, threads: usize) -> Self {
        let cores = os::parallelism();
        Self {
            isa,
            pool: Pool::new(threads),
            running_threads: threads.clamp(1, cores),
            cores,
            arena: Arena::default(),
            inputs: Vec::new(),
            slots: Vec::new(),
            experts: experts::Scratch::default(),
            attention_tasks: Vec::new(),
            zeros: None,
            observed: None,
        }
    }

    /// The number of its threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Its threads, for other work between steps.
    pub fn pool(&mut self) -> &mut Pool {
        self.pool.survive_fork();
        &mut self.pool
    }

    /// Exchanges its threads for those of `pool`, so that back ends which take turns can share them.
    pub fn swap_pool(&mut self, pool: &mut Pool) {
        mem::swap(&mut self.pool, pool);
        self.running_threads = self.pool.threads().min(self.cores);
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Buffer;
    type Buffer = Buffer;
    type State = State;

    const RUNS_ROTATED: bool = true;

    fn matrix(&mut self, weights: Weights<'_>) -> Result<Matrix, BackendError> {
        Matrix::pack(weights, self.isa, &mut self.arena, &mut self.pool)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Buffer, BackendError> {
        Ok(Buffer::new(values.len(), values))
    }

    fn begin(&mut self, segments: &mut [Segment<'_, Self>]) -> Result<(), BackendError> {
        self.pool.survive_fork();
        for segment in segments {
            segment.state.claim(segment.position..segment.position + segment.rows.len())?;
        }
        Ok(())
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Buffer) {
        out.reshape(values.len() / width, width).copy_from_slice(values);
    }

    fn read(&mut self, buffer: &Buffer, values: &mut [f32]) -> Result<(), BackendError> {
        assert_eq!(values.len(), buffer.values().len());
        let (count, values) = (values.len(), Shared::new(values));
        self.pool.run_ranges(count, COPY_VALUES, |range| {
            // SAFETY: each value is in one task.
            unsafe { values.part(range.clone()) }.copy_from_slice(&buffer.values()[range]);
        });
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        self.fill_rows(out, (tokens.len(), table.columns), |row, out| {
            table.read_row(tokens[row] as usize, out)
        });
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        self.fill_rows(out, (rows.len(), x.width()), |row, out| {
            out.copy_from_slice(x.row(rows[row] as usize))
        });
    }

    fn norm(&mut self, x: &Buffer, norm: &Norm<Self>, out: &mut Buffer) {
        norm::norm_rows(self, x, norm, out, None);
    }

    fn add_norm(&mut self, x: &Buffer, norm: &Norm<Self>, out: &mut Buffer) {
        norm::add_norm(self, x, norm, out);
    }

    fn norm_heads(&mut self, x: &mut Buffer, norm: &Norm<Self>) {
        norm::norm_heads(self, x, norm);
    }

    fn norm_shift(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        slot: (usize, Sublayer),
        x: &Buffer,
        norm: &Norm<Self>,
        out: &mut Shifted<Self>,
    ) {
        norm::norm_shift(self, segments, slot, x, norm, out);
    }

    fn linear(&mut self, group: &mut [Linear<'_, Self>]) {
        self.note_inputs(group);
        matmul::linear(self, group);
        if let Some([zeros, all]) = &mut self.zeros {
            for linear in group.iter().filter(|linear| linear.activation == Activation::ReluSquared) {
                *zeros += linear.output.values().iter().filter(|&&value| value == 0.0).count();
                *all += linear.output.values().len();
            }
        }
    }

    fn row_products(&mut self, x: &Buffer, matrices: &Buffer, out: &mut Buffer) {
        self.fill_rows(out, (x.rows(), matrices.width() / x.width()), |row, out| {
            out.fill(0.0);
            for (input, weights) in x.row(row).iter().zip(matrices.row(row).chunks_exact(out.len())) {
                out.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += input * weight);
            }
        });
    }

    fn add_experts(&mut self, op: Experts<'_, Self>, out: &mut Buffer) {
        experts::add_experts(self, &op, out);
    }

    fn wkv4(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv4<'_, Self>, out: &mut Buffer) {
        wkv::wkv4(self, segments, op, out);
    }

    fn wkv6(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv6<'_, Self>, out: &mut Buffer) {
        wkv::wkv6(self, segments, op, out);
    }

    fn wkv7(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv7<'_, Self>, out: &mut Buffer) {
        wkv::wkv7(self, segments, op, out);
    }

    fn convolve(&mut self, segments: &mut [Segment<'_, Self>], op: Convolution<'_, Self>, out: &mut Buffer) {
        convolution::convolve(self, segments, &op, out);
    }

    fn gated_delta(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        op: GatedDelta<'_, Self>,
        out: &mut Buffer,
    ) {
        delta::gated_delta(self, segments, &op, out);
    }

    fn attention(&mut self, segments: &mut [Segment<'_, Self>], op: Attention<'_, Self>, out: &mut Buffer) {
        attention::attention(self, segments, op, out);
    }
}

impl Cpu {
    /// Gives `out` a shape and has `fill` write each of its rows.
    pub(crate) fn fill_rows(
        &mut self,
        out: &mut Buffer,
        (rows, width): (usize, usize),
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let out = out.share(rows, width);
        self.pool.run_ranges(rows, TASK_VALUES.div_ceil(width), |rows| {
            // SAFETY: each row is in one task.
            rows.for_each(|row| fill(row, unsafe { out.part(row, 0..width) }));
        });
    }
}
