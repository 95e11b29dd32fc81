//! What keeps a node on.

use std::collections::{HashMap, HashSet};

use gleaner_crds::names;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::cluster::{
    PowerRecord, Snapshot,
    draining::{DrainClass, drain_class},
    nodes, pods, readiness,
};

pub(super) fn has_work(snapshot: &Snapshot, node: &Node) -> bool {
    let trains = snapshot.plan(&node.name_any()).is_some_and(|plan| !plan.spec.cores.trainers.is_empty());
    trains || snapshot.pods_for(node).any(|pod| drain_class(snapshot, pod) == DrainClass::Work)
}

/// Returns the candidates that pending GPU pods are waiting for. Nodes that are on or waking are counted first, since
/// the pods may be waiting only for the rest of their gang.
pub(super) fn wanted_by_pending_pods(snapshot: &Snapshot, candidates: &[&Node]) -> HashSet<String> {
    let mut candidates: Vec<_> = candidates.iter().map(|node| (*node, PowerRecord::of(node))).collect();
    candidates.retain(|(_, record)| record.phase != super::Phase::Failed);
    candidates.sort_by_key(|(_, record)| readiness(record.phase));
    let mut taken = HashMap::<String, f64>::new();
    let is_pending = |pod: &&Pod| {
        snapshot.claimed_node(pod).is_none() && pods::unschedulable(pod).is_some() && !pods::is_terminating(pod)
    };
    for pod in snapshot.all.pods.iter().map(AsRef::as_ref).filter(is_pending) {
        let gpus = pods::requested(pod, names::NVIDIA_GPU);
        let fits = |(node, record): &&(&Node, PowerRecord)| {
            let held = |resource| snapshot.pods_for(node).map(|pod| pods::requested(pod, resource)).sum::<f64>();
            let free =
                f64::from(record.gpus_of(node)) - held(names::NVIDIA_GPU) - taken.get(&node.name_any()).unwrap_or(&0.0);
            let has_room = |resource| {
                pods::requested(pod, resource) <= (nodes::allocatable(node, resource) - held(resource)).max(0.0)
            };
            (gpus > 0.0 && free >= gpus && has_room("cpu") && has_room("memory"))
                && pod.spec.as_ref().is_some_and(|spec| record.admits_once_awake(node, spec))
        };
        if let Some((node, _)) = candidates.iter().find(fits) {
            *taken.entry(node.name_any()).or_default() += gpus;
        }
    }
    taken.into_keys().collect()
}
