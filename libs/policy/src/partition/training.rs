//! The cores that are not lent.

use super::{Node, Trainer, pick};
use crate::{cpuset::CpuSet, topology::Core};

/// Room for demand to grow before the next decision.
const HEADROOM: f64 = 1.25;

pub(super) fn zone(node: &Node, shared_pool: CpuSet) -> CpuSet {
    let topology = node.topology;
    let mut zone = topology.whole_cores(node.foreign_exclusive);
    let online: CpuSet = node.borrowers.iter().map(|borrower| borrower.current.dedicated()).collect();
    let threads = topology.threads_per_core();
    // Pods that nobody opted in may use both threads of a core. Training gets a core a thread.
    let mut shared_floor = (node.bystander_requests / threads as f64).ceil() as usize;
    let mut shared_demand = node.bystander_cpus.max(node.bystander_requests) / threads as f64;
    for trainer in &node.trainers {
        if trainer.exclusive.is_empty() {
            shared_floor += claim(trainer, threads);
            shared_demand += trainer.demand_cpus * HEADROOM;
        } else {
            zone = zone | exclusive_cores(node, trainer, claim(trainer, threads), online);
        }
    }
    let shared_cores = shared_floor.max(shared_demand.ceil() as usize).max(1);
    let pool = topology.whole_cores(shared_pool);
    let near_gpus = node.near_gpus();
    zone | pick(topology, pool, shared_cores, |core| {
        (!core.cpus.is_subset(&shared_pool), rank(core, node, online, near_gpus))
    })
}

/// Training keeps the cores that it has, and takes offline work's before an online replica's.
fn rank(core: &Core, node: &Node, online: CpuSet, near_gpus: CpuSet) -> [bool; 3] {
    [!core.cpus.overlaps(&node.current_training), core.cpus.overlaps(&online), !core.cpus.overlaps(&near_gpus)]
}

fn claim(trainer: &Trainer, threads_per_core: usize) -> usize {
    let kept = trainer.keeps_cpus.unwrap_or(0.0) / threads_per_core as f64;
    ((trainer.demand_cpus * HEADROOM).max(kept).ceil() as usize).max(trainer.min_cores).max(1)
}

/// A container can run only on its own exclusive CPUs, so its claim is met from those.
fn exclusive_cores(node: &Node, trainer: &Trainer, claim: usize, online: CpuSet) -> CpuSet {
    let topology = node.topology;
    let own = topology.whole_cores(trainer.exclusive.iter().copied().collect());
    if trainer.keeps_cpus.is_some() {
        return own;
    }
    let rank = |core: &Core| rank(core, node, online, trainer.near_gpus);
    // Demand is known for the pod as a whole, so any one container may be the busy one.
    trainer.exclusive.iter().map(|container| pick(topology, *container, claim, rank)).collect()
}
