//! What a server and its GPUs publish, and what happened between two readings.

use std::time::Duration;

/// A queue is not taken to have stood through a longer gap in the readings.
const LONGEST_GAP: Duration = Duration::from_secs(10);

/// A reading holds a server's running totals, and its queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub requests: f64,
    pub latency_seconds: f64,
    pub queue: f64,
    /// There is one timing for each target.
    pub timings: Vec<Timing>,
    /// Only a server that can generate has figures for tokens.
    pub tokens: Option<Tokens>,
}

/// What a server does not publish is empty, or `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokens {
    /// These time first tokens, the gaps between tokens, and whole answers.
    pub first: Histogram,
    pub gaps: Histogram,
    pub answers: Histogram,
    /// This total counts the tokens of prompts that needed prefill.
    pub prompt_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    /// This many requests are in the batch, whether in prefill or decoding.
    pub running: Option<f64>,
    /// This share of the KV cache is in use.
    pub cache_usage: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    pub seconds: f64,
    /// Each bucket has a rising upper bound in seconds, and a cumulative count.
    pub buckets: Vec<(f64, f64)>,
}

impl Reading {
    /// Returns true once the server has made a token after an answer's first. vLLM also serves embeddings.
    pub fn generates(&self) -> bool {
        self.tokens.as_ref().is_some_and(|tokens| tokens.gaps.count() > 0.0)
    }
}

impl Histogram {
    pub fn count(&self) -> f64 {
        self.buckets.last().map_or(0.0, |(_, count)| *count)
    }
}

/// A timing holds the running totals of what one target times: requests, first tokens, or gaps between tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timing {
    pub count: f64,
    pub seconds: f64,
    pub lateness: Lateness,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Lateness {
    /// The server publishes no percentiles.
    #[default]
    Unknown,
    /// A histogram gives this running total of late answers.
    Count(f64),
    /// The total is only a lower bound, since the target is inside the first bucket or the last, which hides what is late.
    AtLeast(f64),
    /// A summary gives this share of recent answers as late.
    Share(f64),
}

/// A reading has the lowest clock and the mean energy of a replica's GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuReading {
    pub clock_mhz: u32,
    /// A power cap or heat is holding the clock down.
    pub is_throttled: bool,
    pub joules: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Interval {
    pub seconds: f64,
    pub arrived: f64,
    pub answered: f64,
    /// The service time is the answered requests' latency, less the time spent in the queue. It is right only on
    /// average.
    pub service_seconds: f64,
    pub queue_seconds: f64,
    /// The queue is measured at the end of the interval.
    pub queue: f64,
}

impl Interval {
    /// Returns the interval between two readings, or `None` if a counter went back or a figure makes no sense.
    pub fn between(before: &Reading, after: &Reading, elapsed: Duration) -> Option<Self> {
        let seconds = elapsed.as_secs_f64();
        let answered = after.requests - before.requests;
        let latency = after.latency_seconds - before.latency_seconds;
        let queue_seconds = seconds * (before.queue + after.queue) / 2.0;
        (seconds > 0.0 && are_sane([answered, latency, before.queue, after.queue])).then_some(Self {
            seconds,
            arrived: answered + after.queue - before.queue,
            answered,
            service_seconds: latency - queue_seconds,
            queue_seconds,
            queue: after.queue,
        })
    }

    /// Returns the interval across a gap in the readings, if a like queue stood at both its ends. The totals are exact,
    /// and the queue is taken to have been the shorter one throughout, so an error makes the server look slow.
    pub fn across_gap(before: &Reading, after: &Reading, elapsed: Duration) -> Option<Self> {
        let interval = Self::between(before, after, elapsed).filter(|_| elapsed <= LONGEST_GAP)?;
        let shorter = before.queue.min(after.queue);
        let queue_seconds = shorter * interval.seconds;
        let service_seconds = after.latency_seconds - before.latency_seconds - queue_seconds;
        let is_alike = shorter > 0.0 && before.queue.max(after.queue) <= 2.0 * shorter;
        is_alike.then_some(Self { service_seconds, queue_seconds, ..interval })
    }

    /// Returns how far the latencies may reach from their mean, in seconds. Requests that were answered together, as a
    /// batch is, are assumed to have arrived one after another at this rate.
    pub fn latency_spread(&self, rate: f64) -> f64 {
        let span = (self.answered - 1.0).max(0.0) * (1.5 / rate.max(1e-3) - self.seconds / self.answered.max(1.0));
        span.max(0.0) / 2.0
    }
}

/// These totals cover what one target timed between two readings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Timed {
    pub count: f64,
    pub seconds: f64,
    pub late: f64,
}

impl Timed {
    /// `spread` is how far from their mean the times are taken to reach, if the server does not say.
    pub fn between(before: &Timing, after: &Timing, target: Duration, spread: f64) -> Option<Self> {
        let count = after.count - before.count;
        let seconds = after.seconds - before.seconds;
        let excess = seconds / count - target.as_secs_f64();
        let inferred = if spread > 0.0 { count * (0.5 + excess / (2.0 * spread)).max(0.0) } else { 0.0 };
        let late = match (before.lateness, after.lateness) {
            _ if count == 0.0 => 0.0,
            // A histogram's buckets may be too coarse to show it, and a summary lags.
            _ if excess > spread => count,
            (Lateness::Count(before), Lateness::Count(after)) => (after - before).min(count).max(0.0),
            (_, Lateness::Share(share)) => share * count,
            (Lateness::AtLeast(before), Lateness::AtLeast(after)) => (after - before).min(count).max(inferred),
            _ => inferred,
        };
        are_sane([count, seconds, late]).then_some(Self { count, seconds, late })
    }
}

pub(super) fn are_sane<const N: usize>(values: [f64; N]) -> bool {
    values.iter().all(|value| (0.0..1e12).contains(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_reset_or_nonsense_is_no_interval() {
        let reading =
            |requests, queue| Reading { requests, latency_seconds: requests / 2.0, queue, ..Reading::default() };
        let between = |after| Interval::between(&reading(10.0, 0.0), &after, Duration::from_secs(2));
        let interval = between(reading(30.0, 3.0)).unwrap();
        assert_eq!((interval.arrived, interval.answered, interval.service_seconds), (23.0, 20.0, 7.0));
        for bad in [reading(2.0, 0.0), reading(30.0, f64::NAN), reading(30.0, -1.0), reading(1e300, 0.0)] {
            assert_eq!(between(bad), None);
        }
    }

    #[test]
    fn a_prompt_answer_is_on_time_whichever_zero_its_spread_is() {
        let after = Timing { count: 1.0, seconds: 0.1, ..Timing::default() };
        let late =
            |spread| Timed::between(&Timing::default(), &after, Duration::from_secs(1), spread).map(|it| it.late);
        assert_eq!([late(0.0), late(-0.0)], [Some(0.0); 2]);
    }

    #[test]
    fn lateness_comes_from_the_mean_or_from_percentiles() {
        let late = |seconds, lateness| {
            let before = Timing { lateness: Lateness::Count(5.0), ..Timing::default() };
            Timed::between(&before, &Timing { count: 10.0, seconds, lateness }, Duration::from_secs(1), 0.05)
                .unwrap()
                .late
        };
        assert_eq!([9.0, 10.0, 11.0].map(|seconds| late(seconds, Lateness::Unknown)), [0.0, 5.0, 10.0]);
        assert_eq!([late(9.0, Lateness::Count(7.0)), late(9.0, Lateness::Share(0.1))], [2.0, 1.0]);
    }
}
