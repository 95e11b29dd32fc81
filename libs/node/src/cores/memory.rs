//! Reads how the node's memory is used, and remembers which borrowers it has room for.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_policy::cores::memory::{Claim, Memory, Owner, Pressure, Usage};

use super::{Cgroups, Host, Plan, cgroups::Knob};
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
}

impl MemoryBudget {
    /// Starts from the borrowers that an earlier agent admitted.
    pub fn new(admitted: HashSet<String>) -> Self {
        Self { admitted, ..Self::default() }
    }

    pub fn watch_pressure(&mut self, host: &Host) {
        self.pressure = of_node(&host.procfs).pressure(self.pressure);
    }

    pub fn admit(&mut self, host: &Host, now: Duration, plan: &Plan, paths: &HashMap<String, PathBuf>, is_new: bool) {
        if !is_new && now < self.next_admission {
            return;
        }
        self.next_admission = now + ADMISSION_PERIOD;
        let usage = |uid: &String| paths.get(uid).and_then(|path| of_group(&host.cgroups, path)).unwrap_or_default();
        let mut memory = of_node(&host.procfs);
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

/// Reads the node's memory. A node whose figures cannot be read has nothing to spare.
fn of_node(procfs: &Path) -> Memory {
    let text = read_text(&procfs.join("meminfo")).unwrap_or_default();
    let bytes = |key| field(&text, key).unwrap_or(0) << 10;
    Memory { total: bytes("MemTotal:"), available: bytes("MemAvailable:"), ..Memory::default() }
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
