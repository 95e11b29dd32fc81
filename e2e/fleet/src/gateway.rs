//! Stands between one operator and the API server, with the operator's own rights. It counts writes, and misbehaves.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Result;
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use futures::StreamExt;
use kube::Client;
use tokio::{net::TcpListener, task::JoinHandle, time::Instant};
use tokio_stream::wrappers::UnboundedReceiverStream;

#[derive(Clone, Copy, Default)]
pub struct Faults {
    /// The first write is made, but neither it nor any other is answered.
    pub allows_one_write: bool,
    /// The watches of these resources run late by this many seconds.
    pub lags: &'static [(&'static str, u64)],
    /// The API server answers as one before Kubernetes 1.34, which has no `resource.k8s.io/v1`.
    pub lacks_dra: bool,
}

pub struct Gateway {
    client: Client,
    faults: Faults,
    writes: Mutex<BTreeMap<String, usize>>,
    pub is_spent: AtomicBool,
}

impl Gateway {
    pub async fn start(client: Client, faults: Faults) -> Result<(Arc<Self>, SocketAddr, JoinHandle<()>)> {
        let gateway = Arc::new(Self { client, faults, writes: Mutex::default(), is_spent: false.into() });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let routes = Router::new().fallback(handle).with_state(gateway.clone());
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        Ok((gateway, address, tokio::spawn(async { _ = axum::serve(listener, routes).await })))
    }

    /// Returns the number of writes to each resource, except Leases.
    pub fn writes(&self) -> MutexGuard<'_, BTreeMap<String, usize>> {
        self.writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a write, and returns true if it is the first to any resource.
    fn count_write(&self, resource: &str) -> bool {
        let mut writes = self.writes();
        let is_first = writes.is_empty();
        *writes.entry(resource.into()).or_default() += 1;
        is_first
    }

    async fn forward(&self, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let lag = self.faults.lags.iter().find(|(resource, _)| is_watch && head.uri.path().ends_with(resource));
        head.headers.remove(header::HOST);
        let request = Request::from_parts(head, axum::body::to_bytes(body, usize::MAX).await?.into());
        let response = self.client.send(request).await?.map(Body::new);
        Ok(match lag {
            Some((_, seconds)) => response.map(|body| delayed(body, Duration::from_secs(*seconds))),
            None => response,
        })
    }
}

async fn handle(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    if gateway.faults.lacks_dra && request.uri().path().starts_with("/apis/resource.k8s.io/v1/") {
        return (StatusCode::NOT_FOUND, "404 page not found\n").into_response();
    }
    let resource = resource(request.uri().path());
    let is_write = request.method() != Method::GET && resource != "leases";
    let is_first = is_write && gateway.count_write(resource);
    if is_write && gateway.faults.allows_one_write {
        if is_first {
            _ = gateway.forward(request).await;
            gateway.is_spent.store(true, SeqCst);
        }
        return std::future::pending().await;
    }
    gateway.forward(request).await.unwrap_or_else(|error| (StatusCode::BAD_GATEWAY, error.to_string()).into_response())
}

fn resource(path: &str) -> &str {
    let mut after_version = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 });
    match after_version.next() {
        Some("namespaces") => after_version.nth(1).unwrap_or("namespaces"),
        other => other.unwrap_or(path),
    }
}

fn delayed(body: Body, lag: Duration) -> Body {
    let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut chunks = body.into_data_stream();
        while chunks.next().await.is_some_and(|chunk| sender.send((Instant::now() + lag, chunk)).is_ok()) {}
    });
    Body::from_stream(UnboundedReceiverStream::new(receiver).then(async |(due, chunk)| {
        tokio::time::sleep_until(due).await;
        chunk
    }))
}
