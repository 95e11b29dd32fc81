//! A cgroup subtree laid out as the kubelet would, which is removed with everything in it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use gleaner_policy::cores::{cpuset::CpuSet, topology::Topology};
use rustix::process::{Pid, Signal, kill_process};

const MOUNT: &str = "/sys/fs/cgroup";
const V1_TREES: [&str; 5] = ["cpu", "cpuacct", "cpuset", "freezer", "memory"];

pub struct Tree {
    /// The engine is given this root. On cgroup v1, it is a folder with a link into each controller's tree.
    pub root: PathBuf,
    is_v1: bool,
    /// These are the top-level groups that the benchmark made.
    tops: Vec<PathBuf>,
    topology: Topology,
}

impl Tree {
    pub fn create(scratch: &Path, topology: &Topology) -> Result<Self> {
        let name = format!("gleaner-bench-{}", std::process::id());
        let is_v1 = !Path::new(MOUNT).join("cgroup.controllers").exists();
        let root = if is_v1 { scratch.join("cgroup") } else { Path::new(MOUNT).join(&name) };
        let mut tree = Self { root, is_v1, tops: Vec::new(), topology: topology.clone() };
        fs::create_dir(&tree.root).with_context(|| format!("cannot make {}", tree.root.display()))?;
        if !is_v1 {
            tree.tops.push(tree.root.clone());
        }
        for controller in V1_TREES.iter().filter(|_| is_v1) {
            // The tree goes below our own group, so that whatever limits us limits it too.
            let top = Path::new(MOUNT).join(controller).join(own_group(controller)?).join(&name);
            fs::create_dir_all(&top).with_context(|| format!("cannot make {}", top.display()))?;
            tree.tops.push(top.clone());
            std::os::unix::fs::symlink(top, tree.root.join(controller))?;
        }
        tree.prepare("", false)?;
        Ok(tree)
    }

    /// Makes a pod's cgroups, and returns the path of its one container.
    pub fn add_pod(&self, pod: &str) -> Result<PathBuf> {
        let leaf = Path::new(pod).join("main");
        let groups: Vec<_> = leaf.ancestors().filter_map(Path::to_str).filter(|group| !group.is_empty()).collect();
        for group in groups.into_iter().rev() {
            if !self.tops[0].join(group).exists() {
                self.tops.iter().try_for_each(|top| fs::create_dir_all(top.join(group)))?;
                self.prepare(group, leaf == Path::new(group))?;
            }
        }
        Ok(leaf)
    }

    /// Returns a command that runs in this pod, which is made if need be.
    pub fn command(&self, pod: &str, program: &Path) -> Result<Command> {
        let leaf = self.add_pod(pod)?;
        let mut command = Command::new("sh");
        command.args(["-c", r#"while [ "$1" != -- ]; do echo $$ >"$1" || exit; shift; done; shift; exec "$@""#, "sh"]);
        command.args(self.tops.iter().map(|top| top.join(&leaf).join("cgroup.procs"))).arg("--").arg(program);
        Ok(command)
    }

    /// Moves a process of ours to this pod, which is made if need be.
    pub fn adopt(&self, pod: &str, pid: u32) -> Result<()> {
        let leaf = self.add_pod(pod)?;
        Ok(self.tops.iter().try_for_each(|top| fs::write(top.join(&leaf).join("cgroup.procs"), pid.to_string()))?)
    }

    fn prepare(&self, group: &str, is_leaf: bool) -> Result<()> {
        if self.is_v1 {
            let nodes = fs::read_to_string(self.root.join("cpuset").join(group).join("../cpuset.mems"))?;
            self.write(group, "cpuset.mems", nodes)?;
        } else if !is_leaf {
            self.write(group, "cgroup.subtree_control", "+cpu +cpuset +memory")?;
        }
        self.write(group, "cpuset.cpus", self.topology.cpus())
    }

    /// Returns the first CPU of each core.
    pub fn first_cpus(&self) -> Vec<usize> {
        self.topology.cores.iter().filter_map(|core| core.cpus.iter().next()).collect()
    }

    /// Lifts all that the engine has done to a borrower, which is then a plain BestEffort pod. Returns the files
    /// and values that put it back.
    pub fn free(&self, pod: &str) -> Result<Vec<(PathBuf, String)>> {
        let all = self.topology.cpus().to_string();
        let leaf = format!("{pod}/main");
        let mut settings = vec![(self.path(&leaf, "cpuset.cpus"), all.as_str())];
        settings.extend(match self.is_v1 {
            true => vec![(self.path(&leaf, "freezer.state"), "THAWED")],
            false => vec![(self.path(pod, "cpuset.cpus"), &all[..]), (self.path(pod, "cgroup.freeze"), "0")],
        });
        settings.extend(Some((self.path(pod, "cpu.idle"), "0")).filter(|(file, _)| file.exists()));
        let mut before = Vec::new();
        for (file, value) in settings {
            before.push((file.clone(), fs::read_to_string(&file)?.replace("FREEZING", "FROZEN")));
            fs::write(file, value)?;
        }
        Ok(before)
    }

    /// Returns the affinity mask of each of a pod's threads.
    pub fn masks(&self, pod: &str) -> Result<BTreeMap<u32, String>> {
        let list = self.path(&format!("{pod}/main"), "cpuset.cpus").with_file_name(if self.is_v1 {
            "tasks"
        } else {
            "cgroup.threads"
        });
        let mask = |id: &str| {
            let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
            Some((id.parse().ok()?, status.split_once("Cpus_allowed_list:")?.1.split_whitespace().next()?.into()))
        };
        Ok(fs::read_to_string(list)?.lines().filter_map(mask).collect())
    }

    pub fn set_cpus(&self, pod: &str, cpus: CpuSet) -> Result<()> {
        self.write(&format!("{pod}/main"), "cpuset.cpus", cpus)
    }

    /// Sets a group's CPU shares, as the kubelet counts them: 1024 for each CPU requested, and 2 for BestEffort.
    pub fn set_shares(&self, group: &str, shares: u64) -> Result<()> {
        match self.is_v1 {
            true => self.write(group, "cpu.shares", shares),
            false => self.write(group, "cpu.weight", 1 + (shares - 2) * 9999 / 262_142),
        }
    }

    pub fn set_quota(&self, group: &str, cpus: Option<f64>) -> Result<()> {
        let quota = cpus.map(|cpus| ((cpus * 1e5) as u64).max(1000).to_string());
        match self.is_v1 {
            true => self.write(group, "cpu.cfs_quota_us", quota.unwrap_or("-1".into())),
            false => self.write(group, "cpu.max", quota.unwrap_or("max".into())),
        }
    }

    pub fn cpu_seconds(&self, group: &str) -> Result<f64> {
        let (file, word, unit) = if self.is_v1 { ("cpuacct.usage", 0, 1e-9) } else { ("cpu.stat", 1, 1e-6) };
        let text = fs::read_to_string(self.path(group, file))?;
        Ok(text.split_whitespace().nth(word).context("no usage")?.parse::<f64>()? * unit)
    }

    fn path(&self, group: &str, file: &str) -> PathBuf {
        let controller = file.split('.').next().filter(|_| self.is_v1).unwrap_or_default();
        self.root.join(controller).join(group).join(file)
    }

    fn write(&self, group: &str, file: &str, value: impl ToString) -> Result<()> {
        let path = self.path(group, file);
        fs::write(&path, value.to_string()).with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        for _ in 0..500 {
            self.tops.retain(|top| !remove(top));
            if self.tops.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        eprintln!("cannot remove {:?}", self.tops);
    }
}

/// Kills what runs in a group of ours, and removes the group. Returns true once it has gone.
fn remove(group: &Path) -> bool {
    for child in group.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir())
    {
        remove(&child);
    }
    let processes = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    for pid in processes.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        _ = kill_process(pid, Signal::KILL);
    }
    if group.join("freezer.state").exists() {
        _ = fs::write(group.join("freezer.state"), "THAWED");
    }
    _ = fs::remove_dir(group);
    !group.exists()
}

fn own_group(controller: &str) -> Result<String> {
    let text = fs::read_to_string("/proc/self/cgroup")?;
    let mut groups = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    let own = groups.find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
    Ok(own.with_context(|| format!("this process is in no {controller} group"))?.1.into())
}
