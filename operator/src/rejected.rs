//! Removes borrowers that the kubelet rejected. A ReplicaSet replaces them but never deletes them, so they would pile
//! up.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    cluster::{Snapshot, live_shared, pods},
    pass::Pass,
};

/// A rejected pod is kept for this long, so that it can be noticed.
const KEPT_FOR: Duration = Duration::from_secs(60);

pub async fn clear_away(pass: &mut Pass<'_>) {
    let snapshot = pass.snapshot.clone();
    for pod in leftovers(&snapshot) {
        pass.start("evict", pod.clone(), async |writer, _, pod| writer.evict(pod, "the kubelet rejected it").await)
            .await;
    }
}

fn leftovers(snapshot: &Snapshot) -> impl Iterator<Item = &Arc<Pod>> {
    live_shared(&snapshot.all.pods).filter(|pod| {
        let reason = pod.status.as_ref().and_then(|status| status.reason.as_deref()).unwrap_or_default();
        (reason == "UnexpectedAdmissionError" || reason.starts_with("OutOfgleaner.dev/"))
            && pods::has_finished(pod)
            && pods::is_borrower(pod)
            && pod.owner_references().iter().any(|owner| owner.kind == "ReplicaSet")
            && pod.metadata.creation_timestamp.as_ref().is_some_and(|created| snapshot.age(created) >= KEPT_FOR)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_replica_sets_rejected_borrowers_are_cleared_away() {
        let rejected = "{kind: Pod, status: {phase: Failed, reason: UnexpectedAdmissionError},
            metadata: {name: p, creationTimestamp: '2030-01-01T00:05:00Z', ownerReferences: [{kind: ReplicaSet}]},
            spec: {containers: [{name: c, resources: {limits: {gleaner.dev/offline-slots: 1}}}]}}";
        let count = |(from, to)| leftovers(&Snapshot::from_yaml(&rejected.replace(from, to))).count();
        assert_eq!([("", ""), ("UnexpectedAdmissionError", "OutOfgleaner.dev/offline-slots")].map(count), [1, 1]);
        let spared = [("ReplicaSet", "Job"), ("gleaner.dev", "nvidia.com"), ("00:05", "00:10"), ("Unexpected", "")];
        assert_eq!(spared.map(count), [0; 4]);
    }
}
