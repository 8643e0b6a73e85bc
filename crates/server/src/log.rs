//! Lines for stderr. They hold counts and the server's own words, and never a client's or the model's.

use std::{
    fmt,
    io::{self, Write},
    sync::mpsc::{self, SyncSender},
    thread::JoinHandle,
};

/// Past this many unwritten lines, new ones are lost: a pipe that nobody reads must not stop the server.
const BACKLOG: usize = 1024;

#[derive(Clone)]
pub struct Log(Option<SyncSender<String>>);

impl Log {
    /// The thread ends once every clone is dropped.
    pub fn start(is_on: bool) -> io::Result<(Self, Option<JoinHandle<()>>)> {
        if !is_on {
            return Ok((Self(None), None));
        }
        let (sender, lines) = mpsc::sync_channel::<String>(BACKLOG);
        let write = move || lines.iter().for_each(|line| drop(io::stderr().write_all(line.as_bytes())));
        Ok((Self(Some(sender)), Some(crate::spawn("redpoll-log", write)?)))
    }

    pub fn line(&self, line: fmt::Arguments<'_>) {
        if let Some(sender) = &self.0 {
            let _ = sender.try_send(format!("{line}\n"));
        }
    }
}
