//! One engine under many threads.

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
    Engine, EngineOptions, ErrorKind, FinishReason, LoadOptions, Model, Pooling, Request, Result, Runner,
    Stream, StreamEvent,
};

use crate::text_support::{assert_same, letters, models};

fn options(max_batch: usize) -> EngineOptions {
    EngineOptions::default().load(LoadOptions::default().threads(1)).max_batch(max_batch)
}

fn share(model: &Model, max_batch: usize) -> Engine {
    let engine = Engine::new(&options(max_batch)).unwrap();
    engine.add(model).unwrap();
    engine
}

fn start(shared: &Engine, model: &Model, prompt: &str, tokens: usize) -> Stream {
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
    let models = models();
    for (model, own_thread) in models.iter().flat_map(|model| [(model, false), (model, true)]) {
        let shared = Engine::new(&options(3).own_thread(own_thread)).unwrap();
        let converse = |index: usize| {
            let prompt = "ab".repeat(1 + 9 * index);
            let (stream, mut text, mut tokens) = (start(&shared, model, &prompt, 12), String::new(), vec![]);
            let completion = loop {
                match next(&stream).unwrap() {
                    StreamEvent::Text(piece) => text += &piece,
                    StreamEvent::Token { id, .. } => tokens.push(id),
                    StreamEvent::Finished(result) => break result.unwrap(),
                    StreamEvent::Reading { .. } => {}
                    event => panic!("{event:?}"),
                }
            };
            assert!(next(&stream).is_none() && stream.finish().is_err());
            assert_eq!((&text, &tokens), (&completion.text, &completion.tokens));
            assert_same(&completion, &model.generate(&*prompt, &letters(model, 12)).unwrap());
            let embed = |runner: &mut Runner| runner.embed([&*prompt], Pooling::Mean);
            assert_eq!(shared.with_runner(model, embed).unwrap(), embed(&mut Runner::new(model, 1)).unwrap());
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
                    shared.with_runner(model, |runner| runner.embed(["c"], Pooling::Last)).unwrap();
                }
            });
        }
        assert_eq!(start(&shared, model, "b", 30).finish().unwrap().tokens.len(), 30);
        (0..30).for_each(|_| shared.with_runner(model, |_| Ok(())).unwrap());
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
        scope.spawn(|| shared.with_runner(model, |_| Ok([barrier.wait(), barrier.wait()])).unwrap());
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
    assert!(catch_unwind(AssertUnwindSafe(|| shared.with_runner(model, fail))).is_err());
    assert_same(&stream.finish().unwrap(), &model.generate("a", &letters(model, 9)).unwrap());
}

#[test]
fn a_task_that_panics_gets_an_internal_error_and_harms_no_stream() {
    let [model, _] = &models();
    for own_thread in [false, true] {
        let engine = Engine::new(&options(2).own_thread(own_thread)).unwrap();
        let stream = start(&engine, model, "a", 9);
        let error = engine.work::<()>(model, 0, |_, _| panic!("on purpose")).wait().unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Internal, "internal error: on purpose"));
        assert_same(&stream.finish().unwrap(), &model.generate("a", &letters(model, 9)).unwrap());
    }
}

#[test]
fn one_engine_runs_several_models_and_their_tasks_at_once() {
    let models = models();
    let engine = Engine::new(&options(2)).unwrap();
    let streams = models.each_ref().map(|model| start(&engine, model, "abc", 7));
    let embedder =
        |model| redpoll::Embedder::new(model, ["ab".repeat(200), "c".into()], Pooling::Mean).unwrap();
    let tasks = models.each_ref().map(|model| engine.embed(embedder(model)));
    for ((model, stream), task) in models.iter().zip(streams).zip(tasks) {
        assert_same(&stream.finish().unwrap(), &model.generate("abc", &letters(model, 7)).unwrap());
        let alone = Runner::new(model, 1).embed(["ab".repeat(200), "c".into()], Pooling::Mean).unwrap();
        assert_eq!(task.wait().unwrap(), alone);
    }
    assert_eq!(engine.stats().generated_tokens, 14);
}
