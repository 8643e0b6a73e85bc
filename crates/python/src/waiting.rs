//! Long work that still answers Ctrl-C. All of it runs with the interpreter lock released.

use std::{
    panic,
    sync::{
        Mutex, MutexGuard, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use pyo3::prelude::*;
use redpoll::Task;

use crate::error::OrRaise;

/// Taking the interpreter lock from a busy thread costs 5 ms, so it is not done at every step.
const INTERVAL: Duration = Duration::from_millis(100);

/// Runs Python's signal handlers now and then.
pub struct Signals(Instant);

impl Signals {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// Fails with whatever a handler raised.
    pub fn check(&mut self) -> PyResult<()> {
        if self.0.elapsed() < INTERVAL { Ok(()) } else { self.check_now() }
    }

    /// [`Signals::check`], however recent the last was.
    pub fn check_now(&mut self) -> PyResult<()> {
        // A daemon thread may be here while the interpreter shuts down.
        let result = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
        self.0 = Instant::now();
        result
    }
}

/// Runs a task to its end. An exception from a signal handler drops it, which cancels it.
pub fn finish<T: Send + 'static>(task: Task<T>) -> PyResult<T> {
    let mut signals = Signals::new();
    loop {
        match task.poll() {
            Poll::Ready(result) => return result.or_raise(),
            Poll::Pending => signals.check()?,
        }
    }
}

/// For work that has no steps: runs it on another thread, which an interrupted caller leaves behind.
pub fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    let mut signals = Signals::new();
    loop {
        match receiver.recv_timeout(INTERVAL) {
            // Otherwise Ctrl-C would be raised later, inside whatever handles the work's own error.
            Ok(result) => return signals.check_now().map(|()| result),
            Err(RecvTimeoutError::Timeout) => signals.check()?,
            Err(RecvTimeoutError::Disconnected) => {
                panic::resume_unwind(worker.join().expect_err("only a panic sends nothing"))
            }
        }
    }
}

/// A panic has already been raised in Python, and should not spoil every later call as well.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
