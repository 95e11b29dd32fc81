//! Who gets the cores that are lent.

use std::cmp::Reverse;

use super::{
    Borrower, Grant, Node,
    cores::{Cores, Layout, pick},
    spread::Spread,
    training::Kept,
};
use crate::cores::guard::{Level, cautious_cores};

pub(super) struct Lent {
    pub grants: Vec<Grant>,
    pub online: Cores,
    pub withheld: Cores,
    pub online_limit: usize,
}

pub(super) fn lend(node: &Node, layout: &Layout, kept: &Kept, shared_pool: Cores) -> Lent {
    let restraint = node.restraint;
    let idle = layout.all - kept.all;
    // Other pods run all over the shared pool, so trainers' exclusive cores are the quieter ones.
    let quiet = idle - shared_pool;
    let surplus = if restraint.is_cautious { cautious_share(node, layout, idle, quiet) } else { idle };
    let online_limit = restraint.online.cores(layout.all.len(), idle.len()).min(surplus.len());
    let dedicated = dedicate(node, layout, surplus, quiet, &dedicated_counts(&node.borrowers, online_limit));
    let online: Cores = dedicated.iter().copied().collect();

    let gaps = kept.all - kept.guarded;
    let slots = |may_have: &dyn Fn(&Borrower) -> bool| -> Vec<_> {
        let is_served = |borrower| may_have(borrower) && restraint.level < Level::NoOffline;
        node.borrowers.iter().map(|it| if it.min_cores == 0 && is_served(it) { it.offline_slots } else { 0 }).collect()
    };
    let apart = offline_shares(node, layout, surplus - online, &slots(&|_| true));
    let soaks = |it: &Borrower| it.may_soak && it.max_cores.is_none() && restraint.level == Level::Soak;
    let soaked = offline_shares(node, layout, gaps, &slots(&soaks));

    // The guard measures and doses a replica's use of the gaps as it does offline work.
    let may_displace = !restraint.is_cautious && restraint.level < Level::NoOffline && online == surplus;
    let count = |(borrower, dedicated): (&Borrower, &Cores)| {
        let is_displaced = may_displace && borrower.may_soak && dedicated.is_empty();
        if is_displaced { (borrower.min_cores * 2).min(borrower.max_cores.unwrap_or(usize::MAX)) } else { 0 }
    };
    let displaced = displace(node, layout, gaps, &node.borrowers.iter().zip(&dedicated).map(count).collect::<Vec<_>>());
    let grant = |index: usize| match [dedicated[index], displaced[index], apart[index], soaked[index]]
        .map(|cores| layout.cpus(cores))
    {
        [cpus, ..] if !cpus.is_empty() => Grant::Dedicated(cpus),
        [_, cpus, ..] if !cpus.is_empty() => Grant::Displaced(cpus),
        [.., apart, gaps] if !(apart | gaps).is_empty() => Grant::Offline { apart, gaps },
        _ => Grant::Nothing,
    };
    let grants = (0..node.borrowers.len()).map(grant).collect();
    Lent { grants, online, withheld: idle - surplus, online_limit }
}

fn cautious_share(node: &Node, layout: &Layout, idle: Cores, quiet: Cores) -> Cores {
    let count = cautious_cores(idle.len());
    let held = pick(idle & layout.cores(node.current.surplus()), count, &[layout.cores(node.current.online)]);
    held | Spread::new(node, layout, held).take(idle - held, count - held.len(), &[quiet])
}

/// Returns each borrower's number of dedicated cores. Floors are met in order, and then replicas grow a core at a time,
/// so that busy ones share what is left.
fn dedicated_counts(borrowers: &[Borrower], mut cores: usize) -> Vec<usize> {
    let mut counts = Vec::with_capacity(borrowers.len());
    for borrower in borrowers {
        let floor = borrower.min_cores.min(cores);
        counts.push(floor);
        cores -= floor;
    }
    for _ in 0..cores {
        let growing = (0..counts.len()).filter(|&index| counts[index] < borrowers[index].wanted_cores);
        let neediest =
            |&index: &usize| (Reverse(borrowers[index].priority), counts[index] - borrowers[index].min_cores);
        let Some(index) = growing.min_by_key(neediest) else { break };
        counts[index] += 1;
    }
    counts
}

/// Picks each replica's dedicated cores. A replica keeps to one NUMA node where it fits, and is spread within that.
fn dedicate(node: &Node, layout: &Layout, surplus: Cores, quiet: Cores, counts: &[usize]) -> Vec<Cores> {
    let held = node.borrowers.iter().map(|borrower| layout.cores(borrower.current.dedicated()));
    let mut hands = keep_held(surplus, counts, held);
    let mut spread = Spread::new(node, layout, hands.iter().copied().collect());
    for (hand, count) in hands.iter_mut().zip(counts).filter(|(hand, count)| hand.len() < **count) {
        let free = surplus - spread.lent;
        let home = home_of(layout, *hand).unwrap_or_else(|| spread.home(free.avoiding(free - quiet), *count));
        *hand = *hand | spread.take(free, count - hand.len(), &[home, quiet]);
    }
    hands
}

fn displace(node: &Node, layout: &Layout, gaps: Cores, counts: &[usize]) -> Vec<Cores> {
    let held = node.borrowers.iter().map(|borrower| layout.cores(borrower.current.cpus()));
    let mut hands = keep_held(gaps, counts, held);
    let mut spread = Spread::new(node, layout, hands.iter().copied().collect());
    for (hand, count) in hands.iter_mut().zip(counts) {
        *hand = *hand | spread.take(gaps - spread.lent, count - hand.len(), &[]);
    }
    hands
}

/// Divides a zone between offline workers. They get cores of their own where there are enough, so that each sizes its
/// thread pool correctly.
fn offline_shares(node: &Node, layout: &Layout, zone: Cores, slots: &[usize]) -> Vec<Cores> {
    let most = |index: usize| node.borrowers[index].max_cores.unwrap_or(usize::MAX);
    let mut counts: Vec<_> = slots.iter().map(|slots| usize::from(*slots > 0)).collect();
    let Some(spare) = zone.len().checked_sub(counts.iter().sum()) else {
        return (0..slots.len()).map(|index| pick(zone, counts[index] * most(index), &[])).collect();
    };
    for _ in 0..spare {
        let growing = (0..slots.len()).filter(|&index| slots[index] > 0 && counts[index] < most(index));
        let neediest = |&a: &usize, &b: &usize| {
            let priorities = node.borrowers[b].priority.cmp(&node.borrowers[a].priority);
            priorities.then((counts[a] * slots[b]).cmp(&(counts[b] * slots[a])))
        };
        let Some(index) = growing.min_by(neediest) else { break };
        counts[index] += 1;
    }
    let held = node.borrowers.iter().map(|borrower| layout.cores(borrower.current.cpus()));
    let mut hands = keep_held(zone, &counts, held);
    let mut spread = Spread::new(node, layout, hands.iter().copied().collect());
    for (hand, count) in hands.iter_mut().zip(&counts).filter(|(hand, count)| hand.len() < **count) {
        let free = zone - spread.lent;
        let home = home_of(layout, *hand).unwrap_or_else(|| spread.home(free, *count));
        // When the whole zone is lent there is nothing to spread, and neighbouring cores suit a worker best.
        let added = match counts.iter().sum::<usize>() == zone.len() {
            true => pick(free, count - hand.len(), &[home]),
            false => spread.take(free, count - hand.len(), &[home]),
        };
        spread.lent = spread.lent | added;
        *hand = *hand | added;
    }
    hands
}

/// Gives each borrower as many of the cores that it holds as its count allows.
fn keep_held(mut free: Cores, counts: &[usize], held: impl Iterator<Item = Cores>) -> Vec<Cores> {
    let keep = |(held, count): (Cores, &usize)| {
        let kept = pick(held & free, *count, &[]);
        free = free - kept;
        kept
    };
    held.zip(counts).map(keep).collect()
}

fn home_of(layout: &Layout, hand: Cores) -> Option<Cores> {
    layout.numa_nodes.values().copied().filter(|cores| cores.overlaps(&hand)).max_by_key(|cores| (*cores & hand).len())
}
