//! One file, from servers that redirect, fail and send the wrong bytes.

use std::{
    fs::{self, File},
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
};

use redpoll_hub::{Error, Stage};

use crate::mock::{COMMIT, Mock, Reply, Request, answer, content, hash};

const FILES: &[&str] = &["a.pth", "a.json"];

fn assert_arrives(mock: &Mock) {
    assert_eq!(fs::read(mock.fetch("o/r/a.pth").unwrap()).unwrap(), content("a.pth"));
}

fn leave_partial(mock: &Mock, bytes: &[u8]) {
    fs::create_dir_all(mock.repo().join("blobs")).unwrap();
    fs::write(mock.repo().join(format!("blobs/{}.incomplete", hash("a.pth"))), bytes).unwrap();
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let storage = Mock::new(|request| answer(FILES, request).with("etag", "its own"));
    let target = format!("{}/a.pth", storage.hub.endpoint);
    let mut mock = Mock::new(move |request| match request.path.strip_prefix("/o/r/") {
        Some(rest) => Reply::status(307).with("location", format!("/renamed/{rest}")),
        None => Reply::status(302)
            .with("location", &target)
            .with("x-repo-commit", COMMIT)
            .with("x-linked-etag", format!("\"{}\"", hash("a.pth")))
            .with("x-linked-size", 1000),
    });
    mock.hub.token = Some("secret".into());
    assert_arrives(&mock);
    let tokens =
        |mock: &Mock| mock.requests().into_iter().map(|request| request.authorization).collect::<Vec<_>>();
    assert_eq!(tokens(&mock), vec![Some("Bearer secret".to_owned()); 4]);
    assert_eq!(tokens(&storage), [None]);
    assert!(!format!("{:?}", mock.hub).contains("secret"));
}

#[test]
fn cut_connections_resume() {
    let mock = Mock::new(|request| Reply { cut: Some(150), ..answer(FILES, request) });
    let mut reports = Vec::new();
    mock.hub.fetch(&"o/r/a.pth".parse().unwrap(), |at| reports.push((at.stage, at.done, at.total))).unwrap();
    assert_eq!(mock.offsets(), [0, 150, 300, 450, 600, 750, 900]);
    assert!(reports.contains(&(Stage::Downloading, 1000, 1000)));
    assert_eq!(reports.last(), Some(&(Stage::Verifying, 1000, 1000)));
    assert_arrives(&mock);
}

#[test]
fn a_failed_run_leaves_bytes_for_the_next_and_no_model() {
    let failing = Mock::new(|request| match request.offset {
        None => Reply { cut: Some(400), ..answer(FILES, request) },
        Some(_) => Reply::status(503),
    });
    assert!(matches!(failing.fetch("o/r/a.pth"), Err(Error::Network { .. })));
    assert!(!failing.repo().join("snapshots").exists());
    let mut working = Mock::serving(FILES);
    working.hub.cache = failing.hub.cache.clone();
    assert_arrives(&working);
    assert_eq!(working.offsets(), [400]);
}

#[test]
fn servers_that_ignore_or_mishandle_ranges_are_survived() {
    let answers: [fn(&Request) -> Reply; 3] = [
        |request| answer(FILES, &Request { offset: None, ..request.clone() }),
        |request| answer(FILES, &Request { offset: request.offset.map(|at| at + 7), ..request.clone() }),
        |request| if request.offset.is_some() { Reply::status(416) } else { answer(FILES, request) },
    ];
    for answer in answers {
        let mock = Mock::new(answer);
        leave_partial(&mock, &content("a.pth")[..300]);
        assert_arrives(&mock);
    }
    let hopeless = Mock::new(move |request| Reply { cut: Some(150), ..answers[0](request) });
    assert!(matches!(hopeless.fetch("o/r/a.pth"), Err(Error::Network { .. })));
}

#[test]
fn damaged_leftovers_are_replaced() {
    for len in [300, 1000, 2000] {
        let mock = Mock::serving(FILES);
        leave_partial(&mock, &vec![0; len]);
        assert_arrives(&mock);
    }
}

#[test]
fn wrong_bytes_are_discarded() {
    let mock = Mock::new(|request| Reply { body: vec![b'x'; 1000], ..answer(FILES, request) });
    for name in ["o/r/a.pth", "o/r/a.json"] {
        assert!(matches!(mock.fetch(name), Err(Error::Checksum(_))));
        assert_eq!(fs::read_dir(mock.repo().join("blobs")).unwrap().count(), 0);
    }
}

#[test]
fn failures_name_their_cause() {
    let causes = [
        (401, "HF_TOKEN"),
        (403, "HTTP 403"),
        (404, "not found"),
        (500, "HTTP 500"),
        (302, "redirects"),
        (200, "server"),
    ];
    for (status, cause) in causes {
        let mock = Mock::new(move |_| Reply::status(status).with("location", "/again"));
        for name in ["o/r", "o/r/a.pth"] {
            let message = mock.fetch(name).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn concurrent_fetches_wait_for_the_lock_and_download_once() {
    let mock = Mock::serving(FILES);
    let locks = mock.hub.cache.join(".locks/models--o--r");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{}.lock", hash("a.pth")))).unwrap();
    lock.lock().unwrap();
    let (sender, stages) = mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                mock.hub.fetch(&"o/r/a.pth".parse().unwrap(), |at| sender.send(at.stage).unwrap()).unwrap()
            });
        }
        let first: Vec<Stage> = stages.iter().take(3).collect();
        drop(lock);
        assert_eq!(first, [Stage::Waiting; 3]);
    });
    assert_eq!(mock.offsets(), [0]);
}

#[test]
fn a_busy_hub_says_how_long_to_wait() {
    let is_busy = AtomicBool::new(true);
    let mock = Mock::new(move |request| match is_busy.swap(false, Ordering::Relaxed) {
        true => Reply::status(429).with("retry-after", 1),
        false => answer(FILES, request),
    });
    let mut reports = Vec::new();
    mock.hub.fetch(&"o/r/a.pth".parse().unwrap(), |at| reports.push((at.stage, at.total))).unwrap();
    assert_eq!(reports[0], (Stage::Paused, 1));

    // A longer pause than five minutes is left to the user.
    let pauses = [
        ("retry-after", "301"),
        ("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT"),
        ("ratelimit", "\"api\";r=0;t=900"),
    ];
    for (name, value) in pauses {
        let mock = Mock::new(move |_| Reply::status(429).with(name, value));
        assert!(mock.fetch("o/r").unwrap_err().to_string().contains("try again in"));
        assert_eq!(mock.requests().len(), 1);
    }
}

#[test]
fn a_refused_token_is_not_sent_again() {
    let mut mock = Mock::new(|request| match request.authorization {
        Some(_) => Reply::status(401),
        None => answer(FILES, request),
    });
    mock.hub.token = Some("expired".into());
    assert_arrives(&mock);
    assert_eq!(mock.requests().iter().filter(|request| request.authorization.is_some()).count(), 1);
}
