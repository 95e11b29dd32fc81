//! Finds pods in the cgroup tree, and knows what each version calls its files.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use gleaner_policy::cores::cpuset::CpuSet;

use super::topology::read_cpus;
use crate::{Error, Result, error::read_text};

/// kind's Burstable pods are the deepest: root, kubepods, QoS class, pod.
const MAX_POD_DEPTH: usize = 4;
const V1_CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "cpuset", "freezer", "memory"];

#[derive(Clone, Debug)]
pub struct Cgroups {
    root: PathBuf,
    is_v1: bool,
}

/// Names a cgroup file by its v2 name, its v1 controller and its v1 name.
#[derive(Clone, Copy)]
pub(super) struct Knob(&'static str, &'static str, &'static str);

impl Knob {
    pub const CPUS: Self = Self("cpuset.cpus", "cpuset", "cpuset.cpus");
    pub const EFFECTIVE_CPUS: Self = Self("cpuset.cpus.effective", "cpuset", "cpuset.effective_cpus");
    pub const FREEZE: Self = Self("cgroup.freeze", "freezer", "freezer.state");
    pub const IDLE: Self = Self("cpu.idle", "cpu", "cpu.idle");
    /// Only cgroup v2 has this file, from Linux 5.14.
    pub const KILL: Self = Self("cgroup.kill", "freezer", "cgroup.kill");
    pub const MEMORY_STAT: Self = Self("memory.stat", "memory", "memory.stat");
    pub const MEMORY_USAGE: Self = Self("memory.current", "memory", "memory.usage_in_bytes");
    pub const MEMORY_MAX: Self = Self("memory.max", "memory", "memory.limit_in_bytes");
    pub const PERIOD: Self = Self("cpu.max", "cpu", "cpu.cfs_period_us");
    pub const PIDS_MAX: Self = Self("pids.max", "pids", "pids.max");
    pub const PROCESSES: Self = Self("cgroup.procs", "cpuset", "cgroup.procs");
    pub const QUOTA: Self = Self("cpu.max", "cpu", "cpu.cfs_quota_us");
    pub const THREADS: Self = Self("cgroup.threads", "cpuset", "tasks");
    pub const USAGE: Self = Self("cpu.stat", "cpuacct", "cpuacct.usage");
    pub const WEIGHT: Self = Self("cpu.weight", "cpu", "cpu.shares");
}

/// Holds the cgroup values that stop a borrower and those that resume it.
pub(super) struct Stops {
    pub frozen: &'static str,
    pub thawed: &'static str,
    /// A twentieth of a CPU is enough to answer probes and signals. The unusual figure marks the quota as Gleaner's.
    pub throttled: &'static str,
    pub unthrottled: &'static str,
    pub lowest_weight: &'static str,
}

/// Locates a pod's cgroups. Paths are relative to the tree's root, or on v1 to each controller's root.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct PodGroup {
    pub path: PathBuf,
    /// The cgroups inside the pod's are listed parents first. crun puts a container's processes one level down.
    pub inner: Vec<PathBuf>,
}

impl PodGroup {
    pub fn leaves(&self) -> impl Iterator<Item = &PathBuf> {
        self.inner.iter().filter(|group| self.inner.iter().all(|other| other.parent() != Some(group)))
    }

    pub fn is_best_effort(&self) -> bool {
        self.path.parent().is_some_and(|class| name(class).contains("besteffort"))
    }
}

impl Cgroups {
    pub fn open(root: &Path) -> Result<Self> {
        let controllers = read_text(&root.join("cgroup.controllers")).unwrap_or_default();
        let is_v2 = controllers.split(' ').any(|name| name == "cpuset");
        if is_v2 || V1_CONTROLLERS.iter().all(|controller| root.join(controller).is_dir()) {
            Ok(Self { root: root.into(), is_v1: !is_v2 })
        } else {
            Err(Error::UnsupportedCgroups(root.into()))
        }
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn is_v1(&self) -> bool {
        self.is_v1
    }

    pub(super) fn stops(&self) -> Stops {
        match self.is_v1 {
            true => {
                Stops { frozen: "FROZEN", thawed: "THAWED", throttled: "5001", unthrottled: "-1", lowest_weight: "2" }
            }
            false => Stops {
                frozen: "1",
                thawed: "0",
                throttled: "5001 100000",
                unthrottled: "max 100000",
                lowest_weight: "1",
            },
        }
    }

    /// Returns the path of a cgroup's file, relative to the root.
    pub(super) fn file(&self, group: &Path, Knob(v2, controller, v1): Knob) -> PathBuf {
        if self.is_v1 { Path::new(controller).join(group).join(v1) } else { group.join(v2) }
    }

    pub(super) fn path(&self, group: &Path, knob: Knob) -> PathBuf {
        self.root.join(self.file(group, knob))
    }

    /// Returns every pod's cgroup, by UID. Paths differ by driver and distribution, so the tree is searched for them.
    pub(super) fn pods(&self) -> HashMap<String, PathBuf> {
        let mut pods = HashMap::new();
        let mut pending: Vec<_> =
            self.children(Path::new("")).into_iter().filter(|top| name(top).starts_with("kube")).collect();
        while let Some(path) = pending.pop() {
            match pod_uid(name(&path)) {
                Some(uid) => _ = pods.insert(uid, path),
                None if path.components().count() < MAX_POD_DEPTH => pending.extend(self.children(&path)),
                None => {}
            }
        }
        pods
    }

    /// Returns the cgroups of the pod at `path`, or `None` if it has no cpuset and so cannot be confined.
    pub(super) fn pod_group(&self, path: &Path) -> Option<PodGroup> {
        let mut inner = self.children(path);
        inner.extend(inner.iter().flat_map(|container| self.children(container)).collect::<Vec<_>>());
        self.path(path, Knob::CPUS).exists().then(|| PodGroup { path: path.into(), inner })
    }

    /// Returns the cgroups on which to set a pod's limits: its own on v2, and its leaves on v1, which refuses to make a
    /// parent's cpuset or quota smaller than its children's.
    pub(super) fn outermost<'p>(&self, pod: &'p PodGroup) -> Vec<&'p PathBuf> {
        if self.is_v1 { pod.leaves().collect() } else { vec![&pod.path] }
    }

    pub(super) fn effective_cpus(&self, group: &Path) -> Result<CpuSet> {
        read_cpus(&self.path(group, Knob::EFFECTIVE_CPUS))
    }

    /// Returns a cgroup's quota in CPUs, or `None` if it has none.
    pub(super) fn quota(&self, group: &Path) -> Option<f64> {
        let read = |knob| read_text(&self.path(group, knob)).ok();
        let quota: u64 = read(Knob::QUOTA)?.split(' ').next()?.parse().ok()?;
        let period: u64 = read(Knob::PERIOD)?.rsplit(' ').next()?.parse().ok()?;
        Some(quota as f64 / period as f64)
    }

    /// Returns the CPUs on which the kubelet's pods may run at all, going by the parent cgroup of one of them.
    pub(super) fn cpus_for_pods(&self, pod: &Path) -> Option<CpuSet> {
        self.effective_cpus(pod.parent()?).ok()
    }

    /// Returns a cgroup's children. One that vanishes while it is listed has none.
    fn children(&self, group: &Path) -> Vec<PathBuf> {
        let folder = self.root.join(if self.is_v1 { "cpuset" } else { "" }).join(group);
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| group.join(entry.file_name())).collect()
    }
}

/// Reads a cgroup file. v1's freezer says `FREEZING` until the last process has stopped, which counts as `FROZEN`.
pub(super) fn read(path: &Path) -> Result<String> {
    read_text(path).map(|text| if text == "FREEZING" { "FROZEN".into() } else { text })
}

pub(super) fn write(path: &Path, value: &str) -> Result<()> {
    let file = File::options().write(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(value.as_bytes())).map_err(Error::io(path))
}

/// Writes a value unless it is there, and returns true if it wrote. Pods end at any moment and take their files
/// with them, so a missing file is no error.
pub(super) fn set(path: &Path, value: &str) -> Result<bool> {
    let outcome =
        read(path).and_then(|current| if current == value { Ok(false) } else { write(path, value).map(|()| true) });
    outcome.or_else(|error| if error.is_gone() { Ok(false) } else { Err(error) })
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Parses a pod's UID from its cgroup's name, which is `pod<uid>` with cgroupfs and
/// `…-pod<uid with underscores>.slice` with systemd.
pub(super) fn pod_uid(name: &str) -> Option<String> {
    let uid = match name.strip_suffix(".slice") {
        Some(unit) => unit.rsplit_once("-pod")?.1,
        None => name.strip_prefix("pod")?,
    };
    Some(uid.replace('_', "-"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const KIND: &str = "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice";

    #[test]
    fn finds_pods_in_every_layout_and_nowhere_else() {
        for tree in ["", "cpuset"] {
            let root = tempfile::tempdir().unwrap();
            assert!(matches!(Cgroups::open(root.path()), Err(Error::UnsupportedCgroups(_))));
            match tree {
                "" => fs::write(root.path().join("cgroup.controllers"), "cpuset cpu memory\n").unwrap(),
                _ => V1_CONTROLLERS.iter().for_each(|name| fs::create_dir(root.path().join(name)).unwrap()),
            }
            for (pod, leaf) in [
                ("kubepods/poda-1", "c"),
                ("kubepods/besteffort/podb-2", "crio-c"),
                ("kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podc_3.slice", "crio-c.scope/container"),
                (&format!("{KIND}/kubelet-kubepods-burstable-podd_4.slice"), "cri-containerd-c.scope"),
                ("system.slice/podman.service", "c"),
            ] {
                fs::create_dir_all(root.path().join(tree).join(pod).join(leaf)).unwrap();
                fs::write(root.path().join(tree).join(pod).join("cpuset.cpus"), "").unwrap();
            }
            let cgroups = Cgroups::open(root.path()).unwrap();
            let describe = |(uid, path): (String, PathBuf)| {
                let pod = cgroups.pod_group(&path).unwrap();
                format!("{uid} {} {}", pod.is_best_effort(), pod.leaves().map(|leaf| name(leaf)).collect::<String>())
            };
            let mut found: Vec<_> = cgroups.pods().into_iter().map(describe).collect();
            found.sort();
            assert_eq!(
                found,
                ["a-1 false c", "b-2 true crio-c", "c-3 true container", "d-4 false cri-containerd-c.scope"]
            );
        }
    }
}
