//! Streams of tokens are timed, and conversations stay where their prefixes are.

use std::collections::HashSet;

use super::*;

const CHAT: &str = "/v1/chat/completions";
/// Every wait of this length misses the tight targets.
const PAUSE: Duration = Duration::from_millis(30);

fn with_objectives(list: Backends) -> Backends {
    let objectives = json!([
        {"metric": "TimeToFirstToken", "target": "10ms"},
        {"metric": "TimeToFirstToken", "target": "10m"},
        {"metric": "InterTokenLatency", "target": "10ms"},
        {"metric": "Latency", "target": "10m"},
    ]);
    Backends { objectives: serde_json::from_value(objectives).unwrap(), ..list }
}

/// Returns each objective's timed and late counts. `requests` is the number that GPUs took, which gives the scale.
fn lateness(pool: &Pool, requests: f64) -> Vec<[f64; 2]> {
    let load = pool.load();
    assert!(load.makes_sense());
    let count = |rate: f64| (requests * rate / load.gpu_requests_per_second).round();
    load.gpu_lateness.iter().map(|it| [count(it.timed_per_second), count(it.late_per_second)]).collect()
}

#[tokio::test]
async fn first_tokens_and_gaps_are_judged_against_each_objective() {
    let streams = [(CHAT, "text/event-stream", &b"data: {}\n\n"[..]), (sequences::STREAM, "application/grpc", &[0; 5])];
    for (path, kind, token) in streams {
        let component = Component::default();
        let mut script = Script::start().await;
        let list = with_objectives(on_gpus(&[script.address]));
        let ((address, pool), _) = router_of(&component, Limits::default(), list, std::future::pending());
        let request = match path {
            CHAT => post_json(address, path, json!({"stream": true})).boxed(),
            _ => send_to(address, path, true, kind, token.into()).boxed(),
        };
        let (mut answer, frames) = tokio::join!(request, script.stream(kind));
        for _ in 0..4 {
            sleep(PAUSE).await;
            frames.unbounded_send(Ok(token.into())).unwrap();
            assert_eq!(next_data(answer.body_mut()).await, token);
        }
        assert_eq!(pool.load().gpu_in_flight, 1.0);
        drop(frames);
        answer.collect().await.unwrap();
        until(|| pool.load().gpu_in_flight == 0.0).await;
        assert_eq!(lateness(&pool, 1.0), [[1.0, 1.0], [1.0, 0.0], [3.0, 3.0], [1.0, 0.0]], "{path}");
        for (series, count) in [
            ("time_to_first_token_seconds_count", 1.0),
            ("late_first_tokens_total", 1.0),
            ("inter_token_latency_seconds_count", 3.0),
            ("late_token_gaps_total", 3.0),
            ("late_requests_total", 1.0),
        ] {
            assert_eq!(metric(&component, series).await, count, "{path}: {series}");
        }
    }
}

#[tokio::test]
async fn a_client_that_gives_up_on_a_late_first_token_counts_it_as_late() {
    let mut script = Script::start().await;
    let (address, pool) = router(with_objectives(on_gpus(&[script.address]))).await;
    let (answer, _frames) =
        tokio::join!(post_json(address, CHAT, json!({"stream": true})), script.stream("text/event-stream"));
    sleep(PAUSE).await;
    drop(answer);
    until(|| pool.load().gpu_in_flight == 0.0).await;
    assert_eq!(lateness(&pool, 1.0), [[1.0, 1.0], [0.0; 2], [0.0; 2], [0.0; 2]]);
}

#[tokio::test]
async fn an_answer_that_is_not_streamed_has_no_first_token() {
    let (address, pool) = router(with_objectives(on_gpus(&numbered_replicas(1).await))).await;
    text(post_json(address, CHAT, json!({"messages": []})).await).await;
    assert_eq!(lateness(&pool, 1.0), [[0.0; 2], [0.0; 2], [0.0; 2], [1.0, 0.0]]);
}

#[tokio::test]
async fn each_turn_of_a_chat_reaches_one_replica_through_either_router() {
    let mut list = on_gpus(&numbered_replicas(4).await);
    list.backends[3].tier = 2;
    let reversed = Backends { backends: list.backends.iter().rev().cloned().collect(), ..list.clone() };
    let routers = [router(list).await.0, router(reversed).await.0];
    let mut homes = HashSet::new();
    for chat in 0..20 {
        // The system prompt is longer than one block of a kept body.
        let mut messages = vec![json!({"role": "system", "content": "Be brief. ".repeat(2000)})];
        let mut replicas = HashSet::new();
        for turn in 0..3 {
            messages.push(json!({"role": "user", "content": format!("Question {turn} of chat {chat}")}));
            replicas.insert(text(post_json(routers[turn % 2], CHAT, json!({"messages": messages})).await).await.1);
            messages.push(json!({"role": "assistant", "content": "An answer."}));
        }
        assert_eq!(replicas.len(), 1, "{chat}");
        homes.extend(replicas);
    }
    assert_eq!(homes, ["0", "1", "2"].map(String::from).into());
}
