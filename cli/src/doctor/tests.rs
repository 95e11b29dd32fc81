use serde_json::json;

use super::*;
use crate::objects::parse;

pub(super) fn component(name: &str) -> k8s_openapi::api::core::v1::Pod {
    parse(&format!(
        "{{metadata: {{name: {name}, namespace: system, labels: {{app.kubernetes.io/name: gleaner, app.kubernetes.io/component: {name}}}}},
          spec: {{nodeName: n, containers: []}}, status: {{conditions: [{{type: Ready, status: 'True'}}]}}}}"
    ))
}

pub(super) const NONE: [&str; 0] = [];

pub(super) fn custom(yaml: &str) -> kube::api::DynamicObject {
    gleaner_crds::yaml::from_str(yaml).unwrap()
}

/// Returns a list of one condition, which is written as in `Planned=False/Short`.
pub(super) fn conditions(condition: &str) -> String {
    let (kind, rest) = condition.split_once('=').unwrap();
    let (status, reason) = rest.split_once('/').unwrap();
    format!(
        "[{{type: {kind}, status: '{status}', reason: {reason}, message: why, lastTransitionTime: '2030-01-01T00:00:00Z'}}]"
    )
}

/// Returns the service `a/s`, whose GPU template has these fields.
pub(super) fn gpu_service(fields: &str, condition: &str) -> gleaner_crds::OnlineInference {
    parse(&format!(
        "{{metadata: {{name: s, namespace: a}}, status: {{conditions: {}}},
          spec: {{slo: [{{target: 1s}}], gpu: {{server: VLLM, template: {{spec: {{containers: [], {fields}}}}}}}}}}}",
        conditions(condition)
    ))
}

/// Returns what is printed after this change to a healthy cluster.
pub(super) fn printed(change: impl FnOnce(&mut Facts)) -> String {
    let mut facts = healthy();
    change(&mut facts);
    diagnose(&facts).to_string()
}

fn plan(lending: &str, gpu: &str) -> gleaner_crds::NodePlan {
    let condition = format!(
        "{{type: Lending, status: 'False', reason: {lending}, message: why, lastTransitionTime: '2030-01-01T00:00:00Z'}}"
    );
    parse(&format!(
        "{{metadata: {{name: n}}, spec: {{}}, status: {{cores: {{cgroups: v2, conditions: [{condition}]}},
           gpus: {{devices: [{{uuid: a, product: A100, reason: {gpu}, message: why}}]}}}}}}"
    ))
}

fn healthy() -> Facts {
    Facts {
        release_namespace: "system".into(),
        kubernetes: (1, 34),
        nodes: vec![parse(
            "{metadata: {name: n, labels: {nvidia.com/gpu.product: A100, nvidia.com/gpu.present: 'true'}}}",
        )],
        kubelets: [("n".into(), Ok(json!({"cpuManagerPolicy": "static"})))].into(),
        pods: ["operator", "agent-cores", "agent-gpus"].map(component).into(),
        namespaces: vec![parse("{metadata: {name: system, labels: {team: platform}}}")],
        plans: vec![plan("NoLender", "Governed")],
        network_policies: Some(Vec::new()),
        ..Facts::default()
    }
}

/// Returns each finding that is not a pass, after this change to a healthy cluster.
pub(super) fn complaints(change: impl FnOnce(&mut Facts)) -> Vec<String> {
    let mut facts = healthy();
    change(&mut facts);
    let findings = diagnose(&facts).findings.into_iter().filter(|finding| finding.verdict != Verdict::Pass);
    findings.map(|it| format!("{:?} {} {}", it.verdict, it.check, it.subjects.join("+")).trim_end().into()).collect()
}

#[test]
fn before_an_install_nothing_fails_and_alike_nodes_are_told_together() {
    assert_eq!(complaints(|_| ()), [""; 0]);
    let before = complaints(|facts| {
        (facts.pods, facts.plans, facts.definitions) = (Vec::new(), Vec::new(), vec![(json!({}), None)]);
        facts.nodes.push(facts.nodes[0].clone());
        facts.nodes[1].metadata.name = Some("m".into());
        facts.kubelets.insert("m".into(), Err("forbidden".into()));
    });
    assert_eq!(before, ["Unknown cgroups n+m", "Unknown NVML n+m", "Unknown CPU policy m", "Warning Operator"]);
}

#[test]
fn each_fault_of_a_node_is_named() {
    assert_eq!(
        complaints(|it| it.plans = vec![plan("UnknownLayout", "NoPermission")]),
        ["Failure cgroups n", "Failure NVML n"]
    );
    assert_eq!(complaints(|it| it.plans = vec![plan("CpusetContention", "NotOptedIn")]), ["Failure cpusets n"]);
    assert_eq!(complaints(|it| it.pods[2].status = None), ["Failure Agents n"]);
    assert_eq!(complaints(|it| it.pods[2].metadata.namespace = Some("tenant".into())), ["Warning Agents n"]);
    let rival = "{metadata: {name: r}, spec: {nodeName: n, containers: [{name: c, image: 'example/koordlet:v1'}]}}";
    assert_eq!(complaints(|it| it.pods.push(parse(rival))), ["Warning cpusets n"]);
    let mig = json!({"allocatable": {"nvidia.com/mig-1g.5gb": "7"}});
    assert_eq!(complaints(|it| it.nodes[0].status = serde_json::from_value(mig).unwrap()), ["Warning MIG, sharing n"]);
}

#[test]
fn a_ready_standby_does_not_hide_a_leader_that_has_stalled() {
    let with_leader = |leader: &str| {
        complaints(|facts| {
            let mut stalled = component("operator");
            (stalled.metadata.name, stalled.status) = (Some("stalled".into()), None);
            facts.pods.push(stalled);
            facts.leader = Some(leader.into());
        })
    };
    assert_eq!(with_leader("stalled"), ["Failure Operator"]);
    assert_eq!(with_leader("operator"), [""; 0]);
}

#[test]
fn a_crd_that_lacks_a_field_is_stale() {
    let known = gleaner_crds::manifests::definitions().unwrap().remove(0);
    let mut old = known.clone();
    let fields = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/lenders/items/properties";
    old.pointer_mut(fields).unwrap().as_object_mut().unwrap().remove("warmup");
    let diagnosis = diagnose(&Facts { definitions: vec![(known.clone(), Some(old.clone()))], ..healthy() }).to_string();
    assert!(
        diagnosis
            .contains("FAIL  CRDs          GleanerConfig: it is stale: the API server would drop .spec.lenders.warmup")
    );
    assert_eq!(complaints(|it| it.definitions = vec![(old, Some(known))]), ["Warning CRDs GleanerConfig"]);
}

#[test]
fn a_quota_warns_and_a_spent_one_fails() {
    let with = |status: &str| {
        let quota = parse(&format!("{{metadata: {{name: q, namespace: a}}, status: {status}}}"));
        complaints(|it| (it.only_namespace, it.quotas) = (Some("a".into()), vec![quota]))
    };
    assert_eq!(with("{hard: {secrets: '0', pods: '9'}, used: {pods: '8'}}"), [""; 0]);
    assert_eq!(with("{hard: {requests.cpu: '1'}, used: {requests.cpu: 900m}}"), ["Warning Quotas a"]);
    assert_eq!(with("{hard: {requests.gleaner.dev/surplus-cores: '0'}}"), ["Failure Quotas a"]);
}

#[test]
fn kueue_must_ignore_both_resources() {
    let with = |prefix: &str| {
        let file = format!("resources: {{excludeResourcePrefixes: [{prefix}]}}");
        let config = parse(&format!(
            "{{metadata: {{name: c, namespace: k}}, data: {{controller_manager_config.yaml: '{file}'}}}}"
        ));
        complaints(|it| it.kueue_configs = vec![config])
    };
    assert_eq!([with("gleaner.dev/"), with("gleaner.dev/surplus")], [vec![], vec!["Warning Kueue k/c"]]);
}

#[test]
fn a_flow_passes_only_if_a_rule_has_both_its_peer_and_its_port() {
    let is_blocked = |spec: &str| {
        let policy =
            parse(&format!("{{metadata: {{name: p, namespace: system}}, spec: {{podSelector: {{}}, {spec}}}}}"));
        let api =
            parse("{metadata: {}, addressType: IPv4, endpoints: [{addresses: [10.0.3.1]}], ports: [{port: 6443}]}");
        !complaints(|it| (it.network_policies, it.api_servers) = (Some(vec![policy]), vec![api])).is_empty()
    };
    let ingress = |rule: &str| is_blocked(&format!("policyTypes: [Ingress], ingress: [{rule}]"));
    assert!(ingress("") && !ingress("{}"));
    assert!(!ingress(
        "{from: [{namespaceSelector: {matchLabels: {team: platform}}}], ports: [{port: 9000, endPort: 9099}]}"
    ));
    assert!(ingress("{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: other}}}]}"));
    assert!(ingress("{ports: [{port: 9090, protocol: UDP}, {port: 9091}]}"));
    let egress = |block: &str| {
        is_blocked(&format!("policyTypes: [Egress], egress: [{{to: [{{podSelector: {{}}}}, {{ipBlock: {block}}}]}}]"))
    };
    assert!(!egress("{cidr: 10.0.0.0/22}") && egress("{cidr: 10.0.0.0/23}"));
    assert!(egress("{cidr: 0.0.0.0/0, except: [10.0.3.1/32]}"));
}

#[test]
fn routers_must_reach_replicas_and_need_not_reach_a_resolver() {
    let with_closed = |role: &str| {
        complaints(|facts| {
            for role in ["router", role] {
                let labels = format!("{{gleaner.dev/online-inference: s, gleaner.dev/role: {role}}}");
                facts.pods.push(parse(&format!("{{metadata: {{name: {role}, namespace: a, labels: {labels}}}}}")));
            }
            let spec =
                format!("{{podSelector: {{matchLabels: {{gleaner.dev/role: {role}}}}}, policyTypes: [Ingress]}}");
            let policy = parse(&format!("{{metadata: {{name: p, namespace: a}}, spec: {spec}}}"));
            facts.network_policies = Some(vec![policy]);
        })
    };
    assert_eq!(with_closed("surplus"), ["Failure Network a"]);
    assert_eq!(with_closed("resolver"), NONE);
}

#[test]
fn a_missing_crd_hides_only_its_own_kind() {
    let with_installed = |known: serde_json::Value| {
        let installed = (known["spec"]["names"]["kind"] != "ScheduledInference").then(|| known.clone());
        (known, installed)
    };
    let definitions = gleaner_crds::manifests::definitions().unwrap().into_iter().map(with_installed).collect();
    let facts = Facts { definitions, ..healthy() };
    assert!(facts.lacks_definition::<gleaner_crds::ScheduledInference>());
    assert!(!facts.lacks_definition::<gleaner_crds::NodePlan>());
}
