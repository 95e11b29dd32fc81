//! Neither autoscaler can be installed here. Each double below follows the source that it cites: Karpenter's at
//! kubernetes-sigs/karpenter 226646810, and the cluster autoscaler's under `simulator/drainability/rules`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gleaner_e2e::cluster::{self, Namespace, has_condition, kubectl, text};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::{Value, json};

use crate::{FLEET, config, extra_node, operator, with_nodes};

const PAUSE: Duration = Duration::from_millis(200);
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns the first of the offered nodes that Karpenter would add for the pod.
fn karpenter_adds<'a>(pod: &Value, offers: &'a [Value]) -> Result<&'a Value> {
    // `IsProvisionable`, in pkg/utils/pod/scheduling.go.
    has_condition(pod, "PodScheduled=False/Unschedulable")?;
    let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let selectors = pod["spec"]["nodeSelector"].as_object().into_iter().flatten();
    let mut rules = Vec::from_iter(selectors.map(|(key, it)| json!({"key": key, "operator": "In", "values": [it]})));
    for term in items(&required["nodeSelectorTerms"]) {
        // `validateNodeSelectorTerm`, in pkg/controllers/provisioning/provisioner.go.
        ensure!(term["matchFields"].is_null(), "ignoring pod: matchFields is not supported");
        rules.extend(items(&term["matchExpressions"]).cloned());
    }
    // `IsRestrictedLabel`, in pkg/apis/v1/labels.go.
    for key in rules.iter().map(|rule| text(rule, "/key")) {
        let is_reserved =
            key.contains("karpenter.sh/") && !key.ends_with("/nodepool") && !key.ends_with("/capacity-type");
        ensure!(key != "kubernetes.io/hostname" && !is_reserved, "ignoring pod: the label {key} is not allowed");
    }
    // `Requirements.Compatible`, in pkg/scheduling/requirements.go: only a negative rule may name an unknown label.
    let allows = |offer: &Value, rule: &Value| {
        let label = &offer["metadata"]["labels"][text(rule, "/key")];
        let is_listed = items(&rule["values"]).any(|value| value == label);
        match text(rule, "/operator") {
            "In" => is_listed,
            "NotIn" => !is_listed,
            operator => label.is_null() == (operator == "DoesNotExist"),
        }
    };
    offers.iter().find(|offer| rules.iter().all(|rule| allows(offer, rule))).context("no instance type is compatible")
}

/// `Candidate.IsEmpty`, in pkg/controllers/disruption/types.go, and `EvictionCost`, in pkg/utils/disruption.
fn keeps_karpenter_away(pod: &Value) -> bool {
    let deletion_cost = text(pod, "/metadata/annotations/controller.kubernetes.io~1pod-deletion-cost");
    let priority = pod["spec"]["priority"].as_f64().unwrap_or(0.0);
    1.0 + deletion_cost.parse().unwrap_or(0.0) / 2_f64.powi(27) + priority / 2_f64.powi(25) > 0.0
}

/// The rules `safetoevict`, `replicated` and `localstorage`, in that order and with the default flags.
fn keeps_the_cluster_autoscaler_away(pod: &Value) -> bool {
    let is_safe = pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "true";
    let controller = text(pod, "/metadata/ownerReferences/0/kind");
    let is_replicated = ["ReplicationController", "Job", "ReplicaSet", "StatefulSet"].contains(&controller);
    let is_local =
        |it: &Value| it["hostPath"].is_object() || (it["emptyDir"].is_object() && it["emptyDir"]["medium"] != "Memory");
    !is_safe && (!is_replicated || items(&pod["spec"]["volumes"]).any(is_local))
}

fn instance(name: &str, instance_type: &str, mebibytes: u32, is_in_pilot: bool) -> Value {
    let mut node = extra_node(name, "Lean");
    let labels = &mut node["metadata"]["labels"];
    (labels[INSTANCE_TYPE], labels["karpenter.sh/nodepool"]) = (instance_type.into(), "gpus".into());
    (labels["nvidia.com/gpu.memory"], labels["pilot"]) = (mebibytes.to_string().into(), is_in_pilot.to_string().into());
    node
}

/// Waits until the pods with this label are ready, and are on just these nodes.
fn run_on(namespace: Namespace, label: &str, nodes: &[&str]) -> Result<Vec<Value>> {
    until(&format!("the pods with {label} run on {nodes:?}"), PAUSE, || {
        let pods = namespace.pods(label)?;
        pods.iter().try_for_each(|pod| has_condition(pod, "Ready=True"))?;
        let mut found = Vec::from_iter(pods.iter().map(|pod| text(pod, "/spec/nodeName")));
        found.sort();
        ensure!(found == nodes, "{found:?}");
        Ok(pods)
    })
}

#[test]
fn a_short_service_gets_a_node_of_a_type_that_suits_it_inside_the_selector() -> Result<()> {
    let nodes = [
        instance("full", "large", 80_000, true),
        instance("too-small", "small", 8_000, true),
        instance("outside", "large", 80_000, false),
    ];
    with_nodes("short", &nodes, |namespace| {
        FLEET.apply([config(json!({"nodeSelector": {"matchLabels": {"pilot": "true"}}}))])?;
        let _operator = operator(Faults::default())?;
        let mut service = manifests::gpu_service(namespace.0, "gpu");
        (service["spec"]["gpu"]["minReplicas"], service["spec"]["gpu"]["memory"]) = (2.into(), "20Gi".into());
        FLEET.apply([service])?;
        let offers = [("small", 8_000, true), ("large", 80_000, false), ("large", 80_000, true)]
            .map(|(instance_type, mebibytes, is_in_pilot)| instance("added", instance_type, mebibytes, is_in_pilot));
        let added = until("Karpenter would add a node", PAUSE, || {
            match &namespace.pods("gleaner.dev/role=gpu --field-selector spec.nodeName=")?[..] {
                [pending] => karpenter_adds(pending, &offers),
                pods => bail!("{} pods are pending", pods.len()),
            }
        })?;
        assert_eq!(*added, offers[2]);
        let status = namespace.wait_for("onlineinference gpu", "Planned=False/Short")?["status"].to_string();
        assert!(status.contains("GleanerConfig's nodeSelector"), "{status}");

        FLEET.apply([added.clone()])?;
        run_on(namespace, "gleaner.dev/role=gpu", &["added", "full"]).map(drop)
    })
}

#[test]
fn routers_and_reserved_replicas_let_an_idle_gpu_node_go_once_they_have_another() -> Result<()> {
    const OURS: &str = "gleaner.dev/online-inference=cpu";
    with_nodes("idle", &[extra_node("idle", "Lean")], |namespace| {
        let _operator = operator(Faults::default())?;
        let mut service = manifests::cpu_service(namespace.0, "cpu");
        service["spec"]["cpu"] = json!({"fallback": "Reserved", "maxReplicas": 1});
        service["spec"]["pod"] = json!({"nodeSelector": {"pool": "extra"}});
        FLEET.apply([service])?;
        let pods = run_on(namespace, OURS, &["idle"; 3])?;
        // Removing the only node that they can run on would just have it added again.
        assert!(pods.iter().all(keeps_karpenter_away) && pods.iter().any(keeps_the_cluster_autoscaler_away));
        until("one router at a time may be disrupted", PAUSE, || {
            let status = namespace.get("poddisruptionbudget cpu-router")?["status"].take();
            ensure!(status["currentHealthy"] == 2 && status["disruptionsAllowed"] == 1, "{status}");
            Ok(())
        })?;

        let mut plain = extra_node("plain", "");
        plain["metadata"]["labels"] = json!({"kubernetes.io/hostname": "plain", "pool": "extra"});
        ["capacity", "allocatable"].into_iter().for_each(|field| plain["status"][field]["nvidia.com/gpu"] = 0.into());
        FLEET.apply([plain])?;
        until("both autoscalers would remove the GPU node", PAUSE, || {
            let pods = cluster::get("pods --all-namespaces --field-selector spec.nodeName=idle")?;
            let mut own =
                items(&pods["items"]).filter(|it| text(it, "/metadata/ownerReferences/0/kind") != "DaemonSet");
            ensure!(!own.any(|pod| keeps_karpenter_away(pod) || keeps_the_cluster_autoscaler_away(pod)));
            Ok(())
        })?;
        kubectl("drain idle --ignore-daemonsets --delete-emptydir-data --timeout 120s")?;
        assert!(run_on(namespace, OURS, &["plain"; 3])?.iter().all(keeps_karpenter_away));
        Ok(())
    })
}
