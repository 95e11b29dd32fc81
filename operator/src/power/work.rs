//! What keeps a node on.

use std::collections::{HashMap, HashSet};

use gleaner_crds::names;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::Record;
use crate::{
    cluster::{Snapshot, nodes, pods},
    online::ROUTER_ROLE,
};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tie {
    /// It is part of the node, and stops with it.
    None,
    Evictable,
    Work,
}

pub fn tie(snapshot: &Snapshot, pod: &Pod) -> Tie {
    let is_of_the_node =
        pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()));
    let is_safe =
        pod.annotations().get(SAFE_TO_EVICT).is_some_and(|it| it == "true") && !pod.owner_references().is_empty();
    // Of two nodes that could go off, the first by name keeps its router, so that both never go at once.
    let stays = |twin: &Pod| {
        let mut listed = snapshot.config.node_power.iter().flat_map(|power| &power.nodes);
        pods::node(twin) < pods::node(pod) || listed.all(|node| Some(node.name.as_str()) != pods::node(twin))
    };
    let has_twin = || {
        snapshot
            .siblings(pod)
            .any(|other| pods::node(other) != pods::node(pod) && pods::is_ready(other) && stays(other))
    };
    match () {
        () if pods::requested(pod, names::NVIDIA_GPU) > 0.0 => Tie::Work,
        () if is_of_the_node => Tie::None,
        () if is_safe || (pods::has_label(pod, (names::ROLE_LABEL, ROUTER_ROLE)) && has_twin()) => Tie::Evictable,
        () => Tie::Work,
    }
}

pub(super) fn has_work(snapshot: &Snapshot, node: &Node) -> bool {
    let trains = snapshot.plan(&node.name_any()).is_some_and(|plan| !plan.spec.cores.trainers.is_empty());
    trains || snapshot.pods_for(node).any(|pod| tie(snapshot, pod) == Tie::Work)
}

/// The nodes, of these, that GPU pods wait for. Those that are on or waking are counted first, since the
/// pods may be waiting only for the rest of their gang.
pub(super) fn wanted_by_pending_pods(snapshot: &Snapshot, candidates: &[&Node]) -> HashSet<String> {
    let mut candidates: Vec<_> = candidates.iter().map(|node| (*node, Record::of(node))).collect();
    candidates.retain(|(_, record)| record.phase != super::Phase::Failed);
    candidates.sort_by_key(|(_, record)| super::readiness(record.phase));
    let mut taken = HashMap::<String, f64>::new();
    let is_pending = |pod: &&Pod| {
        pods::intended_node(pod).is_none() && pods::unschedulable(pod).is_some() && !pods::is_terminating(pod)
    };
    for pod in snapshot.all.pods.iter().map(AsRef::as_ref).filter(is_pending) {
        let gpus = pods::requested(pod, names::NVIDIA_GPU);
        let fits = |(node, record): &&(&Node, Record)| {
            let held = |resource| snapshot.pods_for(node).map(|pod| pods::requested(pod, resource)).sum::<f64>();
            let free = f64::from(nodes::gpus(node, record))
                - held(names::NVIDIA_GPU)
                - taken.get(&node.name_any()).unwrap_or(&0.0);
            let has_room = |resource| {
                pods::requested(pod, resource) <= (nodes::allocatable(node, resource) - held(resource)).max(0.0)
            };
            (gpus > 0.0 && free >= gpus && has_room("cpu") && has_room("memory"))
                && pod.spec.as_ref().is_some_and(|spec| nodes::admits_once_awake(node, record, spec))
        };
        if let Some((node, _)) = candidates.iter().find(fits) {
            *taken.entry(node.name_any()).or_default() += gpus;
        }
    }
    taken.into_keys().collect()
}
