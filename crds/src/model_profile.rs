use std::time::Duration;

use gleaner_policy::clocks::profile::{BatchProfile, Metric, OperatingPoint, Profile, Target};
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use crate::{GpuServing, Objective, OnlineInference, SloMetric, Span, TokenProfile};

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
#[x_kube(
    validation = Rule::new("!has(self.points) || self.points.all(point, point.watts >= self.idleWatts)")
        .message("must not be above the watts of any point").field_path(".idleWatts"),
    validation = Rule::new("(has(self.points) && size(self.points) > 0) != has(self.tokens)").message("set exactly one of points and tokens")
)]
#[serde(rename_all = "camelCase")]
pub struct GpuProfile {
    /// The value of the node label nvidia.com/gpu.product, or else of its NodePlan's spec.gpuType.product.
    #[schemars(length(min = 1, max = 63))]
    pub product: String,
    /// The GPU's power with the model loaded and no requests.
    #[schemars(range(min = 0))]
    pub idle_watts: f64,
    /// For a batch server, the clocks that were measured. Only an idle GPU is locked at any other.
    #[serde(default)]
    #[schemars(length(max = 256))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["clockMHz".into()]))]
    pub points: Vec<ProfilePoint>,
    /// For an LLM server, its steps and the lengths of its requests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokenProfile>,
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

/// Rounds a measurement to four significant digits.
pub(crate) fn round(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

pub(crate) fn round_seconds(seconds: f64) -> Span {
    Span(Duration::from_micros(round(seconds * 1e6).round().max(1.0) as u64))
}

impl GpuProfile {
    pub fn from_policy(product: &str, profile: &Profile) -> Self {
        let point = |point: &OperatingPoint| ProfilePoint {
            clock_mhz: point.clock_mhz as i32,
            requests_per_second: round(point.capacity),
            latency: round_seconds(point.latency.as_secs_f64()),
            watts: round(point.watts),
            idle_watts: Some(round(point.idle_watts)),
        };
        let (points, tokens) = match profile {
            Profile::Batch(batch) => (batch.points.iter().map(point).collect(), None),
            Profile::Llm(llm) => (Vec::new(), Some(TokenProfile::from_policy(llm))),
        };
        Self { product: product.chars().take(63).collect(), idle_watts: round(profile.parked_watts()), points, tokens }
    }

    /// Returns false for a profile of tokens if the service's server times none, as after a change of `gpu.server`.
    pub fn suits(&self, service: &OnlineInference) -> bool {
        let times_tokens = |gpu: &GpuServing| {
            gpu.server.preset().is_some_and(|preset| preset.tokens.is_some())
                || gpu.metrics.iter().any(|it| it.time_to_first_token.is_some() || it.inter_token_latency.is_some())
        };
        self.tokens.is_none() || service.spec.gpu.iter().any(times_tokens)
    }

    pub fn to_policy(&self) -> Profile {
        if let Some(tokens) = &self.tokens {
            return Profile::Llm(tokens.to_policy(self.idle_watts));
        }
        let points = self.points.iter().map(|point| OperatingPoint {
            clock_mhz: point.clock_mhz.unsigned_abs(),
            capacity: point.requests_per_second,
            latency: point.latency.0,
            watts: point.watts,
            idle_watts: point.idle_watts.unwrap_or(self.idle_watts).min(point.watts),
        });
        Profile::Batch(BatchProfile { points: points.collect() })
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
