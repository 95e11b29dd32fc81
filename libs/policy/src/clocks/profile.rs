//! What a model's profile predicts: latency and power at a given clock and load.

use std::time::Duration;

/// Beyond this utilisation, a small error in the rate is a large error in latency.
const MAX_UTILISATION: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OperatingPoint {
    pub clock_mhz: u32,
    /// The capacity is in requests per second, at full load.
    pub capacity: f64,
    /// A request takes this long when there is no queue.
    pub latency: Duration,
    /// The GPU draws this power at full load.
    pub watts: f64,
    pub idle_watts: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Latency,
    TimeToFirstToken,
    InterTokenLatency,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub metric: Metric,
    /// The percentile is above 0 and below 100.
    pub percentile: f64,
    pub latency: Duration,
}

/// A profile describes one model on one type of GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub points: Vec<OperatingPoint>,
}

impl Target {
    pub fn late_share(&self) -> f64 {
        1.0 - self.percentile / 100.0
    }
}

impl OperatingPoint {
    pub fn is_sane(&self) -> bool {
        let is_positive = |value: f64| value.is_normal() && value > 0.0;
        [self.capacity, self.watts, self.latency.as_secs_f64()].into_iter().all(is_positive)
            && (0.0..=self.watts).contains(&self.idle_watts)
    }

    /// Returns the energy of one request, above idle.
    pub fn joules(&self) -> f64 {
        (self.watts - self.idle_watts) / self.capacity
    }

    /// Returns the power at this rate. Beyond the capacity, it assumes that the backlog is worked off at this clock
    /// too.
    pub fn watts_at(&self, rate: f64) -> f64 {
        self.idle_watts + self.joules() * rate
    }

    /// Sets the capacity, and keeps the energy of a request unchanged.
    pub fn set_capacity(&mut self, capacity: f64) {
        (self.watts, self.capacity) = (self.watts_at(capacity), capacity);
    }

    /// Returns true if the targets hold at this rate, by the heavy-traffic tail of an M/D/1 queue:
    /// P(wait > t) = u exp(-2 (1 - u) t / s), for utilisation u and service time s.
    /// A profile says nothing of tokens, so for those targets it is enough not to be overloaded.
    pub fn meets(&self, targets: &[Target], rate: f64) -> bool {
        let utilisation = rate / self.capacity;
        let within = |target: &Target| {
            let tail = (utilisation / target.late_share()).ln().max(0.0);
            let wait = tail / (2.0 * (1.0 - utilisation) * self.capacity);
            target.metric != Metric::Latency || self.latency.as_secs_f64() + wait <= target.latency.as_secs_f64()
        };
        utilisation <= MAX_UTILISATION && targets.iter().all(within)
    }

    /// Returns the highest rate at which the targets hold, if they hold at any.
    fn highest_rate(&self, targets: &[Target]) -> Option<f64> {
        (1..=100).rev().map(|step| self.capacity * f64::from(step) / 100.0).find(|rate| self.meets(targets, *rate))
    }
}

impl Profile {
    /// Returns the least power at which the targets hold at this rate.
    pub fn watts(&self, targets: &[Target], rate: f64) -> Option<f64> {
        self.watts_among(1.0, targets, rate)
    }

    /// Returns the least power for one of several replicas. Each request goes where it will wait least, so they share
    /// one queue in effect.
    fn watts_among(&self, replicas: f64, targets: &[Target], rate: f64) -> Option<f64> {
        let joint = |point: &OperatingPoint| OperatingPoint { capacity: point.capacity * replicas, ..*point };
        let feasible = self.points.iter().filter(|point| joint(point).meets(targets, rate * replicas));
        feasible.map(|point| point.watts_at(rate)).reduce(f64::min)
    }

    pub fn highest_rate(&self, targets: &[Target]) -> Option<f64> {
        self.points.iter().filter_map(|point| point.highest_rate(targets)).reduce(f64::max)
    }

    /// Returns the least energy per request, in joules, at which this GPU meets the targets.
    pub fn joules_per_request(&self, targets: &[Target]) -> Option<f64> {
        let cost = |point: &OperatingPoint| point.highest_rate(targets).map(|rate| point.watts_at(rate) / rate);
        self.points.iter().filter_map(cost).reduce(f64::min)
    }

    pub fn parked_watts(&self) -> f64 {
        self.points.iter().map(|point| point.idle_watts).reduce(f64::min).unwrap_or(0.0)
    }

    /// Returns true if the profiles have different numbers of points, or some figure differs by more than this share.
    pub fn differs_from(&self, other: &Self, share: f64) -> bool {
        let figures = |it: &OperatingPoint| [it.clock_mhz.into(), it.capacity, it.latency.as_secs_f64(), it.watts];
        let mut pairs = self.points.iter().flat_map(figures).zip(other.points.iter().flat_map(figures));
        self.points.len() != other.points.len() || pairs.any(|(ours, theirs)| (ours - theirs).abs() > share * theirs)
    }
}

/// Returns how many of these replicas, in order, should share this rate, each at its best clock, while the rest are
/// parked. More at a low clock can beat fewer at a high one. If no number keeps the targets, all should share it.
pub fn active_replicas(replicas: &[&Profile], targets: &[Target], rate: f64) -> usize {
    let capacities: Vec<_> = replicas.iter().map(|profile| profile.highest_rate(targets).unwrap_or(0.0)).collect();
    let watts = |count: usize| {
        let joint: f64 = capacities[..count].iter().sum();
        let of = |(profile, own): (&&Profile, &f64)| {
            Some(profile.watts_among(count as f64, targets, rate * own / joint)? - profile.parked_watts())
        };
        Some((count, replicas[..count].iter().zip(&capacities).map(of).sum::<Option<f64>>()?))
    };
    (1..=replicas.len())
        .filter_map(watts)
        .min_by_key(|(_, watts)| (watts * 100.0).round() as i64)
        .map_or(replicas.len(), |(count, _)| count)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn point(clock_mhz: u32, capacity: f64, watts: f64) -> OperatingPoint {
        let idle_watts = 44.0 + f64::from(clock_mhz) / 100.0;
        OperatingPoint { clock_mhz, capacity, latency: Duration::from_secs_f64(1.0 / capacity), watts, idle_watts }
    }

    /// Energy per request is least at 900 MHz, as real GPUs have a best clock above their lowest.
    pub fn profile() -> Profile {
        Profile { points: vec![point(600, 40.0, 130.0), point(900, 60.0, 155.0), point(1400, 100.0, 330.0)] }
    }

    pub fn p99(millis: u64) -> [Target; 1] {
        [Target { metric: Metric::Latency, percentile: 99.0, latency: Duration::from_millis(millis) }]
    }

    #[test]
    fn the_best_clock_is_not_always_the_lowest() {
        let at = |point: usize, rate| Some(profile().points[point].watts_at(rate));
        assert_eq!(profile().watts(&p99(200), 20.0), at(1, 20.0));
        assert_eq!(profile().watts(&p99(200), 70.0), at(2, 70.0));
        assert_eq!(profile().watts(&p99(40), 10.0), at(2, 10.0));
        assert_eq!(profile().watts(&p99(200), 99.0), None);
    }

    #[test]
    fn a_tighter_target_costs_more_energy_until_it_cannot_be_met() {
        let joules = |millis| profile().joules_per_request(&p99(millis));
        assert!(joules(500).unwrap() < joules(50).unwrap());
        assert_eq!(joules(5), None);
    }

    #[test]
    fn replicas_are_added_before_clocks_go_past_their_best() {
        let active = |rate| active_replicas(&[&profile(); 4], &p99(200), rate);
        assert_eq!([0.0, 30.0, 70.0, 130.0, 9000.0].map(active), [1, 1, 2, 3, 4]);
        assert_eq!(active_replicas(&[], &p99(200), 1.0), 0);
    }
}
