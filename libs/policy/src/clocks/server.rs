//! What the governor needs of a model of a server. There is one for batch servers, and one for LLM servers.

use std::time::Duration;

use super::{
    Clock, GpuReading, Reading,
    profile::{Metric, Profile, Target},
};

pub(super) trait Server: Send + Sync {
    /// Learns from two readings. Returns `None` if the second cannot follow from the first.
    fn observe(&mut self, step: Step) -> Option<Observation>;

    /// Returns the clock that should keep the targets for the least energy, until the next reading.
    fn needed(&self, moment: Moment) -> Clock;

    /// Returns for how long a lower clock must go on being enough, after the reading that first showed it.
    fn hold(&self, least: Duration, reaction_seconds: f64) -> Duration;

    /// Forgets whatever depends on readings that follow one another.
    fn skip_gap(&mut self);

    /// Returns the learned profile, or `None` until it rests on enough traffic.
    fn learned(&self) -> Option<Profile>;
}

/// A prior is what is known of a replica before it has been observed.
#[derive(Clone, Copy, Debug)]
pub enum Prior<'a> {
    None,
    Given(&'a Profile),
    /// An earlier governor learned this profile.
    Learned(&'a Profile),
}

#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub now: Duration,
    pub elapsed: Duration,
    pub before: &'a Reading,
    pub after: &'a Reading,
    pub gpu: GpuReading,
    /// This clock was chosen at the earlier reading. In `Observe` the GPU does not run at it.
    pub wanted: Clock,
}

pub(super) struct Observation {
    pub is_active: bool,
    /// Most of what a target timed between the readings was late.
    pub is_late: bool,
    pub saving: ModelledSaving,
}

#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub clock: Clock,
    /// The server has had nothing to do for long enough to be parked.
    pub is_idle: bool,
    /// It takes this long from choosing a clock to a reading that shows it.
    pub reaction_seconds: f64,
}

/// Savings are in joules, for one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelledSaving {
    /// The GPU saved this much at the clock that it ran at, compared with its highest.
    pub made: f64,
    /// The wanted clock would have saved this much more than the one that the GPU ran at.
    pub forgone: f64,
}

impl ModelledSaving {
    /// Compares the joules that the same work takes at three clocks, where the model knows them.
    pub(super) fn of(top: Option<f64>, reached: Option<f64>, wanted: Option<f64>) -> Self {
        let saved = |from: Option<f64>, to: Option<f64>| from.zip(to).map_or(0.0, |(from, to)| (from - to).max(0.0));
        Self { made: saved(top, reached), forgone: saved(reached, wanted) }
    }
}

/// Returns the tightest target that a queue can break.
pub(super) fn horizon(targets: &[Target]) -> Duration {
    let queued = targets.iter().filter(|target| target.metric != Metric::InterTokenLatency);
    queued.map(|target| target.latency).min().unwrap_or(Duration::from_secs(1))
}
