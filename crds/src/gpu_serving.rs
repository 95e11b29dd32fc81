//! The GPU side of an `OnlineInference`.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector},
};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(
    validation = Rule::new("has(self.template) != has(self.selector)").message("set exactly one of template and selector"),
    validation = Rule::new("self.minReplicas <= self.maxReplicas").message("must not be above maxReplicas").field_path(".minReplicas"),
    validation = Rule::new("self.server != 'Custom' || (has(self.metrics) && has(self.metrics.port) && has(self.metrics.requests) && has(self.metrics.queue) && has(self.metrics.latencySum))")
        .message("needs port, requests, queue and latencySum when server is Custom").field_path(".metrics")
)]
#[serde(rename_all = "camelCase")]
pub struct GpuServing {
    /// The server that the replicas run, which tells how to read their metrics.
    pub server: GpuServer,
    /// How to read the server's metrics. Each field that is set takes the place of the preset's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<MetricsMapping>,
    /// The replica's pod. Requests go to its port named http, or else its first. It gets one GPU if it asks for none and has no resourceClaims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<PodTemplateSpec>,
    /// Governs the clocks of these existing pods of this namespace, and does nothing else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("(has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions) && size(self.matchExpressions) > 0)")
        .message("must not be empty, which would govern every pod of the namespace"))]
    pub selector: Option<LabelSelector>,
    /// The fewest replicas. A service with no cpu keeps at least one.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1000))]
    pub min_replicas: i32,
    /// The most replicas.
    #[serde(default = "crate::default_max_replicas")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_replicas: i32,
    /// The least memory that a GPU must have. A multiple of 8Gi also accepts a card that is sold with that much, and shows a little less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "crate::scalars::memory_schema")]
    pub memory: Option<Quantity>,
    /// Short windows at the stock clock, against which the saving is measured. Without them it is only modelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stock_windows: Option<StockWindows>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GpuServer {
    Triton,
    #[serde(rename = "VLLM")]
    Vllm,
    #[serde(rename = "TritonVLLM")]
    TritonVllm,
    #[serde(rename = "SGLang")]
    Sglang,
    TextEmbeddingsInference,
    Custom,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MetricsMapping {
    /// The pod's metrics port.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// The path of the metrics page. By default, /metrics.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::URL_PATH))]
    pub path: Option<String>,
    /// Reads only the series with these labels, such as one model's. By default, all are summed. Triton's queue is always that of every model.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// A counter of answered requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub requests: Option<String>,
    /// A gauge of waiting requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub queue: Option<String>,
    /// A counter of the time that requests took, such as a histogram's _sum.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub latency_sum: Option<String>,
    /// A histogram or a summary of that time, with no suffix.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub latency: Option<String>,
    /// A histogram, for a TimeToFirstToken target.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub time_to_first_token: Option<String>,
    /// A histogram, for an InterTokenLatency target.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub inter_token_latency: Option<String>,
    /// A counter of the tokens of prompts.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub prompt_tokens: Option<String>,
    /// A counter of those that a prefix cache spared the prefill.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub cached_tokens: Option<String>,
    /// A counter of generated tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub output_tokens: Option<String>,
    /// A gauge of the requests in the running batch, which must move with every step.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub running: Option<String>,
    /// A gauge of the share of the KV cache that is in use, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub cache_usage: Option<String>,
    /// The unit of all those times. By default, 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_unit: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("duration(self.length) >= duration('5s') && duration(self.length) + duration(self.length) <= duration(self.every)")
    .message("must be at least 5s, and at most half of every").field_path(".length"))]
pub struct StockWindows {
    /// The time from one to the next, such as 1h.
    pub every: Span,
    /// How long each lasts, such as 1m.
    pub length: Span,
}
