//! What is really in force on the node, read over SSH from the kernel and the GPU double.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result, ensure};
use gleaner_policy::cores::cpuset::CpuSet;
use serde_json::Value;

use crate::{
    cluster::{Namespace, get, text},
    eventually,
    process::lab,
};

/// The simulated GPU runs at this clock when it is not locked.
pub const DEFAULT_MHZ: u32 = 1410;

pub fn shell(script: &str) -> Result<String> {
    lab(&["ssh", script])
}

pub fn set_cpu_policy(policy: &str) -> Result<()> {
    lab(&["cpu-policy", policy]).map(drop)
}

/// A borrower's pod has this `cpu.max` while it is throttled.
pub const THROTTLED: &str = "5001 100000";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Running,
    /// The container is thawed, and its pod has a twentieth of a CPU.
    Throttled,
    Frozen,
}

/// A state says how fast a container may run, and where.
#[derive(Clone, Copy, PartialEq)]
pub struct State {
    pub pace: Pace,
    pub cpus: CpuSet,
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} on CPUs {}", self.pace, self.cpus)
    }
}

/// This maps each thread's ID to its `Cpus_allowed`.
pub type Affinities = BTreeMap<u32, CpuSet>;

/// A container is identified by the path of its cgroup.
pub struct Container(String);

impl Container {
    /// Finds the pod's first container.
    pub fn of(pod: &Value) -> Result<Self> {
        Self::named(pod, text(pod, "/spec/containers/0/name"))
    }

    pub fn named(pod: &Value, name: &str) -> Result<Self> {
        let mut statuses = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
        let status = statuses.find(|status| status["name"] == name).context("no such container")?;
        let id = text(status, "/containerID").trim_start_matches("containerd://");
        let class = match text(pod, "/status/qosClass") {
            "Guaranteed" => "kubepods".into(),
            class => format!("kubepods-{0}.slice/kubepods-{0}", class.to_lowercase()),
        };
        let uid = text(pod, "/metadata/uid").replace('-', "_");
        Ok(Self(format!("/sys/fs/cgroup/kubepods.slice/{class}-pod{uid}.slice/cri-containerd-{id}.scope")))
    }

    /// Fails if the container has stopped, since a pod's status can still name one that has.
    pub fn alive(self) -> Result<Self> {
        ensure!(self.read("cgroup.events")?.contains("populated 1"), "it has stopped");
        Ok(self)
    }

    /// Reads a file of the container's cgroup. The pod's files are under `../`.
    pub fn read(&self, file: &str) -> Result<String> {
        shell(&format!("echo \"$(<{}/{file})\"; test -e {0}/{file}", self.0))
    }

    /// Returns the name of the container's systemd scope.
    pub fn unit(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the CPUs on which the container's processes may run.
    pub fn cpus(&self) -> Result<CpuSet> {
        Ok(self.read("cpuset.cpus.effective")?.parse()?)
    }

    pub fn is_frozen(&self) -> Result<bool> {
        Ok(self.read("cgroup.events")?.contains("frozen 1"))
    }

    /// Reads the cgroup's files in one call, so that they describe nearly the same moment.
    pub fn state(&self) -> Result<State> {
        let files = shell(&format!("cd {} && cat cpuset.cpus.effective ../cpu.max cgroup.events", self.0))?;
        let lines: Vec<_> = files.lines().collect();
        let [cpus, quota, events @ ..] = &lines[..] else { anyhow::bail!("cannot parse {files:?}") };
        let pace = match (events.contains(&"frozen 1"), *quota == THROTTLED) {
            (true, _) => Pace::Frozen,
            (false, true) => Pace::Throttled,
            (false, false) => Pace::Running,
        };
        Ok(State { pace, cpus: cpus.parse()? })
    }

    /// Succeeds if the container has this pace on exactly these CPUs.
    pub fn is(&self, pace: Pace, cpus: CpuSet) -> Result<()> {
        let found = self.state()?;
        let wanted = State { pace, cpus };
        ensure!(found == wanted, "a container is {found}, and not {wanted}");
        Ok(())
    }

    pub fn affinities(&self) -> Result<Affinities> {
        let files = format!("$(printf '%s/status ' $(<{}/cgroup.threads))", self.0);
        let lines = shell(&format!("cd /proc && grep --with-filename Cpus_allowed_list {files}"))?;
        let parse = |line: &str| {
            let (thread, cpus) = line.split_once("/status:Cpus_allowed_list:").with_context(|| line.to_owned())?;
            Ok((thread.parse()?, cpus.trim().parse()?))
        };
        lines.lines().map(parse).collect()
    }

    pub fn signal(&self, signal: &str) -> Result<()> {
        shell(&format!("kill -{signal} $(<{}/cgroup.procs)", self.0)).map(drop)
    }

    pub fn variable(&self, name: &str) -> Result<String> {
        shell(&format!("tr '\\0' '\\n' <{}/environ | sed -n 's/^{name}=//p'", self.first_process()))
    }

    /// Makes the example trainer busy or idle. `kubectl exec` would itself count as the pod's demand.
    pub fn set_busy(&self, busy: bool) -> Result<()> {
        shell(&format!("{} {}/root/tmp/busy", if busy { "touch" } else { "rm -f" }, self.first_process())).map(drop)
    }

    /// Returns the first process's own memory in MiB, and its number of open files.
    pub fn footprint(&self) -> Result<[f64; 2]> {
        let text = shell(&format!("cd {} && grep RssAnon status && ls fd | wc -l", self.first_process()))?;
        let numbers: Vec<f64> = text.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [kibibytes, files] = numbers[..] else { anyhow::bail!("{text}") };
        Ok([kibibytes / 1024.0, files])
    }

    fn first_process(&self) -> String {
        format!("/proc/$(sort -n {}/cgroup.procs | head -n 1)", self.0)
    }
}

/// This collects containers' exit codes from containerd's events, since a busy kubelet can miss them.
pub struct Exits {
    watcher_pid: String,
}

impl Exits {
    pub fn watch() -> Result<Self> {
        let watcher_pid = shell("ctr --namespace k8s.io events >/run/events 2>&1 </dev/null & echo $!")?;
        let make_an_event = "ctr --namespace k8s.io images label localhost/gleaner-doubles:latest probe=$RANDOM";
        eventually("containerd's events are watched", || {
            shell(&format!("{make_an_event} && grep images /run/events"))
        })?;
        Ok(Self { watcher_pid })
    }

    pub fn code_of(&self, container: &Container) -> Result<u64> {
        let events = shell("cat /run/events")?;
        let exits =
            events.lines().filter_map(|line| serde_json::from_str::<Value>(line.split_once(" /tasks/exit ")?.1).ok());
        let mut own = exits.filter(|exit| container.0.ends_with(&format!("-{}.scope", text(exit, "/id"))));
        Ok(own.next().context("it has not exited")?["exit_status"].as_u64().unwrap_or(0))
    }
}

impl Drop for Exits {
    fn drop(&mut self) {
        _ = shell(&format!("kill {}", self.watcher_pid));
    }
}

/// Returns the MHz of each GPU that is locked, by UUID.
pub fn clock_locks() -> Result<BTreeMap<String, u32>> {
    Ok(serde_json::from_str(&shell("echo \"$(</run/nvidia/driver/locks.json)\"")?)?)
}

/// Returns the rows that the example offline job wrote.
pub fn batch_output(namespace: Namespace) -> Result<Vec<Value>> {
    let claim = namespace.get("persistentvolumeclaim results")?;
    let volume = get(&format!("persistentvolume {}", text(&claim, "/spec/volumeName")))?;
    let rows = shell(&format!(
        "cd {}/embeddings && test -e _SUCCESS && cat part-*.jsonl",
        text(&volume, "/spec/hostPath/path")
    ))?;
    Ok(rows.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}
