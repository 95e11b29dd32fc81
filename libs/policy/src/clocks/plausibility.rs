//! Checks a server's figures against its GPU's work. Figures that show too little would get a busy GPU slowed down.

use std::time::Duration;

use super::{
    Reading,
    profile::{Metric, Target},
};

/// Utilisation up to this level needs no request to explain it.
const HOUSEKEEPING: f64 = 0.05;
/// One request may explain work for twice the loosest target, and for at least this long.
const REQUEST: Duration = Duration::from_secs(5);
/// This minimum applies instead where nothing is timed between an answer's first token and its last.
const UNTIMED_ANSWER: Duration = Duration::from_mins(1);
/// NVML samples utilisation coarsely, so a second of the server's may explain this many of the GPU's.
const TOLERANCE: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    /// The figures stand still while the GPU works.
    Stuck,
    /// Requests are answered, but in far less time than the GPU spends on them.
    TooQuick,
}

#[derive(Clone, Debug)]
pub struct Plausibility {
    longest_request: Duration,
    times_only_first_tokens: bool,
    last: Option<(Duration, Reading)>,
    /// This is the GPU's work since the figures last changed. It drains away while the GPU is idle.
    since_a_change: Unexplained,
    /// This is the work that the server's times have not explained. Only they can drain it.
    beyond_the_times: Unexplained,
}

/// A doubt begins when the seconds reach a limit, and ends only when none is left.
#[derive(Clone, Copy, Debug, Default)]
struct Unexplained {
    seconds: f64,
    is_doubted: bool,
}

impl Unexplained {
    fn add(&mut self, seconds: f64, limit: f64) -> bool {
        self.seconds = (self.seconds + seconds).min(limit).max(0.0);
        self.is_doubted = self.seconds >= limit || (self.is_doubted && self.seconds > 0.0);
        self.is_doubted
    }
}

impl Plausibility {
    pub fn new(targets: &[Target]) -> Self {
        Self {
            longest_request: targets.iter().map(|it| it.latency * 2).fold(REQUEST, Duration::max),
            times_only_first_tokens: targets.iter().all(|target| target.metric == Metric::TimeToFirstToken),
            last: None,
            since_a_change: Unexplained::default(),
            beyond_the_times: Unexplained::default(),
        }
    }

    /// Returns why the figures cannot be believed, if so. `utilisation` is that of the replica's busiest GPU.
    pub fn doubt(&mut self, now: Duration, server: &Reading, utilisation: f64) -> Option<Doubt> {
        let (then, before) = self.last.replace((now, server.clone()))?;
        let work = (utilisation - HOUSEKEEPING) * now.saturating_sub(then).as_secs_f64();
        let is_untimed = self.times_only_first_tokens && !server.generates();
        let limit = self.longest_request.max(if is_untimed { UNTIMED_ANSWER } else { REQUEST }).as_secs_f64();

        let has_moved = counts(&before).ne(counts(server));
        let is_stuck = self.since_a_change.add(if has_moved { -limit } else { work }, limit);
        let timed = (seconds(server) - seconds(&before)).max(0.0);
        let is_too_quick = self.beyond_the_times.add(work.max(0.0) - TOLERANCE * timed, limit * 1.5);
        is_stuck.then_some(Doubt::Stuck).or(is_too_quick.then_some(Doubt::TooQuick))
    }
}

/// A summary's percentiles are left out, since they change as old answers are forgotten.
fn counts(reading: &Reading) -> impl Iterator<Item = f64> {
    let tokens = reading.tokens.iter().flat_map(|it| [it.first.count(), it.gaps.count()]);
    [reading.requests, reading.queue].into_iter().chain(tokens)
}

fn seconds(reading: &Reading) -> f64 {
    reading.latency_seconds + reading.tokens.as_ref().map_or(0.0, |it| it.first.seconds + it.gaps.seconds)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clocks::{Histogram, Tokens, profile::tests::p99};

    /// Returns the seconds at which there is this doubt. Each second has a reading, and a utilisation.
    fn doubted_at(doubt: Doubt, targets: &[Target], seconds: impl Iterator<Item = (Reading, f64)>) -> Vec<u64> {
        let mut plausibility = Plausibility::new(targets);
        let is_doubted = |(second, (reading, utilisation)): (u64, (Reading, f64))| {
            (plausibility.doubt(Duration::from_secs(second), &reading, utilisation) == Some(doubt)).then_some(second)
        };
        (0..).zip(seconds).filter_map(is_doubted).collect()
    }

    /// Each second has a count of tokens after the first, which took a second each.
    fn stuck_at(targets: &[Target], seconds: impl IntoIterator<Item = (u32, f64)>) -> Vec<u64> {
        let reading = |count: f64| {
            let gaps = Histogram { seconds: count, buckets: vec![(f64::INFINITY, count)] };
            Reading { tokens: Some(Tokens { gaps, ..Tokens::default() }), ..Reading::default() }
        };
        doubted_at(Doubt::Stuck, targets, seconds.into_iter().map(|(tokens, busy)| (reading(tokens.into()), busy)))
    }

    #[test]
    fn answers_that_are_far_quicker_than_the_gpus_work_are_doubted_through_any_rest() {
        // A request comes each minute, and keeps the GPU busy for 2 s.
        let doubted = |reported_seconds: f64| {
            let second = |second: u32| {
                let requests = f64::from((second + 58) / 60);
                let reading = Reading { requests, latency_seconds: requests * reported_seconds, ..Reading::default() };
                (reading, f64::from(second % 60 < 2))
            };
            doubted_at(Doubt::TooQuick, &p99(2000), (0..600).map(second))
        };
        assert_eq!(doubted(0.005), Vec::from_iter(240..600));
        assert_eq!(doubted(2.0), []);
    }

    #[test]
    fn a_long_generation_that_is_reported_as_a_hand_off_is_doubted_from_its_start() {
        let second = |second: u32| {
            let requests = f64::from(second / 30 + 1);
            (Reading { requests, latency_seconds: requests * 0.005, ..Reading::default() }, f64::from(second % 30 < 10))
        };
        assert_eq!(doubted_at(Doubt::TooQuick, &p99(2000), (0..40).map(second)), [30, 31, 32, 33, 34, 35]);
    }

    #[test]
    fn figures_that_stand_still_beside_a_busy_gpu_are_stuck_until_they_move() {
        assert_eq!(stuck_at(&p99(200), [(7, 1.0); 9].into_iter().chain([(8, 1.0); 3])), [6, 7, 8]);
    }

    #[test]
    fn neither_idleness_nor_a_long_answer_is_stuck() {
        assert_eq!(stuck_at(&p99(200), [(7, 0.04); 1000]), []);
        assert_eq!(stuck_at(&p99(200), (0..100).map(|tokens| (tokens, 1.0))), []);
    }

    #[test]
    fn a_loose_target_or_an_untimed_answer_explains_more_work() {
        let first_token = [Target { metric: Metric::TimeToFirstToken, ..p99(200)[0] }];
        assert_eq!([&p99(10_000)[..], &first_token].map(|targets| stuck_at(targets, [(0, 1.0); 99])[0]), [22, 64]);
    }

    #[test]
    fn only_a_long_rest_of_the_gpu_ends_the_doubt() {
        let stuck = stuck_at(&p99(200), [(7, 1.0); 7].into_iter().chain([(7, 0.0); 200]));
        assert!(stuck.contains(&100) && !stuck.contains(&110), "{stuck:?}");
    }
}
