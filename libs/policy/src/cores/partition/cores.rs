//! Sets of whole cores, which are quicker to deal in than their CPUs.

use std::collections::BTreeMap;

use crate::cores::{
    cpuset::CpuSet,
    topology::{Core, Topology},
};

/// The members of this set are positions in [`Topology::cores`].
pub(super) type Cores = CpuSet;

pub(super) struct Layout<'a> {
    pub topology: &'a Topology,
    pub all: Cores,
    pub numa_nodes: BTreeMap<usize, Cores>,
    core_of_cpu: Vec<Option<usize>>,
}

impl<'a> Layout<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let mut core_of_cpu = vec![None; topology.cpus().iter().last().map_or(0, |last| last + 1)];
        for (index, core) in topology.cores.iter().enumerate() {
            core.cpus.iter().for_each(|cpu| core_of_cpu[cpu] = Some(index));
        }
        let numa_nodes = grouped(topology, |core| core.numa_node);
        Self { topology, all: (0..topology.cores.len()).collect(), numa_nodes, core_of_cpu }
    }

    /// Returns the cores that have any of these CPUs.
    pub fn cores(&self, cpus: CpuSet) -> Cores {
        cpus.iter().filter_map(|cpu| *self.core_of_cpu.get(cpu)?).collect()
    }

    pub fn cpus(&self, cores: Cores) -> CpuSet {
        cores.iter().map(|core| self.topology.cores[core].cpus).collect()
    }

    pub fn numa_node(&self, node: usize) -> Cores {
        self.numa_nodes.get(&node).copied().unwrap_or_default()
    }

    pub fn caches(&self) -> impl Iterator<Item = Cores> + use<> {
        grouped(self.topology, |core| core.cache).into_values()
    }
}

fn grouped(topology: &Topology, key: impl Fn(&Core) -> usize) -> BTreeMap<usize, Cores> {
    let mut groups = BTreeMap::<_, Cores>::new();
    for (index, core) in topology.cores.iter().enumerate() {
        groups.entry(key(core)).or_default().insert(index);
    }
    groups
}

/// Returns up to `count` of these cores. Each preference is followed as far as it can be, and the first counts the
/// most.
pub(super) fn pick(from: Cores, count: usize, preferences: &[Cores]) -> Cores {
    match preferences.split_first() {
        _ if count == 0 => Cores::default(),
        _ if from.len() <= count => from,
        None => from.iter().take(count).collect(),
        Some((preferred, rest)) => {
            let first = pick(from & *preferred, count, rest);
            first | pick(from - *preferred, count - first.len(), rest)
        }
    }
}
