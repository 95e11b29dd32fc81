//! Reads how the node's memory is used, and remembers which borrowers it has room for.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_policy::cores::memory::{Claim, Memory, Owner, Pressure, Usage};

use super::{Cgroups, Host, Plan, cgroups::Knob, topology::read_cpus};
use crate::error::read_text;

/// Admission runs only this often, since reading every pod's statistics is slow. The node's own total
/// is read at each iteration.
const ADMISSION_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct MemoryBudget {
    pub pressure: Pressure,
    /// The borrowers with these UIDs have memory caps that fit on the node.
    pub admitted: HashSet<String>,
    /// This many bytes are left for more borrowers.
    pub free: u64,
    next_admission: Duration,
    /// These are the `meminfo` files of the NUMA nodes that have no CPU.
    cpuless: Vec<PathBuf>,
}

impl MemoryBudget {
    /// Starts from the borrowers that an earlier agent admitted.
    pub fn new(admitted: HashSet<String>) -> Self {
        Self { admitted, ..Self::default() }
    }

    pub fn watch_pressure(&mut self, host: &Host) {
        self.pressure = of_node(&host.procfs, &self.cpuless).pressure(self.pressure);
    }

    pub fn admit(&mut self, host: &Host, now: Duration, plan: &Plan, paths: &HashMap<String, PathBuf>, is_new: bool) {
        if !is_new && now < self.next_admission {
            return;
        }
        self.next_admission = now + ADMISSION_PERIOD;
        // A GPU's memory appears only once its driver has loaded.
        self.cpuless = cpuless_nodes(&host.sysfs);
        let usage = |uid: &String| paths.get(uid).and_then(|path| of_group(&host.cgroups, path)).unwrap_or_default();
        let mut memory = of_node(&host.procfs, &self.cpuless);
        let mut others: HashSet<_> = paths.keys().collect();
        for trainer in &plan.trainers {
            others.remove(&trainer.uid);
            memory.owners.push(Owner { usage: usage(&trainer.uid), request: trainer.memory_bytes, keeps_cache: true });
        }
        for borrower in &plan.borrowers {
            others.remove(&borrower.uid);
            let Usage { total, cache } = usage(&borrower.uid);
            memory.borrowed += total.saturating_sub(cache);
        }
        let sum = |a: Usage, b: Usage| Usage { total: a.total + b.total, cache: a.cache + b.cache };
        let of_others = others.into_iter().map(usage).fold(Usage::default(), sum);
        memory.owners.push(Owner { usage: of_others, request: plan.neighbour_memory_bytes, keeps_cache: false });

        let claims = plan
            .borrowers
            .iter()
            .map(|it| Claim { cap: it.memory_bytes, was_admitted: self.admitted.contains(&it.uid) });
        let admission = memory.admit(&claims.collect::<Vec<_>>());
        let admitted = plan.borrowers.iter().zip(admission.admitted).filter(|(_, is_admitted)| *is_admitted);
        self.admitted = admitted.map(|(borrower, _)| borrower.uid.clone()).collect();
        self.free = admission.free;
    }
}

fn cpuless_nodes(sysfs: &Path) -> Vec<PathBuf> {
    let folder = sysfs.join("devices/system/node");
    let having = |what| read_cpus(&folder.join(what)).unwrap_or_default();
    (having("has_memory") - having("has_cpu")).iter().map(|node| folder.join(format!("node{node}/meminfo"))).collect()
}

/// Reads the node's memory. A node whose figures cannot be read has nothing to spare. That of CPU-less NUMA nodes is
/// left out: on GH200 and GB200 it is the GPUs', and what spills into it is taken from training.
fn of_node(procfs: &Path, cpuless: &[PathBuf]) -> Memory {
    let text = read_text(&procfs.join("meminfo")).unwrap_or_default();
    let bytes = |key| field(&text, key).unwrap_or(0) << 10;
    let mut memory = Memory { total: bytes("MemTotal:"), available: bytes("MemAvailable:"), ..Memory::default() };
    for text in cpuless.iter().filter_map(|path| read_text(path).ok()) {
        // Each line starts with the node's number.
        let bytes = |key| text.find(key).and_then(|start| field(&text[start..], key)).unwrap_or(0) << 10;
        let available = ["MemFree:", "Active(file):", "Inactive(file):"].map(bytes).iter().sum();
        memory.total = memory.total.saturating_sub(bytes("MemTotal:"));
        memory.available = memory.available.saturating_sub(available);
    }
    memory
}

fn of_group(cgroups: &Cgroups, group: &Path) -> Option<Usage> {
    let total = read_text(&cgroups.path(group, Knob::MEMORY_USAGE)).ok()?.parse().ok()?;
    let stat = read_text(&cgroups.path(group, Knob::MEMORY_STAT)).ok()?;
    let keys =
        if cgroups.is_v1() { ["total_active_file", "total_inactive_file"] } else { ["active_file", "inactive_file"] };
    Some(Usage { total, cache: keys.into_iter().filter_map(|key| field(&stat, key)).sum() })
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layout is that of `node_read_meminfo` in Linux's `drivers/base/node.c`. NVIDIA's driver gives a GPU one
    /// node with memory, and empty ones for MIG.
    #[test]
    fn a_gpus_memory_is_not_the_hosts_to_lend() {
        let root = tempfile::tempdir().unwrap();
        let nodes = root.path().join("devices/system/node");
        std::fs::create_dir_all(nodes.join("node1")).unwrap();
        std::fs::write(root.path().join("meminfo"), "MemTotal: 576 kB\nMemAvailable: 100 kB\n").unwrap();
        let read = || {
            let memory = of_node(root.path(), &cpuless_nodes(root.path()));
            (memory.total >> 10, memory.available >> 10, memory.pressure(Pressure::None))
        };
        assert_eq!(read(), (576, 100, Pressure::None));
        let of_gpu = "Node 1 MemTotal:  96 kB\nNode 1 MemFree:  80 kB\nNode 1 Active(file):  1 kB\nNode 1 Inactive(file): 2 kB\n";
        for (file, text) in [("has_cpu", "0\n"), ("has_memory", "0-1\n"), ("node1/meminfo", of_gpu)] {
            std::fs::write(nodes.join(file), text).unwrap();
        }
        assert_eq!(read(), (480, 17, Pressure::Short));
    }
}
