//! What the engine is told, and what it reports.

use std::time::Duration;

use gleaner_policy::cores::{
    cpuset::CpuSet,
    guard::{Regime, Restraint},
    partition::{Grant, Partition},
};

use super::Obstacle;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// If false, the engine decides and reports, but lends nothing.
    pub enforce: bool,
    pub trainers: Vec<TrainerPlan>,
    /// The jobs that the trainers belong to.
    pub jobs: Vec<JobPlan>,
    /// In the order in which they are served.
    pub borrowers: Vec<BorrowerPlan>,
    /// The exclusive CPUs of neighbours, which are the pods that neither lend nor borrow.
    pub foreign_exclusive: CpuSet,
    /// What the larger neighbours have requested of the shared pool.
    pub neighbour_cpus: f64,
    pub neighbour_memory_bytes: u64,
    /// The CPUs that the kubelet sets aside for the host.
    pub reserved: CpuSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainerPlan {
    pub uid: String,
    pub min_cores: usize,
    pub requested_cpus: f64,
    /// Its memory request.
    pub memory_bytes: u64,
    /// It is more cautious than its node, and so keeps its request.
    pub keeps_request: bool,
    /// It keeps its request, and may have no cgroup yet.
    pub is_warming_up: bool,
    /// The exclusive CPUs of all its containers.
    pub exclusive: CpuSet,
    /// The NUMA node of each of its GPUs.
    pub gpu_nodes: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPlan {
    pub uid: String,
    /// The UIDs of its pods on this node.
    pub pods: Vec<String>,
    /// The most slowdown, as a share.
    pub budget: f64,
    pub regime: Regime,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BorrowerPlan {
    pub uid: String,
    pub min_cores: usize,
    /// For offline work, zero means no limit.
    pub max_cores: usize,
    /// It is given these, within its range, even if it seems to need fewer.
    pub wanted_cores: usize,
    pub offline_slots: usize,
    pub priority: i32,
    pub memory_bytes: u64,
    pub freezable: bool,
}

/// What the guard goes by, beside the readings of each job's progress.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Since the Unix epoch.
    pub now: Duration,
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
    pub restraint: Restraint,
    /// The bytes of memory that are left for new borrowers.
    pub free_memory: u64,
    /// The cores that this turn took back for starved threads.
    pub reclaims: Vec<Reclaim>,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BorrowerReport {
    pub grant: Grant,
    /// Its cgroup exists and has been given the grant.
    pub confined: bool,
    /// It should be evicted, since it has had no cores for too long or its memory is needed.
    pub starved: bool,
    /// Why it has no cores, if that is not for want of them.
    pub blocked_reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reclaim {
    /// The UID of the trainer that was starved.
    pub uid: String,
    /// From the start of the look that showed it, until the borrowers had left.
    pub took: Duration,
}

/// A trainer's threads that share an affinity mask, with their averages over about ten seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rank {
    pub mask: CpuSet,
    pub used_cpus: f64,
    pub waiting_cpus: f64,
}
