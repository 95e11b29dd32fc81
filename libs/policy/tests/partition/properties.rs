//! Generated servers of 128 cores, with 1, 2 or 8 NUMA nodes, bound and unbound ranks, sidecars and neighbours.

use std::collections::BTreeSet;

use gleaner_policy::cores::{
    cpuset::CpuSet,
    demand::HEADROOM,
    guard::{Level, OnlineLimit, Restraint, cautious_cores},
    partition::{Borrower, Grant, Group, Neighbours, Partition, Trainer},
    topology::Topology,
};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use crate::{Server, group, offline, online};

/// A rank is bound to a run of cores, as launchers do it: the whole node, a socket, a slice, a cache or a single core.
#[derive(Clone, Copy, Debug)]
struct Rank {
    width: usize,
    position: usize,
    demand_cpus: f64,
}

impl Rank {
    fn group(self, topology: &Topology, allowed: CpuSet) -> Group {
        let start = self.position / self.width * self.width;
        let mask: CpuSet = topology.cores[start..start + self.width].iter().map(|core| core.cpus).collect();
        let residency = [(topology.cores[self.position].numa_node, 1.0)].into();
        Group { residency, ..group(allowed.avoiding(allowed - mask), self.demand_cpus) }
    }
}

fn ranks(most: usize) -> impl Strategy<Value = Vec<Rank>> {
    let rank = (select(&[128, 64, 16, 8, 1][..]), 0..128usize, 0.0..1.0f64);
    vec(rank.prop_map(|(width, position, load)| Rank { width, position, demand_cpus: 12.0 * load * load }), 0..=most)
}

fn borrowers() -> impl Strategy<Value = Vec<Borrower>> {
    let borrower = (0..8usize, 0..12usize, 0..2, any::<bool>()).prop_map(|(floor, more, priority, may_soak)| {
        let max_cores = (floor == 0).then_some(1 + more);
        let plain = if floor < 3 { offline(1 + more % 3) } else { online(floor, floor + more) };
        Borrower { priority, may_soak, max_cores, ..plain }
    });
    vec(borrower, 0..10)
}

fn restraints() -> impl Strategy<Value = Restraint> {
    let level = select(&[Level::Soak, Level::Soak, Level::Apart, Level::NoOffline][..]);
    (level, any::<bool>(), 0.0..1.0).prop_map(|(level, is_cautious, earned)| Restraint {
        level,
        is_cautious: is_cautious && level != Level::Soak,
        online: OnlineLimit { earned, most: None },
        ..Restraint::default()
    })
}

fn servers() -> impl Strategy<Value = Server> {
    let topologies =
        (select(&[1, 2, 8][..]), 1..=2usize).prop_map(|(nodes, smt)| Topology::regular(nodes, 128 / nodes, smt));
    let jobs = vec((ranks(8), vec(0..8usize, 0..=8), 1..5usize, 0..4u8), 1..=3);
    let neighbours = (ranks(2), 0.0..24.0, 0.0..8.0, 0..4usize);
    (topologies, jobs, neighbours, borrowers(), restraints()).prop_map(
        |(topology, jobs, neighbours, borrowers, restraint)| {
            let (bound, requested_cpus, host_cpus, set_aside) = neighbours;
            let reserved: CpuSet = (0..set_aside).collect();
            let foreign: CpuSet = (100..100 + set_aside).collect();
            // Each job may have an exclusive sidecar, or have a block of CPUs to itself.
            let exclusive = |job: usize| -> CpuSet {
                (0..[0, 0, 1, 24][jobs[job].3 as usize]).map(|cpu| 9 + 30 * job + cpu).collect()
            };
            let pool = topology.cpus() - foreign - (0..jobs.len()).map(exclusive).collect();
            let trainer = |job: usize| {
                let (ranks, gpus, min_cores, _) = &jobs[job];
                let exclusive = exclusive(job);
                let allowed = if exclusive.len() > 1 { exclusive } else { pool };
                let sidecar = (exclusive.len() == 1).then(|| group(exclusive, 0.3));
                let groups = ranks.iter().map(|rank| rank.group(&topology, allowed)).chain(sidecar).collect();
                let gpu_nodes = gpus.iter().map(|gpu| gpu % topology.numa_nodes()).collect();
                Trainer { groups, exclusive, min_cores: *min_cores, gpu_nodes, ..Trainer::default() }
            };
            let trainers = (0..jobs.len()).map(trainer).collect();
            let bound = bound.iter().map(|rank| rank.group(&topology, pool)).collect();
            let neighbours =
                Neighbours { exclusive: foreign, requested_cpus, bound, reserved, host_cpus, used_cpus: 1.0 };
            Server { neighbours, restraint, ..Server::new(topology, trainers, borrowers) }
        },
    )
}

fn settled(server: &mut Server) -> Partition {
    (0..3).map(|_| server.decide()).last().unwrap()
}

/// Returns the cores that the groups within a mask need together, as far as each narrower mask has them.
fn needed(topology: &Topology, groups: &[&Group], mask: CpuSet) -> f64 {
    let size = topology.count_cores(mask) as f64;
    let own: f64 = groups.iter().filter(|it| it.mask == mask).map(|it| it.demand_cpus * HEADROOM).sum();
    let inner: BTreeSet<_> = groups.iter().map(|it| it.mask).filter(|it| *it != mask && it.is_subset(&mask)).collect();
    let widest = inner.iter().filter(|one| inner.iter().all(|other| *one == other || !one.is_subset(other)));
    (own + widest.map(|inner| needed(topology, groups, *inner)).sum::<f64>()).min(size)
}

fn shortfall(server: &Server, result: &Partition) -> Option<String> {
    let groups: Vec<_> = server.trainers.iter().flat_map(|it| &it.groups).chain(&server.neighbours.bound).collect();
    groups.iter().find_map(|group| {
        let needed = needed(&server.topology, &groups, group.mask).max(1.0);
        let kept = server.topology.count_cores(group.mask & result.training) as f64;
        (kept + 1e-3 < needed).then(|| format!("{} keeps {kept} of {needed}", group.mask))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_group_is_left_short_inside_its_mask_before_or_after_its_demand_jumps(mut server in servers(), factor in 0.0..4.0) {
        let before = server.decide();
        prop_assert_eq!(shortfall(&server, &before), None);
        server.trainers.iter_mut().flat_map(|trainer| &mut trainer.groups).step_by(2).for_each(|it| it.demand_cpus *= factor);
        let after = server.decide();
        prop_assert_eq!(shortfall(&server, &after), None);
    }

    #[test]
    fn an_unbound_group_keeps_its_share_on_each_of_its_gpus_nodes(mut server in servers()) {
        let result = server.decide();
        let topology = &server.topology;
        for trainer in &server.trainers {
            for (group, node) in trainer.groups.iter().flat_map(|group| trainer.gpu_nodes.iter().map(move |node| (group, node))) {
                let near = group.mask & topology.numa_cpus(|other| other == *node);
                let share = trainer.gpu_nodes.iter().filter(|other| *other == node).count() as f64 / trainer.gpu_nodes.len() as f64;
                let needed = (group.demand_cpus * HEADROOM * share).min(topology.count_cores(near) as f64 * share);
                prop_assert!(topology.count_cores(near & result.training) as f64 + 1e-3 >= needed);
            }
        }
    }

    #[test]
    fn borrowers_get_only_whole_cores_that_are_theirs_to_have(mut server in servers()) {
        let result = server.decide();
        let Server { topology, neighbours, restraint, .. } = &server;
        prop_assert_eq!(result.training.len() + result.online.len() + result.offline.len(), topology.cpus().len());
        prop_assert_eq!(result.training | result.surplus(), topology.cpus());
        prop_assert!(result.parking.len() == 1 && !result.parking.overlaps(&(neighbours.exclusive | neighbours.reserved)));

        let mut dedicated = CpuSet::default();
        let mut lent = CpuSet::default();
        for (grant, borrower) in result.grants.iter().zip(&server.borrowers) {
            prop_assert_eq!(topology.whole_cores(grant.cpus()), grant.cpus());
            prop_assert!(!grant.cpus().overlaps(&dedicated));
            prop_assert!(topology.count_cores(grant.cpus()) <= borrower.max_cores.unwrap_or(128));
            match *grant {
                Grant::Offline { apart, gaps } => {
                    prop_assert!(apart.is_subset(&result.offline) && restraint.level < Level::NoOffline);
                    prop_assert!(gaps.is_empty() || (restraint.level == Level::Soak && borrower.may_soak));
                }
                Grant::Displaced(_) => prop_assert!(borrower.may_soak && !restraint.is_cautious),
                Grant::Dedicated(_) | Grant::Nothing => {}
            }
            dedicated = dedicated | grant.dedicated();
            lent = lent | grant.cpus();
        }
        prop_assert_eq!(dedicated, result.online);
        prop_assert!(lent.is_subset(&(result.surplus() | result.gaps)));

        let unlent = topology.cpus() - result.surplus() - result.gaps - neighbours.exclusive - neighbours.reserved;
        prop_assert!(!lent.overlaps(&(neighbours.exclusive | neighbours.reserved)));
        prop_assert!(unlent.len() as f64 >= neighbours.requested_cpus || result.surplus().is_subset(&server.trainers.iter().map(|it| topology.whole_cores(it.exclusive)).collect()));
        if restraint.is_cautious {
            prop_assert_eq!(topology.count_cores(result.surplus()), cautious_cores(topology.count_cores(result.surplus() | result.withheld)));
        }
    }

    #[test]
    fn nothing_moves_while_nothing_changes(mut server in servers()) {
        let before = settled(&mut server);
        prop_assert_eq!(server.decide(), before);
    }

    #[test]
    fn a_small_change_in_demand_moves_few_cores(mut server in servers(), change in -0.4..0.4f64) {
        let before = settled(&mut server);
        if let Some(group) = server.trainers[0].groups.first_mut() {
            group.demand_cpus = (group.demand_cpus + change).max(0.0);
        }
        let after = server.decide();
        let moved = |a: CpuSet, b: CpuSet| server.topology.count_cores((a - b) | (b - a));
        prop_assert!(moved(before.training - before.withheld, after.training - after.withheld) <= 4);
        prop_assert!(moved(before.online, after.online) <= 4);
    }
}
