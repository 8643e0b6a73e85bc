//! Lines for stderr. They hold counts and the server's own words, and never a client's or the model's.

use std::{
    fmt,
    io::{self, Write},
    sync::mpsc::{self, SyncSender},
    time::Duration,
};

/// Past this many unwritten lines, new ones are lost: a pipe that nobody reads must not stop the server.
const BACKLOG: usize = 1024;

/// Nor must it keep the server from ending.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Entry {
    Line(String),
    /// Is dropped once the lines before it are written.
    Mark(SyncSender<()>),
}

#[derive(Clone, Debug)]
pub struct Log(Option<SyncSender<Entry>>);

impl Log {
    /// Its thread ends once every clone is dropped.
    pub fn start(is_on: bool) -> io::Result<Self> {
        if !is_on {
            return Ok(Self(None));
        }
        let (sender, entries) = mpsc::sync_channel(BACKLOG);
        crate::spawn("redpoll-log", move || {
            for entry in entries {
                match entry {
                    Entry::Line(line) => drop(io::stderr().write_all(line.as_bytes())),
                    Entry::Mark(mark) => drop(mark),
                }
            }
        })?;
        Ok(Self(Some(sender)))
    }

    pub fn line(&self, line: fmt::Arguments<'_>) {
        self.send(|| Entry::Line(format!("{line}\n")));
    }

    pub fn flush(&self) {
        let (mark, passed) = mpsc::sync_channel(0);
        self.send(|| Entry::Mark(mark));
        let _ = passed.recv_timeout(FLUSH_PATIENCE);
    }

    fn send(&self, entry: impl FnOnce() -> Entry) {
        if let Some(sender) = &self.0 {
            let _ = sender.try_send(entry());
        }
    }
}
