//! Rounding with error feedback. With `H = L D Lᵀ`, a row's cost is `Σ D[j] · (target[j] − rounded[j])²`:
//!
//! ```text
//! for j from the last place to the first:
//!     target[j] = weight[j] + Σ error[i] · L[i][j]       over the places i that are done
//!     rounded[j] = the nearest value of the group's grid to target[j]
//!     error[j] = weight[j] − rounded[j]
//! ```
//!
//! Each group is rounded on several grids, feedback and all, and keeps the one that costs least. The
//! errors of earlier tiles and groups arrive as matrix products. Rows are independent, so they are the lanes.

use std::{array, ops::Range, sync::OnceLock};

use multiversion::multiversion;
use redpoll_core::{
    DType,
    backend::Weights,
    quantize::{larger, low_byte, reciprocal, round, smaller},
    rotated::{GROUP, rotate},
};
use redpoll_cpu::Pool;

use crate::{
    Damaged, Metric,
    algebra::{TILE, add_product, each, transpose, transposed, view},
    grid::{Grid, Line},
    original::read_row,
};

/// Rows that are searched together.
const LANES: usize = 64;
/// Rows in a task. Each task reads all of `L`.
const TASK_ROWS: usize = 4 * LANES;

type Lanes = [f32; LANES];

impl Metric {
    /// The bytes of `matrix` as `dtype`.
    pub fn round(&self, matrix: &Weights<'_>, dtype: DType, pool: &mut Pool) -> Result<Vec<u8>, Damaged> {
        assert!(self.suits(dtype) && matrix.columns == self.order.len());
        let rows = matrix.rows;
        let grid = Grid::of(dtype);
        let row_bytes = dtype.bytes_for(self.order.len()).expect("rows are whole blocks");
        let mut bytes = vec![0; rows * row_bytes];
        let mut tasks: Vec<_> = bytes.chunks_mut(TASK_ROWS * row_bytes).enumerate().collect();
        let damage = OnceLock::new();
        each(pool, &mut tasks, |(task, bytes)| {
            let first = *task * TASK_ROWS;
            match Work::new(self, &grid, matrix, first..rows.min(first + TASK_ROWS)) {
                Ok(mut work) => {
                    work.round();
                    bytes.chunks_mut(row_bytes).enumerate().for_each(|(row, bytes)| work.write(row, bytes));
                }
                Err(error) => drop(damage.set(error)),
            }
        });
        damage.into_inner().map_or(Ok(bytes), Err)
    }
}

/// Some rows being rounded. The first three lists have, for each place, group or block, a value for every row.
struct Work<'a> {
    metric: &'a Metric,
    grid: &'a Grid,
    /// With rows of zeros to fill the lanes.
    rows: usize,
    /// The weights at the places that are left, and the errors at those that are done.
    values: Vec<f32>,
    /// These two are in the order of the columns.
    lines: Vec<Line>,
    units: Vec<Line>,
    /// For each row, each column's.
    levels: Vec<i8>,
}

impl<'a> Work<'a> {
    fn new(
        metric: &'a Metric,
        grid: &'a Grid,
        matrix: &Weights<'_>,
        source: Range<usize>,
    ) -> Result<Self, Damaged> {
        let n = metric.order.len();
        let rows = source.len().next_multiple_of(LANES);
        let mut values = vec![0.0; n * rows];
        let mut units = vec![Line::default(); n.div_ceil(grid.block()) * rows];
        // Sixteen rows fill a cache line of each place.
        let mut some_rows = vec![0.0; 16 * n];
        for first in (0..source.len()).step_by(16) {
            for (row, weights) in (first..source.len()).zip(some_rows.chunks_mut(n)) {
                read_row(matrix, source.start + row, weights)?;
                if let Some(balance) = metric.balance() {
                    weights.iter_mut().zip(balance).for_each(|(weight, factor)| *weight /= factor);
                    rotate(weights);
                }
                for (index, block) in weights.chunks(grid.block()).enumerate() {
                    units[index * rows + row] = grid.units(block);
                }
            }
            for (values, &column) in values.chunks_mut(rows).zip(&metric.order) {
                for (value, weights) in values[first..source.len()].iter_mut().zip(some_rows.chunks(n)) {
                    *value = weights[column];
                }
            }
        }
        let lines = vec![Line::default(); n / grid.group * rows];
        Ok(Self { metric, grid, rows, values, levels: vec![0; n * rows], lines, units })
    }

    fn round(&mut self) {
        let n = self.metric.order.len();
        let rows = self.rows;
        for start in (0..n).step_by(TILE).rev() {
            let tile = start..n.min(start + TILE);
            let mut targets = self.values[tile.start * rows..tile.end * rows].to_vec();
            self.pass_on(tile.end..n, tile.clone(), &mut targets);
            for (index, targets) in targets.chunks_mut(self.grid.group * rows).enumerate().rev() {
                let first = start + index * self.grid.group;
                let group = first..first + self.grid.group;
                self.pass_on(group.end..tile.end, group.clone(), targets);
                let mut carry = [[0.0; GROUP]; GROUP];
                let square = &self.metric.carry[first * (n + 1)..];
                transpose(square, n, [group.len(); 2], carry.as_flattened_mut(), GROUP);
                (0..rows)
                    .step_by(LANES)
                    .for_each(|row| self.round_group(group.clone(), row, targets, &carry));
            }
        }
    }

    /// Adds to the `targets` of `places` their shares of the errors at the places that are `done`.
    fn pass_on(&self, done: Range<usize>, places: Range<usize>, targets: &mut [f32]) {
        if done.is_empty() {
            return;
        }
        let n = self.metric.order.len();
        let shares =
            transposed(&self.metric.carry[done.start * n + places.start..], n, [done.len(), places.len()]);
        let errors = view(&self.values[done.start * self.rows..], self.rows, [done.len(), self.rows]);
        add_product(targets, 1.0, shares, errors);
    }

    /// Rounds the group at `places` in the [`LANES`] rows from `row` on.
    fn round_group(
        &mut self,
        places: Range<usize>,
        row: usize,
        targets: &[f32],
        carry: &[[f32; GROUP]; GROUP],
    ) {
        let Self { metric, grid, rows, .. } = *self;
        let n = metric.order.len();
        let lanes_of = |values: &[f32]| -> Vec<Lanes> {
            values.chunks(rows).map(|values| values[row..].as_chunks().0[0]).collect()
        };
        let mut trial = Trial {
            weights: lanes_of(&self.values[places.start * rows..places.end * rows]),
            targets: lanes_of(targets),
            carry,
            costs: &metric.costs[places.clone()],
            lowest: *grid.levels.start(),
            highest: *grid.levels.end(),
            levels: [[0.0; LANES]; GROUP],
            errors: [[0.0; LANES]; GROUP],
        };
        let extreme = |pick: fn(f32, f32) -> f32| {
            trial
                .targets
                .iter()
                .fold(trial.targets[0], |kept, lanes| array::from_fn(|i| pick(lanes[i], kept[i])))
        };
        let least = extreme(smaller);
        let greatest = extreme(larger);
        let column = metric.order[places.start];
        let units = &self.units[column / grid.block() * rows + row..][..LANES];
        let candidate = |index| array::from_fn(|i| grid.candidate(index, least[i], greatest[i], units[i]));

        let mut best: [Line; LANES] = candidate(0);
        let mut least_cost = [f32::INFINITY; LANES];
        for lines in (0..grid.candidates()).map(candidate) {
            let cost = run_trial(&mut trial, &lines);
            for i in 0..LANES {
                if cost[i] < least_cost[i] {
                    least_cost[i] = cost[i];
                    best[i] = lines[i];
                }
            }
        }
        run_trial(&mut trial, &best);
        self.lines[column / grid.group * rows + row..][..LANES].copy_from_slice(&best);
        for (index, place) in places.clone().enumerate() {
            self.values[place * rows + row..][..LANES].copy_from_slice(&trial.errors[index]);
        }
        for (lane, levels) in self.levels[row * n..].chunks_mut(n).take(LANES).enumerate() {
            for (&column, lanes) in metric.order[places.clone()].iter().zip(&trial.levels) {
                levels[column] = low_byte(lanes[lane]) as i8;
            }
        }
    }

    fn write(&self, row: usize, bytes: &mut [u8]) {
        let n = self.metric.order.len();
        let of_row = |lines: &[Line]| lines[row..].iter().step_by(self.rows).copied().collect::<Vec<_>>();
        self.grid.write(&self.levels[row * n..][..n], &of_row(&self.lines), &of_row(&self.units), bytes);
    }
}

/// One group of some rows, and what came of its last trial.
struct Trial<'a> {
    weights: Vec<Lanes>,
    /// With the errors of all earlier groups.
    targets: Vec<Lanes>,
    /// The group's own square of `L`, transposed.
    carry: &'a [[f32; GROUP]; GROUP],
    costs: &'a [f32],
    lowest: f32,
    highest: f32,
    levels: [Lanes; GROUP],
    errors: [Lanes; GROUP],
}

/// Rounds the group on each row's line, and gives the costs. No multiply is fused, so every CPU agrees.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn run_trial(trial: &mut Trial, lines: &[Line; LANES]) -> Lanes {
    let mut step = [0.0; LANES];
    let mut offset = [0.0; LANES];
    let mut inverse = [0.0; LANES];
    for i in 0..LANES {
        step[i] = lines[i].step;
        offset[i] = lines[i].offset;
        inverse[i] = reciprocal(step[i]);
    }
    let mut cost = [0.0; LANES];
    let len = trial.costs.len().min(GROUP);
    for place in (0..len).rev() {
        let mut target = trial.targets[place];
        for done in place + 1..len {
            let share = trial.carry[place][done];
            for i in 0..LANES {
                target[i] += trial.errors[done][i] * share;
            }
        }
        let weight = trial.weights[place];
        let place_cost = trial.costs[place];
        for i in 0..LANES {
            let level =
                round(smaller(larger((target[i] - offset[i]) * inverse[i], trial.lowest), trial.highest));
            let rounded = step[i] * level + offset[i];
            cost[i] += place_cost * (target[i] - rounded) * (target[i] - rounded);
            trial.levels[place][i] = level;
            trial.errors[place][i] = weight[i] - rounded;
        }
    }
    cost
}
