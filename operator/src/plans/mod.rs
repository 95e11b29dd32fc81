//! Writes each node's `NodePlan`, and evicts the borrowers that a node can no longer serve.

mod borrowers;
mod gpu_servers;
mod jobs;
#[cfg(test)]
mod tests;
mod trainers;

use std::{collections::HashMap, sync::Arc};

use gleaner_crds::{CorePlan, Mode, NodePlan, NodePlanSpec, PlannedTrainer, TrainingJob};
use gleaner_policy::{cores::reporting::longest_delay_for, fleet::eviction};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::{
    cluster::{Role, Snapshot, live, nodes, pods},
    offline,
    pass::Pass,
    training,
    writer::child_metadata,
};

const GIBIBYTE: f64 = (1u64 << 30) as f64;

/// Holds the placed pods that lend or borrow. Reading a pod is most of a pass's cost, so they are found only once.
struct Parties<'a> {
    jobs: Vec<JobPods<'a>>,
    borrowers: Vec<&'a Pod>,
}

struct JobPods<'a> {
    job: &'a TrainingJob,
    selected: Vec<&'a Pod>,
}

impl<'a> Parties<'a> {
    fn of(snapshot: &'a Snapshot) -> Self {
        let with_pods = |job| JobPods { job, selected: training::selected_pods(snapshot, job).collect() };
        let all = snapshot.all.pods.iter().map(Arc::as_ref);
        Self {
            jobs: live(&snapshot.all.training_jobs).map(with_pods).collect(),
            borrowers: all.filter(|pod| pods::is_placed(pod) && pods::is_borrower(pod)).collect(),
        }
    }
}

impl<'a> JobPods<'a> {
    fn lending(&self) -> impl Iterator<Item = &'a Pod> {
        self.selected.iter().copied().filter(|pod| training::is_willing_to_lend(pod))
    }
}

pub async fn reconcile(pass: &mut Pass<'_>) {
    let snapshot = pass.snapshot.clone();
    let parties = Parties::of(&snapshot);
    let mut specs = specs(&snapshot, &parties);
    let to_evict = evictions(&snapshot, &parties.borrowers, &specs);
    for node in live(&snapshot.all.nodes) {
        let name = nodes::name(node);
        let spec = specs.remove(name).unwrap_or_default();
        if snapshot.plan(name).is_none_or(|plan| plan.spec != spec) {
            let plan = NodePlan { metadata: child_metadata(node, name), spec, status: None };
            pass.start("write", Arc::new(plan), async |writer, _, plan| writer.write_plan(plan).await).await;
        }
    }
    // Plans go first, since they are what protects training.
    for (pod, why) in to_evict {
        pass.start("evict", Arc::new(pod.clone()), async move |writer, _, pod| writer.evict(pod, why).await).await;
    }
}

/// Returns each node's plan, keyed by the node's name.
fn specs(snapshot: &Snapshot, parties: &Parties) -> HashMap<String, NodePlanSpec> {
    let mut trainers = trainers::by_node(snapshot, &parties.jobs);
    let mut jobs = jobs::by_node(snapshot, &parties.jobs);
    let mut borrowers = borrowers::by_node(snapshot, &parties.borrowers);
    let mut gpu_servers = gpu_servers::by_node(snapshot);
    let mut claimed_gpus = snapshot.claimed_gpus();
    let specs = snapshot.all.nodes.iter().map(|node| {
        let name = node.name_any();
        let trainers = trainers.remove(&name).unwrap_or_default();
        let mode = trainers.iter().map(|trainer| trainer.mode).max().unwrap_or(Mode::Disabled);
        let jobs = jobs.remove(&name).unwrap_or_default();
        let borrowers = borrowers.remove(&name).filter(|_| mode == Mode::Enforce).unwrap_or_default();
        let delay = snapshot.plan(&name).map_or(0, |plan| plan.spec.cores.patience_seconds.unsigned_abs());
        let cores = match mode {
            Mode::Disabled => CorePlan::default(),
            _ => {
                let [cpus, memory_bytes] = of_neighbours(snapshot, node, &trainers);
                CorePlan {
                    mode,
                    neighbour_millicpus: (cpus * 1e3).round() as i64,
                    neighbour_memory_bytes: memory_bytes as i64,
                    patience_seconds: longest_delay_for(snapshot.all.nodes.len(), delay) as i32,
                    trainers,
                    jobs,
                    borrowers,
                }
            }
        };
        let gpu_servers = gpu_servers.remove(&name).unwrap_or_default();
        let is_watched = mode != Mode::Disabled || !gpu_servers.is_empty();
        let spec = NodePlanSpec {
            cores,
            gpu_servers,
            releases_driver: nodes::must_release_driver(node),
            claimed_gpus: claimed_gpus.remove(name.as_str()).filter(|_| is_watched).unwrap_or_default(),
            gpu_type: snapshot.gpu_type_to_plan(node),
        };
        (name, spec)
    });
    specs.collect()
}

/// Returns the CPUs and the bytes that the other pods request, since one tenant's opting in must not lend what another
/// has reserved. Pods that request less than a CPU, or a gibibyte, come and go, so they count by their use instead.
fn of_neighbours(snapshot: &Snapshot, node: &Node, trainers: &[PlannedTrainer]) -> [f64; 2] {
    let is_neighbour = |pod: &&Pod| {
        let trains = trainers.iter().any(|trainer| Some(&trainer.pod.uid) == pod.metadata.uid.as_ref());
        // A reserved replica waits for the surplus, so it must not be what keeps that from appearing.
        !trains && pods::is_placed(pod) && !pods::is_borrower(pod) && snapshot.replica_role(pod) != Some(Role::Reserved)
    };
    let neighbours: Vec<_> = snapshot.pods_for(node).filter(is_neighbour).collect();
    [("cpu", 1.0), ("memory", GIBIBYTE)].map(|(resource, least)| {
        neighbours.iter().map(|pod| pods::reserved(pod, resource)).filter(|request| *request >= least).sum()
    })
}

/// Returns the borrowers that must leave their nodes, each with the reason.
fn evictions<'a>(
    snapshot: &Snapshot,
    borrowers: &[&'a Pod],
    specs: &HashMap<String, NodePlanSpec>,
) -> Vec<(&'a Pod, &'static str)> {
    let reason = |pod: &Pod| {
        let node = nodes::name(snapshot.node_of(pod).filter(|node| node.metadata.deletion_timestamp.is_none())?);
        let plan = &specs.get(node)?.cores;
        eviction::reason(eviction::Borrower {
            does_node_lend: plan.mode == Mode::Enforce,
            is_starved: snapshot.grant(pod).is_some_and(|grant| grant.starved),
            is_admitted: plan.borrowers.iter().any(|borrower| Some(&borrower.pod.uid) == pod.metadata.uid.as_ref()),
            is_running: pods::running_since(pod).is_some(),
            is_being_suspended: offline::is_being_suspended(snapshot, pod),
        })
    };
    let staying = borrowers.iter().filter(|pod| !pods::is_terminating(pod));
    staying.filter_map(|pod| Some((*pod, reason(pod)?.in_words()))).collect()
}
