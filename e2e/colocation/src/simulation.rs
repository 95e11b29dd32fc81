//! The real guard against simulated jobs with prefetch queues, noise and checkpoints.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;
use gleaner_bench::{Figures, mean, percentile};
use gleaner_policy::guard::{Estimate, Level, Observations, Offline, Phase, Reading, Regime, Sampler};

const RUNS: u64 = 1000;
const PAUSED_STEPS: f64 = 200.0;
/// The agent's default.
const SCRAPE_PERIOD: Duration = Duration::from_millis(500);
/// Every so many steps, for as long as so many.
const CHECKPOINTS: (u64, f64) = (1000, 20.0);

/// Times are in seconds. Ranks end each step together, however early some are ready.
#[derive(Clone)]
struct Job {
    gpu: f64,
    /// On the main thread, in series with the GPU.
    launch: f64,
    load: f64,
    prefetch: usize,
    /// The spread of each of those times, as a share.
    jitter: f64,
    /// When each rank's queued batches are ready.
    queues: Vec<VecDeque<f64>>,
    random: Rng,
    steps: u64,
    now: f64,
}

impl Job {
    fn draw(seed: u64, ranks: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut between = |low: f64, high: f64| low + (high - low) * random.f64();
        let gpu = between(0.1f64.ln(), 5f64.ln()).exp();
        let (launch, load, jitter) = (gpu * between(0.0, 0.2), gpu * between(0.5, 1.3), between(0.01, 0.08));
        let prefetch = random.usize(2..=8);
        Self {
            gpu,
            launch,
            load,
            prefetch,
            jitter,
            queues: vec![vec![0.0; prefetch].into(); ranks],
            random,
            steps: 0,
            now: 0.0,
        }
    }

    /// `cost` tells by what share a rank's CPU work is slower at a time.
    fn step(&mut self, cost: impl Fn(usize, f64) -> f64) {
        let (random, mut end) = (&mut self.random, self.now);
        let mut noisy =
            |time: f64| time * (1.0 + self.jitter * 2.0 * (random.f64() + random.f64() + random.f64() - 1.5));
        for (rank, queue) in self.queues.iter_mut().enumerate() {
            let (start, next_load) = (queue[0].max(self.now), queue[self.prefetch - 1].max(self.now));
            queue.pop_front();
            queue.push_back(next_load + noisy(self.load) * (1.0 + cost(rank, next_load)));
            end = end.max(start + noisy(self.launch) * (1.0 + cost(rank, start)) + noisy(self.gpu));
        }
        self.steps += 1;
        self.now = end + if self.steps.is_multiple_of(CHECKPOINTS.0) { CHECKPOINTS.1 * self.gpu } else { 0.0 };
    }

    /// With no pauses, over a long run.
    fn step_seconds(&self, cost: impl Fn(usize) -> f64) -> f64 {
        let mut job = self.clone();
        (0..10_000).for_each(|_| job.step(|rank, _| cost(rank)));
        job.now / job.steps as f64
    }
}

/// A job, an agent on each of its nodes, and the operator's regime. Only the first rank has a counter.
struct Cluster {
    job: Job,
    samplers: Vec<Sampler>,
    regime: Regime,
    now: Duration,
}

impl Cluster {
    fn new(job: Job) -> Self {
        Self {
            samplers: vec![Sampler::default(); job.queues.len()],
            job,
            regime: Regime::default(),
            now: Duration::ZERO,
        }
    }

    fn scrape(&mut self, cost: impl Fn(usize, Level) -> f64) {
        self.now += SCRAPE_PERIOD;
        let (schedule, level) = (self.regime.schedule(), self.regime.level_in_force());
        let is_paused = |at| schedule.is_some_and(|schedule| schedule.is_paused(at));
        while self.job.now <= self.now.as_secs_f64() {
            self.job.step(|rank, at| if is_paused(Duration::from_secs_f64(at)) { 0.0 } else { cost(rank, level) });
        }
        let reading = Reading { at: self.now, total: (self.job.steps - 1) as f64 };
        let offline = Offline { level, is_paused: is_paused(self.now), used: SCRAPE_PERIOD };
        for (rank, sampler) in self.samplers.iter_mut().enumerate() {
            sampler.observe(self.now, schedule, Some(reading).filter(|_| rank == 0), offline);
        }
    }

    fn observations(&self) -> Vec<Observations> {
        let seen = |it: &Sampler| Observations { step: it.step(self.now), trials: it.trials().to_vec(), waiting: 0.0 };
        self.samplers.iter().map(seen).collect()
    }
}

/// The guard's estimate less the truth, once that many steps have been paused in trials that it could use.
fn error(seed: u64) -> f64 {
    let mut job = Job::draw(seed, 1 + 3 * usize::from(seed.is_multiple_of(4)));
    let cost = 0.2 * job.random.f64();
    let (alone, beside) = (job.step_seconds(|_| 0.0), job.step_seconds(|_| cost));
    let mut cluster = Cluster::new(job);
    loop {
        cluster.scrape(|_, _| cost);
        let seen = cluster.observations();
        // The window is the guard's own choice. Only the level is held still.
        let window = cluster.regime.next(cluster.now, 1.0, &seen).window;
        cluster.regime = Regime { phase: Phase::Checking, window, ..cluster.regime };
        let paused_steps = |it: &Estimate| it.trials as f64 * window.unwrap_or_default().as_secs_f64() / alone;
        if let Some(estimate) = cluster.regime.estimate(&seen).filter(|it| paused_steps(it) >= PAUSED_STEPS) {
            return estimate.slowdown - (beside / alone - 1.0);
        }
    }
}

pub fn accuracy(seed: u64, figures: &mut Figures) {
    let errors: Vec<_> = (0..RUNS).map(|run| 100.0 * error(seed.wrapping_mul(RUNS).wrapping_add(run))).collect();
    figures.set("guard_accuracy", mean(errors.iter().map(|error| (error.abs() <= 1.5).into())));
    figures.set("guard_bias_points", mean(errors.iter().copied()));
    figures.set("guard_error_p90_points", percentile(errors.iter().map(|error| error.abs()).collect(), 0.9));
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u32 = 7200;

    /// A loader-bound job on four nodes, of which only the last suffers. Returns its slowdown over
    /// these hours, and the level that was in force the longest.
    fn follow(cluster: &mut Cluster, hours: u32, cost: impl Fn(Level) -> f64) -> (f64, Level) {
        let alone = Job { steps: 0, now: 0.0, queues: job(0).queues, ..cluster.job.clone() }.step_seconds(|_| 0.0);
        let (steps, mut levels) = (cluster.job.steps, std::collections::BTreeMap::<Level, u32>::new());
        for _ in 0..hours * HOUR / 20 {
            (0..20).for_each(|_| cluster.scrape(|rank, level| if rank == 3 { cost(level) } else { 0.0 }));
            cluster.regime = cluster.regime.next(cluster.now, 0.02, &cluster.observations());
            *levels.entry(cluster.regime.level_in_force()).or_default() += 1;
        }
        let step = f64::from(hours * 3600) / (cluster.job.steps - steps) as f64;
        (step / alone - 1.0, levels.into_iter().max_by_key(|(_, count)| *count).unwrap().0)
    }

    fn job(seed: u64) -> Job {
        let queues = vec![vec![0.0; 4].into(); 4];
        Job { gpu: 0.6, launch: 0.05, load: 0.7, prefetch: 4, jitter: 0.03, queues, ..Job::draw(seed, 4) }
    }

    #[test]
    fn a_job_settles_at_the_laxest_level_within_its_budget() {
        for (seed, harmless) in (0..).zip([Level::Soak, Level::Apart, Level::Halved, Level::NoOffline]) {
            let (slowdown, level) =
                follow(&mut Cluster::new(job(seed)), 24, |level| if level < harmless { 0.15 } else { 0.0 });
            assert!(level == harmless && slowdown < 0.02, "{level:?} for {harmless:?}, at {slowdown}");
        }
    }

    #[test]
    fn the_guard_follows_a_change_either_way() {
        let mut cluster = Cluster::new(job(9));
        let soaking_costs = |cost| move |level| if level == Level::Soak { cost } else { 0.0 };
        assert_eq!(follow(&mut cluster, 6, soaking_costs(0.0)).1, Level::Soak);
        assert_eq!(follow(&mut cluster, 2, soaking_costs(0.15)).1, Level::Apart);
        assert_eq!(follow(&mut cluster, 12, soaking_costs(0.0)).1, Level::Soak);
    }
}
