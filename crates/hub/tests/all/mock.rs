//! A hub that serves the repository `o/r`, and misbehaves on request.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use redpoll_hub::{Hub, Result};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    pub offset: Option<usize>,
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Close the connection after this much of the body.
    pub cut: Option<usize>,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.retain(|header| header.0 != name);
        self.headers.push((name, value.to_string()));
        self
    }
}

pub struct Mock {
    pub hub: Hub,
    pub folder: TempDir,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub fn new(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let folder = TempDir::new().unwrap();
        let mut hub = Hub::new(folder.path().join("模型 é"));
        hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
        hub.retry_delay = Duration::ZERO;
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let log = requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read_request(&stream);
                log.lock().unwrap().push(request.clone());
                let Reply { status, headers, body, cut } = answer(&request);
                let headers: String =
                    headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                let len = body.len();
                let head = format!(
                    "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n"
                );
                let sent = if request.method == "HEAD" { 0 } else { cut.unwrap_or(len).min(len) };
                let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
            }
        });
        Self { hub, folder, requests }
    }

    /// A well-behaved hub with these files.
    pub fn serving(files: &'static [&str]) -> Self {
        Self::new(|request| answer(files, request))
    }

    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.hub.fetch(&name.parse()?, |_| {})
    }

    pub fn repo(&self) -> PathBuf {
        self.hub.cache.join("models--o--r")
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// The offset of each GET since the last call.
    pub fn offsets(&self) -> Vec<usize> {
        self.requests()
            .iter()
            .filter(|request| request.method == "GET")
            .map(|get| get.offset.unwrap_or(0))
            .collect()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(|line| line.ok().filter(|l| !l.is_empty())).collect();
    let words: Vec<&str> = lines[0].split(' ').collect();
    let header = |start| lines.iter().find_map(|line| line.strip_prefix(start));
    Request {
        method: words[0].into(),
        path: percent_encoding::percent_decode_str(words[1]).decode_utf8().unwrap().into(),
        authorization: header("authorization: ").map(String::from),
        offset: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
    }
}

pub fn content(file: &str) -> Vec<u8> {
    match file.strip_suffix(".index.json") {
        Some(kind) => {
            json!({"weight_map": {"a": format!("1-{kind}"), "b": format!("2-{kind}")}}).to_string().into()
        }
        None => (0..).flat_map(|line| format!("{file} {line}\n").into_bytes()).take(1000).collect(),
    }
}

/// JSON files are kept in git, and the rest in large-file storage.
pub fn hash(file: &str) -> String {
    let content = content(file);
    let hash = if file.ends_with(".json") {
        digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[format!("blob {}\0", content.len()).as_bytes(), &content].concat(),
        )
    } else {
        digest(&SHA256, &content)
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn answer(files: &[&str], request: &Request) -> Reply {
    if request.path.starts_with("/api/models/o/r/revision/") {
        let siblings: Vec<_> = files.iter().map(|file| json!({"rfilename": file})).collect();
        return Reply {
            body: json!({"sha": COMMIT, "siblings": siblings}).to_string().into(),
            ..Reply::status(200)
        };
    }
    let Some(file) = files.iter().find(|file| request.path.ends_with(&format!("/{file}"))) else {
        return Reply::status(404);
    };
    let body = content(file);
    let reply = match request.offset {
        Some(offset) => Reply { body: body[offset..].into(), ..Reply::status(206) }
            .with("content-range", format!("bytes {offset}-{}/{}", body.len() - 1, body.len())),
        None => Reply { body, ..Reply::status(200) },
    };
    reply.with("etag", format!("\"{}\"", hash(file))).with("x-repo-commit", COMMIT)
}
