//! How long the policy takes on a server of 2 x 64 cores with SMT, under generated demand.

use std::time::{Duration, Instant};

use fastrand::Rng;
use gleaner_bench::{Figures, percentile};
use gleaner_node::cores::PERIOD;
use gleaner_policy::{
    cpuset::CpuSet,
    demand::{Bounds, CpuTotals, Demand, Tuning},
    guard::Level,
    partition::{Borrower, Node, Trainer, partition},
    topology::Topology,
};

const JOBS: usize = 8;
const TURNS: u32 = 60_000;
/// The first job is spread over nodes, and its ranks spin while they wait for each other.
const SPINNING_CPUS: f64 = 8.0;

pub fn time(seed: u64, figures: &mut Figures) {
    let (topology, mut random) = (Topology::regular(2, 64, 2), Rng::with_seed(seed));
    let trainer = |job: usize| Trainer {
        exclusive: job.is_multiple_of(2).then(|| (job * 32 + 4..job * 32 + 32).collect()).into_iter().collect(),
        min_cores: 1,
        near_gpus: topology.numa_cpus(|node| node == job / 4),
        ..Trainer::default()
    };
    let online = Borrower { min_cores: 2, wanted_cores: 6, may_soak: true, ..Borrower::default() };
    let offline = Borrower { offline_slots: 1, may_soak: true, ..Borrower::default() };
    let mut node = Node {
        topology: &topology,
        trainers: (0..JOBS).map(trainer).collect(),
        borrowers: [vec![online; 4], vec![offline; 4]].concat(),
        foreign_exclusive: (0..2).collect(),
        bystander_cpus: 2.0,
        bystander_requests: 0.0,
        current_training: CpuSet::default(),
        level: Level::Soak,
    };
    let tuning = Tuning { smoothing: Duration::from_millis(200), hold: Duration::from_secs(10) };
    let mut jobs = vec![(Demand::new(tuning), CpuTotals::default(), SPINNING_CPUS); JOBS];

    let mut turn = |turn: u32| {
        for (index, (_, totals, cpus)) in jobs.iter_mut().enumerate() {
            if index > 0 && random.u32(..500) == 0 {
                *cpus = 12.0 * random.f64().powi(2);
            }
            totals.used += PERIOD.mul_f64(*cpus);
        }
        node.level = [Level::Soak, Level::Apart, Level::OtherNuma, Level::Halved][(turn * 4 / TURNS) as usize];

        let start = Instant::now();
        for ((demand, totals, _), trainer) in jobs.iter_mut().zip(&mut node.trainers) {
            demand.observe(PERIOD * turn, *totals, Bounds::NONE);
            trainer.demand_cpus = demand.cpus();
        }
        let decided = partition(&node);
        let micros = start.elapsed().as_secs_f64() * 1e6;

        node.current_training = decided.training;
        node.borrowers.iter_mut().zip(decided.grants).for_each(|(borrower, grant)| borrower.current = grant);
        micros
    };
    let times: Vec<_> = (0..TURNS).map(&mut turn).collect();
    figures.set("decision_median_us", percentile(times.clone(), 0.5));
    figures.set("decision_us", percentile(times, 0.99));
}
