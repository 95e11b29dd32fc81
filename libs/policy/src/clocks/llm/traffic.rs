//! The workload that a replica has seen: its rate, the lengths of its prompts and answers, and its largest batch.

use super::{
    activity::Activity,
    distribution::Distribution,
    profile::{Length, Load, Workload},
};
use crate::clocks::blend;

/// The rate is averaged over this many seconds, and over this many for a burst.
const RATE_SECONDS: f64 = 30.0;
const BURST_SECONDS: f64 = 3.0;
/// Lengths are remembered for this many requests.
const REMEMBERED: f64 = 5000.0;
/// A profile's lengths count as this many requests.
const PRIOR_WEIGHT: f64 = 100.0;
/// Prompts are taken to have this length if the server does not count them.
const UNCOUNTED_PROMPT: f64 = 1000.0;
/// At most this share of requests is taken to be longer than any so far, so that a few requests rule no GPU out.
const MOST_UNSEEN: f64 = 0.003;
/// Beyond this usage of the KV cache, one long prompt makes the server preempt a sequence.
pub(super) const FULL_CACHE: f64 = 0.9;
/// A batch may be planned to be this many times the largest that has been seen.
const EXTRAPOLATION: f64 = 2.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Traffic {
    pub rate: f64,
    pub burst_rate: f64,
    pub first_tokens: f64,
    pub answered: f64,
    prompts: Lengths,
    outputs: Lengths,
    /// These totals of gaps and of first tokens fade together, and give the mean length of an answer.
    gaps_and_requests: (f64, f64),
    /// SGLang counts a prompt's tokens when its answer ends, and vLLM at its first token.
    counts_prompts_at_the_end: bool,
    largest_batch: f64,
    queue: f64,
    /// Requests have been seen to wait at this size of batch, or the KV cache would be full at it.
    full_batch: Option<f64>,
    /// These totals of running sequences and of the cache's usage fade together.
    sequences_and_usage: (f64, f64),
}

#[derive(Clone, Debug, Default)]
struct Lengths {
    distribution: Distribution,
    mean: f64,
    mean_square: f64,
    longest: f64,
    /// This many lengths came alone, and so are exact.
    singles: f64,
}

impl Lengths {
    fn add(&mut self, tokens: f64, weight: f64) {
        self.distribution.add(tokens, weight);
        let share = weight / self.distribution.weight();
        (self.mean, self.mean_square) =
            (blend(self.mean, tokens, share), blend(self.mean_square, tokens.powi(2), share));
        self.distribution.fade(1.0, REMEMBERED);
    }

    /// Records the mean of several lengths. A mean varies less than one length does, by the root of their number.
    fn add_mean(&mut self, tokens: f64, count: f64) {
        let usual = if self.mean > 0.0 { self.mean } else { tokens };
        let known = (self.mean, self.distribution.weight());
        // Widening must not invent lengths beyond those that have been seen for certain.
        self.longest = self.longest.max(tokens);
        let ceiling = if self.singles >= PRIOR_WEIGHT { self.longest } else { f64::INFINITY };
        self.singles += f64::from(count == 1.0);
        self.add((usual + (tokens - usual) * count.sqrt()).min(ceiling).max(1.0), count);
        self.mean = blend(known.0, tokens, count / (known.1 + count));
    }

    /// Scales the lengths to this mean, and allows for some that are longer than any so far.
    fn summary(&self, mean: f64) -> Vec<Length> {
        let mut distribution = self.distribution.clone();
        // By the rule of three, what none of n requests has shown may still happen to 3 in n.
        distribution.add(distribution.exceeded_by(0.0) * 1.25, (distribution.weight() * MOST_UNSEEN).min(3.0));
        let mut lengths = distribution.lengths();
        let scale = mean / self.distribution.mean_between(0.0, 1.0);
        lengths.iter_mut().for_each(|length| length.tokens *= scale);
        lengths
    }
}

impl Traffic {
    pub fn new(prior: Option<&Workload>) -> Self {
        let mut traffic = Self::default();
        if let Some(workload) = prior {
            let add = |to: &mut Lengths, from: &[Length]| {
                from.iter().filter(|it| it.share > 0.0).for_each(|it| to.add(it.tokens, it.share * PRIOR_WEIGHT));
            };
            add(&mut traffic.prompts, &workload.prompts);
            add(&mut traffic.outputs, &workload.outputs);
            traffic.gaps_and_requests = (traffic.outputs.mean * PRIOR_WEIGHT, PRIOR_WEIGHT);
            traffic.largest_batch = workload.most_sequences / EXTRAPOLATION;
        }
        traffic
    }

    /// `gap` is the mean gap of late. `is_only_decoding` is true if the steps were too quick to have had any prompt.
    pub fn observe(&mut self, activity: &Activity, gap: f64, is_only_decoding: bool) {
        let Activity { seconds, answered, ref first, .. } = *activity;
        self.first_tokens += first.count;
        self.answered += answered;
        let arrived = if self.first_tokens > 0.0 { first.count } else { answered };
        self.rate = blend(self.rate, arrived / seconds, seconds / RATE_SECONDS);
        self.burst_rate = blend(self.burst_rate, arrived / seconds, seconds / BURST_SECONDS);
        let kept = 1.0 - (arrived / REMEMBERED).min(1.0);
        let (gaps, requests) = self.gaps_and_requests;
        self.gaps_and_requests = (gaps * kept + activity.gaps.count, requests * kept + arrived);

        self.counts_prompts_at_the_end |= activity.prompt_tokens > Some(0.0) && first.count == 0.0 && answered > 0.0;
        let counted = if self.counts_prompts_at_the_end { answered } else { arrived };
        if counted > 0.0 {
            self.prompts
                .add_mean(activity.prompt_tokens.map_or(UNCOUNTED_PROMPT, |all| all / counted).max(1.0), counted);
        }
        if answered > 0.0 && gap > 0.0 {
            self.outputs.add_mean((activity.answer_seconds / answered / gap).max(1.0), answered);
        }
        self.observe_batch(activity, is_only_decoding);
    }

    fn observe_batch(&mut self, activity: &Activity, is_only_decoding: bool) {
        let sequences = activity.running.unwrap_or(activity.decoding());
        self.largest_batch = self.largest_batch.max(sequences);
        // A request that has only just come is also counted as waiting, so it must wait through a whole interval.
        let has_waited = std::mem::replace(&mut self.queue, activity.queue).min(activity.queue) > 0.0;
        // One can also wait for an adapter or a transfer, so the batch must be about as large as it has ever been.
        if has_waited && is_only_decoding && activity.running >= Some(0.8 * self.largest_batch) {
            self.full_batch = Some(sequences);
        }
        self.full_batch = self.full_batch.map(|full| full.max(sequences));
        let kept = 1.0 - (activity.first.count / REMEMBERED).min(1.0);
        let (all, usage) = self.sequences_and_usage;
        self.sequences_and_usage = (all * kept + sequences, usage * kept + activity.cache_usage.unwrap_or(0.0));
    }

    /// Returns the tokens of the interval's only first token, if they are known.
    pub fn lone_prompt(&self, activity: &Activity) -> Option<f64> {
        activity.prompt_tokens.filter(|it| *it > 0.0 && activity.first.count == 1.0 && !self.counts_prompts_at_the_end)
    }

    pub fn prompt_spread(&self) -> f64 {
        (self.prompts.mean_square / self.prompts.mean.powi(2)).max(1.0)
    }

    pub fn load(&self) -> Load {
        let (gaps, requests) = self.gaps_and_requests;
        Load { rate: self.rate, prompt_tokens: self.prompts.mean, output_tokens: gaps / requests.max(1.0) }
    }

    /// Returns the most sequences that the server is known to have room for, or infinity.
    pub fn room(&self) -> f64 {
        let (sequences, usage) = self.sequences_and_usage;
        self.full_batch.unwrap_or(f64::INFINITY).min(if usage > 0.0 {
            FULL_CACHE * sequences / usage
        } else {
            f64::INFINITY
        })
    }

    pub fn workload(&self) -> Workload {
        let Load { prompt_tokens, output_tokens, .. } = self.load();
        Workload {
            prompts: self.prompts.summary(prompt_tokens),
            outputs: self.outputs.summary(output_tokens.max(1.0)),
            most_sequences: (self.largest_batch * EXTRAPOLATION).min(self.room()).max(1.0),
        }
    }
}
