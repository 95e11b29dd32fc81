//! The node, and the CPU time that is spent on it outside all pods.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use gleaner_policy::cores::{cpuset::CpuSet, demand::weight, topology::Topology};

use super::Cgroups;
use crate::error::read_text;

/// The host's load is read only this often, since `/proc/stat` is slow to generate on a large node.
const PERIOD: Duration = Duration::from_secs(2);
/// The load is smoothed over this long, since bursts such as a container's start are not worth moving cores for.
const SMOOTHING: Duration = Duration::from_secs(20);
/// A CPU is reserved for the host once interrupts take the first share of it, until they take less than the second.
const INTERRUPTED: (f64, f64) = (0.5, 0.3);
/// `/proc/stat` counts in units of this many seconds, whatever the kernel's own tick.
const USER_TICK: f64 = 0.01;

pub struct Host {
    pub cgroups: Cgroups,
    pub topology: Topology,
    /// The kernel keeps these CPUs from the scheduler.
    pub isolated: CpuSet,
    /// procfs is mounted here, usually at `/proc`.
    pub procfs: PathBuf,
    /// sysfs is mounted here, usually at `/sys`.
    pub sysfs: PathBuf,
}

/// Holds one CPU's totals, in seconds.
#[derive(Clone, Copy, Default)]
struct Totals {
    busy: f64,
    interrupts: f64,
}

#[derive(Default)]
pub(super) struct HostLoad {
    last: Option<(Duration, BTreeMap<usize, Totals>)>,
    /// Pods have used this much CPU time since the last reading.
    pub of_pods: Duration,
    cpus: f64,
    interrupt_shares: BTreeMap<usize, f64>,
    pub interrupted: CpuSet,
}

impl HostLoad {
    /// Returns the number of CPUs that daemons, kernel threads and interrupts use.
    pub fn cpus(&self) -> f64 {
        self.cpus.max(0.0)
    }

    pub fn measure(&mut self, host: &Host, now: Duration) {
        if self.last.as_ref().is_some_and(|(at, _)| now - *at < PERIOD) {
            return;
        }
        let totals = parse(&read_text(&host.procfs.join("stat")).unwrap_or_default());
        let of_pods = std::mem::take(&mut self.of_pods).as_secs_f64();
        let Some((then, before)) = self.last.replace((now, totals.clone())) else { return };
        let seconds = (now - then).as_secs_f64();
        let weight = weight(now - then, SMOOTHING);
        let mut busy = 0.0;
        for cpu in host.topology.cpus().iter() {
            let Some((totals, before)) = totals.get(&cpu).zip(before.get(&cpu)) else { continue };
            busy += totals.busy - before.busy;
            let share = self.interrupt_shares.entry(cpu).or_default();
            *share += weight * ((totals.interrupts - before.interrupts) / seconds - *share);
        }
        self.cpus += weight * ((busy - of_pods) / seconds - self.cpus);
        let threshold = |cpu| if self.interrupted.contains(cpu) { INTERRUPTED.1 } else { INTERRUPTED.0 };
        let interrupted = self.interrupt_shares.iter().filter(|(cpu, share)| **share >= threshold(**cpu));
        self.interrupted = interrupted.map(|(cpu, _)| *cpu).collect();
    }
}

fn parse(stat: &str) -> BTreeMap<usize, Totals> {
    let of_line = |line: &str| {
        let (cpu, rest) = line.strip_prefix("cpu")?.split_once(' ')?;
        let ticks: Vec<f64> = rest.split(' ').filter_map(|ticks| ticks.parse().ok()).collect();
        let [user, nice, system, _idle, _iowait, irq, softirq] = ticks.first_chunk()?.map(|it| it * USER_TICK);
        Some((cpu.parse().ok()?, Totals { busy: user + nice + system + irq + softirq, interrupts: irq + softirq }))
    };
    stat.lines().filter_map(of_line).collect()
}
