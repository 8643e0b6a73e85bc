//! How a job's tasks reach the threads, and how their results come back.
//!
//! ```text
//! the caller                              a worker
//!   write `job`; pending = count            loop
//!   fill each seat's queue        (1)         while a queue gives a task    (1)
//!   count the job in `signal`     (2)             run it
//!   take and run tasks                        pending -= the tasks it ran   (3)
//!   wait until pending is 0       (3)         wait for `signal` to change   (2)
//! ```
//!
//! Each number is a release and its acquire. By (1), whoever gets a task sees the job and all that the
//! caller wrote before it. By (3), the caller sees all that the tasks wrote. (2) only wakes workers: one
//! that is late takes a later job's tasks or none, so a job never waits for a thread that has taken no task.

use std::{
    any::Any,
    mem,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::sync::{Arc, AtomicBool, AtomicU64, AtomicUsize, JoinHandle, UnsafeCell, Wait, park, spawn};

/// What a new job adds to [`Board::signal`]. The bits below it count sleepers.
const ONE_JOB: u64 = 1 << 24;

/// Called with a task's index, and the running thread's seat and scratch memory.
pub type Job<'a, S> = dyn Fn(usize, usize, &mut S) + Sync + 'a;

/// Worker threads that help whichever thread calls. Each thread has a *seat*, with scratch memory `S`.
pub struct Crew<S: 'static> {
    board: Arc<Board<S>>,
    workers: Vec<JoinHandle<()>>,
}

/// Keeps a value that one thread writes off the cache lines, and their prefetched neighbours, that
/// other threads use.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

struct Board<S: 'static> {
    /// Valid from before the queues are filled until `pending` reaches 0, so a thread may read it
    /// while it holds a task that it has not yet reported done.
    job: UnsafeCell<*const Job<'static, S>>,
    /// The caller has the first.
    seats: Box<[Seat<S>]>,
    pending: Apart<AtomicUsize>,
    /// Counts jobs and sleepers in one number, so that the two changes have an order: either a worker
    /// that counts itself in sees the new job, or the caller sees the sleeper and wakes it.
    signal: Apart<AtomicU64>,
    /// Set by the first task of a job to panic, which then has `panic` to itself.
    has_panicked: AtomicBool,
    panic: UnsafeCell<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
}

struct Seat<S> {
    queue: Apart<Queue>,
    /// Used by the seat's thread during a task, and by the caller between jobs.
    scratch: Apart<UnsafeCell<S>>,
}

// SAFETY: the cells are used only as their comments say, and a job is `Sync`.
unsafe impl<S: Send> Sync for Board<S> {}
// SAFETY: as above.
unsafe impl<S: Send> Send for Board<S> {}

/// A range of unclaimed tasks. Its owner takes from the front, so that it reads one contiguous
/// stream of weights; others take from the back once their own are done.
#[derive(Default)]
struct Queue(AtomicU64);

impl Queue {
    fn fill(&self, tasks: Range<usize>) {
        self.0.store(((tasks.end as u64) << 32) | tasks.start as u64, Release);
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let range = |packed: u64| packed as u32 as usize..(packed >> 32) as usize;
        let shrink = |packed| {
            (!range(packed).is_empty()).then(|| if from_front { packed + 1 } else { packed - (1 << 32) })
        };
        let before = range(self.0.fetch_update(Acquire, Relaxed, shrink).ok()?);
        Some(if from_front { before.start } else { before.end - 1 })
    }
}

impl<S: Default + Send> Crew<S> {
    /// A crew of `threads`, the caller included. If the system refuses a thread, the rest do its work.
    pub fn new(threads: usize) -> Self {
        let idle: &'static Job<'static, S> = &|_, _, _| {};
        let seat = |_| Seat { queue: Apart::default(), scratch: Apart(UnsafeCell::new(S::default())) };
        let board = Arc::new(Board {
            job: UnsafeCell::new(idle),
            seats: (0..threads.max(1)).map(seat).collect(),
            pending: Apart::default(),
            signal: Apart::default(),
            has_panicked: AtomicBool::new(false),
            panic: UnsafeCell::new(None),
            closed: AtomicBool::new(false),
        });
        let start = |seat| {
            let board = board.clone();
            spawn(seat, move || board.serve(seat))
        };
        let workers = (1..threads).map_while(start).collect();
        Self { board, workers }
    }
}

impl<S> Crew<S> {
    pub fn seats(&self) -> usize {
        self.board.seats.len()
    }

    /// Whether a job of `count` tasks is offered to other threads.
    pub fn shares(&self, count: usize) -> bool {
        count > 1 && !self.workers.is_empty()
    }

    pub fn for_each_scratch(&mut self, mut change: impl FnMut(&mut S)) {
        for seat in &self.board.seats {
            // SAFETY: no job is running.
            seat.scratch.0.with_mut(|scratch| change(unsafe { &mut *scratch }));
        }
    }

    /// Calls `job` once for each index below `count`, and returns when all calls have. If some
    /// panicked, the first of those panics goes on in the caller.
    pub fn run(&mut self, count: usize, job: &Job<'_, S>) {
        let board = &*self.board;
        if !self.shares(count) {
            return board.seats[0].scratch.0.with_mut(|scratch| {
                // SAFETY: the first seat is the caller's.
                (0..count).for_each(|index| job(index, 0, unsafe { &mut *scratch }));
            });
        }
        assert!(u32::try_from(count).is_ok(), "{count} tasks in one job");
        board.job.with_mut(|cell| {
            // SAFETY: `pending` is 0, so nobody reads the cell. The borrow outlives every use, because
            // this function neither returns nor unwinds before `pending` is 0 again.
            unsafe { *cell = mem::transmute::<*const Job<'_, S>, *const Job<'static, S>>(job) };
        });
        board.pending.0.store(count, Relaxed);
        let boundary = |seat: usize| (count * seat).div_ceil(board.seats.len());
        for (index, seat) in board.seats.iter().enumerate() {
            seat.queue.0.fill(boundary(index)..boundary(index + 1));
        }
        self.announce();
        board.work(0);
        let mut wait = Wait::default();
        while board.pending.0.load(Acquire) != 0 {
            wait.pause();
        }
        if board.has_panicked.load(Relaxed) {
            board.has_panicked.store(false, Relaxed);
            // SAFETY: every task has been reported done.
            let panic = board.panic.with_mut(|panic| unsafe { (*panic).take() });
            resume_unwind(panic.expect("the task that set the flag left its panic"));
        }
    }

    /// Lets go of workers that can be neither joined nor detached, because they exist only in a parent process.
    pub fn forget_workers(&mut self) {
        mem::forget(mem::take(&mut self.workers));
    }

    fn announce(&self) {
        let sleepers = self.board.signal.0.fetch_add(ONE_JOB, Release) % ONE_JOB;
        if sleepers != 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

impl<S> Drop for Crew<S> {
    /// Joins the workers, so that a library that holds this code can be unloaded afterwards.
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        self.announce();
        for worker in self.workers.drain(..) {
            let _ = worker.join(); // Workers catch their tasks' panics.
        }
    }
}

impl<S> Board<S> {
    fn serve(&self, seat: usize) {
        let mut jobs = 0;
        loop {
            jobs = self.wait_past(jobs);
            if self.closed.load(Relaxed) {
                return;
            }
            self.work(seat);
        }
    }

    /// Waits until more than `seen` jobs have been announced, and returns their number.
    fn wait_past(&self, seen: u64) -> u64 {
        let signal = &self.signal.0;
        let mut wait = Wait::default();
        loop {
            let jobs = signal.load(Acquire) / ONE_JOB;
            if jobs != seen {
                return jobs;
            }
            if !wait.is_long() {
                wait.pause();
                continue;
            }
            if signal.fetch_add(1, Relaxed) / ONE_JOB == seen {
                park();
            }
            signal.fetch_sub(1, Relaxed);
        }
    }

    /// Runs tasks until none is left to claim.
    fn work(&self, seat: usize) {
        let mut done = 0;
        for other in (seat..self.seats.len()).chain(0..seat) {
            while let Some(index) = self.seats[other].queue.0.take(other == seat) {
                // SAFETY: this thread has just taken the task, and reports it only below.
                unsafe { self.run_task(index, seat) };
                done += 1;
            }
        }
        if done != 0 {
            self.pending.0.fetch_sub(done, Release);
        }
    }

    /// # Safety
    /// This must be `seat`'s thread, and it must hold the task, not yet reported done.
    unsafe fn run_task(&self, index: usize, seat: usize) {
        // SAFETY: the job cannot end, so it is alive.
        let job = self.job.with(|job| unsafe { &**job });
        let outcome = self.seats[seat].scratch.0.with_mut(|scratch| {
            // SAFETY: during a job, only a seat's own thread uses its scratch.
            catch_unwind(AssertUnwindSafe(|| job(index, seat, unsafe { &mut *scratch })))
        });
        if let Err(panic) = outcome
            && !self.has_panicked.swap(true, Relaxed)
        {
            // SAFETY: no other task of this job found the flag clear, and the caller waits for this one.
            self.panic.with_mut(|cell| unsafe { *cell = Some(panic) });
        }
    }
}
