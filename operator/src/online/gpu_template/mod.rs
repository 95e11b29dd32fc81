//! What a GPU template needs in order to start, be measured and stop. A value that the template sets is always kept.

mod servers;
#[cfg(test)]
mod tests;

use gleaner_crds::{DEFAULT_PORT, GpuServing, OnlineInferenceSpec, names};
use k8s_openapi::{
    api::core::v1::{ContainerPort, EmptyDirVolumeSource, HTTPGetAction, PodSpec, Probe},
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::replica::tcp_probe;
use crate::{
    cluster::{gpus, pods},
    workload::{Defaults, Template, port},
};

/// A server that is not ready after this long is restarted. A large model takes tens of minutes to download.
const LONGEST_START_SECONDS: i32 = 3600;
const STARTUP_PERIOD_SECONDS: i32 = 2;
/// A server with no requests left gets this long to exit, which is Kubernetes' default.
const EXIT_SECONDS: i64 = 30;

pub(super) fn build(defaults: &Defaults, spec: &OnlineInferenceSpec) -> Option<Template> {
    let gpu = spec.gpu.as_ref()?;
    let mut template = Template::from(gpu.template.as_ref()?);
    template.apply_options(&spec.pod);
    if gpus::plugin_resource(&template.spec).is_none() && !gpus::has_claims(&template.spec) {
        template.request(names::NVIDIA_GPU, 1);
    }
    declare_ports(&mut template, gpu);
    add_probes(&mut template, gpu);
    if template.spec.host_ipc != Some(true) {
        // A pod's own 64 MiB is too little for tensor parallelism, and for Triton's Python backend.
        let in_memory = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: None };
        template.default_empty_dir("/dev/shm", "gleaner-shm", in_memory);
    }
    let drain_seconds = spec.scaling.drain_for.0.as_secs_f64().ceil() as i64;
    template.spec.termination_grace_period_seconds.get_or_insert(drain_seconds + EXIT_SECONDS);
    let model = spec.model_for_templates().map(|model| template.provide_model(defaults, model));
    if defaults.pod_ip.is_some_and(|address| address.is_ipv6()) {
        servers::listen_on_ipv6(&mut template, gpu);
    }
    servers::configure(&mut template, gpu, model.as_ref(), drain_seconds);
    Some(template)
}

/// Returns the grace of a replica that the operator has drained itself. The pod's own grace includes a drain, and a
/// server that ignores SIGTERM would hold its GPUs for all of it.
pub(super) fn grace_once_drained(gpu: &GpuServing) -> u32 {
    let seconds = own_spec(gpu).and_then(|spec| spec.termination_grace_period_seconds).unwrap_or(EXIT_SECONDS);
    seconds.clamp(0, u32::MAX.into()) as u32
}

/// Returns the port of the server's metrics. Where a preset has them on its request port, they move with it.
pub fn metrics_port(gpu: &GpuServing) -> Option<i32> {
    gpu.metrics.as_ref().and_then(|metrics| metrics.port).or_else(|| {
        let preset = gpu.server.preset()?;
        let moved = own_spec(gpu).and_then(gleaner_crds::request_port);
        Some(moved.filter(|_| preset.metrics_port == preset.request_port).unwrap_or(preset.metrics_port.into()))
    })
}

fn own_spec(gpu: &GpuServing) -> Option<&PodSpec> {
    gpu.template.as_ref()?.spec.as_ref()
}

fn declare_ports(template: &mut Template, gpu: &GpuServing) {
    if let Some(preset) = gpu.server.preset().filter(|_| gleaner_crds::request_port(&template.spec).is_none()) {
        let grpc = preset.grpc_port.map(|number| port("grpc", number.into()));
        template.main().ports = Some([port("http", preset.request_port.into())].into_iter().chain(grpc).collect());
    }
    if let Some(number) = metrics_port(gpu).filter(|number| !pods::declares_port(&template.spec, *number)) {
        // The metrics port must never be the first, since requests would go to it.
        let metrics = ContainerPort { container_port: number, ..ContainerPort::default() };
        template.main().ports.iter_mut().for_each(|ports| ports.push(metrics.clone()));
    }
}

fn add_probes(template: &mut Template, gpu: &GpuServing) {
    let number = gleaner_crds::request_port(&template.spec).unwrap_or(DEFAULT_PORT);
    // A preset with other names for its metrics may stand for another server, which need not have its path.
    let is_stock = gpu.metrics.iter().all(|it| it.requests.is_none()) && !template.has_flag("allow-http");
    let main = template.main();
    let is_named_grpc =
        main.ports.iter().flatten().any(|it| it.container_port == number && it.name.as_deref() == Some("grpc"));
    let over_http =
        gpu.server.preset().filter(|it| is_stock && !is_named_grpc && it.grpc_port.map(i32::from) != Some(number));
    let readiness = main.readiness_probe.get_or_insert_with(|| match over_http {
        Some(preset) => Probe {
            http_get: Some(HTTPGetAction {
                path: Some(preset.ready_path.into()),
                port: IntOrString::Int(number),
                ..HTTPGetAction::default()
            }),
            period_seconds: Some(5),
            timeout_seconds: Some(5),
            ..Probe::default()
        },
        None => tcp_probe(number),
    });
    // This probe holds a liveness probe off while the model loads, and ends a load that hangs.
    let startup = Probe {
        initial_delay_seconds: None,
        success_threshold: None,
        period_seconds: Some(STARTUP_PERIOD_SECONDS),
        failure_threshold: Some(LONGEST_START_SECONDS / STARTUP_PERIOD_SECONDS),
        ..readiness.clone()
    };
    main.startup_probe.get_or_insert(startup);
}
