//! What differs between operating systems.

use std::io;

use tokio::runtime::{Builder, Runtime};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak, CtrlC, ctrl_break, ctrl_c};

/// Catches Ctrl-C and SIGTERM, or on Windows Ctrl-C and Ctrl-Break, for the rest of the process's life.
#[derive(Debug)]
pub struct Signals {
    #[cfg(unix)]
    kinds: (Signal, Signal),
    #[cfg(windows)]
    kinds: (CtrlC, CtrlBreak),
    runtime: Runtime,
}

impl Signals {
    /// Installs the handlers.
    pub fn catch() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let _context = runtime.enter();
        #[cfg(unix)]
        let kinds = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        #[cfg(windows)]
        let kinds = (ctrl_c()?, ctrl_break()?);
        Ok(Self { kinds, runtime })
    }

    /// Blocks until the next one.
    pub fn wait(&mut self) {
        self.runtime.block_on(async {
            tokio::select! {
                _ = self.kinds.0.recv() => {}
                _ = self.kinds.1.recv() => {}
            }
        });
    }
}
