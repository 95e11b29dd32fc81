//! The slowdown guard's state, and the samples that agents serve to the operator.

use std::{collections::BTreeMap, time::Duration};

use gleaner_policy::guard::{Level, Observations, Phase, Regime, Trial};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Span;

/// An API enum with the same variants as one of the policy's, and conversions both ways.
macro_rules! mirror {
    ($name:ident of $policy:ident { $($variant:ident),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub enum $name { $($variant),* }

        impl From<$policy> for $name {
            fn from(value: $policy) -> Self {
                match value { $($policy::$variant => Self::$variant),* }
            }
        }

        impl From<$name> for $policy {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }
    };
}

mirror!(GuardLevel of Level { Soak, Apart, OtherNuma, Halved, NoOffline, OnlineFloors });
mirror!(GuardPhase of Phase { Trying, Checking, Holding });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GuardRegime {
    /// How far the guard has backed off, from Soak (not at all) to OnlineFloors.
    pub level: GuardLevel,
    /// Trying has the next laxer level on trial, and Checking this one. In Holding, trials are rare.
    pub phase: GuardPhase,
    /// The length of each pause. Absent while progress cannot be measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Span>,
    /// The start of the evidence.
    pub since: Time,
    /// How often it has backed off. Each time doubles the wait before a laxer level is tried.
    #[schemars(range(min = 0))]
    pub setbacks: i32,
}

impl From<Regime> for GuardRegime {
    fn from(regime: Regime) -> Self {
        Self {
            level: regime.level.into(),
            phase: regime.phase.into(),
            window: regime.window.map(Span),
            since: Time(Timestamp::from_second(regime.since.as_secs() as i64).unwrap_or_default()),
            setbacks: regime.setbacks as i32,
        }
    }
}

impl GuardRegime {
    pub fn to_policy(&self) -> Regime {
        Regime {
            level: self.level.into(),
            phase: self.phase.into(),
            // Every node must get the same whole number of milliseconds from the text.
            window: self.window.map(|window| Duration::from_millis((window.0.as_secs_f64() * 1e3).round() as u64)),
            since: Duration::from_secs(self.since.0.as_second().max(0) as u64),
            setbacks: self.setbacks.unsigned_abs(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ProgressSignal {
    Counter,
    GpuUtilisation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuardStatus {
    /// What progress is judged by.
    pub signal: ProgressSignal,
    /// What borrowers may do.
    pub regime: GuardRegime,
    /// Pauses that gave a measurement under this regime.
    pub trials: i32,
    /// How much longer offline work makes the job's steps. Online work is not covered. Absent with too few trials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowdown_percent: Option<f64>,
    /// Half the width of its 95% interval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub margin_percent: Option<f64>,
}

/// The page of a cores agent that has its [`GuardSamples`].
pub const GUARD_SAMPLES_PATH: &str = "/v1/guard";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardSamples {
    /// By the `TrainingJob`'s UID.
    pub jobs: BTreeMap<String, JobSamples>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JobSamples {
    step_millis: Option<u32>,
    waiting: f64,
    /// Each one's time in milliseconds, its level and its slowdown.
    trials: Vec<(u64, Option<GuardLevel>, Option<f64>)>,
}

impl From<Observations> for JobSamples {
    fn from(seen: Observations) -> Self {
        let trial = |trial: &Trial| (trial.at.as_millis() as u64, trial.level.map(Into::into), trial.slowdown);
        Self {
            step_millis: seen.step.and_then(|step| step.as_millis().try_into().ok()),
            waiting: seen.waiting,
            trials: seen.trials.iter().map(trial).collect(),
        }
    }
}

impl JobSamples {
    pub fn to_policy(&self) -> Observations {
        let trials = self.trials.iter().map(|&(millis, level, slowdown)| Trial {
            at: Duration::from_millis(millis),
            level: level.map(Into::into),
            slowdown,
        });
        let step = self.step_millis.map(|millis| Duration::from_millis(millis.into()));
        Observations { step, trials: trials.collect(), waiting: self.waiting }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_window_survives_the_api_server() {
        for power in 0..=21 {
            let window = Some(Duration::from_millis(1 << power));
            let regime = Regime {
                level: Level::Halved,
                phase: Phase::Trying,
                window,
                since: Duration::from_secs(9),
                setbacks: 2,
            };
            let text = serde_json::to_string(&GuardRegime::from(regime)).unwrap();
            assert_eq!(serde_json::from_str::<GuardRegime>(&text).unwrap().to_policy(), regime);
        }
    }
}
