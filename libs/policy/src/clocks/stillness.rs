//! Tells an idle server from one whose metrics have stuck, which would get its busy GPU parked.

use std::time::Duration;

use super::Reading;
use crate::clocks::profile::{Metric, Target};

/// Utilisation up to this level needs no request to explain it.
const HOUSEKEEPING: f64 = 0.05;
/// One request may explain work for twice the loosest target, and for at least this long.
const REQUEST: Duration = Duration::from_secs(5);
/// This minimum applies instead where nothing is timed between an answer's first token and its last.
const UNTIMED_ANSWER: Duration = Duration::from_mins(1);

#[derive(Clone, Debug)]
pub struct Stillness {
    most_unexplained_seconds: f64,
    last: Option<(Duration, Reading)>,
    /// The GPU has worked for this long since the metrics last changed. The count drains away while the GPU is idle.
    unexplained_seconds: f64,
    is_stuck: bool,
}

impl Stillness {
    pub fn new(targets: &[Target]) -> Self {
        let is_untimed = targets.iter().all(|target| target.metric == Metric::TimeToFirstToken);
        let least = if is_untimed { UNTIMED_ANSWER } else { REQUEST };
        let most_unexplained_seconds = targets.iter().map(|it| it.latency * 2).fold(least, Duration::max).as_secs_f64();
        Self { most_unexplained_seconds, last: None, unexplained_seconds: 0.0, is_stuck: false }
    }

    /// Returns true if the server's metrics have stuck. `utilisation` is that of the replica's busiest GPU.
    pub fn is_stuck(&mut self, now: Duration, server: &Reading, utilisation: f64) -> bool {
        let still = self.last.replace((now, server.clone())).filter(|(_, before)| !has_moved(before, server));
        let seconds = still.map_or(0.0, |(then, _)| {
            self.unexplained_seconds + (utilisation - HOUSEKEEPING) * now.saturating_sub(then).as_secs_f64()
        });
        self.unexplained_seconds = seconds.min(self.most_unexplained_seconds).max(0.0);
        self.is_stuck = seconds >= self.most_unexplained_seconds || (self.is_stuck && seconds > 0.0);
        self.is_stuck
    }
}

/// Returns true if any count or the queue has changed. A summary's percentiles are ignored, since they change as old
/// answers are forgotten.
fn has_moved(before: &Reading, after: &Reading) -> bool {
    (before.requests, before.queue) != (after.requests, after.queue)
        || before.timings.iter().map(|it| it.count).ne(after.timings.iter().map(|it| it.count))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clocks::{Timing, profile::tests::p99};

    /// Returns the seconds at which the metrics count as stuck. Each second has a count of tokens, and a utilisation.
    fn stuck_at(targets: &[Target], seconds: impl IntoIterator<Item = (u32, f64)>) -> Vec<u64> {
        let mut stillness = Stillness::new(targets);
        let is_stuck = |(second, (tokens, utilisation)): (u64, (u32, f64))| {
            let timings = vec![Timing { count: tokens.into(), ..Timing::default() }];
            let reading = Reading { timings, ..Reading::default() };
            stillness.is_stuck(Duration::from_secs(second), &reading, utilisation).then_some(second)
        };
        (0..).zip(seconds).filter_map(is_stuck).collect()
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
        assert_eq!([&p99(10_000)[..], &first_token].map(|targets| stuck_at(targets, [(7, 1.0); 99])[0]), [22, 64]);
    }

    #[test]
    fn only_a_long_rest_of_the_gpu_ends_the_doubt() {
        let stuck = stuck_at(&p99(200), [(7, 1.0); 7].into_iter().chain([(7, 0.0); 200]));
        assert!(stuck.contains(&100) && !stuck.contains(&110), "{stuck:?}");
    }
}
