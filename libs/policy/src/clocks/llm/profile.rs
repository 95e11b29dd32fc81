//! What an LLM server's profile predicts: the size of its batch, its tails and its power, at a given clock and load.
//!
//! Each step gives every running sequence one token, and fills the rest of a budget of tokens with prompts. So prompts
//! wait for one another as in a queue with one server, and a step that carries them makes a long gap for everyone else.

use crate::clocks::profile::{Metric, Target};

/// Beyond this share of the time in prefill, a small error in the rate is a large error in the wait.
const MOST_PREFILL: f64 = 0.85;
/// The speed of prefill is measured to within about this factor, and a tight target's capacity turns on it.
const SPEED_ERROR: f64 = 1.055;
/// A wait's distribution is found on a grid of this many cells.
const CELLS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct LlmProfile {
    pub workload: Workload,
    pub clocks: Vec<Steps>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    /// Only the tokens that need prefill count in a prompt.
    pub prompts: Vec<Length>,
    pub outputs: Vec<Length>,
    /// The batch can hold this many sequences, as far as is known.
    pub most_sequences: f64,
}

/// This share of the requests have about this many tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Length {
    pub tokens: f64,
    pub share: f64,
}

/// These figures describe the steps at one clock. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Steps {
    pub clock_mhz: u32,
    /// A step with no prompt in it takes `decode`, and `per_sequence` more for each sequence in the batch.
    pub decode: f64,
    pub per_sequence: f64,
    /// A step whose budget is full of prompts takes `longest`, and gets through them at `per_prompt_token`.
    pub longest: f64,
    pub per_prompt_token: f64,
    /// The GPU draws this while it steps, whatever the batch.
    pub watts: f64,
    pub idle_watts: f64,
}

/// A load is a rate of requests, with their mean lengths.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub rate: f64,
    pub prompt_tokens: f64,
    pub output_tokens: f64,
}

/// These means are where a steady load settles.
#[derive(Clone, Copy, Debug)]
pub(super) struct Steady {
    pub sequences: f64,
    pub gap: f64,
    pub prefill_share: f64,
}

impl Workload {
    pub(super) fn at(&self, rate: f64) -> Load {
        let mean = |lengths: &[Length]| lengths.iter().map(|it| it.tokens * it.share).sum();
        Load { rate, prompt_tokens: mean(&self.prompts), output_tokens: mean(&self.outputs) }
    }
}

impl Steady {
    /// Returns the size that the batch exceeds only in rare swings.
    pub fn largest_batch(&self) -> f64 {
        self.sequences + 3.0 * self.sequences.sqrt()
    }

    pub fn fits(&self, most_sequences: f64) -> bool {
        self.largest_batch() <= most_sequences
    }

    /// Returns the share of the time in which the GPU has something to do.
    pub fn busy_share(&self) -> f64 {
        1.0 - (1.0 - self.prefill_share) * (-self.sequences).exp()
    }
}

impl Steps {
    pub fn is_sane(&self) -> bool {
        [self.decode, self.longest, self.per_prompt_token, self.watts].iter().all(|it| (1e-12..1e6).contains(it))
            && (0.0..1e6).contains(&self.per_sequence)
            && (0.0..=self.watts).contains(&self.idle_watts)
    }

    pub(super) fn decode_beside(&self, sequences: f64) -> f64 {
        self.decode + self.per_sequence * sequences
    }

    /// Returns the seconds for each token of a prompt. Sequences lengthen a step, and take up some of its budget.
    pub(super) fn prefill_beside(&self, sequences: f64) -> f64 {
        let budget = self.longest / self.per_prompt_token;
        (self.longest + self.per_sequence * sequences) / (budget - sequences).max(budget / 2.0)
    }

    /// Returns where this load settles, or `None` if it is more than the server can take at this clock.
    pub(super) fn steady(&self, load: Load) -> Option<Steady> {
        // By Little's law the batch is the rate of tokens times a step's time, which itself grows with the batch.
        let added_by_prompts = load.rate * load.prompt_tokens * self.per_prompt_token * self.prompts_part();
        let tokens = load.rate * load.output_tokens;
        let gap = self.decode / (1.0 - added_by_prompts - tokens * self.per_sequence);
        let sequences = tokens * gap;
        let prefill_share = load.rate * load.prompt_tokens * self.prefill_beside(sequences);
        (gap > 0.0 && prefill_share <= MOST_PREFILL).then_some(Steady { sequences, gap, prefill_share })
    }

    /// Returns the share of the longest step that its prompts add.
    fn prompts_part(&self) -> f64 {
        (1.0 - self.decode / self.longest).max(0.0)
    }

    pub(super) fn watts_in(&self, steady: Steady) -> f64 {
        self.idle_watts + (self.watts - self.idle_watts) * steady.busy_share()
    }
}

/// One of several replicas is at one clock, under a steady load with random arrivals.
struct Case<'a> {
    workload: &'a Workload,
    steps: &'a Steps,
    rate: f64,
    replicas: f64,
    steady: Steady,
}

impl Case<'_> {
    fn late_share(&self, target: &Target) -> f64 {
        let limit = target.latency.as_secs_f64();
        match target.metric {
            Metric::TimeToFirstToken => self.late_first_tokens(limit),
            Metric::InterTokenLatency => self.late_gaps(limit),
            Metric::Latency => {
                // A long answer that meets a full batch is the one that is late.
                let gap = self.steady.gap + self.steps.per_sequence * self.steady.sequences.sqrt();
                let late = |it: &Length| it.share * self.late_first_tokens(limit - it.tokens * gap);
                self.workload.outputs.iter().map(late).sum()
            }
        }
    }

    /// Solves the Pollaczek-Khinchine equation for the wait behind other prompts. Each prompt goes to the replica with
    /// the least to do, so several replicas shorten that wait in proportion.
    fn late_first_tokens(&self, limit: f64) -> f64 {
        // A prompt also waits for the step under way, and its own last step may be filled up with the next prompt.
        let half_a_step = self.steps.decode_beside(self.steady.sequences) / 2.0;
        let limit = limit - half_a_step - self.steady.prefill_share * self.steps.longest / 2.0;
        if limit <= 0.0 {
            return 1.0;
        }
        // Prompts come in bursts, and so do the sequences that they leave behind.
        let per_token = self.steps.prefill_beside(self.steady.sequences + self.steady.sequences.sqrt());
        // Otherwise that last step is short, and so costs more for each token.
        let seconds = |tokens: f64| tokens * per_token * SPEED_ERROR + half_a_step;
        let cell = limit * self.replicas / CELLS as f64;
        // `arriving[k]` is the work that arrives each second, of which between k and k + 1 cells are then left to do.
        let mut arriving = [0.0; CELLS];
        let mut utilisation = 0.0;
        for Length { tokens, share } in &self.workload.prompts {
            let cells = seconds(*tokens) / cell;
            utilisation += self.rate * share * cells * cell;
            for (index, work) in arriving.iter_mut().enumerate().take(cells.ceil() as usize) {
                *work += self.rate * share * cell * (cells - index as f64).min(1.0);
            }
        }
        if utilisation >= 1.0 {
            return 1.0;
        }
        // `within[n]` is the chance of waiting for at most n cells.
        let mut within = [1.0 - utilisation; CELLS + 1];
        for n in 1..=CELLS {
            let earlier: f64 = (1..n).map(|k| arriving[k] * (within[n - k] + within[n - k - 1]) / 2.0).sum();
            within[n] = (1.0 - utilisation + earlier + arriving[0] * within[n - 1] / 2.0) / (1.0 - arriving[0] / 2.0);
        }
        let late = |Length { tokens, share }: &Length| {
            let cells = (limit - seconds(*tokens)) * self.replicas / cell;
            let below = (cells as usize).min(CELLS - 1);
            let on_time = within[below] + (within[below + 1] - within[below]) * (cells - below as f64);
            share * if cells < 0.0 { 1.0 } else { (1.0 - on_time).max(0.0) }
        };
        self.workload.prompts.iter().map(late).sum()
    }

    fn late_gaps(&self, limit: f64) -> f64 {
        let Steps { decode, per_sequence, longest, per_prompt_token, .. } = *self.steps;
        let sequences = self.steady.sequences + 1.0;
        // A step's time varies with the size of the batch and the lengths of its contexts, about as a logistic does.
        let overruns = |alone: f64| {
            let spread = per_sequence * sequences.sqrt() + 0.01 * alone;
            1.0 / (1.0 + ((limit - alone - per_sequence * sequences) / spread).exp())
        };
        let budget = longest / per_prompt_token;
        let harmless = budget * ((limit - decode) / (longest - decode).max(1e-9)).clamp(0.0, 1.0);
        let steps_of = |it: &Length| it.share * ((it.tokens - harmless) / budget).ceil().max(0.0);
        let long_steps = self.rate * self.workload.prompts.iter().map(steps_of).sum::<f64>();
        overruns(decode).max(long_steps * self.steady.gap * overruns(longest))
    }
}

impl LlmProfile {
    /// Returns the power of one of several replicas at this clock and rate, if the targets hold there.
    fn watts_if_on_time(&self, steps: &Steps, replicas: f64, targets: &[Target], rate: f64) -> Option<f64> {
        let workload = &self.workload;
        let steady =
            steps.steady(workload.at(rate)).filter(|it| steps.is_sane() && it.fits(workload.most_sequences))?;
        let case = Case { workload, steps, rate, replicas, steady };
        targets.iter().all(|target| case.late_share(target) <= target.late_share()).then(|| steps.watts_in(steady))
    }

    pub(crate) fn watts_among(&self, replicas: f64, targets: &[Target], rate: f64) -> Option<f64> {
        // Judging the targets is the costly part, so it stops at the cheapest clock that keeps them.
        let load = self.workload.at(rate);
        let mut clocks: Vec<_> =
            self.clocks.iter().filter_map(|it| Some((it.watts_in(it.steady(load)?), it))).collect();
        clocks.sort_by(|a, b| a.0.total_cmp(&b.0));
        clocks.into_iter().find_map(|(_, steps)| self.watts_if_on_time(steps, replicas, targets, rate))
    }

    pub(crate) fn highest_rate(&self, targets: &[Target]) -> Option<f64> {
        let top = self.clocks.iter().max_by_key(|steps| steps.clock_mhz)?;
        let load = self.workload.at(1.0);
        let mut too_high = (1.0 / (load.prompt_tokens * top.per_prompt_token))
            .min(self.workload.most_sequences / (load.output_tokens * top.decode));
        let mut highest = 0.0;
        for _ in 0..12 {
            let rate = (highest + too_high) / 2.0;
            match self.watts_if_on_time(top, 1.0, targets, rate) {
                Some(_) => highest = rate,
                None => too_high = rate,
            }
        }
        (highest > 0.0).then_some(highest)
    }

    /// Returns the requests that a replica holds at its capacity, swings included.
    pub fn most_in_flight(&self, targets: &[Target]) -> Option<f64> {
        let top = self.clocks.iter().max_by_key(|steps| steps.clock_mhz)?;
        Some(top.steady(self.workload.at(self.highest_rate(targets)?))?.largest_batch())
    }

    /// A busy GPU draws much the same at any load, so a request is cheapest near the capacity.
    pub(crate) fn joules_per_request(&self, targets: &[Target]) -> Option<f64> {
        let highest = self.highest_rate(targets)?;
        let cost = |rate: f64| Some(self.watts_among(1.0, targets, rate)? / rate);
        [highest * 0.8, highest].into_iter().filter_map(cost).reduce(f64::min)
    }

    /// Returns the figures whose change would change a plan.
    pub(crate) fn figures(&self) -> Vec<f64> {
        let Load { prompt_tokens, output_tokens, .. } = self.workload.at(1.0);
        let of_clock = |it: &Steps| [it.clock_mhz.into(), it.decode, it.longest, it.per_prompt_token, it.watts];
        let of_workload = [prompt_tokens, output_tokens, self.workload.most_sequences];
        self.clocks.iter().flat_map(of_clock).chain(of_workload).collect()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use super::*;

    /// Every prompt takes 100 ms at the top clock, in two steps.
    pub fn profile() -> LlmProfile {
        let steps = |clock_mhz, slowness: f64, watts| Steps {
            clock_mhz,
            decode: 0.01,
            per_sequence: 0.0,
            longest: 0.05 * slowness,
            per_prompt_token: 1e-6 * slowness,
            watts,
            idle_watts: 50.0,
        };
        let only = |tokens| vec![Length { tokens, share: 1.0 }];
        LlmProfile {
            workload: Workload { prompts: only(1e5), outputs: only(100.0), most_sequences: 1000.0 },
            clocks: vec![steps(700, 2.0, 150.0), steps(1400, 1.0, 300.0)],
        }
    }

    fn p99(metric: Metric, millis: u64) -> [Target; 1] {
        [Target { metric, percentile: 99.0, latency: Duration::from_millis(millis) }]
    }

    #[test]
    fn first_tokens_are_late_as_in_an_md1_queue() {
        let mut profile = profile();
        let top = profile.clocks[1];
        profile.clocks[1] = Steps { decode: 1e-6, longest: 1e-5, per_prompt_token: 1e-6 / SPEED_ERROR, ..top };
        let steps = &profile.clocks[1];
        let steady = steps.steady(profile.workload.at(5.0)).unwrap();
        let case = Case { workload: &profile.workload, steps, rate: 5.0, replicas: 1.0, steady };
        // By Erlang's formula, at half load 17.56% wait for over one service time, and 5.30% for over two.
        for (limit, expected) in [(0.2, 0.1756), (0.3, 0.0530), (0.09, 1.0)] {
            assert!((case.late_first_tokens(limit) / expected - 1.0).abs() < 0.06, "{limit}");
        }
    }

    #[test]
    fn capacity_is_the_load_at_which_the_targets_hold() {
        let capacity = |metric, millis| profile().highest_rate(&p99(metric, millis)).map(|it| (it * 10.0).round());
        assert_eq!([100, 9000].map(|millis| capacity(Metric::TimeToFirstToken, millis)), [None, Some(84.0)]);
        assert!((20..30).contains(&(capacity(Metric::TimeToFirstToken, 310).unwrap() as u32)));
        // Where a full step is late, only one step in a hundred may be full.
        assert_eq!(
            [5, 30, 60].map(|millis| capacity(Metric::InterTokenLatency, millis)),
            [None, Some(5.0), Some(85.0)]
        );
        assert!(capacity(Metric::Latency, 1000).is_none() && capacity(Metric::Latency, 2000) < Some(60.0));
    }

    #[test]
    fn nothing_is_promised_of_a_batch_that_has_not_been_seen() {
        let mut profile = profile();
        profile.workload.most_sequences = 4.0;
        // One sequence on average is four at times, and an answer takes over a second.
        assert!((0.9..1.0).contains(&profile.highest_rate(&p99(Metric::TimeToFirstToken, 9000)).unwrap()));
    }

    #[test]
    fn the_lower_clock_is_used_only_while_its_steps_are_on_time() {
        let watts = |millis| profile().watts_among(1.0, &p99(Metric::InterTokenLatency, millis), 3.0).unwrap();
        assert!(watts(150) < 150.0 && watts(80) > 280.0);
    }
}
