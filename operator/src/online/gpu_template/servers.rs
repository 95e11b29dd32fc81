//! The flags and variables of each stock server.

use gleaner_crds::{GpuServer, GpuServing};
use k8s_openapi::api::core::v1::{ExecAction, LifecycleHandler};

use crate::workload::{
    Template,
    model::{Location, MODEL_VARIABLE},
};

pub(super) fn configure(template: &mut Template, gpu: &GpuServing, model: Option<&Location>, drain_seconds: i64) {
    // A command line that uses the variable has been given the model already.
    let model = model.filter(|_| template.words().all(|word| !word.contains(MODEL_VARIABLE)));
    if template.runs("tritonserver") {
        triton(template, model, drain_seconds);
    }
    match gpu.server {
        GpuServer::Vllm => {
            model.into_iter().for_each(|model| name_vllms_model(template, model));
            finish_vllms_requests(template, gpu);
        }
        GpuServer::Sglang => sglang(template, model),
        GpuServer::TextEmbeddingsInference => {
            if let Some(model @ (Location::Hub { .. } | Location::Folder(_))) = model
                && !template.has_flag("model-id")
            {
                template.default_main_variable("MODEL_ID", model.name());
                model.revision().iter().for_each(|revision| template.default_main_variable("REVISION", revision));
            }
        }
        GpuServer::Triton | GpuServer::TritonVllm | GpuServer::Custom => {}
    }
}

/// Each of the stock servers listens only on IPv4 by default, except for Triton's gRPC.
pub(super) fn listen_on_ipv6(template: &mut Template, gpu: &GpuServing) {
    match gpu.server {
        // Triton's metrics follow its HTTP address.
        _ if template.runs("tritonserver") => template.default_flag("http-address", "ipv6:::"),
        GpuServer::Vllm
            if runs_vllm_serve(template) || runs_vllms_entrypoint(template) || runs_vllms_module(template) =>
        {
            template.default_flag("host", "::");
        }
        GpuServer::Sglang if runs_sglang(template) => template.default_flag("host", "::"),
        GpuServer::TextEmbeddingsInference => template.default_main_variable("HOSTNAME", "::"),
        _ => {}
    }
}

fn triton(template: &mut Template, model: Option<&Location>, drain_seconds: i64) {
    if template.words().all(|word| !word.contains("summary_latencies")) {
        // Without percentiles, the agent can only infer lateness from means.
        template.argument("--metrics-config");
        template.argument("summary_latencies=true");
    }
    template.default_flag("exit-timeout-secs", drain_seconds);
    let repository = match model {
        Some(Location::S3 { path, endpoint: Some(endpoint) }) => format!("s3://{}/{path}", with_port(endpoint)),
        Some(model @ (Location::S3 { .. } | Location::Folder(_))) => model.name(),
        _ => return,
    };
    if !template.has_flag("model-store") {
        template.default_flag("model-repository", repository);
    }
}

/// Adds the scheme's port to an endpoint that has none, since Triton tells an endpoint from a bucket by its port.
fn with_port(endpoint: &str) -> String {
    let endpoint = endpoint.trim_end_matches('/');
    match endpoint.rsplit_once(':') {
        Some(("https", _)) => format!("{endpoint}:443"),
        Some(("http", _)) => format!("{endpoint}:80"),
        _ => endpoint.into(),
    }
}

fn runs_vllm_serve(template: &Template) -> bool {
    template.runs("vllm") && template.words().nth(1) == Some("serve")
}

fn runs_vllms_entrypoint(template: &Template) -> bool {
    let main = template.spec.containers.first();
    main.is_some_and(|main| main.command.is_none() && main.image.as_ref().is_some_and(|it| it.contains("vllm-openai")))
}

fn runs_vllms_module(template: &Template) -> bool {
    template.words().any(|word| word == "vllm.entrypoints.openai.api_server")
}

fn name_vllms_model(template: &mut Template, model: &Location) {
    if matches!(model, Location::Web(_)) || template.has_flag("model") || template.has_flag("config") {
        return;
    }
    let lacks_name_at = |place| template.words().nth(place).is_none_or(|word| word.starts_with('-'));
    if runs_vllm_serve(template) && lacks_name_at(2) {
        template.argument_after("serve", &model.name());
    } else if (runs_vllms_entrypoint(template) && lacks_name_at(0)) || runs_vllms_module(template) {
        // The image's entrypoint was once that module, which takes the model only as a flag.
        template.flag("model", model.name());
    } else {
        return;
    }
    model.revision().iter().for_each(|revision| template.default_flag("revision", revision));
}

/// Delays SIGTERM until vLLM is idle. Its own `--shutdown-timeout` would keep a release before 0.18 from starting.
fn finish_vllms_requests(template: &mut Template, gpu: &GpuServing) {
    let Some(port) = super::metrics_port(gpu) else { return };
    let path = gpu.metrics.as_ref().and_then(|metrics| metrics.path.as_deref()).unwrap_or("/metrics");
    let command = ["python3", "-c", include_str!("wait_until_idle.py"), &port.to_string(), path].map(Into::into);
    let exec = Some(ExecAction { command: Some(command.into()) });
    template
        .main()
        .lifecycle
        .get_or_insert_default()
        .pre_stop
        .get_or_insert(LifecycleHandler { exec, ..Default::default() });
}

fn runs_sglang(template: &Template) -> bool {
    template.runs("sglang") || template.words().any(|word| word == "sglang.launch_server")
}

fn sglang(template: &mut Template, model: Option<&Location>) {
    // Otherwise each probe generates a token, and the GPU is never idle.
    template.default_main_variable("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", false);
    if !runs_sglang(template) {
        return;
    }
    if !template.has_flag("enable-metrics") {
        template.argument("--enable-metrics");
    }
    // SGLang listens only on loopback by default.
    template.default_flag("host", "0.0.0.0");
    if let Some(model @ (Location::Hub { .. } | Location::Folder(_))) = model
        && !["model-path", "model", "config"].into_iter().any(|name| template.has_flag(name))
    {
        template.flag("model-path", model.name());
        model.revision().iter().for_each(|revision| template.default_flag("revision", revision));
    }
}
