//! The agent's engine, and the operator's part of the guard, for one trainer.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use gleaner_node::cores::{BorrowerPlan, Engine, Host, JobPlan, PERIOD, Plan, Progress, Report, Settings, TrainerPlan};
use gleaner_policy::guard::{Estimate, Observations, Phase, Reading, Regime};

use crate::{Setup, trainers::StepLog, unix_time};

pub const BUDGET: f64 = 0.02;
const JOB: &str = "job";
/// Steps and phases are fifty times shorter than a real job's, and so is this. Reclaiming is not faster.
const LEND_AFTER: Duration = Duration::from_millis(200);

pub struct Gleaner {
    engine: Engine,
    plan: Plan,
    start: Instant,
    /// The guard's clock and counter stand still while another arrangement has the node.
    progress: Progress,
    steps: f64,
    report: Report,
    last_lent: Instant,
    /// When the trainer last turned heavy while an online core was lent, until it has that back.
    jump: Option<f64>,
    was_heavy: bool,
    pub reclaim_seconds: Vec<f64>,
}

impl Gleaner {
    pub fn start(host: Host, state: &std::path::Path, with_online: bool) -> Result<Self> {
        let borrower =
            |uid: &str| BorrowerPlan { uid: uid.into(), memory_bytes: 2 << 30, freezable: true, ..Default::default() };
        let online = with_online.then(|| BorrowerPlan { min_cores: 1, max_cores: 1, ..borrower("online") });
        let requested_cpus = host.topology.cpus().len() as f64;
        let plan = Plan {
            enforce: true,
            trainers: vec![TrainerPlan {
                uid: "trainer".into(),
                min_cores: 1,
                requested_cpus,
                fenced: true,
                ..Default::default()
            }],
            jobs: vec![JobPlan { uid: JOB.into(), budget: BUDGET, regime: Regime::default() }],
            borrowers: online.into_iter().chain([BorrowerPlan { offline_slots: 1, ..borrower("offline") }]).collect(),
            ..Plan::default()
        };
        let settings = Settings { lend_after: LEND_AFTER, starve_after: Duration::MAX, most_threads: 2048 };
        Ok(Self {
            engine: Engine::start(host, state, settings)?,
            plan,
            start: Instant::now(),
            progress: Progress::default(),
            steps: 0.0,
            report: Report::default(),
            last_lent: Instant::now(),
            jump: None,
            was_heavy: false,
            reclaim_seconds: Vec::new(),
        })
    }

    /// For a while that is not measured, and that the guard does not see.
    pub fn lead_in(&mut self, setup: &Setup, log: &mut StepLog, end: Instant) -> Result<()> {
        self.was_heavy = log.catch_up()?.last().map_or(self.was_heavy, |step| step.is_next_heavy);
        while Instant::now() < end {
            self.read_steps(log)?;
            self.tick()?;
            setup.sleep(PERIOD.min(end.saturating_duration_since(Instant::now())))?;
        }
        Ok(())
    }

    pub fn run(&mut self, setup: &Setup, log: &mut StepLog, length: Duration) -> Result<()> {
        let (start, clock) = (Instant::now(), self.progress.now);
        while start.elapsed() < length {
            self.progress.now = clock + start.elapsed();
            self.steps += self.read_steps(log)? as f64;
            self.progress.readings.insert(JOB.into(), Reading { at: self.progress.now, total: self.steps });
            self.tick()?;
            setup.sleep(PERIOD.min(length.saturating_sub(start.elapsed())))?;
        }
        self.progress.now = clock + length;
        self.plan.jobs[0].regime = self.regime().next(self.progress.now, BUDGET, &self.observations());
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        (self.jump, self.report) = Default::default();
        Ok(self.engine.restore()?)
    }

    /// It has reached a verdict, or has long had nothing to lend and so nothing to measure.
    pub fn has_settled(&self) -> bool {
        let regime = self.regime();
        let lends = self.last_lent.elapsed() < Duration::from_secs(20);
        regime.window.is_some() && (regime.phase == Phase::Holding || (regime.phase == Phase::Checking && !lends))
    }

    pub fn regime(&self) -> Regime {
        self.plan.jobs[0].regime
    }

    pub fn estimate(&self) -> Option<Estimate> {
        self.regime().estimate(&self.observations()).filter(|estimate| estimate.margin.is_finite())
    }

    fn observations(&self) -> Vec<Observations> {
        self.engine.observations().into_values().collect()
    }

    fn read_steps(&mut self, log: &mut StepLog) -> Result<usize> {
        let steps = log.catch_up()?;
        for step in steps {
            if step.is_next_heavy && !self.was_heavy && !self.report.partition.online.is_empty() {
                self.jump.get_or_insert(step.end);
            }
            self.was_heavy = step.is_next_heavy;
        }
        Ok(steps.len())
    }

    fn tick(&mut self) -> Result<()> {
        if !self.engine.is_due(self.start.elapsed()) {
            self.engine.follow_progress(&self.plan, &self.progress, &self.report);
            return Ok(());
        }
        self.report = self.engine.tick(self.start.elapsed(), &self.plan, &self.progress);
        if let Some(obstacle) = &self.report.obstacle {
            bail!("the engine lends nothing: {obstacle}");
        }
        if self.report.borrowers.last().is_some_and(|offline| offline.confined) {
            self.last_lent = Instant::now();
        }
        let returned = self.jump.take_if(|_| self.report.partition.online.is_empty());
        self.reclaim_seconds.extend(returned.map(|jump| unix_time() - jump));
        Ok(())
    }
}
