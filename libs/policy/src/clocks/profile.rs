//! What the planner asks of a model's profile, for either kind of server: its capacity, and its power at a load.

use std::time::Duration;

pub use super::{
    batch::profile::{BatchProfile, OperatingPoint},
    llm::profile::{Length, LlmProfile, Steps, Workload},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Latency,
    TimeToFirstToken,
    InterTokenLatency,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub metric: Metric,
    /// The percentile is above 0 and below 100.
    pub percentile: f64,
    pub latency: Duration,
}

/// A profile describes one model on one type of GPU.
#[derive(Clone, Debug, PartialEq)]
pub enum Profile {
    /// The server answers whole requests from a queue, singly or in fixed batches.
    Batch(BatchProfile),
    /// The server generates tokens, with a batch that changes at every step.
    Llm(LlmProfile),
}

impl Target {
    pub fn late_share(&self) -> f64 {
        1.0 - self.percentile / 100.0
    }

    pub fn times_tokens(&self) -> bool {
        self.metric != Metric::Latency
    }
}

impl Profile {
    /// Returns the least power at which the targets hold at this rate.
    pub fn watts(&self, targets: &[Target], rate: f64) -> Option<f64> {
        self.watts_among(1.0, targets, rate)
    }

    fn watts_among(&self, replicas: f64, targets: &[Target], rate: f64) -> Option<f64> {
        match self {
            Self::Batch(it) => it.watts_among(replicas, targets, rate),
            Self::Llm(it) => it.watts_among(replicas, targets, rate),
        }
    }

    /// Returns the capacity, which is the highest rate at which the targets hold, if they hold at any.
    pub fn highest_rate(&self, targets: &[Target]) -> Option<f64> {
        match self {
            Self::Batch(it) => it.highest_rate(targets),
            Self::Llm(it) => it.highest_rate(targets),
        }
    }

    /// Returns the most to plan for one replica, if only this share of what it can do is to be used.
    pub fn planned_rate(&self, targets: &[Target], utilisation: f64) -> Option<f64> {
        let highest = self.highest_rate(targets)?;
        let full = match self {
            Self::Batch(it) => it.points.iter().map(|point| point.capacity).fold(0.0, f64::max),
            Self::Llm(_) => highest,
        };
        Some(highest.min(full * utilisation))
    }

    /// Returns the least energy per request, in joules, at which this GPU meets the targets.
    pub fn joules_per_request(&self, targets: &[Target]) -> Option<f64> {
        match self {
            Self::Batch(it) => it.joules_per_request(targets),
            Self::Llm(it) => it.joules_per_request(targets),
        }
    }

    /// Returns the profile of a GPU that is left to the stock driver.
    pub fn at_the_top_clock(&self) -> Self {
        match self {
            Self::Batch(it) => Self::Batch(BatchProfile {
                points: Vec::from_iter(it.points.iter().copied().max_by_key(|it| it.clock_mhz)),
            }),
            Self::Llm(it) => {
                let clocks = Vec::from_iter(it.clocks.iter().copied().max_by_key(|it| it.clock_mhz));
                Self::Llm(LlmProfile { clocks, workload: it.workload.clone() })
            }
        }
    }

    pub fn parked_watts(&self) -> f64 {
        let least = match self {
            Self::Batch(it) => it.points.iter().map(|point| point.idle_watts).reduce(f64::min),
            Self::Llm(it) => it.clocks.iter().map(|steps| steps.idle_watts).reduce(f64::min),
        };
        least.unwrap_or(0.0)
    }

    /// Returns true if the profiles differ in kind or in size, or some figure differs by more than this share.
    pub fn differs_from(&self, other: &Self, share: f64) -> bool {
        let (ours, theirs) = match (self, other) {
            (Self::Batch(ours), Self::Batch(theirs)) => (ours.figures(), theirs.figures()),
            (Self::Llm(ours), Self::Llm(theirs)) => (ours.figures(), theirs.figures()),
            _ => return true,
        };
        let mut pairs = ours.iter().zip(&theirs);
        ours.len() != theirs.len() || pairs.any(|(ours, theirs)| (ours - theirs).abs() > share * theirs)
    }
}

/// Returns the profile to plan by, from the one that the user gave and the one that was learned. What only requests
/// were counted for cannot tell how tokens fare, and a given profile's lengths are those of its sample.
pub fn to_plan_by(given: Option<Profile>, learned: Option<Profile>, targets: &[Target]) -> Option<Profile> {
    match (given, learned) {
        (Some(Profile::Llm(given)), Some(Profile::Llm(live))) => {
            let most_sequences = given.workload.most_sequences.max(live.workload.most_sequences);
            Some(Profile::Llm(LlmProfile { workload: Workload { most_sequences, ..live.workload }, ..given }))
        }
        (_, Some(Profile::Llm(learned))) => Some(Profile::Llm(learned)),
        (None, Some(Profile::Batch(_))) if targets.iter().any(Target::times_tokens) => None,
        (given, learned) => given.or(learned),
    }
}

/// Returns how many of these replicas, in order, should share this rate, each at its best clock, while the rest are
/// parked. More at a low clock can beat fewer at a high one. If no number keeps the targets, all should share it.
pub fn active_replicas(replicas: &[&Profile], targets: &[Target], rate: f64) -> usize {
    // Replicas that are alike come together, and an LLM's capacity is costly to find.
    let capacities: Vec<_> = replicas
        .chunk_by(|a, b| a == b)
        .flat_map(|alike| std::iter::repeat_n(alike[0].highest_rate(targets).unwrap_or(0.0), alike.len()))
        .collect();
    let watts = |count: usize| {
        let joint: f64 = capacities[..count].iter().sum();
        let active: Vec<_> = replicas[..count].iter().zip(&capacities).collect();
        let of = |alike: &[(&&Profile, &f64)]| {
            let (profile, own) = alike[0];
            let each = profile.watts_among(count as f64, targets, rate * own / joint)? - profile.parked_watts();
            Some(each * alike.len() as f64)
        };
        Some((count, active.chunk_by(|a, b| a == b).map(of).sum::<Option<f64>>()?))
    };
    (1..=replicas.len())
        .filter_map(watts)
        .min_by_key(|(_, watts)| (watts * 100.0).round() as i64)
        .map_or(replicas.len(), |(count, _)| count)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn point(clock_mhz: u32, capacity: f64, watts: f64) -> OperatingPoint {
        let idle_watts = 44.0 + f64::from(clock_mhz) / 100.0;
        OperatingPoint { clock_mhz, capacity, latency: Duration::from_secs_f64(1.0 / capacity), watts, idle_watts }
    }

    /// Energy per request is least at 900 MHz, as real GPUs have a best clock above their lowest.
    pub fn points() -> Vec<OperatingPoint> {
        vec![point(600, 40.0, 130.0), point(900, 60.0, 155.0), point(1400, 100.0, 330.0)]
    }

    pub fn profile() -> Profile {
        Profile::Batch(BatchProfile { points: points() })
    }

    pub fn p99(millis: u64) -> [Target; 1] {
        [Target { metric: Metric::Latency, percentile: 99.0, latency: Duration::from_millis(millis) }]
    }

    #[test]
    fn token_targets_are_planned_by_what_was_learned_of_tokens() {
        let llm = crate::clocks::llm::profile::tests::profile;
        let tokens = [Target { metric: Metric::TimeToFirstToken, ..p99(1000)[0] }];
        assert_eq!(to_plan_by(None, Some(profile()), &tokens), None);
        assert_eq!(to_plan_by(None, Some(profile()), &p99(200)), Some(profile()));
        assert_eq!(to_plan_by(Some(profile()), None, &tokens), Some(profile()));
        assert_eq!(to_plan_by(Some(profile()), Some(Profile::Llm(llm())), &tokens), Some(Profile::Llm(llm())));

        let mut live = llm();
        (live.workload.outputs[0].tokens, live.clocks[0].watts) = (7.0, 99.0);
        let expected = LlmProfile { workload: live.workload.clone(), ..llm() };
        let planned = to_plan_by(Some(Profile::Llm(llm())), Some(Profile::Llm(live)), &tokens);
        assert_eq!(planned, Some(Profile::Llm(expected)));
    }

    #[test]
    fn the_best_clock_is_not_always_the_lowest() {
        let at = |point: usize, rate| Some(points()[point].watts_at(rate));
        assert_eq!(profile().watts(&p99(200), 20.0), at(1, 20.0));
        assert_eq!(profile().watts(&p99(200), 70.0), at(2, 70.0));
        assert_eq!(profile().watts(&p99(40), 10.0), at(2, 10.0));
        assert_eq!(profile().watts(&p99(200), 99.0), None);
    }

    #[test]
    fn a_tighter_target_costs_more_energy_until_it_cannot_be_met() {
        let joules = |millis| profile().joules_per_request(&p99(millis));
        assert!(joules(500).unwrap() < joules(50).unwrap());
        assert_eq!(joules(5), None);
    }

    #[test]
    fn replicas_are_added_before_clocks_go_past_their_best() {
        let active = |rate| active_replicas(&[&profile(); 4], &p99(200), rate);
        assert_eq!([0.0, 30.0, 70.0, 130.0, 9000.0].map(active), [1, 1, 2, 3, 4]);
        assert_eq!(active_replicas(&[], &p99(200), 1.0), 0);
    }
}
