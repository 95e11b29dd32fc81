//! A batch server has a learned profile soon after 500 answers, whatever load they came from.

use std::{collections::VecDeque, time::Duration};

use gleaner_policy::clocks::{
    Clock, Governor, GpuReading, LOWER_AFTER, PERIOD, Pacing, Prior, Reading, Supported, Timing,
    profile::{Metric, Profile, Target},
};

const TOP_MHZ: u32 = 1400;

/// In a load test, each client sends its next request as soon as it has an answer.
#[derive(Clone, Copy, Debug)]
struct LoadTest {
    clients: usize,
    /// A request takes this long at the top clock, and the server runs one at a time.
    seconds: f64,
    target: Duration,
    /// One reading in this many fails, until the load is about to end.
    gap_every: u32,
}

/// Returns the time of a request at the top clock, as it has been learned a minute after the last answer.
fn learned_seconds(test: LoadTest, answers: usize) -> Option<f64> {
    let targets = [Target { metric: Metric::Latency, percentile: 99.0, latency: test.target }];
    let supported = Supported::new((2..=14).map(|step| step * 100).collect()).unwrap();
    let mut governor = Governor::new(supported, Prior::None, &targets, LOWER_AFTER);
    let period = Pacing::new(&targets, PERIOD).pause();
    let start = 1.003;
    let mut sent_at = VecDeque::from(vec![start; test.clients]);
    let mut unsent = answers - test.clients;
    let mut next_answer = start + test.seconds;
    let mut totals = Reading::default();
    let mut clock = Clock::Default;
    for tick in 1.. {
        let now = period * tick;
        let clock_mhz = clock.locked_mhz().unwrap_or(TOP_MHZ);
        while let Some(sent) = sent_at.pop_front_if(|_| next_answer <= now.as_secs_f64()) {
            totals.requests += 1.0;
            totals.latency_seconds += next_answer - sent;
            sent_at.extend((unsent > 0).then_some(next_answer));
            unsent = unsent.saturating_sub(1);
            next_answer += test.seconds * f64::from(TOP_MHZ) / f64::from(clock_mhz);
        }
        totals.queue = if now.as_secs_f64() < start { 0.0 } else { sent_at.len().saturating_sub(1) as f64 };
        totals.timings = vec![Timing { count: totals.requests, seconds: totals.latency_seconds, ..Timing::default() }];
        if tick % test.gap_every == 0 && unsent > 2 * test.clients {
            governor.lose_track();
            clock = Clock::Default;
        } else {
            clock = governor.decide(now, totals.clone(), GpuReading { clock_mhz, ..GpuReading::default() });
        }
        if sent_at.is_empty() && now.as_secs_f64() > next_answer + 61.0 {
            break;
        }
    }
    let Profile::Batch(profile) = governor.learned()? else { return None };
    Some(profile.points.last()?.latency.as_secs_f64())
}

#[test]
fn a_load_test_of_800_requests_leaves_a_profile() {
    let mut wrong = Vec::new();
    for clients in [1, 2, 4, 8, 16, 32, 64] {
        for seconds in [0.011, 0.1] {
            for target in [200, 4000].map(Duration::from_millis) {
                for gap_every in [u32::MAX, 97] {
                    let test = LoadTest { clients, seconds, target, gap_every };
                    let ratio = learned_seconds(test, 800).map(|learned| learned / seconds);
                    // A test of few readings makes the server look slow, which errs on the safe side.
                    if !ratio.is_some_and(|ratio| (0.7..3.0).contains(&ratio)) {
                        wrong.push(format!("{test:?}: {ratio:?}"));
                    }
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
