//! How many CPUs a group of processes wants. It rises at once and falls slowly.

use std::{collections::VecDeque, time::Duration};

use crate::peak::Peak;

/// Waiting for half of this time skips the smoothing. It spans several of the kernel's ticks, at
/// which its counters move.
const PINCH: Duration = Duration::from_millis(18);
/// The share of its CPUs above which a group is taken to be waiting, where the kernel does not say.
const SATURATED: f64 = 0.9;

/// A cgroup's running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuTotals {
    pub used: Duration,
    /// Time during which at least one of its threads was runnable but not running, if that is known.
    pub waited: Option<Duration>,
}

/// What holds a group back, in CPUs.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Those on which it may run.
    pub cpuset: f64,
    /// Its CFS quota. Waiting for that is no reason to give it more cores.
    pub quota: f64,
}

impl Bounds {
    pub const NONE: Self = Self { cpuset: f64::INFINITY, quota: f64::INFINITY };
}

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The time constant of the average that hides bursts too short to need a core.
    pub smoothing: Duration,
    /// How long a peak is remembered.
    pub hold: Duration,
}

#[derive(Clone, Debug)]
pub struct Demand {
    tuning: Tuning,
    first_seen: Option<Duration>,
    /// The fewest readings that span [`PINCH`].
    recent: VecDeque<(Duration, CpuTotals)>,
    smoothed: f64,
    peak: Peak<f64>,
}

impl Demand {
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, first_seen: None, recent: VecDeque::new(), smoothed: 0.0, peak: Peak::default() }
    }

    pub fn observe(&mut self, now: Duration, totals: CpuTotals, bounds: Bounds) {
        self.first_seen.get_or_insert(now);
        let last = self.recent.back().map(|(at, _)| *at);
        self.recent.push_back((now, totals));
        while self.recent.get(1).is_some_and(|(at, _)| now - *at >= PINCH) {
            self.recent.pop_front();
        }
        let (then, before) = self.recent[0];
        let Some(last) = last.filter(|_| now - then >= PINCH) else { return };

        let share = |total: Duration, before| total.saturating_sub(before).div_duration_f64(now - then);
        let used = share(totals.used, before.used);
        let waiting = match totals.waited.zip(before.waited) {
            Some((waited, before)) => share(waited, before).min(1.0),
            None => f64::from(used >= bounds.cpuset * SATURATED),
        };
        // The kernel says how long threads waited, not how many did. Assuming as many as ran
        // doubles the estimate for a group that is short of CPUs, until it no longer is.
        let wanted = (used + waiting * used.max(1.0)).min(used.max(bounds.quota));
        let weight = 1.0 - (-(now - last).div_duration_f64(self.tuning.smoothing)).exp();
        self.smoothed += weight * (wanted - self.smoothed);
        if waiting >= 0.5 {
            self.smoothed = self.smoothed.max(wanted.min(bounds.quota));
        }
        self.peak.observe(now, self.smoothed, self.tuning.hold);
    }

    /// The recent peak, in CPUs.
    pub fn cpus(&self) -> f64 {
        self.peak.highest()
    }

    /// Whether it has been watched for long enough to have shown a peak.
    pub fn is_settled(&self) -> bool {
        self.first_seen.zip(self.recent.back()).is_some_and(|(first, (last, _))| *last - first >= self.tuning.hold)
    }
}

/// Dedicated cores that an online replica should have, given what it wants of the CPUs it has.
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
        totals: CpuTotals,
        bounds: Bounds,
    }

    impl Group {
        fn new() -> Self {
            let tuning = Tuning { smoothing: Duration::from_millis(100), hold: Duration::from_secs(10) };
            let totals = CpuTotals { used: Duration::ZERO, waited: Some(Duration::ZERO) };
            Self { demand: Demand::new(tuning), now: Duration::ZERO, totals, bounds: Bounds::NONE }
        }

        fn run(&mut self, seconds: f64, cpus: f64, waiting: f64) -> f64 {
            for _ in 0..(seconds / STEP.as_secs_f64()).round() as u32 {
                self.now += STEP;
                self.totals.used += STEP.mul_f64(cpus);
                self.totals.waited = self.totals.waited.map(|waited| waited + STEP.mul_f64(waiting));
                self.demand.observe(self.now, self.totals, self.bounds);
            }
            self.demand.cpus()
        }
    }

    #[test]
    fn rises_within_a_fraction_of_a_second_and_falls_only_after_the_hold() {
        let mut group = Group::new();
        group.run(20.0, 0.5, 0.0);
        assert!(group.run(0.4, 6.0, 0.0) > 5.5);
        assert!(group.run(9.0, 0.5, 0.0) > 5.5);
        assert!(group.run(2.0, 0.5, 0.0) < 0.6);
    }

    #[test]
    fn waiting_for_a_cpu_doubles_demand_at_once() {
        let mut group = Group::new();
        group.run(1.0, 0.5, 0.0);
        assert!(group.run(0.02, 2.0, 1.0) > 3.9);
    }

    #[test]
    fn where_waiting_is_not_known_a_full_cpuset_stands_for_it() {
        let mut group = Group::new();
        (group.totals.waited, group.bounds.cpuset) = (None, 2.0);
        assert!(group.run(1.0, 1.5, 0.0) < 1.6);
        assert!(group.run(0.02, 2.0, 0.0) > 3.9);
    }

    #[test]
    fn waiting_for_a_quota_is_not_demand() {
        let mut group = Group::new();
        group.bounds.quota = 2.0;
        assert!((1.9..2.1).contains(&group.run(1.0, 2.0, 1.0)));
    }

    #[test]
    fn a_loaders_bursts_are_covered_and_a_launch_loops_are_not() {
        let peak = |burst, gap| {
            let mut group = Group::new();
            (0..50).fold(0.0, |_, _| {
                group.run(burst, 4.0, 0.0);
                group.run(gap, 0.0, 0.0)
            })
        };
        assert!(peak(0.5, 4.5) > 3.9 && peak(0.01, 0.09) < 0.7);
    }

    #[test]
    fn busy_waiting_threads_keep_their_cpus_and_no_more() {
        assert!((7.99..8.01).contains(&Group::new().run(30.0, 8.0, 0.0)));
    }

    #[test]
    fn is_not_settled_until_a_whole_hold_has_been_seen() {
        let mut group = Group::new();
        group.run(9.0, 0.1, 0.0);
        assert!(!group.demand.is_settled());
        group.run(2.0, 0.1, 0.0);
        assert!(group.demand.is_settled());
    }

    #[test]
    fn a_busy_replica_grows_within_its_range() {
        assert_eq!(online_cores_wanted(0.1, 2, 1, 4), 1);
        assert_eq!(online_cores_wanted(2.0, 2, 1, 4), 2);
        assert_eq!(online_cores_wanted(64.0, 2, 1, 4), 4);
    }
}
