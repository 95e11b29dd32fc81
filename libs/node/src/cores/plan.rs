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
    /// The trainers belong to these jobs.
    pub jobs: Vec<JobPlan>,
    /// Borrowers are served in this order.
    pub borrowers: Vec<BorrowerPlan>,
    /// These CPUs are exclusive to neighbours, which are the pods that neither lend nor borrow.
    pub foreign_exclusive: CpuSet,
    /// The larger neighbours have requested this many CPUs of the shared pool.
    pub neighbour_cpus: f64,
    pub neighbour_memory_bytes: u64,
    /// The kubelet sets these CPUs aside for the host.
    pub reserved: CpuSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainerPlan {
    pub uid: String,
    pub min_cores: usize,
    pub requested_cpus: f64,
    /// The pod requests this much memory.
    pub memory_bytes: u64,
    /// The trainer keeps its request because its mode is more cautious than its node's.
    pub keeps_request: bool,
    /// A trainer that is warming up keeps its request, and may have no cgroup yet.
    pub is_warming_up: bool,
    /// The pod's containers hold these CPUs exclusively.
    pub exclusive: CpuSet,
    /// The list has the NUMA node of each of the pod's GPUs.
    pub gpu_nodes: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPlan {
    pub uid: String,
    /// The job's pods on this node have these UIDs.
    pub pods: Vec<String>,
    /// The job may be slowed by at most this fraction.
    pub budget: f64,
    pub regime: Regime,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BorrowerPlan {
    pub uid: String,
    pub min_cores: usize,
    /// For offline work, zero means no limit.
    pub max_cores: usize,
    /// The borrower is given this many cores, within its range, even if it seems to need fewer.
    pub wanted_cores: usize,
    pub offline_slots: usize,
    pub priority: i32,
    pub memory_bytes: u64,
    pub freezable: bool,
}

/// Holds the guard's inputs other than the readings of each job's progress.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The time is counted from the Unix epoch.
    pub now: Duration,
    pub is_operator_watching: bool,
    /// The wall clock has just been set, so times from before and after cannot be compared.
    pub has_clock_jumped: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub partition: Partition,
    /// Each borrower of the plan has a report, in the plan's order.
    pub borrowers: Vec<BorrowerReport>,
    pub training_demand_cpus: f64,
    pub restraint: Restraint,
    /// This many bytes of memory are left for new borrowers.
    pub free_memory: u64,
    /// Each entry records that this iteration took cores back for starved threads.
    pub reclaims: Vec<Reclaim>,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BorrowerReport {
    pub grant: Grant,
    /// The borrower's cgroup exists and has been given the grant.
    pub confined: bool,
    /// A starved borrower should be evicted, since it has had no cores for too long or its memory is needed.
    pub starved: bool,
    /// The reason is given if something other than a shortage of cores keeps the borrower from running.
    pub blocked_reason: Option<String>,
    /// The borrower has used this much CPU time since it entered the plan.
    pub cpu_time: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reclaim {
    /// The UID identifies the trainer that was starved.
    pub uid: String,
    /// The time runs from the start of the sample that showed the starvation until the borrowers had left.
    pub took: Duration,
}

/// Describes a trainer's threads that share an affinity mask, with their averages over about ten seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rank {
    pub mask: CpuSet,
    pub used_cpus: f64,
    pub waiting_cpus: f64,
}
