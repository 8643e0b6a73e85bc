//! All that a crew uses of threads and shared memory. `.loom/model.rs` runs the crew on a stand-in for this file.

use std::{
    hint, thread,
    time::{Duration, Instant},
};
pub use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize},
    },
    thread::{JoinHandle, park},
};

/// Polls before a waiting thread starts to yield: a few microseconds.
const SPINS: u32 = 200;
/// How long a worker waits for the next job before it sleeps. It outlasts sampling a token.
const PATIENCE: Duration = Duration::from_millis(1);
/// Tasks may run a grammar, which recurses, so workers get what a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Starts the worker for `seat`, unless the system refuses.
pub fn spawn(seat: usize, serve: impl FnOnce() + Send + 'static) -> Option<JoinHandle<()>> {
    thread::Builder::new().name(format!("redpoll-{seat}")).stack_size(STACK_BYTES).spawn(serve).ok()
}

/// A cell whose every use has a beginning and an end, which a model checker can watch.
#[derive(Default)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// One wait for another thread.
#[derive(Default)]
pub struct Wait {
    polls: u32,
    yielding_since: Option<Instant>,
}

impl Wait {
    /// Spins at first, then offers the core to any thread that has real work.
    pub fn pause(&mut self) {
        if self.polls < SPINS {
            self.polls += 1;
            hint::spin_loop();
        } else {
            thread::yield_now();
        }
    }

    /// Whether a worker should sleep rather than pause again.
    pub fn is_long(&mut self) -> bool {
        self.polls == SPINS && self.yielding_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE
    }
}
