//! What differs between operating systems: signals.

use std::sync::{Arc, atomic::AtomicBool};

use signal_hook::{consts, flag};

/// Makes a write past `ulimit -f` fail, as on a full disk, where by default it would kill the process.
pub fn survive_file_size_limit() {
    #[cfg(unix)]
    let _ = flag::register(consts::SIGXFSZ, Arc::default());
}

/// From now on, a signal that asks the process to end sets `is_asked` instead.
pub fn catch_requests_to_end(is_asked: &Arc<AtomicBool>) {
    let signals = consts::TERM_SIGNALS.iter().copied();
    #[cfg(unix)]
    let signals = signals.chain(hangup_would_kill().then_some(consts::SIGHUP));
    for signal in signals {
        let _ = flag::register(signal, is_asked.clone());
    }
}

/// Under `nohup` it would not, and catching it would cancel work that was meant to outlive its terminal.
#[cfg(unix)]
fn hangup_would_kill() -> bool {
    use std::io::IsTerminal;

    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(mask) => mask & 1 << (consts::SIGHUP - 1) == 0,
        // Only Linux lists ignored signals, but `nohup` everywhere takes stderr off the terminal.
        None => std::io::stderr().is_terminal(),
    }
}
