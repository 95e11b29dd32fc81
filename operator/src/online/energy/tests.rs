use gleaner_telemetry::reports::{Lateness, RouterLoad};

use super::*;
use crate::{
    cluster::gpu_tests::{CLASSES, slice},
    online::{placement::Placer, pools, tests::ready},
    polls::Answers,
    workload::Defaults,
};

const CRASH_LOOP: &str =
    "containerStatuses: [{name: c, restartCount: 3, state: {waiting: {reason: CrashLoopBackOff}}}]";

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
    let mut planner = Planner::default();
    let mut outcome = Outcome::default();
    for seconds in [30, 60, 90] {
        outcome = pass(&mut planner, documents, replicas, rate, Duration::from_secs(seconds)).await;
    }
    outcome
}

/// Returns the outcome of one pass. A replica whose node is followed by `!` crash-loops.
async fn pass(
    planner: &mut Planner,
    documents: &[&str],
    replicas: &[&str],
    rate: Option<f64>,
    at: Duration,
) -> Outcome {
    let defaults = &Defaults::example();
    let mut documents = [documents, &[&ready("r", "router")]].concat().join("\n---\n");
    let loads =
        Answers::new(rate.map(|rate| ("r", RouterLoad { gpu_requests_per_second: rate, ..Default::default() })));
    for (slot, node) in replicas.iter().enumerate() {
        let snapshot = &Snapshot::from_yaml(&documents);
        let service = &snapshot.all.services[0];
        let context = Context { snapshot, defaults, service, revisions: &Default::default(), loads: None };
        let name = context.revision(Role::Gpu).unwrap().pod(&context, slot, None, 1).name_any();
        let mut pod = ready(&name, "gpu").replace("nodeName: n", &format!("nodeName: {}", node.trim_end_matches('!')));
        if node.ends_with('!') {
            pod = pod.replace("'True'", "'False'").replacen("status: {", &format!("status: {{{CRASH_LOOP}, "), 1);
        }
        documents += &format!("\n---\n{}", pod.replace("gleaner.dev/surplus-cores", "nvidia.com/gpu"));
    }
    let mut snapshot = Snapshot::from_yaml(&documents);
    snapshot.advance(at);
    let service = &snapshot.all.services[0];
    let context =
        Context { snapshot: &snapshot, defaults, service, revisions: &Default::default(), loads: Some(&loads) };
    let assignment = planner.assign(&snapshot, &[context]).await.remove(&Some("s".into())).unwrap();
    let actions = pools::actions(&context, 0, Some(&assignment), &mut Placer::default(), &mut vec![]);
    let node = |pod: &Pod| pods::intended_node(pod).unwrap_or("anywhere").to_owned();
    let mut created_on: Vec<_> = actions.create.iter().map(|(_, pod)| node(pod)).collect();
    created_on.sort();
    Outcome {
        created_on,
        deleted_on: actions.delete.into_iter().map(node).collect(),
        woken: planner.nodes_to_wake.iter().cloned().collect(),
        message: assignment.condition.message,
    }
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
    assert_eq!(short.message, "1 on lean, which is too few for the load: no suitable GPU is left");
    assert_eq!(short.created_on, ["anywhere"]);
    let bounded = outcome(&[&service("maxReplicas: 1"), &node("l", "lean", 4, "")], &["l"], Some(460.0)).await;
    assert!(bounded.created_on.is_empty() && bounded.message.ends_with("allows no more"), "{bounded:?}");
}

#[tokio::test]
async fn no_replica_starts_outside_the_node_selector_in_any_mode() {
    for mode in ["Enforce", "Observe", "Disabled"] {
        let selector = "{matchLabels: {nvidia.com/gpu.product: hungry}}";
        let config = format!(
            "{{kind: GleanerConfig, metadata: {{name: default}}, spec: {{mode: {mode}, nodeSelector: {selector}}}}}"
        );
        let fleet = [config, service("minReplicas: 2"), node("h", "hungry", 1, ""), node("l", "lean", 4, "")];
        let short = outcome(&fleet.each_ref().map(String::as_str), &[], None).await;
        assert_eq!(short.created_on, ["anywhere", "h"], "{mode}");
        assert!(short.message.ends_with("nodeSelector leaves out nodes that have free GPUs"), "{short:?}");
    }
}

/// Returns the rules for the pending pod of the service `s`, in words.
async fn scale_up_rules(documents: &[String]) -> String {
    let snapshot = &Snapshot::from_yaml(&documents.join("\n---\n"));
    let (defaults, revisions) = (&Defaults::example(), [Default::default(), Default::default()]);
    let services = snapshot.all.services.iter().zip(&revisions);
    let contexts = services.map(|(service, revisions)| Context { snapshot, defaults, service, revisions, loads: None });
    let mut planner = Planner::default();
    planner.budget.readings = Some(std::sync::Arc::new(Answers::new([("agent", Vec::new())])));
    let mut assignments = planner.assign(snapshot, &Vec::from_iter(contexts)).await;
    let Some(rules) = assignments.remove(&Some("s".into())).unwrap().scale_up else { return "no pod".into() };
    let rules = rules.into_iter().map(|it| format!("{} {} {}", it.key, it.operator, it.values.unwrap().join(",")));
    Vec::from_iter(rules).join("; ")
}

#[tokio::test]
async fn a_power_limit_that_cuts_one_service_stops_scale_up_only_where_it_applies() {
    let only_on = |product: &str, gpu: &str| {
        let selector = format!("nodeSelector: {{nvidia.com/gpu.product: {product}}}, containers:");
        service(gpu).replace("containers:", &selector)
    };
    let in_rack = |name: &str, product: &str, rack: &str| {
        node(name, product, 1, "").replace("labels: {", &format!("labels: {{pool: gpus, rack: {rack}, "))
    };
    let under = |budget: &str| {
        let spec = format!("energy: {{hostWatts: 0}}, powerBudget: {{{budget}}}");
        [
            format!("{{kind: GleanerConfig, metadata: {{name: default}}, spec: {{{spec}}}}}"),
            only_on("lean", "minReplicas: 2"),
            only_on("hungry", "").split_once("---").unwrap().1.replace("name: s,", "name: t,"),
            in_rack("h", "hungry", "east"),
            in_rack("l", "lean", "west"),
        ]
    };
    let full = |rack: &str| {
        under(&format!("groups: [{{name: g, watts: 1, nodeSelector: {{matchLabels: {{pool: gpus, rack: {rack}}}}}}}]"))
    };
    assert_eq!(scale_up_rules(&full("east")).await, "rack NotIn east");
    assert_eq!(scale_up_rules(&full("west")).await, "no pod");
    assert_eq!(scale_up_rules(&under("watts: 300")).await, "no pod");
}

#[tokio::test]
async fn a_pending_pod_keeps_off_slow_types_and_awaited_gpus_and_names_no_host_to_karpenter() {
    let instance = |name: &str, product: &str, more: &str| {
        let labels = format!("kubernetes.io/hostname: {name}, node.kubernetes.io/instance-type: {name}-type, {more}");
        node(name, product, 1, "").replace("labels: {", &format!("labels: {{{labels}"))
    };
    let with_slow = [service("minReplicas: 2"), instance("l", "lean", ""), instance("w", "slow", "")];
    assert_eq!(scale_up_rules(&with_slow).await, "node.kubernetes.io/instance-type NotIn w-type");

    let rival = service("").split_once("---").unwrap().1.replace("name: s,", "name: t,");
    let rival = rival.replace("profile: p,", "profile: p, priority: 9,");
    let contested = |labels| [service(""), rival.clone(), instance("l", "lean", labels)];
    assert_eq!(scale_up_rules(&contested("")).await, "kubernetes.io/hostname NotIn l");
    assert_eq!(
        scale_up_rules(&contested("karpenter.sh/nodepool: gpus, ")).await,
        "node.kubernetes.io/instance-type NotIn l-type"
    );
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
async fn a_card_has_the_memory_that_it_is_sold_with() {
    let card = node("l", "lean", 1, "").replace("10000", "39538");
    for (memory, created_on) in [("38Gi", "l"), ("40Gi", "l"), ("39Gi", "anywhere"), ("48Gi", "anywhere")] {
        let outcome = outcome(&[&service(&format!("memory: {memory}")), &card], &[], None).await;
        assert_eq!(outcome.created_on, [created_on], "{memory}");
    }
}

#[tokio::test]
async fn each_replica_gets_a_time_sliced_card_to_itself() {
    let shared = node("l", "lean-SHARED, nvidia.com/gpu.replicas: '4'", 8, "");
    let outcome = outcome(&[&service("minReplicas: 3"), &shared], &[], None).await;
    assert_eq!(outcome.created_on, ["anywhere", "l", "l"]);
}

#[tokio::test]
async fn a_template_that_asks_for_slices_goes_where_they_are() {
    let asking = "{name: triton, resources: {limits: {nvidia.com/mig-1g.5gb: 1}}}";
    let service = service("minReplicas: 2").replace("{name: triton}", asking);
    let mixed = node("h", "hungry", 1, "").replace("nvidia.com/gpu: 1", "nvidia.com/gpu: 1, nvidia.com/mig-1g.5gb: 7");
    assert_eq!(outcome(&[&service, &mixed, &node("l", "lean", 4, "")], &[], None).await.created_on, ["h", "h"]);
}

/// Returns a node whose GPUs only a ResourceSlice describes.
fn dra_node(name: &str, product: &str, gpus: u32) -> String {
    format!("{{kind: Node, metadata: {{name: {name}}}}}\n---\n{}", slice(name, product, gpus))
}

fn claiming_service(gpu: &str) -> String {
    service(gpu).replace("containers:", "resourceClaims: [{name: g, resourceClaimTemplateName: gpu}], containers:")
}

#[tokio::test]
async fn claims_are_planned_on_the_best_type_that_dra_has_free() {
    let trainer = "{kind: Pod, metadata: {name: t, namespace: a},
                    spec: {nodeName: l, resourceClaims: [{name: g, resourceClaimTemplateName: gpu}]}}";
    let fleet = [dra_node("h", "hungry", 4), dra_node("l", "lean", 2), node("plugin", "lean", 4, "")].join("\n---\n");
    let claimed = outcome(&[CLASSES, &claiming_service("minReplicas: 2"), &fleet, trainer], &[], Some(1.0)).await;
    assert_eq!(claimed.created_on, ["h", "l"]);
}

#[tokio::test]
async fn a_template_with_no_claim_uses_dra_only_if_a_class_stands_for_the_resource() {
    let extended = CLASSES.replacen("spec: {selectors", "spec: {extendedResourceName: nvidia.com/gpu, selectors", 1);
    for (classes, created_on) in [(CLASSES, "anywhere"), (&extended, "l")] {
        assert_eq!(
            outcome(&[classes, &service(""), &dra_node("l", "lean", 1)], &[], None).await.created_on,
            [created_on]
        );
    }
}

#[tokio::test]
async fn a_type_that_a_claims_selector_refuses_is_passed_over() {
    let fleet = [CLASSES, &claiming_service(""), &dra_node("h", "hungry", 1), &dra_node("l", "lean", 1)];
    let snapshot = &Snapshot::from_yaml(&fleet.join("\n---\n"));
    let service = &snapshot.all.services[0];
    let context =
        Context { snapshot, defaults: &Defaults::example(), service, revisions: &Default::default(), loads: None };
    let mut refused = serde_json::json!(context.revision(Role::Gpu).unwrap().pod(&context, 0, Some("l"), 1));
    refused["status"] = serde_json::json!({"conditions": [{
        "type": "PodScheduled", "status": "False", "lastTransitionTime": "2030-01-01T00:10:00Z",
        "message": "0/2 nodes are available: 1 cannot allocate all claims, 1 node(s) didn't satisfy plugin(s) [NodeAffinity].",
    }]});
    let mut planner = Planner::default();
    let refused = refused.to_string();
    pass(&mut planner, &[&fleet[..], &[&refused]].concat(), &[], None, Duration::from_secs(30)).await;
    assert_eq!(pass(&mut planner, &fleet, &[], None, Duration::from_secs(32)).await.created_on, ["h"]);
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

/// Returns the nodes on which each pass creates (+) and deletes (-) replicas. A pass has its minute and its replicas.
async fn history(fleet: &[String], rate: f64, passes: &[(u64, &[&str])]) -> (Vec<String>, String) {
    let fleet: Vec<_> = fleet.iter().map(String::as_str).collect();
    let (mut planner, mut changes, mut message) = (Planner::default(), Vec::new(), String::new());
    for (minute, replicas) in passes {
        let outcome = pass(&mut planner, &fleet, replicas, Some(rate), Duration::from_mins(*minute)).await;
        let created = outcome.created_on.iter().map(|node| format!("+{node}"));
        changes.push(created.chain(outcome.deleted_on.iter().map(|node| format!("-{node}"))).collect());
        message = outcome.message;
    }
    (changes, message)
}

#[tokio::test]
async fn a_type_on_which_replicas_crash_is_left_for_another_and_tried_ever_more_rarely() {
    let fleet = [service(""), node("h", "hungry", 2, ""), node("l", "lean", 2, ""), node("l2", "lean", 2, "")];
    let passes: [(u64, &[&str]); 8] = [
        (1, &["l!"]),
        (2, &[]),
        (10, &["h"]),
        (12, &["h"]),
        (14, &["h", "l!"]),
        (33, &["h"]),
        (35, &["h"]),
        (36, &["h", "l!"]),
    ];
    let (changes, message) = history(&fleet, 100.0, &passes).await;
    assert_eq!(changes, ["+h-l", "+h", "", "+l", "-l", "", "+l", "-l"]);
    assert!(message.starts_with("1 on hungry") && message.ends_with("could not start on lean"), "{message}");
}

#[tokio::test]
async fn a_rollback_is_not_kept_from_where_the_broken_revision_crashed() {
    let nodes = [node("h", "hungry", 2, ""), node("l", "lean", 2, "")].join("\n---\n");
    let broken = service("").replace("{name: triton}", "{name: triton, image: broken}");
    let mut planner = Planner::default();
    let crashed = pass(&mut planner, &[&broken, &nodes], &["l!"], Some(100.0), Duration::from_mins(1)).await;
    let rolled_back = pass(&mut planner, &[&service(""), &nodes], &[], Some(100.0), Duration::from_mins(2)).await;
    assert!(crashed.message.contains("could not start") && !rolled_back.message.contains("could not start"));
}

#[tokio::test]
async fn only_the_node_is_avoided_if_its_type_works_elsewhere() {
    let fleet =
        [service("minReplicas: 3"), node("a", "lean", 2, ""), node("b", "lean", 2, ""), node("c", "lean", 2, "")];
    let (changes, message) = history(&fleet, 1.0, &[(1, &["a", "a!", "c"]), (2, &["a", "c"])]).await;
    assert_eq!(changes[1], "+c");
    assert!(message.ends_with("could not start on a"), "{message}");
}

#[tokio::test]
async fn a_template_that_fails_everywhere_keeps_trying_and_summons_no_node() {
    let fleet = [service("minReplicas: 2"), node("h", "hungry", 1, ""), node("l", "lean", 1, "")];
    let (changes, _) = history(&fleet, 1.0, &[(1, &["l!"]), (2, &["h!"]), (3, &[]), (4, &["l!"]), (5, &[])]).await;
    assert_eq!([&changes[2], &changes[4]], ["+l", "+h"]);
}

#[test]
fn a_replica_cannot_start_if_it_keeps_failing_now() {
    let cannot_start = |status: &str| {
        let pod = ready("p", "gpu").replace("'True'", "'False'");
        let pod = pod.replacen("status: {", &format!("status: {{containerStatuses: [{{name: c, {status}}}], "), 1);
        let mut snapshot = Snapshot::from_yaml(&[service(""), pod].join("\n---\n"));
        snapshot.advance(Duration::from_mins(30));
        let (service, defaults) = (&snapshot.all.services[0], &Defaults::example());
        let context = Context { snapshot: &snapshot, defaults, service, revisions: &Default::default(), loads: None };
        context.replicas().any(|pod| context.cannot_start(pod))
    };
    let ran_from =
        |minute| format!("lastState: {{terminated: {{exitCode: 1, startedAt: '2030-01-01T00:{minute}:00Z'}}}}");
    assert!(cannot_start(&format!("restartCount: 3, {}", ran_from("11"))));
    assert!(!cannot_start(&format!("restartCount: 2, {}", ran_from("11"))));
    assert!(!cannot_start(&format!("restartCount: 9, {}", ran_from("09"))));
    assert!(cannot_start("state: {waiting: {reason: ImagePullBackOff}}"));
    assert!(!cannot_start("state: {waiting: {reason: ContainerCreating}}"));
}

#[tokio::test]
async fn token_targets_are_planned_by_the_load_at_which_they_hold() {
    // A prompt takes a tenth of a second.
    let service = |first_token: &str| {
        let steps = "{clockMHz: 1400, decode: 10ms, perSequence: 0.01ms, fullStep: 50ms, promptTokensPerSecond: 10000, watts: 300}";
        format!(
            "{{kind: ModelProfile, metadata: {{name: p, namespace: a}}, spec: {{gpus: [{{product: lean, idleWatts: 50,
               tokens: {{prompts: [{{tokens: 1000}}], outputs: [{{tokens: 100}}], maxSequences: 256, steps: [{steps}]}}}}]}}}}\n---
             {{kind: OnlineInference, metadata: {{name: s, namespace: a}}, spec: {{profile: p,
               slo: [{{metric: TimeToFirstToken, target: {first_token}}}],
               gpu: {{server: VLLM, template: {{spec: {{containers: [{{name: vllm}}]}}}}}}}}}}"
        )
    };
    let replicas = async |first_token| {
        outcome(&[&service(first_token), &node("n", "lean", 8, "")], &[], Some(9.0)).await.created_on.len()
    };
    let (loose, tight) = (replicas("10s").await, replicas("330ms").await);
    assert!(loose == 2 && tight >= 4, "{loose} and {tight}");
}

#[tokio::test]
async fn a_service_that_stays_late_has_its_clocks_released_and_then_gets_a_replica() {
    let service = service("").replace("spec: {slo", "status: {activeGpuReplicas: 1}, spec: {slo");
    let mut snapshot = Snapshot::from_yaml(&[service, node("n", "lean", 8, ""), ready("r", "router")].join("\n---\n"));
    let late = Lateness { timed_per_second: 10.0, late_per_second: 3.0 };
    let load = RouterLoad {
        gpu_requests_per_second: 10.0,
        gpu_in_flight: 4.0,
        gpu_lateness: vec![late],
        ..Default::default()
    };
    let loads = Answers::new([("r", load)]);
    let mut planner = Planner::default();
    let mut steps = Vec::new();
    for _ in 0..10 {
        snapshot.advance(Duration::from_secs(10));
        let context = Context {
            snapshot: &snapshot,
            defaults: &Defaults::example(),
            service: &snapshot.all.services[0],
            revisions: &Default::default(),
            loads: Some(&loads),
        };
        let assignment = planner.assign(&snapshot, &[context]).await.remove(&Some("s".into())).unwrap();
        steps.push((assignment.is_late, assignment.gpus[0].1));
    }
    steps.dedup();
    assert_eq!(steps, [(false, 1), (true, 1), (true, 2)]);
}

#[tokio::test]
async fn a_load_that_outgrows_the_last_plan_is_no_shortage_while_gpus_are_free() {
    let config = "{kind: GleanerConfig, metadata: {name: default}, spec: {energy: {leadTime: 6s}}}".to_owned();
    let documents = [config, service(""), node("n", "lean", 8, ""), ready("r", "router")];
    let mut snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    let mut planner = Planner::default();
    let mut replicas = Vec::new();
    for rate in [10.0, 10.0, 10.0, 10.0, 400.0, 400.0] {
        snapshot.advance(Duration::from_secs(1));
        let loads = Answers::new([("r", RouterLoad { gpu_requests_per_second: rate, ..Default::default() })]);
        let context = Context {
            snapshot: &snapshot,
            defaults: &Defaults::example(),
            service: &snapshot.all.services[0],
            revisions: &Default::default(),
            loads: Some(&loads),
        };
        let assignment = planner.assign(&snapshot, &[context]).await.remove(&Some("s".into())).unwrap();
        assert!(assignment.scale_up.is_none() && assignment.condition.holds != Some(false), "{assignment:?}");
        replicas.push(assignment.gpus[0].1);
    }
    assert!(replicas[0] == 1 && replicas[5] >= 3, "{replicas:?}");
}
