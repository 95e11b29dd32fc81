//! What a batch server's profile predicts: latency and power at a given clock and load.

use std::time::Duration;

use crate::clocks::profile::{Metric, Target};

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

/// The points are one model's measured clocks on one type of GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchProfile {
    pub points: Vec<OperatingPoint>,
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
    /// Token targets are not judged, since the capacity that a user gives is taken to allow for them.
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

impl BatchProfile {
    /// Returns the least power for one of several replicas. Each request goes where it will wait least, so they share
    /// one queue in effect.
    pub(crate) fn watts_among(&self, replicas: f64, targets: &[Target], rate: f64) -> Option<f64> {
        let joint = |point: &OperatingPoint| OperatingPoint { capacity: point.capacity * replicas, ..*point };
        let feasible = self.points.iter().filter(|point| joint(point).meets(targets, rate * replicas));
        feasible.map(|point| point.watts_at(rate)).reduce(f64::min)
    }

    pub(crate) fn highest_rate(&self, targets: &[Target]) -> Option<f64> {
        self.points.iter().filter_map(|point| point.highest_rate(targets)).reduce(f64::max)
    }

    pub(crate) fn joules_per_request(&self, targets: &[Target]) -> Option<f64> {
        let cost = |point: &OperatingPoint| point.highest_rate(targets).map(|rate| point.watts_at(rate) / rate);
        self.points.iter().filter_map(cost).reduce(f64::min)
    }

    pub(crate) fn figures(&self) -> Vec<f64> {
        let figures = |it: &OperatingPoint| [it.clock_mhz.into(), it.capacity, it.latency.as_secs_f64(), it.watts];
        self.points.iter().flat_map(figures).collect()
    }
}
