//! Chooses the clock after each reading: up at once, and down slowly.

use std::time::Duration;

use super::{
    Clock, GpuReading, ModelledSaving, Prior, Reading, Supported,
    batch::BatchServer,
    blend,
    llm::LlmServer,
    profile::{Profile, Target},
    server::{Moment, Observation, Server, Step, horizon},
};

/// By default, a lower clock must have been enough for this long.
pub const LOWER_AFTER: Duration = Duration::from_millis(100);
/// Switches are rate-limited to one in this time, with a burst of this many. The limit only delays lowering the clock.
const SWITCHES: (Duration, u32) = (Duration::from_millis(370), 100);
/// This reaction time is assumed until a switch has been timed. It is the slowest known switch, plus one reading.
const FIRST_REACTION: Duration = Duration::from_millis(250);
/// A GPU is parked once it has been idle for this long, and for this many times the target.
const PARK_AFTER: (Duration, u32) = (Duration::from_secs(5), 20);

pub struct Governor {
    server: Box<dyn Server>,
    /// A server with only `Latency` targets is taken for a batch server, until it is seen to generate.
    if_it_generates: Option<LlmServer>,
    horizon: Duration,
    hold: Duration,
    last: Option<(Duration, Reading)>,
    last_active: Duration,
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

impl Governor {
    /// `hold` is how long a lower clock must have been enough before it is set.
    pub fn new(supported: Supported, prior: Prior, targets: &[Target], hold: Duration) -> Self {
        let llm = LlmServer::new(&supported, prior, targets);
        let is_llm = targets.iter().any(Target::times_tokens)
            || matches!(prior, Prior::Given(Profile::Llm(_)) | Prior::Learned(Profile::Llm(_)));
        let (server, if_it_generates): (Box<dyn Server>, _) = match is_llm {
            true => (Box::new(llm), None),
            false => (Box::new(BatchServer::new(supported, prior, targets)), Some(llm)),
        };
        Self {
            server,
            if_it_generates,
            horizon: horizon(targets),
            hold,
            last: None,
            last_active: Duration::ZERO,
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
        if let Some(llm) = self.if_it_generates.take_if(|_| server.generates()) {
            self.server = Box::new(llm);
        }
        let Some(Observation { is_late, .. }) = self.observe(now, &server, gpu) else {
            self.invalid_readings = self.invalid_readings.saturating_add(self.last.is_some().into());
            self.lose_track();
            (self.last, self.last_active) = (Some((now, server)), now);
            return self.clock;
        };
        (self.last, self.invalid_readings) = (Some((now, server)), 0);
        let is_idle = now - self.last_active >= PARK_AFTER.0.max(self.horizon * PARK_AFTER.1);
        let moment = Moment { clock: self.clock, is_idle, reaction_seconds: self.reaction_seconds };
        let needed = if is_late { Clock::Default } else { self.server.needed(moment) };
        let (since, highest) = self.lower.map_or((now, needed), |(since, highest)| (since, highest.max(needed)));
        let hold = self.server.hold(self.hold, self.reaction_seconds);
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
        self.server.skip_gap();
        (self.last, self.clock, self.switching_since, self.lower) = (None, Clock::Default, None, None);
    }

    /// Returns true if the server's metrics keep making no sense. One reset of the counters does not count.
    pub fn has_invalid_metrics(&self) -> bool {
        self.invalid_readings >= 3
    }

    /// Returns the learned profile, or `None` until it rests on enough traffic.
    pub fn learned(&self) -> Option<Profile> {
        self.server.learned()
    }

    /// Returns the saving since the last call.
    pub fn take_modelled_saving(&mut self) -> ModelledSaving {
        std::mem::take(&mut self.modelled_saving)
    }

    fn observe(&mut self, now: Duration, after: &Reading, gpu: GpuReading) -> Option<Observation> {
        let (then, before) = self.last.as_ref()?;
        let step = Step { now, elapsed: now.checked_sub(*then)?, before, after, gpu, wanted: self.clock };
        let observation = self.server.observe(step)?;
        self.modelled_saving.made += observation.saving.made;
        self.modelled_saving.forgone += observation.saving.forgone;
        if observation.is_active {
            self.last_active = now;
        }
        if let Some(since) = self.switching_since.take_if(|_| self.clock == Clock::Locked(gpu.clock_mhz)) {
            self.reaction_seconds = blend(self.reaction_seconds, (now - since).as_secs_f64().min(1.0), 0.1);
        }
        Some(observation)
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
        profile::{
            BatchProfile, OperatingPoint,
            tests::{p99, points, profile},
        },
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
            let governor = Governor::new(
                supported(),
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

    fn supported() -> Supported {
        Supported::new((2..=14).map(|step| step * 100).collect()).unwrap()
    }

    fn learned_points(replica: &Replica) -> Vec<OperatingPoint> {
        let Some(Profile::Batch(learned)) = replica.governor.learned() else { panic!("no profile was learned") };
        learned.points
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
        // The top clock would carry this load, had the GPU not been seen to stop short of it.
        assert_eq!(replica.run(5.0, 70.0, 0.0), Clock::Locked(900));
    }

    #[test]
    fn with_no_profile_it_starts_at_the_default_and_learns_one() {
        let mut replica = Replica::new(None);
        assert_eq!((replica.run(2.0, 20.0, 0.0), replica.governor.learned()), (Clock::Default, None));
        assert!(replica.run(60.0, 20.0, 0.0) < Clock::Locked(1000));
        for point in learned_points(&replica) {
            assert!((point.latency.as_secs_f64() * f64::from(point.clock_mhz) - 15.0).abs() < 0.3, "{point:?}");
        }
    }

    #[test]
    fn a_profile_that_stops_short_of_the_top_does_not_hold_an_overload_down() {
        let mut replica = Replica::new(Some(Profile::Batch(BatchProfile { points: points()[..2].into() })));
        assert_eq!([replica.run(20.0, 20.0, 0.0), replica.run(0.2, 400.0, 30.0)], [Clock::Locked(900), Clock::Default]);
    }

    #[test]
    fn a_learned_capacity_grows_with_what_is_served_and_is_then_kept() {
        let mut replica = Replica::new(None);
        let learned = profile();
        replica.governor = Governor::new(supported(), Prior::Learned(&learned), &p99(200), Duration::ZERO);
        replica.run(120.0, 1000.0, 0.0);
        replica.run(120.0, 20.0, 0.0);
        assert!(learned_points(&replica)[2].capacity > 1500.0);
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
