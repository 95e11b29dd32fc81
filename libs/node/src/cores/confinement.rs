//! Writes to borrowers' cgroups. A borrower is never freed: its cpuset stays for as long as its cgroup does, and
//! whatever goes wrong, the most that is done for it is to stop it.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use gleaner_policy::cores::cpuset::CpuSet;

use super::{
    cgroups::{Cgroups, Knob, PodGroup, read, set},
    entry::Entry,
    journal::Journal,
};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Run {
    Running,
    /// A throttled borrower can still answer probes, and exit when it is told to.
    Throttled,
    Frozen,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct State {
    /// With `None`, the borrower's cpuset stays as it is.
    pub cpus: Option<CpuSet>,
    pub run: Run,
    /// With `cpu.idle` set, the borrower's CPUs look idle to the scheduler, which draws training's threads to them.
    pub is_idle: bool,
}

pub struct Confinement {
    cgroups: Cgroups,
    journal: Journal,
    /// The cpusets that were last read or written are kept by pod UID and file.
    cpusets: HashMap<String, HashMap<PathBuf, CpuSet>>,
}

impl Confinement {
    pub fn open(cgroups: &Cgroups, state_folder: &Path) -> Result<Self> {
        Ok(Self { cgroups: cgroups.clone(), journal: Journal::open(cgroups, state_folder)?, cpusets: HashMap::new() })
    }

    /// Stops the borrowers of an agent that exited without making them safe. Returns false if there were none.
    pub fn stop_abandoned(&mut self) -> Result<bool> {
        self.forget_the_gone();
        let had_any = self.journal.entries.values().any(|entry| !entry.is_left);
        self.leave(|_| false).map(|()| had_any)
    }

    /// Puts borrowers in a state that is safe without an agent. Spared ones keep running where they
    /// are, and the rest are throttled, since a frozen pod could not even be deleted. A failure for one
    /// borrower does not skip the others.
    pub(super) fn leave(&mut self, is_spared: impl Fn(&str) -> bool) -> Result<()> {
        let attended = self.journal.entries.iter().filter(|(_, entry)| !entry.is_left);
        let attended: Vec<_> = attended.map(|(uid, _)| uid.clone()).collect();
        let mut outcome = Ok(());
        for uid in attended {
            let stopped = if is_spared(&uid) { Ok(()) } else { self.throttle(&uid) };
            self.journal.entries.entry(uid).and_modify(|entry| entry.is_left = stopped.is_ok());
            outcome = outcome.and(stopped);
        }
        self.save_if_possible();
        outcome
    }

    pub(super) fn uids(&self) -> impl Iterator<Item = &String> {
        self.journal.entries.keys()
    }

    /// Adds a borrower to the journal. It must not be allowed to run until [`Self::save`] has succeeded.
    pub(super) fn attend(&mut self, uid: &str, pod: &PodGroup) {
        let entry = self.journal.entries.entry(uid.into());
        entry.or_insert_with(|| Entry { group: pod.path.clone(), ..Entry::default() }).is_left = false;
    }

    pub(super) fn save(&mut self) -> Result<()> {
        self.journal.save()
    }

    pub(super) fn forget_the_gone(&mut self) {
        self.journal.entries.retain(|_, entry| self.cgroups.path(&entry.group, Knob::CPUS).exists());
        self.cpusets.retain(|uid, _| self.journal.entries.contains_key(uid));
    }

    /// Applies a state to a borrower, and returns the cpuset files that another program had overwritten.
    pub(super) fn apply(&mut self, uid: &str, pod: &PodGroup, state: State) -> Result<Vec<PathBuf>> {
        // A borrower stops before it moves, and moves before it runs.
        if state.run != Run::Running {
            self.set_run(uid, pod, state.run)?;
        }
        let repaired = state.cpus.map(|cpus| self.set_cpus(uid, pod, cpus)).transpose()?;
        self.set_idle(uid, pod, state.is_idle)?;
        if state.run == Run::Running {
            self.set_run(uid, pod, state.run)?;
        }
        Ok(repaired.unwrap_or_default())
    }

    /// Freezes or throttles a borrower as `run` says, and falls back to the other method if that fails.
    pub(super) fn stop(&mut self, uid: &str, pod: &PodGroup, run: Run) -> Result<()> {
        let other = if run == Run::Frozen { Run::Throttled } else { Run::Frozen };
        self.set_run(uid, pod, run).or_else(|_| self.set_run(uid, pod, other))
    }

    pub(super) fn throttle(&mut self, uid: &str) -> Result<()> {
        let pod = self.journal.entries.get(uid).and_then(|entry| self.cgroups.pod_group(&entry.group));
        pod.map_or(Ok(()), |pod| self.stop(uid, &pod, Run::Throttled))
    }

    /// Returns the cgroup of every borrower, in the plan or not.
    pub(super) fn groups(&self) -> impl Iterator<Item = PodGroup> {
        self.journal.entries.values().filter_map(|entry| self.cgroups.pod_group(&entry.group))
    }

    /// Returns the file that shows a borrower to have other CPUs than it was given, as when an ancestor
    /// cgroup has been narrowed.
    pub(super) fn overruled(&self, pod: &PodGroup, cpus: CpuSet) -> Option<PathBuf> {
        let mut groups = self.cgroups.outermost(pod).into_iter();
        let group = groups.find(|group| self.cgroups.effective_cpus(group).is_ok_and(|effective| effective != cpus))?;
        Some(self.cgroups.file(group, Knob::EFFECTIVE_CPUS))
    }

    fn set_cpus(&mut self, uid: &str, pod: &PodGroup, cpus: CpuSet) -> Result<Vec<PathBuf>> {
        // A container that the kubelet gave the shared pool would run only on the overlap with its pod's.
        let inner = pod.inner.iter().filter(|_| !self.cgroups.is_v1());
        let known = self.cpusets.entry(uid.into()).or_default();
        let before = std::mem::take(known);
        let mut repaired = Vec::new();
        for group in self.cgroups.outermost(pod).into_iter().chain(inner) {
            let file = self.cgroups.file(group, Knob::CPUS);
            if set(&self.cgroups.root().join(&file), &cpus.to_string())? && before.get(&file) == Some(&cpus) {
                repaired.push(file.clone());
            }
            known.insert(file, cpus);
        }
        Ok(repaired)
    }

    fn set_run(&mut self, uid: &str, pod: &PodGroup, run: Run) -> Result<()> {
        let stops = self.cgroups.stops();
        for group in self.cgroups.outermost(pod) {
            let quota = self.cgroups.path(group, Knob::QUOTA);
            let is_throttled = || read(&quota).is_ok_and(|current| current == stops.throttled);
            if run == Run::Throttled && !is_throttled() {
                self.note_original(uid, group, Knob::QUOTA);
                set(&quota, stops.throttled)?;
            } else if run == Run::Running && is_throttled() {
                set(&quota, self.original(uid, group, Knob::QUOTA).unwrap_or(stops.unthrottled))?;
            }
            set(&self.cgroups.path(group, Knob::FREEZE), if run == Run::Frozen { stops.frozen } else { stops.thawed })?;
        }
        Ok(())
    }

    /// Sets or clears `cpu.idle`. Clearing it resets the weight to the default, which is far above a borrower's own, so
    /// the weight is then restored.
    fn set_idle(&mut self, uid: &str, pod: &PodGroup, is_idle: bool) -> Result<()> {
        let flag = self.cgroups.path(&pod.path, Knob::IDLE);
        match read(&flag).as_deref() {
            Ok("0") if is_idle => {
                self.note_original(uid, &pod.path, Knob::WEIGHT);
                set(&flag, "1")?;
            }
            Ok("1") if !is_idle => {
                set(&flag, "0")?;
                let weight = self.original(uid, &pod.path, Knob::WEIGHT).unwrap_or(self.cgroups.stops().lowest_weight);
                set(&self.cgroups.path(&pod.path, Knob::WEIGHT), weight)?;
            }
            // Kernels before 5.15 lack the file.
            _ => {}
        }
        Ok(())
    }

    fn note_original(&mut self, uid: &str, group: &Path, knob: Knob) {
        if let Some((entry, value)) = self.journal.entries.get_mut(uid).zip(read(&self.cgroups.path(group, knob)).ok())
        {
            entry.originals.insert(self.cgroups.file(group, knob), value);
            self.save_if_possible();
        }
    }

    fn original(&self, uid: &str, group: &Path, knob: Knob) -> Option<&str> {
        self.journal.entries.get(uid)?.originals.get(&self.cgroups.file(group, knob)).map(String::as_str)
    }

    /// Saves the journal and ignores a failure, since a full disk must not keep a borrower from being stopped.
    fn save_if_possible(&mut self) {
        _ = self.journal.save().inspect_err(|error| tracing::debug!(%error, "cannot save the journal"));
    }
}
