//! What routers and batch workers tell the operator. Fields may be added, but never changed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RouterLoad {
    /// The rate covers the last few seconds, and leaves out requests that GPUs took. While no GPU replica is listed, it
    /// is above zero as long as any request is held or in flight.
    pub requests_per_second: f64,
    /// GPU replicas took requests at this rate.
    pub gpu_requests_per_second: f64,
    /// This many requests are at GPU replicas now.
    pub gpu_in_flight: f64,
    /// There is one entry for each objective of `spec.slo`, in order. They cover GPU replicas' answers in the last few
    /// seconds, and leave out the time spent waiting for clients.
    pub gpu_lateness: Vec<Lateness>,
    /// One request costs a CPU replica this many core-seconds.
    pub core_seconds: Option<f64>,
    /// The router lists these replicas, or still has requests in flight to them.
    pub pods: Vec<String>,
}

/// The rates count requests, first tokens or gaps between tokens, according to the objective's metric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Lateness {
    pub timed_per_second: f64,
    /// These are the ones among them that took longer than the objective's target.
    pub late_per_second: f64,
}

impl RouterLoad {
    pub const PATH: &str = "/v1/load";
    pub const MOST_CORE_SECONDS: f64 = 3600.0;

    /// Returns true if the figures are plausible. No router takes ten million requests or tokens a second, no more
    /// are late than were timed, and no request costs over an hour of a core.
    pub fn makes_sense(&self) -> bool {
        let is_plausible = |figure: f64| (0.0..1e7).contains(&figure);
        let adds_up = |it: &Lateness| {
            is_plausible(it.timed_per_second) && (0.0..=it.timed_per_second).contains(&it.late_per_second)
        };
        [self.requests_per_second, self.gpu_requests_per_second, self.gpu_in_flight].into_iter().all(is_plausible)
            && self.gpu_lateness.iter().all(adds_up)
            && self.core_seconds.is_none_or(|cost| (0.0..=Self::MOST_CORE_SECONDS).contains(&cost))
    }
}

/// Describes a batch worker's progress. It is served while the worker runs, and left as its termination message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ShardProgress {
    /// The count covers all of this worker's shards, and includes rejected rows.
    pub rows: u64,
    pub rejected: u64,
    pub rows_per_second: f64,
    /// This fraction of the present shard is done.
    pub share: f64,
    /// The worker has finished this many shards. One that does not say has only the shard of its own number.
    pub finished_shards: Option<u32>,
    /// If true, this worker finished the job, and its counts cover every shard.
    pub is_whole: bool,
    /// The worker that publishes an incremental run counts here the answers that it kept from earlier runs.
    pub reused: Option<u64>,
}

impl ShardProgress {
    pub const PATH: &str = "/v1/progress";
}

/// `gleaner-server batch --plan` leaves this as its termination message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BatchPlan {
    /// The number of chunks is an estimate.
    pub chunks: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_makes_no_sense_if_more_is_late_than_was_timed_or_a_figure_is_wild() {
        let makes_sense = |gpu_in_flight, timed_per_second, late_per_second| {
            let gpu_lateness = vec![Lateness::default(), Lateness { timed_per_second, late_per_second }];
            RouterLoad { gpu_in_flight, gpu_lateness, ..RouterLoad::default() }.makes_sense()
        };
        assert!(makes_sense(40.0, 900.0, 900.0));
        for (in_flight, timed, late) in [(-1.0, 0.0, 0.0), (0.0, 1.0, 2.0), (0.0, 1e9, 0.0), (0.0, 1.0, f64::NAN)] {
            assert!(!makes_sense(in_flight, timed, late), "{in_flight} {timed} {late}");
        }
    }
}
