//! A mixture of experts. Each expert multiplies all of its tokens at once.
//!
//! A token's results are added in the order of the experts, so its sum does not depend on its neighbours.

use std::{array, mem};

use redpoll_core::backend::{Activation, Backend, BackendError, Experts, Input, Linear, MAX_GROUP};

use crate::{Buffer, Cpu, backend::TASK_VALUES};

/// The most experts that share a job. Each has two projections in it, and all the same number of tokens.
pub(crate) const TOGETHER: usize = MAX_GROUP / 2;

/// One token's use of one expert.
#[derive(Clone, Copy)]
struct Pick {
    expert: usize,
    row: usize,
    share: f32,
}

#[derive(Default)]
pub(crate) struct Scratch {
    picks: Vec<Pick>,
    /// For each expert of a job, the inputs of its tokens and then their results.
    x: [Buffer; TOGETHER],
    gate: [Buffer; TOGETHER],
    up: [Buffer; TOGETHER],
}

/// What decides the size of a [`Scratch`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sizes {
    pub width: usize,
    pub hidden: usize,
    pub chosen: usize,
}

impl Sizes {
    pub fn bytes(&self, rows: usize) -> usize {
        let floats = TOGETHER * (self.width + 2 * self.hidden);
        rows * (floats * size_of::<f32>() + self.chosen * size_of::<Pick>())
    }
}

impl Scratch {
    pub fn reserve(&mut self, sizes: Sizes, rows: usize) -> Result<(), BackendError> {
        self.picks.clear();
        let no_memory = |_| BackendError::out_of_memory("out of memory for choosing experts");
        self.picks.try_reserve(rows * sizes.chosen).map_err(no_memory)?;
        self.x.iter_mut().try_for_each(|x| x.reserve(rows * sizes.width))?;
        self.gate.iter_mut().chain(&mut self.up).try_for_each(|hidden| hidden.reserve(rows * sizes.hidden))
    }
}

pub(crate) fn add_experts(cpu: &mut Cpu, op: &Experts<'_, Cpu>, out: &mut Buffer) {
    assert_eq!((out.rows(), out.width()), (op.x.rows(), op.x.width()));
    assert_eq!(op.scores.width(), op.experts.len());
    let mut scratch = mem::take(&mut cpu.experts);
    let mut picks = mem::take(&mut scratch.picks);
    picks.clear();
    (0..op.x.rows()).for_each(|row| route(op, row, &mut picks));
    picks.sort_unstable_by_key(|pick| (pick.expert, pick.row));

    let mut by_expert = picks.chunk_by(|a, b| a.expert == b.expert).peekable();
    while let Some(tokens) = by_expert.peek().map(|picks| picks.len()) {
        let mut job: [&[Pick]; TOGETHER] = [&[]; TOGETHER];
        let mut count = 0;
        while count < TOGETHER
            && let Some(picks) = by_expert.next_if(|picks| picks.len() == tokens)
        {
            job[count] = picks;
            count += 1;
        }
        scratch.run(cpu, op, &job[..count]);
        for (picks, results) in job[..count].iter().zip(&scratch.x) {
            add_rows(cpu, results, |index| (picks[index].row, picks[index].share), out);
        }
    }
    if let Some([results, shares]) = op.shared {
        add_rows(cpu, results, |row| (row, shares.row(row)[0]), out);
    }
    cpu.experts = Scratch { picks, ..scratch };
}

/// Appends the picks of one token.
fn route(op: &Experts<'_, Cpu>, row: usize, picks: &mut Vec<Pick>) {
    let scores = op.scores.row(row);
    let start = picks.len();
    // The best so far, best first, each with its score in place of its share.
    for (expert, &score) in scores.iter().enumerate() {
        if picks.len() - start == op.chosen {
            if score <= picks[picks.len() - 1].share {
                continue;
            }
            picks.pop();
        }
        let place = picks[start..].partition_point(|pick| pick.share >= score);
        picks.insert(start + place, Pick { expert, row, share: score });
    }
    let chosen = &mut picks[start..];
    let best = chosen[0].share;
    let weight = |score: f32| (score - best).exp();
    let total: f32 = if op.normalised {
        chosen.iter().map(|pick| weight(pick.share)).sum()
    } else {
        scores.iter().copied().map(weight).sum()
    };
    chosen.iter_mut().for_each(|pick| pick.share = weight(pick.share) / total);
}

impl Scratch {
    /// Leaves in `x` the results of each expert of `job`, for each of its picks.
    fn run(&mut self, cpu: &mut Cpu, op: &Experts<'_, Cpu>, job: &[&[Pick]]) {
        for (picks, x) in job.iter().zip(&mut self.x) {
            cpu.fill_rows(x, (picks.len(), op.x.width()), |index, x| {
                x.copy_from_slice(op.x.row(picks[index].row))
            });
        }
        // The arrays are filled up with the last expert, which the slices then leave out.
        let expert = |index: usize| &op.experts[job[index.min(job.len() - 1)][0].expert];
        let mut hidden = self.gate.iter_mut().zip(&mut self.up);
        let mut first: [[Linear<'_, Cpu>; 2]; TOGETHER] = array::from_fn(|index| {
            let (gate, up) = hidden.next().expect("there is a buffer for each expert");
            let x = Input::Plain(&self.x[index]);
            [
                Linear::store(&expert(index).gate, x, gate).then(Activation::Silu),
                Linear::store(&expert(index).up, x, up),
            ]
        });
        cpu.linear(first[..job.len()].as_flattened_mut());
        let mut results = self.x.iter_mut();
        let mut second: [Linear<'_, Cpu>; TOGETHER] = array::from_fn(|index| {
            let result = results.next().expect("there is a buffer for each expert");
            Linear::store(&expert(index).down, Input::Product(&self.gate[index], &self.up[index]), result)
        });
        cpu.linear(&mut second[..job.len()]);
    }
}

/// Adds each row of `results` to `out`. `target` gives it a row there, which no other has, and a share.
fn add_rows(
    cpu: &mut Cpu,
    results: &Buffer,
    target: impl Fn(usize) -> (usize, f32) + Sync,
    out: &mut Buffer,
) {
    let width = out.width();
    let out = out.share(out.rows(), width);
    cpu.pool.run_ranges(results.rows(), TASK_VALUES.div_ceil(width), |indices| {
        for index in indices {
            let (row, share) = target(index);
            // SAFETY: each result is in one task, and has a row of its own.
            let sums = unsafe { out.part(row, 0..width) };
            sums.iter_mut().zip(results.row(index)).for_each(|(sum, result)| *sum += share * result);
        }
    });
}
