use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use gleaner_crds::{PlannedBorrower, names};
use gleaner_policy::fleet::admission::{Allowance, Request, admit};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use crate::cluster::{Snapshot, pods};

const MAX_CORES: u32 = 1024;

/// Returns each node's borrowers that `GleanerConfig` admits, highest priority first and then oldest first.
pub(super) fn by_node(snapshot: &Snapshot, all: &[&Pod]) -> HashMap<String, Vec<PlannedBorrower>> {
    let mut by_namespace = BTreeMap::<String, Vec<&Pod>>::new();
    for pod in all {
        by_namespace.entry(pod.namespace().unwrap_or_default()).or_default().push(pod);
    }

    let mut admitted = Vec::new();
    for (namespace, mut borrowers) in by_namespace {
        let Some(rule) = snapshot.borrower_rule(&namespace) else { continue };
        let rank = |pod: &Pod| {
            let priority = annotation::<i32>(pod, names::PRIORITY_ANNOTATION).unwrap_or(0);
            (Reverse(priority.min(rule.max_priority.unwrap_or(i32::MAX))), pod.creation_timestamp())
        };
        borrowers.sort_by_cached_key(|pod| rank(pod));
        let requests: Vec<_> = borrowers.iter().map(|pod| request(pod)).collect();
        let allowance = rule.allowance();
        let ceilings = borrowers.into_iter().zip(admit(&requests, allowance));
        admitted.extend(ceilings.filter_map(|(pod, ceiling)| {
            let rank = rank(pod);
            let Reverse(priority) = rank.0;
            Some((rank, pod, planned(snapshot, pod, ceiling?, allowance, priority)))
        }));
    }
    admitted.sort_by(|a, b| a.0.cmp(&b.0));

    let mut by_node = HashMap::<_, Vec<_>>::new();
    for (_, pod, planned) in admitted {
        by_node.entry(pods::node(pod).unwrap_or_default().to_owned()).or_default().push(planned);
    }
    by_node
}

/// Returns what the pod asks to borrow. Each slot of offline work counts as a core, and such work would grow to any
/// size.
fn request(pod: &Pod) -> Request {
    let floor = pods::requested(pod, names::SURPLUS_CORES) as u32;
    let is_offline = floor == 0;
    let min_cores = if is_offline { pods::requested(pod, names::OFFLINE_SLOTS) as u32 } else { floor };
    let wanted = if is_offline { MAX_CORES } else { annotation(pod, names::MAX_CORES_ANNOTATION).unwrap_or(0) };
    Request {
        min_cores,
        max_cores: wanted.min(MAX_CORES).max(min_cores),
        is_offline,
        memory_bytes: pods::memory_cap(pod),
    }
}

/// Returns the replica's even share of the cores that its service needs.
fn wanted_cores(snapshot: &Snapshot, pod: &Pod) -> Option<u32> {
    let status = snapshot.service_of(pod)?.status.as_ref()?;
    Some(status.wanted_cores.unsigned_abs().div_ceil(status.wanted_replicas.max(1) as u32))
}

fn planned(snapshot: &Snapshot, pod: &Pod, ceiling: u32, allowance: Allowance, priority: i32) -> PlannedBorrower {
    let request = request(pod);
    let is_unlimited = request.is_offline && allowance.cores.is_none();
    PlannedBorrower {
        pod: pods::reference(pod),
        min_cores: if request.is_offline { 0 } else { request.min_cores as i32 },
        max_cores: if is_unlimited { 0 } else { ceiling as i32 },
        wanted_cores: wanted_cores(snapshot, pod).unwrap_or(0).min(ceiling) as i32,
        offline_slots: pods::requested(pod, names::OFFLINE_SLOTS) as i32,
        priority,
        memory_bytes: request.memory_bytes as i64,
        freezable: is_freezable(pod),
    }
}

/// Returns true if the pod can safely be frozen. A frozen pod cannot start a container, handle SIGTERM or answer a
/// probe. Our own replicas should fail their readiness probe while they have no cores.
fn is_freezable(pod: &Pod) -> bool {
    let is_ours = pod.labels().contains_key(names::ONLINE_INFERENCE_LABEL);
    let is_probed = |container: &Container| {
        container.liveness_probe.is_some()
            || container.startup_probe.is_some()
            || (container.readiness_probe.is_some() && !is_ours)
    };
    pods::running_since(pod).is_some()
        && !pods::is_terminating(pod)
        && !pod.spec.iter().flat_map(pods::long_running).any(is_probed)
}

fn annotation<T: std::str::FromStr>(pod: &Pod, name: &str) -> Option<T> {
    pod.annotations().get(name)?.parse().ok()
}
