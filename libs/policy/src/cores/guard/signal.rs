//! Tells which of a job's counters follow its progress. The guard needs only a ratio within one job, so any
//! total that grows with the work will do.

use std::{collections::VecDeque, time::Duration};

const CHANGES_KEPT: usize = 256;
const FEWEST_CHANGES: usize = 6;
/// The evenness of a flow is judged over runs of this many changes.
const RUN: usize = 48;
const STEPS_UNTIL_LOST: u32 = 200;
/// Heartbeats and scrapes follow timers, not steps, and stay far below this many bytes a second.
const LEAST_BYTE_RATE: f64 = 1e6;
/// Utilisation does not show where steps end, so it is taken to have long ones.
const UTILISATION_STEP: Duration = Duration::from_secs(10);
/// A signal is judged by this many readings taken while training is at rest.
const REST_READINGS: u32 = 16;
/// A signal that was rejected gets another chance once training has not rested for this long.
const REST_MEMORY: Duration = Duration::from_secs(3600);

/// The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Signal {
    Counter,
    Log,
    NvlinkBytes,
    RdmaBytes,
    NetworkBytes,
    TensorActivity,
    PcieBytes,
    GpuUtilisation,
}

impl Signal {
    /// Returns true if the job itself reports this total, so that it cannot move for another reason.
    pub(super) fn counts_steps(self) -> bool {
        matches!(self, Self::Counter | Self::Log)
    }

    /// Returns the least growth per second that can be due to training.
    fn least_rate(self) -> f64 {
        match self {
            Self::NvlinkBytes | Self::RdmaBytes | Self::NetworkBytes | Self::PcieBytes => LEAST_BYTE_RATE,
            Self::GpuUtilisation => 0.02,
            Self::Counter | Self::Log | Self::TensorActivity => 0.0,
        }
    }
}

/// A reading samples a total that grows as the job works, such as steps, bytes or a GPU's busy time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub at: Duration,
    pub total: f64,
}

/// A tracker keeps the recent history of one signal.
#[derive(Clone, Debug)]
pub(super) struct Tracker {
    signal: Signal,
    last: Option<Reading>,
    /// The work is counted from the first reading, and leaves out resets and growth that is too slow.
    work: f64,
    changes: VecDeque<Reading>,
    /// Each of the latest readings with training at rest has one bit, which is set if the signal moved all the same.
    moves_at_rest: u16,
    last_rest: Duration,
}

impl Tracker {
    pub fn new(signal: Signal) -> Self {
        Self { signal, last: None, work: 0.0, changes: VecDeque::new(), moves_at_rest: 0, last_rest: Duration::ZERO }
    }

    /// Returns the work done so far, unless the reading is an old one or nonsense.
    pub fn observe(&mut self, reading: Reading, is_training_at_rest: bool) -> Option<Reading> {
        if !reading.total.is_finite() || self.last.is_some_and(|last| reading.at <= last.at) {
            return None;
        }
        let last = self.last.replace(reading)?;
        let growth = reading.total - last.total;
        let has_moved = growth > self.signal.least_rate() * (reading.at - last.at).as_secs_f64();
        if has_moved {
            self.work += growth;
            self.changes.truncate(CHANGES_KEPT - 1);
            self.changes.push_front(Reading { at: reading.at, total: self.work });
        }
        if is_training_at_rest && !self.signal.counts_steps() {
            self.moves_at_rest = self.moves_at_rest << 1 | u16::from(has_moved);
            self.last_rest = reading.at;
        } else if reading.at - self.last_rest > REST_MEMORY {
            self.moves_at_rest = 0;
        }
        Some(Reading { at: reading.at, total: self.work })
    }

    /// Returns the time since the signal last moved.
    pub fn stillness(&self, now: Duration) -> Duration {
        self.changes.front().map_or(Duration::MAX, |change| now.saturating_sub(change.at))
    }

    /// Returns the length of a step as far as this signal shows it, or `None` unless it follows training steadily.
    pub fn step(&self, now: Duration) -> Option<Duration> {
        let changes: Vec<_> = self.changes.iter().rev().copied().collect();
        if changes.len() < FEWEST_CHANGES || self.moves_at_rest.count_ones() > REST_READINGS / 2 {
            return None;
        }
        let span = changes[changes.len() - 1].at - changes[0].at;
        let gap = usual_gap(&changes, span);
        let step = match self.signal {
            Signal::Counter | Signal::Log => gap,
            Signal::GpuUtilisation => gap.max(UTILISATION_STEP),
            // A flow may move at every reading and still come in waves, one for each step.
            _ => gap.max(changes.rchunks_exact(RUN.min(changes.len())).map(unevenness).min()?),
        };
        let is_known = span >= step * (FEWEST_CHANGES as u32 - 2) && (self.signal.counts_steps() || span >= gap * 12);
        (is_known && self.stillness(now) < step * STEPS_UNTIL_LOST).then_some(step)
    }
}

/// Returns the time-weighted median of the gaps between changes. A burst of changes counts for little here, and so does
/// a checkpoint.
fn usual_gap(changes: &[Reading], span: Duration) -> Duration {
    let mut gaps: Vec<_> = changes.windows(2).map(|pair| pair[1].at - pair[0].at).collect();
    gaps.sort_unstable();
    // One long pause must not pass for the step, however long it is.
    let longest = gaps.pop().unwrap_or_default();
    let mut left = (span - longest) / 2;
    let is_median = |gap: &Duration| {
        left = left.saturating_sub(*gap);
        left.is_zero()
    };
    gaps.into_iter().find(is_median).unwrap_or(longest)
}

/// Returns the time by which a total swings ahead of and behind its own mean rate.
fn unevenness(run: &[Reading]) -> Duration {
    let first = run[0];
    let last = run[run.len() - 1];
    let rate = (last.total - first.total) / (last.at - first.at).as_secs_f64();
    let leads = run.iter().map(|it| (it.total - first.total) / rate - (it.at - first.at).as_secs_f64());
    let swing = leads.clone().fold(0.0, f64::max) - leads.fold(0.0, f64::min);
    Duration::try_from_secs_f64(swing).unwrap_or(last.at - first.at)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_millis(500);

    /// Returns the step in seconds after three minutes. `total` takes the time in seconds.
    fn step(signal: Signal, is_at_rest: bool, total: impl Fn(f64) -> f64) -> Option<f64> {
        let mut tracker = Tracker::new(signal);
        for at in (0..=360).map(|tick| PERIOD * tick) {
            tracker.observe(Reading { at, total: total(at.as_secs_f64()) }, is_at_rest);
        }
        tracker.step(PERIOD * 360).map(|step| step.as_secs_f64())
    }

    #[test]
    fn steps_are_timed_whatever_the_total_counts_and_through_resets_and_checkpoints() {
        assert_eq!(step(Signal::Counter, false, |second| (second / 2.5).floor() * 256.0), Some(2.5));
        assert_eq!(step(Signal::Counter, false, |second| (second % 40.0 / 2.0).floor()), Some(2.0));
        assert_eq!(
            step(Signal::Log, false, |second| (second.min(20.0) + (second - 160.0).max(0.0)).floor()),
            Some(1.0)
        );
    }

    #[test]
    fn a_flow_shows_its_steps_as_bursts_or_as_waves() {
        let bursts = |second: f64| (second / 10.0).floor() + (second % 10.0 / 3.0).min(1.0);
        for background in [0.0, 1e3, 1e7] {
            let step = step(Signal::NvlinkBytes, false, |second| bursts(second) * 1e9 + second * background).unwrap();
            assert!((5.0..=11.0).contains(&step), "{step} beside {background}");
        }
    }

    #[test]
    fn a_heartbeat_is_no_signal_and_nor_is_a_flow_that_goes_on_while_training_rests() {
        assert_eq!(step(Signal::NetworkBytes, false, |second| second * 1e8), Some(0.5));
        assert_eq!(step(Signal::NetworkBytes, false, |second| second * 1e4), None);
        assert_eq!(step(Signal::NetworkBytes, true, |second| second * 1e8), None);
    }

    #[test]
    fn a_signal_that_stopped_long_ago_or_is_nonsense_has_no_step() {
        assert_eq!(step(Signal::Counter, false, |second| second.min(20.0)), None);
        assert_eq!(step(Signal::Counter, false, |_| f64::NAN), None);
    }
}
