//! Divides a node's cores between training, online replicas and offline work, in that order.
//!
//! Training is never confined to its zone. The kernel moves its threads to idle cores, so it is enough that
//! borrowers leave each group of threads as many as it needs, inside its own affinity mask.

mod borrowers;
mod cores;
mod spread;
mod training;

use std::collections::BTreeMap;

use self::cores::Layout;
use crate::cores::{
    cpuset::CpuSet,
    guard::{Reach, Restraint},
    topology::Topology,
};

/// A group is the threads of one container that share an affinity mask, such as a rank and its loader workers.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub mask: CpuSet,
    /// Demand is the recent peak of the group's use plus its run-queue wait.
    pub demand_cpus: f64,
    pub used_cpus: f64,
    /// Each NUMA node maps to the share of the group's use that is on it.
    pub residency: BTreeMap<usize, f64>,
}

#[derive(Clone, Debug, Default)]
pub struct Trainer {
    pub groups: Vec<Group>,
    /// The kubelet gave these CPUs to the trainer's containers alone.
    pub exclusive: CpuSet,
    pub min_cores: usize,
    /// A trainer that is warming up or has not opted in fully keeps its whole CPU request, which is given here.
    pub keeps_cpus: Option<f64>,
    /// Each of the trainer's GPUs is listed by its NUMA node.
    pub gpu_nodes: Vec<usize>,
    /// A BestEffort trainer has no more CPU weight than borrowers, so they never share its cores.
    pub is_best_effort: bool,
}

/// Neighbours are everything on the node that neither lends nor borrows.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    /// These CPUs are exclusive to pods that nobody opted in.
    pub exclusive: CpuSet,
    /// Pods that nobody opted in keep this many CPUs in the shared pool, however idle they are.
    pub requested_cpus: f64,
    /// The neighbouring pods use this much of the shared pool.
    pub used_cpus: f64,
    /// These groups of the neighbours' threads are bound to a part of the shared pool.
    pub bound: Vec<Group>,
    /// These CPUs are set aside for the host, isolated, or busy with interrupts.
    pub reserved: CpuSet,
    /// The host uses this many CPUs outside all pods.
    pub host_cpus: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Borrower {
    /// The floor of dedicated cores is zero for offline work.
    pub min_cores: usize,
    /// The borrower could use this many dedicated cores now.
    pub wanted_cores: usize,
    pub offline_slots: usize,
    /// The borrower may have at most this many cores. Offline work has no limit unless its namespace has.
    pub max_cores: Option<usize>,
    /// Spare cores go to the highest priority, and are shared among equals.
    pub priority: i32,
    /// A borrower may share training's cores only if its CPU weight is the lowest there is.
    pub may_soak: bool,
    /// The borrower keeps its current grant where it can.
    pub current: Grant,
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub topology: &'a Topology,
    pub trainers: Vec<Trainer>,
    pub neighbours: Neighbours,
    /// Borrowers are served in this order.
    pub borrowers: Vec<Borrower>,
    /// The partition in force is changed as little as possible.
    pub current: &'a Partition,
    pub restraint: Restraint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Grant {
    /// No other borrower is given these whole cores.
    Dedicated(CpuSet),
    /// An online replica that has lost its own cores gets these gaps on training's. It is paused with offline work.
    Displaced(CpuSet),
    /// Offline work gets a part of the offline zone, and the gaps on training's cores that it fills while it soaks.
    Offline { apart: CpuSet, gaps: CpuSet },
    #[default]
    Nothing,
}

impl Grant {
    /// Returns the grant's CPUs at the widest reach.
    pub fn cpus(&self) -> CpuSet {
        self.within(Reach::Soak)
    }

    pub fn within(&self, reach: Reach) -> CpuSet {
        match (*self, reach) {
            (Self::Dedicated(cpus), _) | (Self::Displaced(cpus), Reach::Apart | Reach::Soak) => cpus,
            (Self::Offline { apart, gaps }, Reach::Soak) => apart | gaps,
            (Self::Offline { apart, .. }, Reach::Apart) => apart,
            (Self::Offline { .. } | Self::Displaced(_), Reach::Paused) | (Self::Nothing, _) => CpuSet::default(),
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
    /// Nobody needs this part of the training zone, but it is not lent while its cost cannot be measured.
    pub withheld: CpuSet,
    /// The guard may lend the gaps in this part of the training zone.
    pub gaps: CpuSet,
    /// Online replicas may have at most this many cores.
    pub online_limit: usize,
    /// There is one grant for each borrower.
    pub grants: Vec<Grant>,
    /// A borrower with no cores is held here, since a cpuset cannot be empty.
    pub parking: CpuSet,
}

impl Partition {
    pub fn surplus(&self) -> CpuSet {
        self.online | self.offline
    }
}

pub fn partition(node: &Node) -> Partition {
    let layout = Layout::new(node.topology);
    let exclusive: CpuSet = node.trainers.iter().map(|trainer| trainer.exclusive).collect();
    let neighbours = &node.neighbours;
    let shared_pool = node.topology.cpus() - exclusive - neighbours.exclusive;
    let kept = training::keep(node, &layout, shared_pool);
    let lent = borrowers::lend(node, &layout, &kept, layout.cores(shared_pool));
    let training = layout.cpus(kept.all | lent.withheld);
    // A throttled borrower still runs a little, so it is held where that disturbs the least.
    let busy = [
        neighbours.exclusive,
        layout.cpus(kept.all),
        exclusive,
        neighbours.reserved,
        layout.cpus(kept.guarded | lent.online),
    ];
    let parking = busy.into_iter().fold(node.topology.cpus(), CpuSet::avoiding);
    Partition {
        training,
        online: layout.cpus(lent.online),
        offline: node.topology.cpus() - training - layout.cpus(lent.online),
        withheld: layout.cpus(lent.withheld),
        gaps: layout.cpus(kept.all - kept.guarded),
        online_limit: lent.online_limit,
        grants: lent.grants,
        parking: parking.iter().take(1).collect(),
    }
}
