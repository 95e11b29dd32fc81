use std::collections::{HashMap, HashSet};

use gleaner_crds::{GpuServer, GpuServing, MetricsMapping, Mode, OnlineInference, PlannedGpuServer, presets::TRITON};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    cluster::{Snapshot, live, pods},
    online, training,
};

/// Returns each node's GPU servers. A pod that trains, or that two services claim, is left out and keeps its default
/// clocks.
pub(super) fn by_node(snapshot: &Snapshot) -> HashMap<String, Vec<PlannedGpuServer>> {
    let training_pods = live(&snapshot.all.training_jobs).flat_map(|job| training::selected_pods(snapshot, job));
    let mut excluded: HashSet<_> = training_pods.map(ResourceExt::uid).collect();
    let claims: Vec<_> = live(&snapshot.all.services)
        .flat_map(|service| online::gpu_pods(snapshot, service).map(move |pod| (service, pod)))
        .collect();
    let mut claimed = HashSet::new();
    excluded.extend(claims.iter().map(|(_, pod)| pod.uid()).filter(|uid| !claimed.insert(uid.clone())));

    let mut by_node = HashMap::<_, Vec<_>>::new();
    for (service, pod) in claims.into_iter().filter(|(_, pod)| !excluded.contains(&pod.uid())) {
        if let Some((node, server)) = pods::node(pod).zip(planned(snapshot, service, pod)) {
            by_node.entry(node.to_owned()).or_default().push(server);
        }
    }
    by_node
}

fn planned(snapshot: &Snapshot, service: &OnlineInference, pod: &Pod) -> Option<PlannedGpuServer> {
    let node = snapshot.node_of(pod)?;
    let mode = service.spec.mode.min(snapshot.mode_on(node));
    // A server that is loading or draining is left at full speed.
    if mode == Mode::Disabled || !pods::is_ready(pod) {
        return None;
    }
    let gpu = service.spec.gpu.as_ref()?;
    let profile = snapshot.given_profile(service, node);
    let metrics = metrics_mapping(gpu);
    Some(PlannedGpuServer {
        pod: pods::reference(pod),
        service: service.name_any(),
        address: pods::address(pod, metrics.port?)?.into(),
        mode,
        metrics,
        triton_port: triton_port(gpu, pod),
        is_late: online::is_late(service),
        is_capped: snapshot.has_capped_clocks(service),
        needs_percentiles: gpu.selector.is_some(),
        slo: service.spec.slo.clone(),
        profile: profile.cloned(),
        learned: snapshot.learned_profile(service, node).filter(|_| profile.is_none()).cloned(),
        stock_windows: gpu.stock_windows,
        sweep: pods::sweep(pod),
    })
}

fn metrics_mapping(gpu: &GpuServing) -> MetricsMapping {
    let own = MetricsMapping { port: online::metrics_port(gpu), ..gpu.metrics.clone().unwrap_or_default() };
    match gpu.server.preset() {
        Some(preset) => own.or_preset(&preset),
        None => own,
    }
}

/// Returns the port of Triton's HTTP API. An adopted pod's first port may be another, so only its name is believed.
fn triton_port(gpu: &GpuServing, pod: &Pod) -> Option<i32> {
    let of_template = gpu.template.as_ref().and(pod.spec.as_ref()).and_then(gleaner_crds::request_port);
    let port = of_template.or(pods::named_port(pod, "http").map(Into::into)).unwrap_or(TRITON.request_port.into());
    (gpu.server == GpuServer::Triton && pods::owns_port(pod, port)).then_some(port)
}
