//! Slow work, done away from the thread that serves HTTP.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use crate::error::{ApiError, Result};

/// A kind of work, with threads of its own, so that slow kinds never keep a short request waiting.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Quick,
    /// Megabytes to parse, tokenize or write.
    Large,
    /// Schemas to compile.
    Schema,
    /// A model to load, or the disk to search.
    Disk,
}

/// The threads of each [`Lane`], in its order.
const WIDTHS: [usize; 4] = [2, 2, 2, 1];
pub const THREADS: usize = WIDTHS[0] + WIDTHS[1] + WIDTHS[2] + WIDTHS[3];

impl Lane {
    pub fn for_bytes(bytes: usize) -> Self {
        if bytes <= 64 << 10 { Self::Quick } else { Self::Large }
    }
}

pub struct Helpers([Arc<Semaphore>; 4]);

impl Helpers {
    pub fn new() -> Self {
        Self(WIDTHS.map(|width| Arc::new(Semaphore::new(width))))
    }

    /// Does `work` in its turn, unless the client has left by then.
    pub async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.0[lane as usize].clone().acquire_owned().await;
        let (sender, result) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let _ = sender.send(work());
            drop(turn);
        });
        result.await.map_err(|_| ApiError::lost())?
    }
}
