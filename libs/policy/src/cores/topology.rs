//! A node's physical cores.

use crate::cores::cpuset::CpuSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Core {
    /// The CPUs are the core's SMT threads.
    pub cpus: CpuSet,
    pub numa_node: usize,
    /// Cores that share a last-level cache have the same number here.
    pub cache: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub cores: Vec<Core>,
}

impl Topology {
    /// Returns a regular machine whose siblings have adjacent numbers, with a last-level cache for every eight cores.
    pub fn regular(numa_nodes: usize, cores_per_node: usize, threads: usize) -> Self {
        let core = |index: usize| Core {
            cpus: (index * threads..(index + 1) * threads).collect(),
            numa_node: index / cores_per_node,
            cache: index - index % cores_per_node % 8,
        };
        Self { cores: (0..numa_nodes * cores_per_node).map(core).collect() }
    }

    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().map(|core| core.cpus).collect()
    }

    pub fn numa_nodes(&self) -> usize {
        self.cores.iter().map(|core| core.numa_node).collect::<CpuSet>().len()
    }

    pub fn threads_per_core(&self) -> usize {
        self.cores.iter().map(|core| core.cpus.len()).max().unwrap_or(1)
    }

    /// Returns the cores that have any of these CPUs.
    pub fn cores_of(&self, cpus: CpuSet) -> impl Iterator<Item = &Core> {
        self.cores.iter().filter(move |core| core.cpus.overlaps(&cpus))
    }

    /// Returns these CPUs and their siblings.
    pub fn whole_cores(&self, cpus: CpuSet) -> CpuSet {
        self.cores_of(cpus).map(|core| core.cpus).collect()
    }

    /// Returns every CPU of the NUMA nodes for which `is_wanted` holds.
    pub fn numa_cpus(&self, is_wanted: impl Fn(usize) -> bool) -> CpuSet {
        self.cores.iter().filter(|core| is_wanted(core.numa_node)).map(|core| core.cpus).collect()
    }

    pub fn numa_node_of(&self, cpu: usize) -> Option<usize> {
        self.cores.iter().find(|core| core.cpus.contains(cpu)).map(|core| core.numa_node)
    }

    pub fn count_cores(&self, cpus: CpuSet) -> usize {
        self.cores_of(cpus).count()
    }
}
