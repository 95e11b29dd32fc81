//! What draining a node would mean for each of its pods.

use gleaner_crds::names;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Snapshot, gpus, pods};

pub const SAFE_TO_EVICT: (&str, &str) = ("cluster-autoscaler.kubernetes.io/safe-to-evict", "true");
/// Karpenter counts a node as empty if all its pods cost this little to delete.
pub const FREE_TO_DISRUPT: (&str, &str) = ("controller.kubernetes.io/pod-deletion-cost", "-2147483647");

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
    let has = |(key, value): (&str, &str)| pod.annotations().get(key).is_some_and(|it| it == value);
    let is_safe = has(SAFE_TO_EVICT) && !pod.owner_references().is_empty();
    // Routers that have somewhere to go may all leave a node, since their disruption budget keeps one ready.
    let leaves_in_turn = || has(FREE_TO_DISRUPT) && snapshot.siblings(pod).count() > 1;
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
        () if pod.spec.as_ref().and_then(gpus::plugin_resource).is_some() => DrainClass::Work,
        () if snapshot.gpus_held(pod, names::NVIDIA_GPU) > 0 => DrainClass::Work,
        () if is_of_the_node => DrainClass::PartOfNode,
        // A claim may be for GPUs even if it cannot be read, as before Kubernetes 1.34.
        () if pod.spec.as_ref().is_some_and(gpus::has_claims) => DrainClass::Work,
        () if is_safe || (snapshot.is_router(pod) && (has_twin() || leaves_in_turn())) => DrainClass::Evictable,
        () => DrainClass::Work,
    }
}
