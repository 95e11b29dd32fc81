//! All that is learned of an LLM server from its readings, with no regard to what its clock should be.

use std::time::Duration;

use super::{
    activity::Activity,
    distribution::Distribution,
    model::{Circumstances, Model},
    profile::{LlmProfile, Load},
    prompts::Prompts,
    refine::{Cell, refine},
    traffic::Traffic,
};
use crate::clocks::{
    Clock, GpuReading, Reading, Supported, blend,
    profile::{Metric, Target},
};

const METRICS: [Metric; 3] = [Metric::Latency, Metric::TimeToFirstToken, Metric::InterTokenLatency];
/// Times are remembered for at least this many seconds, and for long enough to hold this many of the allowed late ones.
const MEMORY: (f64, f64) = (60.0, 20.0);
/// The mean gap and the batch are averaged over this many seconds.
const RECENT_SECONDS: f64 = 10.0;
/// Of the gaps that had a prompt in them, this share is longer than a full step, for a large batch or a long context.
const BEYOND_A_FULL_STEP: f64 = 0.25;
/// A profile has every so many of the model's clocks.
const PROFILED_CLOCKS: usize = 3;

#[derive(Clone, Debug)]
pub(super) struct Observer {
    pub model: Model,
    pub traffic: Traffic,
    pub prompts: Prompts,
    /// Each metric's times are kept as they would have been at the top clock.
    times: [Distribution; 3],
    kept: [f64; 3],
    pub clock: usize,
    /// This many sequences decode at once, while any does.
    pub sequences: f64,
    gap: f64,
    /// Steps have lately been this many times as long as at the top clock.
    slowness: f64,
    last_joules: Option<f64>,
    since_longest: f64,
}

impl Observer {
    pub fn new(supported: &Supported, prior: Option<&LlmProfile>, targets: &[Target]) -> Self {
        let kept = METRICS.map(|metric| {
            let shares = targets.iter().filter(|it| it.metric == metric).map(Target::late_share);
            MEMORY.1 / shares.fold(0.01, f64::min)
        });
        let model = Model::new(supported, prior);
        Self {
            clock: model.steps().len() - 1,
            model,
            traffic: Traffic::new(prior.map(|it| &it.workload)),
            prompts: Prompts::default(),
            times: Default::default(),
            kept,
            sequences: 1.0,
            gap: 0.0,
            slowness: 1.0,
            last_joules: None,
            since_longest: 0.0,
        }
    }

    pub fn times(&self, metric: Metric) -> &Distribution {
        &self.times[metric as usize]
    }

    /// Returns what a gap at this clock would have been at the top. A long one is mostly prefill, which slows more.
    pub fn gap_at_the_top(&self, clock: usize, seconds: f64) -> f64 {
        let decode = self.model.steps()[clock].decode_beside(self.sequences);
        let of_decode = (self.model.top().decode_beside(self.sequences) / decode).min(1.0);
        seconds * blend(of_decode, self.model.speed(clock), (seconds / decode - 1.0).max(0.0))
    }

    /// Returns how many times as long as at the top an answer takes at this clock, under the present load.
    pub fn answer_slowness(&self, clock: usize) -> f64 {
        let gaps = [&self.model.steps()[clock], self.model.top()].map(|it| Some(it.steady(self.load())?.gap));
        gaps[0].zip(gaps[1]).map_or(1.0 / self.model.speed(clock), |(here, top)| (here / top).max(1.0))
    }

    /// Returns the present load. Until the steps have been timed, none can be set against them.
    pub fn load(&self) -> Load {
        if self.model.knows_steps() { self.traffic.load() } else { Load::default() }
    }

    pub fn skip_gap(&mut self) {
        self.model.skip_gap();
        (self.prompts, self.last_joules) = (Prompts::default(), None);
    }

    /// Learns from an interval, and returns where each metric's times lay in it.
    pub fn observe(&mut self, activity: &Activity, gpu: GpuReading, wanted: Clock) -> [Vec<Cell>; 3] {
        // What a power cap leaves of a clock is part of that clock's figures.
        let asked = wanted.locked_mhz().filter(|mhz| *mhz > gpu.clock_mhz).unwrap_or(u32::MAX);
        let clock = self.model.nearest(if gpu.is_throttled { asked } else { gpu.clock_mhz });
        let earlier = std::mem::replace(&mut self.clock, clock);
        self.model.begin(activity.seconds, clock);
        let weight = activity.seconds / RECENT_SECONDS;
        if let Some(gap) = activity.gaps.mean() {
            self.gap = if self.gap > 0.0 { blend(self.gap, gap, weight) } else { gap };
            self.sequences = blend(self.sequences, activity.decoding().max(1.0), weight);
            self.slowness = blend(self.slowness, self.answer_slowness(clock), weight);
        }

        let decode = self.model.steps()[clock.min(earlier)].decode_beside(activity.decoding());
        let is_only_decoding = self.model.knows_steps()
            && activity.first.count == 0.0
            && activity.gaps.mean().is_some_and(|gap| gap < 1.1 * decode && activity.decoding() > 0.9);
        let had_prompts = !self.prompts.ages.is_empty();
        if is_only_decoding {
            self.prompts.keep_only(activity.queue);
        }
        self.prompts.observe(activity, self.model.speed(clock));
        self.traffic.observe(activity, self.gap, is_only_decoding);
        let cells = METRICS.map(|metric| self.observe_times(activity, metric, earlier));

        let joules = gpu.joules.zip(std::mem::replace(&mut self.last_joules, gpu.joules));
        let circumstances = Circumstances {
            clock,
            has_no_prompts: !had_prompts && self.prompts.ages.is_empty(),
            lone_prompt: self.traffic.lone_prompt(activity),
            mean_prompt: self.traffic.load().prompt_tokens,
            prompt_spread: self.traffic.prompt_spread(),
            rate: self.traffic.rate,
            joules: joules.map(|(after, before)| after - before).filter(|joules| *joules >= 0.0),
        };
        self.model.observe(activity, circumstances);
        self.observe_longest(activity);
        cells
    }

    fn observe_times(&mut self, activity: &Activity, metric: Metric, earlier: usize) -> Vec<Cell> {
        let times = activity.times(metric);
        let Some(mean) = times.mean() else { return Vec::new() };
        let speed = match metric {
            Metric::TimeToFirstToken => self.model.speed_over(mean),
            _ => 1.0 / self.slowness,
        };
        let is_gap = metric == Metric::InterTokenLatency;
        let slower = self.clock.min(earlier);
        let at_the_top = |seconds| if is_gap { self.gap_at_the_top(slower, seconds) } else { seconds * speed };
        let together = if is_gap { activity.decoding() } else { 1.0 };
        let cells = refine(times, together, |seconds| self.times(metric).weight_above(at_the_top(seconds)));

        // A step that spans a large switch belongs to neither clock.
        if !is_gap || self.clock.abs_diff(earlier) <= 2 {
            let notable = cells.iter().filter(|cell| cell.count > 1e-3);
            let spans: Vec<_> = notable.map(|it| (at_the_top(it.low), at_the_top(it.high), it.count)).collect();
            let distribution = &mut self.times[metric as usize];
            distribution.fade(activity.seconds / MEMORY.0, self.kept[metric as usize]);
            spans.into_iter().for_each(|(low, high, count)| distribution.add_between(low, high.max(low), count));
        }
        cells
    }

    fn observe_longest(&mut self, activity: &Activity) {
        self.since_longest += activity.seconds;
        let gaps = self.times(Metric::InterTokenLatency);
        let top = self.model.top();
        let with_prompts = gaps.weight_above(1.5 * top.decode_beside(self.sequences));
        if self.since_longest >= RECENT_SECONDS && with_prompts >= 10.0 * self.sequences {
            let share = BEYOND_A_FULL_STEP * with_prompts / gaps.weight();
            let longest = gaps.exceeded_by(share) - top.per_sequence * self.sequences;
            self.model.set_longest(longest);
            self.since_longest = 0.0;
        }
    }

    /// Returns the profile, if it rests on at least this many answers.
    pub fn profile(&self, fewest_answers: f64) -> Option<LlmProfile> {
        let is_known = self.model.knows_steps() && self.model.knows_power() && self.traffic.answered >= fewest_answers;
        is_known.then(|| LlmProfile {
            workload: self.traffic.workload(),
            clocks: self.model.steps().iter().rev().step_by(PROFILED_CLOCKS).rev().copied().collect(),
        })
    }
}

/// A survey learns a profile from a sweep, in which someone else sets the clocks.
#[derive(Clone, Debug)]
pub(in crate::clocks) struct Survey {
    observer: Observer,
    last: Option<(Duration, Reading)>,
}

impl Survey {
    const FEWEST_ANSWERS: f64 = 8.0;

    pub fn new(supported: &Supported) -> Self {
        Self { observer: Observer::new(supported, None, &[]), last: None }
    }

    pub fn observe(&mut self, now: Duration, server: &Reading, gpu: GpuReading, locked_mhz: u32) {
        let last = self.last.replace((now, server.clone()));
        let since = |(then, before): (Duration, Reading)| {
            Activity::between(&before, server, now.checked_sub(then)?.as_secs_f64())
        };
        match last.and_then(since) {
            Some(activity) => _ = self.observer.observe(&activity, gpu, Clock::Locked(locked_mhz)),
            None => self.observer.skip_gap(),
        }
    }

    pub fn has_seen_generation(&self) -> bool {
        self.last.as_ref().is_some_and(|(_, reading)| reading.generates())
    }

    pub fn profile(&self) -> Option<LlmProfile> {
        self.observer.profile(Self::FEWEST_ANSWERS)
    }
}
