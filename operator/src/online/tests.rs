use gleaner_policy::fleet::sizing::Size;

use super::*;

const ON_CORES: &str = "model: {uri: 'hf://a/b'}, cpu: {minReplicas: 2, coresPerReplica: {min: 2}, fallback: Reserved}";
const ON_GPUS: &str =
    "profile: p, gpu: {server: Triton, minReplicas: 3, template: {spec: {containers: [{name: triton}]}}}";

pub(super) fn service(fields: &str) -> String {
    format!(
        "{{kind: OnlineInference, metadata: {{name: s, namespace: a}}, spec: {{slo: [{{target: 100ms}}], {fields}}}}}"
    )
}

pub(super) fn lender(name: &str, allocatable: u32, surplus: u32) -> String {
    format!(
        "{{kind: Node, metadata: {{name: {name}}}, status: {{allocatable: {{gleaner.dev/surplus-cores: {allocatable}}}}}}}\n---
         {{kind: NodePlan, metadata: {{name: {name}}}, spec: {{cores: {{mode: Enforce}}}}, status: {{cores: {{surplusCores: {surplus}}}}}}}"
    )
}

/// Runs `work` on the snapshot's first service.
pub(super) fn with_context<T>(
    snapshot: &Snapshot,
    loads: Option<&Answers<RouterLoad>>,
    work: impl FnOnce(&Context) -> T,
) -> T {
    let service = &snapshot.all.services[0];
    work(&Context { snapshot, defaults: &Defaults::example(), service, revisions: &Revisions::default(), loads })
}

/// Returns each new pod's role and node, the names of the pods to delete, and the shortfall's reason.
fn plan(documents: &[&str], failures: &mut Vec<Failure>) -> (Vec<String>, Vec<String>, Option<&'static str>) {
    let snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    with_context(&snapshot, None, |context| {
        let size = sizing::size(&mut Sizer::default(), context, None);
        let actions = pools::actions(context, size.replicas as usize, None, &mut Placer::default(), failures);
        let created = actions
            .create
            .iter()
            .map(|(role, pod)| format!("{} {}", role.name(), pods::intended_node(pod).unwrap_or("anywhere")));
        (
            created.collect(),
            actions.delete.iter().map(|pod| pod.name_any()).collect(),
            actions.shortfall.map(|(reason, _)| reason),
        )
    })
}

#[test]
fn replicas_spread_over_lenders_and_fall_back_when_surplus_is_short() {
    let spread = plan(&[&service(ON_CORES), &lender("big", 8, 8), &lender("small", 2, 2)], &mut vec![]);
    assert_eq!(spread, (vec!["surplus big".into(), "surplus small".into()], vec![], None));
    let short = plan(&[&service(ON_CORES), &lender("stale", 8, 0), &lender("small", 3, 3)], &mut vec![]);
    assert_eq!(short, (vec!["surplus small".into(), "reserved anywhere".into()], vec![], Some("NoSurplus")));
}

#[test]
fn a_namespace_that_may_not_borrow_gets_only_reserved_replicas() {
    let config = "{kind: GleanerConfig, metadata: {name: default}, spec: {borrowers: [{maxCores: 1}]}}";
    let (created, _, reason) = plan(&[&service(ON_CORES), &lender("big", 8, 8), config], &mut vec![]);
    assert_eq!((created, reason), (vec!["reserved anywhere".into(); 2], Some("NotAllowed")));
}

#[test]
fn a_rejected_replica_is_deleted_and_replaced_only_after_a_pause() {
    let rejected = "{kind: Pod, status: {phase: Failed, message: rejected}, spec: {nodeName: big, containers: []},
        metadata: {name: old, namespace: a, labels: {gleaner.dev/role: surplus}, ownerReferences: [{uid: s, controller: true}]}}";
    let documents =
        [&service("model: {uri: 'hf://a/b'}, cpu: {}"), &lender("big", 8, 8), &lender("small", 2, 2), rejected];
    let mut failures = vec![];
    assert_eq!(plan(&documents, &mut failures), (vec![], vec!["old".into()], Some("ReplicaFailed")));
    failures[0].at -= Duration::from_secs(5);
    assert_eq!(plan(&documents, &mut failures).0, ["surplus small"]);
    assert_eq!(failures.len(), 1);
}

/// Returns a ready pod of the service `s`.
pub(super) fn ready(name: &str, role: &str) -> String {
    let (owner, cores) = if role == "router" { ("other", 0) } else { ("s", 1) };
    format!(
        "{{kind: Pod, status: {{conditions: [{{type: Ready, status: 'True', lastTransitionTime: '2030-01-01T00:10:00Z'}}]}},
          spec: {{nodeName: n, containers: [{{name: c, resources: {{limits: {{gleaner.dev/surplus-cores: {cores}}}}}}}]}},
          metadata: {{name: {name}, namespace: a, ownerReferences: [{{uid: {owner}, controller: true}}],
            labels: {{gleaner.dev/role: {role}, gleaner.dev/online-inference: s}}}}}}"
    )
}

#[test]
fn an_old_replica_goes_first_only_if_that_makes_room_and_another_serves() {
    let edit = |fields: &str, old: usize, cores: u32, max_cores: u32| {
        let config = format!(
            "{{kind: GleanerConfig, metadata: {{name: default}}, spec: {{borrowers: [{{maxCores: {max_cores}}}]}}}}"
        );
        let service = service(&format!("model: {{uri: 'hf://a/b'}}, {fields}"));
        let old = [ready("one", "surplus"), ready("two", "surplus")][..old].join("\n---\n");
        let (created, deleted, reason) = plan(&[&service, &lender("n", cores, cores), &old, &config], &mut vec![]);
        (created.join(", "), deleted.len(), reason == Some("RolloutBlocked"))
    };
    assert_eq!(edit("cpu: {}", 1, 2, 9), ("surplus n".into(), 0, false));
    assert_eq!(edit("cpu: {minReplicas: 2}", 2, 2, 9), (String::new(), 1, false));
    assert_eq!(edit("cpu: {minReplicas: 2}", 2, 4, 2), (String::new(), 1, false));
    assert_eq!(edit("cpu: {}", 1, 1, 9), (String::new(), 0, true));
    assert_eq!(edit("cpu: {fallback: Reserved}", 1, 1, 9), ("reserved anywhere".into(), 0, true));
    assert_eq!(edit("cpu: {minReplicas: 2, coresPerReplica: {min: 4}}", 2, 2, 9), (String::new(), 0, false));
    assert_eq!(edit("cpu: {minReplicas: 2}, pod: {nodeSelector: {zone: typo}}", 2, 2, 9), (String::new(), 0, false));
}

/// Runs `work` on a service with one replica and two routers, after this many minutes. Both routers report `load`, or
/// if that is `None`, one of them does not report.
fn with_routers<T>(minutes: u64, load: Option<RouterLoad>, work: impl FnOnce(&Context) -> T) -> T {
    let service = service("model: {uri: 'hf://a/b'}, cpu: {minReplicas: 0, maxReplicas: 3}");
    let documents = [
        service,
        lender("n", 8, 8),
        lender("m", 4, 4),
        ready("old", "surplus"),
        ready("r1", "router"),
        ready("r2", "router"),
    ];
    let mut snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    snapshot.advance(Duration::from_mins(minutes));
    let loads =
        Answers::new([("r1", load.clone().unwrap_or_default())].into_iter().chain(load.map(|load| ("r2", load))));
    with_context(&snapshot, Some(&loads), work)
}

#[test]
fn a_service_grows_in_place_then_out_and_shrinks_only_on_evidence() {
    let mut sizer = Sizer::default();
    let mut size = |minutes, rate: Option<f64>| {
        let load = rate.map(|rate| RouterLoad {
            requests_per_second: rate / 2.0,
            core_seconds: Some(0.01),
            ..RouterLoad::default()
        });
        let size = with_routers(minutes, load, |context| sizing::size(&mut sizer, context, None));
        (size.replicas, size.cores)
    };
    assert_eq!([size(0, None), size(1, Some(550.0)), size(2, Some(650.0))], [(1, 1), (1, 8), (2, 9)]);
    assert_eq!([size(3, Some(0.0)), size(20, None), size(24, Some(0.0))], [(2, 9); 3]);
    assert_eq!([size(26, Some(0.0)), size(27, Some(0.2)), size(28, Some(1e5))], [(0, 0), (1, 1), (3, 48)]);
}

#[test]
fn cores_that_an_edit_called_for_go_when_it_is_undone() {
    let load = RouterLoad { requests_per_second: 100.0, core_seconds: Some(0.02), ..RouterLoad::default() };
    let loads = Answers::new([("r1", load)]);
    let usual = service("model: {uri: 'hf://a/b'}, cpu: {}").replace("100ms", "200ms");
    for edited in [usual.replace("cpu: {}", "cpu: {coresPerReplica: {min: 4}}"), usual.replace("200ms", "100ms")] {
        let mut sizer = Sizer::default();
        let steps = (0..).zip([(1, &usual), (1, &usual), (2, &edited), (3, &usual), (3, &usual), (3, &usual)]);
        let cores = steps.map(|(step, (generation, service))| {
            let service = service.replace("name: s,", &format!("name: s, generation: {generation},"));
            let mut snapshot =
                Snapshot::from_yaml(&[service, lender("n", 8, 8), ready("r1", "router")].join("\n---\n"));
            snapshot.advance(Duration::from_mins(3 * step));
            with_context(&snapshot, Some(&loads), |context| sizing::size(&mut sizer, context, None).cores)
        });
        assert!(matches!(Vec::from_iter(cores)[..], [_, 3, 4, _, 3, 3]), "{edited}");
    }
}

#[test]
fn nonsense_from_a_router_or_a_jump_of_the_wall_clock_moves_no_replica() {
    let mut sizer = Sizer::default();
    let mut size = |hours_jumped, requests_per_second| {
        let load = RouterLoad { requests_per_second, core_seconds: Some(0.01), ..RouterLoad::default() };
        with_routers(0, Some(load), |context| {
            let documents = [service("model: {uri: 'hf://a/b'}, cpu: {}"), lender("n", 8, 8), ready("r1", "router")];
            let mut snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
            snapshot.now += k8s_openapi::jiff::SignedDuration::from_hours(hours_jumped);
            sizing::size(
                &mut sizer,
                &Context { snapshot: &snapshot, service: &snapshot.all.services[0], ..*context },
                None,
            )
            .cores
        })
    };
    assert_eq!([size(0, 550.0), size(0, 550.0)], [1, 8]);
    assert_eq!([size(0, 1e300), size(0, -1.0), size(9, 0.0), size(-9, 0.0)], [8; 4]);
}

#[test]
fn a_service_is_said_to_be_held_once_a_router_has_had_time_to_report() {
    let is_held = |minutes, load| {
        let status = with_routers(minutes, load, |context| {
            status::status(context, Size::default(), &[], None, &Default::default(), None)
        });
        status.conditions.iter().any(|condition| condition.type_ == "Held")
    };
    assert_eq!([is_held(0, None), is_held(1, None), is_held(1, Some(RouterLoad::default()))], [false, true, false]);
}

#[test]
fn a_replica_is_deleted_once_every_router_has_let_go_or_time_is_up() {
    let drained = |drains: &mut Drains, minutes, pods: Option<&[&str]>| {
        let load =
            pods.map(|pods| RouterLoad { pods: pods.iter().map(|&it| it.into()).collect(), ..RouterLoad::default() });
        with_routers(minutes, load, |context| drains.drained(context, &context.replicas().collect::<Vec<_>>()).len())
    };
    let drains = &mut Drains::default();
    assert_eq!([drained(drains, 0, Some(&["old"])), drained(drains, 0, None)], [0, 0]);
    assert_eq!([drained(drains, 0, Some(&["new"])), drained(drains, 9, Some(&["old"]))], [1, 0]);
    assert_eq!(drained(drains, 10, Some(&["old"])), 1);
}

#[test]
fn only_replicas_that_are_meant_to_get_traffic_are_labelled_active() {
    let labelled = |name| ready(name, "gpu").replace("labels: {", "labels: {gleaner.dev/active: 'true', ");
    let documents = [service(ON_GPUS), labelled("a"), labelled("b"), labelled("c"), ready("d", "gpu")];
    let changes = |tiers: &[(&str, u32)]| {
        let backend =
            |(pod, tier): &(&str, u32)| serde_json::json!({"pod": pod, "address": "10.0.0.1:1", "tier": tier});
        let list = serde_json::json!({"backends": Vec::from_iter(tiers.iter().map(backend))});
        on_gpus(&documents.each_ref().map(String::as_str), None, |context| {
            let changes = active::changes(context, &serde_json::from_value(list).unwrap());
            changes
                .iter()
                .map(|(pod, gains)| format!("{}{}", if *gains { '+' } else { '-' }, pod.name_any()))
                .collect::<String>()
        })
    };
    assert_eq!(changes(&[("a", 1), ("b", 2), ("d", 1)]), "+d-b-c");
    assert_eq!(changes(&[("a", 0), ("b", 1), ("c", 1), ("d", u32::MAX)]), "");
    assert_eq!(changes(&[("a", u32::MAX)]), "-b-c");
}

const GPU_NODE: &str = "{kind: Node, metadata: {name: n, labels: {nvidia.com/gpu.product: A100}}}";
const POINTS: &str = "idleWatts: 50, points: [{clockMHz: 900, requestsPerSecond: 200, latency: 5ms, watts: 150}]";

/// Runs `work` on the service in the first document. Its one router, `r`, has sent this rate to GPUs.
fn on_gpus<T>(documents: &[&str], rate: Option<f64>, work: impl FnOnce(&Context) -> T) -> T {
    let snapshot = Snapshot::from_yaml(&[documents, &[GPU_NODE, &ready("r", "router")]].concat().join("\n---\n"));
    let loads =
        Answers::new(rate.map(|rate| ("r", RouterLoad { gpu_requests_per_second: rate, ..Default::default() })));
    with_context(&snapshot, Some(&loads), work)
}

#[test]
fn gpu_replicas_stand_by_only_on_evidence() {
    let profile = format!(
        "{{kind: ModelProfile, metadata: {{name: p, namespace: a}}, spec: {{gpus: [{{product: A100, {POINTS}}}]}}}}"
    );
    let documents = [&service(ON_GPUS), &ready("a", "gpu"), &ready("b", "gpu"), &ready("c", "gpu"), profile.as_str()];
    let standbys = |documents: &[&str], rate| {
        let names = |pods: Vec<&Pod>| pods.iter().map(|pod| pod.name_any()).collect::<String>();
        on_gpus(documents, rate, |context| names(standbys::choose(context, &[], 0, &mut Default::default())))
    };
    assert_eq!(
        [Some(10.0), Some(250.0), Some(900.0), None].map(|rate| standbys(&documents, rate)),
        ["bc", "c", "", ""]
    );
    assert_eq!(standbys(&documents[..4], Some(10.0)), "");
}

#[test]
fn a_learned_profile_is_kept_under_the_nodes_label_and_rewritten_only_when_it_changes() {
    let report = format!(
        "{{kind: NodePlan, metadata: {{name: n}}, spec: {{}},
          status: {{gpus: {{profiles: [{{pod: {{namespace: a, name: g, uid: g}}, learned: {{product: NVIDIA A100, {POINTS}}}}}]}}}}}}"
    );
    let stored = |points: &str| {
        let metadata = "{name: s-learned, namespace: a, ownerReferences: [{uid: s, controller: true}]}";
        format!("{{kind: ModelProfile, metadata: {metadata}, spec: {{gpus: [{{product: A100, {points}}}]}}}}")
    };
    let written = |more: &[&str]| {
        let profile =
            on_gpus(&[&[&service(ON_GPUS), &ready("g", "gpu"), &*report], more].concat(), None, learned::update);
        profile.map(|it| format!("{} {}", it.name_any(), it.spec.gpus[0].product))
    };
    assert_eq!(written(&[]).as_deref(), Some("s-learned A100"));
    assert_eq!(written(&[&stored(&POINTS.replace("150", "151"))]), None);
    assert!(written(&[&stored(&POINTS.replace("150", "250"))]).is_some());
}

#[test]
fn an_autoscaler_on_gpu_utilisation_is_warned_of() {
    let service = service("gpu: {server: VLLM, selector: {matchLabels: {app: llm}}}");
    let pod = "{kind: Pod, spec: {nodeName: n, containers: []}, metadata: {name: p, namespace: a,
        labels: {app: llm, pod-template-hash: 5d}, ownerReferences: [{kind: ReplicaSet, name: llm-5d, controller: true}]}}";
    let warns = |target: &str, metric: &str| {
        let autoscaler = format!(
            "{{kind: HorizontalPodAutoscaler, metadata: {{name: h, namespace: a}}, spec: {{scaleTargetRef: {{name: {target}}},
              metrics: [{{type: Pods, pods: {{metric: {{name: {metric}}}}}}}]}}}}"
        );
        on_gpus(&[&service, pod, &autoscaler], None, |context| {
            clocks::autoscaler_conflict(context, &gpu_pods(context.snapshot, context.service).collect::<Vec<_>>())
                .is_some()
        })
    };
    assert!(warns("llm", "DCGM_FI_DEV_GPU_UTIL") && !warns("other", "DCGM_FI_DEV_GPU_UTIL") && !warns("llm", "queue"));
}

#[test]
fn a_tenants_pod_cannot_pass_for_an_agent() {
    let reason = |namespace: &str| {
        let key = names::COMPONENT_LABEL;
        let value = names::GPUS_AGENT;
        let agent = format!(
            "{{kind: Pod, metadata: {{name: agent, namespace: {namespace}, labels: {{{key}: {value}}}}},
              spec: {{nodeName: n, containers: []}}, status: {{conditions: [{{type: Ready, status: 'True'}}]}}}}"
        );
        let node = "{kind: Node, metadata: {name: n}}\n---\n{kind: NodePlan, metadata: {name: n}, spec: {}, status: {gpus: {}}}";
        let snapshot = Snapshot::from_yaml(&[&service(ON_GPUS), &ready("one", "gpu"), &agent, node].join("\n---\n"));
        with_context(&snapshot, None, |context| clocks::governed(context, &Vec::from_iter(context.replicas())).reason)
    };
    assert_eq!(["a", "gleaner-system"].map(reason), ["NoAgent", "Pending"]);
}
