//! The threads that run a job's tasks.
//!
//! A decoded token is a few hundred jobs of some tens of microseconds, so the pool is built around
//! cheap joins. A job ends when its tasks are done, not when every thread has arrived: a worker
//! that the system has descheduled between tasks delays nobody.

use std::{
    cell::UnsafeCell,
    hint, mem,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{
    memory::{Line, Shared},
    os::Process,
};

/// Polls before a waiting thread starts to yield: a few microseconds.
const SPINS: u32 = 200;
/// How long a worker waits for the next job before it sleeps. It outlasts sampling a token.
const PATIENCE: Duration = Duration::from_millis(1);

/// Tasks may run a grammar, which recurses, so workers get what a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Called with a task's index, and the running thread's seat and scratch memory.
type Job<'a> = dyn Fn(usize, usize, &mut Vec<Line>) + Sync + 'a;

/// Worker threads that help whichever thread calls.
pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    process: Process,
    /// While it is `Some`, adds up the time of the jobs that several threads share.
    pub(crate) shared_time: Option<Duration>,
}

/// Keeps a value that one thread writes off the cache lines, and their prefetched neighbours, that
/// other threads use.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

struct Board {
    /// Valid from before the queues are filled until `pending` reaches 0, so a thread may read it
    /// while it holds a task that it has not yet reported done.
    job: UnsafeCell<*const Job<'static>>,
    seats: Box<[Seat]>,
    pending: Apart<AtomicUsize>,
    /// Counts jobs; idle workers watch it.
    epoch: Apart<AtomicU64>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// What belongs to one thread. The caller has the first.
#[derive(Default)]
struct Seat {
    queue: Apart<Queue>,
    /// Used by the seat's thread during a task, and by the caller between jobs.
    scratch: Apart<UnsafeCell<Vec<Line>>>,
}

// SAFETY: `job` and `scratch` are used only as their comments say, and a job is `Sync`.
unsafe impl Sync for Board {}
// SAFETY: as above.
unsafe impl Send for Board {}

/// A range of unclaimed tasks. Its owner takes from the front, so that it reads one contiguous
/// stream of weights; others take from the back once their own are done.
#[derive(Default)]
struct Queue(AtomicU64);

impl Queue {
    fn fill(&self, tasks: Range<usize>) {
        self.0.store(((tasks.end as u64) << 32) | tasks.start as u64, Release);
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let ends = |packed: u64| (packed as u32 as usize, (packed >> 32) as usize);
        let shrink = |packed| {
            let (start, end) = ends(packed);
            (start < end).then(|| if from_front { packed + 1 } else { packed - (1 << 32) })
        };
        let (start, end) = ends(self.0.fetch_update(Acquire, Relaxed, shrink).ok()?);
        Some(if from_front { start } else { end - 1 })
    }
}

impl Pool {
    /// A pool of `threads`, the caller included. If the system refuses a thread, the rest do its work.
    pub fn new(threads: usize) -> Self {
        let idle: &'static Job<'static> = &|_, _, _| {};
        let board = Arc::new(Board {
            job: UnsafeCell::new(idle),
            seats: (0..threads.max(1)).map(|_| Seat::default()).collect(),
            pending: Apart::default(),
            epoch: Apart::default(),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let spawn = |seat| {
            let board = board.clone();
            let builder = thread::Builder::new().name(format!("redpoll-{seat}")).stack_size(STACK_BYTES);
            builder.spawn(move || board.serve(seat)).ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { board, workers, process: Process::current(), shared_time: None }
    }

    /// Threads that were asked for, the caller included.
    pub fn threads(&self) -> usize {
        self.board.seats.len()
    }

    /// Starts new workers if this process is a fork of the one that had them.
    pub fn survive_fork(&mut self) {
        if self.process != Process::current() {
            *self = Self::new(self.threads());
        }
    }

    /// Calls `task` once for each index below `count`, and returns when all calls have.
    ///
    /// # Panics
    /// If a task did.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        self.run_with_scratch(count, 0, |index, _| task(index));
    }

    /// Calls `task` once for each of `items`, and lends it the running thread's own of `workspaces`.
    ///
    /// # Panics
    /// If a task did, or if there are fewer workspaces than [threads](Self::threads).
    pub fn for_each<T: Send, W: Send>(
        &mut self,
        items: &mut [T],
        workspaces: &mut [W],
        task: impl Fn(&mut T, &mut W) + Sync,
    ) {
        assert!(workspaces.len() >= self.threads());
        let (count, items, workspaces) = (items.len(), Shared::new(items), Shared::new(workspaces));
        self.run_job(count, &|index, seat, _| {
            // SAFETY: each item is in one task, and a seat runs one task at a time.
            let (item, workspace) =
                unsafe { (items.part(index..index + 1), workspaces.part(seat..seat + 1)) };
            task(&mut item[0], &mut workspace[0]);
        });
    }

    /// Cuts `0..count` into ranges of `grain` and calls `task` once for each.
    pub(crate) fn run_ranges(&mut self, count: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
        let grain = grain.max(1);
        self.run(count.div_ceil(grain), |index| task(index * grain..count.min((index + 1) * grain)));
    }

    /// [`Pool::run`], lending each task `lines` of its thread's scratch memory, with any contents.
    pub(crate) fn run_with_scratch(
        &mut self,
        count: usize,
        lines: usize,
        task: impl Fn(usize, &mut [Line]) + Sync,
    ) {
        for seat in &self.board.seats {
            // SAFETY: no job is running. All seats grow at once, so that a later job allocates
            // nothing whichever threads happen to take part in it.
            let scratch = unsafe { &mut *seat.scratch.0.get() };
            if scratch.len() < lines {
                scratch.resize(lines, Line::ZERO);
            }
        }
        self.run_job(count, &|index, _, scratch| task(index, &mut scratch[..lines]));
    }

    fn run_job(&mut self, count: usize, job: &Job<'_>) {
        let board = &*self.board;
        if count <= 1 || self.workers.is_empty() {
            // SAFETY: the first seat is the caller's.
            return (0..count)
                .for_each(|index| job(index, 0, unsafe { &mut *board.seats[0].scratch.0.get() }));
        }
        let start = self.shared_time.map(|_| Instant::now());
        assert!(u32::try_from(count).is_ok(), "{count} tasks in one job");
        // SAFETY: `pending` is 0, so nobody reads the cell. The borrow outlives every use, because
        // this function neither returns nor unwinds before `pending` is 0 again.
        unsafe { *board.job.get() = mem::transmute::<*const Job<'_>, *const Job<'static>>(job) };
        board.pending.0.store(count, Relaxed);
        let boundary = |seat: usize| (count * seat).div_ceil(board.seats.len());
        for (index, seat) in board.seats.iter().enumerate() {
            seat.queue.0.fill(boundary(index)..boundary(index + 1));
        }
        self.announce();
        board.work(0);
        let mut polls = 0;
        while board.pending.0.load(Acquire) != 0 {
            relax(&mut polls);
        }
        if let (Some(total), Some(start)) = (&mut self.shared_time, start) {
            *total += start.elapsed();
        }
        if board.panicked.load(Relaxed) {
            board.panicked.store(false, Relaxed);
            panic!("a task of the thread pool panicked");
        }
    }

    fn announce(&self) {
        // A worker counts itself in `sleepers` and then checks `epoch`; this does the reverse. In
        // one total order, at least one of the two sees the other's write.
        self.board.epoch.0.fetch_add(1, SeqCst);
        if self.board.sleepers.load(SeqCst) != 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

impl Drop for Pool {
    /// Joins the workers, so that a library that holds this code can be unloaded afterwards.
    fn drop(&mut self) {
        if self.process != Process::current() {
            // The threads exist only in the parent: they can be neither joined nor detached.
            return mem::forget(mem::take(&mut self.workers));
        }
        self.board.closed.store(true, SeqCst);
        self.announce();
        for worker in self.workers.drain(..) {
            let _ = worker.join(); // Workers catch their tasks' panics.
        }
    }
}

impl Board {
    fn serve(&self, seat: usize) {
        loop {
            let epoch = self.epoch.0.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            self.work(seat);
            self.wait_past(epoch);
        }
    }

    /// Runs tasks until none is left to claim.
    fn work(&self, seat: usize) {
        let mut done = 0;
        for other in (seat..self.seats.len()).chain(0..seat) {
            while let Some(index) = self.seats[other].queue.0.take(other == seat) {
                // SAFETY: this thread holds a task that is not reported yet, so the job is alive
                // and the caller leaves this seat's scratch alone.
                let (job, scratch) = unsafe { (&**self.job.get(), &mut *self.seats[seat].scratch.0.get()) };
                if catch_unwind(AssertUnwindSafe(|| job(index, seat, scratch))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done != 0 {
            self.pending.0.fetch_sub(done, Release);
        }
    }

    fn wait_past(&self, epoch: u64) {
        let (mut polls, mut yielding_since) = (0, None);
        while self.epoch.0.load(Relaxed) == epoch {
            if polls < SPINS || yielding_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                relax(&mut polls);
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            if self.epoch.0.load(SeqCst) == epoch {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }
}

/// Spins at first, then offers the core to any thread that has real work.
fn relax(polls: &mut u32) {
    if *polls < SPINS {
        *polls += 1;
        hint::spin_loop();
    } else {
        thread::yield_now();
    }
}
