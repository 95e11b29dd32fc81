//! Facts about a node, and whether the scheduler would let a pod onto it.

use gleaner_crds::names;
use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration};
use kube::{ResourceExt, api::ObjectMeta};

use super::pods;

pub(super) fn trim(node: &mut Node) {
    if let Some(status) = &mut node.status {
        status.images = None;
        status.conditions.iter_mut().flatten().for_each(|condition| condition.last_heartbeat_time = None);
    }
}

/// Returns true if two trimmed nodes differ in more than their resource version. A thousand kubelets with no change to
/// report still write three times a second.
pub(super) fn is_relevant(before: &Node, after: &Node) -> bool {
    let unversioned = |node: &Node| ObjectMeta { resource_version: None, ..node.metadata.clone() };
    (unversioned(before), &before.spec, &before.status) != (unversioned(after), &after.spec, &after.status)
}

pub fn name(node: &Node) -> &str {
    node.metadata.name.as_deref().unwrap_or_default()
}

/// Returns true if NVIDIA's GPU operator, or our annotation, asks the driver's clients to let go of it: for an upgrade, a
/// change of MIG or a reset.
pub fn must_release_driver(node: &Node) -> bool {
    let is_mark = |(key, value): (&String, &String)| match key.as_str() {
        "nvidia.com/gpu-driver-upgrade-state" => {
            ["pod-deletion-required", "drain-required", "pod-restart-required"].contains(&value.as_str())
        }
        "nvidia.com/mig.config.state" => ["pending", "rebooting"].contains(&value.as_str()),
        key => key.starts_with("nvidia.com/gpu.deploy.") && value.contains("paused-for-"),
    };
    node.labels().iter().any(is_mark)
        || node.annotations().get(names::RELEASE_DRIVER_ANNOTATION).is_some_and(|it| it == "true")
}

pub fn allocatable(node: &Node, resource: &str) -> f64 {
    node.status.as_ref().and_then(|status| pods::amount(&status.allocatable, resource)).unwrap_or(0.0)
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Returns true if the pod's node selector, required node affinity and tolerations allow this node. A node that is
/// cordoned or not ready has a taint.
pub fn admits(node: &Node, pod: &PodSpec) -> bool {
    admits_despite(node, pod, |_| false)
}

pub(super) fn admits_despite(node: &Node, pod: &PodSpec, is_ignored: impl Fn(&Taint) -> bool) -> bool {
    let has_labels = pod.node_selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value));
    let node_affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        node_affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let has_affinity =
        required.is_none_or(|selector| selector.node_selector_terms.iter().any(|term| matches_term(node, term)));
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let is_tolerated = |taint: &Taint| {
        taint.effect == "PreferNoSchedule"
            || is_ignored(taint)
            || pod.tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint))
    };
    node.metadata.deletion_timestamp.is_none() && has_labels && has_affinity && taints.all(is_tolerated)
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let is_any_or = |field: &Option<String>, wanted: &str| text(field).is_empty() || text(field) == wanted;
    let has_value = text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value);
    is_any_or(&toleration.key, &taint.key) && is_any_or(&toleration.effect, &taint.effect) && has_value
}

fn matches_term(node: &Node, term: &NodeSelectorTerm) -> bool {
    term.match_expressions.iter().flatten().all(|rule| matches_rule(rule, node.labels().get(&rule.key)))
        && term.match_fields.iter().flatten().all(|rule| matches_rule(rule, node.metadata.name.as_ref()))
}

fn matches_rule(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use gleaner_crds::yaml;

    use super::*;

    #[test]
    fn a_heartbeat_is_no_news() {
        let node = |second: u32, label: &str, ready: &str| {
            let condition =
                format!("{{type: Ready, status: '{ready}', lastHeartbeatTime: '2030-01-01T00:00:0{second}Z'}}");
            let metadata = format!("{{resourceVersion: '{second}', labels: {{a: {label}}}}}");
            let mut node =
                yaml::from_str(&format!("{{metadata: {metadata}, status: {{conditions: [{condition}]}}}}")).unwrap();
            trim(&mut node);
            node
        };
        let later = [node(2, "b", "True"), node(2, "c", "True"), node(2, "b", "False")];
        assert_eq!(later.map(|later| is_relevant(&node(1, "b", "True"), &later)), [false, true, true]);
    }

    #[test]
    fn follows_the_schedulers_rules() {
        let node: Node = yaml::from_str(
            "{metadata: {name: a, labels: {memory: '40'}}, spec: {taints: [{key: gpu, value: x, effect: NoSchedule}]}}",
        )
        .unwrap();
        let admitted = |fields: &str| admits(&node, &yaml::from_str(&format!("{{containers: [], {fields}}}")).unwrap());
        let tolerant = "tolerations: [{operator: Exists}]";
        let needing = |rule: &str| {
            let terms = format!("{{nodeSelectorTerms: [{{matchExpressions: [{rule}]}}]}}");
            admitted(&format!(
                "{tolerant}, affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {terms}}}}}"
            ))
        };
        assert!(!admitted(""));
        assert!(admitted("tolerations: [{key: gpu, value: x}]"));
        assert!(!admitted("tolerations: [{key: gpu, value: y}]"));
        assert!(!admitted("tolerations: [{key: gpu, operator: Exists, effect: NoExecute}]"));
        assert!(!admitted(&format!("{tolerant}, nodeSelector: {{zone: a}}")));
        assert!(needing("{key: memory, operator: Gt, values: ['32']}"));
        assert!(!needing("{key: memory, operator: NotIn, values: ['40']}"));
    }
}
