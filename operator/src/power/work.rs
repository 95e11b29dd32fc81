//! What keeps a node on.

use std::collections::HashSet;

use gleaner_crds::names;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt;

use crate::cluster::{
    PowerRecord, Snapshot,
    draining::{DrainClass, drain_class},
    gpus::GpuRequest,
    nodes, pods, readiness,
};

const HOST_RESOURCES: [&str; 2] = ["cpu", "memory"];

/// A room holds what a node has left once it is awake.
struct Room<'a> {
    node: &'a Node,
    record: PowerRecord,
    gpus: u32,
    host: [f64; 2],
}

impl<'a> Room<'a> {
    fn on(snapshot: &Snapshot, node: &'a Node) -> Self {
        let record = PowerRecord::of(node);
        let in_use = snapshot.pods_for(node).map(|pod| snapshot.gpus_held(pod, names::NVIDIA_GPU));
        let gpus = in_use.fold(record.gpus_of(snapshot, node), u32::saturating_sub);
        let host = HOST_RESOURCES.map(|resource| {
            let held: f64 = snapshot.pods_for(node).map(|pod| pods::requested(pod, resource)).sum();
            (nodes::allocatable(node, resource) - held).max(0.0)
        });
        Self { node, record, gpus, host }
    }
}

pub(super) fn has_work(snapshot: &Snapshot, node: &Node) -> bool {
    let trains = snapshot.plan(&node.name_any()).is_some_and(|plan| !plan.spec.cores.trainers.is_empty());
    trains || snapshot.pods_for(node).any(|pod| drain_class(snapshot, pod) == DrainClass::Work)
}

/// Returns the candidates that pending GPU pods are waiting for. Nodes that are on or waking are counted first, since
/// the pods may be waiting only for the rest of their gang.
pub(super) fn wanted_by_pending_pods(snapshot: &Snapshot, candidates: &[&Node]) -> HashSet<String> {
    let pending = pending_gpu_pods(snapshot);
    let mut wanted = HashSet::new();
    if pending.is_empty() {
        return wanted;
    }
    let mut rooms: Vec<_> = candidates.iter().map(|node| Room::on(snapshot, node)).collect();
    rooms.retain(|room| room.record.phase != super::Phase::Failed);
    rooms.sort_by_key(|room| readiness(room.record.phase));
    for (spec, request) in pending {
        let host = HOST_RESOURCES.map(|resource| pods::requested_by(spec, resource));
        let room = rooms.iter_mut().find(|room| {
            room.gpus >= request.count
                && room.host.iter().zip(host).all(|(left, needed)| *left >= needed)
                && snapshot.hands_out(room.node, &request)
                && room.record.admits_once_awake(room.node, spec)
        });
        if let Some(room) = room {
            room.gpus -= request.count;
            room.host.iter_mut().zip(host).for_each(|(left, needed)| *left -= needed);
            wanted.insert(room.node.name_any());
        }
    }
    wanted
}

/// Returns the spec and the request of each pod that asks for whole GPUs, and that the scheduler has refused.
fn pending_gpu_pods(snapshot: &Snapshot) -> Vec<(&PodSpec, GpuRequest)> {
    let is_pending = |pod: &&Pod| {
        snapshot.claimed_node(pod).is_none() && pods::unschedulable(pod).is_some() && !pods::is_terminating(pod)
    };
    let requests = snapshot.all.pods.iter().map(|pod| &**pod).filter(is_pending).filter_map(|pod| {
        let spec = pod.spec.as_ref()?;
        Some((spec, snapshot.gpu_request(pod.metadata.namespace.as_deref(), spec)))
    });
    requests.filter(|(_, request)| request.count > 0 && !request.is_for_slices()).collect()
}
