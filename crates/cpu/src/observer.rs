//! Lets a caller see what each matrix is multiplied with.

use std::{mem, sync::Arc};

use redpoll_core::backend::Linear;

use crate::{Buffer, Cpu, matmul};

/// The rows that some matrices of one job have all read.
pub struct Observed {
    /// Their names.
    pub matrices: Vec<Arc<str>>,
    /// A row for each token, before any rounding.
    pub inputs: Buffer,
}

impl Cpu {
    /// Runs `work`, and gives the input of every product in it.
    pub fn observe(&mut self, work: impl FnOnce(&mut Self)) -> Vec<Observed> {
        self.observed = Some(Vec::new());
        work(self);
        mem::take(&mut self.observed).unwrap_or_default()
    }

    /// Notes the inputs of `group`, if they are being observed.
    pub(crate) fn note_inputs(&mut self, group: &[Linear<'_, Self>]) {
        let Some(observed) = &mut self.observed else { return };
        for (index, linear) in group.iter().enumerate() {
            let shares_input = |other: &&Linear<'_, Self>| matmul::is_same_input(linear.input, other.input);
            if group[..index].iter().any(|other| shares_input(&other)) {
                continue;
            }
            let sharers = [linear].into_iter().chain(group[index + 1..].iter().filter(shares_input));
            let matrices = sharers.map(|linear| linear.matrix.name.clone()).collect();
            observed.push(Observed { matrices, inputs: matmul::input_values(self.isa, linear.input) });
        }
    }
}
