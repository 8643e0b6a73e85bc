//! Computes a projection's input and arranges it as the kernels read it: for each chunk of
//! columns, every token's part.

use std::{ops::Range, ptr};

use bytemuck::cast_slice_mut;
use redpoll_core::{
    backend::{Input, MAX_GROUP},
    blocks::RUN,
};

use super::{
    float,
    layout::{KERNELS, Layout},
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
    /// `input`, in the form that a matrix of `layout` needs.
    pub fn find_or_add(&mut self, input: Input<'a, Cpu>, layout: Layout) -> Prepared<'a> {
        let wanted = Prepared::new(input, layout, self.lines());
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

/// An input in the form that one kind of matrix needs.
#[derive(Clone, Copy)]
pub(super) struct Prepared<'a> {
    input: Input<'a, Cpu>,
    /// `None` if it stays in floats.
    rounding: Option<Rounding>,
    /// Its first line in the job's memory.
    start: usize,
    pub rows: usize,
    pub columns: usize,
}

impl<'a> Prepared<'a> {
    fn new(input: Input<'a, Cpu>, layout: Layout, start: usize) -> Self {
        let (first, others) = match input {
            Input::Plain(x) => (x, [None, None]),
            Input::Product(x, y) => (x, [Some(y), None]),
            Input::Mix { x, offset, .. } => (&x.current, [Some(&x.previous), offset]),
        };
        let rows = first.rows();
        let columns = first.width();
        assert!(others.into_iter().flatten().all(|other| (other.rows(), other.width()) == (rows, columns)));
        let rounding = match layout {
            Layout::Codes(kernel) => Some(Rounding::of(KERNELS[kernel])),
            _ => None,
        };
        Self { input, rounding, start, rows, columns }
    }

    /// Whether `other` would hold the same bytes.
    fn serves(&self, other: &Self) -> bool {
        let same_input = match (self.input, other.input) {
            (Input::Plain(a), Input::Plain(b)) => ptr::eq(a, b),
            (Input::Mix { x: a, share: b, offset: None }, Input::Mix { x, share, offset: None }) => {
                ptr::eq(a, x) && ptr::eq(b, share)
            }
            _ => false,
        };
        same_input && self.rounding == other.rounding
    }

    #[inline(always)]
    pub fn chunk_columns(&self) -> usize {
        if self.rounding.is_some() { rounding::CHUNK_RUNS * RUN } else { float::CHUNK }
    }

    #[inline(always)]
    pub fn chunks(&self) -> usize {
        self.columns.div_ceil(self.chunk_columns())
    }

    /// The lines of the job's memory that hold one chunk of some rows.
    #[inline(always)]
    pub fn lines(&self, chunk: usize, rows: Range<usize>) -> Range<usize> {
        let part =
            if self.rounding.is_some() { size_of::<rounding::Inputs>() } else { size_of::<float::Inputs>() };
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
            if let Some(rounding) = self.rounding {
                for (run, at) in cast_slice_mut(part).iter_mut().zip(columns.step_by(RUN)) {
                    *run = InputRun::new(s, [source.load(s, at), source.load(s, at + LANES)], rounding);
                }
            } else {
                for (lanes, at) in
                    cast_slice_mut::<_, [f32; LANES]>(part).iter_mut().zip(columns.step_by(LANES))
                {
                    *lanes = source.load(s, at).to_array();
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
