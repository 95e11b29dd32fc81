//! Turns one node's readings of a job's progress into a record of each window.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{
    Load, Observations, Reading, Signal, Window,
    signal::Tracker,
    window::{STALLS_BRIDGED, is_measurable},
};

const WINDOWS_KEPT: usize = 64;
/// The start of a window, in which a prefetch queue still holds batches from the one before, is left out.
const DISCARDED_SHARE: f64 = 0.2;
/// No progress for this many steps is a checkpoint, an evaluation or an epoch's end.
const STALL_STEPS: f64 = 2.25;
/// Offline work that uses fewer CPUs than this would prove any dose harmless.
const FEWEST_OFFLINE_CPUS: f64 = 0.1;
const FULL_ONLINE_CPUS: f64 = 0.5;
/// A job that uses fewer CPUs than this is not training.
const RESTING_CPUS: f64 = 0.005;
/// A signal with steps up to this long is not passed over for a finer one.
const FINE_ENOUGH: Duration = Duration::from_secs(15);
const ROUNDS_PER_CHOICE: u32 = 8;

/// This records what the node's borrowers did since the last call to [`Sampler::account`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Borrowing {
    pub is_offline_running: bool,
    pub is_soaking: bool,
    pub offline_used: Duration,
    pub online_used: Duration,
    /// This share of the idle core-time is off training's cores.
    pub apart_yield: f64,
}

#[derive(Clone, Debug)]
pub struct Sampler {
    node_cpus: f64,
    trackers: BTreeMap<Signal, Tracker>,
    chosen: Option<(Signal, Duration)>,
    /// These signals were steady while the steps last moved. Only they are judged by a stop in the steps, since one
    /// that starts afterwards may be the training that follows some preparation's progress bar.
    beside_steps: Vec<Signal>,
    rounds: u32,
    last_call: Duration,
    running: Option<Running>,
    /// The job had this rate in the last window that was timed.
    previous_rate: Option<f64>,
    windows: VecDeque<Window>,
}

/// The sums cover the current window, and are in seconds.
#[derive(Clone, Debug, Default)]
struct Running {
    start: Duration,
    length: Duration,
    watched: f64,
    offline: f64,
    soak: f64,
    offline_used: f64,
    online_used: f64,
    apart_yield: f64,
    has_signal_changed: bool,
    readings: Vec<Reading>,
}

impl Sampler {
    pub fn new(node_cpus: usize) -> Self {
        Self {
            node_cpus: node_cpus as f64,
            trackers: BTreeMap::new(),
            chosen: None,
            beside_steps: Vec::new(),
            rounds: 0,
            last_call: Duration::ZERO,
            running: None,
            previous_rate: None,
            windows: VecDeque::new(),
        }
    }

    /// Takes one round of readings. `training_cpus` is the job's recent use of this node.
    pub fn read(&mut self, now: Duration, readings: &[(Signal, Reading)], training_cpus: f64) {
        let steps_have_stopped = self.have_steps_stopped(now);
        for &(signal, reading) in readings {
            let tracker = self.trackers.entry(signal).or_insert_with(|| Tracker::new(signal));
            let is_at_rest =
                (steps_have_stopped && self.beside_steps.contains(&signal)) || training_cpus < RESTING_CPUS;
            let work = tracker.observe(reading, is_at_rest);
            if let Some(running) = &mut self.running
                && self.chosen.is_some_and(|(chosen, _)| chosen == signal)
            {
                let start = running.start + running.length.mul_f64(DISCARDED_SHARE);
                running.readings.extend(work.filter(|work| work.at >= start));
            }
        }
        self.rounds = (self.rounds + 1) % ROUNDS_PER_CHOICE;
        if self.rounds == 0 {
            self.choose(now);
        }
    }

    /// Accounts for the time since the last call. `window` is the length of the job's windows, if it has any.
    pub fn account(&mut self, now: Duration, window: Option<Duration>, borrowing: Borrowing) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.last_call, now)).as_secs_f64();
        if let Some(running) = self.running.as_mut().filter(|_| seconds > 0.0) {
            running.watched += seconds;
            running.offline += seconds * f64::from(borrowing.is_offline_running);
            running.soak += seconds * f64::from(borrowing.is_soaking);
            running.offline_used += borrowing.offline_used.as_secs_f64();
            running.online_used += borrowing.online_used.as_secs_f64();
            running.apart_yield += seconds * borrowing.apart_yield;
        }
        let current = window.map(|length| {
            let into = now.as_nanos() % length.as_nanos().max(1);
            (now - Duration::from_nanos(into as u64), length)
        });
        if let Some(ended) = self.running.take_if(|running| Some((running.start, running.length)) != current) {
            let is_followed = current == Some((ended.start + ended.length, ended.length));
            self.finish(&ended, is_followed);
        }
        if let Some((start, length)) = current {
            self.running.get_or_insert_with(|| Running { start, length, ..Running::default() });
        }
    }

    pub fn signal(&self) -> Option<(Signal, Duration)> {
        self.chosen
    }

    pub fn newest_window(&self) -> Option<&Window> {
        self.windows.back()
    }

    pub fn observations(&self) -> Observations {
        Observations { signal: self.chosen, windows: self.windows.iter().copied().collect() }
    }

    fn have_steps_stopped(&self, now: Duration) -> bool {
        let steps = self.chosen.filter(|(signal, _)| signal.counts_steps());
        steps.is_some_and(|(signal, step)| self.trackers[&signal].stillness(now) > step.mul_f64(STALL_STEPS))
    }

    fn choose(&mut self, now: Duration) {
        let steady = self.trackers.iter().filter_map(|(signal, tracker)| Some((*signal, tracker.step(now)?)));
        let steady: Vec<_> = steady.filter(|(_, step)| is_measurable(*step)).collect();
        if !self.have_steps_stopped(now) {
            self.beside_steps = steady.iter().map(|(signal, _)| *signal).collect();
        }
        let finest = steady.iter().map(|(_, step)| *step).min().unwrap_or_default();
        let chosen = steady.into_iter().find(|(_, step)| *step <= FINE_ENOUGH.max(finest * 2));
        if let Some(running) = &mut self.running {
            running.has_signal_changed |= chosen.map(|it| it.0) != self.chosen.map(|it| it.0);
        }
        self.chosen = chosen;
    }

    /// Records a window that has ended. One that was cut short, or joined late, is dropped.
    fn finish(&mut self, ended: &Running, is_followed: bool) {
        let before = self.previous_rate.take();
        if !is_followed || ended.watched < ended.length.as_secs_f64() * (1.0 - DISCARDED_SHARE) {
            return;
        }
        let step = self.chosen.filter(|_| !ended.has_signal_changed).map(|(_, step)| step);
        let rate = step.and_then(|step| rate(&ended.readings, step, ended.length.mul_f64(0.4)));
        let is_stalled = step.is_some() && rate.is_none();
        let earlier_stalls = self.windows.iter().rev().take_while(|window| window.is_stalled).count();
        self.previous_rate = if is_stalled && earlier_stalls < STALLS_BRIDGED { before } else { rate };
        let has_worked = ended.offline_used > FEWEST_OFFLINE_CPUS * ended.offline;
        let offline_share = |seconds: f64| if has_worked { (seconds / ended.watched).min(1.0) } else { 0.0 };
        let online_cpus = ended.online_used / ended.watched;
        let load = Load {
            offline: offline_share(ended.offline),
            offline_cpus: offline_share(ended.offline_used / self.node_cpus),
            soak: offline_share(ended.soak),
            online: (online_cpus / FULL_ONLINE_CPUS).min(1.0),
            online_cpus: (online_cpus / self.node_cpus).min(1.0),
        };
        self.windows.retain(|window| window.start < ended.start);
        self.windows.drain(..self.windows.len().saturating_sub(WINDOWS_KEPT - 1));
        self.windows.push_back(Window {
            start: ended.start,
            load,
            change: before.zip(rate).map(|(before, rate)| (before / rate).ln()),
            is_stalled,
            apart_yield: ended.apart_yield / ended.watched,
        });
    }
}

/// Returns the slope of a least-squares line, since counting steps between two readings would be out by up to a whole
/// step. Stalls are cut out. Returns `None` if less than `least_time` is left.
pub fn rate(readings: &[Reading], step: Duration, least_time: Duration) -> Option<f64> {
    let mut rise = 0.0;
    let mut run = 0.0;
    let mut covered = Duration::ZERO;
    for stretch in between_stalls(readings, step.mul_f64(STALL_STEPS)) {
        let first = stretch[0];
        let last = stretch[stretch.len() - 1];
        let seconds = |reading: &Reading| (reading.at - first.at).as_secs_f64();
        let middle = stretch.iter().map(seconds).sum::<f64>() / stretch.len() as f64;
        for reading in stretch {
            let offset = seconds(reading) - middle;
            rise += offset * (reading.total - first.total);
            run += offset * offset;
        }
        covered += last.at - first.at;
    }
    Some(rise / run).filter(|rate| covered >= least_time && rate.is_normal() && *rate > 0.0)
}

/// Returns the runs of readings between stalls. The readings at a stall's two ends are dropped too, since it has partly
/// affected them.
fn between_stalls(readings: &[Reading], shortest_stall: Duration) -> Vec<&[Reading]> {
    let mut stretches = Vec::new();
    let mut start = 0;
    let mut level_start = 0;
    for level in readings.chunk_by(|a, b| a.total == b.total) {
        let next = level_start + level.len();
        let end = readings.get(next).unwrap_or(&level[level.len() - 1]);
        if end.at - level[0].at > shortest_stall {
            stretches.extend(readings.get(start..level_start));
            start = next + 1;
        }
        level_start = next;
    }
    stretches.extend(readings.get(start..));
    stretches.retain(|stretch| stretch.len() > 1);
    stretches
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(8);
    const TICK: Duration = Duration::from_millis(100);

    /// Returns the last two windows of five. Offline work runs in all but the last, and `speed` takes the time in
    /// seconds.
    fn windows(offline_cpus: f64, speed: impl Fn(f64) -> f64) -> [Window; 2] {
        let mut sampler = Sampler::new(4);
        let mut total = 1e9;
        for now in (0..=400).map(|tick| TICK * tick) {
            let is_offline_running = now <= WINDOW * 4;
            let offline_used = TICK.mul_f64(offline_cpus * f64::from(is_offline_running));
            sampler.account(now, Some(WINDOW), Borrowing { is_offline_running, offline_used, ..Borrowing::default() });
            sampler.read(now, &[(Signal::Counter, Reading { at: now, total })], 1.0);
            total += speed(now.as_secs_f64());
        }
        *sampler.observations().windows.last_chunk().unwrap()
    }

    #[test]
    fn measures_how_much_longer_steps_take_and_beside_what() {
        let [running, paused] = windows(2.0, |second| if second < 32.0 { 1.0 } else { 1.1 });
        assert!((paused.change.unwrap() + 1.1f64.ln()).abs() < 1e-6 && running.change.unwrap().abs() < 1e-6);
        assert!((running.load.offline - 1.0).abs() < 1e-6 && (running.load.offline_cpus - 0.5).abs() < 1e-6);
        assert_eq!(paused.load, Load::default());
    }

    #[test]
    fn idle_offline_work_proves_nothing() {
        assert_eq!(windows(0.05, |_| 1.0)[0].load, Load::default());
    }

    #[test]
    fn a_short_stall_or_a_reset_is_left_out_and_a_long_stall_is_told() {
        for during in [0.0, -1e6] {
            let [running, _] = windows(1.0, |second| if (28.0..29.0).contains(&second) { during } else { 1.0 });
            assert!(running.change.unwrap().abs() < 1e-6, "{running:?}");
        }
        let [running, paused] = windows(1.0, |second| f64::from(!(26.0..31.0).contains(&second)));
        assert_eq!((running.is_stalled, running.change, paused.is_stalled), (true, None, false));
        assert!(paused.change.unwrap().abs() < 1e-6);
    }

    /// Returns the signal that is chosen after ten minutes. `log` and `bytes` take the time in seconds.
    fn choice(log: impl Fn(f64) -> f64, bytes: impl Fn(f64) -> f64) -> Option<Signal> {
        let mut sampler = Sampler::new(4);
        for at in (0..1200).map(|tick| Duration::from_millis(500) * tick) {
            let reading = |total| Reading { at, total };
            let second = at.as_secs_f64();
            sampler.read(
                at,
                &[(Signal::Log, reading(log(second))), (Signal::NetworkBytes, reading(bytes(second)))],
                1.0,
            );
        }
        sampler.signal().map(|(signal, _)| signal)
    }

    #[test]
    fn the_log_is_preferred_unless_it_is_much_coarser() {
        assert_eq!(choice(|second| (second / 5.0).floor(), |second| second * 1e8), Some(Signal::Log));
        assert_eq!(choice(|second| (second / 60.0).floor(), |second| second * 1e8), Some(Signal::NetworkBytes));
        assert_eq!(choice(|second| (second / 60.0).floor(), |_| 0.0), Some(Signal::Log));
    }

    #[test]
    fn a_flow_that_went_on_when_the_steps_stopped_does_not_take_their_place() {
        let steps = |second: f64| second.min(100.0).floor();
        assert_eq!(choice(steps, |second| second * 1e8), None);
        assert_eq!(
            choice(steps, |second| (second.min(100.0) + (second - 400.0).max(0.0)) * 1e8),
            Some(Signal::NetworkBytes)
        );
    }

    #[test]
    fn a_flow_that_starts_when_a_preparations_bar_ends_is_followed() {
        let bytes = |second: f64| (second - 100.0).max(0.0) * 1e8;
        assert_eq!(choice(|second| second.min(100.0).floor(), bytes), Some(Signal::NetworkBytes));
    }
}
