//! States, and the logits that follow them.

use std::{
    path::PathBuf,
    sync::Mutex,
    thread::{self, ThreadId},
};

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;
use redpoll::{Output, Segment, compat};

use crate::{
    arguments::token_ids,
    error::{OrRaise, invalid},
    model::Model,
    waiting::{Signals, lock},
};

/// The tokens that are read before other threads' work and signals get a turn.
const SLICE: usize = 256;

#[pyclass(frozen, module = "redpoll._native")]
pub struct State {
    /// Never held while signal handlers run, since they may read the state.
    value: Mutex<redpoll::State>,
    /// Held for the whole of a change.
    turn: Mutex<()>,
    changer: Mutex<Option<ThreadId>>,
}

impl State {
    pub fn snapshot(&self) -> redpoll::State {
        lock(&self.value).clone()
    }

    fn wrap(state: redpoll::State) -> Self {
        Self { value: Mutex::new(state), turn: Mutex::default(), changer: Mutex::default() }
    }

    /// Runs one change at a time. A signal handler would wait for ever for the change that it interrupts.
    fn change<T>(&self, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let this_thread = Some(thread::current().id());
        if *lock(&self.changer) == this_thread {
            return Err(invalid("a signal handler cannot change a state that is being changed"));
        }
        let _turn = lock(&self.turn);
        *lock(&self.changer) = this_thread;
        let result = work();
        *lock(&self.changer) = None;
        result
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
        py.detach(|| lock(&self.value).save(path)).or_raise()
    }

    fn copy(&self, py: Python<'_>) -> Self {
        py.detach(|| Self::wrap(self.snapshot()))
    }

    fn position(&self, py: Python<'_>) -> usize {
        py.detach(|| lock(&self.value).position())
    }

    fn import_flat(&self, py: Python<'_>, model: &Model, flat: PyReadonlyArray1<'_, f32>) -> PyResult<()> {
        let flat = flat.as_slice()?;
        py.detach(|| {
            self.change(|| {
                let mut state = lock(&self.value);
                model.with_runner(|runner| compat::import_flat(runner, &mut state, flat)).or_raise()
            })
        })
    }

    fn export_flat(
        &self,
        py: Python<'_>,
        model: &Model,
        mut flat: PyReadwriteArray1<'_, f32>,
    ) -> PyResult<()> {
        let flat = flat.as_slice_mut()?;
        py.detach(|| {
            let state = lock(&self.value);
            model.with_runner(|runner| compat::export_flat(runner, &state, flat))
        })
        .or_raise()
    }

    /// Reads `tokens`, and returns the logits after the last or after each. A call that fails leaves
    /// the state as it was, and so does an interrupted one of several tokens.
    fn eval<'py>(
        &self,
        py: Python<'py>,
        model: &Model,
        tokens: Vec<i128>,
        all_logits: bool,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let tokens = token_ids(tokens)?;
        let logits = py.detach(|| {
            self.change(|| {
                // Copying the state would slow decoding down, and the runner checks before it changes anything.
                if tokens.len() == 1 {
                    return read(model, &mut lock(&self.value), &tokens, all_logits);
                }
                let mut copy = self.snapshot();
                let logits = read(model, &mut copy, &tokens, all_logits)?;
                Signals::new().check_now()?;
                *lock(&self.value) = copy;
                Ok(logits)
            })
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
        if index > 0 {
            signals.check()?;
        }
        let output = match all_logits {
            true => Output::AllLogits,
            false if index + 1 == slices => Output::LastLogits,
            false => Output::Nothing,
        };
        let step = model.with_runner(|runner| {
            logits.extend_from_slice(runner.forward(&mut [Segment::new(state, slice, output)])?.get(0));
            Ok(())
        });
        step.or_raise()?;
    }
    Ok(logits)
}
