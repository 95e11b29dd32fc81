use gleaner_policy::{
    cpuset::CpuSet,
    guard::Level,
    partition::{Borrower, Grant, Node, Partition, Trainer, partition},
    topology::Topology,
};
use proptest::{prelude::*, test_runner::RngSeed};

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn trainer(exclusive: &[&str], demand_cpus: f64) -> Trainer {
    Trainer {
        exclusive: exclusive.iter().map(|list| cpus(list)).collect(),
        demand_cpus,
        min_cores: 1,
        ..Trainer::default()
    }
}

fn online(min_cores: usize, wanted_cores: usize) -> Borrower {
    Borrower { min_cores, wanted_cores, ..Borrower::default() }
}

fn offline(offline_slots: usize) -> Borrower {
    Borrower { offline_slots, may_soak: true, ..Borrower::default() }
}

fn node(topology: &Topology, trainers: Vec<Trainer>, borrowers: Vec<Borrower>) -> Node<'_> {
    let none = CpuSet::default();
    let level = Level::Apart;
    Node {
        topology,
        trainers,
        borrowers,
        foreign_exclusive: none,
        bystander_cpus: 0.0,
        bystander_requests: 0.0,
        current_training: none,
        level,
    }
}

fn settle(node: &mut Node, partition: &Partition) {
    node.current_training = partition.training;
    node.borrowers.iter_mut().zip(&partition.grants).for_each(|(borrower, grant)| borrower.current = *grant);
}

fn core_counts(topology: &Topology, partition: &Partition) -> Vec<usize> {
    partition.grants.iter().map(|grant| topology.count_cores(grant.cpus())).collect()
}

#[test]
fn a_node_without_training_lends_nothing() {
    let topology = Topology::regular(2, 2, 2);
    assert_eq!(partition(&node(&topology, vec![], vec![online(1, 1)])).grants, [Grant::Nothing]);
}

#[test]
fn an_idle_neighbour_keeps_what_it_requested() {
    let topology = Topology::regular(2, 2, 2);
    let node = Node { bystander_requests: 3.0, ..node(&topology, vec![trainer(&[], 0.0)], vec![]) };
    assert_eq!(topology.count_cores(partition(&node).surplus()), 1);
}

#[test]
fn an_idle_trainer_lends_its_exclusive_cores_and_a_busy_one_takes_them_back() {
    let topology = Topology::regular(2, 2, 2);
    let mut node = node(&topology, vec![trainer(&["2-7"], 0.2)], vec![online(1, 1), offline(1)]);
    let idle = partition(&node);
    assert_eq!(idle.grants, [Grant::Dedicated(cpus("4-5")), Grant::Offline(cpus("6-7"))]);

    settle(&mut node, &idle);
    node.trainers[0].demand_cpus = 5.0;
    let busy = partition(&node);
    assert_eq!((busy.training, busy.parking), (cpus("0-7"), cpus("0")));
    assert_eq!(busy.grants, [Grant::Nothing; 2]);
}

#[test]
fn a_young_trainer_keeps_its_whole_request() {
    let topology = Topology::regular(2, 4, 2);
    for exclusive in [&[][..], &["4-15"]] {
        let young = Trainer { keeps_cpus: Some(12.0), ..trainer(exclusive, 0.0) };
        assert!(partition(&node(&topology, vec![young], vec![])).training.len() >= 12);
    }
}

#[test]
fn other_pods_use_counts_as_demand() {
    let topology = Topology::regular(1, 8, 2);
    let node = Node { bystander_cpus: 5.0, ..node(&topology, vec![trainer(&[], 0.2)], vec![]) };
    assert_eq!(topology.count_cores(partition(&node).training), 3);
}

#[test]
fn floors_come_first_then_growth_is_shared_then_offline_goes_by_slots() {
    let topology = Topology::regular(1, 16, 1);
    let counts =
        |demand, borrowers| core_counts(&topology, &partition(&node(&topology, vec![trainer(&[], demand)], borrowers)));
    assert_eq!(counts(0.0, vec![online(1, 30), online(4, 30), offline(1)]), [6, 9, 0]);
    assert_eq!(counts(0.0, vec![online(3, 3), offline(1), offline(3)]), [3, 3, 9]);
    assert_eq!(counts(10.0, vec![online(2, 2), online(2, 2), online(2, 2)]), [2, 1, 0]);
}

#[test]
fn a_replica_sits_on_one_numa_node_where_it_fits() {
    let topology = Topology::regular(2, 4, 2);
    assert_eq!(partition(&node(&topology, vec![trainer(&[], 0.0)], vec![online(4, 4)])).online, cpus("8-15"));
}

#[test]
fn spare_cores_go_to_the_higher_priority() {
    let topology = Topology::regular(1, 16, 1);
    let urgent = |borrower| Borrower { priority: 1, ..borrower };
    let counts = |borrowers| core_counts(&topology, &partition(&node(&topology, vec![trainer(&[], 0.0)], borrowers)));
    assert_eq!(counts(vec![urgent(online(1, 12)), online(1, 12)]), [12, 3]);
    assert_eq!(counts(vec![urgent(offline(1)), urgent(offline(1)), offline(5)]), [7, 7, 1]);
}

#[test]
fn training_stays_near_its_gpus_and_online_away_from_them() {
    let topology = Topology::regular(2, 4, 2);
    for near in [cpus("0-7"), cpus("8-15")] {
        let trainers = vec![Trainer { near_gpus: near, ..trainer(&[], 0.0) }];
        let result = partition(&node(&topology, trainers, vec![online(2, 2)]));
        assert!(result.training.is_subset(&near) && !result.online.overlaps(&near), "{result:?}");
    }
}

#[test]
fn each_level_takes_more_away() {
    let topology = Topology::regular(2, 6, 1);
    let mut node = node(&topology, vec![trainer(&[], 1.0)], vec![online(1, 2), offline(1)]);
    node.borrowers[0].current = Grant::Dedicated(cpus("4-5"));
    for (level, replica, worker) in [
        (Level::Soak, "4-5", "0-3,6-11"),
        (Level::Apart, "4-5", "2-3,6-11"),
        (Level::OtherNuma, "4-5", "6-11"),
        (Level::Halved, "4-5", "6-8"),
        (Level::NoOffline, "4-5", ""),
        (Level::OnlineFloors, "4", ""),
    ] {
        let grants = partition(&Node { level, ..node.clone() }).grants;
        assert_eq!([grants[0].cpus(), grants[1].cpus()], [cpus(replica), cpus(worker)], "{level:?}");
    }
}

#[test]
fn nobody_soaks_beside_a_young_trainer_or_at_more_than_the_lowest_weight() {
    let topology = Topology::regular(1, 4, 1);
    let granted = |keeps_cpus, may_soak| {
        let trainers = vec![Trainer { keeps_cpus, ..trainer(&[], 1.0) }];
        let node = node(&topology, trainers, vec![Borrower { may_soak, ..offline(1) }]);
        partition(&Node { level: Level::Soak, ..node }).grants[0].cpus().len()
    };
    assert_eq!([granted(None, true), granted(Some(2.0), true), granted(None, false)], [4, 2, 2]);
}

const LEVELS: [Level; 6] =
    [Level::Soak, Level::Apart, Level::OtherNuma, Level::Halved, Level::NoOffline, Level::OnlineFloors];

/// A server with 2 x 64 cores and up to 8 jobs.
#[derive(Clone, Debug)]
struct Case {
    threads: usize,
    /// Each CPU's owner: trainers 0 to 2, a foreign pod for 3, and otherwise the shared pool.
    owners: Vec<usize>,
    trainers: Vec<(f64, usize)>,
    borrowers: Vec<(usize, usize, usize, i32, bool)>,
    level: Level,
}

fn cases() -> impl Strategy<Value = Case> {
    let owners = prop::collection::vec(0..24usize, 256);
    let trainers = prop::collection::vec((0.0..16.0, 1..5usize), 1..=8);
    let borrowers = prop::collection::vec((0..6usize, 0..12usize, 1..4usize, 0..2, any::<bool>()), 0..10);
    (1..3usize, owners, trainers, borrowers, prop::sample::select(&LEVELS))
        .prop_map(|(threads, owners, trainers, borrowers, level)| Case { threads, owners, trainers, borrowers, level })
}

impl Case {
    fn topology(&self) -> Topology {
        Topology::regular(2, 64, self.threads)
    }

    fn node<'a>(&self, topology: &'a Topology) -> Node<'a> {
        let owned_by = |owner| (1..128 * self.threads).filter(|cpu| self.owners[*cpu] == owner).collect::<CpuSet>();
        let trainers = self.trainers.iter().enumerate().map(|(index, &(demand_cpus, min_cores))| Trainer {
            exclusive: Some(owned_by(index)).filter(|cpus| index < 3 && !cpus.is_empty()).into_iter().collect(),
            demand_cpus,
            min_cores,
            keeps_cpus: None,
            near_gpus: topology.numa_cpus(|node| node == index % 3),
        });
        let borrowers = self.borrowers.iter().map(|&(floor, growth, slots, priority, may_soak)| Borrower {
            priority,
            may_soak,
            ..if floor < 3 { offline(slots) } else { online(floor, floor + growth) }
        });
        let node = node(topology, trainers.collect(), borrowers.collect());
        Node { foreign_exclusive: owned_by(3), level: self.level, ..node }
    }
}

fn settled(node: &mut Node) -> Partition {
    (0..2).fold(Partition::default(), |_, _| {
        let result = partition(node);
        settle(node, &result);
        result
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_invariants_hold(case in cases()) {
        let topology = case.topology();
        let node = case.node(&topology);
        let result = partition(&node);
        prop_assert_eq!(result.training.len() + result.online.len() + result.offline.len(), topology.cpus().len());
        prop_assert_eq!(result.training | result.surplus(), topology.cpus());
        prop_assert!(!result.parking.is_empty() && result.parking.is_subset(&(result.training - node.foreign_exclusive)));

        let mut dedicated = CpuSet::default();
        for (grant, borrower) in result.grants.iter().zip(&node.borrowers) {
            prop_assert_eq!(topology.whole_cores(grant.cpus()), grant.cpus());
            prop_assert!(!grant.cpus().overlaps(&node.foreign_exclusive));
            match grant {
                Grant::Dedicated(cpus) => {
                    prop_assert!(!cpus.is_empty() && !cpus.overlaps(&dedicated));
                    dedicated = dedicated | *cpus;
                }
                Grant::Offline(cpus) => {
                    prop_assert!(!cpus.is_empty() && !cpus.overlaps(&result.online));
                    prop_assert!(!cpus.overlaps(&result.training) || (node.level == Level::Soak && borrower.may_soak));
                }
                Grant::Nothing => prop_assert!(result.offline.is_empty() || node.level >= Level::Halved),
            }
        }
        prop_assert_eq!(dedicated, result.online);

        for trainer in &node.trainers {
            let own = trainer.exclusive.first().copied().unwrap_or(topology.cpus());
            let floor = trainer.min_cores.min(topology.count_cores(own));
            prop_assert!(topology.count_cores(own & result.training) >= floor);
        }
    }

    #[test]
    fn nothing_moves_while_nothing_changes(case in cases()) {
        let topology = case.topology();
        let mut node = case.node(&topology);
        let before = settled(&mut node);
        prop_assert_eq!(partition(&node), before);
    }

    #[test]
    fn a_small_change_in_demand_moves_few_cores(case in cases(), change in -0.8..0.8f64) {
        let topology = case.topology();
        let mut node = Node { level: case.level.min(Level::Apart), ..case.node(&topology) };
        let before = settled(&mut node);
        let demand = &mut node.trainers.last_mut().unwrap().demand_cpus;
        *demand = (*demand + change).max(0.0);
        let after = partition(&node);
        let moved = |a: CpuSet, b: CpuSet| topology.count_cores((a - b) | (b - a));
        prop_assert!(moved(before.training, after.training) <= 1);
        let online = before.grants.iter().zip(&after.grants).map(|(a, b)| moved(a.dedicated(), b.dedicated()));
        prop_assert!(online.sum::<usize>() <= 3);
    }
}
