//! A node of 2 x 2 cores x 2 threads: a Guaranteed trainer, a Burstable replica and a BestEffort worker.

use std::{fs, path::PathBuf, time::Duration};

use gleaner_node::cores::{BorrowerPlan, Cgroups, Edits, Engine, Host, Plan, Progress, Report, Settings, TrainerPlan};
use gleaner_policy::{guard::Reading, topology::Topology};
use tempfile::TempDir;

const STEP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V1,
    V2,
}

pub struct Rig {
    pub folder: TempDir,
    pub engine: Engine,
    pub plan: Plan,
    pub progress: Progress,
    /// What offline work costs the job, if the job has a counter.
    pub slowdown: Option<f64>,
    version: Version,
    steps: f64,
    used: [Duration; 2],
}

impl Rig {
    pub fn new(version: Version) -> Self {
        let folder = tempfile::tempdir().unwrap();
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
        let (cgroups, topology) = (Cgroups::open(&root).unwrap(), Topology::regular(2, 2, 2));
        let host = Host { cgroups, topology, procfs: folder.path().join("proc") };
        let settings =
            Settings { lend_after: Duration::from_secs(2), starve_after: Duration::from_secs(60), most_threads: 500 };
        let engine = Engine::start(host, &folder.path().join("state"), settings).unwrap();
        let borrower = |uid: &str| BorrowerPlan { uid: uid.into(), memory_bytes: 1 << 30, ..BorrowerPlan::default() };
        let plan = Plan {
            enforce: true,
            trainers: vec![TrainerPlan {
                uid: "train".into(),
                min_cores: 1,
                requested_cpus: 6.0,
                fenced: true,
                exclusive: vec!["2-7".parse().unwrap()],
                ..TrainerPlan::default()
            }],
            borrowers: vec![
                BorrowerPlan { min_cores: 1, max_cores: 1, ..borrower("online") },
                BorrowerPlan { offline_slots: 1, freezable: true, ..borrower("offline") },
            ],
            ..Plan::default()
        };
        let (progress, used) = Default::default();
        let rig = Self { folder, engine, plan, progress, slowdown: None, version, steps: 0.0, used };
        rig.make_groups();
        rig
    }

    fn make_groups(&self) {
        let files: &[_] = match self.version {
            Version::V1 => &[
                ("cpuset.cpus", "0-7"),
                ("cpu.cfs_quota_us", "-1"),
                ("freezer.state", "THAWED"),
                ("memory.limit_in_bytes", "-1"),
            ],
            Version::V2 => &[
                ("cpuset.cpus", ""),
                ("cpu.max", "max 100000"),
                ("cpu.idle", "0"),
                ("cpu.weight", "1"),
                ("cgroup.freeze", "0"),
                ("memory.max", "max"),
                ("pids.max", "max"),
            ],
        };
        for (pod, cpus) in [("podtrain", "2-7"), ("podonline", "0-1"), ("podoffline", "0-1")] {
            for (file, value) in files {
                self.write(&format!("{pod}/{file}"), value);
                self.write(&format!("{pod}/main/{file}"), value);
            }
            self.write(&format!("{pod}/main/cpuset.cpus"), cpus);
            for effective in ["cpuset.cpus.effective", "cpuset.effective_cpus"] {
                let group = self.path(&format!("{pod}/{effective}"));
                fs::write(group.parent().unwrap().with_file_name(effective), "0-7").unwrap();
            }
        }
    }

    pub fn lending(version: Version) -> Self {
        let mut rig = Self::new(version);
        rig.run(3.0, 0.1);
        match version {
            Version::V1 => assert_eq!(rig.cpusets(), ["2-3,6-7", "0-7", "4-5", "6-7"]),
            Version::V2 => assert_eq!(rig.cpusets(), ["0-3,6-7", "4-5", "4-5", "6-7"]),
        }
        rig
    }

    pub fn path(&self, file: &str) -> PathBuf {
        let controller = file.rsplit('/').next().unwrap().split('.').next().unwrap();
        let class = match file.split('/').next().unwrap() {
            "podonline" => "burstable",
            "podoffline" => "besteffort",
            _ => "",
        };
        let tree = if self.version == Version::V1 { controller } else { "" };
        self.folder.path().join("cgroup").join(tree).join("kubepods").join(class).join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, value: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), value).unwrap();
    }

    pub fn set_available_memory(&self, percent: u32) {
        let text = format!("MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: {percent} kB\n");
        fs::write(self.folder.path().join("proc/meminfo"), text).unwrap();
    }

    /// Of the trainer, the replica's pod, its container, and the worker.
    pub fn cpusets(&self) -> [String; 4] {
        let leaf = if self.version == Version::V1 { "/main" } else { "" };
        [("podtrain", leaf), ("podonline", ""), ("podonline", "/main"), ("podoffline", leaf)]
            .map(|(pod, leaf)| self.read(&format!("{pod}{leaf}/cpuset.cpus")))
    }

    pub fn run(&mut self, seconds: f64, trainer_cpus: f64) -> Report {
        let mut report = Report::default();
        for _ in 0..(seconds / STEP.as_secs_f64()).round() as u32 {
            let is_working = self.version == Version::V2 && self.read("podoffline/cgroup.freeze") == "0";
            self.count_use([trainer_cpus, f64::from(is_working)]);
            self.progress.now += STEP;
            if let Some(slowdown) = self.slowdown {
                self.steps += 1.0 / (1.0 + slowdown * f64::from(is_working));
                self.progress.readings.insert("job".into(), Reading { at: self.progress.now, total: self.steps });
            }
            report = self.engine.tick(self.progress.now, &self.plan, &self.progress);
        }
        report
    }

    fn count_use(&mut self, cpus: [f64; 2]) {
        for (index, pod) in ["podtrain", "podoffline"].into_iter().enumerate() {
            self.used[index] += STEP.mul_f64(cpus[index]);
            match self.version {
                Version::V1 => self.write(&format!("{pod}/cpuacct.usage"), &self.used[index].as_nanos().to_string()),
                Version::V2 => {
                    self.write(&format!("{pod}/cpu.stat"), &format!("usage_usec {}\n", self.used[index].as_micros()));
                }
            }
        }
    }

    pub fn undo_as_the_watchdog(&self) {
        let cgroups = Cgroups::open(&self.folder.path().join("cgroup")).unwrap();
        Edits::open(&cgroups, &self.folder.path().join("state")).undo_all().unwrap();
    }
}
