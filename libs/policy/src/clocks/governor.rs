//! Chooses the clock after each reading: up at once, and down slowly.

use std::time::Duration;

use super::{
    Clock, GpuReading, Reading, Supported,
    arrivals::Arrivals,
    blend,
    budget::{Budget, Situation},
    model::{Model, Prior},
    reading::{Interval, Timed},
};
use crate::clocks::profile::{Metric, OperatingPoint, Profile, Target};

/// By default, readings are at least `PERIOD` apart, and a lower clock must have been enough for `LOWER_AFTER`.
pub const PERIOD: Duration = Duration::from_millis(50);
pub const LOWER_AFTER: Duration = Duration::from_millis(100);
/// Switches are rate-limited to one in this time, with a burst of this many. The limit only delays lowering the clock.
const SWITCHES: (Duration, u32) = (Duration::from_millis(370), 100);
/// This reaction time is assumed until a switch has been timed. It is the slowest known switch, plus one reading.
const FIRST_REACTION: Duration = Duration::from_millis(250);
/// A GPU is parked once it has been idle for this long, and for this many times the target.
const PARK_AFTER: (Duration, u32) = (Duration::from_secs(5), 20);

/// Returns the time between readings. A loose target needs fewer, and each costs the server something.
pub fn period_for(targets: &[Target], shortest: Duration) -> Duration {
    (horizon(targets) / 8).min(Duration::from_millis(500)).max(shortest)
}

/// Returns the tightest target that a queue can break.
fn horizon(targets: &[Target]) -> Duration {
    let queued = targets.iter().filter(|target| target.metric != Metric::InterTokenLatency);
    queued.map(|target| target.latency).min().unwrap_or(Duration::from_secs(1))
}

#[derive(Clone, Debug)]
pub struct Governor {
    supported: Supported,
    model: Model,
    budgets: Vec<Budget>,
    horizon: Duration,
    hold: Duration,
    last: Option<(Duration, Reading)>,
    last_active: Duration,
    arrivals: Arrivals,
    clock: Clock,
    /// The time at which `clock` was chosen is kept until the GPU has reached it.
    switching_since: Option<Duration>,
    reaction_seconds: f64,
    /// At the allowed rate, the switches so far would have been done by this time.
    switches_done_at: Duration,
    /// A lower clock would have been enough since this time, and this clock is the highest that was needed meanwhile.
    lower: Option<(Duration, Clock)>,
    modelled_saving: ModelledSaving,
    /// This counts the readings in a row that could not follow from the one before.
    invalid_readings: u32,
}

/// Savings are in joules, for one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelledSaving {
    /// The GPU saved this much at the clock that it ran at, compared with its highest.
    pub made: f64,
    /// The wanted clock would have saved this much more than the one that the GPU ran at.
    pub forgone: f64,
}

impl Governor {
    /// `hold` is how long a lower clock must have been enough before it is set.
    pub fn new(supported: Supported, prior: Prior, targets: &[Target], hold: Duration) -> Self {
        Self {
            model: Model::new(&supported, prior),
            supported,
            budgets: targets.iter().copied().map(Budget::new).collect(),
            horizon: horizon(targets),
            hold,
            last: None,
            last_active: Duration::ZERO,
            arrivals: Arrivals::new(horizon(targets).as_secs_f64()),
            clock: Clock::Default,
            switching_since: None,
            reaction_seconds: FIRST_REACTION.as_secs_f64(),
            switches_done_at: Duration::ZERO,
            lower: None,
            modelled_saving: ModelledSaving::default(),
            invalid_readings: 0,
        }
    }

    pub fn decide(&mut self, now: Duration, server: Reading, gpu: GpuReading) -> Clock {
        let Some((queue, is_late)) = self.observe(now, &server, gpu) else {
            self.invalid_readings = self.invalid_readings.saturating_add(self.last.is_some().into());
            self.lose_track();
            (self.last, self.last_active) = (Some((now, server)), now);
            return self.clock;
        };
        (self.last, self.invalid_readings) = (Some((now, server)), 0);
        let needed = if is_late { Clock::Default } else { self.needed(now, queue) };
        let (since, highest) = self.lower.map_or((now, needed), |(since, highest)| (since, highest.max(needed)));
        // A lower clock is not worth it unless it lasts for longer than it takes to get there and back.
        let hold = self.hold.max(Duration::from_secs_f64(3.0 * self.reaction_seconds));
        if needed >= self.clock {
            self.set(now, needed);
        } else if now - since >= hold && self.switches_done_at <= now + SWITCHES.0 * SWITCHES.1 {
            self.set(now, highest);
        } else {
            self.lower = Some((since, highest));
        }
        self.clock
    }

    /// Returns to the default clock after a reading could not be taken. What has been learned is kept.
    pub fn lose_track(&mut self) {
        self.model.skip_gap();
        (self.last, self.clock, self.switching_since, self.lower) = (None, Clock::Default, None, None);
    }

    /// Returns true if the server's metrics keep making no sense. One reset of the counters does not count.
    pub fn has_invalid_metrics(&self) -> bool {
        self.invalid_readings >= 3
    }

    /// Returns the learned profile, or `None` until it rests on enough traffic.
    pub fn learned(&self) -> Option<Profile> {
        self.model.learned()
    }

    /// Returns the saving since the last call.
    pub fn take_modelled_saving(&mut self) -> ModelledSaving {
        std::mem::take(&mut self.modelled_saving)
    }

    /// Learns from a reading. Returns the queue, and whether most answers since the last reading were late.
    fn observe(&mut self, now: Duration, server: &Reading, gpu: GpuReading) -> Option<(f64, bool)> {
        let (then, before) = self.last.as_ref()?;
        let interval = Interval::between(before, server, now.checked_sub(*then)?)?;
        let points = self.model.points();
        let reached = points.get(self.model.nearest(gpu.clock_mhz));
        let mut is_late = false;
        let spread = interval.latency_spread(self.arrivals.per_second());
        let mut is_active = interval.answered > 0.0 || interval.queue > 0.0;
        for (index, budget) in self.budgets.iter_mut().enumerate() {
            let timed = Timed::between(
                before.timings.get(index)?,
                server.timings.get(index)?,
                budget.target.latency,
                spread.min(budget.target.latency.as_secs_f64() / 2.0),
            )?;
            is_active |= timed.count > 0.0;
            is_late |= timed.late > timed.count / 2.0;
            budget.spend(timed, reached);
        }
        if let Some((reached, top)) = reached.zip(points.last()) {
            let joules = |it: &OperatingPoint| it.idle_watts * interval.seconds + it.joules() * interval.answered;
            self.modelled_saving.made += (joules(top) - joules(reached)).max(0.0);
            let wanted = self.clock.locked_mhz().and_then(|mhz| points.get(self.model.nearest(mhz)));
            self.modelled_saving.forgone += wanted.map_or(0.0, |wanted| (joules(reached) - joules(wanted)).max(0.0));
        }
        self.model.observe(now, &interval, gpu);

        self.arrivals.observe(interval.arrived, interval.seconds);
        if is_active {
            self.last_active = now;
        }
        if let Some(since) = self.switching_since.take_if(|_| self.clock == Clock::Locked(gpu.clock_mhz)) {
            self.reaction_seconds = blend(self.reaction_seconds, (now - since).as_secs_f64().min(1.0), 0.1);
        }
        Some((interval.queue, is_late))
    }

    fn needed(&self, now: Duration, queue: f64) -> Clock {
        let points = self.model.points();
        let rate = self.arrivals.per_second();
        let situation = Situation { rate, queue, reaction_seconds: self.reaction_seconds };
        let tests: Vec<_> = self.budgets.iter().map(|budget| budget.test(situation)).collect();
        let keeps_targets = |point: &OperatingPoint| tests.iter().all(|test| test(point));
        let cheapest = |is_fit: &dyn Fn(&OperatingPoint) -> bool| {
            points.iter().filter(|point| is_fit(point)).min_by(|a, b| a.watts_at(rate).total_cmp(&b.watts_at(rate)))
        };
        let is_idle = now - self.last_active >= PARK_AFTER.0.max(self.horizon * PARK_AFTER.1);
        // A standby may never have made a token, and so have no token times to go by.
        let is_untried = is_idle && self.budgets.iter().any(Budget::is_untried);
        let Some(point) = cheapest(&|point| is_untried || keeps_targets(point)) else {
            // Under a power cap several clocks are about as fast as any.
            let fastest = points.iter().map(|point| point.capacity).fold(0.0, f64::max);
            let is_known = queue > 0.0 || self.budgets.iter().all(|it| it.target.metric == Metric::Latency);
            let reaches_top = points.last().is_some_and(|point| point.clock_mhz == self.supported.top());
            let point = cheapest(&|point| is_known && reaches_top && point.capacity >= fastest * 0.98);
            return point.map_or(Clock::Default, |point| Clock::Locked(point.clock_mhz));
        };

        Clock::Locked(if is_idle { self.parking(point, &keeps_targets) } else { point.clock_mhz })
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

    fn set(&mut self, now: Duration, clock: Clock) {
        if clock != self.clock {
            self.switching_since = Some(now);
            self.switches_done_at = self.switches_done_at.max(now) + SWITCHES.0;
        }
        (self.clock, self.lower) = (clock, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clocks::{
        Timing,
        profile::tests::{p99, profile},
    };

    const TICK: Duration = Duration::from_millis(50);

    /// This fake replica is as fast as its profile says, and its queue is whatever the test wants.
    struct Replica {
        governor: Governor,
        now: Duration,
        totals: Reading,
        clock: Clock,
        ceiling: u32,
    }

    impl Replica {
        fn new(profile: Option<Profile>) -> Self {
            let supported = Supported::new((2..=14).map(|step| step * 100).collect()).unwrap();
            let governor = Governor::new(
                supported,
                profile.as_ref().map_or(Prior::None, Prior::Given),
                &p99(200),
                Duration::from_secs(1),
            );
            Self { governor, now: Duration::ZERO, totals: Reading::default(), clock: Clock::Default, ceiling: 1400 }
        }

        fn run(&mut self, seconds: f64, rate: f64, queue: f64) -> Clock {
            for _ in 0..(seconds / TICK.as_secs_f64()).round() as u32 {
                let wanted = self.clock.locked_mhz().unwrap_or(1400);
                let clock_mhz = wanted.min(self.ceiling);
                let answered = rate * TICK.as_secs_f64();
                self.now += TICK;
                self.totals.requests += answered;
                self.totals.latency_seconds += answered * 15.0 / f64::from(clock_mhz) + queue * TICK.as_secs_f64();
                self.totals.queue = queue;
                let Reading { requests: count, latency_seconds: seconds, .. } = self.totals;
                self.totals.timings = vec![Timing { count, seconds, ..Timing::default() }];
                let gpu = GpuReading { clock_mhz, is_throttled: clock_mhz < wanted, joules: None };
                self.clock = self.governor.decide(self.now, self.totals.clone(), gpu);
            }
            self.clock
        }
    }

    fn settled() -> Replica {
        let mut replica = Replica::new(Some(profile()));
        assert_eq!([replica.run(0.9, 20.0, 0.0), replica.run(20.0, 20.0, 0.0)], [Clock::Default, Clock::Locked(900)]);
        replica
    }

    #[test]
    fn a_queue_raises_the_clock_at_once_and_it_falls_only_after_the_hold() {
        let mut replica = settled();
        replica.run(0.05, 200.0, 6.0);
        assert_eq!(replica.run(0.05, 200.0, 13.0), Clock::Locked(1400));
        assert_eq!([replica.run(0.9, 20.0, 0.0), replica.run(3.0, 20.0, 0.0)], [1400, 900].map(Clock::Locked));
    }

    #[test]
    fn the_clock_is_released_by_late_answers_a_reset_or_a_gap() {
        let doubts: [fn(&mut Replica); 4] = [
            |replica| replica.totals.latency_seconds += 5.0,
            |replica| replica.totals.requests = 0.0,
            |replica| replica.totals.latency_seconds = f64::NAN,
            |replica| replica.governor.lose_track(),
        ];
        for doubt in doubts {
            let mut replica = settled();
            doubt(&mut replica);
            assert_eq!(replica.run(0.05, 20.0, 0.0), Clock::Default);
        }
    }

    #[test]
    fn an_idle_gpu_is_parked_where_a_first_request_is_still_on_time() {
        let mut replica = settled();
        assert_eq!(replica.run(30.0, 0.0, 0.0), Clock::Locked(300));
        assert!(replica.run(0.05, 20.0, 0.0) >= Clock::Locked(600));
    }

    #[test]
    fn a_clock_that_cannot_be_reached_is_not_counted_on() {
        let mut replica = Replica { ceiling: 900, ..Replica::new(Some(profile())) };
        replica.run(0.5, 20.0, 0.0);
        let capacities: Vec<_> = replica.governor.model.points().iter().map(|point| point.capacity).collect();
        assert_eq!(capacities, [40.0, 60.0, 60.0]);
    }

    #[test]
    fn with_no_profile_it_starts_at_the_default_and_learns_one() {
        let mut replica = Replica::new(None);
        assert_eq!((replica.run(2.0, 20.0, 0.0), replica.governor.learned()), (Clock::Default, None));
        assert!(replica.run(60.0, 20.0, 0.0) < Clock::Locked(1000));
        for point in replica.governor.learned().unwrap().points {
            assert!((point.latency.as_secs_f64() * f64::from(point.clock_mhz) - 15.0).abs() < 0.3, "{point:?}");
        }
    }

    #[test]
    fn a_token_target_holds_the_clock_above_what_the_load_needs() {
        let settles_at = |metric, millis| {
            let mut replica = Replica::new(None);
            let targets = [Target { metric, ..p99(millis)[0] }];
            replica.governor = Governor::new(replica.governor.supported.clone(), Prior::None, &targets, Duration::ZERO);
            replica.run(120.0, 5.0, 0.0).locked_mhz().unwrap_or(1400)
        };
        for metric in [Metric::TimeToFirstToken, Metric::InterTokenLatency] {
            // What is timed takes 15 ms at 1000 MHz.
            let clocks = [200, 25, 5].map(|millis| settles_at(metric, millis));
            assert!(clocks[0] == 500 && (800..=1200).contains(&clocks[1]) && clocks[2] == 1400, "{clocks:?}");
        }
    }

    #[test]
    fn a_profile_that_stops_short_of_the_top_does_not_hold_an_overload_down() {
        let mut replica = Replica::new(Some(Profile { points: profile().points[..2].into() }));
        assert_eq!([replica.run(20.0, 20.0, 0.0), replica.run(0.2, 400.0, 30.0)], [Clock::Locked(900), Clock::Default]);
    }

    #[test]
    fn a_learned_capacity_grows_with_what_is_served_and_is_then_kept() {
        let mut replica = Replica::new(None);
        let learned = profile();
        let supported = replica.governor.supported.clone();
        replica.governor = Governor::new(supported, Prior::Learned(&learned), &p99(200), Duration::ZERO);
        replica.run(120.0, 1000.0, 0.0);
        replica.run(120.0, 20.0, 0.0);
        assert!(replica.governor.learned().unwrap().points[2].capacity > 1500.0);
    }

    #[test]
    fn nothing_is_saved_at_the_default_clock() {
        let mut replica = Replica::new(Some(profile()));
        replica.run(0.9, 20.0, 0.0);
        assert_eq!(replica.governor.take_modelled_saving().made, 0.0);
        replica.run(10.0, 20.0, 0.0);
        assert!(replica.governor.take_modelled_saving().made > 100.0);
    }
}
