//! The real guard against simulated jobs with prefetch queues, noise and checkpoints, at default settings.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;
use gleaner_bench::{Figures, mean, percentile};
use gleaner_policy::cores::guard::{Borrowing, Evidence, Reach, Reading, Regime, Restraint, Sampler, Signal};

use crate::gleaner::BUDGET;

const STEP_SECONDS: [f64; 7] = [0.1, 0.3, 0.7, 1.5, 3.0, 6.0, 10.0];
const RUNS: u64 = 12;
const HOUR: Duration = Duration::from_secs(3600);
/// The agent reads progress this often by default.
const READING_PERIOD: Duration = Duration::from_millis(500);
/// The first number is the steps between checkpoints, and the second is a checkpoint's length in steps.
const CHECKPOINTS: (u64, f64) = (1000, 20.0);
const NODE_CORES: usize = 128;

/// Borrowers slow a rank's work on the host, and its work on the GPU, by these shares.
#[derive(Clone, Copy, Default)]
struct Cost {
    host: f64,
    gpu: f64,
}

impl Cost {
    fn overall(share: f64) -> Self {
        Self { host: share, gpu: share }
    }
}

/// Times are in seconds. Ranks end each step together, however early some are ready.
#[derive(Clone)]
struct Job {
    gpu: f64,
    /// Launching runs on the main thread, in series with the GPU.
    launch: f64,
    load: f64,
    /// Each of the times above varies by this share.
    jitter: f64,
    /// Each rank's queue holds the times at which its batches are ready.
    queues: Vec<VecDeque<f64>>,
    random: Rng,
    steps: u64,
    now: f64,
}

impl Job {
    fn draw(seed: u64, step_seconds: f64, ranks: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut between = |low: f64, high: f64| low + (high - low) * random.f64();
        let launch = between(0.0, 0.2);
        let load = between(0.5, 1.3);
        let jitter = between(0.01, 0.08);
        let gpu = step_seconds / load.max(1.0 + launch);
        let queues = vec![vec![0.0; random.usize(2..=8)].into(); ranks];
        let steps = random.u64(..CHECKPOINTS.0);
        Self { gpu, launch: gpu * launch, load: gpu * load, jitter, queues, random, steps, now: 0.0 }
    }

    /// Simulates one step. Only the last rank has borrowers beside it. `cost` is given the time.
    fn step(&mut self, cost: impl Fn(f64) -> Cost) {
        let random = &mut self.random;
        let mut end = self.now;
        let ranks = self.queues.len();
        let mut noisy =
            |time: f64| time * (1.0 + self.jitter * 2.0 * (random.f64() + random.f64() + random.f64() - 1.5));
        for (rank, queue) in (1..).zip(&mut self.queues) {
            let cost = |at| if rank == ranks { cost(at) } else { Cost::default() };
            let start = queue[0].max(self.now);
            let next_load = queue[queue.len() - 1].max(self.now);
            queue.pop_front();
            queue.push_back(next_load + noisy(self.load) * (1.0 + cost(next_load).host));
            let Cost { host, gpu } = cost(start);
            end = end.max(start + noisy(self.launch) * (1.0 + host) + noisy(self.gpu) * (1.0 + gpu));
        }
        self.steps += 1;
        self.now = end + if self.steps.is_multiple_of(CHECKPOINTS.0) { CHECKPOINTS.1 * self.gpu } else { 0.0 };
    }
}

/// A cluster has a job, an agent on each of its nodes, and the operator. Only the first rank shows its steps.
struct Cluster {
    job: Job,
    /// The twin is the same job with the same random numbers, and no borrowers.
    twin: Job,
    samplers: Vec<Sampler>,
    regime: Regime,
    evidence: Evidence,
    /// The job started at this time of day.
    epoch: Duration,
    now: Duration,
    apart_yield: f64,
    /// Online replicas would use this many cores.
    online_cores: usize,
}

#[derive(Debug)]
struct Outcome {
    /// Training lost this share of its time.
    loss: f64,
    /// Offline work had this share of the surplus.
    lent: f64,
    /// Offline work soaked for this share of the time.
    #[cfg_attr(not(test), expect(dead_code))]
    soaked: f64,
}

impl Cluster {
    fn new(seed: u64, step_seconds: f64) -> Self {
        let job = Job::draw(seed, step_seconds, if seed.is_multiple_of(4) { 4 } else { 1 });
        Self {
            samplers: vec![Sampler::new(NODE_CORES); job.queues.len()],
            twin: job.clone(),
            job,
            regime: Regime::default(),
            evidence: Evidence::default(),
            epoch: Duration::from_secs(1_800_000_000 + Rng::with_seed(!seed).u64(..10_000_000)),
            now: Duration::ZERO,
            apart_yield: 0.85,
            online_cores: 0,
        }
    }

    /// Simulates the cluster for `length`. `cost` is given offline work's reach, and the cores that online replicas
    /// use.
    fn run(&mut self, length: Duration, cost: impl Fn(Reach, usize) -> Cost) -> Outcome {
        let lost = |it: &Self| it.job.now - it.twin.now;
        let lost_before = lost(self);
        let turns = length.div_duration_f64(READING_PERIOD);
        let mut lent = 0.0;
        let mut soaked = 0.0;
        for _ in 0..turns as u64 {
            let restraint = self.turn(&cost);
            lent += f64::from(restraint.reach > Reach::Paused) * if restraint.is_cautious { 0.25 } else { 1.0 };
            soaked += f64::from(restraint.reach == Reach::Soak);
        }
        Outcome { loss: (lost(self) - lost_before) / length.as_secs_f64(), lent: lent / turns, soaked: soaked / turns }
    }

    fn turn(&mut self, cost: impl Fn(Reach, usize) -> Cost) -> Restraint {
        let regime = [self.regime];
        let epoch = self.epoch;
        let restraint = Restraint::of(&regime, epoch + self.now);
        let online = self.online_cores.min(restraint.online.cores(NODE_CORES, 100));
        self.now += READING_PERIOD;
        while self.job.now <= self.now.as_secs_f64() {
            self.job.step(|at| cost(Restraint::of(&regime, epoch + Duration::from_secs_f64(at)).reach, online));
            self.twin.step(|_| Cost::default());
        }
        let now = epoch + self.now;
        let is_offline_running = restraint.reach > Reach::Paused;
        let idle = Borrowing { apart_yield: self.apart_yield, ..Borrowing::default() };
        let borrowing = Borrowing {
            is_offline_running,
            is_soaking: restraint.reach == Reach::Soak,
            offline_used: READING_PERIOD * 60 * u32::from(is_offline_running),
            online_used: READING_PERIOD * online as u32,
            ..idle
        };
        let state =
            |samplers: &[Sampler]| (samplers[0].newest_window().map(|it| it.start), samplers[0].signal().is_some());
        let before = state(&self.samplers);
        let last = self.samplers.len() - 1;
        for (rank, sampler) in self.samplers.iter_mut().enumerate() {
            sampler.account(now, self.regime.window, if rank == last { borrowing } else { idle });
        }
        self.samplers[0].read(now, &[(Signal::Counter, Reading { at: now, total: self.job.steps as f64 })], 1.0);
        if state(&self.samplers) != before {
            let seen: Vec<_> = self.samplers.iter().map(Sampler::observations).collect();
            self.regime = self.regime.next(now, BUDGET, &mut self.evidence, &seen);
        }
        restraint
    }
}

/// Returns a cost function by which any offline work at all costs this much while it runs.
fn flat(cost: Cost) -> impl Fn(Reach, usize) -> Cost {
    move |reach, _| if reach == Reach::Paused { Cost::default() } else { cost }
}

pub fn measure(seed: u64, figures: &mut Figures) {
    println!("{:>8} {:>16} {:>16} {:>16}", "step, s", "first hour, %", "day, %", "harmless lent");
    let mut seeds = Rng::with_seed(seed);
    let mut of_loaders = Vec::new();
    for step in STEP_SECONDS {
        let mut runs = Vec::new();
        for seed in (0..RUNS).map(|_| seeds.u64(..)) {
            let mut harmed = Cluster::new(seed, step);
            let hour = harmed.run(HOUR, flat(Cost::overall(0.2))).loss;
            let day = (hour + 23.0 * harmed.run(HOUR * 23, flat(Cost::overall(0.2))).loss) / 24.0;
            let lent = Cluster::new(seed, step).run(HOUR * 24, flat(Cost::default())).lent;
            runs.push([100.0 * hour, 100.0 * day, lent]);
            let on_the_host = Cost { host: 0.3 * Rng::with_seed(seed ^ 1).f64(), gpu: 0.0 };
            of_loaders.push(100.0 * Cluster::new(seed, step).run(HOUR * 24, flat(on_the_host)).loss);
        }
        print!("{step:>8}");
        let columns = [
            ("first_hour_loss_pct", f64::max as fn(_, _) -> _),
            ("day_loss_pct", f64::max),
            ("harmless_lent", f64::min),
        ];
        for (column, (key, worse)) in columns.into_iter().enumerate() {
            let values = || runs.iter().map(|run| run[column]);
            let typical = mean(values());
            let worst = values().fold(runs[0][column], worse);
            print!(" {typical:>8.2} ({worst:>5.2})");
            figures.keep(worse, key, typical);
            figures.keep(worse, &format!("worst_run_{key}"), worst);
        }
        println!();
    }
    let [median, worst] = [0.5, 1.0].map(|share| percentile(of_loaders.clone(), share));
    println!("with host work up to 30% slower, a day loses {median:.2}% at the median and {worst:.2}% at worst");
    figures.set("host_bound_day_loss_pct", worst);
}

#[cfg(test)]
mod tests {
    use gleaner_policy::cores::guard::Level;

    use super::*;

    #[test]
    fn the_budget_holds_from_the_first_hour_whatever_the_step() {
        for (seed, step) in (0..).zip(STEP_SECONDS) {
            let mut cluster = Cluster::new(seed, step);
            let [first, later] = [HOUR, HOUR * 8].map(|length| cluster.run(length, flat(Cost::overall(0.2))));
            assert!(first.loss <= 0.03 && later.loss <= 0.02 && later.lent > 0.07, "{step} s: {first:?}, {later:?}");
        }
    }

    #[test]
    fn harmless_work_soon_has_nearly_all_the_time() {
        let outcome = Cluster::new(1, 1.0).run(HOUR * 6, flat(Cost::default()));
        assert!(outcome.lent > 0.9 && outcome.soaked > 0.5, "{outcome:?}");
    }

    #[test]
    fn work_that_harms_only_on_trainings_cores_mostly_keeps_off_them() {
        let outcome =
            Cluster::new(4, 1.0).run(HOUR * 12, |reach, _| Cost::overall(0.15 * f64::from(reach == Reach::Soak)));
        assert!(outcome.loss <= 0.02 && outcome.lent > 0.9 && outcome.soaked < 0.15, "{outcome:?}");
    }

    #[test]
    fn the_guard_follows_a_change_either_way() {
        for seed in 0..4 {
            let mut cluster = Cluster::new(seed, 1.0);
            cluster.run(HOUR * 4, flat(Cost::default()));
            let window = cluster.regime.window.unwrap();
            cluster.run(window * 8, flat(Cost::overall(0.2)));
            assert!(cluster.regime.dose.duty < 0.25, "{seed}: {:?}", cluster.regime);
            assert!(cluster.run(HOUR, flat(Cost::overall(0.2))).loss < 0.025, "{seed}");
            cluster.run(HOUR, flat(Cost::default()));
            assert!(cluster.run(HOUR, flat(Cost::default())).lent > 0.8, "{seed}: {:?}", cluster.regime);
        }
    }

    #[test]
    fn gross_harm_stops_offline_work_even_if_it_stalls_the_job_and_it_is_tried_again_later() {
        for share in [1.0, 9.0] {
            let mut cluster = Cluster::new(1, 1.0);
            cluster.run(HOUR / 2, flat(Cost::overall(share)));
            assert_eq!(cluster.regime.level(), Level::NoOffline, "{share}");
            assert!(cluster.run(HOUR * 4, flat(Cost::default())).lent > 0.3);
        }
    }

    #[test]
    fn online_replicas_are_held_to_the_budget_by_their_load() {
        type CostOfCores = fn(usize) -> f64;
        let costs: [(CostOfCores, _); 3] =
            [(|_| 0.0, 64..=64), (|cores| 0.002 * cores as f64, 4..=10), (|cores| 0.2 * f64::from(cores > 0), 0..=0)];
        for (cost, expected) in costs {
            let mut cluster = Cluster::new(1, 1.0);
            let cost = |_, cores| Cost::overall(cost(cores));
            // The service's load swings, as it does between requests' bursts.
            let mut hour = || {
                mean((0..12).map(|part| {
                    cluster.online_cores = [0, 64, 8, 64][part % 4];
                    cluster.run(HOUR / 12, cost).loss
                }))
            };
            let losses = [hour(), hour(), hour(), hour(), hour()];
            let cores = 64.min(cluster.regime.online.cores(NODE_CORES, 100));
            assert!(
                mean(losses) <= 0.02 && expected.contains(&cores),
                "{losses:?} with {cores} of {:?}",
                cluster.regime
            );
        }
    }
}
