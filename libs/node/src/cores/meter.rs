//! Follows the demand of every pod on the node.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_policy::{
    cpuset::CpuSet,
    demand::{Bounds, CpuTotals, Demand, Tuning},
};

use super::{Cgroups, Plan, counters::Counters};

const WAITING_SMOOTHING: Duration = Duration::from_secs(10);
const CALM_PERIOD: Duration = Duration::from_millis(50);
const CALM_WAIT: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Trainer,
    Borrower,
    Bystander,
}

impl Role {
    fn smoothing(self) -> Duration {
        match self {
            Self::Trainer => Duration::from_millis(200),
            Self::Borrower => Duration::from_secs(2),
            // Their bursts, such as a container's start, are not worth moving cores for.
            Self::Bystander => Duration::from_secs(20),
        }
    }
}

struct Metered {
    role: Role,
    counters: Counters,
    demand: Demand,
    quota: f64,
    totals: CpuTotals,
    /// Since the turn before.
    just_used: Duration,
}

pub(super) struct Meter {
    hold: Duration,
    pods: HashMap<String, Metered>,
    last_turn: Duration,
    waiting: f64,
}

impl Meter {
    pub fn new(hold: Duration) -> Self {
        Self { hold, pods: HashMap::new(), last_turn: Duration::ZERO, waiting: 0.0 }
    }

    pub fn cpus(&self, uid: &str) -> f64 {
        self.pods.get(uid).map_or(0.0, |pod| pod.demand.cpus())
    }

    pub fn is_settled(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|pod| pod.demand.is_settled())
    }

    pub fn just_used(&self, uid: &str) -> Duration {
        self.pods.get(uid).map_or(Duration::ZERO, |pod| pod.just_used)
    }

    pub fn bystander_cpus(&self) -> f64 {
        self.pods.values().filter(|pod| pod.role == Role::Bystander).map(|pod| pod.demand.cpus()).sum()
    }

    /// The share of recent time in which the worst-off trainer waited for a CPU.
    pub fn waiting(&self) -> f64 {
        self.waiting
    }

    /// Whether no trainer has waited for a CPU to speak of since the last measurement, which was a moment ago.
    pub fn is_calm(&self, now: Duration) -> bool {
        let has_waited = |pod: &Metered| {
            let waits = pod.counters.waited().zip(pod.totals.waited);
            waits.is_none_or(|(waited, before)| waited.saturating_sub(before) > CALM_WAIT)
        };
        now - self.last_turn < CALM_PERIOD
            && !self.pods.values().any(|pod| pod.role == Role::Trainer && has_waited(pod))
    }

    /// Starts and stops following pods.
    pub fn survey(&mut self, plan: &Plan, cgroups: &Cgroups, paths: &HashMap<String, PathBuf>) {
        let mut before = std::mem::take(&mut self.pods);
        for (uid, path) in paths {
            let role = match () {
                () if plan.trainers.iter().any(|trainer| trainer.uid == *uid) => Role::Trainer,
                () if plan.borrowers.iter().any(|borrower| borrower.uid == *uid) => Role::Borrower,
                () if has_own_cores(cgroups, path, plan.foreign_exclusive) => continue,
                () => Role::Bystander,
            };
            let start = || {
                // Other pods wait mostly for their own CPU limits, which more cores would not cure.
                let counters = Counters::open(cgroups, path, role == Role::Trainer)?;
                let demand = Demand::new(Tuning { smoothing: role.smoothing(), hold: self.hold });
                Some(Metered {
                    role,
                    totals: counters.read()?,
                    counters,
                    demand,
                    quota: f64::INFINITY,
                    just_used: Duration::ZERO,
                })
            };
            if let Some(mut pod) = before.remove(uid).filter(|pod| pod.role == role).or_else(start) {
                if role == Role::Trainer {
                    pod.quota = cgroups.quota(path).unwrap_or(f64::INFINITY);
                }
                self.pods.insert(uid.clone(), pod);
            }
        }
    }

    /// `reach` tells on how many CPUs a trainer may run. A pod that cannot be read is forgotten, so a
    /// trainer is unsettled again and keeps its request.
    pub fn measure(&mut self, now: Duration, everyone: bool, reach: impl Fn(&str) -> usize) {
        let elapsed = now - std::mem::replace(&mut self.last_turn, now);
        let mut longest_wait = Duration::ZERO;
        self.pods.retain(|uid, pod| {
            pod.just_used = Duration::ZERO;
            if pod.role == Role::Bystander && !everyone {
                return true;
            }
            let Some(totals) = pod.counters.read() else { return false };
            let before = std::mem::replace(&mut pod.totals, totals);
            pod.just_used = totals.used.saturating_sub(before.used);
            let waited = totals.waited.zip(before.waited).map(|(waited, before)| waited.saturating_sub(before));
            longest_wait = longest_wait.max(waited.unwrap_or_default());
            let bounds = match pod.role {
                Role::Trainer => Bounds { cpuset: reach(uid) as f64, quota: pod.quota },
                _ => Bounds::NONE,
            };
            pod.demand.observe(now, totals, bounds);
            true
        });
        let kept = 1.0 - elapsed.div_duration_f64(WAITING_SMOOTHING).min(1.0);
        self.waiting = (self.waiting * kept + longest_wait.div_duration_f64(WAITING_SMOOTHING)).min(1.0);
    }
}

fn has_own_cores(cgroups: &Cgroups, pod: &Path, exclusive: CpuSet) -> bool {
    let is_exclusive = |group: &PathBuf| cgroups.effective_cpus(group).is_ok_and(|cpus| cpus.is_subset(&exclusive));
    !exclusive.is_empty() && cgroups.pod_group(pod).is_some_and(|pod| pod.inner.iter().any(is_exclusive))
}
