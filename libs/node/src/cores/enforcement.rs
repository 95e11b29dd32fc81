//! The cgroup settings that put a partition in force.

use std::{
    collections::HashMap,
    iter,
    path::{Path, PathBuf},
};

use gleaner_policy::{
    cpuset::CpuSet,
    partition::{Grant, Partition},
};

use super::{
    BorrowerPlan, Cgroups, Plan,
    cgroups::{Knob, PodGroup},
    edits::{Setting, Value},
};

/// The values that stop a borrower, and that let it go.
pub(super) struct Stops {
    pub frozen: &'static str,
    pub thawed: &'static str,
    /// A twentieth of a CPU is enough to answer probes and signals. The odd figure marks it as ours.
    pub throttled: &'static str,
    pub unthrottled: &'static str,
}

impl Stops {
    pub fn of(cgroups: &Cgroups) -> Self {
        match cgroups.is_v1() {
            true => Self { frozen: "FROZEN", thawed: "THAWED", throttled: "5001", unthrottled: "-1" },
            false => Self { frozen: "1", thawed: "0", throttled: "5001 100000", unthrottled: "max 100000" },
        }
    }
}

pub(super) struct Enforcement<'a> {
    pub cgroups: &'a Cgroups,
    pub pods: &'a HashMap<String, PodGroup>,
    pub plan: &'a Plan,
    pub partition: &'a Partition,
    pub is_offline_paused: bool,
    /// False while another program claims them.
    pub writes_cpusets: bool,
}

impl Enforcement<'_> {
    /// Training's come first, so that it gets cores back before anything else is done.
    pub fn settings(&self) -> Vec<Setting> {
        let mut settings = Vec::new();
        if !self.partition.online.is_empty() {
            let fenced = self.plan.trainers.iter().filter(|trainer| trainer.fenced);
            settings.extend(fenced.filter_map(|trainer| self.pods.get(&trainer.uid)).flat_map(|pod| self.fence(pod)));
        }
        for (borrower, grant, pod) in self.borrowers() {
            if self.writes_cpusets {
                // A container that the kubelet gave the shared pool would run only on the overlap.
                let inner = pod.inner.iter().filter(|_| !self.cgroups.is_v1());
                let groups = self.cgroups.outermost(pod).into_iter().chain(inner);
                settings.extend(self.set(groups, Knob::CPUS, self.cpus(grant)));
            }
            if borrower.min_cores == 0 {
                settings.extend(self.set([&pod.path], Knob::IDLE, 1));
            }
            if grant == Grant::Nothing || (matches!(grant, Grant::Offline(_)) && self.is_offline_paused) {
                settings.extend(self.stop(borrower, pod));
            }
        }
        settings
    }

    /// A borrower whose CPUs are not those that we wrote, because a group above it was narrowed.
    pub fn overruled(&self) -> Option<PathBuf> {
        let mut groups = self
            .borrowers()
            .flat_map(|(_, grant, pod)| self.cgroups.outermost(pod).into_iter().zip(iter::repeat(grant)));
        let found = groups
            .find(|(group, grant)| self.cgroups.effective_cpus(group).is_ok_and(|cpus| cpus != self.cpus(*grant)));
        found.filter(|_| self.writes_cpusets).map(|(group, _)| self.cgroups.file(group, Knob::EFFECTIVE_CPUS))
    }

    fn borrowers(&self) -> impl Iterator<Item = (&BorrowerPlan, Grant, &PodGroup)> {
        let borrowers = self.plan.borrowers.iter().zip(&self.partition.grants);
        borrowers.filter_map(|(borrower, grant)| Some((borrower, *grant, self.pods.get(&borrower.uid)?)))
    }

    fn cpus(&self, grant: Grant) -> CpuSet {
        if grant == Grant::Nothing { self.partition.parking } else { grant.cpus() }
    }

    fn fence(&self, pod: &PodGroup) -> Vec<Setting> {
        let value = match self.cgroups.is_v1() {
            true => Value::Avoiding(self.partition.online),
            false => Value::Exactly((self.partition.training | self.partition.offline).to_string()),
        };
        self.cgroups.outermost(pod).into_iter().map(|group| self.setting(group, Knob::CPUS, value.clone())).collect()
    }

    fn stop(&self, borrower: &BorrowerPlan, pod: &PodGroup) -> Vec<Setting> {
        let stops = Stops::of(self.cgroups);
        let (knob, value) =
            if borrower.freezable { (Knob::FREEZE, stops.frozen) } else { (Knob::QUOTA, stops.throttled) };
        self.set(self.cgroups.outermost(pod), knob, value)
    }

    fn set<'g>(&self, groups: impl IntoIterator<Item = &'g PathBuf>, knob: Knob, value: impl ToString) -> Vec<Setting> {
        groups.into_iter().map(|group| self.setting(group, knob, Value::Exactly(value.to_string()))).collect()
    }

    fn setting(&self, group: &Path, knob: Knob, value: Value) -> Setting {
        Setting { file: self.cgroups.file(group, knob).to_string_lossy().into_owned(), value }
    }
}
