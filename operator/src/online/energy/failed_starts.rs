//! Where a service's replicas could not start, so that the plan tries somewhere else.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::api::core::v1::{Node, Pod};

use crate::{
    cluster::{Snapshot, nodes, pods},
    online::{Context, Role, replica::Revision},
};

const FIRST_BACKOFF: Duration = Duration::from_mins(10);
const LONGEST_BACKOFF: Duration = Duration::from_mins(60);
/// A failure older than this no longer lengthens the backoff.
const MEMORY: Duration = Duration::from_mins(180);
/// This is shorter than the time after which an unschedulable replica is deleted.
const REFUSED_FOR: Duration = Duration::from_secs(15);

/// A failure is blamed on the GPU type, unless another replica is ready on that type.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Culprit {
    Product(Option<String>),
    Node(String),
}

#[derive(Clone, Copy)]
struct Backoff {
    failed_at: Duration,
    length: Duration,
}

#[derive(Clone, Default)]
pub(super) struct FailedStarts {
    /// Failures count only against this generation of the service, so an edit is tried everywhere at once.
    generation: Option<i64>,
    /// A rollback changes the revision within a generation, and the good one is not to blame for the broken one.
    revision: String,
    culprits: BTreeMap<Culprit, Backoff>,
}

impl Culprit {
    fn product_of(snapshot: &Snapshot, node: &Node) -> Self {
        Self::Product(snapshot.gpu_product(node).map(Into::into))
    }

    fn covers(&self, snapshot: &Snapshot, node: &Node) -> bool {
        match self {
            Self::Product(product) => product.as_deref() == snapshot.gpu_product(node),
            Self::Node(name) => name == nodes::name(node),
        }
    }
}

/// Returns true if the scheduler will not allocate the pod's claims on its node. Only it evaluates their selectors.
fn has_refused_claims(snapshot: &Snapshot, pod: &Pod) -> bool {
    let refusal = pods::unschedulable(pod).filter(|(_, why)| why.contains("cannot allocate all claims"));
    refusal.is_some_and(|(since, _)| snapshot.age(since) >= REFUSED_FOR)
}

impl Backoff {
    fn holds(&self, now: Duration) -> bool {
        now < self.failed_at + self.length
    }
}

impl FailedStarts {
    pub fn observe(&mut self, context: &Context, revision: &Revision) {
        let now = context.now();
        let generation = context.service.metadata.generation;
        if self.generation != generation || self.revision != revision.name {
            *self = Self { generation, revision: revision.name.clone(), ..Self::default() };
        }
        let nodes_of = |is_chosen: &dyn Fn(&Pod) -> bool| -> Vec<&Node> {
            let chosen = context.replicas().filter(|pod| Role::of(pod) == Some(Role::Gpu) && is_chosen(pod));
            let current = chosen.filter(|pod| revision.slot_of(pod).is_some());
            current.filter_map(|pod| context.snapshot.node(pods::intended_node(pod)?)).collect()
        };
        let failed = nodes_of(&|pod| context.cannot_start(pod) || has_refused_claims(context.snapshot, pod));
        if failed.is_empty() && self.culprits.is_empty() {
            return;
        }
        let product_of = |node: &Node| Culprit::product_of(context.snapshot, node);
        let working: BTreeSet<_> = nodes_of(&pods::is_ready).into_iter().map(product_of).collect();
        self.culprits.retain(|culprit, it| !working.contains(culprit) && now.saturating_sub(it.failed_at) < MEMORY);
        for node in failed {
            let product = product_of(node);
            let culprit = if working.contains(&product) { Culprit::Node(nodes::name(node).into()) } else { product };
            // Replicas that fail together count as one failure.
            let length = self.culprits.get(&culprit).map_or(FIRST_BACKOFF, |earlier| {
                if earlier.holds(now) { earlier.length } else { (earlier.length * 2).min(LONGEST_BACKOFF) }
            });
            self.culprits.insert(culprit, Backoff { failed_at: now, length });
        }
    }

    /// Returns the names of those suitable nodes that are to get no new replica. Some node is always left, so that a
    /// service which has failed everywhere goes on trying, in the place where it failed longest ago.
    pub fn avoided<'a>(
        &self,
        snapshot: &Snapshot,
        suitable: impl Iterator<Item = &'a Node> + Clone,
    ) -> BTreeSet<String> {
        let now = snapshot.uptime;
        let mut culprits: Vec<_> = self.culprits.iter().filter(|(_, backoff)| backoff.holds(now)).collect();
        culprits.sort_by_key(|(_, backoff)| std::cmp::Reverse(backoff.failed_at));
        while !culprits.is_empty() {
            let is_covered = |node: &&Node| culprits.iter().any(|(culprit, _)| culprit.covers(snapshot, node));
            if !suitable.clone().all(|node| is_covered(&node)) {
                return suitable.filter(is_covered).map(|node| nodes::name(node).into()).collect();
            }
            culprits.pop();
        }
        BTreeSet::new()
    }

    /// Returns true if a replica has lately failed on this node, or on its type of GPU.
    pub fn blames(&self, snapshot: &Snapshot, node: &Node) -> bool {
        self.culprits.iter().any(|(culprit, backoff)| backoff.holds(snapshot.uptime) && culprit.covers(snapshot, node))
    }

    /// Returns true while a whole GPU type is suspect, since the template may then fail on a new node too.
    pub fn suspects_template(&self, now: Duration) -> bool {
        self.culprits.iter().any(|(culprit, backoff)| matches!(culprit, Culprit::Product(_)) && backoff.holds(now))
    }

    /// Returns the end of the `Planned` condition's message, which is empty unless a backoff holds.
    pub fn explain(&self, now: Duration) -> String {
        let names = self.culprits.iter().filter(|(_, backoff)| backoff.holds(now)).map(|(culprit, _)| match culprit {
            Culprit::Product(product) => product.as_deref().unwrap_or(super::sites::NO_PRODUCT),
            Culprit::Node(name) => name,
        });
        let names: Vec<_> = names.collect();
        if names.is_empty() { String::new() } else { format!("; a replica could not start on {}", names.join(", ")) }
    }
}
