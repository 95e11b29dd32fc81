//! A server that answers whole requests from a queue. Load shows as waiting.

mod arrivals;
mod budget;
mod model;
pub mod profile;

use std::time::Duration;

use self::{
    arrivals::Arrivals,
    budget::{Budget, Situation},
    model::Model,
    profile::OperatingPoint,
};
use super::{
    Clock, ModelledSaving, Prior, Supported,
    profile::{Profile, Target},
    reading::{Interval, Timed},
    server::{Moment, Observation, Server, Step, horizon},
};

pub(super) struct BatchServer {
    supported: Supported,
    model: Model,
    budgets: Vec<Budget>,
    arrivals: Arrivals,
    queue: f64,
}

impl BatchServer {
    pub fn new(supported: Supported, prior: Prior, targets: &[Target]) -> Self {
        Self {
            model: Model::new(&supported, prior),
            supported,
            budgets: targets.iter().copied().map(Budget::new).collect(),
            arrivals: Arrivals::new(horizon(targets).as_secs_f64()),
            queue: 0.0,
        }
    }

    /// Returns the lowest clock at which the first request after idleness is still on time, however it scales with the
    /// clock.
    fn parking(&self, lowest: &OperatingPoint, keeps_targets: &dyn Fn(&OperatingPoint) -> bool) -> u32 {
        let slowed = |share: f64| OperatingPoint {
            latency: lowest.latency.div_f64(share),
            capacity: lowest.capacity * share,
            ..*lowest
        };
        let mut shares = (1..10).map(|tenths| f64::from(tenths) / 10.0);
        let share = shares.find(|share| keeps_targets(&slowed(share * 0.8))).unwrap_or(1.0);
        self.supported.at_least(f64::from(lowest.clock_mhz) * share)
    }
}

impl Server for BatchServer {
    fn observe(&mut self, Step { now, elapsed, before, after, gpu, wanted }: Step) -> Option<Observation> {
        let interval = Interval::between(before, after, elapsed)?;
        let spread = interval.latency_spread(self.arrivals.per_second());
        let mut is_late = false;
        for (index, budget) in self.budgets.iter_mut().enumerate() {
            let timed = Timed::between(
                before.timings.get(index)?,
                after.timings.get(index)?,
                budget.target.latency,
                spread.min(budget.target.latency.as_secs_f64() / 2.0),
            )?;
            is_late |= timed.late > timed.count / 2.0;
            budget.spend(timed);
        }
        let points = self.model.points();
        let joules = |it: &OperatingPoint| it.idle_watts * interval.seconds + it.joules() * interval.answered;
        let at = |mhz| points.get(self.model.nearest(mhz)).map(joules);
        let saving = ModelledSaving::of(points.last().map(joules), at(gpu.clock_mhz), wanted.locked_mhz().and_then(at));

        self.model.observe(now, after, interval, gpu);
        self.arrivals.observe(interval.arrived, interval.seconds);
        self.queue = interval.queue;
        Some(Observation { is_active: interval.answered > 0.0 || interval.queue > 0.0, is_late, saving })
    }

    fn needed(&self, Moment { is_idle, reaction_seconds, .. }: Moment) -> Clock {
        let points = self.model.points();
        let rate = self.arrivals.per_second();
        let situation = Situation { rate, queue: self.queue, reaction_seconds };
        let tests: Vec<_> = self.budgets.iter().map(|budget| budget.test(situation)).collect();
        let keeps_targets = |point: &OperatingPoint| tests.iter().all(|test| test(point));
        let cheapest = |is_fit: &dyn Fn(&OperatingPoint) -> bool| {
            points.iter().filter(|point| is_fit(point)).min_by(|a, b| a.watts_at(rate).total_cmp(&b.watts_at(rate)))
        };
        let Some(point) = cheapest(&keeps_targets) else {
            // Under a power cap several clocks are about as fast as any.
            let fastest = points.iter().map(|point| point.capacity).fold(0.0, f64::max);
            let reaches_top = points.last().is_some_and(|point| point.clock_mhz == self.supported.top());
            let point = cheapest(&|point| reaches_top && point.capacity >= fastest * 0.98);
            return point.map_or(Clock::Default, |point| Clock::Locked(point.clock_mhz));
        };
        Clock::Locked(if is_idle { self.parking(point, &keeps_targets) } else { point.clock_mhz })
    }

    /// A lower clock is not worth it unless it lasts for longer than it takes to get there and back.
    fn hold(&self, least: Duration, reaction_seconds: f64) -> Duration {
        least.max(Duration::from_secs_f64(3.0 * reaction_seconds))
    }

    fn skip_gap(&mut self) {
        self.model.skip_gap();
    }

    fn learned(&self) -> Option<Profile> {
        self.model.learned().map(Profile::Batch)
    }
}
