//! Two cores with a trainer and real servers on them, shared in each of several ways.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gleaner_bench::percentile;
use gleaner_node::cores::{Cgroups, Host, read_topology};
use gleaner_policy::cores::topology::Topology;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    Setup, ddp,
    gleaner::{Gleaner, Source},
    sibling,
    trainers::{StepLog, Trainer},
    tree::Tree,
    unix_time,
};

pub const TRAINER: &str = "kubepods/podtrainer";
const INFERENCE: &str = "kubepods/besteffort";
const OFFLINE: &str = "kubepods/besteffort/podoffline";
const ONLINE: &str = "kubepods/besteffort/podonline";
pub const TRAINER_SHARES: u64 = 2048;
pub const LATENCY_TARGET: Duration = Duration::from_millis(100);
const DDP_GPU_SECONDS: f64 = 0.008;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arrangement {
    Alone,
    /// As under the kubelet's static policy, the trainer has a core for each of its busy threads, and BestEffort pods
    /// have the rest.
    Static,
    /// The online replica gets a quota of all that the trainer's peak leaves.
    Quota,
    BestEffort,
    Gleaner,
}

/// A slot is one stretch of time under one arrangement.
pub struct Slot {
    pub start: f64,
    pub end: f64,
    pub trainer_cpus: f64,
    pub inference_cpus: f64,
}

pub struct Node<'a> {
    setup: &'a Setup,
    pub topology: Topology,
    pub gleaner: Gleaner,
    pub log: StepLog,
    /// The trainer uses at most `peak_cpus` when it is alone, and would request `needed_cores`.
    pub peak_cpus: f64,
    needed_cores: usize,
    offline: Option<Child>,
    online: Option<Child>,
    /// The engine's cgroup settings are saved here while another arrangement has the node.
    set_aside: Option<Vec<(PathBuf, String)>>,
    pub tree: Tree,
    folder: TempDir,
}

/// Returns the topology of the machine's first two cores.
pub fn two_cores() -> Result<Topology> {
    let mut topology = read_topology("/sys".as_ref())?;
    ensure!(topology.cores.len() >= 2, "this needs two cores");
    topology.cores.truncate(2);
    Ok(topology)
}

impl<'a> Node<'a> {
    pub fn create(setup: &'a Setup, with_online: bool) -> Result<Self> {
        let topology = two_cores()?;
        // The folder is in memory, as the agent's state is on a node.
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let tree = Tree::create(folder.path(), &topology)?;
        tree.add_pod(TRAINER)?;
        tree.set_shares(TRAINER, TRAINER_SHARES)?;
        let cgroups = Cgroups::open(&tree.root)?;
        let isolated = Default::default();
        let host = Host { cgroups, topology: topology.clone(), isolated, procfs: "/proc".into(), sysfs: "/sys".into() };
        let gleaner = Gleaner::start(host, folder.path(), with_online)?;
        let log = StepLog::create(&folder.path().join("steps"))?;
        let (peak_cpus, needed_cores, offline, online, set_aside) = Default::default();
        Ok(Self { setup, topology, gleaner, log, peak_cpus, needed_cores, offline, online, set_aside, tree, folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts the trainer. The servers are stopped meanwhile, since a trainer sizes its work by timing it.
    pub fn start_trainer(&mut self, trainer: Trainer) -> Result<()> {
        self.arrange(Arrangement::Alone)?;
        let spawn = |program: &Path, arguments: [&str; 2]| {
            anyhow::Ok(self.tree.command(TRAINER, program)?.args(arguments).arg(self.path("steps")).spawn()?)
        };
        let child = match trainer {
            Trainer::Loader => spawn(&self.setup.options.python, ["-c", include_str!("../loader.py")])?,
            Trainer::Ddp => ddp::start(self.setup, &self.tree, TRAINER, &self.path(""), DDP_GPU_SECONDS)?,
            _ => spawn(&std::env::current_exe()?, ["train", &trainer.name().replace('_', "-")])?,
        };
        if trainer == Trainer::Ddp {
            self.gleaner.source = Source::Network(child.id());
        }
        self.await_steps(child, 100)?;
        let usage = (0..20).map(|_| Ok(self.measure(Duration::from_millis(200), false)?.trainer_cpus));
        self.peak_cpus = percentile(usage.collect::<Result<_>>()?, 0.9);
        self.needed_cores = trainer.cores();
        Ok(())
    }

    pub fn await_steps(&mut self, mut trainer: Child, steps: usize) -> Result<()> {
        while self.log.steps.len() < steps {
            ensure!(trainer.try_wait()?.is_none(), "the trainer has stopped");
            self.log.catch_up()?;
            self.setup.sleep(Duration::from_millis(100))?;
        }
        Ok(())
    }

    pub fn start_offline(&mut self) -> Result<()> {
        self.offline = Some(start_worker(self.setup, &self.tree, OFFLINE, self.folder.path())?);
        self.tree.set_shares(INFERENCE, 2)
    }

    /// Starts the online server, confines it to one core, and returns its address.
    pub fn start_online(&mut self) -> Result<String> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut command = server(self.setup, &self.tree, ONLINE, "serve")?;
        command.args(["--name", "m", "--listen", &address, "--latency", &format!("{LATENCY_TARGET:?}")]);
        self.online = Some(start_server(self.setup, command, &self.path("online.log"), "serving on")?);
        self.tree.set_cpus(ONLINE, self.topology.cores[1].cpus)?;
        Ok(address)
    }

    /// Puts the arrangement in force now, and measures it from `start`.
    pub fn slot(&mut self, arrangement: Arrangement, start: Instant, length: Duration) -> Result<Slot> {
        self.arrange(arrangement)?;
        match arrangement {
            Arrangement::Gleaner => self.gleaner.lead_in(self.setup, start)?,
            _ => self.setup.sleep(start.saturating_duration_since(Instant::now()))?,
        }
        self.measure(length, arrangement == Arrangement::Gleaner)
    }

    fn measure(&mut self, length: Duration, with_gleaner: bool) -> Result<Slot> {
        let usage = |tree: &Tree| anyhow::Ok([unix_time(), tree.cpu_seconds(TRAINER)?, tree.cpu_seconds(INFERENCE)?]);
        let [start, of_trainer, of_inference] = usage(&self.tree)?;
        match with_gleaner {
            true => self.gleaner.run(self.setup, &mut self.log, length)?,
            false => self.setup.sleep(length)?,
        }
        let [end, trainer, inference] = usage(&self.tree)?;
        let cpus = |seconds: f64| seconds / (end - start);
        Ok(Slot {
            start,
            end,
            trainer_cpus: cpus(trainer - of_trainer),
            inference_cpus: cpus(inference - of_inference),
        })
    }

    fn arrange(&mut self, arrangement: Arrangement) -> Result<()> {
        let all = self.topology.cpus();
        let first = self.topology.cores[0].cpus;
        let is_split = arrangement == Arrangement::Static && self.needed_cores == 1;
        self.tree.set_cpus(TRAINER, if is_split { first } else { all })?;
        self.tree
            .set_quota(INFERENCE, (arrangement == Arrangement::Quota).then_some(all.len() as f64 - self.peak_cpus))?;

        let servers = [(ONLINE, &mut self.online), (OFFLINE, &mut self.offline)];
        let mut servers: Vec<_> = servers.into_iter().filter_map(|(pod, child)| Some((pod, child.as_mut()?))).collect();
        if arrangement != Arrangement::Gleaner {
            let before = servers.iter().map(|(pod, _)| self.tree.free(pod)).collect::<Result<Vec<_>>>()?;
            self.set_aside.get_or_insert(before.concat());
        }
        for (pod, child) in &mut servers {
            ensure!(child.try_wait()?.is_none(), "the server in {pod} has stopped");
            if is_split {
                self.tree.set_cpus(pod, all - first)?;
            }
            let runs = match arrangement {
                Arrangement::Alone => false,
                Arrangement::Static => is_split,
                Arrangement::Quota => *pod == ONLINE,
                Arrangement::BestEffort | Arrangement::Gleaner => true,
            };
            kill_process(Pid::from_child(child), if runs { Signal::CONT } else { Signal::STOP })?;
        }
        for (file, value) in self.set_aside.take_if(|_| arrangement == Arrangement::Gleaner).into_iter().flatten() {
            fs::write(file, value)?;
        }
        Ok(())
    }
}

/// Starts a batch job that embeds text for longer than any run, and waits until it has tuned itself.
pub fn start_worker(setup: &Setup, tree: &Tree, pod: &str, folder: &Path) -> Result<Child> {
    let rows = texts().into_iter().map(|text| format!("{}\n", json!({"text": text})));
    fs::write(folder.join("texts.jsonl"), rows.collect::<String>().repeat(2000))?;
    let mut command = server(setup, tree, pod, "batch")?;
    command.arg("--input").arg(folder.join("texts.jsonl")).arg("--output").arg(folder.join("out"));
    start_server(setup, command, &folder.join("offline.log"), "tuned")
}

fn server(setup: &Setup, tree: &Tree, pod: &str, mode: &str) -> Result<Command> {
    let mut command = tree.command(pod, &sibling("gleaner-server")?)?;
    command.args([mode, "--task", "embedding", "--model"]).arg(&setup.options.model).env("RUST_LOG", "info");
    Ok(command)
}

fn start_server(setup: &Setup, mut command: Command, log: &Path, ready: &str) -> Result<Child> {
    let mut child = command.stdout(Stdio::null()).stderr(File::create(log)?).spawn()?;
    while !fs::read_to_string(log)?.contains(ready) {
        ensure!(child.try_wait()?.is_none(), "{}", fs::read_to_string(log)?);
        setup.sleep(Duration::from_millis(100))?;
    }
    Ok(child)
}

/// Returns the licence's clauses, which are real text of mixed lengths that never changes.
pub fn texts() -> Vec<String> {
    let clauses = include_str!("../../../LICENSE").split(['.', ';']);
    let texts = clauses.map(|clause| clause.split_whitespace().collect::<Vec<_>>().join(" "));
    texts.filter(|text| text.len() > 20).collect()
}
