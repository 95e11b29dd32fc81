//! The node's cores, from the kernel's sibling lists.

use std::path::Path;

use gleaner_policy::cores::{
    cpuset::CpuSet,
    topology::{Core, Topology},
};

use crate::{Error, Result, error::read_text};

/// Reads the node's cores from `sysfs`, which is usually `/sys`.
pub fn read_topology(sysfs: &Path) -> Result<Topology> {
    let folder = sysfs.join("devices/system/cpu");
    let online = read_cpus(&folder.join("online"))?;
    let mut cores = Vec::new();
    for cpu in online.iter() {
        let folder = folder.join(format!("cpu{cpu}"));
        let cpus = read_cpus(&folder.join("topology/thread_siblings_list"))? & online;
        if cpus.iter().next() == Some(cpu) {
            // Without a third level of cache, every core counts as sharing one.
            let cache = read_cpus(&folder.join("cache/index3/shared_cpu_list")).ok().and_then(|it| it.iter().next());
            cores.push(Core { cpus, numa_node: numa_node(&folder)?, cache: cache.unwrap_or(0) });
        }
    }
    Ok(Topology { cores })
}

/// Returns the CPUs that `isolcpus` has taken from the scheduler.
pub fn read_isolated(sysfs: &Path) -> CpuSet {
    read_cpus(&sysfs.join("devices/system/cpu/isolated")).unwrap_or_default()
}

pub(super) fn read_cpus(path: &Path) -> Result<CpuSet> {
    read_text(path)?.parse().map_err(|error| Error::malformed(path, error))
}

/// Returns a CPU's NUMA node, or 0 on a kernel without NUMA, which has no `nodeN` link.
fn numa_node(cpu_folder: &Path) -> Result<usize> {
    let mut entries = cpu_folder.read_dir().map_err(Error::io(cpu_folder))?.flatten();
    Ok(entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siblings_need_not_be_adjacent_or_online() {
        let sysfs = tempfile::tempdir().unwrap();
        let folder = sysfs.path().join("devices/system/cpu");
        for (cpu, siblings, node) in [(0, "0,2", 0), (1, "1,3", 1), (2, "0,2", 0)] {
            std::fs::create_dir_all(folder.join(format!("cpu{cpu}/node{node}"))).unwrap();
            std::fs::create_dir_all(folder.join(format!("cpu{cpu}/topology"))).unwrap();
            std::fs::write(folder.join(format!("cpu{cpu}/topology/thread_siblings_list")), siblings).unwrap();
        }
        std::fs::create_dir_all(folder.join("cpu1/cache/index3")).unwrap();
        std::fs::write(folder.join("cpu1/cache/index3/shared_cpu_list"), "1,3\n").unwrap();
        std::fs::write(folder.join("online"), "0-2\n").unwrap();
        let cores = read_topology(sysfs.path()).unwrap().cores;
        let cores: Vec<_> = cores.iter().map(|core| (core.cpus.to_string(), core.numa_node, core.cache)).collect();
        assert_eq!(cores, [("0,2".into(), 0, 0), ("1".into(), 1, 1)]);
    }
}
