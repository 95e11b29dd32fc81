//! Who gets the cores that are lent.

use std::cmp::Reverse;

use super::{Grant, Node, pick};
use crate::{cpuset::CpuSet, guard::Level, topology::Topology};

/// Each borrower's grant, and the online zone.
pub(super) fn grants(node: &Node, training: CpuSet, shared_pool: CpuSet) -> (Vec<Grant>, CpuSet) {
    let topology = node.topology;
    let surplus = topology.cpus() - training;
    let counts = dedicated_counts(node, topology.count_cores(surplus));
    let held = node.borrowers.iter().map(|borrower| borrower.current.dedicated());
    // Other pods run on the shared pool and are not fenced, which costs more than sharing a NUMA node.
    let quiet = surplus.avoiding(shared_pool);
    let avoid = surplus - quiet.avoiding(node.near_gpus());
    let dedicated = deal(topology, surplus, &counts, held, avoid);
    let online: CpuSet = dedicated.iter().copied().collect();

    // An online replica that lost all its cores joins the offline zone, with one slot.
    let slots = node.borrowers.iter().zip(&dedicated);
    let mut slots: Vec<_> =
        slots.map(|(borrower, cpus)| if cpus.is_empty() { borrower.offline_slots.max(1) } else { 0 }).collect();
    let apart = offline_shares(node, open_to_offline(node, surplus - online, training), &slots);
    slots.iter_mut().zip(&node.borrowers).for_each(|(slots, borrower)| *slots *= usize::from(borrower.may_soak));
    let soaked = soak_shares(node, training, &slots);

    let grant = |index: usize| match (dedicated[index], apart[index] | soaked[index]) {
        (cpus, _) if !cpus.is_empty() => Grant::Dedicated(cpus),
        (_, cpus) if !cpus.is_empty() => Grant::Offline(cpus),
        _ => Grant::Nothing,
    };
    ((0..node.borrowers.len()).map(grant).collect(), online)
}

/// Floors in order, then growth a core at a time, so that busy replicas share what is left.
fn dedicated_counts(node: &Node, mut cores: usize) -> Vec<usize> {
    let borrowers = &node.borrowers;
    let mut counts = Vec::with_capacity(borrowers.len());
    for borrower in borrowers {
        let floor = borrower.min_cores.min(cores);
        counts.push(floor);
        cores -= floor;
    }
    for _ in 0..if node.level < Level::OnlineFloors { cores } else { 0 } {
        let growing = (0..counts.len()).filter(|&index| counts[index] < borrowers[index].wanted_cores);
        let neediest =
            |&index: &usize| (Reverse(borrowers[index].priority), counts[index] - borrowers[index].min_cores);
        let Some(index) = growing.min_by_key(neediest) else { break };
        counts[index] += 1;
    }
    counts
}

/// The part of the offline zone that the guard leaves.
fn open_to_offline(node: &Node, zone: CpuSet, training: CpuSet) -> CpuSet {
    let topology = node.topology;
    let elsewhere = || zone.avoiding(topology.whole_numa_nodes(training));
    match node.level {
        Level::Soak | Level::Apart => zone,
        Level::OtherNuma => elsewhere(),
        Level::Halved => {
            let (open, held) = (elsewhere(), node.borrowers.iter().map(|it| it.current.cpus()).collect::<CpuSet>());
            pick(topology, open, topology.count_cores(open) / 2, |core| !core.cpus.overlaps(&held))
        }
        Level::NoOffline | Level::OnlineFloors => CpuSet::default(),
    }
}

/// A displaced online replica may use every gap, since it outweighs offline work wherever they meet.
fn soak_shares(node: &Node, training: CpuSet, slots: &[usize]) -> Vec<CpuSet> {
    let is_warm = node.trainers.iter().all(|trainer| trainer.keeps_cpus.is_none());
    if node.level != Level::Soak || node.trainers.is_empty() || !is_warm {
        return vec![CpuSet::default(); slots.len()];
    }
    let gaps = training - node.topology.whole_cores(node.foreign_exclusive);
    let is_displaced = |index: usize| slots[index] > 0 && node.borrowers[index].min_cores > 0;
    let workers: Vec<_> = (0..slots.len()).map(|index| if is_displaced(index) { 0 } else { slots[index] }).collect();
    let shares = offline_shares(node, gaps, &workers).into_iter().enumerate();
    shares.map(|(index, share)| if is_displaced(index) { gaps } else { share }).collect()
}

/// Cores of their own where there are enough, so that each worker sizes its threads rightly.
fn offline_shares(node: &Node, zone: CpuSet, slots: &[usize]) -> Vec<CpuSet> {
    let cores = node.topology.count_cores(zone);
    let mut counts: Vec<_> = slots.iter().map(|slots| usize::from(*slots > 0)).collect();
    let Some(spare) = cores.checked_sub(counts.iter().sum()) else {
        return slots.iter().map(|slots| if *slots > 0 { zone } else { CpuSet::default() }).collect();
    };
    let mut sharing: Vec<_> = (0..slots.len()).filter(|&index| slots[index] > 0).collect();
    let highest = sharing.iter().map(|&index| node.borrowers[index].priority).max();
    sharing.retain(|&index| Some(node.borrowers[index].priority) == highest);
    for _ in 0..spare {
        let poorest = sharing.iter().min_by(|&&a, &&b| (counts[a] * slots[b]).cmp(&(counts[b] * slots[a])));
        let Some(&index) = poorest else { break };
        counts[index] += 1;
    }
    let held = node.borrowers.iter().map(|borrower| borrower.current.cpus());
    deal(node.topology, zone, &counts, held, CpuSet::default())
}

/// Gives each borrower its count of cores: first those it holds, then the best of the rest.
fn deal(
    topology: &Topology,
    mut free: CpuSet,
    counts: &[usize],
    held: impl Iterator<Item = CpuSet>,
    avoid: CpuSet,
) -> Vec<CpuSet> {
    let mut hands = Vec::with_capacity(counts.len());
    for (held, count) in held.zip(counts) {
        let kept = pick(topology, held & free, *count, |_| ());
        free = free - kept;
        hands.push(kept);
    }
    for (hand, count) in hands.iter_mut().zip(counts) {
        let missing = count - topology.count_cores(*hand);
        if missing == 0 {
            continue;
        }
        let home = topology.cores_of(*hand).next().map(|core| core.numa_node);
        let home =
            home.or_else(|| roomiest_numa_node(topology, free - avoid)).or_else(|| roomiest_numa_node(topology, free));
        let added = pick(topology, free, missing, |core| (Some(core.numa_node) != home, core.cpus.overlaps(&avoid)));
        free = free - added;
        *hand = *hand | added;
    }
    hands
}

fn roomiest_numa_node(topology: &Topology, free: CpuSet) -> Option<usize> {
    let mut room = std::collections::BTreeMap::<usize, usize>::new();
    for core in topology.cores_of(free) {
        *room.entry(core.numa_node).or_default() += 1;
    }
    room.into_iter().max_by_key(|(node, cores)| (*cores, Reverse(*node))).map(|(node, _)| node)
}
