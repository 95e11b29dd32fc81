//! One thread's CPU time, run-queue wait and affinity, from procfs.
//!
//! `cpu.pressure` would be cheaper, but it is averaged over busy CPUs and so hides one starved rank. It is also
//! missing on some kernels, and drops short stalls at 100 Hz.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_policy::cores::{cpuset::CpuSet, demand::CpuTime, topology::Topology};

use super::counters::read_start;

/// A thread's mask is read again once it has used this much CPU time, or after `PLACED_FOR` if it has run at all.
const PLACED_FOR_USE: Duration = Duration::from_millis(5);
const PLACED_FOR: Duration = Duration::from_secs(30);

pub(super) struct Thread {
    folder: PathBuf,
    schedstat: File,
    /// The kernel reported these totals at the last reading.
    pub totals: CpuTime,
    pub mask: CpuSet,
    /// The thread last ran on this NUMA node.
    pub numa_node: usize,
    /// The mask and the NUMA node were read at this time, when the thread had used this much CPU time.
    placed: Option<(Duration, Duration)>,
}

impl Thread {
    pub fn open(procfs: &Path, id: u32) -> Option<Self> {
        let folder = procfs.join(format!("{id}/task/{id}"));
        let schedstat = File::open(folder.join("schedstat")).ok()?;
        let (totals, mask) = Default::default();
        Some(Self { folder, schedstat, totals, mask, numa_node: 0, placed: None })
    }

    /// Updates the thread's totals and returns their growth, or `None` once it has ended.
    pub fn read(&mut self) -> Option<CpuTime> {
        let mut buffer = [0; 64];
        let mut numbers = read_start(&self.schedstat, &mut buffer)?.split_ascii_whitespace();
        let mut next = || numbers.next()?.parse().ok().map(Duration::from_nanos);
        let totals = CpuTime { used: next()?, waited: next()? };
        Some(totals.since(std::mem::replace(&mut self.totals, totals)))
    }

    pub fn may_have_moved(&self, now: Duration) -> bool {
        self.placed.is_none_or(|(at, used)| {
            let since = self.totals.used.saturating_sub(used);
            since >= PLACED_FOR_USE || (!since.is_zero() && now - at >= PLACED_FOR)
        })
    }

    /// Marks the mask as stale. A change to the container's cpuset moves even a thread that sleeps.
    pub fn forget_place(&mut self) {
        self.placed = None;
    }

    /// Reads the thread's mask and NUMA node. Returns `None` once it has ended.
    pub fn place(&mut self, now: Duration, topology: &Topology) -> Option<()> {
        let status = self.text("status")?;
        let mask: CpuSet = status.rsplit_once("Cpus_allowed_list:")?.1.lines().next()?.parse().ok()?;
        // The field `processor` is the 37th after the thread's name.
        let cpu = self.text("stat")?.rsplit_once(')')?.1.split_ascii_whitespace().nth(36)?.parse().ok()?;
        self.mask = mask & topology.cpus();
        self.numa_node = topology.numa_node_of(cpu).unwrap_or(0);
        self.placed = Some((now, self.totals.used));
        Some(())
    }

    /// Reads `stat` or `status`. Both hold the thread's name, which need not be UTF-8.
    fn text(&self, file: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.folder.join(file)).ok()?).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use rustix::thread::{CpuSet as KernelSet, gettid, sched_getcpu, sched_setaffinity};

    use super::*;
    use crate::cores::read_topology;

    #[test]
    fn reads_a_real_thread_whatever_its_name() {
        let check = || {
            let topology = read_topology("/sys".as_ref()).unwrap();
            let cpu = sched_getcpu();
            let mut only = KernelSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only).unwrap();
            fs::write("/proc/thread-self/comm", b") 1 \xff) x").unwrap();
            let mut thread = Thread::open("/proc".as_ref(), gettid().as_raw_pid() as u32).unwrap();
            std::thread::sleep(Duration::from_millis(1));
            assert!(!thread.read().unwrap().used.is_zero());
            thread.place(Duration::ZERO, &topology).unwrap();
            assert_eq!(
                (thread.mask, Some(thread.numa_node)),
                ([cpu].into_iter().collect(), topology.numa_node_of(cpu))
            );
        };
        std::thread::spawn(check).join().unwrap();
    }
}
