//! What draining a node would mean for each of its pods.

use gleaner_crds::names;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Snapshot, pods};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DrainClass {
    /// The pod is part of the node, and stops with it.
    PartOfNode,
    Evictable,
    /// The pod keeps the node on.
    Work,
}

pub fn drain_class(snapshot: &Snapshot, pod: &Pod) -> DrainClass {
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
        () if pods::requested(pod, names::NVIDIA_GPU) > 0.0 => DrainClass::Work,
        () if is_of_the_node => DrainClass::PartOfNode,
        () if is_safe || (snapshot.is_router(pod) && has_twin()) => DrainClass::Evictable,
        () => DrainClass::Work,
    }
}
