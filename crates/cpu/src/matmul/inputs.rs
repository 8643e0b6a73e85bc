//! Computes a projection's input and arranges it as the kernels read it: for each chunk of
//! columns, every token's part.

use std::{ops::Range, ptr};

use bytemuck::cast_slice_mut;
use redpoll_core::{
    backend::{Input, MAX_GROUP},
    blocks::RUN,
    rotated::CHUNK,
};

use super::{
    Matrix, float,
    layout::{KERNELS, Layout},
    rotated,
    rounding::{self, InputRun, Rounding},
};
use crate::{
    Buffer, Cpu, Isa, Pool,
    isa::{Floats, LANES, Simd},
    memory::{Line, Shared},
};

/// Inputs that one task prepares, at least.
const TASK_INPUTS: usize = 8192;

/// The inputs of a group of projections, each once. They lie one after another in the job's memory.
#[derive(Default)]
pub(super) struct DistinctInputs<'a> {
    list: [Option<Prepared<'a>>; MAX_GROUP],
    len: usize,
}

impl<'a> DistinctInputs<'a> {
    /// `input`, in the form that `matrix` needs.
    pub fn find_or_add(&mut self, input: Input<'a, Cpu>, matrix: &'a Matrix) -> Prepared<'a> {
        let wanted = Prepared::new(input, Form::of(matrix), self.lines());
        if let Some(found) = self.iter().find(|known| known.serves(&wanted)) {
            return *found;
        }
        self.list[self.len] = Some(wanted);
        self.len += 1;
        assert_eq!(wanted.rows, self.rows());
        wanted
    }

    fn iter(&self) -> impl Iterator<Item = &Prepared<'a>> {
        self.list[..self.len].iter().flatten()
    }

    /// The rows of each, or 0 if there is none.
    pub fn rows(&self) -> usize {
        self.iter().next().map_or(0, |input| input.rows)
    }

    /// The memory that they take.
    pub fn lines(&self) -> usize {
        self.iter().last().map_or(0, Prepared::end)
    }

    /// Computes them all into `memory`.
    pub fn write(&self, isa: Isa, pool: &mut Pool, memory: &mut [Line]) {
        let memory = Shared::new(memory);
        let widest = self.iter().map(|input| input.columns).max().unwrap_or(1);
        pool.run_ranges(self.rows() * self.len, TASK_INPUTS.div_ceil(widest), |parts| {
            dispatch_dot!(isa, |s| for part in parts {
                if let Some(input) = &self.list[part % self.len] {
                    // SAFETY: each row of each input is in one task, and inputs have their own lines.
                    unsafe { input.write_row(s, part / self.len, &memory) };
                }
            })
        });
    }
}

/// What a matrix needs its inputs to be.
#[derive(Clone, Copy, PartialEq)]
enum Form<'a> {
    Floats,
    Rounded(Rounding),
    Rotated { bits: usize, balance: Option<&'a [f32]> },
}

impl<'a> Form<'a> {
    fn of(matrix: &'a Matrix) -> Self {
        match matrix.layout {
            Layout::F32 | Layout::F16 | Layout::BF16 => Self::Floats,
            Layout::Codes(kernel) => Self::Rounded(Rounding::of(KERNELS[kernel], matrix.is_crossed)),
            Layout::Rotated(rotated) => {
                Self::Rotated { bits: rotated.bits, balance: matrix.balance.as_deref() }
            }
        }
    }
}

/// Whether both are known to have the same values.
pub(crate) fn is_same_input(one: Input<'_, Cpu>, other: Input<'_, Cpu>) -> bool {
    match (one, other) {
        (Input::Plain(a), Input::Plain(b)) => ptr::eq(a, b),
        (Input::Mix { x: a, share: b, offset: None }, Input::Mix { x, share, offset: None }) => {
            ptr::eq(a, x) && ptr::eq(b, share)
        }
        _ => false,
    }
}

/// The rows that `input` stands for.
pub(crate) fn input_values(isa: Isa, input: Input<'_, Cpu>) -> Buffer {
    let Prepared { rows, columns, .. } = Prepared::new(input, Form::Floats, 0);
    let mut buffer = Buffer::default();
    dispatch!(isa, |s| for (row, values) in buffer.reshape(rows, columns).chunks_mut(columns).enumerate() {
        let source = Source::of(input, row);
        for at in (0..columns).step_by(LANES) {
            source.load(s, at).store_at(values, at);
        }
    });
    buffer
}

/// An input in the form that one kind of matrix needs.
#[derive(Clone, Copy)]
pub(super) struct Prepared<'a> {
    input: Input<'a, Cpu>,
    form: Form<'a>,
    /// Its first line in the job's memory.
    start: usize,
    pub rows: usize,
    pub columns: usize,
}

impl<'a> Prepared<'a> {
    fn new(input: Input<'a, Cpu>, form: Form<'a>, start: usize) -> Self {
        let (first, others) = match input {
            Input::Plain(x) => (x, [None, None]),
            Input::Product(x, y) => (x, [Some(y), None]),
            Input::Mix { x, offset, .. } => (&x.current, [Some(&x.previous), offset]),
        };
        let rows = first.rows();
        let columns = first.width();
        assert!(others.into_iter().flatten().all(|other| (other.rows(), other.width()) == (rows, columns)));
        Self { input, form, start, rows, columns }
    }

    /// Whether `other` would hold the same bytes.
    fn serves(&self, other: &Self) -> bool {
        is_same_input(self.input, other.input) && self.form == other.form
    }

    #[inline(always)]
    pub fn chunk_columns(&self) -> usize {
        match self.form {
            Form::Floats => float::CHUNK,
            Form::Rounded(_) => rounding::CHUNK_RUNS * RUN,
            Form::Rotated { .. } => CHUNK,
        }
    }

    #[inline(always)]
    pub fn chunks(&self) -> usize {
        self.columns.div_ceil(self.chunk_columns())
    }

    /// The lines of the job's memory that hold one chunk of some rows.
    #[inline(always)]
    pub fn lines(&self, chunk: usize, rows: Range<usize>) -> Range<usize> {
        let part = match self.form {
            Form::Floats => size_of::<float::Inputs>(),
            Form::Rounded(_) => size_of::<rounding::Inputs>(),
            Form::Rotated { .. } => size_of::<rotated::Inputs>(),
        };
        let line = |row| self.start + (chunk * self.rows + row) * (part / Line::BYTES);
        line(rows.start)..line(rows.end)
    }

    /// The line after its last.
    #[inline(always)]
    pub fn end(&self) -> usize {
        self.lines(self.chunks(), 0..0).end
    }

    /// Writes one row's parts.
    ///
    /// # Safety
    /// Nothing else may use that row's parts of `memory` meanwhile.
    #[inline(always)]
    unsafe fn write_row<S: Simd>(&self, s: S, row: usize, memory: &Shared<'_, Line>) {
        let source = Source::of(self.input, row);
        for (chunk, start) in (0..self.columns).step_by(self.chunk_columns()).enumerate() {
            // SAFETY: the caller has this row's parts alone.
            let part = unsafe { memory.part(self.lines(chunk, row..row + 1)) };
            let columns = start..self.columns.min(start + self.chunk_columns());
            match self.form {
                Form::Floats => {
                    for (lanes, at) in
                        cast_slice_mut::<_, [f32; LANES]>(part).iter_mut().zip(columns.step_by(LANES))
                    {
                        *lanes = source.load(s, at).to_array();
                    }
                }
                Form::Rounded(rounding) => {
                    for (run, at) in cast_slice_mut(part).iter_mut().zip(columns.step_by(RUN)) {
                        *run = InputRun::new(s, [source.load(s, at), source.load(s, at + LANES)], rounding);
                    }
                }
                Form::Rotated { bits, balance } => {
                    let mut lines = [Line::ZERO; CHUNK / LANES];
                    let values: &mut [[f32; LANES]] = cast_slice_mut(&mut lines[..columns.len() / LANES]);
                    for (lanes, at) in values.iter_mut().zip(columns.step_by(LANES)) {
                        let factors =
                            if let Some(balance) = balance { s.load_at(balance, at) } else { s.splat(1.0) };
                        *lanes = (source.load(s, at) * factors).to_array();
                    }
                    cast_slice_mut::<_, rotated::Inputs>(part)[0].set(s, values, bits);
                }
            }
        }
    }
}

/// One row of an [`Input`].
enum Source<'a> {
    Plain(&'a [f32]),
    Product(&'a [f32], &'a [f32]),
    Mix { current: &'a [f32], previous: &'a [f32], share: &'a [f32], offset: Option<&'a [f32]> },
}

impl<'a> Source<'a> {
    #[inline(always)]
    fn of(input: Input<'a, Cpu>, row: usize) -> Self {
        match input {
            Input::Plain(x) => Self::Plain(x.row(row)),
            Input::Product(x, y) => Self::Product(x.row(row), y.row(row)),
            Input::Mix { x, share, offset } => Self::Mix {
                current: x.current.row(row),
                previous: x.previous.row(row),
                share: Buffer::values(share),
                offset: offset.map(|offset| offset.row(row)),
            },
        }
    }

    #[inline(always)]
    fn load<S: Simd>(&self, s: S, at: usize) -> S::Floats {
        match *self {
            Self::Plain(x) => s.load_at(x, at),
            Self::Product(x, y) => s.load_at(x, at) * s.load_at(y, at),
            Self::Mix { current, previous, share, offset } => {
                let (current, mut share) = (s.load_at(current, at), s.load_at(share, at));
                if let Some(offset) = offset {
                    share = share + s.load_at(offset, at);
                }
                share.mul_add(s.load_at(previous, at) - current, current)
            }
        }
    }
}
