//! What the engine is told, and what it reports.

use std::{collections::HashMap, time::Duration};

use gleaner_policy::{
    cpuset::CpuSet,
    guard::{Level, Reading, Regime},
    partition::{Grant, Partition},
};

use super::Obstacle;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// If false, the engine decides and reports but leaves the node as it found it.
    pub enforce: bool,
    pub trainers: Vec<TrainerPlan>,
    /// The jobs that the trainers belong to.
    pub jobs: Vec<JobPlan>,
    /// In the order in which they are served.
    pub borrowers: Vec<BorrowerPlan>,
    /// Exclusive CPUs of pods that are neither trainers nor borrowers.
    pub foreign_exclusive: CpuSet,
    /// What the larger of those pods have requested of the shared pool.
    pub bystander_requests: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainerPlan {
    pub uid: String,
    pub min_cores: usize,
    pub requested_cpus: f64,
    /// It is more cautious than its node, and so keeps its request.
    pub keeps_request: bool,
    /// It keeps its request, and may have no cgroup yet.
    pub is_warming_up: bool,
    /// Whether it may be kept off online cores.
    pub fenced: bool,
    /// The exclusive CPUs of each container that has some.
    pub exclusive: Vec<CpuSet>,
    /// The CPUs on its GPUs' NUMA nodes.
    pub near_gpus: CpuSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPlan {
    pub uid: String,
    /// The most slowdown, as a share.
    pub budget: f64,
    pub regime: Regime,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BorrowerPlan {
    pub uid: String,
    pub min_cores: usize,
    pub max_cores: usize,
    /// It is given these, within its range, even if it seems to need fewer.
    pub wanted_cores: usize,
    pub offline_slots: usize,
    pub priority: i32,
    pub memory_bytes: u64,
    pub freezable: bool,
}

/// What the guard goes by.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// Since the Unix epoch.
    pub now: Duration,
    /// Each job's latest, by UID.
    pub readings: HashMap<String, Reading>,
    pub is_operator_watching: bool,
    /// `now` has just been set, so times from before and after cannot be compared.
    pub has_clock_jumped: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub partition: Partition,
    /// One for each borrower of the plan.
    pub borrowers: Vec<BorrowerReport>,
    pub training_demand_cpus: f64,
    pub level: Level,
    pub is_offline_paused: bool,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BorrowerReport {
    pub grant: Grant,
    /// Its cgroup exists and has been given the grant.
    pub confined: bool,
    /// It has had no cores for too long.
    pub starved: bool,
}
