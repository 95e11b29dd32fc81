use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use gleaner_crds::{PlannedBorrower, names, quantity_value};
use gleaner_policy::admission::{CoreRange, admit};
use k8s_openapi::{
    api::core::v1::{Container, Pod},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;

use crate::cluster::{Snapshot, pods};

/// For a borrower that has neither the annotation nor a memory limit.
const DEFAULT_MEMORY_BYTES: f64 = (1u64 << 30) as f64;
const MAX_MEMORY_BYTES: f64 = (1u64 << 50) as f64;
const MAX_CORES: u32 = 1024;

/// The borrowers that `GleanerConfig` admits: highest priority first, then oldest first.
pub(super) fn by_node(snapshot: &Snapshot) -> HashMap<String, Vec<PlannedBorrower>> {
    let mut by_namespace = BTreeMap::<String, Vec<&Pod>>::new();
    for pod in snapshot.all.pods.iter().filter(|pod| pods::is_placed(pod) && pods::is_borrower(pod)) {
        by_namespace.entry(pod.namespace().unwrap_or_default()).or_default().push(pod);
    }

    let mut admitted = Vec::new();
    for (namespace, mut borrowers) in by_namespace {
        let Some(rule) = snapshot.borrower_rule(&namespace) else { continue };
        let rank = |pod: &Pod| {
            let priority = annotation::<i32>(pod, names::PRIORITY_ANNOTATION).unwrap_or(0);
            (Reverse(priority.min(rule.max_priority.unwrap_or(i32::MAX))), pod.creation_timestamp())
        };
        borrowers.sort_by_key(|pod| rank(pod));
        let requests: Vec<_> = borrowers.iter().map(|pod| requested_cores(pod)).collect();
        let ranges = admit(&requests, rule.max_cores.map(i32::unsigned_abs));
        admitted.extend(borrowers.into_iter().zip(ranges).filter_map(|(pod, cores)| Some((rank(pod), pod, cores?))));
    }
    admitted.sort_by(|a, b| a.0.cmp(&b.0));

    let mut by_node = HashMap::<_, Vec<_>>::new();
    for ((Reverse(priority), _), pod, cores) in admitted {
        by_node
            .entry(pods::node(pod).unwrap_or_default().to_owned())
            .or_default()
            .push(planned(snapshot, pod, cores, priority));
    }
    by_node
}

fn requested_cores(pod: &Pod) -> CoreRange {
    let min = pods::requested(pod, names::SURPLUS_CORES) as u32;
    let max = annotation::<u32>(pod, names::MAX_CORES_ANNOTATION).filter(|_| min > 0).unwrap_or(0);
    CoreRange { min, max: max.min(MAX_CORES).max(min) }
}

/// An even share of what its service needs.
fn wanted_cores(snapshot: &Snapshot, pod: &Pod) -> Option<u32> {
    let status = snapshot.service_of(pod)?.status.as_ref()?;
    Some(status.wanted_cores.unsigned_abs().div_ceil(status.wanted_replicas.max(1) as u32))
}

fn planned(snapshot: &Snapshot, pod: &Pod, cores: CoreRange, priority: i32) -> PlannedBorrower {
    let asked = annotation(pod, names::MEMORY_ANNOTATION)
        .and_then(|text| quantity_value(&Quantity(text)))
        .filter(|bytes| *bytes > 0.0);
    PlannedBorrower {
        pod: pods::reference(pod),
        min_cores: cores.min as i32,
        max_cores: cores.max as i32,
        wanted_cores: wanted_cores(snapshot, pod).unwrap_or(0).min(cores.max) as i32,
        offline_slots: pods::requested(pod, names::OFFLINE_SLOTS) as i32,
        priority,
        memory_bytes: pods::memory_limit(pod).or(asked).unwrap_or(DEFAULT_MEMORY_BYTES).min(MAX_MEMORY_BYTES) as i64,
        freezable: is_freezable(pod),
    }
}

/// A frozen pod cannot start a container, handle SIGTERM or answer a probe. Our own replicas
/// should fail their readiness probe while they have no cores.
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
