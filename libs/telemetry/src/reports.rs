//! What routers and batch workers tell the operator. Fields may be added, but never changed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RouterLoad {
    /// Over the last few seconds, leaving out those that GPUs took. Above zero while any is held or in flight.
    pub requests_per_second: f64,
    /// Those that GPUs took.
    pub gpu_requests_per_second: f64,
    /// What one request costs a CPU replica.
    pub core_seconds: Option<f64>,
    /// The replicas that it lists, or still has requests at.
    pub pods: Vec<String>,
}

impl RouterLoad {
    pub const PATH: &str = "/v1/load";

    /// No router takes ten million requests a second, and none waits an hour for one.
    pub fn makes_sense(&self) -> bool {
        [self.requests_per_second, self.gpu_requests_per_second].iter().all(|rate| (0.0..1e7).contains(rate))
            && self.core_seconds.is_none_or(|cost| (0.0..3600.0).contains(&cost))
    }
}

/// Served while a worker runs, and left as its termination message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ShardProgress {
    /// Rejected ones included.
    pub rows: u64,
    pub rejected: u64,
    pub rows_per_second: f64,
    /// How much of the shard is done.
    pub share: f64,
    /// It finished the job, and its counts are those of every shard.
    pub is_whole: bool,
}

impl ShardProgress {
    pub const PATH: &str = "/v1/progress";
}

/// The termination message of `gleaner-server batch --plan`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BatchPlan {
    /// An estimate.
    pub chunks: u64,
}
