//! Takes several sequences through an operator that has a state.

use std::ops::Range;

use redpoll_core::backend::{Backend, Segment};
use redpoll_cpu::{Cpu, State};

use crate::rig::assert_same_bits;

/// The rows of each sequence, in tables that hold one sequence after another.
pub fn sequences(lens: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lens.iter().scan(0, |next, len| Some(std::mem::replace(next, *next + len)..*next))
}

/// Has forks of `states` read sequences of `lens` in one step, and returns the output rows followed by
/// `export` of each state. Steps of 1 token and of 37 from each sequence must give the same bits.
///
/// `step` is given the segments and the rows of the tables that they cover.
pub fn in_steps(
    cpu: &mut Cpu,
    (states, lens): (&[State], &[usize]),
    step: impl Fn(&mut Cpu, &mut [Segment<'_, Cpu>], &[usize]) -> Vec<f32>,
    export: impl Fn(&State, usize) -> Vec<f32>,
) -> Vec<f32> {
    let longest = *lens.iter().max().unwrap();
    let mut run = |stride: usize| {
        let (mut states, mut outputs) = (states.to_vec(), vec![Vec::new(); lens.iter().sum()]);
        for position in (0..longest).step_by(stride) {
            let (mut segments, mut rows) = (Vec::new(), Vec::new());
            for (state, own) in states.iter_mut().zip(sequences(lens)).filter(|(_, own)| own.len() > position)
            {
                let first = rows.len();
                rows.extend(own.skip(position).take(stride));
                segments.push(Segment { state, position, rows: first..rows.len() });
            }
            cpu.begin(&mut segments).unwrap();
            let values = step(cpu, &mut segments, &rows);
            for (&row, values) in rows.iter().zip(values.chunks(values.len() / rows.len())) {
                outputs[row] = values.to_vec();
            }
        }
        outputs.extend(states.iter().zip(lens).map(|(state, &len)| export(state, len)));
        outputs.concat()
    };
    let whole = run(longest);
    for stride in [1, 37].into_iter().filter(|&stride| stride < longest) {
        assert_same_bits(format_args!("{lens:?} tokens, {stride} at a time"), &whole, &run(stride));
    }
    whole
}
