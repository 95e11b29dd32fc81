//! Gathers what the placement policy needs to know of each node.

use std::{collections::HashMap, rc::Rc};

use gleaner_crds::names;
use gleaner_policy::fleet::placement::{self, Candidate};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::{
    Context, Failure, Role,
    energy::budget::{CpuAllowance, CpuAllowances},
    replica::Revision,
};
use crate::cluster::{
    Snapshot,
    draining::{DrainClass, drain_class},
    nodes, pods,
};

/// The placer remembers the pods placed in this pass, which the snapshot does not have yet.
#[derive(Default)]
pub(super) struct Placer {
    /// Each resource has a candidate for every node of the snapshot, shared by all services and built when first
    /// needed.
    candidates: HashMap<String, Vec<Candidate>>,
    /// The nodes of each service's new pods are listed under its UID.
    placed: HashMap<Option<String>, Vec<String>>,
    cpu_allowances: CpuAllowances,
}

impl Placer {
    pub fn within(cpu_allowances: CpuAllowances) -> Self {
        Self { cpu_allowances, ..Self::default() }
    }

    /// Returns what the power budget allows the service on CPUs, or `None` if that is all it wants.
    pub fn cpu_allowance(&self, context: &Context) -> Option<Rc<CpuAllowance>> {
        self.cpu_allowances.get(&context.service.metadata.uid).cloned()
    }

    pub fn best_node(
        &mut self,
        context: &Context,
        revision: &Revision,
        failures: &[Failure],
        is_open: &dyn Fn(&str) -> bool,
    ) -> Option<String> {
        let (resource, amount) = need(context, revision);
        let mut siblings = HashMap::<String, usize>::new();
        let own = context.replicas().filter(|pod| !pods::has_finished(pod)).filter_map(pods::intended_node);
        for node in own.chain(self.placed.get(&context.service.metadata.uid).into_iter().flatten().map(String::as_str))
        {
            *siblings.entry(node.into()).or_default() += 1;
        }
        let all = context.snapshot.all.nodes.iter().zip(self.candidates(context.snapshot, &resource).iter());
        let allowed = all.filter(|(node, it)| {
            it.free >= amount && is_open(nodes::name(node)) && may_start(context.snapshot, node, revision)
        });
        let (allowed, candidates): (Vec<_>, Vec<_>) = allowed
            .map(|(node, candidate)| {
                let siblings = siblings.get(nodes::name(node)).copied().unwrap_or(0);
                let failed_recently = failures.iter().any(|failure| failure.node == node.metadata.name);
                (node, Candidate { siblings, failed_recently, ..*candidate })
            })
            .unzip();
        let choose = if revision.role == Role::Gpu { placement::for_gpus } else { placement::for_cores };
        choose(&candidates, amount).map(|index| allowed[index].name_any())
    }

    pub fn fits_in_place_of(&mut self, context: &Context, revision: &Revision, old: &Pod) -> bool {
        let (resource, amount) = need(context, revision);
        let snapshot = context.snapshot;
        let free = pods::node(old).and_then(|node| self.candidate(snapshot, &resource, node)).map(|it| it.free);
        snapshot.node_of(old).zip(free).is_some_and(|(node, free)| {
            may_start(snapshot, node, revision) && free + held(snapshot, old, &resource) >= amount
        })
    }

    pub fn take(&mut self, context: &Context, revision: &Revision, node: &str) {
        let (resource, amount) = need(context, revision);
        if let Some(candidate) = self.candidate(context.snapshot, &resource, node) {
            (candidate.free, candidate.is_empty) = (candidate.free.saturating_sub(amount), false);
        }
        self.placed.entry(context.service.uid()).or_default().push(node.into());
    }

    fn candidate(&mut self, snapshot: &Snapshot, resource: &str, node: &str) -> Option<&mut Candidate> {
        let place = snapshot.all.nodes.binary_search_by_key(&node, |it| nodes::name(it)).ok()?;
        self.candidates(snapshot, resource).get_mut(place)
    }

    fn candidates(&mut self, snapshot: &Snapshot, resource: &str) -> &mut Vec<Candidate> {
        let all = || snapshot.all.nodes.iter().map(|node| candidate(snapshot, node, resource)).collect();
        self.candidates.entry(resource.into()).or_insert_with(all)
    }
}

fn may_start(snapshot: &Snapshot, node: &Node, revision: &Revision) -> bool {
    snapshot.is_selected(node) && nodes::admits(node, &revision.template.spec)
}

fn candidate(snapshot: &Snapshot, node: &Node, resource: &str) -> Candidate {
    let held: u64 = snapshot.pods_for(node).map(|pod| held(snapshot, pod, resource)).sum();
    let offered = if resource == names::SURPLUS_CORES {
        // The agent's figure is seconds fresher than the kubelet's.
        (nodes::allocatable(node, resource) as u32).min(snapshot.surplus_cores(nodes::name(node)).unwrap_or(0))
    } else {
        snapshot.gpus_offered(node, resource)
    };
    let is_empty = snapshot.pods_for(node).all(|pod| drain_class(snapshot, pod) != DrainClass::Work);
    Candidate { free: u64::from(offered).saturating_sub(held), is_empty, ..Candidate::default() }
}

fn held(snapshot: &Snapshot, pod: &Pod, resource: &str) -> u64 {
    if resource == names::SURPLUS_CORES {
        pods::requested(pod, resource) as u64
    } else {
        snapshot.gpus_held(pod, resource).into()
    }
}

fn need(context: &Context, revision: &Revision) -> (String, u64) {
    if revision.role == Role::Gpu {
        let request = revision.gpu_request(context);
        return (request.resource, request.count.into());
    }
    (names::SURPLUS_CORES.into(), pods::requested_by(&revision.template.spec, names::SURPLUS_CORES) as u64)
}
