//! Connections: accepting them, timing them out, and ending them.

mod guard;
mod routes;
mod socket;

use std::{pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::sleep,
};

use self::socket::Socket;
use crate::app::App;

/// Further connections wait in the system's backlog.
const MAX_CONNECTIONS: usize = 1024;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// What hyper may hold of a connection's bytes in each direction, outside the memory budget.
const BUFFER_BYTES: usize = 2 * MAX_HEADER_BYTES;

/// The pause after `accept` fails, as it does for as long as descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Serving,
    /// Requests that have begun are answered.
    Draining,
    Aborting,
}

pub async fn serve(listener: TcpListener, app: Arc<App>, mut phase: watch::Receiver<Phase>) {
    let timeout = app.options.client_timeout;
    let (router, mut connections, watcher) = (routes::router(app), JoinSet::new(), phase.clone());
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => {
                    connections.spawn(converse(stream, router.clone(), timeout, watcher.clone()));
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
            Some(_) = connections.join_next() => {}
            _ = phase.changed() => break,
        }
    }
    drop(listener);
    if *phase.borrow() == Phase::Draining {
        while connections.join_next().await.is_some() {}
    }
}

/// Dropping the connection drops its handler or its response's body, which cancels the request.
async fn converse(stream: TcpStream, router: Router, timeout: Duration, mut phase: watch::Receiver<Phase>) {
    // Otherwise each token would wait for the last one's acknowledgement.
    let _ = stream.set_nodelay(true);
    let serve = async {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(timeout).max_header_size(MAX_HEADER_BYTES);
        builder.max_buf_size(BUFFER_BYTES);
        let socket = TokioIo::new(Socket::new(&stream, timeout));
        let mut connection = pin!(builder.serve_connection(socket, TowerToHyperService::new(router)));
        tokio::select! {
            biased;
            served = &mut connection => served,
            _ = phase.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    let has_ended_well = tokio::select! {
        biased;
        served = serve => served.is_ok(),
        () = socket::closed(&stream) => false,
    };
    if has_ended_well {
        socket::linger(stream, timeout).await;
    }
}
