//! Writes each node's `NodePlan`, and evicts the borrowers that a node can no longer serve.

mod borrowers;
mod gpu_servers;
mod jobs;
#[cfg(test)]
mod tests;
mod trainers;

use std::collections::HashMap;

use gleaner_crds::{CorePlan, Mode, NodePlan, NodePlanSpec, PlannedTrainer};
use gleaner_policy::reporting::patience_for;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::{
    cluster::{Snapshot, live, nodes, pods},
    offline,
    online::Role,
    writer::{self, Writer, child_metadata},
};

const GIBIBYTE: f64 = (1u64 << 30) as f64;

pub async fn reconcile(writer: &Writer, snapshot: &Snapshot) -> usize {
    let mut specs = specs(snapshot);
    let nodes = live(&snapshot.all.nodes).map(|node| {
        let spec = specs.remove(&node.name_any()).unwrap_or_default();
        (node, reconcile_node(writer, snapshot, node, spec))
    });
    writer::each(nodes).await
}

async fn reconcile_node(writer: &Writer, snapshot: &Snapshot, node: &Node, spec: NodePlanSpec) -> writer::Result {
    let name = node.name_any();
    let evictions = evictions(snapshot, node, &spec.cores);
    let written = match snapshot.plan(&name).is_some_and(|plan| plan.spec == spec) {
        true => Ok(()),
        false => writer.write_plan(&NodePlan { metadata: child_metadata(node, &name), spec, status: None }).await,
    };
    let evicted = evictions.into_iter().map(|(pod, why)| writer.evict(pod, why));
    futures::future::join_all(evicted).await.into_iter().chain([written]).collect()
}

/// By node name.
fn specs(snapshot: &Snapshot) -> HashMap<String, NodePlanSpec> {
    let mut trainers = trainers::by_node(snapshot);
    let mut jobs = jobs::by_node(snapshot);
    let mut borrowers = borrowers::by_node(snapshot);
    let mut gpu_servers = gpu_servers::by_node(snapshot);
    let specs = snapshot.all.nodes.iter().map(|node| {
        let name = node.name_any();
        let trainers = trainers.remove(&name).unwrap_or_default();
        let mode = trainers.iter().map(|trainer| trainer.mode).max().unwrap_or(Mode::Disabled);
        let jobs = jobs.remove(&name).unwrap_or_default();
        let borrowers = borrowers.remove(&name).filter(|_| mode == Mode::Enforce).unwrap_or_default();
        let patience = snapshot.plan(&name).map_or(0, |plan| plan.spec.cores.patience_seconds.unsigned_abs());
        let cores = match mode {
            Mode::Disabled => CorePlan::default(),
            _ => CorePlan {
                mode,
                neighbour_millicpus: (of_neighbours(snapshot, node, &trainers, "cpu", 1.0) * 1e3).round() as i64,
                neighbour_memory_bytes: of_neighbours(snapshot, node, &trainers, "memory", GIBIBYTE) as i64,
                patience_seconds: patience_for(snapshot.all.nodes.len(), patience) as i32,
                trainers,
                jobs,
                borrowers,
            },
        };
        let gpu_servers = gpu_servers.remove(&name).unwrap_or_default();
        (name, NodePlanSpec { cores, gpu_servers, releases_driver: nodes::is_replacing_driver(node) })
    });
    specs.collect()
}

/// One tenant's opting in must not lend what another has reserved. Smaller pods, which come and go, count by their use.
fn of_neighbours(snapshot: &Snapshot, node: &Node, trainers: &[PlannedTrainer], resource: &str, least: f64) -> f64 {
    let is_neighbour = |pod: &&Pod| {
        let trains = trainers.iter().any(|trainer| Some(&trainer.pod.uid) == pod.metadata.uid.as_ref());
        // A reserved replica waits for the surplus, so it must not be what keeps that from appearing.
        pods::is_placed(pod) && !trains && !pods::is_borrower(pod) && Role::of(pod) != Some(Role::Reserved)
    };
    let requests = snapshot.pods_for(node).filter(is_neighbour).map(|pod| pods::reserved(pod, resource));
    requests.filter(|request| *request >= least).sum()
}

fn evictions<'a>(snapshot: &'a Snapshot, node: &'a Node, plan: &CorePlan) -> Vec<(&'a Pod, &'static str)> {
    let status = snapshot.plan(&node.name_any()).and_then(NodePlan::cores_status);
    let why = |pod: &Pod| {
        let uid = pod.uid().unwrap_or_default();
        let is_planned = plan.borrowers.iter().any(|borrower| borrower.pod.uid == uid);
        if plan.mode != Mode::Enforce {
            Some("its node no longer lends")
        } else if status.is_some_and(|status| status.grants.iter().any(|grant| grant.starved && grant.pod.uid == uid)) {
            Some("it has had no cores for too long, or its memory is needed")
        } else {
            // One that has not started never will, and its controller would only make another.
            (!is_planned && pods::running_since(pod).is_some()).then_some("GleanerConfig does not let it borrow")
        }
    };
    let borrowers = snapshot
        .pods_for(node)
        .filter(|pod| pods::is_borrower(pod) && pods::is_placed(pod) && !pods::is_terminating(pod));
    let evicted = borrowers.filter_map(|pod| Some((pod, why(pod)?)));
    evicted.filter(|(pod, _)| !offline::is_being_suspended(snapshot, pod)).collect()
}
