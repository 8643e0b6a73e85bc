//! A context: shared weights, and the threads and memory to evaluate them.

use std::{borrow::Cow, ptr, slice, sync::Mutex};

use redpoll::{Model, ModelInfo, Output, Runner, Segment, State, compat};

use crate::{
    boundary::lock,
    error::{Errors, Result, Slot},
    system::GpuUse,
};

/// `struct rwkv_context`.
pub struct Context {
    /// The sizes, which can be read during an evaluation.
    pub(crate) info: ModelInfo,
    pub(crate) errors: Slot,
    /// The caller owns the sequence. The state here is only where a call works on it.
    work: Mutex<(Runner, State, GpuUse)>,
}

/// The buffers of an evaluation. Each is NULL or has the model's length for it, and they may overlap.
pub(crate) struct Buffers {
    pub state_in: *const f32,
    pub state_out: *mut f32,
    pub logits_out: *mut f32,
}

impl Context {
    pub(crate) fn new(model: Model, threads: usize, parent: Errors<'_>) -> Result<Box<Self>> {
        let work = Mutex::new(Self::work(&model, threads)?);
        Ok(Box::new(Self { info: model.info().clone(), errors: Slot::inheriting(parent), work }))
    }

    fn work(model: &Model, threads: usize) -> Result<(Runner, State, GpuUse)> {
        Ok((Runner::new(model, threads), model.new_state()?, GpuUse::of(model.info())))
    }

    pub(crate) fn model(&self) -> Model {
        lock(&self.work).0.model().clone()
    }

    /// Moves this context's last `layers` to a GPU. A failure leaves it as it was.
    pub(crate) fn offload(&self, layers: usize) -> Result<()> {
        let work = &mut *lock(&self.work);
        *work = Self::work(&work.0.model().offload(layers)?, work.0.threads())?;
        Ok(())
    }

    pub(crate) fn state_len(&self) -> usize {
        self.info.flat_state_len.unwrap_or(0)
    }

    /// RWKV's major and minor version, as rwkv.cpp numbers them.
    pub(crate) fn version(&self) -> [u32; 2] {
        let mut digits = self.info.architecture.chars().filter_map(|digit| digit.to_digit(10));
        [(); 2].map(|()| digits.next().unwrap_or(0))
    }

    /// Reads `len` tokens. Every input is consumed before any output is written, and a failure
    /// writes nothing.
    ///
    /// # Safety
    /// `tokens` has `len` elements, and `buffers` are as their type says.
    pub(crate) unsafe fn eval(&self, tokens: *const u32, len: usize, buffers: Buffers) -> Result<()> {
        let Buffers { state_in, state_out, logits_out } = buffers;
        let (runner, state, _) = &mut *lock(&self.work);
        if state_in.is_null() {
            state.reset();
        } else {
            // SAFETY: the caller's promise; the borrow ends with this statement.
            compat::import_flat(runner, state, &unsafe { borrow(state_in, self.state_len()) })?;
        }
        let output = if logits_out.is_null() { Output::Nothing } else { Output::LastLogits };
        // SAFETY: as above.
        let outputs = runner.forward(&mut [Segment::new(state, &unsafe { borrow(tokens, len) }, output)])?;
        if !logits_out.is_null() {
            // SAFETY: the caller's promise, and the logits are in the runner's own memory.
            unsafe { store(outputs.get(0), logits_out) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.export(runner, state, state_out) }
    }

    /// Writes the state before any token.
    ///
    /// # Safety
    /// `flat` is NULL or has room for a state.
    pub(crate) unsafe fn init_state(&self, flat: *mut f32) -> Result<()> {
        let (runner, state, _) = &mut *lock(&self.work);
        state.reset();
        // SAFETY: the caller's promise.
        unsafe { self.export(runner, state, flat) }
    }

    /// # Safety
    /// `flat` is NULL or has room for a state, and nothing borrows it.
    unsafe fn export(&self, runner: &mut Runner, state: &State, flat: *mut f32) -> Result<()> {
        if !flat.is_aligned() {
            let mut aligned = vec![0.0; self.state_len()];
            compat::export_flat(runner, state, &mut aligned)?;
            // SAFETY: the caller's promise; NULL is aligned.
            unsafe { store(&aligned, flat) };
        } else if !flat.is_null() {
            // SAFETY: the caller's promise. The floats are only written.
            compat::export_flat(runner, state, unsafe { slice::from_raw_parts_mut(flat, self.state_len()) })?;
        }
        Ok(())
    }
}

/// The caller's array, or a copy if it is misaligned, as one inside a saved file's bytes may be.
///
/// # Safety
/// `start` has `len` elements, which stay unchanged for `'a`.
unsafe fn borrow<'a, T: Copy>(start: *const T, len: usize) -> Cow<'a, [T]> {
    // SAFETY: the caller's promise.
    unsafe {
        if start.is_aligned() {
            Cow::Borrowed(slice::from_raw_parts(start, len))
        } else {
            (0..len).map(|index| start.add(index).read_unaligned()).collect()
        }
    }
}

/// # Safety
/// `start`, which need not be aligned, has room for `values` and does not overlap them.
unsafe fn store(values: &[f32], start: *mut f32) {
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(values.as_ptr().cast::<u8>(), start.cast(), size_of_val(values)) };
}
