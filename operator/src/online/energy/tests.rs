use gleaner_telemetry::reports::RouterLoad;

use super::*;
use crate::{
    online::{placement::Placer, pools, tests::ready},
    polls::Answers,
    workload::Defaults,
};

fn node(name: &str, product: &str, gpus: u32, metadata: &str) -> String {
    format!(
        "{{kind: Node, status: {{allocatable: {{nvidia.com/gpu: {gpus}}}}},
          metadata: {{name: {name}, labels: {{nvidia.com/gpu.product: {product}, nvidia.com/gpu.memory: '{gpus}0000'}}, {metadata}}}}}"
    )
}

fn service(gpu: &str) -> String {
    let gpus =
        [("hungry", "5ms", 400), ("lean", "5ms", 150), ("slow", "150ms", 30)].map(|(product, latency, watts)| {
            let point = format!("{{clockMHz: 900, requestsPerSecond: 200, latency: {latency}, watts: {watts}}}");
            format!("{{product: {product}, idleWatts: {}, points: [{point}]}}", watts / 5)
        });
    format!(
        "{{kind: ModelProfile, metadata: {{name: p, namespace: a}}, spec: {{gpus: [{}]}}}}\n---
         {{kind: OnlineInference, metadata: {{name: s, namespace: a}}, spec: {{slo: [{{target: 100ms}}], profile: p,
           gpu: {{server: Triton, template: {{spec: {{containers: [{{name: triton}}]}}}}, {gpu}}}}}}}",
        gpus.join(", ")
    )
}

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    created_on: Vec<String>,
    deleted_on: Vec<String>,
    woken: Vec<String>,
    message: String,
}

/// Returns the outcome after a minute at this rate. `replicas` names the nodes of the replicas that are ready already.
async fn outcome(documents: &[&str], replicas: &[&str], rate: Option<f64>) -> Outcome {
    let defaults = Defaults::example();
    let mut documents = [documents, &[&ready("r", "router")]].concat().join("\n---\n");
    let loads =
        Answers::new(rate.map(|rate| ("r", RouterLoad { gpu_requests_per_second: rate, ..Default::default() })));
    for (slot, node) in replicas.iter().enumerate() {
        let snapshot = Snapshot::from_yaml(&documents);
        let context = Context {
            snapshot: &snapshot,
            defaults: &defaults,
            service: &snapshot.all.services[0],
            revisions: &Default::default(),
            loads: None,
        };
        let name = context.revision(Role::Gpu).unwrap().pod(&context, slot, None, 1).name_any();
        let pod = ready(&name, "gpu").replace("nodeName: n", &format!("nodeName: {node}"));
        documents += &format!("\n---\n{}", pod.replace("gleaner.dev/surplus-cores", "nvidia.com/gpu"));
    }
    let mut snapshot = Snapshot::from_yaml(&documents);
    let mut planner = Planner::default();
    let mut outcome = Outcome::default();
    for _ in 0..3 {
        snapshot.advance(Duration::from_secs(30));
        let context = Context {
            snapshot: &snapshot,
            defaults: &defaults,
            service: &snapshot.all.services[0],
            revisions: &Default::default(),
            loads: Some(&loads),
        };
        let assignment = planner.assign(&snapshot, &[context]).await.remove(&Some("s".into())).unwrap();
        let actions = pools::actions(&context, 0, Some(&assignment), &mut Placer::default(), &mut vec![]);
        let node = |pod: &Pod| pods::intended_node(pod).unwrap_or("anywhere").to_owned();
        outcome = Outcome {
            created_on: actions.create.iter().map(|(_, pod)| node(pod)).collect(),
            deleted_on: actions.delete.into_iter().map(node).collect(),
            woken: planner.nodes_to_wake.iter().cloned().collect(),
            message: assignment.condition.message,
        };
    }
    outcome.created_on.sort();
    outcome
}

#[tokio::test]
async fn replicas_follow_the_rate_onto_the_best_type_that_meets_the_target() {
    let fleet = [service(""), node("h", "hungry", 2, ""), node("l", "lean", 2, ""), node("s", "slow", 2, "")];
    let fleet = fleet.each_ref().map(String::as_str);
    assert_eq!(outcome(&fleet, &[], None).await.created_on, ["l"]);
    let busy = outcome(&fleet, &["l"], Some(400.0)).await;
    assert_eq!(busy.created_on, ["h", "l"]);
    assert!(busy.message.starts_with("1 on hungry and 2 on lean, for the least power"), "{busy:?}");
    assert_eq!(outcome(&fleet, &["l", "l", "h"], Some(10.0)).await.deleted_on, ["h", "l"]);
}

#[tokio::test]
async fn with_no_word_from_the_routers_nothing_moves() {
    let fleet = [service(""), node("h", "hungry", 2, ""), node("l", "lean", 2, "")];
    let held = outcome(&fleet.each_ref().map(String::as_str), &["h", "h"], None).await;
    assert!(
        held.created_on.is_empty() && held.deleted_on.is_empty() && held.message.starts_with("2 on hungry, until"),
        "{held:?}"
    );
}

#[tokio::test]
async fn a_shortage_is_told_and_summons_a_node() {
    let short = outcome(&[&service(""), &node("l", "lean", 1, "")], &["l"], Some(460.0)).await;
    assert_eq!(short.message, "1 on lean, which is short by about 300 requests a second: no suitable GPU is left");
    assert_eq!(short.created_on, ["anywhere"]);
    let bounded = outcome(&[&service("maxReplicas: 1"), &node("l", "lean", 4, "")], &["l"], Some(460.0)).await;
    assert!(bounded.created_on.is_empty() && bounded.message.ends_with("allows no more"), "{bounded:?}");
}

#[tokio::test]
async fn gpu_memory_and_other_pods_gpus_are_respected() {
    let small = node("l", "lean", 1, "");
    let large = node("h", "hungry", 4, "");
    assert_eq!(outcome(&[&service("memory: 20Gi"), &small, &large], &[], None).await.created_on, ["h"]);
    let trainer = "{kind: Pod, metadata: {name: t}, spec: {nodeName: l, containers: [{name: c, resources: {limits: {nvidia.com/gpu: 1}}}]}}";
    assert_eq!(outcome(&[&service(""), &small, &large, trainer], &[], None).await.created_on, ["h"]);
}

#[tokio::test]
async fn scattered_replicas_are_gathered_successor_first() {
    let fleet = [service("minReplicas: 3"), node("a", "lean", 4, ""), node("b", "lean", 4, "")];
    let gathering = outcome(&fleet.each_ref().map(String::as_str), &["a", "b", "b"], Some(1.0)).await;
    assert_eq!((gathering.created_on, gathering.deleted_on), (vec!["b".into()], vec![]));
}

#[tokio::test]
async fn a_sleeping_node_is_woken_and_one_that_failed_is_passed_over() {
    let sleeping = |name, phase: &str| {
        let node = node(
            name,
            "lean",
            0,
            &format!(r#"annotations: {{gleaner.dev/power: '{{"phase": "{phase}", "gpus": 2}}'}}"#),
        );
        node.replacen(
            "status:",
            "spec: {taints: [{key: node.kubernetes.io/unreachable, effect: NoSchedule}]}, status:",
            1,
        )
    };
    let waking =
        outcome(&[&service(""), &sleeping("a", "Failed"), &sleeping("b", "Off"), &sleeping("c", "Off")], &[], None)
            .await;
    assert_eq!((waking.created_on, waking.woken), (vec![], vec!["b".into()]));
}
