//! Divides a node's cores between training, online replicas and offline work, in that order.

mod borrowers;
mod training;

use crate::{cpuset::CpuSet, guard::Level, topology::Topology};

#[derive(Clone, Debug, Default)]
pub struct Trainer {
    /// The CPUs that the kubelet gave to each of its exclusive containers.
    pub exclusive: Vec<CpuSet>,
    /// Recent peak demand.
    pub demand_cpus: f64,
    pub min_cores: usize,
    /// Its CPU request, if it must keep all of it: it is young, or has not opted in fully.
    pub keeps_cpus: Option<f64>,
    /// The CPUs on its GPUs' NUMA nodes.
    pub near_gpus: CpuSet,
}

#[derive(Clone, Debug, Default)]
pub struct Borrower {
    /// Its floor of dedicated cores. Zero for offline work.
    pub min_cores: usize,
    /// Dedicated cores that it could use now.
    pub wanted_cores: usize,
    pub offline_slots: usize,
    /// Spare cores go to the highest, and are shared among equals.
    pub priority: i32,
    /// Its CPU weight is the lowest there is, so it may share training's cores.
    pub may_soak: bool,
    /// What it has now, which it keeps where it can.
    pub current: Grant,
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub topology: &'a Topology,
    pub trainers: Vec<Trainer>,
    /// In the order in which they are served.
    pub borrowers: Vec<Borrower>,
    /// Exclusive CPUs of pods that nobody opted in.
    pub foreign_exclusive: CpuSet,
    /// What those pods' shared containers use.
    pub bystander_cpus: f64,
    /// The CPUs that they keep, however idle they are.
    pub bystander_requests: f64,
    /// The training zone now, which moves as little as it can.
    pub current_training: CpuSet,
    /// The strictest level of the node's jobs.
    pub level: Level,
}

impl Node<'_> {
    fn near_gpus(&self) -> CpuSet {
        self.trainers.iter().map(|trainer| trainer.near_gpus).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Grant {
    /// Whole cores that nobody else is given.
    Dedicated(CpuSet),
    /// Some or all of the offline zone and, while it soaks, of training's.
    Offline(CpuSet),
    #[default]
    Nothing,
}

impl Grant {
    pub fn cpus(&self) -> CpuSet {
        match self {
            Self::Dedicated(cpus) | Self::Offline(cpus) => *cpus,
            Self::Nothing => CpuSet::default(),
        }
    }

    pub fn dedicated(&self) -> CpuSet {
        if let Self::Dedicated(cpus) = self { *cpus } else { CpuSet::default() }
    }
}

/// The three zones are disjoint, and together they are the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partition {
    pub training: CpuSet,
    pub online: CpuSet,
    pub offline: CpuSet,
    /// One for each borrower.
    pub grants: Vec<Grant>,
    /// Where a borrower with no cores is held, since a cpuset cannot be empty.
    pub parking: CpuSet,
}

impl Partition {
    pub fn surplus(&self) -> CpuSet {
        self.online | self.offline
    }
}

pub fn partition(node: &Node) -> Partition {
    let all = node.topology.cpus();
    let exclusive: CpuSet = node.trainers.iter().flat_map(|trainer| trainer.exclusive.iter().copied()).collect();
    let shared_pool = all - exclusive - node.foreign_exclusive;
    let training = if node.trainers.is_empty() { all } else { training::zone(node, shared_pool) };
    let (grants, online) = borrowers::grants(node, training, shared_pool);
    let parking = [training & shared_pool, training].into_iter().find_map(|cpus| cpus.iter().next());
    Partition { training, online, offline: all - training - online, grants, parking: parking.into_iter().collect() }
}

/// Up to `count` whole cores of `from`, taking the lowest ranks first.
fn pick<Rank: Ord>(
    topology: &Topology,
    from: CpuSet,
    count: usize,
    rank: impl Fn(&crate::topology::Core) -> Rank,
) -> CpuSet {
    if count == 0 {
        return CpuSet::default();
    }
    let mut cores: Vec<_> = topology.cores_of(from).collect();
    cores.sort_by_cached_key(|core| rank(core));
    cores.iter().take(count).map(|core| core.cpus).collect()
}
