//! Offline work yields node by node, since one worker fills all the cores that its node has left.

use std::{cmp::Reverse, collections::BTreeMap};

use gleaner_crds::{HeldBack, names};
use gleaner_policy::fleet::energy::budget::Extra;
use k8s_openapi::api::core::v1::{Node, Pod};

use super::{status, zones::Zones};
use crate::cluster::{Snapshot, nodes, pods};

pub(super) struct Lender<'a> {
    node: &'a str,
    pub extra: Extra,
}

/// Maps each node on which offline work is paused to the limit that is the cause.
type Paused<'a> = BTreeMap<&'a str, usize>;

fn is_worker(pod: &Pod) -> bool {
    pods::requested(pod, names::OFFLINE_SLOTS) > 0.0 && !pods::has_finished(pod) && !pods::is_terminating(pod)
}

fn has_workers(snapshot: &Snapshot, node: &Node) -> bool {
    snapshot.pods_for(node).any(is_worker)
}

fn watts_of(snapshot: &Snapshot, cores: u32) -> f64 {
    f64::from(cores) * snapshot.config.energy.core_watts
}

/// Returns what offline work draws on the node now.
pub(super) fn running_watts(snapshot: &Snapshot, node: &Node) -> f64 {
    let runs = has_workers(snapshot, node) && !snapshot.is_offline_paused_on(nodes::name(node));
    if runs { watts_of(snapshot, snapshot.room_beside(node, |_| true).unwrap_or(0)) } else { 0.0 }
}

/// Returns the nodes that have workers, those that run first. While a worker waits for a node, the rest follow.
pub(super) fn lenders<'a>(snapshot: &'a Snapshot, zones: &Zones) -> Vec<Lender<'a>> {
    let is_any_waiting = snapshot.all.pods.iter().any(|pod| pods::node(pod).is_none() && is_worker(pod));
    let lender = |(node, cores): &'a (std::sync::Arc<Node>, u32)| {
        let has_workers = has_workers(snapshot, node);
        let is_running = has_workers && !snapshot.is_offline_paused_on(nodes::name(node));
        let watts = zones.limits_of(node).iter().map(|limit| (*limit, watts_of(snapshot, *cores))).collect();
        let lender = Lender { node: nodes::name(node), extra: Extra { watts, is_running } };
        (has_workers || is_any_waiting).then_some((Reverse((is_running, has_workers)), lender))
    };
    let mut lenders: Vec<_> = snapshot.lenders().iter().filter_map(lender).collect();
    lenders.sort_by_key(|(rank, lender)| (*rank, lender.node));
    lenders.into_iter().map(|(_, lender)| lender).collect()
}

pub(super) fn paused<'a>(lenders: &[Lender<'a>], refusals: &[Option<usize>]) -> Paused<'a> {
    lenders.iter().zip(refusals).filter_map(|(lender, limit)| Some((lender.node, (*limit)?))).collect()
}

/// Returns an entry for each job with workers that are paused, or that wait for a node while some are closed to them.
pub(super) fn held_back(snapshot: &Snapshot, paused: &Paused, limits: &[&str]) -> Vec<HeldBack> {
    let Some(any_limit) = paused.values().next() else { return Vec::new() };
    let mut entries = BTreeMap::new();
    for pod in snapshot.all.pods.iter().filter(|pod| is_worker(pod)) {
        let Some(limit) = pods::node(pod).map_or(Some(any_limit), |node| paused.get(node)) else { continue };
        let entry = match snapshot.batch_of(pod) {
            Some(batch) => status::entry(batch, limits[*limit]),
            None => status::entry(pod.as_ref(), limits[*limit]),
        };
        entries.entry((entry.kind.clone(), entry.namespace.clone(), entry.name.clone())).or_insert(entry).pods += 1;
    }
    entries.into_values().collect()
}
