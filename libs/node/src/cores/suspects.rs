//! Stands in for a journal that is lost: it finds our writes by their look, and says what to put back.

use std::{collections::BTreeMap, path::Path};

use gleaner_policy::cpuset::CpuSet;

use super::{
    Cgroups,
    cgroups::{Knob, PodGroup},
    edits::{Edit, read},
    enforcement::Stops,
    topology::read_cpus,
};

/// By file.
pub(super) fn find(cgroups: &Cgroups) -> BTreeMap<String, Edit> {
    let mut search = Search { cgroups, found: BTreeMap::new() };
    for pod in cgroups.pods().into_values().filter_map(|path| cgroups.pod_group(&path)) {
        search.stops(&pod);
        search.idleness(&pod);
        search.cpusets(&pod);
    }
    search.found
}

struct Search<'a> {
    cgroups: &'a Cgroups,
    found: BTreeMap<String, Edit>,
}

impl Search<'_> {
    /// A runtime freezes containers and not pods, and no CPU limit gives our quota.
    fn stops(&mut self, pod: &PodGroup) {
        let Stops { frozen, thawed, throttled, unthrottled } = Stops::of(self.cgroups);
        for group in self.cgroups.outermost(pod) {
            self.undo_if(group, Knob::FREEZE, frozen, thawed);
            self.undo_if(group, Knob::QUOTA, throttled, unthrottled);
        }
    }

    fn idleness(&mut self, pod: &PodGroup) {
        let weight = self.file(&pod.path, Knob::WEIGHT);
        let least = if self.cgroups.is_v1() { "2" } else { "1" };
        if let Some(edit) = self.undo_if(&pod.path, Knob::IDLE, "1", "0") {
            edit.weight = Some((weight, least.into()));
        }
    }

    /// The kubelet narrows only containers, and never the sandbox. So CPUs that a whole pod lacks were taken by us.
    fn cpusets(&mut self, pod: &PodGroup) {
        let cpus = |group: &Path| read_cpus(&self.cgroups.path(group, Knob::CPUS)).unwrap_or_default();
        let outermost = self.cgroups.outermost(pod);
        let reach: CpuSet = outermost.iter().map(|group| cpus(group)).collect();
        let all = pod.path.parent().and_then(|class| self.cgroups.effective_cpus(class).ok()).unwrap_or_default();
        let taken = all - reach;
        if reach.is_empty() || taken.is_empty() {
            return;
        }
        // A borrower's containers were given the same value as its pod.
        let copies = pod.inner.iter().filter(|group| cpus(group) == reach);
        let narrowed: Vec<_> = outermost.into_iter().chain(copies).map(|group| (group, cpus(group))).collect();
        for (group, own) in narrowed {
            self.undo_if(group, Knob::CPUS, &own.to_string(), &(own | taken).to_string());
        }
    }

    fn undo_if(&mut self, group: &Path, knob: Knob, ours: &str, original: &str) -> Option<&mut Edit> {
        read(&self.cgroups.path(group, knob)).ok().filter(|value| value == ours)?;
        let edit = Edit { original: original.into(), ours: vec![ours.into()], weight: None };
        Some(self.found.entry(self.file(group, knob)).or_insert(edit))
    }

    fn file(&self, group: &Path, knob: Knob) -> String {
        self.cgroups.file(group, knob).to_string_lossy().into_owned()
    }
}
