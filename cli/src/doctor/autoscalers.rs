//! What keeps Karpenter from adding a node for a short service, and where an autoscaler would fight node power.

use gleaner_crds::OnlineInference;
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::DynamicObject};

use super::{Check, Facts, Finding};
use crate::objects::label;

const CHECK: Check = Check("Autoscalers");
const HOSTNAME: &str = "kubernetes.io/hostname";
const KEEP_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// Karpenter and its providers know labels of such domains without a NodePool's help.
const WELL_KNOWN: [&str; 5] = ["kubernetes.io", "karpenter.", "k8s.aws", "eks.amazonaws.com", "kubernetes.azure.com"];

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let mut images = facts.pods.iter().flat_map(|pod| &pod.spec).flat_map(|it| &it.containers).flat_map(|it| &it.image);
    let has_cluster_autoscaler = images.any(|image| image.contains("cluster-autoscaler"));
    let powered = facts.node_power().into_iter().flat_map(|it| &it.nodes).filter_map(|it| facts.node(&it.name));
    let mut findings =
        Vec::from_iter(powered.filter_map(|it| Some(rival(it, has_cluster_autoscaler)?.about(it.name_any()))));
    if !facts.karpenter_pools.is_empty() {
        findings.extend(unreachable_selector(facts));
        findings.extend(facts.judged_services().filter(|it| names_a_host(it)).map(|service| {
            let message = format!("it selects by {HOSTNAME}, so Karpenter adds no node for it");
            CHECK.warn(message, "select by another label").about_object(&service.metadata)
        }));
    }
    findings
}

fn rival(node: &Node, has_cluster_autoscaler: bool) -> Option<Finding> {
    if label(node, "karpenter.sh/nodepool").is_some() {
        return Some(CHECK.fail("Karpenter and nodePower both manage it", "take it out of nodePower"));
    }
    (has_cluster_autoscaler && node.annotations().get(KEEP_ANNOTATION).is_none_or(|it| it != "true")).then(|| {
        let fix =
            format!("if it is in a node group, take it out of nodePower; otherwise annotate it {KEEP_ANNOTATION}=true");
        CHECK.warn("the cluster autoscaler may remove it while nodePower has it off", fix)
    })
}

fn unreachable_selector(facts: &Facts) -> Option<Finding> {
    let wanted = facts.config.as_ref()?.spec.node_selector.as_ref()?.match_labels.as_ref()?;
    let suits = |pool: &DynamicObject| wanted.iter().all(|(key, value)| may_set(pool, key, value));
    (!facts.karpenter_pools.iter().any(suits)).then(|| {
        let message =
            "no NodePool gives its nodes the labels of GleanerConfig's nodeSelector, so a short service gets no node";
        CHECK.warn(message, "add them to a GPU NodePool's spec.template.metadata.labels")
    })
}

fn may_set(pool: &DynamicObject, key: &str, value: &str) -> bool {
    let template = &pool.data["spec"]["template"];
    if let Some(own) = template["metadata"]["labels"][key].as_str() {
        return own == value;
    }
    match template["spec"]["requirements"].as_array().into_iter().flatten().find(|it| it["key"] == key) {
        Some(rule) => {
            let is_listed = rule["values"].as_array().is_some_and(|values| values.iter().any(|it| it == value));
            match rule["operator"].as_str() {
                Some("In") => is_listed,
                Some("NotIn") => !is_listed,
                operator => operator != Some("DoesNotExist"),
            }
        }
        None => key != HOSTNAME && WELL_KNOWN.iter().any(|domain| key.contains(domain)),
    }
}

fn names_a_host(service: &OnlineInference) -> bool {
    let Some(pod) = service.spec.gpu.as_ref().and_then(|gpu| gpu.template.as_ref()?.spec.as_ref()) else {
        return false;
    };
    let affinity = pod.affinity.iter().flat_map(|it| &it.node_affinity);
    let required = affinity.flat_map(|it| &it.required_during_scheduling_ignored_during_execution);
    let rules = required.flat_map(|it| &it.node_selector_terms).flat_map(|it| it.match_expressions.iter().flatten());
    let selected = pod.node_selector.iter().chain([&service.spec.pod.node_selector]).flat_map(|it| it.keys());
    selected.chain(rules.map(|rule| &rule.key)).any(|key| key == HOSTNAME)
}
