//! What an LLM server did between two readings.

use crate::clocks::{Histogram, Reading, profile::Metric, reading::are_sane};

/// The first bucket and the last have only one bound, and are taken to span this ratio.
const OPEN_BUCKET: f64 = 16.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Activity {
    pub seconds: f64,
    pub first: Times,
    pub gaps: Times,
    pub answers: Times,
    pub answered: f64,
    pub answer_seconds: f64,
    pub prompt_tokens: Option<f64>,
    /// The server held this many more requests at the end than at the start, if it says how many it holds.
    pub growth: Option<f64>,
    /// The gauges are those at the end.
    pub queue: f64,
    pub running: Option<f64>,
    pub cache_usage: Option<f64>,
}

/// Only the buckets that have a time in them are listed.
#[derive(Clone, Debug, Default)]
pub(super) struct Times {
    pub count: f64,
    pub seconds: f64,
    pub buckets: Vec<Bucket>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    pub low: f64,
    pub high: f64,
    pub count: f64,
}

impl Activity {
    /// Returns `None` if a counter went back or a figure makes no sense.
    pub fn between(before: &Reading, after: &Reading, seconds: f64) -> Option<Self> {
        let (old, new) = before.tokens.as_ref().zip(after.tokens.as_ref())?;
        let answered = after.requests - before.requests;
        let answer_seconds = after.latency_seconds - before.latency_seconds;
        let gauges = [after.queue, new.running.unwrap_or(0.0), new.cache_usage.unwrap_or(0.0)];
        let prompt_tokens = old.prompt_tokens.zip(new.prompt_tokens).map(|(old, new)| new - old);
        let is_sane = are_sane([answered, answer_seconds, prompt_tokens.unwrap_or(0.0).abs()]) && are_sane(gauges);
        (seconds > 0.0 && is_sane).then_some(Self {
            seconds,
            first: Times::between(&old.first, &new.first)?,
            gaps: Times::between(&old.gaps, &new.gaps)?,
            answers: Times::between(&old.answers, &new.answers)?,
            answered,
            answer_seconds,
            // This is one counter less another, and a page can catch them out of step.
            prompt_tokens: prompt_tokens.map(|tokens| tokens.max(0.0)),
            growth: old.running.zip(new.running).map(|(old, new)| new + after.queue - old - before.queue),
            queue: after.queue,
            running: new.running,
            cache_usage: new.cache_usage,
        })
    }

    pub fn times(&self, metric: Metric) -> &Times {
        match metric {
            Metric::Latency => &self.answers,
            Metric::TimeToFirstToken => &self.first,
            Metric::InterTokenLatency => &self.gaps,
        }
    }

    /// Returns the mean number of sequences that were decoding.
    pub fn decoding(&self) -> f64 {
        self.gaps.seconds / self.seconds
    }

    pub fn holds_requests(&self) -> bool {
        self.running.unwrap_or(self.gaps.count) + self.queue > 0.0
    }
}

impl Times {
    fn between(before: &Histogram, after: &Histogram) -> Option<Self> {
        let count = after.count() - before.count();
        let seconds = after.seconds - before.seconds;
        // A server may publish a histogram only once it has something in it.
        let is_alike = before.buckets.is_empty() || before.buckets.len() == after.buckets.len();
        let is_ordered = after.buckets.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1 && a.0 < 1e9)
            && after.buckets.first().is_none_or(|(bound, count)| !bound.is_nan() && *count >= 0.0);
        if !(are_sane([count, seconds]) && is_alike && is_ordered) {
            return None;
        }
        let mut buckets = Vec::new();
        let (mut low, mut below) = (0.0_f64, 0.0);
        for (index, &(bound, total)) in after.buckets.iter().enumerate().take_while(|_| count > 0.0) {
            let up_to = total - before.buckets.get(index).map_or(0.0, |(_, total)| *total);
            if up_to > below && bound > 0.0 {
                let high =
                    if bound.is_finite() { bound } else { low.max(seconds / count).max(1e-3) * OPEN_BUCKET.sqrt() };
                buckets.push(Bucket {
                    low: if low > 0.0 { low } else { high / OPEN_BUCKET },
                    high,
                    count: up_to - below,
                });
            }
            (low, below) = (bound, up_to.max(below));
        }
        Some(Self { count, seconds, buckets })
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count > 0.0).then(|| self.seconds / self.count)
    }
}
