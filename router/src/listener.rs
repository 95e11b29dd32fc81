//! Clients' connections: accepting them, closing idle ones, and finishing their requests at shutdown.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::sleep,
};

use crate::{
    activity::Activity,
    memory::{self, Memory},
    pool::Pool,
    proxy::Proxy,
};

/// A connection is checked this many times within the idle timeout.
const CHECKS: u32 = 15;

#[derive(Clone, Copy)]
pub struct Limits {
    pub memory_bytes: usize,
    /// A connection is closed after this long in which its client has neither sent a request nor read an answer.
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory_bytes: memory::BUDGET_BYTES, idle_timeout: Duration::from_secs(30) }
    }
}

/// Serves connections until `stopping` completes, and then finishes the requests in flight before it returns.
pub async fn serve(listener: TcpListener, pool: Arc<Pool>, limits: Limits, stopping: impl Future) {
    let memory = Memory::new(limits.memory_bytes);
    let proxy = Arc::new(Proxy::new(pool, memory.clone()));
    let connections = watch::Sender::new(());
    let accept = async {
        loop {
            let share = memory.for_connection().await;
            match listener.accept().await {
                Ok((stream, _)) => {
                    let serving = serve_one(stream, proxy.clone(), limits.idle_timeout, connections.subscribe());
                    tokio::spawn(async move {
                        serving.await;
                        drop(share);
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        _ = stopping => {}
    }
    drop(listener);
    connections.send_replace(());
    connections.closed().await;
}

async fn serve_one(stream: TcpStream, proxy: Arc<Proxy>, idle_timeout: Duration, mut closing: watch::Receiver<()>) {
    _ = stream.set_nodelay(true);
    // The kernel would queue megabytes for a slow reader. Unlike a small send buffer, this does not slow a distant one.
    _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(memory::BUFFER_BYTES as u32);
    let activity = Arc::<Activity>::default();
    let service = service_fn(|request| {
        let proxy = proxy.clone();
        let presence = activity.begin();
        async move { Ok::<_, Infallible>(proxy.handle(request, presence).await) }
    });
    let server = server();
    let connection = server.serve_connection(TokioIo::new(stream), service);
    tokio::pin!(connection);
    let period = idle_timeout / CHECKS;
    let is_stopping = tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = closing.changed() => true,
        () = quiet(&activity, period, CHECKS) => false,
    };
    // This neither ends a connection that is partway through its first head, nor one whose client has stopped reading.
    connection.as_mut().graceful_shutdown();
    let checks = if is_stopping && activity.steps() > 0 { CHECKS } else { 1 };
    tokio::select! {
        biased;
        _ = connection => {}
        () = quiet(&activity, period, checks) => {}
    }
}

/// Completes once nothing has happened on the connection for `checks` periods in a row.
async fn quiet(activity: &Activity, period: Duration, checks: u32) {
    let mut quiet_for = 0;
    while quiet_for < checks {
        let steps = activity.steps();
        sleep(period).await;
        quiet_for = if activity.is_working() || activity.steps() != steps { 0 } else { quiet_for + 1 };
    }
}

fn server() -> auto::Builder<TokioExecutor> {
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().max_buf_size(memory::BUFFER_BYTES);
    server
        .http2()
        .max_concurrent_streams(1024)
        .max_send_buf_size(memory::BUFFER_BYTES)
        .initial_stream_window_size(memory::STREAM_WINDOW_BYTES)
        .initial_connection_window_size(memory::CONNECTION_WINDOW_BYTES);
    server
}
