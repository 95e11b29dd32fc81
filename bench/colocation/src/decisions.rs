//! How long the policy takes on a server of 2 x 64 cores with SMT, under generated demand.

use std::time::Instant;

use fastrand::Rng;
use gleaner_bench::{Figures, percentile};
use gleaner_policy::cores::{
    guard::{Level, OnlineLimit, Restraint},
    partition::{Borrower, Group, Neighbours, Node, Partition, Trainer, partition},
    topology::Topology,
};

const RANKS: usize = 8;
const TURNS: u32 = 20_000;

pub fn time(seed: u64, figures: &mut Figures) {
    let topology = Topology::regular(2, 64, 2);
    let mut random = Rng::with_seed(seed);
    let masks = (0..RANKS).map(|rank| (rank * 32..(rank + 1) * 32).collect()).chain([topology.cpus()]);
    let groups = masks.map(|mask| Group { mask, ..Group::default() }).collect();
    let mut job = Trainer { groups, gpu_nodes: (0..RANKS).map(|rank| rank / 4).collect(), ..Trainer::default() };
    let online = Borrower { min_cores: 2, wanted_cores: 6, may_soak: true, ..Borrower::default() };
    let offline = Borrower { offline_slots: 1, may_soak: true, ..Borrower::default() };
    let mut borrowers = [vec![online; 4], vec![offline; 4]].concat();
    let restraint =
        Restraint { level: Level::Soak, online: OnlineLimit { earned: 1.0, most: None }, ..Restraint::default() };
    let mut current = Partition::default();

    let mut turn = |_| {
        for group in job.groups.iter_mut().take(RANKS) {
            if random.u32(..50) == 0 {
                group.demand_cpus = 12.0 * random.f64().powi(2);
            }
        }
        let neighbours = Neighbours { requested_cpus: 4.0, used_cpus: 2.0, ..Neighbours::default() };
        let node = Node {
            topology: &topology,
            trainers: vec![job.clone()],
            neighbours,
            borrowers: borrowers.clone(),
            current: &current,
            restraint,
        };
        let start = Instant::now();
        current = partition(&node);
        let micros = start.elapsed().as_secs_f64() * 1e6;
        borrowers.iter_mut().zip(&current.grants).for_each(|(borrower, grant)| borrower.current = *grant);
        micros
    };
    let times: Vec<_> = (0..TURNS).map(&mut turn).collect();
    figures.set("decision_median_us", percentile(times.clone(), 0.5));
    figures.set("decision_us", percentile(times, 0.99));
}
