//! The governor against scripted servers. `bench/llm` replays whole workloads through it.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use crate::clocks::{
    Clock, Governor, GpuReading, Histogram, Prior, Reading, Supported, Timing, Tokens,
    profile::{Metric, Profile, Target},
};

const TOP: u32 = 2000;
const PERIOD: f64 = 0.4;

/// This server answers one request in each period. Every time is in proportion to the clock.
struct Replica {
    governor: Governor,
    now: f64,
    clock: Clock,
    requests: f64,
    tokens: Tokens,
    joules: f64,
}

fn target(metric: Metric, millis: u64) -> Target {
    Target { metric, percentile: 99.0, latency: Duration::from_millis(millis) }
}

fn record(histogram: &mut Histogram, seconds: f64, count: f64) {
    histogram.seconds += seconds * count;
    histogram.buckets.iter_mut().filter(|(bound, _)| seconds <= *bound).for_each(|(_, total)| *total += count);
}

impl Replica {
    fn new(target: Target) -> Self {
        let histogram = Histogram {
            seconds: 0.0,
            buckets: [0.01, 0.025, 0.1, 0.25, 1.0, f64::INFINITY].map(|it| (it, 0.0)).into(),
        };
        let [first, gaps, answers] = [(); 3].map(|()| histogram.clone());
        let supported = Supported::new((20..=200).map(|step| step * 10).collect()).unwrap();
        Self {
            governor: Governor::new(supported, Prior::None, &[target], Duration::ZERO),
            now: 0.0,
            clock: Clock::Default,
            requests: 0.0,
            tokens: Tokens { first, gaps, answers, prompt_tokens: Some(0.0), running: Some(0.0), ..Tokens::default() },
            joules: 0.0,
        }
    }

    /// At the top clock, a first token takes 50 ms and each of ten more takes 12 ms. Returns the last clock.
    fn run(&mut self, seconds: f64, is_loaded: bool) -> u32 {
        for _ in 0..(seconds / PERIOD).round() as u32 {
            let slowness = f64::from(TOP) / f64::from(self.mhz());
            if is_loaded {
                self.requests += 1.0;
                self.tokens.prompt_tokens = Some(self.requests * 500.0);
                record(&mut self.tokens.first, 0.05 * slowness, 1.0);
                record(&mut self.tokens.gaps, 0.012 * slowness, 10.0);
                record(&mut self.tokens.answers, 0.17 * slowness, 1.0);
                self.joules += 40.0 / slowness;
            }
            self.joules += PERIOD * (40.0 + 20.0 / slowness);
            self.read();
        }
        self.mhz()
    }

    fn mhz(&self) -> u32 {
        self.clock.locked_mhz().unwrap_or(TOP)
    }

    fn read(&mut self) -> Clock {
        self.now += PERIOD;
        let (requests, latency_seconds) = (self.requests, self.tokens.answers.seconds);
        let timings = vec![Timing { count: requests, seconds: latency_seconds, ..Timing::default() }];
        let reading = Reading { requests, latency_seconds, queue: 0.0, timings, tokens: Some(self.tokens.clone()) };
        let gpu = GpuReading { clock_mhz: self.mhz(), is_throttled: false, joules: Some(self.joules) };
        self.clock = self.governor.decide(Duration::from_secs_f64(self.now), reading, gpu);
        self.clock
    }
}

fn settled() -> Replica {
    let mut replica = Replica::new(target(Metric::InterTokenLatency, 25));
    assert_eq!(replica.run(3.0, true), TOP);
    assert!(replica.run(120.0, true) < TOP);
    replica
}

#[test]
fn each_kind_of_target_holds_the_clock_where_it_is_kept_even_between_buckets() {
    // Each is kept down to 1,200 MHz.
    let targets = [(Metric::InterTokenLatency, 20), (Metric::TimeToFirstToken, 84), (Metric::Latency, 284)];
    for (metric, millis) in targets {
        let mut replica = Replica::new(target(metric, millis));
        let mut clocks: Vec<_> = (0..3000).map(|_| replica.run(PERIOD, true)).collect();
        clocks.sort_unstable();
        assert!(clocks[30] >= 1190 && clocks[1500] < 1750, "{metric:?}: {} and {}", clocks[30], clocks[1500]);
        assert!(matches!(replica.governor.learned(), Some(Profile::Llm(_))));
    }
}

#[test]
fn a_target_that_no_clock_keeps_gets_the_default() {
    let mut replica = Replica::new(target(Metric::InterTokenLatency, 9));
    assert!((0..500).all(|_| replica.run(PERIOD, true) == TOP));
}

#[test]
fn the_clock_is_released_by_a_reset_a_full_cache_or_a_prompt_that_waits() {
    let doubts: [fn(&mut Replica); 3] = [
        |replica| replica.tokens.gaps.seconds = 0.0,
        |replica| replica.tokens.cache_usage = Some(0.95),
        |replica| {
            replica.tokens.running = Some(1.0);
            replica.run(6.0, false);
        },
    ];
    for doubt in doubts {
        let mut replica = settled();
        doubt(&mut replica);
        assert_eq!(replica.read(), Clock::Default);
    }
}

#[test]
fn a_sparse_service_is_not_parked_where_its_first_tokens_are_late() {
    let mut replica = Replica::new(target(Metric::TimeToFirstToken, 60));
    let clock_at_a_request = |_| (replica.run(30.0, false), replica.run(PERIOD, true)).0;
    let clocks: Vec<_> = (0..200).map(clock_at_a_request).collect();
    assert!(clocks[30..].iter().all(|mhz| *mhz >= 1670), "{clocks:?}");
}

#[test]
fn a_standby_that_has_never_served_is_parked_until_its_first_request() {
    let mut replica = Replica::new(target(Metric::TimeToFirstToken, 1000));
    assert!(replica.run(30.0, false) < 1500);
    assert_eq!(replica.run(PERIOD, true), TOP);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_figures_make_the_governor_panic_or_learn_what_is_no_number(
        faults in prop::collection::vec(
            (0..9_usize, prop::sample::select(vec![f64::NAN, f64::INFINITY, -1.0, 0.0, 1e-300, 1.0, 7.5, 1e11])),
            1..12,
        ),
    ) {
        let mut replica = settled();
        for (place, value) in faults {
            let Replica { tokens, requests, joules, .. } = &mut replica;
            match place {
                0 => tokens.first.seconds += value,
                1 => tokens.gaps.seconds += value,
                2 => tokens.gaps.buckets[2..].iter_mut().for_each(|(_, count)| *count += value),
                3 => tokens.first.buckets[5].1 += value,
                4 => tokens.gaps.buckets[0].0 = value,
                5 => tokens.running = Some(value),
                6 => tokens.cache_usage = Some(value),
                7 => *requests += value,
                _ => *joules += value,
            }
            replica.run(6.0, true);
        }
        let Some(Profile::Llm(learned)) = replica.governor.learned() else { panic!("the profile is lost") };
        prop_assert!(learned.figures().iter().all(|figure| figure.is_finite()), "{learned:?}");
    }
}
