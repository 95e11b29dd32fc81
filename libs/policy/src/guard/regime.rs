//! How much a job lets borrowers do, and when that changes.

use std::time::Duration;

use super::{Estimate, Observations, Schedule, TRIALS_KEPT, Trial, evidence::pool, schedule::window_for};

/// Windows until a laxer level is tried. Each setback doubles it.
const COOL_OFF_WINDOWS: u32 = 200;
const MOST_SETBACKS: u32 = 3;
/// By how much the clocks of a job's nodes and of the operator may differ.
const CLOCK_SKEW: Duration = Duration::from_secs(10);
/// One trial this far over budget is reason to look closely, unless the job's trials scatter by more.
const SUSPICIOUS_EXCESS: f64 = 0.05;

/// The steps of backing off, from the laxest. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Offline work also fills the gaps on training's cores.
    Soak,
    /// It keeps to the offline zone.
    #[default]
    Apart,
    /// It leaves training's NUMA nodes, if it has anywhere else to go.
    OtherNuma,
    Halved,
    NoOffline,
    /// Online replicas do not grow.
    OnlineFloors,
}

impl Level {
    const ALL: [Self; 6] =
        [Self::Soak, Self::Apart, Self::OtherNuma, Self::Halved, Self::NoOffline, Self::OnlineFloors];

    fn laxer(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)]
    }

    fn stricter(self) -> Self {
        *Self::ALL.get(self as usize + 1).unwrap_or(&self)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The next laxer level is on trial.
    Trying,
    /// This level is on trial.
    Checking,
    /// Trials are rare.
    #[default]
    Holding,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Regime {
    pub level: Level,
    pub phase: Phase,
    /// The length of a pause. `None` while progress cannot be measured.
    pub window: Option<Duration>,
    /// Trials from before this say nothing of this regime.
    pub since: Duration,
    pub setbacks: u32,
}

impl Regime {
    pub fn level_in_force(&self) -> Level {
        if self.phase == Phase::Trying { self.level.laxer() } else { self.level }
    }

    pub fn schedule(&self) -> Option<Schedule> {
        let window = self.window.filter(|_| self.level_in_force() < Level::NoOffline)?;
        Some(Schedule { window, is_dense: self.phase != Phase::Holding })
    }

    /// What offline work costs under this regime.
    pub fn estimate(&self, nodes: &[Observations]) -> Option<Estimate> {
        Estimate::of(self.trials(nodes))
    }

    /// An agent applies this to its own trials, and stops offline work without waiting for the operator.
    pub fn is_over(&self, budget: f64, nodes: &[Observations]) -> bool {
        self.estimate(nodes).is_some_and(|estimate| estimate.is_over(budget))
    }

    /// As after a clock was set back. No trial would count as evidence.
    pub fn is_from_the_future(&self, now: Duration) -> bool {
        self.since > now + CLOCK_SKEW
    }

    pub fn next(self, now: Duration, budget: f64, nodes: &[Observations]) -> Self {
        let step = nodes.iter().filter_map(|node| node.step).max();
        let Some(window) = step.and_then(|step| window_for(step, self.window)) else {
            return Self { level: self.level.max(Level::Apart), phase: Phase::Holding, window: None, ..self };
        };
        let current = Self { window: Some(window), ..self };
        let afresh = |level, phase| Self { level, phase, since: now, ..current };
        let cool_off = window * (COOL_OFF_WINDOWS << self.setbacks.min(MOST_SETBACKS));
        let is_new = self.window.is_none() && self.setbacks == 0;
        let has_cooled_off = self.phase != Phase::Trying && now.saturating_sub(self.since) >= cool_off;
        if self.is_from_the_future(now) {
            afresh(self.level.max(Level::Apart), Phase::Holding)
        } else if self.level > Level::Soak && (is_new || has_cooled_off) {
            afresh(self.level.min(Level::NoOffline), Phase::Trying)
        } else if self.level_in_force() >= Level::NoOffline {
            Self { level: self.level_by_waiting(budget, nodes), ..current }
        } else {
            current.judge(now, budget, nodes)
        }
    }

    fn judge(self, now: Duration, budget: f64, nodes: &[Observations]) -> Self {
        let level = self.level_in_force();
        let trials = self.trials(nodes);
        // Another job on the node can keep a level from being tried at all.
        let proof = Estimate::of(trials.iter().copied().filter(|trial| trial.level == Some(level)));
        let is_proven = proof.is_some_and(|proof| proof.is_within(budget));
        let is_spent = trials.len() >= TRIALS_KEPT;
        let is_over = self.is_over(budget, nodes) || nodes.chunks(1).any(|one_node| self.is_over(budget, one_node));
        let lacks_proof = match self.phase {
            Phase::Trying => !is_proven,
            Phase::Checking => level == Level::Soak && !is_proven,
            Phase::Holding => level == Level::Soak && proof.is_none(),
        };

        if is_over || (is_spent && lacks_proof) {
            let level = level.stricter();
            let phase = if level < Level::NoOffline { Phase::Checking } else { Phase::Holding };
            Self { level, phase, since: now, setbacks: (self.setbacks + 1).min(MOST_SETBACKS), ..self }
        } else if self.phase == Phase::Holding && ends_suspiciously(&trials, budget) {
            Self { phase: Phase::Checking, since: now, ..self }
        } else if is_proven || is_spent {
            Self { level, phase: Phase::Holding, ..self }
        } else {
            self
        }
    }

    /// Pauses cannot measure online work, so it is judged by how long training waits for a CPU.
    fn level_by_waiting(&self, budget: f64, nodes: &[Observations]) -> Level {
        let threshold = if self.level == Level::OnlineFloors { budget / 2.0 } else { budget };
        if nodes.iter().any(|node| node.waiting > threshold) { Level::OnlineFloors } else { Level::NoOffline }
    }

    /// A node that had not yet heard of this regime may have been laxer.
    fn trials(&self, nodes: &[Observations]) -> Vec<Trial> {
        let mut trials = pool(nodes, self.since);
        trials.retain(|trial| trial.level >= Some(self.level_in_force()));
        trials
    }
}

fn ends_suspiciously(trials: &[Trial], budget: f64) -> bool {
    let Some((latest, earlier)) = trials.split_last() else { return false };
    let scatter = Estimate::of(earlier.iter().copied()).and_then(|estimate| estimate.scatter());
    latest.slowdown.is_some_and(|slowdown| slowdown > budget + scatter.unwrap_or(0.0).max(SUSPICIOUS_EXCESS))
}
