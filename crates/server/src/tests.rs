//! What only a program that embeds the server can reach. The rest is tested through `redpoll serve`.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::{atomic::Ordering, mpsc},
};

use redpoll::Model;
use redpoll_testkit::{RwkvSpec, Version};

use super::*;

#[test]
fn dropping_a_server_cancels_its_requests_and_frees_its_port() {
    let model = Model::open(RwkvSpec::new(Version::V7).build().file(), &Default::default()).unwrap();
    let options = Options { address: "127.0.0.1:0".parse().unwrap(), ..Options::default() };
    let server = Server::start(move || Ok(Scheduler::new(&model, 1)), options).unwrap();
    let (address, body) =
        (server.address(), r#"{"prompt":"a","max_tokens":131072,"ignore_eos":true,"stream":true}"#);
    let mut client = TcpStream::connect(address).unwrap();
    write!(client, "POST /v1/completions HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    let mut status = [0; 12];
    client.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");

    drop(server);
    let mut rest = Vec::new();
    client.read_to_end(&mut rest).unwrap();
    assert!(!String::from_utf8_lossy(&rest).contains("[DONE]"));
    TcpListener::bind(address).unwrap();
}

#[test]
fn health_fails_for_as_long_as_the_scheduler_is_down() {
    let model = Model::open(RwkvSpec::new(Version::V7).build().file(), &Default::default()).unwrap();
    let (metrics, log) = (Arc::new(Metrics::new()), Log::start(false).unwrap());
    let app = Arc::new(App::new(model, Options::default(), mpsc::channel().0, metrics.clone(), log).unwrap());
    let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, (phase, watcher)) = (listener.local_addr().unwrap(), watch::channel(Phase::Serving));
    let thread = thread::spawn(move || runtime.block_on(http::serve(listener, app, watcher)));

    for (is_down, status, word) in [(false, 200, "ok"), (true, 503, "unavailable"), (false, 200, "ok")] {
        metrics.is_down.store(is_down, Ordering::SeqCst);
        let (mut client, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        client.write_all(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
        client.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
        assert!(answer.contains(&format!("\"{word}\"")), "{answer}");
    }
    phase.send_replace(Phase::Aborting);
    thread.join().unwrap();
}
