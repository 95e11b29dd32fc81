//! A batch server has a learned profile soon after 500 answers, whatever load they came from.

use std::{collections::VecDeque, time::Duration};

use gleaner_policy::clocks::{
    Clock, Governor, GpuReading, LOWER_AFTER, PERIOD, Pacing, Prior, Reading, Supported, Timing,
    profile::{Metric, Profile, Target},
};

const TOP_MHZ: u32 = 1400;
const STALL: Duration = Duration::from_secs(3);

/// In a load test, each client sends its next request as soon as it has an answer.
#[derive(Clone, Copy, Debug)]
struct LoadTest {
    clients: usize,
    /// The server runs up to this many requests together, which takes this long at the top clock.
    batch: usize,
    seconds: f64,
    target: Duration,
    fault: Fault,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    None,
    /// One reading in this many fails, until the load is about to end.
    MissedReadings(u32),
    /// After so many answers, the server stands still for `STALL`, and cannot be read.
    Stall(f64),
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
    let mut running = test.batch.min(test.clients);
    let mut next_answer = start + test.seconds;
    let mut stalled_until = None;
    let mut totals = Reading::default();
    let mut clock = Clock::Default;
    for tick in 1.. {
        let now = period * tick;
        let clock_mhz = clock.locked_mhz().unwrap_or(TOP_MHZ);
        while running > 0 && next_answer <= now.as_secs_f64() {
            totals.requests += running as f64;
            totals.latency_seconds += sent_at.drain(..running).map(|sent| next_answer - sent).sum::<f64>();
            let sent = running.min(unsent);
            unsent -= sent;
            sent_at.extend(vec![next_answer; sent]);
            running = test.batch.min(sent_at.len());
            next_answer += test.seconds * f64::from(TOP_MHZ) / f64::from(clock_mhz);
        }
        // A reading can catch answered clients before they have sent again.
        let away = if test.batch > 1 && tick % 3 == 0 { running } else { 0 };
        totals.queue =
            if now.as_secs_f64() < start { 0.0 } else { sent_at.len().saturating_sub(running + away) as f64 };
        totals.timings = vec![Timing { count: totals.requests, seconds: totals.latency_seconds, ..Timing::default() }];
        let is_missed = match test.fault {
            Fault::MissedReadings(every) => tick % every == 0 && unsent > 2 * test.clients,
            Fault::Stall(after) if totals.requests >= after => {
                now < *stalled_until.get_or_insert_with(|| {
                    next_answer += STALL.as_secs_f64();
                    now + STALL
                })
            }
            _ => false,
        };
        if is_missed {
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
    let faults =
        [Fault::None, Fault::MissedReadings(97)].into_iter().chain([100.0, 330.0, 450.0, 640.0].map(Fault::Stall));
    let mut wrong = Vec::new();
    for fault in faults {
        for clients in [1, 2, 4, 8, 16, 32, 64] {
            for (batch, seconds) in [(1, 0.011), (1, 0.1), (4, 0.07), (8, 0.23)] {
                for target in [200, 4000].map(Duration::from_millis) {
                    let test = LoadTest { clients, batch, seconds, target, fault };
                    // The requests that a stall catches in service do take that much longer.
                    let stalled =
                        if matches!(fault, Fault::Stall(_)) { batch.min(clients) as f64 / 800.0 } else { 0.0 };
                    let mean = seconds + stalled * STALL.as_secs_f64();
                    let ratio = learned_seconds(test, 800).map(|learned| learned / mean);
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
