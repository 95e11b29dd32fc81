//! A replica's steps and power at each clock: its profile, or a guess, corrected by live traffic.

use std::collections::VecDeque;

use super::{
    activity::Activity,
    fit::Fit,
    profile::{LlmProfile, Steps},
};
use crate::clocks::{Supported, supported::voltage};

/// A gap has a cliff at the clock where a full step overruns, so the clocks are close together.
const CLOCKS: usize = 31;
/// The two curves of decoding are a step's own time and that for each sequence. Those of power are busy and idle.
const STEP: usize = 0;
const SEQUENCE: usize = 1;
const BUSY: usize = 0;
const IDLE: usize = 1;
/// One measurement takes this many seconds of decoding, and of power.
const DECODE_SECONDS: f64 = 2.0;
const POWER_SECONDS: f64 = 4.0;
/// If no reading is free of prompts for this long, decoding is measured with them, which overstates it.
const LONGEST_WITHOUT_QUIET: f64 = 60.0;
/// If this many prompts go by without one that waited for no other, prefill is measured from their mean.
const CROWDED_PROMPTS: f64 = 32.0;
/// The top clock sets the capacity, so this many prompts are timed there before it is left.
const FEWEST_PROMPTS: u64 = 24;
const REMEMBERED_READINGS: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct Model {
    clocks: Vec<u32>,
    decode: Fit,
    prefill: Fit,
    power: Fit,
    /// This is the time of a full step at the top clock, with no sequences.
    longest: f64,
    steps: Vec<Steps>,
    /// Each entry has the seconds up to a reading, and the clock meanwhile. The latest is first.
    history: VecDeque<(f64, usize)>,
    since_quiet: f64,
    since_first_token: f64,
    /// These first tokens have come since prefill was last measured, and took these seconds.
    crowded: (f64, f64),
    prefill_measurements: u64,
    power_seconds: f64,
    was_busy: bool,
}

/// This is what the rest of the observer knows of one interval.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    pub clock: usize,
    /// No prompt was under way at either end.
    pub has_no_prompts: bool,
    /// These are the tokens of the interval's one first token, if the server tells.
    pub lone_prompt: Option<f64>,
    pub mean_prompt: f64,
    /// This is the mean square of a prompt's length, over the square of the mean.
    pub prompt_spread: f64,
    pub rate: f64,
    pub joules: Option<f64>,
}

/// Guesses a clock's figures, in proportion to those of the top. Prefill is bound by arithmetic, so it is guessed to
/// slow nearly as fast as the clock falls, and decoding mostly by memory.
fn guess(clock_mhz: u32, top: u32) -> Steps {
    let share = f64::from(clock_mhz) / f64::from(top);
    let squared = voltage(share).powi(2);
    Steps {
        clock_mhz,
        decode: 0.7 + 0.3 / share,
        per_sequence: 0.005 / share,
        longest: 0.1 + 0.9 / share,
        per_prompt_token: 0.1 + 0.9 / share,
        watts: squared * (0.5 + 0.5 * share),
        idle_watts: 0.3 * squared * (0.9 + 0.1 * share),
    }
}

impl Model {
    pub fn new(supported: &Supported, prior: Option<&LlmProfile>) -> Self {
        let top = supported.top();
        let mut clocks: Vec<_> = supported.spread(CLOCKS).collect();
        clocks.dedup();
        let known: Vec<_> = prior.iter().flat_map(|it| &it.clocks).filter(|it| it.is_sane()).collect();
        let curve = |figure: fn(&Steps) -> f64| -> Vec<f64> {
            let at = |&mhz: &u32| {
                let nearest = known.iter().min_by_key(|it| it.clock_mhz.abs_diff(mhz));
                let scale = nearest.map_or(1.0, |it| figure(it) / figure(&guess(it.clock_mhz.max(1), top)));
                figure(&guess(mhz, top)) * scale
            };
            clocks.iter().map(at).collect()
        };
        let shares: Vec<_> = clocks.iter().map(|mhz| f64::from(*mhz) / f64::from(top)).collect();
        let fit = |curves: &[Vec<f64>]| Fit::new(&shares, curves, !known.is_empty());
        let mut model = Self {
            decode: fit(&[curve(|it| it.decode), curve(|it| it.per_sequence)]),
            prefill: fit(&[curve(|it| it.per_prompt_token)]),
            power: fit(&[curve(|it| it.watts), curve(|it| it.idle_watts)]),
            longest: curve(|it| it.longest).last().filter(|_| !known.is_empty()).copied().unwrap_or(0.0),
            clocks,
            steps: Vec::new(),
            history: VecDeque::new(),
            since_quiet: 0.0,
            since_first_token: 0.0,
            crowded: (0.0, 0.0),
            prefill_measurements: if known.is_empty() { 0 } else { FEWEST_PROMPTS },
            power_seconds: 0.0,
            was_busy: false,
        };
        model.refresh();
        model
    }

    /// Returns the steps by rising clock. A figure that has not been measured is right only in proportion.
    pub fn steps(&self) -> &[Steps] {
        &self.steps
    }

    pub fn top(&self) -> &Steps {
        &self.steps[self.steps.len() - 1]
    }

    pub fn knows_steps(&self) -> bool {
        self.decode.is_known() && self.prefill.is_known()
    }

    pub fn has_timed_prompts(&self) -> bool {
        self.prefill_measurements >= FEWEST_PROMPTS
    }

    pub fn knows_power(&self) -> bool {
        self.power.is_known()
    }

    pub fn nearest(&self, mhz: u32) -> usize {
        (0..self.clocks.len()).min_by_key(|index| self.clocks[*index].abs_diff(mhz)).unwrap_or(0)
    }

    /// Returns the speed of prefill at this clock, as a share of the top's.
    pub fn speed(&self, clock: usize) -> f64 {
        (self.top().per_prompt_token / self.steps[clock].per_prompt_token).min(1.0)
    }

    /// Returns the mean speed of prefill for a first token that took this long, and came in the last interval.
    pub fn speed_over(&self, seconds: f64) -> f64 {
        let (time, work) = self
            .spans(seconds)
            .fold((0.0, 0.0), |(time, work), (span, clock)| (time + span, work + span * self.speed(clock)));
        if time > 0.0 { work / time } else { 1.0 }
    }

    /// Divides so many seconds among the clocks, back from the middle of the last interval.
    fn spans(&self, seconds: f64) -> impl Iterator<Item = (f64, usize)> {
        self.history.iter().enumerate().scan(seconds, |left, (age, &(length, clock))| {
            let span = left.min(if age == 0 { length / 2.0 } else { length });
            *left -= span;
            (span > 0.0).then_some((span, clock))
        })
    }

    pub fn set_longest(&mut self, seconds: f64) {
        self.longest = seconds;
        self.refresh();
    }

    pub fn skip_gap(&mut self) {
        [&mut self.decode, &mut self.power].into_iter().for_each(Fit::discard);
        (self.power_seconds, self.since_first_token) = (0.0, 0.0);
    }

    /// Records the clock of an interval, before anything else is learned from it.
    pub fn begin(&mut self, seconds: f64, clock: usize) {
        self.history.truncate(REMEMBERED_READINGS - 1);
        self.history.push_front((seconds, clock));
    }

    pub fn observe(&mut self, activity: &Activity, circumstances: Circumstances) {
        let learned = [
            self.observe_decode(activity, circumstances),
            self.observe_prefill(activity, circumstances),
            self.observe_power(activity, circumstances),
        ];
        if learned.contains(&true) {
            self.refresh();
        }
    }

    fn observe_decode(
        &mut self,
        activity: &Activity,
        Circumstances { clock, has_no_prompts, .. }: Circumstances,
    ) -> bool {
        let Some(gap) = activity.gaps.mean() else { return false };
        let is_quiet = has_no_prompts && activity.first.count == 0.0;
        self.since_quiet = if is_quiet { 0.0 } else { self.since_quiet + activity.seconds };
        if !is_quiet && self.since_quiet < LONGEST_WITHOUT_QUIET {
            return false;
        }
        let sequences = activity.decoding().max(1.0);
        let steps = activity.gaps.count / sequences;
        self.decode.incur(STEP, clock, steps);
        self.decode.incur(SEQUENCE, clock, steps * sequences);
        let is_whole = self.decode.measure(steps * gap) >= DECODE_SECONDS || !self.decode.is_known();
        if is_whole {
            self.decode.conclude(0.02);
        }
        is_whole
    }

    fn observe_prefill(&mut self, activity: &Activity, circumstances: Circumstances) -> bool {
        let Circumstances { clock, lone_prompt, mean_prompt, prompt_spread, rate, .. } = circumstances;
        self.since_first_token += activity.seconds;
        let Some(took) = activity.first.mean() else { return false };
        let had_to_itself = std::mem::take(&mut self.since_first_token) - activity.seconds / 2.0 > took;
        let sequences = activity.decoding();
        let steps = self.steps[clock];
        let overhead = if self.decode.is_known() { steps.decode_beside(sequences) } else { 0.0 };
        let stretch = if self.knows_steps() { steps.prefill_beside(sequences) / steps.per_prompt_token } else { 1.0 };

        // A short prompt's time is mostly overhead. Nor is it known how much of one ran before a large switch.
        let is_telling = self.decode.is_known()
            && took > 3.0 * overhead
            && self.spans(took + activity.seconds).all(|(_, other)| other.abs_diff(clock) <= 1);
        if let Some(tokens) = lone_prompt.filter(|_| had_to_itself && is_telling) {
            self.prefill.incur(0, clock, tokens * stretch);
            self.prefill.measure(took - overhead);
            self.prefill.conclude(0.03 + 0.4 * overhead / took);
            self.crowded = (0.0, 0.0);
            self.prefill_measurements += 1;
            return true;
        }
        self.crowded = (self.crowded.0 + activity.first.count, self.crowded.1 + activity.first.seconds);
        if self.crowded.0 < CROWDED_PROMPTS {
            return false;
        }
        // The mean includes the wait for other prompts, by the Pollaczek-Khinchine formula.
        let (count, seconds) = std::mem::take(&mut self.crowded);
        let known = self.prefill.is_known().then_some(rate * mean_prompt * steps.per_prompt_token * stretch);
        let utilisation = known.unwrap_or(0.0).min(0.8);
        let with_wait = 1.0 + prompt_spread * utilisation / (2.0 * (1.0 - utilisation));
        let share = 1.0 / self.history.len() as f64;
        self.history
            .iter()
            .for_each(|(_, clock)| self.prefill.incur(0, *clock, share * mean_prompt * stretch * with_wait));
        self.prefill.measure((seconds / count - overhead).max(seconds / count / 4.0));
        self.prefill.conclude(0.3);
        self.prefill_measurements += FEWEST_PROMPTS;
        true
    }

    fn observe_power(&mut self, activity: &Activity, Circumstances { clock, joules, .. }: Circumstances) -> bool {
        let was_busy = std::mem::replace(&mut self.was_busy, activity.holds_requests());
        let by_gauges = f64::from(u8::from(was_busy) + u8::from(self.was_busy)) / 2.0;
        let by_times = ((activity.gaps.seconds + activity.first.seconds) / activity.seconds).min(1.0);
        let busy = if activity.running.is_some() { by_gauges.max(by_times) } else { by_times };
        self.power.incur(BUSY, clock, activity.seconds * busy);
        self.power.incur(IDLE, clock, activity.seconds * (1.0 - busy));
        // A measurement with a missing or reset count is no number, and teaches nothing.
        self.power.measure(joules.unwrap_or(f64::NAN));
        self.power_seconds += activity.seconds;
        let is_whole = self.power_seconds >= POWER_SECONDS;
        if is_whole {
            self.power_seconds = 0.0;
            self.power.conclude(0.04);
        }
        is_whole
    }

    fn refresh(&mut self) {
        let top = self.clocks.len() - 1;
        let at = |(clock, &clock_mhz): (usize, &u32)| {
            let decode = self.decode.cost(STEP, clock);
            let per_prompt_token = self.prefill.cost(0, clock);
            let watts = self.power.cost(BUSY, clock);
            Steps {
                clock_mhz,
                decode,
                per_sequence: self.decode.cost(SEQUENCE, clock),
                longest: decode.max(self.longest * per_prompt_token / self.prefill.cost(0, top)),
                per_prompt_token,
                watts,
                idle_watts: self.power.cost(IDLE, clock).min(watts),
            }
        };
        self.steps = self.clocks.iter().enumerate().map(at).collect();
    }
}
