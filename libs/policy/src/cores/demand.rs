//! How many CPUs a group of threads wants. It rises at once and falls slowly.

use std::{collections::VecDeque, time::Duration};

use crate::signal::peak::Peak;

/// This factor leaves room for demand to grow before the next decision.
pub const HEADROOM: f64 = 1.25;
/// A group that is short of CPUs for this long skips the smoothing. The kernel's counters move at its ticks,
/// which can be 10 ms apart.
const STARVATION: Duration = Duration::from_millis(18);
const LONGEST_TICK: Duration = Duration::from_millis(10);

/// CPU time is split into time on a CPU, and time spent runnable but waiting for one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuTime {
    pub used: Duration,
    pub waited: Duration,
}

impl CpuTime {
    pub fn since(self, before: Self) -> Self {
        Self { used: self.used.saturating_sub(before.used), waited: self.waited.saturating_sub(before.waited) }
    }

    /// Moves this count of one thread's time towards the kernel's, and returns by how much. The kernel reports
    /// in lumps, so no more than `elapsed` is counted at once, and up to a tick of the rest is counted next time.
    pub fn catch_up(&mut self, actual: Self, elapsed: Duration) -> Self {
        let advance = |counted: &mut Duration, actual: Duration, most: Duration| {
            let step = actual.saturating_sub(*counted).min(most);
            *counted = (*counted + step).clamp(actual.saturating_sub(LONGEST_TICK), actual);
            step
        };
        let used = advance(&mut self.used, actual.used, elapsed);
        Self { used, waited: advance(&mut self.waited, actual.waited, elapsed - used) }
    }
}

impl std::ops::AddAssign for CpuTime {
    fn add_assign(&mut self, other: Self) {
        self.used += other.used;
        self.waited += other.waited;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// An average with this time constant hides bursts that are too short to need a core.
    pub smoothing: Duration,
    /// A peak is remembered for this long.
    pub hold: Duration,
    /// If this is set, starvation skips the smoothing.
    pub is_urgent: bool,
}

#[derive(Clone, Debug)]
pub struct Demand {
    tuning: Tuning,
    /// The queue keeps the fewest running totals that span [`STARVATION`].
    recent: VecDeque<(Duration, CpuTime)>,
    wanted: f64,
    used: f64,
    peak: Peak<f64>,
}

impl Demand {
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, recent: VecDeque::new(), wanted: 0.0, used: 0.0, peak: Peak::default() }
    }

    /// Takes the group's running totals, and its CFS quota in CPUs, since waiting for that is no reason to give it
    /// more cores. If it is starved and now claims more cores, returns the moment since which that was seen.
    pub fn observe(&mut self, now: Duration, totals: CpuTime, quota: f64) -> Option<Duration> {
        let last = self.recent.back().map(|(at, _)| *at);
        self.recent.push_back((now, totals));
        while self.recent.get(1).is_some_and(|(at, _)| now - *at >= STARVATION) {
            self.recent.pop_front();
        }
        let (then, before) = self.recent[0];
        let last = last.filter(|_| now - then >= STARVATION)?;

        let cpus = |total: Duration, before| total.saturating_sub(before).div_duration_f64(now - then);
        let used = cpus(totals.used, before.used);
        // Many threads that wake together wait a lot and need little, so demand at most doubles at a time.
        let waiting = cpus(totals.waited, before.waited).min(used.max(1.0));
        let wanted = (used + waiting).min(used.max(quota));
        let weight = weight(now - last, self.tuning.smoothing);
        self.wanted += weight * (wanted - self.wanted);
        self.used += weight * (used - self.used);

        // Training outweighs borrowers, so it may spill onto their cores with no waiting at all.
        let cores = self.cores();
        let is_starved = self.tuning.is_urgent && (waiting >= 0.5 || wanted > cores + 0.1);
        if is_starved {
            self.wanted = self.wanted.max(wanted.min(quota));
        }
        self.peak.observe(now, self.wanted, self.tuning.hold);
        (is_starved && self.cores() > cores).then_some(then)
    }

    /// Returns the recent peak of use plus waiting, in CPUs.
    pub fn cpus(&self) -> f64 {
        self.peak.highest()
    }

    /// Returns the smoothed use, in CPUs.
    pub fn used_cpus(&self) -> f64 {
        self.used
    }

    fn cores(&self) -> f64 {
        (self.cpus() * HEADROOM).ceil().max(1.0)
    }
}

/// Returns the weight of a sample that covers `elapsed`, in an average with this time constant.
pub fn weight(elapsed: Duration, smoothing: Duration) -> f64 {
    1.0 - (-elapsed.div_duration_f64(smoothing)).exp()
}

/// Returns the number of dedicated cores that an online replica should have, given its demand on the CPUs that it has.
pub fn online_cores_wanted(demand_cpus: f64, threads_per_core: usize, floor: usize, ceiling: usize) -> usize {
    // Queues grow fast above this utilisation.
    const TARGET_UTILISATION: f64 = 0.7;
    let cores = (demand_cpus / TARGET_UTILISATION / threads_per_core as f64).ceil() as usize;
    cores.min(ceiling).max(floor)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    struct Group {
        demand: Demand,
        now: Duration,
        totals: CpuTime,
        quota: f64,
    }

    impl Group {
        fn new() -> Self {
            let tuning =
                Tuning { smoothing: Duration::from_millis(200), hold: Duration::from_secs(10), is_urgent: true };
            Self { demand: Demand::new(tuning), now: Duration::ZERO, totals: CpuTime::default(), quota: f64::INFINITY }
        }

        fn run(&mut self, seconds: f64, cpus: f64, waiting: f64) -> f64 {
            for _ in 0..(seconds / STEP.as_secs_f64()).round() as u32 {
                self.now += STEP;
                self.totals += CpuTime { used: STEP.mul_f64(cpus), waited: STEP.mul_f64(waiting) };
                self.demand.observe(self.now, self.totals, self.quota);
            }
            self.demand.cpus()
        }
    }

    #[test]
    fn rises_at_once_and_falls_only_after_the_hold() {
        let mut group = Group::new();
        group.run(20.0, 0.5, 0.0);
        assert!(group.run(0.02, 6.0, 0.0) > 5.5);
        assert!(group.run(9.0, 0.5, 0.0) > 5.5);
        assert!(group.run(2.5, 0.5, 0.0) < 0.6);
    }

    #[test]
    fn waiting_threads_count_at_once_but_at_most_double_the_demand() {
        for (waiting, expected) in [(1.0, 3.0), (50.0, 4.0)] {
            let mut group = Group::new();
            group.run(3.0, 2.0, 0.0);
            assert!((group.run(0.02, 2.0, waiting) - expected).abs() < 0.01);
        }
    }

    #[test]
    fn waiting_for_a_quota_is_not_demand() {
        let mut group = Group { quota: 2.0, ..Group::new() };
        assert!((1.9..2.1).contains(&group.run(1.0, 2.0, 1.0)));
    }

    #[test]
    fn bursts_that_fit_in_a_core_are_averaged() {
        let mut group = Group::new();
        for _ in 0..50 {
            group.run(0.03, 1.0, 0.0);
            group.run(0.07, 0.0, 0.0);
        }
        assert!(group.demand.cpus() < 0.4);
    }

    #[test]
    fn busy_waiting_threads_keep_their_cpus_and_no_more() {
        assert!((7.99..8.01).contains(&Group::new().run(30.0, 8.0, 0.0)));
    }

    #[test]
    fn at_100_hz_a_busy_thread_counts_as_one_cpu_and_never_more() {
        let mut counted = CpuTime::default();
        let mut sum = Duration::ZERO;
        let elapsed = Duration::from_micros(10_700);
        for look in 1..=1000 {
            let used = Duration::from_millis((elapsed * look).as_millis() as u64 / 10 * 10);
            let step = counted.catch_up(CpuTime { used, waited: Duration::ZERO }, elapsed);
            assert!(step.used <= elapsed);
            sum += step.used;
        }
        assert!(sum.div_duration_f64(elapsed * 1000) > 0.995);
    }

    #[test]
    fn a_busy_replica_grows_within_its_range() {
        assert_eq!(online_cores_wanted(0.1, 2, 1, 4), 1);
        assert_eq!(online_cores_wanted(2.0, 2, 1, 4), 2);
        assert_eq!(online_cores_wanted(64.0, 2, 1, 4), 4);
    }
}
