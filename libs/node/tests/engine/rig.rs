//! A node of 2 x 2 cores x 2 threads, with a Guaranteed trainer, a Burstable replica and a BestEffort worker.

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use gleaner_node::cores::{
    BorrowerPlan, Cgroups, Confinement, Engine, Host, JobPlan, Plan, Progress, Report, Settings, TrainerPlan,
};
use gleaner_policy::cores::{
    cpuset::CpuSet,
    demand::CpuTime,
    guard::{Reading, Signal},
    topology::Topology,
};
use tempfile::TempDir;

const STEP: Duration = Duration::from_millis(50);
const FIRST_THREAD: usize = 100;
pub const GIBIBYTE: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V1,
    V2,
}

/// Describes one of the trainer's threads, with the shares of the time for which it runs and waits.
#[derive(Clone, Copy)]
pub struct Thread {
    pub mask: &'static str,
    pub running: f64,
    pub waiting: f64,
}

pub struct Rig {
    pub folder: TempDir,
    pub engine: Engine,
    pub plan: Plan,
    pub progress: Progress,
    pub threads: Vec<Thread>,
    /// Offline work slows the job by this fraction. With `None`, the job has no progress counter.
    pub slowdown: Option<f64>,
    pub version: Version,
    steps: f64,
    /// Totals are keyed by thread ID or cgroup.
    totals: BTreeMap<String, CpuTime>,
}

impl Rig {
    pub fn new(version: Version) -> Self {
        // The folder is in memory, since a run rewrites its files thousands of times.
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let root = folder.path().join("cgroup");
        for name in ["state", "proc", "cgroup"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        if version == Version::V2 {
            fs::write(root.join("cgroup.controllers"), "cpuset cpu memory").unwrap();
            fs::write(root.join("cpuset.cpus.effective"), "0-7").unwrap();
        } else {
            for controller in ["cpu", "cpuacct", "cpuset", "freezer", "memory"] {
                fs::create_dir(root.join(controller)).unwrap();
            }
        }
        let borrower = |uid: &str| BorrowerPlan { uid: uid.into(), memory_bytes: GIBIBYTE, ..BorrowerPlan::default() };
        let exclusive = "2-7".parse().unwrap();
        let plan = Plan {
            enforce: true,
            trainers: vec![TrainerPlan {
                uid: "train".into(),
                min_cores: 1,
                requested_cpus: 6.0,
                exclusive,
                ..TrainerPlan::default()
            }],
            jobs: vec![JobPlan { uid: "job".into(), pods: vec!["train".into()], budget: 0.02, ..JobPlan::default() }],
            borrowers: vec![
                BorrowerPlan { min_cores: 1, max_cores: 1, ..borrower("online") },
                BorrowerPlan { offline_slots: 1, freezable: true, ..borrower("offline") },
            ],
            ..Plan::default()
        };
        let threads = vec![Thread { mask: "2-7", running: 0.02, waiting: 0.0 }; 4];
        let (progress, totals) = Default::default();
        let mut rig = Self {
            engine: start(&folder),
            folder,
            plan,
            progress,
            threads,
            slowdown: None,
            version,
            steps: 0.0,
            totals,
        };
        for (pod, cpus) in [("podtrain", "2-7"), ("podonline", "0-1"), ("podoffline", "0-1")] {
            rig.add_pod(pod, cpus);
        }
        rig.write(&rig.in_version("podtrain/main/cpuset.effective_cpus", "podtrain/main/cpuset.cpus.effective"), "2-7");
        rig.set_available_memory(50);
        rig.advance(Duration::ZERO);
        rig
    }

    pub fn lending(version: Version) -> Self {
        let mut rig = Self::new(version);
        rig.run(3.0);
        assert_eq!(rig.cpusets(), ["4-5", "6-7"]);
        rig
    }

    pub fn add_pod(&self, pod: &str, cpus: &str) {
        let files: &[_] = match self.version {
            Version::V1 => &[
                ("cpuset.cpus", "0-7"),
                ("cpu.cfs_quota_us", "-1"),
                ("cpuacct.usage", "0"),
                ("freezer.state", "THAWED"),
                ("memory.limit_in_bytes", "-1"),
            ],
            Version::V2 => &[
                ("cpuset.cpus", ""),
                ("cpu.max", "max 100000"),
                ("cpu.idle", "0"),
                ("cpu.stat", "usage_usec 0"),
                ("cpu.weight", "2"),
                ("cgroup.freeze", "0"),
                ("cgroup.kill", ""),
                ("memory.max", "max"),
                ("pids.max", "max"),
            ],
        };
        for (file, value) in files {
            self.write(&format!("{pod}/{file}"), value);
            self.write(&format!("{pod}/main/{file}"), value);
        }
        self.write(&format!("{pod}/main/cpuset.cpus"), cpus);
    }

    pub fn path(&self, file: &str) -> PathBuf {
        let name = file.rsplit('/').next().unwrap();
        let controller = if name == "tasks" { "cpuset" } else { name.split('.').next().unwrap() };
        let class = match file.split('/').next().unwrap() {
            "podonline" => "burstable",
            "podoffline" | "podweak" => "besteffort",
            _ => "",
        };
        let tree = if self.version == Version::V1 { controller } else { "" };
        self.folder.path().join("cgroup").join(tree).join("kubepods").join(class).join(file)
    }

    pub fn state(&self, file: &str) -> PathBuf {
        self.folder.path().join("state").join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, value: &str) {
        write(self.path(file), value);
    }

    pub fn write_proc(&self, file: &str, value: &str) {
        write(self.folder.path().join("proc").join(file), value);
    }

    /// Sets how much of the node's 100 GiB is available.
    pub fn set_available_memory(&self, gibibytes: u64) {
        self.write_proc(
            "meminfo",
            &format!("MemTotal: {} kB\nMemFree: 1 kB\nMemAvailable: {} kB\n", 100 << 20, gibibytes << 20),
        );
    }

    /// Returns the cpusets of the replica and the worker. On v2, it checks that a pod's container has the same.
    pub fn cpusets(&self) -> [String; 2] {
        ["podonline", "podoffline"].map(|pod| {
            let cpus = self.read(&format!("{pod}/main/cpuset.cpus"));
            assert!(self.version == Version::V1 || cpus == self.read(&format!("{pod}/cpuset.cpus")));
            cpus
        })
    }

    /// Returns whether the replica and the worker are running, throttled or frozen.
    pub fn states(&self) -> [&'static str; 2] {
        ["podonline", "podoffline"].map(|pod| self.state_of(pod))
    }

    pub fn state_of(&self, pod: &str) -> &'static str {
        let read = |v1: &str, v2: &str| self.read(&format!("{pod}/{}", self.in_version(v1, v2)));
        match () {
            () if !["THAWED", "0"].contains(&read("main/freezer.state", "cgroup.freeze").as_str()) => "frozen",
            () if read("main/cpu.cfs_quota_us", "cpu.max").starts_with("5001") => "throttled",
            () => "running",
        }
    }

    pub fn set_load(&mut self, cpus: f64) {
        let share = cpus / self.threads.len() as f64;
        self.threads.iter_mut().for_each(|thread| thread.running = share);
    }

    pub fn run(&mut self, seconds: f64) -> Report {
        (0..(seconds / STEP.as_secs_f64()).round() as u32).map(|_| self.turn_after(STEP)).last().unwrap()
    }

    pub fn turn_after(&mut self, elapsed: Duration) -> Report {
        self.advance(elapsed);
        let report = self.engine.turn(self.progress.now, &self.plan, &self.progress);
        if let Some(job) = self.plan.jobs.first().filter(|_| self.slowdown.is_some()) {
            let reading = Reading { at: self.progress.now, total: self.steps };
            self.engine.read_progress(job, self.progress.now, &[(Signal::Counter, reading)]);
        }
        report
    }

    /// Moves the clock and the kernel's counters on.
    pub fn advance(&mut self, elapsed: Duration) {
        self.progress.now += elapsed;
        let is_working = self.path("podoffline/cpuset.cpus").exists() && self.state_of("podoffline") == "running";
        self.steps += elapsed.as_secs_f64() / (1.0 + self.slowdown.unwrap_or(0.0) * f64::from(is_working));
        for (id, Thread { mask, running, waiting }) in (FIRST_THREAD..).zip(self.threads.clone()) {
            let total = self.count(&id.to_string(), elapsed.mul_f64(running), elapsed.mul_f64(waiting));
            let cpu = mask.parse::<CpuSet>().unwrap().iter().next().unwrap();
            let file = |name: &str, text: String| self.write_proc(&format!("{id}/task/{id}/{name}"), &text);
            file("schedstat", format!("{} {} 1\n", total.used.as_nanos(), total.waited.as_nanos()));
            file("status", format!("Name:\tpython\nCpus_allowed_list:\t{mask}\nMems_allowed_list:\t0\n"));
            file("stat", format!("{id} (python) S {}{cpu} 0 0\n", "0 ".repeat(35)));
        }
        let ids: String = (FIRST_THREAD..).take(self.threads.len()).map(|id| format!("{id}\n")).collect();
        self.write(&format!("podtrain/main/{}", self.in_version("tasks", "cgroup.threads")), &ids);
        let training = self.threads.iter().map(|thread| thread.running).sum();
        self.use_cpus("podtrain", elapsed, training);
        self.use_cpus("podtrain/main", elapsed, training);
        if is_working {
            self.use_cpus("podoffline", elapsed, 1.0);
        }
    }

    pub fn use_cpus(&mut self, group: &str, elapsed: Duration, cpus: f64) {
        let used = self.count(group, elapsed.mul_f64(cpus), Duration::ZERO).used;
        match self.version {
            Version::V1 => self.write(&format!("{group}/cpuacct.usage"), &used.as_nanos().to_string()),
            Version::V2 => self.write(&format!("{group}/cpu.stat"), &format!("usage_usec {}\n", used.as_micros())),
        }
    }

    /// Stops abandoned borrowers as the watchdog does. Returns true if there were any.
    pub fn act_as_the_watchdog(&self) -> bool {
        let cgroups = Cgroups::open(&self.folder.path().join("cgroup")).unwrap();
        Confinement::open(&cgroups, &self.state("")).unwrap().stop_abandoned().unwrap()
    }

    pub fn restart(&mut self) {
        self.engine = start(&self.folder);
    }

    fn count(&mut self, key: &str, used: Duration, waited: Duration) -> CpuTime {
        let total = self.totals.entry(key.into()).or_default();
        *total += CpuTime { used, waited };
        *total
    }

    fn in_version(&self, v1: &str, v2: &str) -> String {
        if self.version == Version::V1 { v1.into() } else { v2.into() }
    }
}

fn start(folder: &TempDir) -> Engine {
    let cgroups = Cgroups::open(&folder.path().join("cgroup")).unwrap();
    let topology = Topology::regular(2, 2, 2);
    let host = Host {
        cgroups,
        topology,
        isolated: CpuSet::default(),
        procfs: folder.path().join("proc"),
        sysfs: folder.path().join("sys"),
    };
    let settings =
        Settings { lend_after: Duration::from_secs(2), starve_after: Duration::from_secs(60), most_threads: 500 };
    Engine::start(host, &folder.path().join("state"), settings).unwrap()
}

pub fn write(path: PathBuf, value: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, value).unwrap();
}
