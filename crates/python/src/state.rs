//! States, and the logits that follow them.

use std::{path::PathBuf, sync::Mutex};

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;
use redpoll::{Output, Segment, internal};

use crate::{
    arguments::token_ids,
    error::{OrRaise, invalid},
    model::{Model, SLICE},
    waiting::{Signals, lock},
};

#[pyclass(frozen, module = "redpoll._native")]
pub struct State(Mutex<redpoll::State>);

impl State {
    pub fn snapshot(&self) -> redpoll::State {
        lock(&self.0).clone()
    }

    fn wrap(state: redpoll::State) -> Self {
        Self(Mutex::new(state))
    }
}

#[pymethods]
impl State {
    #[new]
    fn new(py: Python<'_>, model: &Model) -> PyResult<Self> {
        py.detach(|| model.model.new_state()).map(Self::wrap).or_raise()
    }

    #[staticmethod]
    fn load(py: Python<'_>, model: &Model, path: PathBuf) -> PyResult<Self> {
        py.detach(|| redpoll::State::load(&model.model, path)).map(Self::wrap).or_raise()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| lock(&self.0).save(path)).or_raise()
    }

    fn copy(&self, py: Python<'_>) -> Self {
        py.detach(|| Self::wrap(self.snapshot()))
    }

    fn position(&self, py: Python<'_>) -> usize {
        py.detach(|| lock(&self.0).position())
    }

    fn import_flat(&self, py: Python<'_>, model: &Model, flat: PyReadonlyArray1<'_, f32>) -> PyResult<()> {
        let flat = flat.as_slice()?;
        py.detach(|| {
            let mut state = lock(&self.0);
            model.scheduler.with_runner(|runner| internal::import_flat(runner, &mut state, flat))
        })
        .or_raise()
    }

    fn export_flat(
        &self,
        py: Python<'_>,
        model: &Model,
        mut flat: PyReadwriteArray1<'_, f32>,
    ) -> PyResult<()> {
        let flat = flat.as_slice_mut()?;
        py.detach(|| {
            let state = lock(&self.0);
            model.scheduler.with_runner(|runner| internal::export_flat(runner, &state, flat))
        })
        .or_raise()
    }

    /// Reads `tokens`, and returns the logits after the last or after each. A call that fails or is
    /// interrupted leaves the state as it was.
    fn eval<'py>(
        &self,
        py: Python<'py>,
        model: &Model,
        tokens: Vec<i128>,
        all_logits: bool,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let tokens = token_ids(tokens)?;
        let logits = py.detach(|| {
            let mut state = lock(&self.0);
            // The runner checks one slice before it changes anything, so that needs no copy.
            if tokens.len() <= SLICE {
                return read(model, &mut state, &tokens, all_logits);
            }
            let mut copy = state.clone();
            read(model, &mut copy, &tokens, all_logits).inspect(|_| *state = copy)
        })?;
        Ok(logits.into_pyarray(py))
    }
}

fn read(model: &Model, state: &mut redpoll::State, tokens: &[u32], all_logits: bool) -> PyResult<Vec<f32>> {
    if tokens.is_empty() {
        return Err(invalid("there are no tokens to read"));
    }
    let rows = if all_logits { tokens.len() } else { 1 };
    let (mut logits, mut signals) = (Vec::new(), Signals::new());
    logits.try_reserve_exact(rows.saturating_mul(model.model.info().vocab_size)).map_err(|_| {
        pyo3::exceptions::PyMemoryError::new_err(format!("no room for {rows} rows of logits"))
    })?;
    let slices = tokens.len().div_ceil(SLICE);
    for (index, slice) in tokens.chunks(SLICE).enumerate() {
        signals.check()?;
        let output = match all_logits {
            true => Output::AllLogits,
            false if index + 1 == slices => Output::LastLogits,
            false => Output::Nothing,
        };
        let step = model.scheduler.with_runner(|runner| {
            logits.extend_from_slice(runner.forward(&mut [Segment::new(state, slice, output)])?.get(0));
            Ok(())
        });
        step.or_raise()?;
    }
    Ok(logits)
}
