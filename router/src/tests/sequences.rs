//! Triton's sequences and streams of inferences.

use std::collections::HashSet;

use super::*;
use crate::inspect::tests::inference;

pub const STREAM: &str = "/inference.GRPCInferenceService/ModelStreamInfer";
const UNARY: &str = "/inference.GRPCInferenceService/ModelInfer";

async fn step(router: SocketAddr, id: u8, flag: &str) -> (u16, String) {
    let body = json!({"inputs": [], "parameters": {"sequence_id": id, flag: true}});
    text(post_json(router, "/v2/models/m/infer", body).await).await
}

#[tokio::test]
async fn a_sequence_reaches_one_replica_through_either_router_and_protocol() {
    let list = on_gpus(&numbered_replicas(3).await);
    let mut homes = HashSet::new();
    for id in 1..20 {
        let home = step(router(list.clone()).await.0, id, "sequence_start").await;
        for path in [UNARY, STREAM] {
            let address = router(list.clone()).await.0;
            assert_eq!(text(send_to(address, path, true, "application/grpc", inference(id).into()).await).await, home);
        }
        homes.insert(home);
    }
    assert_eq!(homes.len(), 3);
}

#[tokio::test]
async fn a_sequence_stays_at_a_replica_that_leaves_the_list_and_keeps_it_in_use_until_it_ends() {
    let all = on_gpus(&numbered_replicas(2).await);
    let only = |index: usize| Backends { backends: vec![all.backends[index].clone()], ..all.clone() };
    let (address, pool) = router(only(0)).await;
    assert_eq!(step(address, 7, "sequence_start").await.1, "0");
    pool.set(only(1));
    assert_eq!([step(address, 7, "other").await.1, step(address, 8, "sequence_start").await.1], ["0", "1"]);
    assert_eq!(pool.load().pods, ["pod-1", "pod-0"]);
    assert_eq!(step(address, 7, "sequence_end").await.1, "0");
    assert_eq!(pool.load().pods, ["pod-1"]);
}

#[tokio::test]
async fn a_sequence_is_never_tried_at_another_replica() {
    let overloaded = replica(Router::new().fallback(async || StatusCode::SERVICE_UNAVAILABLE)).await;
    let gone = listen().await.1;
    for (failing, status) in [(overloaded, 503), (gone, 502)] {
        let (address, _) = router(on_gpus(&[failing, numbered_replicas(1).await[0]])).await;
        let mut statuses = HashSet::new();
        for id in 1..12 {
            let first = step(address, id, "other").await.0;
            assert_eq!(step(address, id, "other").await.0, first);
            statuses.insert(first);
        }
        assert_eq!(statuses, [200, status].into());
    }
}

#[tokio::test]
async fn each_inference_of_a_stream_is_load_and_the_streams_length_is_no_latency() {
    let component = Component::default();
    let list = Backends { target: Some(Span(Duration::from_nanos(1))), ..on_gpus(&[grpc_replica().await]) };
    let ((address, pool), _) = router_of(&component, Limits::default(), list, std::future::pending());
    let (messages, outgoing) = mpsc::unbounded::<Result<Vec<u8>, Infallible>>();
    messages.unbounded_send(Ok(inference(0).repeat(3))).unwrap();
    let answer = send_to(address, STREAM, true, "application/grpc", Body::from_stream(outgoing)).await;
    (0..5).for_each(|_| messages.unbounded_send(Ok(inference(0))).unwrap());
    drop(messages);
    assert_eq!(answer.collect().await.unwrap().to_bytes(), inference(0).repeat(8));
    // A rate covers between five and six seconds.
    let load = pool.load();
    assert!((8.0 / 6.0..=8.0 / 5.0).contains(&load.gpu_requests_per_second) && load.requests_per_second == 0.0);
    assert_eq!(metric(&component, "late_requests_total").await, 0.0);
}

#[tokio::test]
async fn a_replica_whose_entry_changes_is_still_the_same_replica() {
    let mut replicas = list(&numbered_replicas(1).await);
    let (address, pool) = router(replicas.clone()).await;
    assert_eq!(step(address, 7, "sequence_start").await.1, "0");
    let entry = replicas.backends[0].clone();
    replicas.backends[0] = Backend { cores: Some(2), is_lent: false, tier: 1, most_in_flight: Some(4), ..entry };
    pool.set(replicas);
    // A replica that had been replaced would stay in use for its sequence, and be named twice.
    assert_eq!(pool.load().pods, ["pod-0"]);
}
