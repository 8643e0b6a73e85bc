//! What only a program that embeds the server can reach. The rest is tested through `redpoll serve`.

use std::{
    io::{Read, Write},
    net::TcpStream,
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
