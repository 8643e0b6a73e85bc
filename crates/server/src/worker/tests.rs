//! No request is known to cause a panic, so these make one with a chore.

use std::{sync::atomic::AtomicBool, thread};

use redpoll::{GenerateOptions, Model};
use redpoll_testkit::{RwkvSpec, Version};
use tokio::sync::{
    Semaphore,
    mpsc::{UnboundedReceiver, unbounded_channel},
};

use super::*;

#[test]
fn a_panic_fails_the_work_in_hand_and_the_worker_recovers() {
    let file = RwkvSpec::new(Version::V7).build().file();
    let model = Model::open(&file, &Default::default()).unwrap();
    let (metrics, places) = (Arc::new(Metrics::new()), Arc::new(Semaphore::new(1)));
    let (worker, jobs) = Worker::new(metrics.clone(), Log::start(false).unwrap());
    let generate = |max_tokens: usize| -> UnboundedReceiver<Delta> {
        let options = GenerateOptions::default().max_tokens(max_tokens).logit_bias(97, 100.0);
        let (client, deltas) = unbounded_channel();
        // Dropping a choice closes its channel a moment before it frees its place.
        while places.available_permits() == 0 {
            thread::yield_now();
        }
        let choice = Choice {
            client,
            delta: Delta::default(),
            is_streamed: false,
            counts_prompt: true,
            arrived: Instant::now(),
            place: places.clone().try_acquire_owned().unwrap(),
        };
        jobs.send(Job::Generate(vec![(Request::new(&model, "a", &options).unwrap(), choice)])).unwrap();
        deltas
    };
    let can_restart = Arc::new(AtomicBool::new(false));
    let make = {
        let (model, can_restart) = (model.clone(), can_restart.clone());
        move || match can_restart.load(Ordering::SeqCst) {
            true => Ok(Scheduler::new(&model, 1)),
            false => Err(Request::new(&model, Vec::<u32>::new(), &Default::default()).unwrap_err()),
        }
    };
    let scheduler = Scheduler::new(&model, 1);
    let thread = thread::spawn(move || worker.run(scheduler, make));

    let mut endless = generate(usize::MAX);
    jobs.send(Job::Chore(Box::new(|_, _| panic!("on purpose")))).unwrap();
    assert!(endless.blocking_recv().is_none());
    assert!(generate(3).blocking_recv().is_none(), "with no scheduler, work fails rather than waits");
    assert!(metrics.is_down.load(Ordering::SeqCst));

    can_restart.store(true, Ordering::SeqCst);
    while metrics.is_down.load(Ordering::SeqCst) {
        thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(generate(3).blocking_recv().unwrap().text, "aaa");
    drop(jobs);
    thread.join().unwrap();
}
