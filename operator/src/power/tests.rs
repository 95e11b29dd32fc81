use super::*;
use crate::cluster::gpu_tests::{CLASSES, slice};

fn node(name: &str, record: &str) -> String {
    // A record with no version is the first release's, which cordoned the node.
    let is_cordoned = record.contains("phase");
    format!(
        "{{kind: Node, metadata: {{name: {name}, labels: {{zone: {name}}}, annotations: {{gleaner.dev/power: '{record}'}}}},
          spec: {{unschedulable: {is_cordoned}}},
          status: {{allocatable: {{nvidia.com/gpu: 2}}, conditions: [{{type: Ready, status: 'True'}}]}}}}"
    )
}

fn pod(metadata: &str, spec: &str) -> String {
    let refused = "{type: PodScheduled, status: 'False', lastTransitionTime: '2030-01-01T00:00:00Z'}";
    format!(
        "{{kind: Pod, metadata: {{name: p, namespace: x, {metadata}}}, spec: {{{spec}}}, status: {{conditions: [{refused}]}}}}"
    )
}

/// Returns what is to happen to the nodes `a` and `b`, with `-` before one that may stop and `+` before one that is
/// wanted.
fn moves(config: &str, power: &str, documents: &[&str]) -> String {
    let nodes = "[{name: a, redfish: 'https://a'}, {name: b, redfish: 'https://b'}]";
    let config = format!(
        "{{kind: GleanerConfig, metadata: {{name: default}}, spec: {{nodePower: {{nodes: {nodes}, secretName: s, {power}}}, {config}}}}}"
    );
    let snapshot = Snapshot::from_yaml(&[&[config.as_str()], documents].concat().join("\n---\n"));
    let cases = cases(&snapshot, &HashSet::new(), &mut HashMap::new());
    let moving = cases.iter().filter(|it| it.facts.may_stop || it.facts.is_wanted);
    moving.map(|it| format!("{}{}", if it.facts.may_stop { '-' } else { '+' }, it.node.name_any())).collect()
}

const EAGER: &str = "idleFor: 0s, minNodesOn: 0";
const OFF: &str = r#"{"phase": "Off", "gpus": 2}"#;

#[test]
fn idle_nodes_go_off_within_the_limits() {
    let a = node("a", "");
    let b = node("b", "");
    assert_eq!([EAGER, "idleFor: 0s", "minNodesOn: 0"].map(|power| moves("", power, &[&a, &b])), ["-a-b", "-a", ""]);
    assert_eq!(moves("mode: Observe", EAGER, &[&a, &b]), "");
    let cycled = |at: u64| node("a", &format!(r#"{{"cycles": [{at}, {at}, {at}, {at}]}}"#));
    assert_eq!([1_893_400_000, 1_893_300_000].map(|at| moves("", EAGER, &[&cycled(at)])), ["", "-a"]);
    assert_eq!(moves("", EAGER, &[&a.replace("unschedulable: false", "unschedulable: true")]), "");
}

#[test]
fn only_a_nodes_own_pods_and_those_marked_safe_let_it_go() {
    let with = |metadata: &str, resources: &str| {
        let spec = format!("nodeName: a, containers: [{{name: c, resources: {{limits: {{{resources}}}}}}}]");
        moves("", EAGER, &[&node("a", ""), &pod(metadata, &spec)])
    };
    let safe =
        "ownerReferences: [{kind: ReplicaSet}], annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'true'}";
    assert_eq!([with("ownerReferences: [{kind: DaemonSet}]", ""), with(safe, "")], ["-a"; 2]);
    assert_eq!(
        [with("", ""), with(safe, "nvidia.com/gpu: 1"), with("labels: {gleaner.dev/role: router}", "")],
        [""; 3]
    );
}

#[test]
fn a_services_last_router_is_never_evicted() {
    let router = |node: &str| {
        let metadata = "labels: {gleaner.dev/role: router, gleaner.dev/online-inference: web},
            ownerReferences: [{uid: set, controller: true}]";
        pod(metadata, &format!("nodeName: {node}, containers: []"))
            .replace("PodScheduled, status: 'False'", "Ready, status: 'True'")
    };
    let service = "{kind: OnlineInference, metadata: {name: web, namespace: x}, spec: {slo: [{target: 1s}]}}";
    assert_eq!(moves("", EAGER, &[&node("a", ""), &node("b", ""), &router("a"), &router("b"), service]), "-b");
    // Routers that have somewhere else to go may all leave, unless there is only one.
    let free = router("a")
        .replace("labels:", "annotations: {controller.kubernetes.io/pod-deletion-cost: '-2147483647'}, labels:");
    assert_eq!(moves("", EAGER, &[&node("a", ""), &free, &free, service]), "-a");
    assert_eq!(moves("", EAGER, &[&node("a", ""), &free, service]), "");
    // A pod that only has a router's labels keeps its node on.
    assert_eq!(moves("", EAGER, &[&node("a", ""), &node("b", ""), &router("a"), &router("b")]), "");
}

#[test]
fn nodes_come_on_for_a_pending_gpu_pod_the_minimum_and_the_mode() {
    let a = node("a", OFF);
    let b = node("b", OFF);
    let pending = |gpus: u32, selector: &str| {
        let spec = format!(
            "nodeSelector: {{{selector}}}, containers: [{{name: c, resources: {{limits: {{nvidia.com/gpu: {gpus}}}}}}}]"
        );
        moves("", EAGER, &[&a, &b, &pod("", &spec)])
    };
    assert_eq!([pending(2, ""), pending(1, "zone: b"), pending(3, ""), pending(0, "")], ["+a", "+b", "", ""]);
    assert_eq!([moves("", "minNodesOn: 1", &[&a, &b]), moves("mode: Disabled", EAGER, &[&a, &b])], ["+a", "+a+b"]);
    assert_eq!(moves("", "minNodesOn: 1", &[&node("a", r#"{"phase": "Failed"}"#), &b]), "+b");
}

#[test]
fn a_gang_wakes_as_many_nodes_as_its_cpus_need() {
    let [a, b] = ["a", "b"].map(|name| node(name, OFF).replace("allocatable: {", "allocatable: {cpu: 4, "));
    let two_pods_of = |cpus: u32| {
        let spec = format!("containers: [{{name: c, resources: {{limits: {{nvidia.com/gpu: 1, cpu: {cpus}}}}}}}]");
        let member = pod("", &spec);
        moves("", EAGER, &[&a, &b, &member, &member])
    };
    assert_eq!([2, 3].map(two_pods_of), ["+a", "+a+b"]);
}

#[test]
fn a_node_whose_gpus_come_from_dra_goes_off_and_comes_on_for_a_claim() {
    let with_no_plugin = |record| node("b", record).replace("nvidia.com/gpu: 2", "");
    assert_eq!(moves("", EAGER, &[&with_no_plugin(""), &slice("b", "L4", 2)]), "-b");
    // The kubelet removes a node's slices soon after its driver has stopped.
    let plan = "{kind: NodePlan, metadata: {name: b}, spec: {gpuType: {product: L4, dra: true}}}";
    let pending =
        pod("", "resourceClaims: [{name: g, resourceClaimTemplateName: gpu}]").replace("namespace: x", "namespace: a");
    assert_eq!(moves("", EAGER, &[CLASSES, &node("a", OFF), &with_no_plugin(OFF), plan, &pending]), "+b");
}

#[test]
fn a_node_that_a_person_holds_is_neither_stopped_nor_woken_and_another_takes_its_place() {
    let hands_off = |node: &str| node.replace("annotations: {", "annotations: {gleaner.dev/power-hands-off: 'yes', ");
    assert_eq!(moves("", EAGER, &[&hands_off(&node("a", "")), &node("b", "")]), "-b");
    let pending = pod("", "containers: [{name: c, resources: {limits: {nvidia.com/gpu: 1}}}]");
    let cordoned = node("a", r#"{"version": 2, "phase": "Off", "gpus": 2}"#);
    for a in [hands_off(&node("a", OFF)), cordoned] {
        assert_eq!(moves("", "minNodesOn: 1", &[&a, &node("b", OFF)]), "+b");
        assert_eq!(moves("", EAGER, &[&a, &node("b", OFF), &pending]), "+b");
    }
}

#[test]
fn a_sleeping_node_that_is_not_listed_is_wanted() {
    assert_eq!(moves("", EAGER, &[&node("c", OFF), &node("d", "")]), "+c");
}
