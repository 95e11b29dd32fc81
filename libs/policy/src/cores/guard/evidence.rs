//! What borrowers cost a job, as learned by a Kalman filter over the changes between consecutive windows.
//!
//! The model is that the logarithm of the step time is linear in the window's [`Load`]. Offline work is paused
//! on purpose, so its terms come from an experiment. Online replicas cannot be paused, so theirs come from
//! the changes in their own load.

use std::{array::from_fn, time::Duration};

use super::{
    Load, Observations, Window,
    window::{STALLS_BRIDGED, pool},
};

/// The model has one term for each field of a [`Load`].
pub const TERMS: usize = 5;
type Vector = [f64; TERMS];

const OFFLINE_TERMS: [usize; 3] = [0, 1, 2];
const ONLINE_TERMS: [usize; 2] = [3, 4];
/// Each term has this standard deviation before anything is known.
const PRIOR: Vector = [0.1, 0.1, 0.1, 0.05, 0.2];
/// Each term may drift by this standard deviation from one window to the next.
const WANDER: f64 = 0.0003;
/// The noise of a change starts at `FIRST_NOISE`, and is never taken to be less than `LEAST_NOISE`.
const FIRST_NOISE: f64 = 0.03;
const LEAST_NOISE: f64 = 0.004;
const NOISE_MEMORY: u32 = 48;
/// A change counts for at most this many standard deviations, since something else may have caused it.
const CLIP: f64 = 3.0;
/// Prediction errors add up to an alarm, of which each trial keeps this share. Two large errors in the same direction
/// call for a check, and three overturn what was known.
const ALARM_KEPT: f64 = 0.8;
const ALARM_TO_CHECK: f64 = 4.6;
const ALARM_TO_OVERTURN: f64 = 7.0;
/// A fall in the job's rate by this much, with no change of dose, also calls for a check.
const SUDDEN_SLOWDOWN: f64 = 0.06;
/// After this many trials in a row in which training stalled beside offline work, it is taken to double the steps.
const STALLS_TO_BLAME: u32 = 3;
const STALL: f64 = std::f64::consts::LN_2;

#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    /// The last window that is included starts at this time.
    pub until: Duration,
    /// A trial is a window with offline work that was compared with a following one that had less.
    pub trials: u32,
    pub mean: Vector,
    pub covariance: [Vector; TERMS],
    /// The noise is the variance of the change between two windows with the same load. It rests on `noise_samples`
    /// pairs.
    pub noise: f64,
    pub noise_samples: u32,
    /// The alarm is positive if recent trials cost more than was expected.
    pub alarm: f64,
    /// This counts the latest trials in which training stalled until the pause. A window of progress beside offline
    /// work resets it.
    pub stalls: u32,
    /// Offline work has lately used these shares of a node's CPUs, while apart and while soaking.
    pub apart_cpus: f64,
    pub soak_cpus: f64,
    /// The next three fields are recent means of those with the same names in [`Load`] and [`Window`].
    pub online: f64,
    pub online_cpus: f64,
    pub apart_yield: f64,
}

/// A cost is estimated as the logarithm of the factor by which steps are longer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub mean: f64,
    pub deviation: f64,
}

impl Estimate {
    /// Returns half the width of the 95% interval.
    pub fn margin(&self) -> f64 {
        1.96 * self.deviation
    }

    pub fn lower_bound(&self) -> f64 {
        self.mean - self.margin()
    }
}

impl Default for Evidence {
    fn default() -> Self {
        Self {
            until: Duration::ZERO,
            trials: 0,
            mean: [0.0; TERMS],
            covariance: from_fn(|row| from_fn(|column| if row == column { PRIOR[row].powi(2) } else { 0.0 })),
            noise: FIRST_NOISE.powi(2),
            noise_samples: 2,
            alarm: 0.0,
            stalls: 0,
            apart_cpus: 0.0,
            soak_cpus: 0.0,
            online: 0.0,
            online_cpus: 0.0,
            apart_yield: 1.0,
        }
    }
}

impl Evidence {
    /// Adds the windows that it does not yet include. Adding them again changes nothing.
    pub fn absorb(&mut self, nodes: &[Observations], length: Duration) {
        let windows = pool(nodes, self.until.saturating_sub(length * STALLS_BRIDGED as u32), length);
        let known = windows.partition_point(|window| window.start <= self.until);
        for (index, window) in windows.iter().enumerate().skip(known.max(1)) {
            self.note_load(window);
            let mut earlier = (1..)
                .zip(windows[..index].iter().rev())
                .take_while(|(back, it)| it.start + length * *back == window.start);
            if let Some((_, previous)) = earlier.clone().next().filter(|(_, previous)| previous.is_stalled) {
                self.follow_stall(previous, window);
            }
            if let Some(((_, timed), change)) = earlier.find(|(_, earlier)| !earlier.is_stalled).zip(window.change) {
                self.compare(timed, window, change);
            }
            self.until = window.start;
        }
    }

    pub fn cost(&self, load: Load) -> Estimate {
        let terms = terms(load);
        Estimate { mean: dot(self.mean, terms), deviation: dot(self.spread(terms), terms).max(0.0).sqrt() }
    }

    pub fn online_load(&self) -> Load {
        Load { online: self.online, online_cpus: self.online_cpus, ..Load::default() }
    }

    pub(super) fn is_alarmed(&self) -> bool {
        self.alarm >= ALARM_TO_CHECK
    }

    pub(super) fn forget_offline(&mut self) {
        self.forget(&OFFLINE_TERMS);
        self.trials = 0;
        self.stalls = 0;
        self.alarm = 0.0;
    }

    pub(super) fn forget_online(&mut self) {
        self.forget(&ONLINE_TERMS);
    }

    fn forget(&mut self, terms: &[usize]) {
        for &term in terms {
            self.mean[term] = 0.0;
            self.covariance[term] = [0.0; TERMS];
            self.covariance.iter_mut().for_each(|row| row[term] = 0.0);
            self.covariance[term][term] = PRIOR[term].powi(2);
        }
    }

    fn note_load(&mut self, window: &Window) {
        let Window { load, apart_yield, .. } = *window;
        let follow = |recent: &mut f64, value: f64| *recent += 0.2 * (value - *recent);
        if load.offline >= 0.5 {
            self.stalls *= u32::from(window.is_stalled);
            let recent = if load.soak >= 0.5 { &mut self.soak_cpus } else { &mut self.apart_cpus };
            // More work than was measured is a new risk, so a rise counts at once.
            *recent = recent.max(load.offline_cpus / load.offline);
            follow(recent, load.offline_cpus / load.offline);
        }
        follow(&mut self.online, load.online);
        follow(&mut self.online_cpus, load.online_cpus);
        if self.until.is_zero() {
            self.apart_yield = apart_yield;
        }
        follow(&mut self.apart_yield, apart_yield);
        for (term, row) in self.covariance.iter_mut().enumerate() {
            row[term] += if row[term] < PRIOR[term].powi(2) { WANDER.powi(2) } else { 0.0 };
        }
    }

    /// Handles the window after a stall. Borrowers that stall training leave no rate to compare, but must still be
    /// noticed.
    fn follow_stall(&mut self, stalled: &Window, next: &Window) {
        if next.is_stalled && next.load.offline >= 0.5 {
            self.call_for_check();
        } else if !next.is_stalled && rise(stalled, next) <= -0.5 {
            self.stalls += 1;
            if self.stalls >= STALLS_TO_BLAME {
                self.overturn(difference(stalled, next), -STALL);
            }
        }
    }

    /// Learns from the change between two windows. A rise in offline work is no trial, since a prefetch queue that
    /// filled during a pause hides its cost for a while.
    fn compare(&mut self, before: &Window, after: &Window, change: f64) {
        let mut difference = difference(before, after);
        let rise = rise(before, after);
        if rise <= -0.5 {
            self.add_trial(difference, change);
        } else if rise.abs() < 0.25 {
            // Offline work takes what training leaves, so its use here is an effect and not a cause.
            OFFLINE_TERMS.iter().for_each(|term| difference[*term] = 0.0);
            // A slowdown that began within the earlier window is spread over two changes.
            let fall = change + before.change.unwrap_or(0.0).max(0.0);
            let is_sudden = change > 0.0 && fall > SUDDEN_SLOWDOWN && self.surprise(difference, fall) > CLIP;
            if is_sudden && after.load.offline >= 0.5 {
                self.call_for_check();
            }
            self.learn_noise(difference, self.surprise(difference, change));
            self.update(difference, change);
        } else if (after.load.online - before.load.online).abs() >= 0.25 {
            // A replica's arrival may be the only chance to see what it costs.
            self.update(difference, change);
        }
    }

    fn add_trial(&mut self, difference: Vector, change: f64) {
        self.trials += 1;
        let surprise = self.surprise(difference, change);
        self.learn_noise(difference, surprise);
        // The load fell, so a change below the expected one means a higher cost.
        match self.sound_alarm(-surprise) {
            true => self.overturn(difference, change),
            false => self.update(difference, change),
        }
    }

    fn call_for_check(&mut self) {
        self.alarm = self.alarm.max(ALARM_TO_CHECK);
    }

    /// Adds a prediction error to the alarm. Returns true if the alarm is so large that the old evidence no longer
    /// stands.
    fn sound_alarm(&mut self, surprise: f64) -> bool {
        self.alarm = self.alarm * ALARM_KEPT + surprise.clamp(-CLIP, CLIP);
        self.alarm.abs() >= ALARM_TO_OVERTURN
    }

    /// Widens the uncertainty of the old evidence by as much as this trial differs from it, and then adds the trial.
    fn overturn(&mut self, difference: Vector, change: f64) {
        let doubt = ((change - dot(self.mean, difference)) / dot(difference, difference)).powi(2);
        self.add_to_covariance(difference, doubt);
        self.alarm = 0.0;
        self.update(difference, change);
    }

    /// Returns the distance of a change from the expected one, in standard deviations.
    fn surprise(&self, difference: Vector, change: f64) -> f64 {
        (change - dot(self.mean, difference)) / self.variance(difference).sqrt()
    }

    fn variance(&self, difference: Vector) -> f64 {
        dot(self.spread(difference), difference) + self.noise
    }

    /// Updates the noise from a pair of windows, unless the uncertainty of their expected change is greater than the
    /// noise.
    fn learn_noise(&mut self, difference: Vector, surprise: f64) {
        if self.variance(difference) < 2.0 * self.noise {
            self.noise_samples = (self.noise_samples + 1).min(NOISE_MEMORY);
            let factor = 1.0 + (surprise.powi(2).min(CLIP * CLIP) - 1.0) / f64::from(self.noise_samples);
            self.noise = (self.noise * factor).max(LEAST_NOISE.powi(2));
        }
    }

    fn update(&mut self, difference: Vector, change: f64) {
        let spread = self.spread(difference);
        let variance = self.variance(difference);
        let error = self.surprise(difference, change).clamp(-CLIP, CLIP) * variance.sqrt();
        self.mean = from_fn(|term| self.mean[term] + spread[term] * error / variance);
        self.add_to_covariance(spread, -1.0 / variance);
    }

    fn spread(&self, terms: Vector) -> Vector {
        self.covariance.map(|row| dot(row, terms))
    }

    fn add_to_covariance(&mut self, direction: Vector, weight: f64) {
        let entry =
            |row: usize, column: usize| self.covariance[row][column] + direction[row] * direction[column] * weight;
        self.covariance = from_fn(|row| from_fn(|column| entry(row, column)));
    }
}

fn difference(before: &Window, after: &Window) -> Vector {
    from_fn(|term| terms(after.load)[term] - terms(before.load)[term])
}

/// Returns by how much offline work's reach grew, where a pause is 0, apart is 1 and soaking is 2.
fn rise(before: &Window, after: &Window) -> f64 {
    after.load.offline + after.load.soak - before.load.offline - before.load.soak
}

fn terms(load: Load) -> Vector {
    [load.offline, load.offline_cpus, load.soak, load.online, load.online_cpus]
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
