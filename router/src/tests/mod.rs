use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::{body::Body, extract::Request, http::StatusCode, response::Response};
use futures::{SinkExt, StreamExt, channel::mpsc};
use gleaner_crds::{Backend, Backends, Span};
use gleaner_policy::fleet::balance::RetryBudget;
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    HeaderMap,
    body::{Bytes, Frame, Incoming},
};
use hyper_util::client::legacy::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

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
        pod: format!("pod-{index}"),
        address: *address,
        grpc_port: None,
        tier: 0,
        cores: Some(1),
    };
    Backends {
        backends: replicas.iter().enumerate().map(backend).collect(),
        hold_for: Span(LONG),
        ..Backends::default()
    }
}

async fn router(list: Backends) -> (SocketAddr, Arc<Pool>) {
    let pool = Arc::new(Pool::new(&Component::default()));
    let (listener, address) = listen().await;
    pool.set(list);
    tokio::spawn(serve(listener, Proxy::new(pool.clone()), std::future::pending::<()>()));
    (address, pool)
}

async fn send(router: SocketAddr, is_http2: bool, kind: &str, body: Body) -> hyper::Response<Incoming> {
    let request = hyper::Request::post(format!("http://{router}/v1/x?a=1")).header("content-type", kind);
    let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http();
    client.request(request.body(body).unwrap()).await.unwrap()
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

#[tokio::test]
async fn http2_reaches_a_replica_as_http1() {
    let (address, _) = router(list(&[echo_replica().await])).await;
    assert_eq!(text(send(address, true, "text/plain", "hello".into()).await).await, echoed());
}

#[tokio::test]
async fn a_grpc_stream_goes_both_ways_to_its_own_port_even_after_a_replica_drops_it() {
    let mut list = list(&[dying_replica().await.0, listen().await.1]);
    list.backends[1].grpc_port = Some(grpc_replica().await.port());
    let (address, _) = router(list).await;
    let (mut messages, outgoing) = mpsc::channel::<Result<Bytes, Infallible>>(1);
    messages.send(Ok("hello".into())).await.unwrap();
    let mut answers = send(address, true, "application/grpc+proto", Body::from_stream(outgoing)).await.into_body();
    assert_eq!(next_data(&mut answers).await, "hello");
    messages.send(Ok("again".into())).await.unwrap();
    assert_eq!(next_data(&mut answers).await, "again");
    drop(messages);
    assert_eq!(answers.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
}

#[tokio::test]
async fn an_answer_is_streamed_and_its_replica_is_in_use_until_it_ends() {
    let (mut events, stream) = mpsc::channel::<Result<Bytes, Infallible>>(1);
    let stream = Arc::new(std::sync::Mutex::new(Some(stream)));
    let routes = Router::new().fallback(async move || Body::from_stream(lock(&stream).take().unwrap()));
    let (address, pool) = router(list(&[replica(routes).await])).await;
    let mut answer = send(address, false, "text/plain", Body::empty()).await.into_body();
    events.send(Ok("first".into())).await.unwrap();
    assert_eq!(next_data(&mut answer).await, "first");
    pool.set(list(&[]));
    assert_eq!((pool.load().pods, pool.load().core_seconds), (vec!["pod-0".into()], None));
    drop(events);
    answer.collect().await.unwrap();
    assert!(pool.load().pods.is_empty() && pool.load().core_seconds.is_some());
}

#[tokio::test]
async fn a_request_goes_on_past_replicas_that_are_gone_dying_or_overloaded() {
    let overloaded = replica(Router::new().fallback(async || StatusCode::SERVICE_UNAVAILABLE)).await;
    let replicas = [listen().await.1, dying_replica().await.0, overloaded, echo_replica().await];
    assert_eq!(post(router(list(&replicas)).await.0).await, echoed());
    assert_eq!(post(router(list(&[overloaded])).await.0).await, (503, String::new()));
}

#[tokio::test]
async fn a_request_at_a_frozen_replica_is_answered_by_one_that_appears_later() {
    let (frozen, frozen_address) = listen().await;
    let target = Some(Span(Duration::from_millis(20)));
    let (address, pool) = router(Backends { target, ..list(&[frozen_address]) }).await;
    let stuck = tokio::spawn(post(address));
    let _connection = frozen.accept().await.unwrap();
    pool.set(Backends { target, ..list(&[echo_replica().await]) });
    assert_eq!(stuck.await.unwrap(), echoed());
}

#[tokio::test]
async fn retries_are_bounded_for_each_request_and_by_the_budget() {
    let (dying, attempts_made) = dying_replica().await;
    let (address, _) = router(list(&[dying])).await;
    assert_eq!((post(address).await.0, attempts_made.load(Relaxed)), (502, 3));
    for _ in 1..300 {
        assert_eq!(post(address).await.0, 502);
    }
    assert!(attempts_made.load(Relaxed) <= 300 + 60 + RetryBudget::RESERVE as usize);
}

#[tokio::test]
async fn a_request_is_held_and_reported_until_a_replica_appears() {
    let (address, pool) = router(list(&[])).await;
    assert_eq!(pool.load().requests_per_second, 0.0);
    let held = tokio::spawn(post(address));
    while pool.load().requests_per_second == 0.0 {
        tokio::task::yield_now().await;
    }
    pool.set(list(&[echo_replica().await]));
    assert_eq!(held.await.unwrap(), echoed());
}

#[tokio::test]
async fn the_hold_ends_in_each_protocols_own_words() {
    let closed = listen().await.1;
    for replicas in [vec![], vec![closed]] {
        let (address, _) = router(Backends { hold_for: Span(Duration::from_millis(10)), ..list(&replicas) }).await;
        assert_eq!(post(address).await, (503, r#"{"error":"no replica is available"}"#.into()));
        assert_eq!(send(address, true, "application/grpc", "hello".into()).await.headers()["grpc-status"], "14");
    }
}

#[tokio::test]
async fn an_oversized_request_is_refused_before_its_body_is_sent() {
    let (address, _) = router(list(&[echo_replica().await])).await;
    let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
    let head = format!("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", refusal::MAX_BODY_BYTES + 1);
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut status_line = [0; 12];
    stream.read_exact(&mut status_line).await.unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 413");
}
