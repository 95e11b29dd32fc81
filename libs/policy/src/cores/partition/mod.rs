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

/// The threads of one container that share an affinity mask, such as a rank and its loader workers.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub mask: CpuSet,
    /// The recent peak of its use plus its run-queue wait.
    pub demand_cpus: f64,
    pub used_cpus: f64,
    /// The share of its use on each NUMA node.
    pub residency: BTreeMap<usize, f64>,
}

#[derive(Clone, Debug, Default)]
pub struct Trainer {
    pub groups: Vec<Group>,
    /// The CPUs that the kubelet gave to its containers alone.
    pub exclusive: CpuSet,
    pub min_cores: usize,
    /// Its CPU request, if it must keep all of it because it is young or has not opted in fully.
    pub keeps_cpus: Option<f64>,
    /// The NUMA node of each of its GPUs.
    pub gpu_nodes: Vec<usize>,
    /// A BestEffort trainer has no more CPU weight than borrowers, so they never share its cores.
    pub is_best_effort: bool,
}

/// Everything on the node that neither lends nor borrows.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    /// The exclusive CPUs of pods that nobody opted in.
    pub exclusive: CpuSet,
    /// The CPUs that those pods keep in the shared pool, however idle they are.
    pub requested_cpus: f64,
    /// What they use of the shared pool.
    pub used_cpus: f64,
    /// Their threads that are bound to a part of the shared pool.
    pub bound: Vec<Group>,
    /// The CPUs that are set aside for the host, isolated, or busy with interrupts.
    pub reserved: CpuSet,
    /// What the host uses outside all pods.
    pub host_cpus: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Borrower {
    /// Its floor of dedicated cores, which is zero for offline work.
    pub min_cores: usize,
    /// The dedicated cores that it could use now.
    pub wanted_cores: usize,
    pub offline_slots: usize,
    /// The most cores that it may have. Offline work has no limit unless its namespace has.
    pub max_cores: Option<usize>,
    /// Spare cores go to the highest, and are shared among equals.
    pub priority: i32,
    /// True if its CPU weight is the lowest there is, so that it may share training's cores.
    pub may_soak: bool,
    /// What it has now, which it keeps where it can.
    pub current: Grant,
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub topology: &'a Topology,
    pub trainers: Vec<Trainer>,
    pub neighbours: Neighbours,
    /// In the order in which they are served.
    pub borrowers: Vec<Borrower>,
    /// The partition in force, which moves as little as it can.
    pub current: &'a Partition,
    pub restraint: Restraint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Grant {
    /// Whole cores that no other borrower is given.
    Dedicated(CpuSet),
    /// Gaps on training's cores, for an online replica that has lost its own. It is paused with offline work.
    Displaced(CpuSet),
    /// A part of the offline zone, and the gaps on training's cores that it fills while it soaks.
    Offline { apart: CpuSet, gaps: CpuSet },
    #[default]
    Nothing,
}

impl Grant {
    /// The CPUs that it has at the widest reach.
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
    /// The part of the training zone that nobody needs, but that is not lent while its cost cannot be measured.
    pub withheld: CpuSet,
    /// The part of the training zone whose gaps the guard may lend.
    pub gaps: CpuSet,
    /// The most cores that online replicas may have.
    pub online_limit: usize,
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
