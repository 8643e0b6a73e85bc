//! Runs the pool's own `crew.rs` under loom, which tries the interleavings of its threads and the stale
//! values that a weak memory may give them. A data race, a lost wake-up or a task that runs twice fails.
//!
//! `scripts/test-pool` runs it.

#[allow(dead_code, reason = "a model never forks")]
#[path = "../crates/cpu/src/pool/crew.rs"]
mod crew;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crew::Crew;
use loom::cell::UnsafeCell;

/// Stands in for `pool/sync.rs`.
mod sync {
    pub use loom::{
        cell::UnsafeCell,
        sync::{
            Arc,
            atomic::{AtomicBool, AtomicU64, AtomicUsize},
        },
        thread::{JoinHandle, park},
    };

    pub fn spawn(_seat: usize, serve: impl FnOnce() + Send + 'static) -> Option<JoinHandle<()>> {
        Some(loom::thread::spawn(serve))
    }

    #[derive(Default)]
    pub struct Wait {}

    impl Wait {
        pub fn pause(&mut self) {
            loom::thread::yield_now();
        }

        /// Spinning only repeats a load, so a worker goes straight to the harder case of sleeping.
        pub fn is_long(&mut self) -> bool {
            true
        }
    }
}

/// Plain memory that tasks write, so that loom reports any two uses which the crew has not ordered.
struct Counts(Vec<UnsafeCell<usize>>);

// SAFETY: loom checks every use.
unsafe impl Sync for Counts {}

impl Counts {
    fn new(len: usize) -> Self {
        Self((0..len).map(|_| UnsafeCell::new(0)).collect())
    }

    fn add(&self, index: usize) {
        // SAFETY: loom checks every use.
        self.0[index].with_mut(|count| unsafe { *count += 1 });
    }

    fn all(&self) -> Vec<usize> {
        // SAFETY: loom checks every use.
        self.0.iter().map(|cell| cell.with(|count| unsafe { *count })).collect()
    }
}

/// Tries every schedule in which a running thread is interrupted at most `preemptions` times.
fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(scenario);
}

fn run_jobs(threads: usize, jobs: usize, tasks: usize) {
    let mut crew = Crew::<usize>::new(threads);
    let counts = Counts::new(tasks);
    for job in 1..=jobs {
        crew.run(tasks, &|index, _, scratch| {
            counts.add(index);
            *scratch += 1;
        });
        assert_eq!(counts.all(), vec![job; tasks]);
        let mut total = 0;
        crew.for_each_scratch(|scratch| total += std::mem::take(scratch));
        assert_eq!(total, tasks);
    }
}

#[test]
fn a_worker_that_is_late_for_one_job_runs_the_next_safely() {
    model(2, || run_jobs(2, 2, 2));
}

#[test]
fn three_threads_steal_from_each_other() {
    model(1, || run_jobs(3, 1, 3));
}

#[test]
fn a_panic_reaches_the_caller_and_no_later_job() {
    model(2, || {
        let mut crew = Crew::<()>::new(2);
        // Unlike `panic!`, this prints nothing.
        let job = AssertUnwindSafe(|| crew.run(2, &|index, _, _| resume_unwind(Box::new(index))));
        assert!(catch_unwind(job).unwrap_err().is::<usize>());
        crew.run(2, &|_, _, _| {});
    });
}
