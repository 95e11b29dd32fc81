//! A service's pods, against the rules of the systems that admit them.

use gleaner_policy::fleet::sizing::Size;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::PodTemplateSpec};
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::*;
use crate::{cluster::nodes, workload::resources::Rules};

/// Checks a service on cores that has these `pod` options, beside other objects.
fn check<T>(options: &str, others: &[&str], check: impl FnOnce(&Context) -> T) -> T {
    let service = format!(
        "{{kind: OnlineInference, metadata: {{name: s, namespace: a}}, spec: {{slo: [{{target: 1s}}], pod: {{{options}}},
          model: {{uri: 'hf://a/b', cacheClaim: c}}, cpu: {{coresPerReplica: {{min: 2}}, fallback: Reserved}}}}}}"
    );
    let snapshot = Snapshot::from_yaml(&[&[service.as_str()], others].concat().join("\n---\n"));
    let defaults = Defaults { image_architectures: vec!["amd64".into()], ..Defaults::example() };
    let service = &snapshot.all.services[0];
    check(&Context { snapshot: &snapshot, defaults: &defaults, service, revisions: &Default::default(), loads: None })
}

fn replica(context: &Context, role: Role) -> Pod {
    context.revision(role).unwrap().pod(context, 0, None, 1)
}

fn routers(context: &Context) -> Deployment {
    router::deployment(context, &ObjectMeta::default(), &Rules::default())
}

fn router(context: &Context) -> Pod {
    let PodTemplateSpec { metadata, spec } = routers(context).spec.unwrap().template;
    Pod { metadata: metadata.unwrap(), spec, status: None }
}

/// Follows `injectRequired` in Istio's `pkg/kube/inject/inject.go`, for a namespace that has injection on.
fn gets_sidecar(pod: &Pod) -> bool {
    let key = "sidecar.istio.io/inject";
    pod.labels().get(key).or(pod.annotations().get(key)).is_none_or(|wish| wish == "true")
}

#[test]
fn istio_sees_clients_requests_and_nothing_that_is_sent_to_a_pods_address() {
    check("annotations: {traffic.sidecar.istio.io/excludeInboundPorts: '81'}", &[], |context| {
        let router = router(context);
        assert!(gets_sidecar(&router) && !gets_sidecar(&replica(context, Role::Surplus)));
        assert_eq!(router.annotations()["traffic.sidecar.istio.io/excludeInboundPorts"], "81,9090");
        assert_eq!(router.annotations()["traffic.sidecar.istio.io/includeOutboundIPRanges"], "");
    });
    for place in ["labels", "annotations"] {
        let wish = format!("{place}: {{sidecar.istio.io/inject: 'true'}}");
        assert!(check(&wish, &[], |context| gets_sidecar(&replica(context, Role::Surplus))));
    }
}

/// With `holdApplicationUntilProxyStarts`, `reorderPod` in Istio's `pkg/kube/inject/webhook.go` puts the sidecar first.
#[test]
fn a_replica_is_found_at_its_own_port_and_its_ipv6_address() {
    let pod = "{kind: Pod, status: {podIP: 'fd00::7', conditions: [{type: Ready, status: 'True'}]},
        spec: {containers: [{name: istio-proxy, ports: [{name: http-envoy-prom, containerPort: 15090}]},
          {name: own, ports: [{containerPort: 8080}, {name: grpc, containerPort: 8081}]}]},
        metadata: {name: p, namespace: a, labels: {gleaner.dev/role: reserved}, ownerReferences: [{uid: s, controller: true}]}}";
    let list = check("", &[pod], |context| json!(router::backends(context, &[], |_| 0)));
    assert_eq!(list["backends"][0]["address"], "[fd00::7]:8080");
    assert_eq!(list["backends"][0]["grpcPort"], 8081);
}

/// Where a namespace has a LocalQueue named `default`, `Default` in Kueue's `pkg/controller/jobs/pod/pod_webhook.go`
/// labels and gates each pod.
#[test]
fn a_replica_that_kueue_holds_keeps_its_place_and_is_reported() {
    let name = check("", &[], |context| replica(context, Role::Surplus).name_any());
    let gated = format!(
        "{{kind: Pod, spec: {{containers: [], schedulingGates: [{{name: kueue.x-k8s.io/admission}}]}},
          status: {{conditions: [{{type: PodScheduled, status: 'False', reason: SchedulingGated, lastTransitionTime: '2030-01-01T00:00:00Z'}}]}},
          metadata: {{name: {name}, namespace: a, creationTimestamp: '2030-01-01T00:00:00Z', ownerReferences: [{{uid: s, controller: true}}],
            labels: {{gleaner.dev/role: surplus, kueue.x-k8s.io/queue-name: default}}, annotations: {{gleaner.dev/planned-node: n}}}}}}"
    );
    check("", &[&gated], |context| {
        let actions = pools::actions(context, 1, None, &mut Placer::default(), &mut Vec::new());
        assert!(actions.delete.is_empty());
        assert_eq!(Vec::from_iter(actions.create.iter().map(|(role, _)| *role)), [Role::Reserved]);
        let ready = status::status(context, Size { replicas: 1, cores: 2 }, &[], None, &Default::default(), None)
            .conditions
            .remove(0);
        assert!(ready.reason == "Queued" && ready.message.contains("LocalQueue default"), "{ready:?}");
    });
    let queue = check("labels: {kueue.x-k8s.io/queue-name: q}", &[], |context| routers(context).labels().clone());
    assert_eq!(queue["kueue.x-k8s.io/queue-name"], "q");
}

/// The rules are those of `scc-restricted-v2.yaml` in openshift/cluster-kube-apiserver-operator.
#[test]
fn every_pod_fits_openshifts_restricted_v2() {
    const VOLUMES: [&str; 6] = ["configMap", "downwardAPI", "emptyDir", "persistentVolumeClaim", "projected", "secret"];
    let namespace =
        "{kind: Namespace, metadata: {name: a, annotations: {openshift.io/sa.scc.uid-range: 1000680000/10000}}}";
    let pods = check("", &[namespace], |it| [router(it), replica(it, Role::Surplus), replica(it, Role::Reserved)]);
    for spec in pods.map(|pod| json!(pod.spec)) {
        let of_pod = &spec["securityContext"];
        let of_container = &spec["containers"][0]["securityContext"];
        assert!([Value::Null, json!(1_000_680_000)].contains(&of_pod["fsGroup"]), "{of_pod}");
        assert_eq!(of_pod["seccompProfile"]["type"], "RuntimeDefault");
        assert_eq!(of_container["allowPrivilegeEscalation"], false);
        assert_eq!(of_container["capabilities"], json!({"drop": ["ALL"]}));
        for field in ["runAsUser", "seLinuxOptions", "privileged", "hostPID", "hostIPC", "hostNetwork"] {
            assert!([&spec, of_pod, of_container].iter().all(|it| it[field].is_null()), "{field}");
        }
        let mut volumes = spec["volumes"].as_array().unwrap().iter();
        assert!(volumes.all(|volume| VOLUMES.iter().any(|kind| volume[kind].is_object())));
    }
}

#[test]
fn pods_keep_off_an_architecture_that_the_image_lacks_and_ask_for_one_cpu_for_an_arm_core() {
    let node = |name| format!("{{kind: Node, metadata: {{name: {name}, labels: {{kubernetes.io/arch: {name}}}}}}}");
    let grace = "{kind: NodePlan, metadata: {name: arm64}, spec: {},
        status: {cores: {topology: {cpus: 72, cores: 72, numaNodes: 1}}}}";
    check("", &[&node("amd64"), &node("arm64"), grace], |context| {
        let reserved = replica(context, Role::Reserved).spec.unwrap();
        assert_eq!(pods::requested_by(&reserved, "cpu"), 2.0);
        for spec in [reserved, router(context).spec.unwrap()] {
            let admitted = context.snapshot.all.nodes.iter().filter(|node| nodes::admits(node, &spec));
            assert_eq!(Vec::from_iter(admitted.map(|node| nodes::name(node))), ["amd64"]);
        }
    });
}
