//! Writes `tracing` events to stderr. The server's hold counts and its own words, and never a client's or
//! the model's.

use std::{
    io::{self, Write},
    sync::mpsc::{self, SyncSender},
    thread,
    time::Duration,
};

use tracing::Level;

/// Past this many unwritten lines, new ones are lost: a pipe that nobody reads must not stop the server.
const BACKLOG: usize = 1024;

/// Nor must it keep the server from ending.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// How a line of the log is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    /// The time, the level, a message, and `name=value` pairs.
    Text,
    /// One object with the same fields.
    Json,
}

/// The process's log. Dropping it waits a moment for the lines that are not written yet.
#[derive(Debug)]
pub struct Log(Queue);

#[derive(Clone, Debug)]
struct Queue(SyncSender<Entry>);

#[derive(Debug)]
enum Entry {
    Line(Vec<u8>),
    /// Is dropped once the lines before it are written.
    Mark(SyncSender<()>),
}

impl Log {
    /// Logs for the rest of the process's life, unless something else does already. One that `is_quiet`
    /// has only warnings and errors.
    pub fn start(format: LogFormat, is_quiet: bool) -> io::Result<Self> {
        let (sender, entries) = mpsc::sync_channel(BACKLOG);
        thread::Builder::new().name("redpoll-log".into()).spawn(move || {
            for entry in entries {
                match entry {
                    Entry::Line(line) => drop(io::stderr().write_all(&line)),
                    Entry::Mark(mark) => drop(mark),
                }
            }
        })?;
        let queue = Queue(sender.clone());
        let builder = tracing_subscriber::fmt()
            .with_max_level(if is_quiet { Level::WARN } else { Level::INFO })
            .with_target(false)
            .with_writer(move || queue.clone());
        let _ = match format {
            LogFormat::Text => builder.try_init(),
            LogFormat::Json => builder.json().flatten_event(true).try_init(),
        };
        Ok(Self(Queue(sender)))
    }

    /// Waits a moment for the lines so far to be written.
    pub fn flush(&self) {
        let (mark, passed) = mpsc::sync_channel(0);
        let _ = self.0.0.try_send(Entry::Mark(mark));
        let _ = passed.recv_timeout(FLUSH_PATIENCE);
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.flush();
    }
}

/// The subscriber writes each event with one call.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Entry::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
