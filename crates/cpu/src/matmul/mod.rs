//! Grouped projections: one job prepares the inputs, and one multiplies every panel of every matrix.
//!
//! Tasks divide the outputs, never a sum, and each sum runs over the columns in order. So a row's
//! result is the same in any tile, on any thread, beside any other rows.

mod ahead;
pub(crate) mod float;
mod inputs;
mod int;
mod layout;
mod matrix;
mod packed;
mod panels;
mod rotated;
mod rounding;
mod run;
mod sparse;
mod tile;
mod tuning;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use redpoll_core::backend::{Activation, Linear, MAX_GROUP};

pub use self::matrix::Matrix;
use self::{
    ahead::STREAMS,
    inputs::{DistinctInputs, Prepared},
    layout::{Layout, with_kernel},
    panels::{Panels, Places},
    rounding::CHUNK_RUNS,
    run::MOST_UNPACKED_LINES,
    tuning::{MOST_TASK_TOKENS, Tuning},
};
pub(crate) use self::{
    ahead::Upcoming,
    inputs::{input_values, is_same_input},
    layout::PANEL,
    tile::Sums,
};
use crate::{
    Buffer, Cpu, Isa,
    buffer::SharedBuffer,
    isa::{Floats, LANES, Simd, prefetch},
    math::activate,
    memory::{Line, grown},
};

/// The least work in a task, as lines of weights times tokens: a microsecond or so.
const TASK_LINES: usize = 256;

/// Rows of the output that are fetched early. They lie too far apart for the CPU to foresee.
const ROWS_AHEAD: usize = 12;

const SUMS_LINES: usize = STREAMS * MOST_TASK_TOKENS * size_of::<Sums>() / Line::BYTES;
const SCRATCH_LINES: usize = SUMS_LINES + sparse::SCRATCH_LINES + CHUNK_RUNS * MOST_UNPACKED_LINES;
const _: () = assert!(SUMS_LINES + rotated::SCRATCH_LINES <= SCRATCH_LINES);

/// A [`Linear`] whose output the tasks share.
struct Projection<'a> {
    matrix: &'a Matrix,
    places: Places<'a>,
    input: Prepared<'a>,
    bias: Option<&'a [f32]>,
    activation: Activation,
    gate: Option<&'a Buffer>,
    accumulate: bool,
    output: SharedBuffer<'a>,
    /// Its tasks among those of one block of tokens.
    tasks: Range<usize>,
    places_per_task: usize,
}

/// Runs the projections of `group`:
///
/// ```text
/// job 1: for each distinct input, for each token:    compute its row, and round it if need be
/// job 2: for each block of tokens, for each matrix, for each place (one panel, or a few):
///            sums = panels · inputs
///            output = gate · activation(sums + bias)
/// ```
pub(crate) fn linear(cpu: &mut Cpu, group: &mut [Linear<'_, Cpu>]) {
    assert!(group.len() <= MAX_GROUP);
    let mut inputs = DistinctInputs::default();
    let mut projections: [Option<Projection<'_>>; MAX_GROUP] = Default::default();
    let mut tasks = 0;
    let tuning = Tuning::of(cpu.isa, cpu.running_threads);
    for (linear, slot) in group.iter_mut().zip(&mut projections) {
        let input = inputs.find_or_add(linear.input, linear.matrix);
        let places = Places::new(linear.matrix, &input, tuning, cpu.running_threads);
        tasks = slot.insert(Projection::new(linear, input, places, tasks)).tasks.end;
    }
    let rows = inputs.rows();
    if rows == 0 {
        return;
    }
    let isa = cpu.isa;
    let memory = grown::<Line>(&mut cpu.inputs, inputs.lines());
    inputs.write(isa, &mut cpu.pool, memory);

    let memory = &*memory;
    let blocks = rows.div_ceil(tuning.task_tokens);
    // Whole tiles of AMX, so that only the last block has tokens left over.
    let block_rows = rows.div_ceil(blocks).next_multiple_of(16);
    cpu.pool.run_with_scratch(blocks * tasks, SCRATCH_LINES, |index, scratch| {
        let block = index / tasks;
        let task = index % tasks;
        let rows = block * block_rows..rows.min((block + 1) * block_rows);
        for projection in projections.iter().flatten().filter(|projection| projection.tasks.contains(&task)) {
            let first = (task - projection.tasks.start) * projection.places_per_task;
            for place in first..projection.places.count.min(first + projection.places_per_task) {
                // SAFETY: each place of each block of rows is in one task.
                unsafe { projection.run(isa, place, rows.clone(), memory, scratch) };
            }
        }
    });
}

impl<'a> Projection<'a> {
    fn new(
        linear: &'a mut Linear<'_, Cpu>,
        input: Prepared<'a>,
        places: Places<'a>,
        first_task: usize,
    ) -> Self {
        let matrix = linear.matrix;
        assert_eq!(input.columns, matrix.columns);
        let is_shaped = |buffer: &Buffer| (buffer.rows(), buffer.width()) == (input.rows, matrix.rows);
        assert!((!linear.accumulate || is_shaped(linear.output)) && linear.gate.is_none_or(is_shaped));
        let places_per_task = TASK_LINES.div_ceil(places.most_lines() * input.rows.max(1));
        Self {
            matrix,
            tasks: first_task..first_task + places.count.div_ceil(places_per_task),
            places,
            places_per_task,
            input,
            bias: linear.bias.map(Buffer::values),
            activation: linear.activation,
            gate: linear.gate,
            accumulate: linear.accumulate,
            output: linear.output.share(input.rows, matrix.rows),
        }
    }

    /// Computes some rows of the output for the panels at `place`.
    ///
    /// # Safety
    /// Nothing else may use those panels' columns of these rows of the output meanwhile.
    unsafe fn run(&self, isa: Isa, place: usize, rows: Range<usize>, memory: &[Line], scratch: &mut [Line]) {
        let panels = self.places.panels(place, &self.input, rows.clone(), memory);
        let (sums, scratch) = scratch.split_at_mut(SUMS_LINES);
        let sums = &mut cast_slice_mut::<_, Sums>(sums)[..panels.count * rows.len()];
        sums.fill(Sums::default());
        for panel in self.places.indices(place) {
            rows.clone().take(ROWS_AHEAD).for_each(|row| self.prefetch_output(panel, row));
            if let Some(bias) = self.bias {
                prefetch(bias.as_ptr().wrapping_add(panel * PANEL));
                prefetch(bias.as_ptr().wrapping_add(panel * PANEL + LANES));
            }
        }
        multiply(isa, self.matrix, &panels, sums, scratch);
        dispatch!(isa, |s| {
            for (stream, panel) in self.places.indices(place).enumerate() {
                let sums = &mut sums[stream * rows.len()..][..rows.len()];
                // SAFETY: the caller has these alone.
                unsafe { self.finish(s, panel, rows.clone(), sums) };
            }
        });
    }

    /// Applies the bias, the activation and the gate, and writes the outputs.
    ///
    /// # Safety
    /// Nothing else may use this panel's columns of these rows of the output meanwhile.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, panel: usize, rows: Range<usize>, sums: &mut [Sums]) {
        let columns = self.matrix.panel_rows(panel);
        if let Some(bias) = self.bias {
            let bias = [s.load_at(bias, columns.start), s.load_at(bias, columns.start + LANES)];
            for sums in &mut *sums {
                *sums = [(s.load(&sums[0]) + bias[0]).to_array(), (s.load(&sums[1]) + bias[1]).to_array()];
            }
        }
        activate(s, self.activation, sums.as_flattened_mut());
        for (row, sums) in rows.clone().zip(&*sums) {
            if row + ROWS_AHEAD < rows.end {
                self.prefetch_output(panel, row + ROWS_AHEAD);
            }
            // SAFETY: the caller has these alone.
            let output = unsafe { self.output.part(row, columns.clone()) };
            let mut y = [s.load(&sums[0]), s.load(&sums[1])];
            if let Some(gate) = self.gate {
                let gate = &gate.row(row)[columns.clone()];
                y = [y[0] * s.load_at(gate, 0), y[1] * s.load_at(gate, LANES)];
            }
            if self.accumulate {
                y = [y[0] + s.load_at(output, 0), y[1] + s.load_at(output, LANES)];
            }
            y[0].store_at(output, 0);
            y[1].store_at(output, LANES);
        }
    }

    #[inline(always)]
    fn prefetch_output(&self, panel: usize, row: usize) {
        prefetch(self.output.address(row, panel * PANEL));
        prefetch(self.output.address(row, panel * PANEL + LANES));
    }
}

/// Adds the products of `panels` to `sums`, on the kernel for `matrix`.
fn multiply(isa: Isa, matrix: &Matrix, panels: &Panels<'_>, sums: &mut [Sums], scratch: &mut [Line]) {
    match matrix.layout {
        Layout::F32 => dispatch!(isa, |s| float::multiply_panels::<_, float::F32>(s, panels, sums)),
        Layout::F16 => dispatch!(isa, |s| float::multiply_panels::<_, float::F16>(s, panels, sums)),
        Layout::BF16 => dispatch!(isa, |s| float::multiply_panels::<_, float::BF16>(s, panels, sums)),
        Layout::Rotated(rotated) => rotated::multiply(isa, rotated.bits, panels, sums, scratch),
        Layout::Codes(kernel) if panels.is_crossed => {
            with_kernel!(kernel, K => sparse::multiply::<K>(isa, panels, matrix.table(), sums, scratch));
        }
        Layout::Codes(kernel) => int::multiply(isa, kernel, panels, matrix.table(), sums, scratch),
    }
}
