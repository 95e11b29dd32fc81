//! Follows the demand of every pod on the node, and of the host.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_policy::cores::{
    cpuset::CpuSet,
    demand::{CpuTime, Demand, Tuning},
    partition::{Group, Neighbours},
};

use super::{
    Host, Plan, Rank,
    container::{Container, Metered},
    counters::Usage,
    host::HostLoad,
};

/// A neighbour's threads are followed while it uses this many CPUs, since it may be a trainer that binds them.
const BUSY_NEIGHBOUR_CPUS: f64 = 1.0;
/// A neighbour's thread groups that want fewer CPUs than this keep no core. Otherwise a pool with a thread pinned to
/// each core would keep them all.
const BUSY_GROUP_CPUS: f64 = 0.1;
const MOST_CONTAINERS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Trainer,
    Borrower,
    Neighbour,
}

impl Role {
    fn tuning(self, hold: Duration) -> Tuning {
        let smoothing = match self {
            Self::Trainer => Duration::from_millis(200),
            Self::Borrower => Duration::from_secs(2),
            // Neighbours' bursts, such as a container's start, are not worth moving cores for.
            Self::Neighbour => Duration::from_secs(20),
        };
        Tuning { smoothing, hold, is_urgent: self == Self::Trainer }
    }
}

struct Pod {
    role: Role,
    first_seen: Duration,
    usage: Usage,
    /// A neighbour's containers that have exclusive CPUs are metered apart, since they take nothing of the shared pool.
    exclusive: HashMap<PathBuf, Usage>,
    totals: CpuTime,
    demand: Demand,
    /// The pod used this much CPU time between the last two measurements.
    just_used: Duration,
    containers: BTreeMap<PathBuf, Container>,
}

/// Describes a group of threads that was short of CPUs.
pub(super) struct Starvation {
    pub uid: String,
    pub mask: CpuSet,
    pub since: Duration,
}

pub(super) struct Meter {
    hold: Duration,
    pods: HashMap<String, Pod>,
    host: HostLoad,
    /// These CPUs lie outside the parent cgroup of all pods.
    outside_pods: CpuSet,
    watched_at: Option<Duration>,
}

impl Meter {
    pub fn new(hold: Duration) -> Self {
        Self {
            hold,
            pods: HashMap::new(),
            host: HostLoad::default(),
            outside_pods: CpuSet::default(),
            watched_at: None,
        }
    }

    /// Starts and stops following pods and their containers.
    pub fn survey(&mut self, host: &Host, now: Duration, plan: &Plan, paths: &HashMap<String, PathBuf>) {
        let mut before = std::mem::take(&mut self.pods);
        for (uid, path) in paths {
            let role = match () {
                () if plan.trainers.iter().any(|trainer| trainer.uid == *uid) => Role::Trainer,
                () if plan.borrowers.iter().any(|borrower| borrower.uid == *uid) => Role::Borrower,
                () => Role::Neighbour,
            };
            let tuning = role.tuning(self.hold);
            let known = before.remove(uid).filter(|pod| pod.role == role);
            if let Some(mut pod) = known.or_else(|| Pod::open(host, now, path, role, tuning)) {
                pod.survey(host, now, path, plan.foreign_exclusive, tuning);
                self.pods.insert(uid.clone(), pod);
            }
        }
        let for_pods = paths.values().next().and_then(|pod| host.cgroups.cpus_for_pods(pod));
        self.outside_pods = for_pods.map(|cpus| host.topology.cpus() - cpus).unwrap_or_default();
    }

    /// Samples trainers' threads. Returns true if a group of them is starved.
    pub fn watch(&mut self, host: &Host, now: Duration) -> bool {
        let is_new = self.watched_at.replace(now) != Some(now);
        let mut is_starved = false;
        for pod in self.pods.values_mut().filter(|pod| pod.role == Role::Trainer) {
            pod.containers.retain(|_, container| !is_new || container.look(host, now).is_some());
            is_starved |= pod.groups().any(|(_, group)| group.starved_since.is_some());
        }
        is_starved
    }

    /// Measures borrowers, and after a survey every pod. A pod that cannot be read is forgotten, so a trainer then
    /// counts as new and keeps its request.
    pub fn measure(&mut self, host: &Host, now: Duration, is_survey: bool) {
        self.pods.retain(|_, pod| {
            if pod.role != Role::Borrower && !is_survey {
                return true;
            }
            pod.measure(host, now).inspect(|used| self.host.of_pods += *used).is_some()
        });
        if is_survey && !self.pods.is_empty() {
            self.host.measure(host, now);
        }
    }

    pub fn take_starvations(&mut self) -> Vec<Starvation> {
        let mut starvations = Vec::new();
        for (uid, pod) in &mut self.pods {
            for (mask, group) in pod.containers.values_mut().flat_map(|container| &mut container.groups) {
                starvations.extend(group.starved_since.take().map(|since| Starvation {
                    uid: uid.clone(),
                    mask: *mask,
                    since,
                }));
            }
        }
        starvations
    }

    /// Returns a borrower's recent peak use, in CPUs.
    pub fn cpus(&self, uid: &str) -> f64 {
        self.pods.get(uid).map_or(0.0, |pod| pod.demand.cpus())
    }

    pub fn just_used(&self, uid: &str) -> Duration {
        self.pods.get(uid).map_or(Duration::ZERO, |pod| pod.just_used)
    }

    /// Returns true if a trainer has been watched for long enough to have shown a peak.
    pub fn is_settled(&self, uid: &str, now: Duration) -> bool {
        self.pods.get(uid).is_some_and(|pod| now - pod.first_seen >= self.hold && !pod.containers.is_empty())
    }

    pub fn groups(&self, uid: &str) -> Vec<Group> {
        self.pods.get(uid).into_iter().flat_map(Pod::groups).map(|(mask, group)| group.group(*mask)).collect()
    }

    pub fn ranks(&self, uid: &str) -> impl Iterator<Item = Rank> {
        let groups = self.pods.get(uid).into_iter().flat_map(Pod::groups);
        groups.map(|(mask, group)| Rank { mask: *mask, used_cpus: group.used_cpus, waiting_cpus: group.waiting_cpus })
    }

    pub fn neighbours(&self, host: &Host, plan: &Plan) -> Neighbours {
        let pods = || self.pods.values().filter(|pod| pod.role == Role::Neighbour);
        let containers = pods().flat_map(|pod| pod.containers.values());
        let bound = containers.flat_map(|it| it.groups.iter().filter(|(mask, _)| **mask != it.cpuset));
        let mut bound: Vec<_> =
            bound.map(|(mask, group)| group.group(*mask)).filter(|it| it.demand_cpus >= BUSY_GROUP_CPUS).collect();
        // The partition must not depend on the order of a hash map.
        bound.sort_by_key(|group| group.mask);
        Neighbours {
            exclusive: plan.foreign_exclusive,
            requested_cpus: plan.neighbour_cpus,
            used_cpus: pods().map(|pod| pod.demand.cpus()).sum(),
            bound,
            reserved: plan.reserved | host.isolated | self.outside_pods | self.host.interrupted,
            host_cpus: self.host.cpus(),
        }
    }
}

impl Pod {
    fn open(host: &Host, now: Duration, path: &Path, role: Role, tuning: Tuning) -> Option<Self> {
        Some(Self {
            role,
            first_seen: now,
            usage: Usage::open(&host.cgroups, path)?,
            exclusive: HashMap::new(),
            totals: CpuTime::default(),
            demand: Demand::new(tuning),
            just_used: Duration::ZERO,
            containers: BTreeMap::new(),
        })
    }

    fn groups(&self) -> impl Iterator<Item = (&CpuSet, &Metered)> {
        self.containers.values().flat_map(|container| &container.groups)
    }

    fn survey(&mut self, host: &Host, now: Duration, path: &Path, foreign_exclusive: CpuSet, tuning: Tuning) {
        let is_neighbour = self.role == Role::Neighbour;
        let follows_threads = self.role == Role::Trainer || (is_neighbour && self.demand.cpus() >= BUSY_NEIGHBOUR_CPUS);
        let may_be_exclusive = is_neighbour && !foreign_exclusive.is_empty();
        let group = (follows_threads || may_be_exclusive).then(|| host.cgroups.pod_group(path)).flatten();
        let mut exclusive = std::mem::take(&mut self.exclusive);
        let mut containers = std::mem::take(&mut self.containers);
        for leaf in group.iter().flat_map(|group| group.leaves()).take(MOST_CONTAINERS) {
            if may_be_exclusive && host.cgroups.effective_cpus(leaf).is_ok_and(|it| it.is_subset(&foreign_exclusive)) {
                let usage = exclusive.remove(leaf).or_else(|| Usage::open(&host.cgroups, leaf));
                self.exclusive.extend(usage.map(|usage| (leaf.clone(), usage)));
            } else if follows_threads {
                let container = containers.remove(leaf).or_else(|| Container::open(host, leaf.clone(), tuning, now));
                self.containers.extend(container.map(|container| (leaf.clone(), container)));
            }
        }
    }

    /// Returns what the whole pod has used since the last call.
    fn measure(&mut self, host: &Host, now: Duration) -> Option<Duration> {
        self.just_used = self.usage.take()?;
        let on_own_cpus = self.exclusive.values_mut().filter_map(Usage::take).sum();
        self.totals.used += self.just_used.saturating_sub(on_own_cpus);
        self.demand.observe(now, self.totals, f64::INFINITY);
        if self.role == Role::Neighbour {
            self.containers.retain(|_, container| container.look(host, now).is_some());
        }
        Some(self.just_used)
    }
}
