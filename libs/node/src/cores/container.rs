//! The demand of one container's threads, in groups that share an affinity mask.
//!
//! A trainer has hundreds of threads, and few are busy. So each look reads only those and the container's total.
//! All are swept once a second, and at once when the total shows that others have woken.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    time::Duration,
};

use gleaner_policy::cores::{
    cpuset::CpuSet,
    demand::{CpuTime, Demand, Tuning, weight},
    partition::Group,
};

use super::{Host, cgroups::Knob, counters::Usage, threads::Thread};
use crate::error::read_text;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
const SHORTEST_SWEEP_PERIOD: Duration = Duration::from_millis(100);
/// A thread that used or waited for this share of a CPU is busy, and counts as such for a while.
const BUSY_CPUS: f64 = 0.02;
const BUSY_FOR: Duration = Duration::from_secs(10);
/// If the other threads use this many CPUs, some have woken.
const WOKEN_CPUS: f64 = 0.4;
/// These bound the time that one container can take from the agent. The use of threads that are beyond them is shared
/// out among the groups, and threads with further masks count as unbound.
const MOST_THREADS: usize = 8192;
const MOST_BUSY: usize = 512;
const MOST_MASKS: usize = 256;
const MOST_PLACED_AT_ONCE: usize = 512;
/// The figures that people see, and a group's shares of the NUMA nodes, are smoothed with this time constant.
const SLOW: Duration = Duration::from_secs(10);

pub(super) struct Container {
    path: PathBuf,
    tuning: Tuning,
    usage: Usage,
    /// The CFS quota is in CPUs.
    quota: f64,
    pub cpuset: CpuSet,
    threads: HashMap<u32, Followed>,
    busy: Vec<u32>,
    pub groups: BTreeMap<CpuSet, Metered>,
    looked_at: Duration,
    swept_at: Option<Duration>,
    used_since_sweep: Duration,
    /// Busy threads' time has run this many seconds ahead of the container's, as the two are not read at once.
    lead: f64,
}

struct Followed {
    thread: Thread,
    /// `counted` holds the thread's totals as far as its group has been given them, and `swept` as of the last sweep.
    counted: CpuTime,
    swept: CpuTime,
    busy_until: Duration,
}

pub(super) struct Metered {
    demand: Demand,
    totals: CpuTime,
    observed: CpuTime,
    /// The group gets this share of the container's use that busy threads do not explain.
    share_of_rest: f64,
    /// The group has recently used this many CPUs on each NUMA node.
    residency: BTreeMap<usize, f64>,
    had_threads_at: Duration,
    pub used_cpus: f64,
    pub waiting_cpus: f64,
    /// The group has been starved since this time. It stays set until the engine has dealt with that.
    pub starved_since: Option<Duration>,
}

/// This tallies the seconds of CPU that one group's threads used between two sweeps.
#[derive(Default)]
struct Swept {
    by_numa_node: BTreeMap<usize, f64>,
    of_quiet_threads: f64,
}

impl Container {
    pub fn open(host: &Host, path: PathBuf, tuning: Tuning, now: Duration) -> Option<Self> {
        Some(Self {
            usage: Usage::open(&host.cgroups, &path)?,
            path,
            tuning,
            quota: f64::INFINITY,
            cpuset: CpuSet::default(),
            threads: HashMap::new(),
            busy: Vec::new(),
            groups: BTreeMap::new(),
            looked_at: now,
            swept_at: None,
            used_since_sweep: Duration::ZERO,
            lead: 0.0,
        })
    }

    /// Updates each group's demand. Returns `None` once the container has gone.
    pub fn look(&mut self, host: &Host, now: Duration) -> Option<()> {
        let elapsed = now - std::mem::replace(&mut self.looked_at, now);
        let used = self.usage.take()?;
        self.used_since_sweep += used;
        let rest = used.as_secs_f64() - self.read_busy_threads(elapsed).as_secs_f64() - self.lead;
        self.lead = (-rest).clamp(0.0, 0.05);

        let since_sweep = self.swept_at.map_or(Duration::MAX, |at| now - at);
        let have_woken = rest > WOKEN_CPUS * elapsed.as_secs_f64() && since_sweep >= SHORTEST_SWEEP_PERIOD;
        if have_woken || since_sweep >= SWEEP_PERIOD {
            self.sweep(host, now, have_woken.then_some(elapsed));
        }
        for group in self.groups.values_mut() {
            group.totals.used += Duration::from_secs_f64(rest.max(0.0) * group.share_of_rest);
            group.observe(now, elapsed, self.quota);
        }
        Some(())
    }

    /// Reads the busy threads, and returns the time that they have used.
    fn read_busy_threads(&mut self, elapsed: Duration) -> Duration {
        let mut used = Duration::ZERO;
        for id in &self.busy {
            let Some(followed) = self.threads.get_mut(id) else { continue };
            let Some(growth) = followed.thread.read() else {
                self.threads.remove(id);
                continue;
            };
            used += growth.used;
            if let Some(group) = self.groups.get_mut(&followed.thread.mask) {
                group.totals += followed.counted.catch_up(followed.thread.totals, elapsed);
            }
        }
        used
    }

    /// Reads all the threads and regroups them. `woken_within` is the time within which quiet threads have just become
    /// busy, if any have.
    fn sweep(&mut self, host: &Host, now: Duration, woken_within: Option<Duration>) {
        let cgroups = &host.cgroups;
        let elapsed = self.swept_at.replace(now).map(|at| now - at);
        let quotas = self.path.ancestors().take(3).filter_map(|group| cgroups.quota(group));
        self.quota = quotas.fold(f64::INFINITY, f64::min);
        let cpuset = cgroups.effective_cpus(&self.path).unwrap_or_else(|_| host.topology.cpus());
        let has_cpuset_changed = std::mem::replace(&mut self.cpuset, cpuset) != cpuset;

        let list = read_text(&cgroups.path(&self.path, Knob::THREADS)).unwrap_or_default();
        let mut before = std::mem::take(&mut self.threads);
        let mut swept = BTreeMap::<CpuSet, Swept>::new();
        let mut placed = 0;
        self.busy.clear();
        for id in list.lines().filter_map(|id| id.parse().ok()).take(MOST_THREADS) {
            let known = before.remove(&id);
            let Some(mut followed) =
                known.or_else(|| (placed < MOST_PLACED_AT_ONCE).then(|| Followed::open(host, id))?)
            else {
                continue;
            };
            let was_busy = !followed.busy_until.is_zero();
            let Some(growth) = followed.sweep(now, elapsed, self.busy.len() < MOST_BUSY) else { continue };
            if has_cpuset_changed {
                followed.thread.forget_place();
            }
            if placed < MOST_PLACED_AT_ONCE && followed.thread.may_have_moved(now) {
                placed += 1;
                let Some(()) = followed.thread.place(now, &host.topology) else { continue };
            }
            if self.groups.len() >= MOST_MASKS && !self.groups.contains_key(&followed.thread.mask) {
                followed.thread.mask = cpuset;
            }
            let mask = followed.thread.mask;
            let tuning = self.tuning;
            let group = self.groups.entry(mask).or_insert_with(|| Metered::new(tuning));
            let tally = swept.entry(mask).or_default();
            *tally.by_numa_node.entry(followed.thread.numa_node).or_default() += growth.used.as_secs_f64();
            if !was_busy {
                tally.of_quiet_threads += growth.used.as_secs_f64();
                let has_woken = !followed.busy_until.is_zero();
                group.totals.waited += woken_within.filter(|_| has_woken).unwrap_or_default().min(growth.waited);
                followed.counted = followed.thread.totals;
            }
            self.busy.extend((!followed.busy_until.is_zero()).then_some(id));
            self.threads.insert(id, followed);
        }
        // Where threads cannot be seen, as in a sandboxed runtime, the container is one group.
        if swept.is_empty() {
            self.groups.entry(cpuset).or_insert_with(|| Metered::new(self.tuning));
            swept.insert(cpuset, Swept::default());
        }
        self.share_out(now, elapsed.unwrap_or_default(), &swept);
    }

    /// Divides the use that busy threads do not explain among the groups. Threads that came and went unseen are taken
    /// to have been like the rest.
    fn share_out(&mut self, now: Duration, elapsed: Duration, swept: &BTreeMap<CpuSet, Swept>) {
        let used = |tally: &Swept| tally.by_numa_node.values().sum::<f64>() + 1e-9;
        let seen: f64 = swept.values().map(used).sum();
        let unseen = (std::mem::take(&mut self.used_since_sweep).as_secs_f64() - seen).max(1e-9);
        let rest = |tally: &Swept| tally.of_quiet_threads + unseen * used(tally) / seen;
        let all_the_rest: f64 = swept.values().map(rest).sum();
        let weight = weight(elapsed, SLOW);
        for (mask, group) in &mut self.groups {
            group.share_of_rest = swept.get(mask).map_or(0.0, |tally| rest(tally) / all_the_rest);
            group.residency.values_mut().for_each(|cpus| *cpus *= 1.0 - weight);
            let Some(tally) = swept.get(mask) else { continue };
            group.had_threads_at = now;
            for (node, seconds) in tally.by_numa_node.iter().filter(|_| !elapsed.is_zero()) {
                *group.residency.entry(*node).or_default() += weight * seconds / elapsed.as_secs_f64();
            }
        }
        // Loader workers are made anew for each epoch, so a group outlives its threads for a while.
        self.groups.retain(|_, group| now - group.had_threads_at <= self.tuning.hold);
    }
}

impl Followed {
    fn open(host: &Host, id: u32) -> Option<Self> {
        let (counted, swept, busy_until) = Default::default();
        Some(Self { thread: Thread::open(&host.procfs, id)?, counted, swept, busy_until })
    }

    /// Returns what the thread has done since the last sweep, which was `elapsed` ago. `busy_until` is left at zero
    /// unless the thread is busy.
    fn sweep(&mut self, now: Duration, elapsed: Option<Duration>, may_be_busy: bool) -> Option<CpuTime> {
        if self.busy_until.is_zero() {
            self.thread.read()?;
        }
        let growth = self.thread.totals.since(std::mem::replace(&mut self.swept, self.thread.totals));
        let Some(elapsed) = elapsed else { return Some(CpuTime::default()) };
        // A thread that has only just woken has had little of the period in which to show it.
        let threshold = elapsed.min(SHORTEST_SWEEP_PERIOD * 2).mul_f64(BUSY_CPUS);
        if may_be_busy && growth.used + growth.waited.min(growth.used * 4) >= threshold {
            self.busy_until = now + BUSY_FOR;
        } else if !may_be_busy || now >= self.busy_until {
            self.busy_until = Duration::ZERO;
        }
        Some(growth)
    }
}

impl Metered {
    fn new(tuning: Tuning) -> Self {
        Self {
            demand: Demand::new(tuning),
            totals: CpuTime::default(),
            observed: CpuTime::default(),
            share_of_rest: 0.0,
            residency: BTreeMap::new(),
            had_threads_at: Duration::ZERO,
            used_cpus: 0.0,
            waiting_cpus: 0.0,
            starved_since: None,
        }
    }

    pub fn group(&self, mask: CpuSet) -> Group {
        let all = self.residency.values().sum::<f64>().max(f64::MIN_POSITIVE);
        let residency = self.residency.iter().map(|(node, cpus)| (*node, cpus / all)).collect();
        Group { mask, demand_cpus: self.demand.cpus(), used_cpus: self.demand.used_cpus(), residency }
    }

    fn observe(&mut self, now: Duration, elapsed: Duration, quota: f64) {
        let starved_since = self.demand.observe(now, self.totals, quota);
        self.starved_since = self.starved_since.or(starved_since);
        let growth = self.totals.since(std::mem::replace(&mut self.observed, self.totals));
        if !elapsed.is_zero() {
            let weight = weight(elapsed, SLOW);
            self.used_cpus += weight * (growth.used.div_duration_f64(elapsed) - self.used_cpus);
            self.waiting_cpus += weight * (growth.waited.div_duration_f64(elapsed) - self.waiting_cpus);
        }
    }
}
