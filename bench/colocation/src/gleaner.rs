//! The agent's engine, and the operator's part of the guard, for one trainer.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use gleaner_node::{
    cores::{BorrowerPlan, Engine, Host, JobPlan, PERIOD, Plan, Progress, Report, Settings, TrainerPlan},
    progress::network_bytes,
};
use gleaner_policy::cores::guard::{Estimate, Evidence, Reading, Regime, Signal};

use crate::{Setup, trainers::StepLog, unix_time};

pub const BUDGET: f64 = 0.02;
/// Steps and phases are fifty times shorter than a real job's, and so is this delay. Reclaiming is not faster.
const LEND_AFTER: Duration = Duration::from_millis(200);
/// Every window of the guard ends at a multiple of this.
const BOUNDARY: Duration = Duration::from_millis(128);

/// The source is what the guard is given as the trainer's progress.
#[derive(Clone, Copy)]
pub enum Source {
    Steps,
    /// Progress is the bytes sent in the network namespace of the process with this ID.
    Network(u32),
    Nothing,
}

pub struct Gleaner {
    pub source: Source,
    engine: Engine,
    plan: Plan,
    evidence: Evidence,
    start: Instant,
    /// The guard's clock and counter stand still while another arrangement has the node.
    progress: Progress,
    work: f64,
    report: Report,
    /// This is when the trainer last turned heavy while an online core was lent. It is cleared once that core is back.
    jump: Option<f64>,
    was_heavy: bool,
    pub reclaim_seconds: Vec<f64>,
}

impl Gleaner {
    pub fn start(host: Host, state: &Path, with_online: bool) -> Result<Self> {
        let borrower =
            |uid: &str| BorrowerPlan { uid: uid.into(), memory_bytes: 1 << 30, freezable: true, ..Default::default() };
        let online = with_online.then(|| BorrowerPlan { min_cores: 1, max_cores: 2, ..borrower("online") });
        let requested_cpus = host.topology.cpus().len() as f64;
        let plan = Plan {
            enforce: true,
            trainers: vec![TrainerPlan { uid: "trainer".into(), min_cores: 1, requested_cpus, ..Default::default() }],
            jobs: vec![JobPlan {
                uid: "job".into(),
                pods: vec!["trainer".into()],
                budget: BUDGET,
                ..Default::default()
            }],
            borrowers: online.into_iter().chain([BorrowerPlan { offline_slots: 1, ..borrower("offline") }]).collect(),
            ..Plan::default()
        };
        let settings = Settings { lend_after: LEND_AFTER, starve_after: Duration::MAX, most_threads: 2048 };
        Ok(Self {
            source: Source::Steps,
            engine: Engine::start(host, state, settings)?,
            plan,
            evidence: Evidence::default(),
            start: Instant::now(),
            progress: Progress { is_operator_watching: true, ..Progress::default() },
            work: 0.0,
            report: Report::default(),
            jump: None,
            was_heavy: false,
            reclaim_seconds: Vec::new(),
        })
    }

    /// Runs the engine until `end`. This time is not measured, and the guard does not see it.
    pub fn lead_in(&mut self, setup: &Setup, end: Instant) -> Result<()> {
        self.turn()?;
        while Instant::now() < end {
            setup.sleep(PERIOD.min(end.saturating_duration_since(Instant::now())))?;
            self.look()?;
        }
        Ok(())
    }

    /// Runs the engine and the guard for `length`, which must be a multiple of [`BOUNDARY`].
    pub fn run(&mut self, setup: &Setup, log: &mut StepLog, length: Duration) -> Result<()> {
        let start = Instant::now();
        let clock = self.progress.now;
        let unix_start = unix_time();
        self.was_heavy = log.catch_up()?.last().map_or(self.was_heavy, |step| step.is_next_heavy);
        self.jump = None;
        let mut done = self.done(log, unix_start)?;
        for boundary in (1..=length.as_millis() / BOUNDARY.as_millis()).map(|number| BOUNDARY * number as u32) {
            while self.progress.now < clock + boundary {
                setup.sleep(PERIOD.min(boundary.saturating_sub(start.elapsed())))?;
                self.progress.now = clock + start.elapsed().min(boundary);
                self.note_jumps(log)?;
                let (total, at) = self.done(log, unix_start)?;
                if at > done.1 {
                    self.work += total - done.0;
                    done = (total, at);
                    self.read(Reading { at: clock + Duration::from_secs_f64(at - unix_start), total: self.work });
                }
                self.look()?;
            }
            self.turn()?;
            let seen: Vec<_> = self.engine.observations().into_values().collect();
            self.plan.jobs[0].regime = self.regime().next(self.progress.now, BUDGET, &mut self.evidence, &seen);
        }
        Ok(())
    }

    pub fn regime(&self) -> Regime {
        self.plan.jobs[0].regime
    }

    pub fn estimate(&self) -> Option<Estimate> {
        self.regime().slowdown(&self.evidence)
    }

    pub fn describe(&self) -> String {
        let Regime { dose, window, online, .. } = self.regime();
        let cost =
            self.estimate().map_or("unknown".into(), |it| format!("{:.2}% ± {:.2}", it.mean * 1e2, it.margin() * 1e2));
        let trials = self.evidence.trials;
        let noise = self.evidence.noise.sqrt() * 1e2;
        format!("{dose:?}, {online:?}; cost {cost} after {trials} trials of {window:?}, with a noise of {noise:.1}%")
    }

    /// Returns the source's total, and the moment that it holds for, which is no earlier than `since`.
    fn done(&self, log: &StepLog, since: f64) -> Result<(f64, f64)> {
        Ok(match (self.source, &log.steps[..]) {
            (Source::Network(pid), _) => {
                (network_bytes("/proc".as_ref(), pid).context("the job has stopped")?, unix_time())
            }
            (Source::Steps, [.., last]) if last.end >= since => (log.steps.len() as f64, last.end),
            // The step that is under way counts in part.
            (Source::Steps, [.., before, last]) => {
                (log.steps.len() as f64 + ((since - last.end) / (last.end - before.end)).min(0.99), since)
            }
            _ => (0.0, since),
        })
    }

    fn read(&mut self, reading: Reading) {
        let signal = if let Source::Network(_) = self.source { Signal::NetworkBytes } else { Signal::Counter };
        self.engine.read_progress(&self.plan.jobs[0], self.progress.now, &[(signal, reading)]);
    }

    fn note_jumps(&mut self, log: &mut StepLog) -> Result<()> {
        for step in log.catch_up()? {
            if step.is_next_heavy && !self.was_heavy && !self.report.partition.online.is_empty() {
                self.jump.get_or_insert(step.end);
            }
            self.was_heavy = step.is_next_heavy;
        }
        Ok(())
    }

    fn look(&mut self) -> Result<()> {
        if self.engine.watch(self.start.elapsed()) { self.turn() } else { Ok(()) }
    }

    fn turn(&mut self) -> Result<()> {
        self.report = self.engine.turn(self.start.elapsed(), &self.plan, &self.progress);
        if let Some(obstacle) = &self.report.obstacle {
            bail!("the engine lends nothing: {obstacle}");
        }
        if let Some(blocked_reason) = self.report.borrowers.iter().find_map(|borrower| borrower.blocked_reason.as_ref())
        {
            bail!("a borrower is held up: {blocked_reason}");
        }
        let returned = self.jump.take_if(|_| self.report.partition.online.is_empty());
        self.reclaim_seconds.extend(returned.map(|jump| unix_time() - jump));
        Ok(())
    }
}
