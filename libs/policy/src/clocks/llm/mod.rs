//! A server that generates tokens, with a batch that changes at every step. Load shows as slower steps.
//!
//! The [`Observer`] learns the steps, the workload and the tails. At each reading the clock is the one with the least
//! sum of its power and the price of the late tokens that it would add. Each target's [`Budget`] sets that price.

mod activity;
mod budget;
mod distribution;
mod fit;
mod model;
mod observer;
pub mod profile;
mod prompts;
mod refine;
#[cfg(test)]
mod tests;
mod traffic;

use std::time::Duration;

pub(super) use self::observer::Survey;
use self::{
    activity::Activity,
    budget::{Budget, Outlook},
    observer::Observer,
    profile::Steps,
};
use super::{
    Clock, ModelledSaving, Prior, Supported, blend,
    profile::{Metric, Profile, Target},
    server::{Moment, Observation, Server, Step},
};

/// No clock is lowered for work until this many requests have been timed, and no profile is given until this many.
const FEWEST_REQUESTS: f64 = 8.0;
const FEWEST_FOR_A_PROFILE: f64 = 100.0;
/// The clock is the default once a prompt has waited for this many seconds.
const LONGEST_WAIT: f64 = 5.0;
/// Another clock must cost less by this share of the top's power, so that noise causes no switch.
const WORTH_A_SWITCH: f64 = 0.003;
/// A parked GPU runs at no less than the highest clock that idles within this share of the least power, to be ready for a request.
const PARKED_WITHIN: f64 = 0.03;

pub(super) struct LlmServer {
    observer: Observer,
    budgets: Vec<Budget>,
    last: Activity,
    /// This is the usual number of sequences that decode, with idle times included.
    usual_sequences: f64,
    seconds: f64,
}

impl LlmServer {
    pub fn new(supported: &Supported, prior: Prior, targets: &[Target]) -> Self {
        let prior = match prior {
            Prior::Given(Profile::Llm(profile)) | Prior::Learned(Profile::Llm(profile)) => Some(profile),
            _ => None,
        };
        Self {
            observer: Observer::new(supported, prior, targets),
            budgets: targets.iter().copied().map(Budget::new).collect(),
            last: Activity::default(),
            usual_sequences: 0.0,
            seconds: 0.0,
        }
    }

    fn parked(&self) -> Clock {
        let steps = self.observer.model.steps();
        let least = steps.iter().map(|it| it.idle_watts).fold(f64::INFINITY, f64::min);
        let ready = steps.iter().rfind(|it| it.idle_watts <= least * (1.0 + PARKED_WITHIN));
        ready.map_or(Clock::Default, |it| Clock::Locked(it.clock_mhz))
    }

    fn knows_too_little(&self) -> bool {
        let Observer { model, traffic, .. } = &self.observer;
        traffic.first_tokens.max(traffic.answered) < FEWEST_REQUESTS
            || (traffic.first_tokens > 0.0 && !model.has_timed_prompts())
    }

    fn is_in_doubt(&self) -> bool {
        self.budgets.iter().any(Budget::is_exhausted)
            || self.last.cache_usage > Some(traffic::FULL_CACHE)
            || self.observer.prompts.ages.front() > Some(&LONGEST_WAIT)
    }

    /// Returns the power to count for this clock until the next reading, or `None` if it cannot carry the load. While
    /// there is work, a slower clock is also charged for keeping the GPU busy for longer.
    fn watts(&self, steps: &Steps) -> Option<f64> {
        if !self.last.holds_requests() {
            return Some(steps.idle_watts);
        }
        let load = self.observer.load();
        let load = profile::Load { rate: load.rate.max(1e-3), ..load };
        let steady = steps.steady(load).filter(|it| it.fits(self.observer.traffic.room()))?;
        let longer = steady.busy_share() / self.observer.model.top().steady(load)?.busy_share();
        Some(steps.idle_watts + (steps.watts - steps.idle_watts) * if longer.is_normal() { longer } else { 1.0 })
    }

    fn outlook(&self) -> Outlook {
        let period = self.last.seconds;
        let sequences = self.last.running.unwrap_or(self.last.decoding()) + self.observer.traffic.rate * period;
        Outlook {
            period,
            // The next reading is half a period away on average, and the switch takes a little more.
            exposure: self.last.running.map(|_| period * 0.7),
            sequences: sequences / self.usual_sequences.max(1e-3),
        }
    }

    /// Returns the joules that the last interval's work would take at this clock.
    fn joules_at(&self, clock: usize) -> Option<f64> {
        let model = Some(&self.observer.model).filter(|model| model.knows_power() && model.knows_steps())?;
        let steps = &model.steps()[clock];
        Some(steps.watts_in(steps.steady(self.observer.load())?) * self.last.seconds)
    }
}

impl Server for LlmServer {
    fn observe(&mut self, Step { elapsed, before, after, gpu, wanted, .. }: Step) -> Option<Observation> {
        let activity = Activity::between(before, after, elapsed.as_secs_f64())?;
        let cells = self.observer.observe(&activity, gpu, wanted);
        let mut is_late = false;
        for budget in &mut self.budgets {
            let metric = budget.target.metric;
            let together = if metric == Metric::InterTokenLatency { self.observer.sequences } else { 1.0 };
            is_late |= budget.spend(&cells[metric as usize], activity.seconds, together);
        }
        self.seconds += activity.seconds;
        let weight = activity.seconds / self.seconds.min(600.0);
        self.usual_sequences = blend(self.usual_sequences, activity.decoding(), weight);
        let is_active = activity.holds_requests() || activity.answered + activity.first.count > 0.0;
        self.last = activity;

        let model = &self.observer.model;
        let wanted = wanted.locked_mhz().and_then(|mhz| self.joules_at(model.nearest(mhz)));
        let saving =
            ModelledSaving::of(self.joules_at(model.steps().len() - 1), self.joules_at(self.observer.clock), wanted);
        Some(Observation { is_active, is_late, saving })
    }

    fn needed(&self, Moment { clock, is_idle, .. }: Moment) -> Clock {
        if self.is_in_doubt() {
            return Clock::Default;
        }
        if self.knows_too_little() {
            return if is_idle { self.parked() } else { Clock::Default };
        }
        let model = &self.observer.model;
        let top = model.top();
        let usual_watts = top.steady(self.observer.load()).map_or(top.watts, |steady| top.watts_in(steady));
        let outlook = self.outlook();
        let prices: Vec<_> = self.budgets.iter().map(Budget::price).collect();
        let mut best = (f64::INFINITY, Clock::Default);
        for (index, steps) in model.steps().iter().enumerate().rev() {
            let late = |(budget, price): (&Budget, &f64)| price * budget.added_lateness(&self.observer, outlook, index);
            let risk: f64 = self.budgets.iter().zip(&prices).map(late).sum();
            // The risk only grows as the clock falls, and a clock that cannot carry the load has none below it that can.
            let Some(watts) = self.watts(steps).filter(|_| risk < best.0) else { break };
            let candidate = Clock::Locked(steps.clock_mhz);
            let cost = watts / usual_watts + risk + if candidate == clock { 0.0 } else { WORTH_A_SWITCH };
            if cost < best.0 {
                best = (cost, candidate);
            }
        }
        if is_idle { best.1.max(self.parked()) } else { best.1 }
    }

    /// The clock is raised for single prompts, so it must fall again at the next reading.
    fn hold(&self, least: Duration, _: Duration) -> Duration {
        least.saturating_sub(Duration::from_secs_f64(self.last.seconds))
    }

    fn skip_gap(&mut self) {
        self.observer.skip_gap();
    }

    fn learned(&self) -> Option<Profile> {
        self.observer.profile(FEWEST_FOR_A_PROFILE).map(Profile::Llm)
    }
}
