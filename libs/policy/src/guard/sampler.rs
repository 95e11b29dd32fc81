//! Turns readings of a job's progress into trials.

use std::{collections::VecDeque, time::Duration};

use super::{Level, Schedule, TRIALS_KEPT, Trial};

/// The part of a pause in which a prefetch queue still holds batches from before it.
const DISCARDED_SHARE: f64 = 0.2;
/// No progress for this part of a window is a checkpoint or an epoch's end, and spoils the trial.
const STALL_SHARE: f64 = 0.2;
/// Offline work that uses less than this would prove any level harmless.
const FEWEST_OFFLINE_CPUS: f64 = 0.1;
const STALL_STEPS: usize = 2;
const STEPS_TIMED: usize = 16;
const STEPS_UNTIL_LOST: u32 = 200;

/// A total that grows as the job works: steps, samples, or a GPU's busy time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub at: Duration,
    pub total: f64,
}

/// The node's offline work at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offline {
    pub level: Level,
    pub is_paused: bool,
    /// The CPU time that it has used since the last call.
    pub used: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Sampler {
    last: Option<Reading>,
    last_change: Option<Duration>,
    steps: VecDeque<Duration>,
    running: Option<Running>,
    trials: Vec<Trial>,
}

impl Sampler {
    /// To be called at an even pace, with the latest reading.
    pub fn observe(&mut self, now: Duration, schedule: Option<Schedule>, reading: Option<Reading>, offline: Offline) {
        let trial = schedule.and_then(|schedule| Some((schedule.trial_at(now)?, schedule.window)));
        if let Some(ended) = self.running.take_if(|running| Some((running.pause, running.window)) != trial) {
            self.trials.retain(|trial| trial.at < ended.pause);
            self.trials.drain(..self.trials.len().saturating_sub(TRIALS_KEPT - 1));
            self.trials.push(ended.finish());
        }
        let reading = reading.filter(|reading| reading.total.is_finite() && Some(*reading) != self.last);
        if let Some((pause, window)) = trial {
            self.running
                .get_or_insert_with(|| Running::new(pause, window, offline.level))
                .observe(now, reading, offline);
        }
        if let Some(reading) = reading {
            self.time_steps(reading);
        }
    }

    /// The time between changes of the total, which is never less than that between readings.
    pub fn step(&self, now: Duration) -> Option<Duration> {
        let mut steps: Vec<_> = self.steps.iter().copied().collect();
        steps.sort();
        // The longest may be checkpoints.
        steps.truncate(steps.len() - steps.len() / 8);
        let step = steps.iter().sum::<Duration>().checked_div(steps.len() as u32).filter(|_| steps.len() >= 4)?;
        (now.abs_diff(self.last_change?) < step * STEPS_UNTIL_LOST).then_some(step)
    }

    pub fn trials(&self) -> &[Trial] {
        &self.trials
    }

    fn time_steps(&mut self, reading: Reading) {
        if self.last.replace(reading).is_some_and(|last| last.total != reading.total)
            && let Some(before) = self.last_change.replace(reading.at)
        {
            self.steps.truncate(STEPS_TIMED - 1);
            self.steps.push_front(reading.at.saturating_sub(before));
        }
    }
}

#[derive(Clone, Debug)]
struct Running {
    pause: Duration,
    window: Duration,
    level: Level,
    has_level_changed: bool,
    offline_used: Duration,
    /// Calls before the pause, and those of them in which no other job had paused offline work.
    calls: (u32, u32),
    before: Fit,
    during: Fit,
}

impl Running {
    fn new(pause: Duration, window: Duration, level: Level) -> Self {
        let (before, during) = Default::default();
        Self {
            pause,
            window,
            level,
            has_level_changed: false,
            offline_used: Duration::ZERO,
            calls: (0, 0),
            before,
            during,
        }
    }

    fn observe(&mut self, now: Duration, reading: Option<Reading>, offline: Offline) {
        if now < self.pause {
            self.has_level_changed |= offline.level != self.level;
            self.offline_used += offline.used;
            self.calls = (self.calls.0 + 1, self.calls.1 + u32::from(!offline.is_paused));
        }
        match reading {
            Some(reading) if reading.at < self.pause => self.before.add(reading),
            Some(reading) if reading.at >= self.pause + self.window.mul_f64(DISCARDED_SHARE) => {
                self.during.add(reading);
            }
            _ => {}
        }
    }

    fn finish(self) -> Trial {
        let exposure = f64::from(self.calls.1) / f64::from(self.calls.0);
        let has_worked = self.offline_used >= self.window.mul_f64(FEWEST_OFFLINE_CPUS);
        let rates = self.before.rate(self.window).zip(self.during.rate(self.window));
        let rates = rates.filter(|_| exposure >= 0.5 && !self.has_level_changed);
        Trial {
            at: self.pause,
            level: has_worked.then_some(self.level),
            slowdown: rates.map(|(before, during)| (during / before - 1.0) / exposure),
        }
    }
}

/// A least-squares line. Counting steps between two readings would be out by up to a whole step.
#[derive(Clone, Debug, Default)]
struct Fit {
    readings: Vec<Reading>,
}

impl Fit {
    fn add(&mut self, reading: Reading) {
        self.readings.push(reading);
    }

    /// One slope through every stretch between stalls.
    fn rate(&self, window: Duration) -> Option<f64> {
        let (mut rise, mut run, mut covered) = (0.0, 0.0, Duration::ZERO);
        for stretch in self.stretches(window.mul_f64(STALL_SHARE))? {
            let (first, last) = (stretch.first()?, stretch.last()?);
            let seconds = |reading: &Reading| reading.at.saturating_sub(first.at).as_secs_f64();
            let middle = stretch.iter().map(seconds).sum::<f64>() / stretch.len() as f64;
            for reading in stretch {
                let offset = seconds(reading) - middle;
                (rise, run) = (rise + offset * (reading.total - first.total), run + offset * offset);
            }
            covered += last.at.saturating_sub(first.at);
        }
        Some(rise / run).filter(|rate| covered >= window / 2 && rate.is_normal() && *rate > 0.0)
    }

    /// `None` if it restarts, or stalls for longer than this. A short stall is cut out, with the readings on
    /// each side of it, which it has partly touched.
    fn stretches(&self, longest_stall: Duration) -> Option<Vec<&[Reading]>> {
        let levels: Vec<_> = self.readings.chunk_by(|a, b| a.total == b.total).collect();
        let lasted = |level: &[Reading]| level[level.len() - 1].at.saturating_sub(level[0].at);
        if !self.readings.is_sorted_by(|a, b| a.total <= b.total) || levels.iter().any(|it| lasted(it) > longest_stall)
        {
            return None;
        }
        let usual = self.readings.len().checked_div(levels.len())?;
        let (mut stretches, mut start, mut at) = (Vec::new(), 0, 0);
        for level in levels {
            if level.len() > usual * STALL_STEPS {
                stretches.extend(self.readings.get(start..at));
                start = at + level.len() + 1;
            }
            at += level.len();
        }
        stretches.extend(self.readings.get(start..));
        stretches.retain(|stretch| stretch.len() > 1);
        Some(stretches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEDULE: Schedule = Schedule { window: Duration::from_secs(8), is_dense: true };
    const TICK: Duration = Duration::from_millis(100);

    /// The one trial of the first slot. `speed` is told the time, and whether offline work is paused.
    fn trial(offline_cpus: f64, speed: impl Fn(f64, bool) -> f64) -> Trial {
        let (mut sampler, mut total) = (Sampler::default(), 1e9);
        for now in (0..=400).map(|tick| TICK * tick) {
            let is_paused = SCHEDULE.is_paused(now);
            let offline = Offline { level: Level::Soak, is_paused, used: TICK.mul_f64(offline_cpus) };
            sampler.observe(now, Some(SCHEDULE), Some(Reading { at: now, total }), offline);
            total += speed(now.as_secs_f64(), is_paused);
        }
        assert_eq!(sampler.trials().len(), 1);
        sampler.trials()[0]
    }

    #[test]
    fn measures_how_much_longer_steps_take() {
        let trial = trial(1.0, |_, is_paused| if is_paused { 1.1 } else { 1.0 });
        assert!((trial.slowdown.unwrap() - 0.1).abs() < 1e-6 && trial.level == Some(Level::Soak), "{trial:?}");
    }

    #[test]
    fn idle_offline_work_proves_nothing() {
        assert_eq!(trial(0.05, |_, _| 1.0).level, None);
    }

    #[test]
    fn a_checkpoint_a_restart_or_nonsense_spoils_the_trial() {
        let within = |second: f64| (3.0..5.0).contains(&(second % 8.0));
        for spoilt in [0.0, -1e6, f64::NAN] {
            assert_eq!(trial(1.0, |second, _| if within(second) { spoilt } else { 1.0 }).slowdown, None);
        }
    }

    #[test]
    fn a_short_stall_is_left_out() {
        let trial = trial(1.0, |second, is_paused| f64::from(is_paused || !(3.0..4.0).contains(&(second % 8.0))));
        assert!(trial.slowdown.unwrap().abs() < 1e-6, "{trial:?}");
    }

    #[test]
    fn steps_are_timed_whatever_the_total_counts_and_until_it_stops() {
        let mut sampler = Sampler::default();
        for tick in 0..200 {
            let reading = Reading { at: TICK * tick, total: f64::from(tick / 5 * 256) };
            sampler.observe(reading.at, None, Some(reading), Offline::default());
        }
        assert_eq!(sampler.step(TICK * 200), Some(TICK * 5));
        assert_eq!(sampler.step(TICK * 2000), None);
    }
}
