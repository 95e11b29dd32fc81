//! The checks of other systems. Each test names the source that its objects follow.

use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::DynamicObject};

use super::{
    Facts,
    tests::{NONE, complaints, component},
};
use crate::objects::parse;

fn custom(namespace: &str, name: &str, spec: &str) -> DynamicObject {
    gleaner_crds::yaml::from_str(&format!("{{metadata: {{name: {name}, namespace: {namespace}}}, spec: {spec}}}"))
        .unwrap()
}

fn pod_of_service(role: &str, annotations: &str, containers: &str) -> Pod {
    parse(&format!(
        "{{metadata: {{name: {role}, namespace: a, annotations: {{{annotations}}},
            labels: {{gleaner.dev/online-inference: s, gleaner.dev/role: {role}}}}},
          spec: {{containers: [{containers}]}}, status: {{podIP: 'fd00::7'}}}}"
    ))
}

/// Follows `defaultLocalQueueApplies` and `ApplyDefaultLocalQueue` in Kueue's `pkg/controller/jobframework/defaults.go`.
#[test]
fn a_default_queue_fails_a_namespace_whose_borrowers_it_cannot_admit() {
    let with = |queue: &str, covered: &str, settings: &str| {
        let config = format!(
            "{{metadata: {{name: c, namespace: k}}, data: {{controller_manager_config.yaml: '{{{settings}}}'}}}}"
        );
        let mut found = complaints(|facts| {
            facts.only_namespace = Some("system".into());
            facts.kueue_configs = vec![parse(&config)];
            facts.local_queues = vec![custom("system", queue, "{clusterQueue: q}")];
            facts.cluster_queues =
                vec![custom("any", "q", &format!("{{resourceGroups: [{{coveredResources: [{covered}]}}]}}"))];
        });
        found.retain(|it| !it.ends_with("k/c"));
        found
    };
    assert_eq!(with("default", "cpu", ""), ["Failure Kueue system"]);
    assert_eq!(with("default", "gleaner.dev/surplus-cores, gleaner.dev/offline-slots", ""), ["Warning Kueue system"]);
    assert_eq!(with("default", "cpu", "resources: {quotaCheckStrategy: IgnoreUndeclared}"), ["Warning Kueue system"]);
    assert_eq!(with("default", "cpu", "managedJobsNamespaceSelector: {matchLabels: {team: research}}"), NONE);
    assert_eq!(with("other", "cpu", ""), NONE);
    assert_eq!(with("other", "cpu", "manageJobsWithoutQueueName: true"), ["Warning Kueue system"]);
}

/// Policies combine as in `ComposePeerAuthentication`, in Istio's `pilot/pkg/security/authn/policy_applier.go`.
#[test]
fn strict_mtls_fails_each_connection_that_meets_a_proxy() {
    let with = |pods: &[Pod], policy: &str| {
        complaints(|facts| {
            facts.pods.extend_from_slice(pods);
            facts.peer_authentications =
                vec![custom("istio-system", "mesh", "{mtls: {mode: STRICT}}"), custom("a", "own", policy)];
        })
    };
    let sidecar = "{name: istio-proxy}";
    let router = pod_of_service("router", "traffic.sidecar.istio.io/excludeInboundPorts: '81,9090'", sidecar);
    let meshed = [router.clone(), pod_of_service("gpu", "", sidecar)];
    assert_eq!(with(&meshed, "{mtls: {mode: UNSET}}"), ["Failure Istio a"]);
    assert_eq!(with(&meshed, "{mtls: {mode: PERMISSIVE}}"), NONE);
    let open_port = "{selector: {matchLabels: {gleaner.dev/role: gpu}}, portLevelMtls: {'8000': {mode: DISABLE}}}";
    assert_eq!(with(&meshed, open_port), NONE);
    assert_eq!(with(&[router, pod_of_service("gpu", "", "")], "{}"), ["Warning Istio a"]);

    let ambient = ["router", "gpu"].map(|role| pod_of_service(role, "ambient.istio.io/redirection: enabled", ""));
    assert_eq!(with(&ambient, "{}"), ["Failure Istio a"]);
    let with_ambient_operator = complaints(|facts| {
        facts.pods[0].metadata.annotations = ambient[0].metadata.annotations.clone();
        facts.pods.extend(ambient);
        facts.peer_authentications = vec![custom("a", "own", "{mtls: {mode: STRICT}}")];
    });
    assert_eq!(with_ambient_operator, NONE);
}

/// Follows `scc-restricted-v2.yaml` in openshift/cluster-kube-apiserver-operator.
#[test]
fn openshift_refuses_ids_outside_the_namespaces_range_and_agents_with_no_scc() {
    let on_openshift = |facts: &mut Facts| {
        facts.namespaces[0].annotations_mut().insert("openshift.io/sa.scc.uid-range".into(), "1000/100".into());
    };
    let with = |security: &str| {
        let job = parse(&format!(
            "{{metadata: {{name: t, namespace: system}}, spec: {{template: {{spec: {{containers: [], securityContext: {security}}}}}}}}}"
        ));
        complaints(|facts| {
            on_openshift(facts);
            facts.training_jobs = vec![job];
        })
    };
    assert_eq!(with("{runAsUser: 1099, fsGroup: 1000}"), NONE);
    assert_eq!([with("{runAsUser: 1100}"), with("{fsGroup: 1001}")], [["Warning OpenShift system/t"]; 2]);
    let without_agents = complaints(|facts| {
        on_openshift(facts);
        facts.pods = vec![component("operator")];
    });
    assert_eq!(without_agents.last().unwrap(), "Failure OpenShift");
}

#[test]
fn an_ipv6_pod_must_not_listen_on_ipv4_alone_and_policies_are_read_in_both_families() {
    let listening = |host| pod_of_service("gpu", "", &format!("{{name: c, args: ['--host={host}']}}"));
    assert_eq!(complaints(|facts| facts.pods.push(listening("0.0.0.0"))), ["Failure IPv6 a/s"]);
    assert_eq!(complaints(|facts| facts.pods.push(listening("::"))), NONE);
    let allowing = |cidr: &str| {
        let policy = parse(&format!(
            "{{metadata: {{name: p, namespace: system}},
              spec: {{policyTypes: [Egress], egress: [{{to: [{{podSelector: {{}}}}, {{ipBlock: {{cidr: '{cidr}'}}}}]}}]}}}}"
        ));
        let api =
            parse("{metadata: {}, addressType: IPv6, endpoints: [{addresses: ['fd00:1::1']}], ports: [{port: 443}]}");
        complaints(|it| (it.network_policies, it.api_servers) = (Some(vec![policy]), vec![api])).is_empty()
    };
    assert_eq!(["fd00::/31", "fd00::/32", "0.0.0.0/0"].map(allowing), [true, false, false]);
}

#[test]
fn a_node_is_supported_if_the_image_has_its_architecture() {
    let with = |image: &str, node: &str| {
        let operator = format!("[{{name: operator, env: [{{name: GLEANER_IMAGE_ARCHITECTURES, value: '{image}'}}]}}]");
        complaints(|facts| {
            facts.pods[0].spec.as_mut().unwrap().containers = gleaner_crds::yaml::from_str(&operator).unwrap();
            facts.nodes[0].status.get_or_insert_default().node_info.get_or_insert_default().architecture = node.into();
        })
    };
    assert_eq!(with("amd64,arm64", "arm64"), NONE);
    assert_eq!([with("amd64", "arm64"), with("amd64,arm64", "s390x")], [["Warning Platform n"]; 2]);
}

/// The labels are `JobNameKey` in Volcano's `batch/v1alpha1/labels.go`, `RayClusterLabelKey` in KubeRay's
/// `utils/constant.go`, and `SetNameLabelKey` in LeaderWorkerSet's `leaderworkerset_types.go`.
#[test]
fn a_run_that_nothing_adopts_is_given_its_grouping_label() {
    for key in ["volcano.sh/job-name", "ray.io/cluster", "leaderworkerset.sigs.k8s.io/name"] {
        let pod: Pod = parse(&format!("{{metadata: {{name: p, namespace: a, labels: {{{key}: run}}}}}}"));
        let mut facts = Facts { pods: vec![pod], ..Facts::default() };
        assert!(super::runs::check(&facts)[0].fix.as_ref().unwrap().contains(key));
        facts.training_jobs = vec![parse(&format!(
            "{{metadata: {{namespace: a}}, spec: {{selector: {{matchLabels: {{{key}: run}}}}}}}}"
        ))];
        assert!(super::runs::check(&facts).is_empty());
    }
}
