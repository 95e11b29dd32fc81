//! Writes each node's `NodePlan`, and evicts the borrowers that a node can no longer serve.

mod borrowers;
mod gpu_servers;
mod jobs;
#[cfg(test)]
mod tests;
mod trainers;

use std::{collections::HashMap, sync::Arc};

use gleaner_crds::{CorePlan, Mode, NodePlan, NodePlanSpec, PlannedTrainer};
use gleaner_policy::{cores::reporting::longest_delay_for, fleet::eviction};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::{
    cluster::{Role, Snapshot, live, nodes, pods},
    offline,
    pass::Pass,
    writer::child_metadata,
};

const GIBIBYTE: f64 = (1u64 << 30) as f64;

pub async fn reconcile(pass: &mut Pass<'_>) {
    let snapshot = pass.snapshot.clone();
    let mut specs = specs(&snapshot);
    let mut to_evict = Vec::new();
    for node in live(&snapshot.all.nodes) {
        let name = nodes::name(node);
        let spec = specs.remove(name).unwrap_or_default();
        to_evict.extend(evictions(&snapshot, node, &spec.cores));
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
fn specs(snapshot: &Snapshot) -> HashMap<String, NodePlanSpec> {
    let mut trainers = trainers::by_node(snapshot);
    let mut jobs = jobs::by_node(snapshot);
    let mut borrowers = borrowers::by_node(snapshot);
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
            _ => CorePlan {
                mode,
                neighbour_millicpus: (of_neighbours(snapshot, node, &trainers, "cpu", 1.0) * 1e3).round() as i64,
                neighbour_memory_bytes: of_neighbours(snapshot, node, &trainers, "memory", GIBIBYTE) as i64,
                patience_seconds: longest_delay_for(snapshot.all.nodes.len(), delay) as i32,
                trainers,
                jobs,
                borrowers,
            },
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

/// Returns the sum of the other pods' requests, since one tenant's opting in must not lend what another has reserved.
/// Pods that request less than `least` come and go, so they count by their use instead.
fn of_neighbours(snapshot: &Snapshot, node: &Node, trainers: &[PlannedTrainer], resource: &str, least: f64) -> f64 {
    let is_neighbour = |pod: &&Pod| {
        let trains = trainers.iter().any(|trainer| Some(&trainer.pod.uid) == pod.metadata.uid.as_ref());
        // A reserved replica waits for the surplus, so it must not be what keeps that from appearing.
        pods::is_placed(pod) && !trains && !pods::is_borrower(pod) && snapshot.replica_role(pod) != Some(Role::Reserved)
    };
    let requests = snapshot.pods_for(node).filter(is_neighbour).map(|pod| pods::reserved(pod, resource));
    requests.filter(|request| *request >= least).sum()
}

fn evictions<'a>(snapshot: &'a Snapshot, node: &'a Node, plan: &CorePlan) -> Vec<(&'a Pod, &'static str)> {
    let status = snapshot.plan(&node.name_any()).and_then(NodePlan::cores_status);
    let reason = |pod: &Pod| {
        let uid = pod.metadata.uid.as_deref().unwrap_or_default();
        eviction::reason(eviction::Borrower {
            does_node_lend: plan.mode == Mode::Enforce,
            is_starved: status.is_some_and(|it| it.grants.iter().any(|grant| grant.starved && grant.pod.uid == uid)),
            is_admitted: plan.borrowers.iter().any(|borrower| borrower.pod.uid == uid),
            is_running: pods::running_since(pod).is_some(),
            is_being_suspended: offline::is_being_suspended(snapshot, pod),
        })
    };
    let borrowers = snapshot
        .pods_for(node)
        .filter(|pod| pods::is_borrower(pod) && pods::is_placed(pod) && !pods::is_terminating(pod));
    borrowers.filter_map(|pod| Some((pod, reason(pod)?.in_words()))).collect()
}
