//! What only a program that embeds the server can reach. The rest is tested through `redpoll serve`.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::mpsc,
};

use redpoll::Model;
use redpoll_testkit::{RwkvSpec, Version};

use super::*;
use crate::helpers::{Helpers, Lane};

#[test]
fn dropping_a_server_cancels_its_requests_and_frees_its_port() {
    let model = Model::open(RwkvSpec::new(Version::V7).build().file(), &Default::default()).unwrap();
    let options = Options { address: "127.0.0.1:0".parse().unwrap(), ..Options::default() };
    let server = Server::start(EngineOptions::default(), options).unwrap();
    server.open(Models::One { name: "m".into(), model, states: Vec::new() }).unwrap();
    let address = server.address();
    let body = r#"{"prompt":"a","max_tokens":131072,"ignore_eos":true,"stream":true}"#;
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
fn slow_work_of_any_amount_leaves_a_thread_for_quick_work() {
    let runtime =
        runtime::Builder::new_current_thread().max_blocking_threads(helpers::THREADS).build().unwrap();
    let helpers = Arc::new(Helpers::new());
    let mut releases = Vec::new();
    for lane in [Lane::Large, Lane::Schema, Lane::Disk].repeat(helpers::THREADS) {
        let (release, released) = mpsc::channel::<()>();
        releases.push(release);
        let helpers = helpers.clone();
        runtime.spawn(async move { helpers.run(lane, move || Ok(released.recv())).await });
    }
    let answer = runtime.block_on(async {
        tokio::task::yield_now().await;
        helpers.run(Lane::Quick, || Ok(7)).await
    });
    assert_eq!(answer.unwrap(), 7);
    drop(releases);
}

#[test]
fn a_panic_on_a_helper_fails_one_request_and_frees_its_thread() {
    let runtime = runtime::Builder::new_current_thread().build().unwrap();
    let helpers = Helpers::new();
    let failure = runtime.block_on(helpers.run::<()>(Lane::Disk, || panic!("on purpose")));
    assert_eq!(failure.unwrap_err().code, "internal_error");
    assert_eq!(runtime.block_on(helpers.run(Lane::Disk, || Ok(7))).unwrap(), 7);
}
