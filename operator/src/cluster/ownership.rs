//! Who owns a pod. A tenant can give a pod any label or annotation, so none of Gleaner's own is trusted until it has
//! been checked here.

use std::time::Duration;

use gleaner_crds::{OfflineInference, OnlineInference, names};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Snapshot, is_controlled_by, pods, snapshot::named};

/// A router's role label has this value.
pub const ROUTER_ROLE: &str = "router";

/// A tenant can forge an owner reference to its own service, so room is held for no longer than scheduling takes.
const LONGEST_CLAIM: Duration = Duration::from_secs(60);

/// A role says what a service's replica runs on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The replica runs on lent cores.
    Surplus,
    /// The replica runs on ordinary CPU requests, while there is no surplus.
    Reserved,
    Gpu,
}

impl Role {
    const ALL: [Self; 3] = [Self::Surplus, Self::Reserved, Self::Gpu];

    pub fn name(self) -> &'static str {
        match self {
            Self::Surplus => "surplus",
            Self::Reserved => "reserved",
            Self::Gpu => "gpu",
        }
    }

    /// Reads the label of a pod that is already known to be a service's. For any other, use [`Snapshot::replica_role`].
    pub fn of(pod: &Pod) -> Option<Self> {
        let label = pod.labels().get(names::ROLE_LABEL)?;
        Self::ALL.into_iter().find(|role| role.name() == label)
    }
}

impl Snapshot {
    /// Returns true if the pod has this agent's label and is in the operator's own namespace.
    pub fn is_agent(&self, pod: &Pod, agent: &str) -> bool {
        pod.metadata.namespace.as_deref() == Some(self.own_namespace())
            && pods::has_label(pod, (names::COMPONENT_LABEL, agent))
    }

    /// Returns the service that controls the pod.
    pub fn service_of(&self, pod: &Pod) -> Option<&OnlineInference> {
        self.service_named_by(pod).filter(|service| is_controlled_by(pod, *service))
    }

    /// Returns the pod's role, or `None` unless a service controls the pod.
    pub fn replica_role(&self, pod: &Pod) -> Option<Role> {
        Role::of(pod).filter(|_| self.service_of(pod).is_some())
    }

    /// Returns true if the pod is labelled as the router of a service in its own namespace. Ownership is not checked,
    /// since a router's controller is a ReplicaSet.
    pub fn is_router(&self, pod: &Pod) -> bool {
        pods::has_label(pod, (names::ROLE_LABEL, ROUTER_ROLE)) && self.service_named_by(pod).is_some()
    }

    /// Returns the batch job that the pod's label names in its own namespace, unless that job is being deleted. The
    /// label is used since most workers are controlled by a Job, not by the `OfflineInference`.
    pub fn batch_of(&self, pod: &Pod) -> Option<&OfflineInference> {
        let name = pod.labels().get(names::OFFLINE_INFERENCE_LABEL)?;
        let batch = named(&self.all.batches, pod.metadata.namespace.as_deref(), name);
        batch.filter(|it| it.metadata.deletion_timestamp.is_none())
    }

    /// Returns the node that the pod is on, or on which room is held for it. Room is held only for the pods that the
    /// operator itself sends to nodes, and for a borrower only if its namespace may borrow.
    pub fn claimed_node<'a>(&self, pod: &'a Pod) -> Option<&'a str> {
        let is_backup = || self.batch_of(pod).is_some_and(|batch| is_controlled_by(pod, batch));
        let is_allowed =
            || !pods::is_borrower(pod) || self.borrower_rule(&pod.namespace().unwrap_or_default()).is_some();
        let is_recent = || pod.metadata.creation_timestamp.as_ref().is_none_or(|at| self.age(at) < LONGEST_CLAIM);
        let was_sent = || (self.replica_role(pod).is_some() || is_backup()) && !pods::is_terminating(pod);
        pods::node(pod).or_else(|| pods::intended_node(pod).filter(|_| was_sent() && is_allowed() && is_recent()))
    }

    fn service_named_by(&self, pod: &Pod) -> Option<&OnlineInference> {
        let name = pod.labels().get(names::ONLINE_INFERENCE_LABEL)?;
        named(&self.all.services, pod.metadata.namespace.as_deref(), name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLUSTER: &str = "{kind: Node, metadata: {name: n}}
---
{kind: Namespace, metadata: {name: a, labels: {borrows: 'yes'}}}
---
{kind: GleanerConfig, metadata: {name: default}, spec: {borrowers: [{namespaceSelector: {matchLabels: {borrows: 'yes'}}}]}}
---
{kind: OnlineInference, metadata: {name: web, namespace: a}, spec: {slo: [{target: 1s}]}}
---
{kind: Pod, spec: {containers: [{name: c, resources: {limits: {gleaner.dev/surplus-cores: 999}}}]}, metadata: {
  name: p, namespace: a, annotations: {gleaner.dev/planned-node: n},
  labels: {gleaner.dev/online-inference: web, gleaner.dev/role: surplus},
  ownerReferences: [{apiVersion: v, kind: OnlineInference, name: web, uid: web, controller: true}]}}";

    fn pods_counted(from: &str, to: &str) -> usize {
        let snapshot = Snapshot::from_yaml(&CLUSTER.replacen(from, to, 1));
        snapshot.pods_for(&snapshot.all.nodes[0]).count()
    }

    #[test]
    fn room_is_held_only_for_a_replica_that_may_run() {
        assert_eq!(pods_counted("", ""), 1);
        for (from, to) in [
            ("controller: true", "controller: false"),
            ("uid: web", "uid: another"),
            ("name: p, namespace: a", "name: p, namespace: b"),
            ("role: surplus", "role: other"),
            ("labels: {borrows: 'yes'}", "labels: {}"),
            ("name: p,", "name: p, creationTimestamp: '2030-01-01T00:08:00Z',"),
            ("name: p,", "name: p, deletionTimestamp: '2030-01-01T00:00:00Z',"),
        ] {
            assert_eq!(pods_counted(from, to), 0, "{to}");
        }
    }
}
