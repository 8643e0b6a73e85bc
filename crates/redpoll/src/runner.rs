//! The one forward path: any number of sequences, each with any number of tokens.

use std::{array, fmt, mem, ops::Range};

use redpoll_core::{
    backend::{self, Backend},
    recycle,
};
use redpoll_cpu::{Cpu, Isa, Pool};

pub(crate) use crate::arch::{HEAD_ROWS, STEP_ROWS};
use crate::{
    Error, ErrorKind, Model, Result, State,
    arch::Scratch,
    offload::{Session, Share},
    options::thread_count,
};

/// What a [`Segment`] wants back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Only the advanced state.
    Nothing,
    /// The logits after its last token.
    LastLogits,
    /// The logits after each token.
    AllLogits,
    /// The normalised final hidden state of its last token.
    LastHidden,
    /// The normalised final hidden state of each token.
    AllHidden,
}

/// The two kinds of rows, as indices.
const LOGITS: usize = 0;
const HIDDEN: usize = 1;

impl Output {
    /// The kind of rows, and which of a segment's `len` tokens have one.
    fn wanted(self, len: usize) -> (usize, Range<usize>) {
        match self {
            Self::Nothing => (LOGITS, len..len),
            Self::LastLogits => (LOGITS, len.saturating_sub(1)..len),
            Self::AllLogits => (LOGITS, 0..len),
            Self::LastHidden => (HIDDEN, len.saturating_sub(1)..len),
            Self::AllHidden => (HIDDEN, 0..len),
        }
    }
}

/// The next tokens of one sequence.
#[derive(Debug)]
pub struct Segment<'a> {
    state: &'a mut State,
    tokens: &'a [u32],
    output: Output,
}

impl<'a> Segment<'a> {
    /// Has `state` read `tokens`.
    pub fn new(state: &'a mut State, tokens: &'a [u32], output: Output) -> Self {
        Self { state, tokens, output }
    }
}

/// The results of [`Runner::forward`].
#[derive(Debug, Default)]
pub struct Outputs {
    /// By kind. They only grow, so their ends may be stale.
    values: [Vec<f32>; 2],
    /// Each segment's kind, and its place among those values.
    places: Vec<(usize, Range<usize>)>,
}

impl Outputs {
    /// The rows that segment `index` asked for, one after another.
    ///
    /// # Panics
    /// If the call had no such segment.
    pub fn get(&self, index: usize) -> &[f32] {
        let (kind, range) = &self.places[index];
        &self.values[*kind][range.clone()]
    }
}

/// Threads and scratch memory for running one [`Model`]. Idle threads sleep.
///
/// Once a call of some size has run, calls no larger allocate nothing, except for states: each
/// attention layer takes a page for every 64 tokens, and a fork copies what it first writes.
pub struct Runner {
    model: Model,
    pub(crate) cpu: Cpu,
    scratch: Scratch<Cpu>,
    gpu: Option<Session>,
    outputs: Outputs,
    step: Step,
}

/// The lists that describe one step, kept for their memory.
#[derive(Default)]
struct Step {
    segments: Vec<backend::Segment<'static, Cpu>>,
    tokens: Vec<u32>,
    /// The rows of each segment that has any.
    rows: Vec<Range<usize>>,
    /// The step's rows that have an output of each kind.
    wanted: [Vec<u32>; 2],
}

impl Runner {
    /// A runner with `threads`, the caller's included. 0 is one for each physical core.
    pub fn new(model: &Model, threads: usize) -> Self {
        Self::with_isa(model, threads, model.0.isa)
    }

    pub(crate) fn with_isa(model: &Model, threads: usize, isa: Isa) -> Self {
        Self {
            model: model.clone(),
            cpu: Cpu::new(isa, thread_count(threads)),
            scratch: Scratch::default(),
            gpu: model.0.network.offloaded.as_ref().map(Session::new),
            outputs: Outputs::default(),
            step: Step::default(),
        }
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Its threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.cpu.threads()
    }

    /// Has `state` read `tokens`, and returns the logits after the last.
    pub fn eval(&mut self, state: &mut State, tokens: &[u32]) -> Result<&[f32]> {
        Ok(self.forward(&mut [Segment::new(state, tokens, Output::LastLogits)])?.get(0))
    }

    /// Advances every segment's state over its tokens, all in one batch.
    ///
    /// Fails without changing any state if a segment is empty, has a token outside the vocabulary,
    /// would outgrow the context, or has the state of another model. If memory runs out or a device
    /// fails, the states may have read some of their tokens. Those with recurrent layers that a GPU
    /// was advancing must then be reset.
    pub fn forward(&mut self, segments: &mut [Segment<'_>]) -> Result<&Outputs> {
        segments.iter().try_for_each(|segment| self.check(segment))?;
        self.plan_outputs(segments)?;
        // The first unfinished segment, its tokens that are read, and the values written so far.
        let (mut first, mut read, mut written) = (0, 0, [0; 2]);
        while first < segments.len() {
            let finished = self.step.plan(&segments[first..], &mut read);
            self.run_step(&mut segments[first..][..self.step.rows.len()], &mut written)?;
            first += finished;
        }
        Ok(&self.outputs)
    }

    /// The last call's outputs, and threads to work on them.
    pub(crate) fn outputs_and_pool(&mut self) -> (&Outputs, &mut Pool) {
        (&self.outputs, self.cpu.pool())
    }

    /// Exchanges its threads for those of `pool`. So runners that take turns can share one pool.
    pub(crate) fn swap_pool(&mut self, pool: &mut Pool) {
        self.cpu.swap_pool(pool);
    }

    /// Frees the memory of its largest call so far, the last outputs included.
    pub(crate) fn release_scratch(&mut self) {
        self.scratch = Scratch::default();
        self.outputs = Outputs::default();
        self.cpu.release();
    }

    /// Makes room for the planned step's activations, so that running it cannot fail for want of memory.
    fn reserve_scratch(&mut self) -> Result<()> {
        let network = &self.model.0.network;
        let wanted = self.step.wanted.iter().map(Vec::len).max().unwrap_or(0);
        let head_rows = if network.head.is_some() { wanted.min(HEAD_ROWS) } else { 0 };
        let result = self.scratch.reserve(&mut self.cpu, &network.scratch, self.step.tokens.len(), head_rows);
        if result.is_err() {
            self.release_scratch();
        }
        Ok(result?)
    }

    fn check(&self, Segment { state, tokens, .. }: &Segment<'_>) -> Result<()> {
        let info = self.model.info();
        if !state.model.is(&self.model) {
            return Err(Error::invalid("the state belongs to another model"));
        }
        if tokens.is_empty() {
            return Err(Error::invalid("there are no tokens to read"));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= info.vocab_size) {
            return Err(Error::invalid(format!(
                "token {token} is outside the vocabulary of {}",
                info.vocab_size
            )));
        }
        match (state.position + tokens.len(), info.context) {
            (len, Some(context)) if len > context => Err(Error::new(
                ErrorKind::ContextFull,
                format!("{len} tokens do not fit in the model's context of {context}"),
            )),
            _ => Ok(()),
        }
    }

    fn row_lens(&self) -> [usize; 2] {
        [self.model.info().vocab_size, self.model.info().width]
    }

    fn plan_outputs(&mut self, segments: &[Segment<'_>]) -> Result<()> {
        let (row_lens, mut ends) = (self.row_lens(), [0usize; 2]);
        self.outputs.places.clear();
        for segment in segments {
            let (kind, tokens) = segment.output.wanted(segment.tokens.len());
            let start = ends[kind];
            ends[kind] = start.saturating_add(tokens.len().saturating_mul(row_lens[kind]));
            self.outputs.places.push((kind, start..ends[kind]));
        }
        for (values, len) in self.outputs.values.iter_mut().zip(ends) {
            if len > values.len() {
                let no_memory =
                    |_| Error::new(ErrorKind::Device, format!("out of memory for {len} output values"));
                values.try_reserve_exact(len - values.len()).map_err(no_memory)?;
                values.resize(len, 0.0);
            }
        }
        Ok(())
    }

    /// Runs the planned step, and appends its wanted rows to the outputs.
    fn run_step(&mut self, segments: &mut [Segment<'_>], written: &mut [usize; 2]) -> Result<()> {
        self.reserve_scratch()?;
        let network = &self.model.0.network;
        let Step { segments: spare, tokens, rows, .. } = &mut self.step;
        segments.iter_mut().try_for_each(|segment| segment.state.place(&self.model))?;
        if let Some(gpu) = &mut self.gpu {
            gpu.begin(shares(segments, rows))?;
        }
        let mut batch = recycle(mem::take(spare));
        batch.extend(states(segments, rows).map(|(State { memory, position, .. }, rows)| backend::Segment {
            state: memory,
            position: *position,
            rows,
        }));
        self.cpu.begin(&mut batch)?;
        network.entrance.run(&mut self.cpu, &batch, tokens, &mut self.scratch);
        for layer in &network.layers {
            layer.run(&mut self.cpu, &mut batch, tokens, &mut self.scratch);
        }
        *spare = recycle(batch);

        let result = self.finish_step(segments, written);
        for (state, rows) in states(segments, &self.step.rows) {
            match result {
                Ok(()) => state.position += rows.len(),
                // The next step writes over what this one put in a paged slot, but a fixed one has moved on.
                Err(_) => {
                    state.is_spoilt =
                        state.model.0.network.state_shape.iter().any(|slot| slot.fixed().is_some())
                }
            }
        }
        result
    }

    /// Runs the GPU's layers and the head. Only a GPU can fail here.
    fn finish_step(&mut self, segments: &mut [Segment<'_>], written: &mut [usize; 2]) -> Result<()> {
        let first_rows: [u32; HEAD_ROWS] = array::from_fn(|row| row as u32);
        let (head, row_lens) = (&self.model.0.network.head, self.row_lens());
        if let Some(gpu) = &mut self.gpu {
            gpu.run_layers(shares(segments, &self.step.rows), &self.step.tokens, &self.scratch)?;
            if self.step.wanted.iter().all(Vec::is_empty) {
                return gpu.finish();
            }
        }
        for kind in [LOGITS, HIDDEN] {
            for mut rows in self.step.wanted[kind].chunks(HEAD_ROWS) {
                let values = &mut self.outputs.values[kind][written[kind]..][..rows.len() * row_lens[kind]];
                written[kind] += values.len();
                match (&mut self.gpu, head) {
                    (Some(gpu), None) => gpu.read_head(rows, kind == LOGITS, values)?,
                    (Some(gpu), Some(_)) => {
                        gpu.hand_back(rows, &mut self.scratch)?;
                        rows = &first_rows[..rows.len()];
                    }
                    (None, _) => {}
                }
                if let Some(head) = head {
                    let output = head.run(&mut self.cpu, rows, kind == LOGITS, &mut self.scratch);
                    self.cpu.read(output, values)?;
                }
            }
        }
        Ok(())
    }
}

impl Step {
    /// Takes the next [`STEP_ROWS`] tokens, of which the first segment has already `read` some. Returns
    /// how many segments that finishes, and updates `read` for the next one.
    fn plan(&mut self, segments: &[Segment<'_>], read: &mut usize) -> usize {
        let Self { tokens, wanted, rows, .. } = self;
        tokens.clear();
        rows.clear();
        wanted.iter_mut().for_each(Vec::clear);
        for segment in segments {
            let (row, len) = (tokens.len(), segment.tokens.len());
            let taken = *read..len.min(*read + STEP_ROWS - row);
            if taken.is_empty() {
                break;
            }
            tokens.extend_from_slice(&segment.tokens[taken.clone()]);
            rows.push(row..tokens.len());
            let (kind, outputs) = segment.output.wanted(len);
            wanted[kind].extend(
                (outputs.start.max(taken.start)..taken.end).map(|token| (row + token - taken.start) as u32),
            );
            if taken.end < len {
                *read = taken.end;
                return rows.len() - 1;
            }
            *read = 0;
        }
        rows.len()
    }
}

/// Each segment's state, with its `rows` of the step.
fn states<'a>(
    segments: &'a mut [Segment<'_>],
    rows: &'a [Range<usize>],
) -> impl Iterator<Item = (&'a mut State, Range<usize>)> {
    segments.iter_mut().map(|segment| &mut *segment.state).zip(rows.iter().cloned())
}

/// The same, as a GPU needs it.
fn shares<'a>(segments: &'a mut [Segment<'_>], rows: &'a [Range<usize>]) -> impl Iterator<Item = Share<'a>> {
    states(segments, rows).map(|(state, rows)| (&mut state.resident, state.position, rows))
}

impl Model {
    /// The most memory that a runner takes for a step of `rows`, if at most [`HEAD_ROWS`] of them want logits.
    pub(crate) fn scratch_bytes(&self, rows: usize) -> usize {
        let head_rows = rows.min(HEAD_ROWS);
        let outputs = head_rows * self.info().vocab_size * size_of::<f32>();
        self.0.network.scratch.bytes(rows.min(STEP_ROWS), head_rows) + outputs
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("model", &self.model).field("threads", &self.threads()).finish()
    }
}
