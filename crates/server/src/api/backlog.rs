//! The text of a stream that has been written, but that its client has not taken yet.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::body::Body;
use futures_util::stream;
use redpoll::Reservation;
use tokio::sync::mpsc::{self, UnboundedSender};

/// The writing end. It never waits for the client, so its owner must bound its [`bytes`](Self::bytes).
pub struct Backlog {
    sender: UnboundedSender<Chunk>,
    bytes: Arc<AtomicUsize>,
}

struct Chunk {
    text: String,
    _memory: Option<Reservation>,
}

impl Chunk {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.capacity()
    }
}

impl Backlog {
    /// Also returns the reading end.
    pub fn new() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::unbounded_channel::<Chunk>();
        let bytes = Arc::new(AtomicUsize::new(0));
        let unread = bytes.clone();
        let chunks = stream::poll_fn(move |context| {
            let take = |chunk: Chunk| {
                unread.fetch_sub(chunk.bytes(), Relaxed);
                Ok::<_, Infallible>(chunk.text)
            };
            receiver.poll_recv(context).map(|chunk| chunk.map(take))
        });
        (Self { sender, bytes }, Body::from_stream(chunks))
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Adds text, and keeps `memory` until the client has got that far.
    pub fn push(&self, text: String, memory: Option<Reservation>) {
        let chunk = Chunk { text, _memory: memory };
        self.bytes.fetch_add(chunk.bytes(), Relaxed);
        let _ = self.sender.send(chunk);
    }

    /// Waits until the client has left.
    pub async fn abandoned(&self) {
        self.sender.closed().await;
    }
}
