//! One scheduler under many threads.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    thread,
};

use redpoll::{
    CacheOptions, FinishReason, Model, Pooling, Request, Result, Runner, Scheduler,
    internal::{SharedScheduler, Stream, StreamEvent},
};

use crate::text_support::{assert_same, letters, models};

fn share(model: &Model, max_batch: usize) -> SharedScheduler {
    let model = model.clone();
    let make = move || Scheduler::new(&model, 1).max_batch(max_batch).cache(&CacheOptions::default());
    SharedScheduler::new(make).unwrap()
}

fn start(shared: &SharedScheduler, model: &Model, prompt: &str, tokens: usize) -> Stream {
    shared.submit(Request::new(model, prompt, &letters(model, tokens)).unwrap())
}

fn next(stream: &Stream) -> Option<StreamEvent> {
    loop {
        if let Poll::Ready(event) = stream.poll() {
            return event;
        }
    }
}

#[test]
fn threads_get_what_they_would_alone() {
    for model in &models() {
        let shared = share(model, 3);
        let converse = |index: usize| {
            let prompt = "ab".repeat(1 + 9 * index);
            let (stream, mut text, mut tokens) = (start(&shared, model, &prompt, 12), String::new(), vec![]);
            let completion = loop {
                match next(&stream).unwrap() {
                    StreamEvent::Text(piece) => text += &piece,
                    StreamEvent::Token { id, .. } => tokens.push(id),
                    StreamEvent::Finished(result) => break result.unwrap(),
                    event => panic!("{event:?}"),
                }
            };
            assert!(next(&stream).is_none() && stream.finish().is_err());
            assert_eq!((&text, &tokens), (&completion.text, &completion.tokens));
            assert_same(&completion, &model.generate(&*prompt, &letters(model, 12)).unwrap());
            let embed = |runner: &mut Runner| runner.embed([&*prompt], Pooling::Mean);
            assert_eq!(shared.with_runner(embed).unwrap(), embed(&mut Runner::new(model, 1)).unwrap());
        };
        thread::scope(|scope| (0..6).for_each(|index| drop(scope.spawn(move || converse(index)))));
        assert!(start(&shared, model, "abababab", 1).finish().unwrap().cached_tokens > 0);
    }
}

#[test]
fn an_unread_stream_advances_in_the_same_batch_and_blocks_nobody() {
    let [model, _] = &models();
    let shared = share(model, 2);
    let unread = start(&shared, model, "a", usize::MAX);
    assert_eq!(start(&shared, model, "b", 20).finish().unwrap().tokens.len(), 20);
    unread.cancel();
    let completion = unread.finish().unwrap();
    assert_eq!((completion.finish_reason, completion.tokens.len()), (FinishReason::Cancelled, 20));
}

#[test]
fn dropping_a_stream_frees_its_place() {
    let [model, _] = &models();
    let shared = share(model, 1);
    drop(start(&shared, model, "never begun", usize::MAX));
    let endless = start(&shared, model, "a", usize::MAX);
    next(&endless).unwrap();
    let queued = start(&shared, model, "b", 2);
    assert!(queued.poll().is_pending());
    drop(endless);
    assert_eq!(queued.finish().unwrap().tokens.len(), 2);
}

#[test]
fn steps_and_other_work_do_not_starve_each_other() {
    let [model, _] = &models();
    let (shared, is_done) = (share(model, 2), AtomicBool::new(false));
    let endless = start(&shared, model, "a", usize::MAX);
    thread::scope(|scope| {
        let reader = scope.spawn(|| endless.finish().unwrap());
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    shared.with_runner(|runner| runner.embed(["c"], Pooling::Last)).unwrap();
                }
            });
        }
        assert_eq!(start(&shared, model, "b", 30).finish().unwrap().tokens.len(), 30);
        (0..30).for_each(|_| shared.with_runner(|_| Ok(())).unwrap());
        is_done.store(true, Relaxed);
        endless.cancel();
        assert_eq!(reader.join().unwrap().finish_reason, FinishReason::Cancelled);
    });
}

#[test]
fn polling_returns_while_the_runner_is_lent() {
    let [model, _] = &models();
    let (shared, barrier) = (share(model, 2), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| shared.with_runner(|_| Ok([barrier.wait(), barrier.wait()])).unwrap());
        barrier.wait();
        let stream = start(&shared, model, "a", 3);
        let was_pending = stream.poll().is_pending();
        barrier.wait();
        assert!(was_pending);
        assert_eq!(stream.finish().unwrap().tokens.len(), 3);
    });
}

#[test]
fn a_panic_with_the_runner_harms_no_stream() {
    let [model, _] = &models();
    let shared = share(model, 2);
    let stream = start(&shared, model, "a", 9);
    next(&stream).unwrap();
    let fail = |_: &mut Runner| -> Result<()> { panic!("on purpose") };
    assert!(catch_unwind(AssertUnwindSafe(|| shared.with_runner(fail))).is_err());
    assert_same(&stream.finish().unwrap(), &model.generate("a", &letters(model, 9)).unwrap());
}
