//! The thread pool.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use redpoll_cpu::Pool;
use redpoll_testkit::Rng;

/// Some tasks yield, so that threads take turns and steal even on a single core.
fn assert_each_task_runs_once(pool: &mut Pool, count: usize) {
    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
    pool.run(count, |task| {
        if (task + count).is_multiple_of(61) {
            thread::yield_now();
        }
        runs[task].fetch_add(1, Relaxed);
    });
    let runs: Vec<_> = runs.iter().map(|runs| runs.load(Relaxed)).collect();
    assert_eq!(runs, vec![1; count], "on {} threads", pool.threads());
}

#[test]
fn every_task_runs_once_whatever_the_threads() {
    let mut rng = Rng::new(1);
    for (threads, jobs) in [(0, 10), (1, 10), (2, 3000), (3, 1000), (8, 200), (64, 20)] {
        let mut pool = Pool::new(threads);
        assert_eq!(pool.threads(), threads.max(1));
        for _ in 0..jobs {
            let most = [4, 20, 100][rng.below(3)];
            assert_each_task_runs_once(&mut pool, rng.below(most));
        }
    }
}

#[test]
fn each_item_is_visited_once_and_each_workspace_stays_with_one_thread() {
    for threads in [1, 2, 5] {
        let (mut pool, mut workspaces) = (Pool::new(threads), vec![(None, 0); threads]);
        for count in 0..40 {
            let mut items = vec![0; count];
            pool.for_each(&mut items, &mut workspaces, |visits, (owner, tasks)| {
                assert_eq!(*owner.get_or_insert(thread::current().id()), thread::current().id());
                thread::yield_now();
                (*visits, *tasks) = (*visits + 1, *tasks + 1);
            });
            assert_eq!(items, vec![1; count]);
        }
        assert_eq!(workspaces.iter().map(|(_, tasks)| tasks).sum::<usize>(), 39 * 40 / 2);
    }
}

/// Runs a job whose tasks each wait for all the others, so that every thread has exactly one.
fn on_every_thread(pool: &mut Pool, then: impl Fn() + Sync) {
    let (threads, arrived, changed) = (pool.threads(), Mutex::new(0), Condvar::new());
    pool.run(threads, |_| {
        let mut count = arrived.lock().unwrap();
        *count += 1;
        changed.notify_all();
        let waited = changed.wait_timeout_while(count, Duration::from_secs(60), |count| *count < threads);
        assert!(!waited.unwrap().1.timed_out(), "a worker never came");
        then();
    });
}

#[test]
fn workers_come_back_from_spinning_and_from_sleep() {
    let mut pool = Pool::new(4);
    // They sleep after a millisecond without a job.
    for micros in [0, 500, 900, 950, 1000, 1050, 1100, 5000] {
        thread::sleep(Duration::from_micros(micros));
        on_every_thread(&mut pool, || {});
    }
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_survives() {
    let caller = thread::current().id();
    for (threads, in_caller) in [(1, true), (3, true), (3, false)] {
        let (mut pool, finished) = (Pool::new(threads), AtomicUsize::new(0));
        let task = || {
            if (thread::current().id() == caller) == in_caller {
                // Unlike `panic!`, this prints nothing.
                resume_unwind(Box::new("the cause"));
            }
            thread::sleep(Duration::from_millis(2));
            finished.fetch_add(1, Relaxed);
        };
        let panic = catch_unwind(AssertUnwindSafe(|| on_every_thread(&mut pool, task))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"the cause"));
        assert_eq!(
            finished.load(Relaxed),
            if in_caller { threads - 1 } else { 1 },
            "tasks outlived their job"
        );
        assert_each_task_runs_once(&mut pool, 50);
        on_every_thread(&mut pool, || {});
    }
}

#[test]
fn pools_start_and_stop_side_by_side() {
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..10).for_each(|count| assert_each_task_runs_once(&mut Pool::new(3), count)));
        }
    });
}
