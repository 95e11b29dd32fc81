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
    /// One request costs a CPU replica this many core-seconds.
    pub core_seconds: Option<f64>,
    /// The router lists these replicas, or still has requests in flight to them.
    pub pods: Vec<String>,
}

impl RouterLoad {
    pub const PATH: &str = "/v1/load";

    /// Returns true if the figures are plausible. No router takes ten million requests a second, and no
    /// request costs an hour of a core.
    pub fn makes_sense(&self) -> bool {
        [self.requests_per_second, self.gpu_requests_per_second].iter().all(|rate| (0.0..1e7).contains(rate))
            && self.core_seconds.is_none_or(|cost| (0.0..3600.0).contains(&cost))
    }
}

/// Describes a batch worker's progress. It is served while the worker runs, and left as its termination message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ShardProgress {
    /// The count includes rejected rows.
    pub rows: u64,
    pub rejected: u64,
    pub rows_per_second: f64,
    /// This fraction of the shard is done.
    pub share: f64,
    /// If true, this worker finished the job, and its counts cover every shard.
    pub is_whole: bool,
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
