//! What a cores agent serves to the operator about each job on its node.

use std::{collections::BTreeMap, time::Duration};

use gleaner_policy::cores::guard::{Load, Observations, Window};
use serde::{Deserialize, Serialize};

use crate::{ProgressSignal, RankStatus, Reclaims};

/// A cores agent serves its [`GuardSamples`] at this path.
pub const GUARD_SAMPLES_PATH: &str = "/v1/guard";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardSamples {
    /// Jobs are keyed by the `TrainingJob`'s UID.
    pub jobs: BTreeMap<String, JobSamples>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JobSamples {
    /// The signal comes with the length of a step, in milliseconds.
    signal: Option<(ProgressSignal, u32)>,
    windows: Vec<WindowSample>,
    pub ranks: Vec<RankStatus>,
    pub reclaims: Reclaims,
}

/// A sample holds the fields of a [`Window`] in order. They have no names, since a thousand nodes each send dozens of
/// samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct WindowSample(u64, [f32; 5], Option<f32>, bool, f32);

impl From<&Observations> for JobSamples {
    fn from(seen: &Observations) -> Self {
        let short = |value: f64| ((value * 1e4).round() / 1e4) as f32;
        let sample = |&Window { start, load, change, is_stalled, apart_yield }: &Window| {
            let load = [load.offline, load.offline_cpus, load.soak, load.online, load.online_cpus].map(short);
            WindowSample(start.as_millis() as u64, load, change.map(short), is_stalled, short(apart_yield))
        };
        Self {
            signal: seen.signal.map(|(signal, step)| (signal.into(), step.as_millis() as u32)),
            windows: seen.windows.iter().map(sample).collect(),
            ..Self::default()
        }
    }
}

impl JobSamples {
    pub fn to_policy(&self) -> Observations {
        let window = |&WindowSample(millis, load, change, is_stalled, apart_yield): &WindowSample| {
            let [offline, offline_cpus, soak, online, online_cpus] = load.map(f64::from);
            Window {
                start: Duration::from_millis(millis),
                load: Load { offline, offline_cpus, soak, online, online_cpus },
                change: change.map(f64::from),
                is_stalled,
                apart_yield: apart_yield.into(),
            }
        };
        Observations {
            signal: self.signal.map(|(signal, millis)| (signal.into(), Duration::from_millis(millis.into()))),
            windows: self.windows.iter().map(window).collect(),
        }
    }
}
