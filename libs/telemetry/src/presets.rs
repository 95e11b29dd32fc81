//! Where stock inference servers publish their load.

use std::time::Duration;

pub struct Preset {
    pub request_port: u16,
    pub grpc_port: Option<u16>,
    pub metrics_port: u16,
    /// This metric is a counter of answered requests.
    pub requests: &'static str,
    /// This metric is a gauge of waiting requests.
    pub queue: &'static str,
    /// This metric is a counter of the time that requests took, in `latency_unit`.
    pub latency_sum: &'static str,
    pub latency_unit: Duration,
    /// This metric is a histogram or a summary of the time that requests took.
    pub latency: &'static str,
    /// Both per-token metrics are histograms.
    pub time_to_first_token: Option<&'static str>,
    pub inter_token_latency: Option<&'static str>,
}

pub const TRITON: Preset = Preset {
    request_port: 8000,
    grpc_port: Some(8001),
    metrics_port: 8002,
    requests: "nv_inference_request_success",
    queue: "nv_inference_pending_request_count",
    latency_sum: "nv_inference_request_duration_us",
    latency_unit: Duration::from_micros(1),
    latency: "nv_inference_request_summary_us",
    time_to_first_token: None,
    inter_token_latency: None,
};

pub const VLLM: Preset = Preset {
    request_port: 8000,
    grpc_port: None,
    metrics_port: 8000,
    requests: "vllm:request_success_total",
    queue: "vllm:num_requests_waiting",
    latency_sum: "vllm:e2e_request_latency_seconds_sum",
    latency_unit: Duration::from_secs(1),
    latency: "vllm:e2e_request_latency_seconds",
    time_to_first_token: Some("vllm:time_to_first_token_seconds"),
    inter_token_latency: Some("vllm:inter_token_latency_seconds"),
};

/// Returns a metric's name and those that other releases and exporters give it, the likeliest first.
pub fn spellings(metric: &str) -> Vec<String> {
    let names = [metric.to_owned(), metric.replace("inter_token_latency", "time_per_output_token")];
    let names = names.into_iter().flat_map(|name| [name.clone(), name.replace(':', "_")]);
    let with_and_without_total = |name: String| {
        let other = name.strip_suffix("_total").map_or_else(|| format!("{name}_total"), Into::into);
        [name, other]
    };
    names.flat_map(with_and_without_total).collect()
}
