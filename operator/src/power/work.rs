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
    let mut taken = HashMap::<String, u32>::new();
    let is_pending = |pod: &&Pod| {
        snapshot.claimed_node(pod).is_none() && pods::unschedulable(pod).is_some() && !pods::is_terminating(pod)
    };
    for pod in snapshot.all.pods.iter().map(AsRef::as_ref).filter(is_pending) {
        let Some(spec) = &pod.spec else { continue };
        let request = snapshot.gpu_request(pod.metadata.namespace.as_deref(), spec);
        if request.is_for_slices() {
            continue;
        }
        let fits = |(node, record): &&(&Node, PowerRecord)| {
            let held = |resource| snapshot.pods_for(node).map(|pod| pods::requested(pod, resource)).sum::<f64>();
            let in_use = snapshot.pods_for(node).map(|pod| snapshot.gpus_held(pod, names::NVIDIA_GPU));
            let free = in_use
                .chain(taken.get(&node.name_any()).copied())
                .fold(record.gpus_of(snapshot, node), u32::saturating_sub);
            let has_room = |resource| {
                pods::requested(pod, resource) <= (nodes::allocatable(node, resource) - held(resource)).max(0.0)
            };
            snapshot.hands_out(node, &request)
                && free >= request.count
                && has_room("cpu")
                && has_room("memory")
                && record.admits_once_awake(node, spec)
        };
        if let Some((node, _)) = candidates.iter().find(fits) {
            *taken.entry(node.name_any()).or_default() += request.count;
        }
    }
    taken.into_keys().collect()
}
