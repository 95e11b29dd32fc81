//! The slowdown guard's state. It is kept in the job's status, so that it outlives the operator and the agents.

use std::time::Duration;

use gleaner_policy::cores::guard::{Dose, Evidence, Level, OnlineLimit, Phase, Regime, Signal, TERMS};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Span;

/// Defines an API enum with the same variants as one of the policy's, and conversions both ways.
macro_rules! mirror {
    ($name:ident of $policy:ident { $($(#[$attribute:meta])* $variant:ident),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        pub enum $name { $($(#[$attribute])* $variant),* }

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

// Stored objects may name two levels that lay between Apart and NoOffline.
mirror!(GuardLevel of Level {
    Soak, #[serde(alias = "OtherNuma", alias = "Halved")] Apart, NoOffline, OnlineFloors
});
mirror!(GuardPhase of Phase { Trying, Checking, Holding });
mirror!(ProgressSignal of Signal {
    Counter, Log, NvlinkBytes, RdmaBytes, NetworkBytes, TensorActivity, PcieBytes, GpuUtilisation
});

impl ProgressSignal {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Counter => "its progress counter",
            Self::Log => "the step numbers in its log",
            Self::NvlinkBytes => "the bytes that its GPUs send over NVLink",
            Self::RdmaBytes => "the bytes that its nodes send over RDMA",
            Self::NetworkBytes => "the bytes that its pods send",
            Self::TensorActivity => "the activity of its GPUs' tensor cores",
            Self::PcieBytes => "its GPUs' PCIe traffic",
            Self::GpuUtilisation => "its GPU's utilisation",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuardRegime {
    /// The regime in one word, from Soak, which lends the most, to OnlineFloors.
    pub level: GuardLevel,
    /// Trying until there have been three trials, Checking after an unexplained slowdown, and otherwise Holding.
    pub phase: GuardPhase,
    /// Offline work runs or is paused for a window of this length at a time. Absent until a signal is found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<Span>,
    /// False while there is no steady signal, when only the cautious share is lent.
    #[serde(default)]
    pub measured: bool,
    /// The share of windows in which offline work runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duty_percent: Option<f64>,
    /// The share of windows in which it also fills the gaps on training's cores.
    #[serde(default)]
    pub soak_percent: f64,
    /// The share of a node's cores up to which online replicas are known to be within budget.
    #[serde(default)]
    pub online_earned_percent: f64,
    /// The most of a node's cores that they may have. Absent unless they were found to be over budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub online_limit_percent: Option<f64>,
    /// When borrowers were last stopped, or tried again.
    pub since: Time,
    /// How often they have been stopped. Each time doubles the wait before they are tried again.
    #[schemars(range(min = 0))]
    pub setbacks: i32,
}

impl From<Regime> for GuardRegime {
    fn from(regime: Regime) -> Self {
        let percent = |share: f64| (share * 1e3).round() / 10.0;
        Self {
            level: regime.level().into(),
            phase: regime.phase.into(),
            window: regime.window.map(Span),
            measured: regime.is_measured,
            duty_percent: Some(percent(regime.dose.duty)),
            soak_percent: percent(regime.dose.soak),
            online_earned_percent: percent(regime.online.earned),
            online_limit_percent: regime.online.most.map(percent),
            since: Time(Timestamp::from_second(regime.since.as_secs() as i64).unwrap_or_default()),
            setbacks: regime.setbacks.try_into().unwrap_or(i32::MAX),
        }
    }
}

impl GuardRegime {
    pub fn to_policy(&self) -> Regime {
        let share = |percent: f64| (percent * 10.0).round() / 1e3;
        let dose = match self.duty_percent {
            Some(duty) => Dose { duty: share(duty), soak: share(self.soak_percent) },
            // A stored regime may have no dose. Work that it had stopped stays stopped, and the rest is earned anew.
            None if Level::from(self.level) >= Level::NoOffline => Dose::NONE,
            None => return Regime::default(),
        };
        Regime {
            // Every node must get the same whole number of milliseconds from the text.
            window: self.window.map(|window| Duration::from_millis((window.0.as_secs_f64() * 1e3).round() as u64)),
            is_measured: self.measured,
            dose,
            online: OnlineLimit {
                earned: share(self.online_earned_percent),
                most: self.online_limit_percent.map(share),
            },
            phase: self.phase.into(),
            since: Duration::from_secs(self.since.0.as_second().max(0) as u64),
            setbacks: self.setbacks.unsigned_abs(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuardStatus {
    /// What progress is judged by, or last was.
    pub signal: ProgressSignal,
    /// What borrowers may do.
    pub regime: GuardRegime,
    /// Pauses that gave a measurement.
    pub trials: i32,
    /// How much longer borrowers make the job's steps under this regime. Absent with too few trials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowdown_percent: Option<f64>,
    /// Half the width of its 95% interval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub margin_percent: Option<f64>,
    /// What has been learned of the cost. Only the operator reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<GuardEvidence>,
}

impl GuardStatus {
    pub fn evidence(&self) -> Evidence {
        self.evidence.as_ref().and_then(|evidence| evidence.to_policy(self.trials.unsigned_abs())).unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuardEvidence {
    /// The start of the last window that is included, in milliseconds since 1970.
    pub until_millis: i64,
    /// The cost of each term of the model.
    pub mean: Vec<f64>,
    /// Their covariance, row by row.
    pub covariance: Vec<f64>,
    /// The variance of the change in the job's rate between two like windows.
    pub noise: f64,
    /// How many such pairs that rests on.
    pub noise_samples: i32,
    /// Positive if recent trials cost more than was expected.
    pub alarm: f64,
    /// The latest trials in which training stalled until the pause.
    pub stalls: i32,
    /// Recent means of what borrowers used, and of what there was to lend.
    pub loads: Vec<f64>,
}

impl From<&Evidence> for GuardEvidence {
    fn from(evidence: &Evidence) -> Self {
        let Evidence { apart_cpus, soak_cpus, online, online_cpus, apart_yield, .. } = *evidence;
        Self {
            until_millis: evidence.until.as_millis() as i64,
            mean: evidence.mean.into(),
            covariance: evidence.covariance.concat(),
            noise: evidence.noise,
            noise_samples: evidence.noise_samples as i32,
            alarm: evidence.alarm,
            stalls: evidence.stalls as i32,
            loads: vec![apart_cpus, soak_cpus, online, online_cpus, apart_yield],
        }
    }
}

impl GuardEvidence {
    fn to_policy(&self, trials: u32) -> Option<Evidence> {
        let [apart_cpus, soak_cpus, online, online_cpus, apart_yield] = self.loads[..].try_into().ok()?;
        Some(Evidence {
            until: Duration::from_millis(self.until_millis.try_into().ok()?),
            trials,
            mean: self.mean[..].try_into().ok()?,
            covariance: self.covariance.as_chunks::<TERMS>().0.try_into().ok()?,
            noise: self.noise,
            noise_samples: self.noise_samples.try_into().ok()?,
            alarm: self.alarm,
            stalls: self.stalls.try_into().ok()?,
            apart_cpus,
            soak_cpus,
            online,
            online_cpus,
            apart_yield,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_window_and_dose_survives_the_api_server() {
        for thousandths in 0..=1000 {
            let share = f64::from(thousandths) / 1e3;
            let regime = Regime {
                window: Some(Duration::from_millis(1 << (thousandths % 22))),
                is_measured: true,
                dose: Dose { duty: share, soak: share },
                online: OnlineLimit { earned: share, most: Some(share) },
                phase: Phase::Trying,
                since: Duration::from_secs(9),
                setbacks: 2,
            };
            let text = serde_json::to_string(&GuardRegime::from(regime)).unwrap();
            assert_eq!(serde_json::from_str::<GuardRegime>(&text).unwrap().to_policy(), regime);
        }
    }

    #[test]
    fn a_regime_of_the_first_release_opens_and_lends_no_more_than_it_did() {
        let open = |level: &str| {
            let regime = serde_json::json!({
                "level": level, "phase": "Holding", "window": "32.768s", "since": "2026-01-01T00:00:00Z", "setbacks": 1,
            });
            serde_json::from_value::<GuardRegime>(regime).unwrap().to_policy()
        };
        assert_eq!(["Soak", "Apart", "OtherNuma", "Halved"].map(open), [Regime::default(); 4]);
        assert_eq!(["NoOffline", "OnlineFloors"].map(|level| open(level).dose), [Dose::NONE; 2]);
    }

    #[test]
    fn evidence_survives_the_status() {
        let mut evidence =
            Evidence { trials: 7, online_cpus: 0.25, until: Duration::from_secs(5), ..Evidence::default() };
        evidence.covariance[1][3] = -0.5;
        assert_eq!(GuardEvidence::from(&evidence).to_policy(7), Some(evidence));
    }
}
