//! The router, on loopback, in front of replicas that the tests script.

mod forwarding;
mod generation;
mod limits;
mod sequences;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{body::Body, extract::Request, http::StatusCode, response::Response};
use futures::{FutureExt, SinkExt, StreamExt, channel::mpsc};
use gleaner_crds::{Backend, Backends, Span};
use gleaner_policy::fleet::balance::RetryBudget;
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    HeaderMap,
    body::{Bytes, Frame, Incoming},
};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::sleep,
};

use super::*;

const LONG: Duration = Duration::from_secs(600);

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn replica(routes: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

async fn echo_replica() -> SocketAddr {
    replica(Router::new().fallback(async |request: Request| {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        (StatusCode::CREATED, format!("{:?} {} {}", head.version, head.uri, String::from_utf8_lossy(&body)))
    }))
    .await
}

/// Starts a replica that sends each frame back as it comes, and then a trailer.
async fn grpc_replica() -> SocketAddr {
    replica(Router::new().fallback(async |request: Request| {
        assert_eq!(request.headers()["te"], "trailers");
        let trailer = Frame::trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]));
        let frames = request.into_body().into_data_stream().map(|data| data.map(Frame::data));
        Response::new(Body::new(StreamBody::new(frames.chain(futures::stream::iter([Ok(trailer)])))))
    }))
    .await
}

/// Starts a replica that reads until it has "hello" and then closes the connection. It counts the connections.
async fn dying_replica() -> (SocketAddr, Arc<AtomicUsize>) {
    let (listener, address) = listen().await;
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut seen = Vec::new();
            while !seen.windows(5).any(|it| it == b"hello") && stream.read_buf(&mut seen).await.unwrap() > 0 {}
            counter.fetch_add(1, Relaxed);
        }
    });
    (address, count)
}

fn list(replicas: &[SocketAddr]) -> Backends {
    let backend = |(index, address): (usize, &SocketAddr)| Backend {
        most_in_flight: None,
        pod: format!("pod-{index}"),
        address: *address,
        grpc_port: None,
        tier: 0,
        cores: Some(1),
        is_lent: true,
    };
    Backends {
        backends: replicas.iter().enumerate().map(backend).collect(),
        hold_for: Span(LONG),
        ..Backends::default()
    }
}

fn on_gpus(replicas: &[SocketAddr]) -> Backends {
    let mut list = list(replicas);
    list.backends.iter_mut().for_each(|backend| (backend.cores, backend.tier) = (None, 1));
    list
}

/// Starts replicas that answer with their own numbers.
async fn numbered_replicas(count: usize) -> Vec<SocketAddr> {
    let start = |number: usize| replica(Router::new().fallback(async move || number.to_string()));
    futures::future::join_all((0..count).map(start)).await
}

/// A script stands for a replica whose every answer the test writes.
struct Script {
    address: SocketAddr,
    requests: mpsc::UnboundedReceiver<(Request, futures::channel::oneshot::Sender<Response>)>,
}

type Frames = mpsc::UnboundedSender<Result<Bytes, std::io::Error>>;

impl Script {
    async fn start() -> Self {
        let (sender, requests) = mpsc::unbounded();
        let routes = Router::new().fallback(async move |request: Request| {
            let (answer, answered) = futures::channel::oneshot::channel::<Response>();
            sender.unbounded_send((request, answer)).unwrap();
            answered.await.unwrap_or_default()
        });
        Self { address: replica(routes).await, requests }
    }

    /// Begins the answer to the next request, and returns the way to write its body.
    async fn stream(&mut self, kind: &str) -> Frames {
        let (request, answer) = self.requests.next().await.unwrap();
        tokio::spawn(request.into_body().collect());
        let (frames, body) = mpsc::unbounded();
        answer.send(Response::builder().header("content-type", kind).body(Body::from_stream(body)).unwrap()).unwrap();
        frames
    }
}

async fn router(list: Backends) -> (SocketAddr, Arc<Pool>) {
    router_of(&Component::default(), Limits::default(), list, std::future::pending()).0
}

fn router_of(
    component: &Component,
    limits: Limits,
    list: Backends,
    stopping: impl Future<Output = ()> + Send + 'static,
) -> ((SocketAddr, Arc<Pool>), tokio::task::JoinHandle<()>) {
    let pool = Arc::new(Pool::new(component));
    let listener = listen().now_or_never().expect("binding to an address does not wait").0;
    pool.set(list);
    ((listener.local_addr().unwrap(), pool.clone()), tokio::spawn(listener::serve(listener, pool, limits, stopping)))
}

async fn send(router: SocketAddr, is_http2: bool, kind: &str, body: Body) -> hyper::Response<Incoming> {
    send_to(router, "/v1/x?a=1", is_http2, kind, body).await
}

async fn send_to(router: SocketAddr, path: &str, is_http2: bool, kind: &str, body: Body) -> hyper::Response<Incoming> {
    let request = hyper::Request::post(format!("http://{router}{path}")).header("content-type", kind);
    let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http();
    client.request(request.body(body).unwrap()).await.unwrap()
}

async fn post_json(router: SocketAddr, path: &str, body: Value) -> hyper::Response<Incoming> {
    send_to(router, path, false, "application/json", body.to_string().into()).await
}

async fn get_text(address: SocketAddr, path: &str) -> (u16, String) {
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    text(client.get(format!("http://{address}{path}").parse().unwrap()).await.unwrap()).await
}

async fn metric(component: &Component, series: &str) -> f64 {
    let page = get_text(replica(component.routes()).await, "/metrics").await.1;
    let prefix = format!("gleaner_router_{series} ");
    page.lines().find_map(|line| line.strip_prefix(&prefix)).map_or(0.0, |value| value.parse().unwrap())
}

async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        sleep(Duration::from_millis(1)).await;
    }
}

async fn text(response: hyper::Response<Incoming>) -> (u16, String) {
    (response.status().as_u16(), String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap())
}

async fn post(router: SocketAddr) -> (u16, String) {
    text(send(router, false, "text/plain", "hello".into()).await).await
}

fn echoed() -> (u16, String) {
    (201, "HTTP/1.1 /v1/x?a=1 hello".into())
}

async fn next_data(body: &mut Incoming) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}
