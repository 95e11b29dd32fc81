//! Examples of how a node is divided. `properties` checks the invariants on generated nodes.

mod properties;

use gleaner_policy::cores::{
    cpuset::CpuSet,
    guard::{Level, OnlineLimit, Reach, Restraint},
    partition::{Borrower, Grant, Group, Neighbours, Node, Partition, Trainer, partition},
    topology::Topology,
};

/// A server is a node that owns its parts, and carries each partition over to the next.
#[derive(Clone, Debug)]
struct Server {
    topology: Topology,
    trainers: Vec<Trainer>,
    neighbours: Neighbours,
    borrowers: Vec<Borrower>,
    current: Partition,
    restraint: Restraint,
}

impl Server {
    fn new(topology: Topology, trainers: Vec<Trainer>, borrowers: Vec<Borrower>) -> Self {
        let restraint = Restraint { online: OnlineLimit { earned: 1.0, most: None }, ..Restraint::default() };
        Self {
            topology,
            trainers,
            borrowers,
            neighbours: Neighbours::default(),
            current: Partition::default(),
            restraint,
        }
    }

    fn decide(&mut self) -> Partition {
        let Self { topology, trainers, neighbours, borrowers, current, restraint } = self.clone();
        self.current =
            partition(&Node { topology: &topology, trainers, neighbours, borrowers, current: &current, restraint });
        self.borrowers.iter_mut().zip(&self.current.grants).for_each(|(borrower, grant)| borrower.current = *grant);
        self.current.clone()
    }

    fn core_counts(&mut self) -> Vec<usize> {
        self.decide().grants.iter().map(|grant| self.topology.count_cores(grant.cpus())).collect()
    }
}

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn group(mask: CpuSet, demand_cpus: f64) -> Group {
    Group { mask, demand_cpus, ..Group::default() }
}

fn trainer(mask: &str, demand_cpus: f64) -> Trainer {
    Trainer { groups: vec![group(cpus(mask), demand_cpus)], min_cores: 1, ..Trainer::default() }
}

fn online(min_cores: usize, wanted_cores: usize) -> Borrower {
    Borrower { min_cores, wanted_cores, may_soak: true, ..Borrower::default() }
}

fn offline(offline_slots: usize) -> Borrower {
    Borrower { offline_slots, may_soak: true, ..Borrower::default() }
}

fn slice(rank: usize) -> CpuSet {
    (16 * rank..16 * (rank + 1)).collect()
}

/// Returns a server with eight ranks on 2 x 64 cores, each bound to a slice of 16, and their idle launcher.
fn eight_ranks(demand_cpus: f64, borrowers: Vec<Borrower>) -> Server {
    let groups = (0..8).map(|rank| group(slice(rank), demand_cpus)).chain([group(cpus("0-127"), 0.0)]).collect();
    let job = Trainer { groups, gpu_nodes: vec![0, 0, 0, 0, 1, 1, 1, 1], ..Trainer::default() };
    Server::new(Topology::regular(2, 64, 1), vec![job], borrowers)
}

#[test]
fn replicas_are_spread_over_the_ranks_and_their_caches() {
    for (replicas, of_each_rank) in [(2, 2), (8, 8)] {
        let result = eight_ranks(2.5, vec![online(8, 8); replicas]).decide();
        for rank in 0..8 {
            assert_eq!([result.training, result.online].map(|zone| (zone & slice(rank)).len()), [4, of_each_rank]);
            assert!(result.online.overlaps(&(16 * rank..16 * rank + 8).collect()));
        }
        assert!(
            result
                .grants
                .iter()
                .all(|grant| grant.cpus().is_subset(&cpus("0-63")) != grant.cpus().is_subset(&cpus("64-127")))
        );
    }
}

#[test]
fn one_rank_that_gets_busy_takes_cores_back_inside_its_own_slice() {
    let mut server = eight_ranks(2.5, vec![online(8, 8); 12]);
    let before = server.decide();
    server.trainers[0].groups[4].demand_cpus = 10.0;
    let returned = server.decide().training - before.training;
    assert!(returned.len() == 9 && returned.is_subset(&slice(4)), "{returned}");
}

#[test]
fn replicas_that_find_no_cores_do_not_pile_onto_one_rank() {
    let grants = eight_ranks(13.0, vec![online(2, 2); 4]).decide().grants;
    let gaps: CpuSet = grants.iter().map(Grant::cpus).collect();
    assert_eq!((0..8).map(|rank| (gaps & slice(rank)).len()).collect::<Vec<_>>(), [2; 8]);
    assert!(grants.iter().all(|grant| grant.within(Reach::Paused).is_empty()));
}

#[test]
fn unbound_ranks_keep_their_cores_near_their_gpus_and_where_they_run() {
    let kept = |gpu_nodes: &[usize], runs_on: usize| {
        let mut job = Trainer { gpu_nodes: gpu_nodes.into(), ..trainer("0-127", 15.5) };
        job.groups[0].residency = [(runs_on, 1.0)].into();
        let training = Server::new(Topology::regular(2, 64, 1), vec![job], vec![]).decide().training;
        ["0-63", "64-127"].map(|socket| (training & cpus(socket)).len())
    };
    assert_eq!([kept(&[1], 1), kept(&[], 1), kept(&[0, 1], 0), kept(&[0], 1)], [[0, 20], [0, 20], [20, 10], [20, 20]]);
}

#[test]
fn an_exclusive_sidecar_and_a_shared_main_container_each_keep_their_own() {
    let groups = vec![group(cpus("1"), 0.1), group(cpus("0,2-127"), 40.0)];
    let job = Trainer { groups, exclusive: cpus("1"), ..Trainer::default() };
    let mut server = Server::new(Topology::regular(2, 64, 1), vec![job], vec![]);
    assert!(server.decide().training.contains(1) && server.current.training.len() == 52);
    server.trainers[0].keeps_cpus = Some(96.5);
    assert_eq!(server.decide().training.len(), 97);
}

#[test]
fn a_node_without_training_lends_nothing() {
    assert_eq!(Server::new(Topology::regular(2, 2, 2), vec![], vec![online(1, 1)]).decide().grants, [Grant::Nothing]);
}

#[test]
fn a_neighbours_request_is_not_lent_even_while_offline_work_soaks() {
    let mut server = Server::new(Topology::regular(2, 4, 1), vec![trainer("0-7", 1.0)], vec![offline(1)]);
    server.neighbours.requested_cpus = 4.0;
    server.restraint.level = Level::Soak;
    let unlent = cpus("0-7") - server.decide().grants[0].cpus();
    assert_eq!(["0-3", "4-7"].map(|socket| (unlent & cpus(socket)).len()), [2, 2]);
}

#[test]
fn other_pods_and_the_host_count_and_reserved_cores_are_the_hosts_alone() {
    let kept = |used_cpus, host_cpus, reserved| {
        let mut server = Server::new(Topology::regular(1, 8, 2), vec![trainer("0-15", 0.2)], vec![]);
        server.neighbours = Neighbours { used_cpus, host_cpus, reserved: cpus(reserved), ..Neighbours::default() };
        server.decide().training.len() / 2
    };
    assert_eq!([kept(5.0, 0.0, ""), kept(0.0, 5.0, ""), kept(0.0, 3.0, "0,2"), kept(5.0, 0.0, "0,2")], [3, 3, 3, 5]);
}

#[test]
fn an_idle_trainer_lends_its_exclusive_cores_and_a_busy_one_takes_them_back() {
    let job = Trainer { exclusive: cpus("2-7"), ..trainer("2-7", 0.2) };
    let mut server = Server::new(Topology::regular(2, 2, 2), vec![job], vec![online(1, 1), offline(1)]);
    let apart = Grant::Offline { apart: cpus("6-7"), gaps: CpuSet::default() };
    assert_eq!(server.decide().grants, [Grant::Dedicated(cpus("4-5")), apart]);

    server.trainers[0].groups[0].demand_cpus = 5.0;
    assert_eq!(server.decide().grants, [Grant::Displaced(cpus("2-5")), Grant::Nothing]);
    server.trainers[0].groups[0].used_cpus = 3.0;
    assert_eq!(server.decide().grants, [Grant::Nothing; 2]);
}

#[test]
fn a_young_trainer_keeps_its_whole_request_near_its_gpus() {
    let young = Trainer { keeps_cpus: Some(16.0), gpu_nodes: vec![0, 1, 1, 1], ..Trainer::default() };
    let training = Server::new(Topology::regular(2, 8, 2), vec![young], vec![]).decide().training;
    assert_eq!(["0-15", "16-31"].map(|socket| (training & cpus(socket)).len()), [4, 12]);
}

#[test]
fn floors_come_first_then_growth_is_shared_then_offline_goes_by_slots() {
    let counts = |demand, borrowers| {
        Server::new(Topology::regular(1, 16, 1), vec![trainer("0-15", demand)], borrowers).core_counts()
    };
    assert_eq!(counts(0.0, vec![online(1, 30), online(4, 30), offline(1)]), [6, 9, 0]);
    assert_eq!(counts(0.0, vec![online(3, 3), offline(1), offline(3)]), [3, 3, 9]);
    assert_eq!(counts(10.0, vec![online(2, 2), online(2, 2), offline(1)]), [2, 1, 0]);
}

#[test]
fn spare_cores_go_to_the_higher_priority_within_its_namespaces_limit() {
    let urgent = |borrower| Borrower { priority: 1, ..borrower };
    let counts =
        |borrowers| Server::new(Topology::regular(1, 16, 1), vec![trainer("0-15", 0.0)], borrowers).core_counts();
    assert_eq!(counts(vec![urgent(online(1, 12)), online(1, 12)]), [12, 3]);
    assert_eq!(counts(vec![urgent(offline(1)), urgent(offline(1)), offline(5)]), [7, 7, 1]);
    assert_eq!(counts(vec![Borrower { max_cores: Some(3), ..urgent(offline(1)) }, offline(1)]), [3, 12]);
}

#[test]
fn the_guard_bounds_what_is_lent() {
    let counts = |restraint| Server { restraint, ..eight_ranks(2.5, vec![online(8, 64), offline(1)]) }.core_counts();
    let limit = |earned, most| OnlineLimit { earned, most };
    let measured = Restraint::default();
    assert_eq!(counts(Restraint { is_cautious: true, ..measured }), [24, 0]);
    assert_eq!(counts(measured), [24, 72]);
    assert_eq!(counts(Restraint { online: limit(0.375, None), level: Level::Soak, ..measured }), [48, 80]);
    assert_eq!(counts(Restraint { level: Level::NoOffline, ..measured }), [24, 0]);
    assert_eq!(counts(Restraint { online: limit(0.0, Some(0.03)), level: Level::OnlineFloors, ..measured }), [4, 0]);
}

#[test]
fn nobody_soaks_on_the_cores_of_a_young_or_a_best_effort_trainer_or_at_more_than_the_lowest_weight() {
    let granted = |second: Trainer, may_soak| {
        let borrowers = vec![Borrower { may_soak, ..offline(1) }];
        let mut server = Server::new(Topology::regular(1, 6, 1), vec![trainer("0-5", 1.0), second], borrowers);
        server.restraint.level = Level::Soak;
        server.core_counts()[0]
    };
    let second = || trainer("0-5", 1.0);
    assert_eq!([granted(second(), true), granted(second(), false)], [6, 2]);
    assert_eq!(granted(Trainer { keeps_cpus: Some(2.0), ..second() }, true), 4);
    assert_eq!(granted(Trainer { is_best_effort: true, ..second() }, true), 4);
}
