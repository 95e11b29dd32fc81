//! Requests pass through whole, and go on past replicas that fail them.

use super::*;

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
async fn a_request_at_a_replica_that_lost_its_cores_is_answered_by_one_that_appears_later() {
    let (frozen, frozen_address) = listen().await;
    let target = Some(Span(Duration::from_millis(20)));
    let (address, pool) = router(Backends { target, ..list(&[frozen_address]) }).await;
    let stuck = tokio::spawn(post(address));
    let _connection = frozen.accept().await.unwrap();
    let mut list = Backends { target, displaced: vec!["pod-0".into()], ..list(&[echo_replica().await]) };
    list.backends[0].pod = "successor".into();
    pool.set(list);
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
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head = format!("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", refusal::MAX_BODY_BYTES + 1);
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut status_line = [0; 12];
    stream.read_exact(&mut status_line).await.unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 413");
}

#[tokio::test]
async fn a_long_request_at_a_healthy_replica_is_run_once_even_while_that_drains() {
    for (is_grpc, list) in [(false, list as fn(&[SocketAddr]) -> Backends), (false, on_gpus), (true, list)] {
        let mut slow = Script::start().await;
        let mut other = Script::start().await;
        let list = Backends { target: Some(Span(Duration::from_millis(10))), ..list(&[slow.address, other.address]) };
        let (address, pool) = router(list.clone()).await;
        let kind = if is_grpc { "application/grpc" } else { "text/plain" };
        let request = tokio::spawn(send(address, is_grpc, kind, "hello".into()));
        let (_, answer) = slow.requests.next().await.unwrap();
        sleep(Duration::from_millis(100)).await;
        pool.set(Backends { backends: list.backends[1..].into(), ..list });
        sleep(Duration::from_millis(100)).await;
        answer.send(Response::new("done".into())).unwrap();
        assert_eq!(text(request.await.unwrap()).await.1, "done");
        assert!(other.requests.next().now_or_never().is_none());
    }
}

#[tokio::test]
async fn a_request_goes_on_past_a_replica_that_answers_429() {
    let overloaded = replica(Router::new().fallback(async || StatusCode::TOO_MANY_REQUESTS)).await;
    assert_eq!(post(router(list(&[overloaded, echo_replica().await])).await.0).await, echoed());
}

#[tokio::test]
async fn a_request_is_counted_once_however_often_its_gpu_refuses_to_connect() {
    let list = Backends { hold_for: Span(Duration::from_millis(300)), ..on_gpus(&[listen().await.1]) };
    let (address, pool) = router(list).await;
    assert_eq!(post(address).await.0, 503);
    let load = pool.load();
    assert!(load.gpu_requests_per_second > 0.0 && load.gpu_requests_per_second <= 1.0 / 5.0, "{load:?}");
    assert_eq!((load.requests_per_second, load.gpu_in_flight), (0.0, 0.0));
}

#[tokio::test]
async fn health_checks_and_metadata_are_not_load_and_only_metadata_wakes_a_service() {
    let (address, pool) = router(list(&[])).await;
    assert_eq!(get_text(address, "/v2/health/ready").await.0, 503);
    assert_eq!(pool.load().requests_per_second, 0.0);
    let held = tokio::spawn(get_text(address, "/v1/models"));
    until(|| pool.load().requests_per_second > 0.0).await;
    pool.set(list(&[listen().await.1, echo_replica().await]));
    assert_eq!([held.await.unwrap().0, get_text(address, "/health").await.0], [201; 2]);
    assert_eq!((pool.load().requests_per_second, pool.load().core_seconds), (0.0, None));
}

#[tokio::test]
async fn an_answer_that_is_cut_short_counts_as_a_late_502() {
    let component = Component::default();
    let mut script = Script::start().await;
    let ((address, _), _) = router_of(&component, Limits::default(), list(&[script.address]), std::future::pending());
    let (answer, frames) = tokio::join!(send(address, false, "text/plain", Body::empty()), script.stream("text/plain"));
    frames.unbounded_send(Err(std::io::ErrorKind::Other.into())).unwrap();
    assert!(answer.collect().await.is_err());
    assert_eq!(metric(&component, r#"request_duration_seconds_count{code="502"}"#).await, 1.0);
    assert_eq!(metric(&component, "late_requests_total").await, 1.0);
}

#[tokio::test]
async fn only_answers_from_lent_cores_are_counted_as_theirs() {
    let component = Component::default();
    let mut replicas = list(&[replica(axum::Router::new().fallback(async || "ok")).await]);
    let ((address, pool), _) = router_of(&component, Limits::default(), replicas.clone(), std::future::pending());
    for (is_lent, path, total) in [(true, "/v1/x", 1.0), (true, "/health", 1.0), (false, "/v1/x", 1.0)] {
        replicas.backends[0].is_lent = is_lent;
        pool.set(replicas.clone());
        assert_eq!(get_text(address, path).await.0, 200);
        assert_eq!(metric(&component, "lent_core_answers_total").await, total);
    }
}
