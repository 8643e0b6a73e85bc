//! A child process inherits the drivers' memory but not their threads, so a call to them would wait
//! for ever. There, every call fails before it takes a lock, and wgpu's objects are never dropped.

use std::{
    mem, process,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use redpoll_core::backend::BackendError;

use crate::Result;

/// The process that loaded the drivers, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Called before the drivers are loaded.
pub(crate) fn claim_drivers() {
    OWNER.store(process::id(), Relaxed);
}

pub(crate) fn is_child() -> bool {
    let owner = OWNER.load(Relaxed);
    owner != 0 && owner != process::id()
}

pub(crate) fn check() -> Result<()> {
    if is_child() {
        return Err(BackendError::new("a GPU cannot be used after fork, if the parent process has used one"));
    }
    Ok(())
}

/// For a destructor: keeps what is in `owned` from being dropped in a child.
pub(crate) fn leak_in_child<T>(owned: &mut Option<T>) {
    if is_child() {
        mem::forget(owned.take());
    }
}
