//! Memory, idle connections and shutdown.

use super::*;

const IMPATIENT: Limits = Limits { memory_bytes: memory::BUDGET_BYTES, idle_timeout: Duration::from_millis(300) };
/// This leaves a mebibyte beyond the reserve for new connections.
const SMALL: Limits = Limits { memory_bytes: 17 << 20, idle_timeout: LONG };
const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n";

fn router_with(limits: Limits, replica: SocketAddr) -> (SocketAddr, Arc<Pool>) {
    router_of(&Component::default(), limits, on_gpus(&[replica]), std::future::pending()).0
}

async fn endless_replica() -> SocketAddr {
    let endless = || futures::stream::repeat(Ok::<_, Infallible>(Bytes::from_static(&[0; 1 << 16])));
    replica(Router::new().fallback(async move || Body::from_stream(endless()))).await
}

async fn connect(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream
}

async fn status(stream: &mut TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).await.unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

#[tokio::test]
async fn clients_that_do_not_read_are_charged_until_they_leave() {
    let (address, pool) = router_with(SMALL, endless_replica().await);
    let mut readers = Vec::new();
    let mut statuses = Vec::new();
    for _ in 0..600 {
        let mut stream = connect(address, GET).await;
        statuses.push(status(&mut stream).await);
        readers.push(stream);
    }
    // More are refused than the reserve has room for, so this also shows that their connections are closed.
    assert_eq!(statuses, [vec!["200"; 7], vec!["503"; 593]].concat());
    drop(readers);
    until(|| pool.load().gpu_in_flight == 0.0).await;
    assert_eq!(status(&mut connect(address, GET).await).await, "200");
}

#[tokio::test]
async fn an_upload_that_does_not_fit_is_read_to_its_end_and_refused_and_leaves_room() {
    let (address, _) = router_with(SMALL, echo_replica().await);
    let head = format!("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", 16 << 20);
    assert_eq!(status(&mut connect(address, &[head.into_bytes(), vec![0; 16 << 20]].concat()).await).await, "503");
    let body = "0123456789".repeat(70_000);
    assert!(text(send(address, false, "text/plain", body.clone().into()).await).await.1.ends_with(&body));
}

#[tokio::test]
async fn connections_are_closed_when_idle_half_begun_or_unread() {
    let (address, _) = router_with(IMPATIENT, echo_replica().await);
    for bytes in [&b""[..], &GET[..20], GET, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
        connect(address, bytes).await.read_to_end(&mut Vec::new()).await.unwrap();
    }
    let (address, pool) = router_with(IMPATIENT, endless_replica().await);
    let mut unread = connect(address, GET).await;
    assert_eq!(status(&mut unread).await, "200");
    until(|| pool.load().gpu_in_flight == 0.0).await;
}

#[tokio::test]
async fn neither_a_silent_replica_nor_shutdown_cuts_a_stream() {
    let mut script = Script::start().await;
    let (stop, stopping) = futures::channel::oneshot::channel::<()>();
    let list = on_gpus(&[script.address]);
    let ((address, _), serving) = router_of(&Component::default(), IMPATIENT, list, stopping.map(drop));
    let (answer, frames) = tokio::join!(send(address, false, "text/plain", Body::empty()), script.stream("text/plain"));
    let _half_begun = connect(address, &GET[..20]).await;
    drop(stop);
    sleep(IMPATIENT.idle_timeout * 2).await;
    assert!(!serving.is_finished());
    frames.unbounded_send(Ok("whole".into())).unwrap();
    drop(frames);
    assert_eq!(text(answer).await.1, "whole");
    serving.await.unwrap();
}
