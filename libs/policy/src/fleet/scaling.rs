//! How many cores and replicas an online service needs.

use std::time::Duration;

use crate::{
    clocks::profile::{self, Profile, Target},
    signal::{NOISE_ALLOWANCE, peak::Peak},
};

/// A service is planned to use at most this share of its cores' time, however loose its target.
const MOST_UTILISATION: f64 = 0.8;
const MOST_CORES: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub requests_per_second: f64,
    /// The cost of one request is `None` until one has been answered.
    pub core_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub seconds: f64,
    /// This share of requests may be late.
    pub late_share: f64,
}

/// Returns the fewest cores at which a queue with random arrivals meets every goal, by Erlang's C formula.
pub fn cores_for(load: Load, goals: &[Goal]) -> u32 {
    let is_active = load.requests_per_second > 0.0;
    let Some(cost) = load.core_seconds.filter(|cost| is_active && *cost > 0.0) else { return is_active.into() };
    let busy = load.requests_per_second * cost;
    let mut blocking = 1.0;
    let suffices = |count: &u32| {
        let cores = f64::from(*count);
        blocking = busy * blocking / (cores + busy * blocking);
        let waits = blocking / (1.0 - busy / cores * (1.0 - blocking));
        // No number of cores meets a target that one request overruns, so then waits are just kept short.
        let late = |goal: &Goal| waits * (-(cores - busy) * (goal.seconds / cost - 1.0).max(0.5)).exp();
        busy <= cores * MOST_UTILISATION && goals.iter().all(|goal| late(goal) <= goal.late_share)
    };
    (1..MOST_CORES).find(suffices).unwrap_or(MOST_CORES)
}

/// Returns the number of cores to have. Those that the service `has` are given up only if they would be spare under a
/// somewhat higher load, so noise moves nothing.
pub fn cores_to_keep(has: u32, load: Load, goals: &[Goal]) -> u32 {
    let higher = Load { requests_per_second: load.requests_per_second * NOISE_ALLOWANCE, ..load };
    has.min(cores_for(higher, goals)).max(cores_for(load, goals))
}

/// Returns the fewest replicas that can grow to `cores` between them. `rooms` has the cores that each node could give
/// the service, in the order in which to use them. Beyond those, a replica has only its floor.
pub fn replicas_for(cores: u32, floor: u32, ceiling: u32, rooms: &[u32]) -> u32 {
    let mut rooms = rooms.to_vec();
    let mut missing = cores;
    let mut replicas = 0;
    // Each node gets one replica before any gets a second, as in placement.
    while missing > 0 && rooms.iter().any(|room| *room >= floor) {
        for room in rooms.iter_mut().filter(|room| **room >= floor) {
            let size = ceiling.max(floor).min(*room);
            replicas += u32::from(missing > 0);
            (missing, *room) = (missing.saturating_sub(size), *room - size);
        }
    }
    replicas + missing.div_ceil(floor)
}

/// A rate counts events per second, over the last few seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    /// Each recent second and its count are stored at the second's number modulo the array's length.
    counts: [(u64, u32); Self::SECONDS as usize + 1],
}

impl Rate {
    const SECONDS: u64 = 5;

    pub fn count(&mut self, now: Duration) {
        let (second, count) = &mut self.counts[(now.as_secs() % (Self::SECONDS + 1)) as usize];
        (*second, *count) = (now.as_secs(), if *second == now.as_secs() { *count + 1 } else { 1 });
    }

    pub fn per_second(&self, now: Duration) -> f64 {
        let recent = self.counts.iter().filter(|(second, _)| second + Self::SECONDS >= now.as_secs());
        recent.map(|(_, count)| f64::from(*count)).sum::<f64>() / (Self::SECONDS as f64 + now.as_secs_f64().fract())
    }
}

/// This tracks how many of a service's GPU replicas get traffic. The count rises at once, and falls slowly.
#[derive(Clone, Debug, Default)]
pub struct ActiveReplicas {
    peak: Peak<usize>,
    fell_at: Option<Duration>,
    /// A flap is a fall that was soon reversed. Each one in a row doubles the hold.
    flaps: u32,
}

impl ActiveReplicas {
    const HOLD: Duration = Duration::from_secs(10);
    const MOST_FLAPS: u32 = 5;

    pub fn count(&mut self, now: Duration, replicas: &[&Profile], targets: &[Target], rate: f64) -> usize {
        let [needed, with_noise] =
            [rate, rate * NOISE_ALLOWANCE].map(|it| profile::active_replicas(replicas, targets, it));
        self.follow(now, self.peak.highest().min(with_noise).max(needed))
    }

    fn follow(&mut self, now: Duration, needed: usize) -> usize {
        let before = self.peak.highest();
        let hold = Self::HOLD * (1 << self.flaps);
        let count = self.peak.observe(now, needed, hold);
        if self.fell_at.take_if(|at| now.saturating_sub(*at) > hold * 6).is_some() {
            self.flaps = 0;
        }
        if count < before {
            self.fell_at = Some(now);
        } else if count > before && self.fell_at.take().is_some() {
            self.flaps = (self.flaps + 1).min(Self::MOST_FLAPS);
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(requests_per_second: f64, core_seconds: f64, target: f64) -> u32 {
        let load = Load { requests_per_second, core_seconds: Some(core_seconds) };
        cores_for(load, &[Goal { seconds: target, late_share: 0.01 }])
    }

    #[test]
    fn cores_follow_the_rate_the_cost_and_the_target() {
        assert_eq!([cores(0.0, 0.01, 0.2), cores(0.1, 0.05, 0.2), cores(790.0, 0.01, 10.0)], [0, 1, 10]);
        // With one core, 0.5 e^(-50 t) of the requests wait for longer than t. That is 1% at 78 ms.
        assert_eq!([cores(50.0, 0.01, 0.089), cores(50.0, 0.01, 0.087)], [1, 2]);
        assert!(cores(790.0, 0.01, 0.015) > 10 && cores(790.0, 0.01, 0.001) < 20);
    }

    #[test]
    fn an_unmeasured_service_wakes_with_one_core_and_nonsense_is_bounded() {
        assert_eq!(cores_for(Load { requests_per_second: 500.0, core_seconds: None }, &[]), 1);
        assert_eq!([cores(f64::NAN, 1.0, 1.0), cores(1e300, 1e300, 1.0)], [0, MOST_CORES]);
    }

    #[test]
    fn a_replica_grows_in_place_before_another_is_added() {
        assert_eq!([0, 1, 6, 7, 15].map(|cores| replicas_for(cores, 1, 16, &[6, 8])), [0, 1, 1, 2, 3]);
        assert_eq!([4, 5, 9].map(|cores| replicas_for(cores, 1, 4, &[30])), [1, 2, 3]);
        assert_eq!(replicas_for(5, 2, 16, &[1, 0]), 3);
    }

    #[test]
    fn noise_around_a_threshold_moves_neither_cores_nor_standbys() {
        let goals = [Goal { seconds: 10.0, late_share: 0.01 }];
        let keep = |rate| cores_to_keep(11, Load { requests_per_second: rate, core_seconds: Some(0.01) }, &goals);
        assert_eq!([790.0, 900.0, 600.0, 0.0].map(keep), [11, 12, 9, 0]);

        let mut active = ActiveReplicas::default();
        let mut follow = |second: u64, needed| active.follow(Duration::from_secs(second), needed);
        let counts: Vec<_> = (0..900).map(|second| follow(second, 1 + usize::from(second % 50 == 0))).collect();
        assert!(counts[20] == 1 && counts[200..].iter().all(|count| *count == 2));
        assert_eq!(follow(1000, 1), 1);
    }

    #[test]
    fn a_rate_follows_the_last_seconds_down_to_zero() {
        let mut rate = Rate::default();
        (0..2050).for_each(|tick| rate.count(Duration::from_millis(tick * 10)));
        assert_eq!([20_500, 26_000].map(|at| rate.per_second(Duration::from_millis(at))), [100.0, 0.0]);
    }
}
