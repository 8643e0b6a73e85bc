//! What hyper leaves to us about a connection: clients that do not read, that leave, or that write on.

use std::{
    future::poll_fn,
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
    time::{Sleep, sleep, timeout},
};

/// A client that has sent nothing for this long is no longer uploading.
const QUIET: Duration = Duration::from_millis(250);

/// How often to look for the end of a stream that has unread bytes before it.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// A stream whose writes fail once they have been blocked for too long. It only borrows the stream, so
/// that [`closed`] can watch that too.
pub struct Socket<'a> {
    stream: &'a TcpStream,
    patience: Duration,
    /// Runs while writing is blocked.
    stall: Option<Pin<Box<Sleep>>>,
}

impl<'a> Socket<'a> {
    pub fn new(stream: &'a TcpStream, patience: Duration) -> Self {
        Self { stream, patience, stall: None }
    }
}

/// Ends when the client has left. Hyper misses that if any byte has followed the request that it serves,
/// be it only a line end.
pub async fn closed(stream: &TcpStream) {
    while let Ok(1) = stream.peek(&mut [0]).await
        && stream.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed())
    {
        sleep(LOOK_AGAIN).await;
    }
}

/// Closes after discarding the rest of a body that was refused. Closing with it unread would reset the
/// connection, and the client would lose the answer.
pub async fn linger(mut stream: TcpStream, patience: Duration) {
    let _ = poll_fn(|context| Pin::new(&mut stream).poll_shutdown(context)).await;
    let mut scrap = vec![0; 16 << 10];
    let discard = async {
        while let Ok(Ok(())) = timeout(QUIET, stream.readable()).await {
            match stream.try_read(&mut scrap) {
                Ok(1..) => tokio::task::yield_now().await,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => break,
            }
        }
    };
    let _ = timeout(patience, discard).await;
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream.poll_read_ready(context))?;
            match self.stream.try_read(buffer.initialize_unfilled()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|count| buffer.advance(count))),
            }
        }
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        while self.stream.poll_write_ready(context)?.is_ready() {
            match self.stream.try_write_vectored(slices) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => {
                    self.stall = None;
                    return Poll::Ready(written);
                }
            }
        }
        let patience = self.patience;
        let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(patience)));
        stall.as_mut().poll(context).map(|()| Err(ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// That is left to [`linger`], which owns the stream.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
