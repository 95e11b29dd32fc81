//! Two cores with a trainer and real servers on them, shared in each of several ways.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use gleaner_bench::percentile;
use gleaner_node::cores::{Cgroups, Host, read_topology};
use gleaner_policy::topology::Topology;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    Setup,
    gleaner::Gleaner,
    sibling,
    trainers::{StepLog, Trainer},
    tree::Tree,
    unix_time,
};

const TRAINER: &str = "kubepods/podtrainer";
const INFERENCE: &str = "kubepods/besteffort";
const OFFLINE: &str = "kubepods/besteffort/podoffline";
const ONLINE: &str = "kubepods/besteffort/podonline";
const TRAINER_SHARES: u64 = 2048;
/// Before each window, for queues and thread pools to adjust.
pub const LEAD_IN: Duration = Duration::from_millis(120);
pub const LATENCY_TARGET: Duration = Duration::from_millis(100);
const LONGEST_SETTLING: Duration = Duration::from_secs(240);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arrangement {
    Alone,
    /// Alone again, to show the noise.
    Control,
    Equal,
    BestEffort,
    Fixed,
    Gleaner,
}

pub struct Window {
    pub start: f64,
    pub step_seconds: f64,
    pub trainer_cpus: f64,
    pub inference_cpus: f64,
    /// This program's, which runs the engine.
    pub own_cpus: f64,
}

pub struct Node<'a> {
    setup: &'a Setup,
    pub topology: Topology,
    pub gleaner: Gleaner,
    log: StepLog,
    /// The most that the trainer uses when it is alone.
    pub peak_cpus: f64,
    offline: Option<Child>,
    online: Option<Child>,
    tree: Tree,
    folder: TempDir,
}

impl<'a> Node<'a> {
    pub fn create(setup: &'a Setup, with_online: bool) -> Result<Self> {
        let mut topology = read_topology("/sys".as_ref())?;
        ensure!(topology.cores.len() >= 2, "this needs two cores");
        topology.cores.truncate(2);
        // In memory, as the agent's state is on a node.
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let tree = Tree::create(folder.path(), topology.cpus())?;
        tree.add_pod(TRAINER)?;
        let host = Host { cgroups: Cgroups::open(&tree.root)?, topology: topology.clone(), procfs: "/proc".into() };
        let gleaner = Gleaner::start(host, folder.path(), with_online)?;
        let log = StepLog::create(&folder.path().join("steps"))?;
        Ok(Self { setup, topology, gleaner, log, peak_cpus: 0.0, offline: None, online: None, tree, folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// While the servers are stopped, since it sizes its work by timing it.
    pub fn start_trainer(&mut self, trainer: Trainer) -> Result<()> {
        let mut command = match trainer {
            Trainer::Loader => self.tree.command(TRAINER, &self.setup.options.python)?,
            _ => self.tree.command(TRAINER, &std::env::current_exe()?)?,
        };
        match trainer {
            Trainer::Loader => command.args(["-c", include_str!("../loader.py")]),
            _ => command.args(["train", &trainer.name().replace('_', "-")]),
        };
        self.arrange(Arrangement::Alone)?;
        let mut child = command.arg(self.path("steps")).spawn()?;
        self.tree.set_shares(TRAINER, TRAINER_SHARES)?;
        while self.log.steps.len() < 100 {
            ensure!(child.try_wait()?.is_none(), "the trainer has stopped");
            self.log.catch_up()?;
            self.setup.sleep(Duration::from_millis(100))?;
        }
        let usage = (0..20).map(|_| Ok(self.measure(Duration::from_millis(200), false)?.trainer_cpus));
        self.peak_cpus = percentile(usage.collect::<Result<_>>()?, 0.9);
        Ok(())
    }

    pub fn start_offline(&mut self) -> Result<()> {
        let rows = texts().into_iter().map(|text| format!("{}\n", json!({"text": text})));
        fs::write(self.path("texts.jsonl"), rows.collect::<String>().repeat(2000))?;
        let mut command = self.server(OFFLINE, "batch")?;
        command.arg("--input").arg(self.path("texts.jsonl")).arg("--output").arg(self.path("out"));
        self.offline = Some(self.start_server(command, "tuned")?);
        Ok(())
    }

    /// Leaves it on one core, and returns its address.
    pub fn start_online(&mut self) -> Result<String> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut command = self.server(ONLINE, "serve")?;
        command.args(["--name", "m", "--listen", &address, "--latency", &format!("{LATENCY_TARGET:?}")]);
        self.online = Some(self.start_server(command, "serving on")?);
        self.tree.set_cpus(ONLINE, self.topology.cores[1].cpus)?;
        Ok(address)
    }

    fn server(&self, pod: &str, mode: &str) -> Result<Command> {
        let mut command = self.tree.command(pod, &sibling("gleaner-server")?)?;
        command.args([mode, "--task", "embedding", "--model"]).arg(&self.setup.options.model).env("RUST_LOG", "info");
        Ok(command)
    }

    fn start_server(&self, mut command: Command, ready: &str) -> Result<Child> {
        let log = tempfile::NamedTempFile::new_in(self.folder.path())?.keep()?.1;
        let mut child = command.stdout(Stdio::null()).stderr(File::create(&log)?).spawn()?;
        while !fs::read_to_string(&log)?.contains(ready) {
            ensure!(child.try_wait()?.is_none(), "{}", fs::read_to_string(&log)?);
            self.setup.sleep(Duration::from_millis(100))?;
        }
        Ok(child)
    }

    /// Runs Gleaner until its guard has a verdict, and for at least this long. Returns how long that took.
    pub fn settle(&mut self, at_least: Duration) -> Result<Duration> {
        self.arrange(Arrangement::Gleaner)?;
        let start = Instant::now();
        self.gleaner.lead_in(self.setup, &mut self.log, start + Duration::from_secs(1))?;
        while start.elapsed() < at_least || (!self.gleaner.has_settled() && start.elapsed() < LONGEST_SETTLING) {
            self.measure(Duration::from_millis(512), true)?;
        }
        Ok(start.elapsed())
    }

    /// The arrangement is in force from now, and is measured from `start`.
    pub fn window(&mut self, arrangement: Arrangement, start: Instant, length: Duration) -> Result<Window> {
        self.arrange(arrangement)?;
        match arrangement {
            Arrangement::Gleaner => self.gleaner.lead_in(self.setup, &mut self.log, start)?,
            _ => self.setup.sleep(start.saturating_duration_since(Instant::now()))?,
        }
        self.measure(length, arrangement == Arrangement::Gleaner)
    }

    fn measure(&mut self, length: Duration, with_gleaner: bool) -> Result<Window> {
        let usage = |tree: &Tree| {
            anyhow::Ok((unix_time(), tree.cpu_seconds(TRAINER)?, tree.cpu_seconds(INFERENCE)?, own_cpu_seconds()?))
        };
        let before = usage(&self.tree)?;
        match with_gleaner {
            true => self.gleaner.run(self.setup, &mut self.log, length)?,
            false => self.setup.sleep(length)?,
        }
        let after = usage(&self.tree)?;
        let (start, seconds) = (before.0, after.0 - before.0);
        let ends = self.log.ends_since(start)?;
        let span = ends.last().zip(ends.first()).filter(|_| ends.len() > 1).context("the trainer has stalled")?;
        Ok(Window {
            start,
            step_seconds: (span.0 - span.1) / (ends.len() - 1) as f64,
            trainer_cpus: (after.1 - before.1) / seconds,
            inference_cpus: (after.2 - before.2) / seconds,
            own_cpus: (after.3 - before.3) / seconds,
        })
    }

    fn arrange(&mut self, arrangement: Arrangement) -> Result<()> {
        self.gleaner.stop()?;
        let (all, first) = (self.topology.cpus(), self.topology.cores[0].cpus);
        // A core each if the peak fits in one, and otherwise a quota of what the peak leaves.
        let (trainers, servers, quota) = match arrangement {
            Arrangement::Fixed if self.peak_cpus <= 1.0 => (first, all - first, None),
            Arrangement::Fixed => (all, all, Some(all.len() as f64 - self.peak_cpus)),
            _ => (all, all, None),
        };
        self.tree.set_cpus(TRAINER, trainers)?;
        self.tree.set_quota(INFERENCE, quota)?;
        self.tree.set_shares(INFERENCE, if arrangement == Arrangement::Equal { TRAINER_SHARES } else { 2 })?;

        let lends = arrangement > Arrangement::Control;
        // A fixed share does its best for online requests if they have all of it.
        let is_online_only = arrangement == Arrangement::Fixed && self.online.is_some();
        for (pod, child, runs) in
            [(ONLINE, &mut self.online, lends), (OFFLINE, &mut self.offline, lends && !is_online_only)]
        {
            let Some(child) = child else { continue };
            ensure!(child.try_wait()?.is_none(), "the server in {pod} has stopped");
            self.tree.set_cpus(pod, servers)?;
            kill_process(Pid::from_child(child), if runs { Signal::CONT } else { Signal::STOP })?;
        }
        Ok(())
    }
}

fn own_cpu_seconds() -> Result<f64> {
    let text = fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(text.split_whitespace().next().context("no CPU time")?.parse::<f64>()? * 1e-9)
}

/// The licence's clauses: real text of mixed lengths that never changes.
pub fn texts() -> Vec<String> {
    let clauses = include_str!("../../../LICENSE").split(['.', ';']);
    let texts = clauses.map(|clause| clause.split_whitespace().collect::<Vec<_>>().join(" "));
    texts.filter(|text| text.len() > 20).collect()
}
