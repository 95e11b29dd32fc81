use std::time::Duration;

use gleaner_policy::clocks::profile::{Metric, OperatingPoint, Profile, Target};
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use crate::{Objective, SloMetric, Span};

/// One model's measured speed and power on each kind of device.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "ModelProfile",
    namespaced,
    shortname = "gmp",
    category = "gleaner",
    doc = "One model's measured speed and power on each kind of device.",
    printcolumn(name = "Source", type_ = "string", json_path = ".spec.source"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ModelProfileSpec {
    /// Where the figures came from, for people to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub source: Option<String>,
    /// One entry for each GPU type.
    #[schemars(length(min = 1, max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["product".into()]))]
    pub gpus: Vec<GpuProfile>,
}

impl ModelProfileSpec {
    pub fn of(&self, product: &str) -> Option<&GpuProfile> {
        self.gpus.iter().find(|gpu| gpu.product == product)
    }

    pub fn set(&mut self, profile: GpuProfile) {
        self.gpus.retain(|gpu| gpu.product != profile.product);
        self.gpus.push(profile);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("self.points.all(point, point.watts >= self.idleWatts)")
    .message("must not be above the watts of any point").field_path(".idleWatts"))]
#[serde(rename_all = "camelCase")]
pub struct GpuProfile {
    /// The value of the node label nvidia.com/gpu.product.
    #[schemars(length(min = 1, max = 63))]
    pub product: String,
    /// The GPU's power with the model loaded and no requests.
    #[schemars(range(min = 0))]
    pub idle_watts: f64,
    /// The clocks that were measured. Only an idle GPU is locked at any other.
    #[schemars(length(min = 1, max = 256))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["clockMHz".into()]))]
    pub points: Vec<ProfilePoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProfilePoint {
    /// The graphics clock.
    #[serde(rename = "clockMHz")]
    #[schemars(range(min = 1, max = 10000))]
    pub clock_mhz: i32,
    /// What one replica answers at full load.
    #[x_kube(validation = Rule::new("self > 0.0").message("must be above zero"))]
    pub requests_per_second: f64,
    /// How long a request takes when none is waiting.
    pub latency: Span,
    /// The GPU's power at full load.
    #[x_kube(validation = Rule::new("self > 0.0").message("must be above zero"))]
    pub watts: f64,
    /// Its power with no requests, at this clock. By default, the GPU type's idleWatts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub idle_watts: Option<f64>,
}

impl GpuProfile {
    /// Converts the policy's profile, rounding its measurements to four significant digits.
    pub fn from_policy(product: &str, profile: &Profile) -> Self {
        let round = |value: f64| format!("{value:.3e}").parse().unwrap_or(value);
        let points = profile.points.iter().map(|point| ProfilePoint {
            clock_mhz: point.clock_mhz as i32,
            requests_per_second: round(point.capacity),
            latency: Span(Duration::from_micros(round(point.latency.as_micros().max(1) as f64) as u64)),
            watts: round(point.watts),
            idle_watts: Some(round(point.idle_watts)),
        });
        let product = product.chars().take(63).collect();
        Self { product, idle_watts: round(profile.parked_watts()), points: points.collect() }
    }

    pub fn to_policy(&self) -> Profile {
        let points = self.points.iter().map(|point| OperatingPoint {
            clock_mhz: point.clock_mhz.unsigned_abs(),
            capacity: point.requests_per_second,
            latency: point.latency.0,
            watts: point.watts,
            idle_watts: point.idle_watts.unwrap_or(self.idle_watts).min(point.watts),
        });
        Profile { points: points.collect() }
    }
}

pub fn targets(slo: &[Objective]) -> Vec<Target> {
    let target = |objective: &Objective| {
        let metric = match objective.metric {
            SloMetric::Latency => Metric::Latency,
            SloMetric::TimeToFirstToken => Metric::TimeToFirstToken,
            SloMetric::InterTokenLatency => Metric::InterTokenLatency,
        };
        Target { metric, percentile: objective.percentile, latency: objective.target.0 }
    };
    slo.iter().map(target).collect()
}
