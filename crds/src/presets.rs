//! Where stock inference servers publish their load.

use std::time::Duration;

use crate::{GpuServer, MetricsMapping, Span};

pub struct Preset {
    pub request_port: u16,
    pub grpc_port: Option<u16>,
    pub metrics_port: u16,
    /// This path of the request port answers 200 once the model is loaded.
    pub ready_path: &'static str,
    /// This metric is a counter of answered requests.
    pub requests: &'static str,
    /// This metric is a gauge of waiting requests.
    pub queue: &'static str,
    /// This metric is a counter of the time that requests took, in `latency_unit`.
    pub latency_sum: &'static str,
    pub latency_unit: Duration,
    /// This metric is a histogram or a summary of the time that requests took.
    pub latency: &'static str,
    /// Only a server that generates has figures for tokens.
    pub tokens: Option<TokenMetrics>,
}

#[derive(Clone, Copy)]
pub struct TokenMetrics {
    /// Both times are histograms.
    pub time_to_first_token: &'static str,
    pub inter_token_latency: &'static str,
    /// These three are counters. The cached tokens are those of the prompts that needed no prefill.
    pub prompt_tokens: &'static str,
    pub cached_tokens: Option<&'static str>,
    pub output_tokens: &'static str,
    /// This gauge of the requests in the batch is given only if it moves with every step.
    pub running: Option<&'static str>,
    /// This gauge is the share of the KV cache that is in use.
    pub cache_usage: Option<&'static str>,
}

pub const TRITON: Preset = Preset {
    request_port: 8000,
    grpc_port: Some(8001),
    metrics_port: 8002,
    ready_path: "/v2/health/ready",
    requests: "nv_inference_request_success",
    queue: "nv_inference_pending_request_count",
    latency_sum: "nv_inference_request_duration_us",
    latency_unit: Duration::from_micros(1),
    latency: "nv_inference_request_summary_us",
    tokens: None,
};

const VLLM_TOKENS: TokenMetrics = TokenMetrics {
    time_to_first_token: "vllm:time_to_first_token_seconds",
    inter_token_latency: "vllm:inter_token_latency_seconds",
    prompt_tokens: "vllm:prompt_tokens_total",
    cached_tokens: Some("vllm:prompt_tokens_cached_total"),
    output_tokens: "vllm:generation_tokens_total",
    running: Some("vllm:num_requests_running"),
    cache_usage: Some("vllm:kv_cache_usage_perc"),
};

pub const VLLM: Preset = Preset {
    request_port: 8000,
    grpc_port: None,
    metrics_port: 8000,
    ready_path: "/health",
    requests: "vllm:request_success_total",
    queue: "vllm:num_requests_waiting",
    latency_sum: "vllm:e2e_request_latency_seconds_sum",
    latency_unit: Duration::from_secs(1),
    latency: "vllm:e2e_request_latency_seconds",
    tokens: Some(VLLM_TOKENS),
};

/// Triton's own series time only the hand-off to its vLLM backend, so the backend's are read. Not every release of the
/// backend has vLLM's gauges.
pub const TRITON_VLLM: Preset = Preset {
    requests: "vllm:e2e_request_latency_seconds_count",
    latency_sum: VLLM.latency_sum,
    latency_unit: VLLM.latency_unit,
    latency: VLLM.latency,
    tokens: Some(TokenMetrics { running: None, ..VLLM_TOKENS }),
    ..TRITON
};

pub const SGLANG: Preset = Preset {
    request_port: 30000,
    grpc_port: None,
    metrics_port: 30000,
    ready_path: "/health",
    requests: "sglang:num_requests_total",
    queue: "sglang:num_queue_reqs",
    latency_sum: "sglang:e2e_request_latency_seconds_sum",
    latency_unit: Duration::from_secs(1),
    latency: "sglang:e2e_request_latency_seconds",
    tokens: Some(TokenMetrics {
        time_to_first_token: "sglang:time_to_first_token_seconds",
        inter_token_latency: "sglang:inter_token_latency_seconds",
        prompt_tokens: "sglang:prompt_tokens_total",
        cached_tokens: Some("sglang:cached_tokens_total"),
        output_tokens: "sglang:generation_tokens_total",
        running: None,
        cache_usage: Some("sglang:token_usage"),
    }),
};

pub const TEXT_EMBEDDINGS_INFERENCE: Preset = Preset {
    request_port: 80,
    grpc_port: None,
    metrics_port: 80,
    ready_path: "/health",
    requests: "te_request_duration_count",
    queue: "te_queue_size",
    latency_sum: "te_request_duration_sum",
    latency_unit: Duration::from_secs(1),
    latency: "te_request_duration",
    tokens: None,
};

impl GpuServer {
    pub fn preset(self) -> Option<Preset> {
        match self {
            Self::Triton => Some(TRITON),
            Self::Vllm => Some(VLLM),
            Self::TritonVllm => Some(TRITON_VLLM),
            Self::Sglang => Some(SGLANG),
            Self::TextEmbeddingsInference => Some(TEXT_EMBEDDINGS_INFERENCE),
            Self::Custom => None,
        }
    }
}

impl MetricsMapping {
    /// Takes each name that is not set from the preset.
    pub fn or_preset(self, preset: &Preset) -> Self {
        let tokens = preset.tokens;
        Self {
            requests: self.requests.or(Some(preset.requests.into())),
            queue: self.queue.or(Some(preset.queue.into())),
            latency_sum: self.latency_sum.or(Some(preset.latency_sum.into())),
            latency: self.latency.or(Some(preset.latency.into())),
            time_to_first_token: self.time_to_first_token.or(tokens.map(|it| it.time_to_first_token.into())),
            inter_token_latency: self.inter_token_latency.or(tokens.map(|it| it.inter_token_latency.into())),
            prompt_tokens: self.prompt_tokens.or(tokens.map(|it| it.prompt_tokens.into())),
            cached_tokens: self.cached_tokens.or(tokens.and_then(|it| it.cached_tokens.map(Into::into))),
            output_tokens: self.output_tokens.or(tokens.map(|it| it.output_tokens.into())),
            running: self.running.or(tokens.and_then(|it| it.running.map(Into::into))),
            cache_usage: self.cache_usage.or(tokens.and_then(|it| it.cache_usage.map(Into::into))),
            latency_unit: self.latency_unit.or(Some(Span(preset.latency_unit))),
            ..self
        }
    }

    /// Returns the name of every metric that is read.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let of_requests = [&self.requests, &self.queue, &self.latency_sum, &self.latency];
        let of_times = [&self.time_to_first_token, &self.inter_token_latency];
        let of_tokens =
            [&self.prompt_tokens, &self.cached_tokens, &self.output_tokens, &self.running, &self.cache_usage];
        of_requests.into_iter().chain(of_times).chain(of_tokens).flatten().map(String::as_str)
    }
}

/// Returns a metric's name and those that other releases and exporters give it, the likeliest first.
pub fn spellings(metric: &str) -> Vec<String> {
    let former = metric.replace("inter_token_latency", "time_per_output_token").replace("kv_cache", "gpu_cache");
    let names = [metric.to_owned(), former];
    let names = names.into_iter().flat_map(|name| [name.clone(), name.replace(':', "_")]);
    let with_and_without_total = |name: String| {
        let other = name.strip_suffix("_total").map_or_else(|| format!("{name}_total"), Into::into);
        [name, other]
    };
    names.flat_map(with_and_without_total).collect()
}
