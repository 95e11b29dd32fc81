use std::collections::{HashMap, HashSet};

use gleaner_crds::{GpuServing, MetricsMapping, Mode, OnlineInference, PlannedGpuServer, Span};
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
        needs_percentiles: gpu.selector.is_some(),
        slo: service.spec.slo.clone(),
        profile: profile.cloned(),
        learned: snapshot.learned_profile(service, node).filter(|_| profile.is_none()).cloned(),
        stock_windows: gpu.stock_windows,
        sweep: pods::sweep(pod),
    })
}

fn metrics_mapping(gpu: &GpuServing) -> MetricsMapping {
    let own = gpu.metrics.clone().unwrap_or_default();
    let Some(preset) = online::preset(gpu.server) else { return own };
    let tokens = preset.tokens;
    MetricsMapping {
        port: online::metrics_port(gpu),
        path: own.path,
        labels: own.labels,
        requests: own.requests.or(Some(preset.requests.into())),
        queue: own.queue.or(Some(preset.queue.into())),
        latency_sum: own.latency_sum.or(Some(preset.latency_sum.into())),
        latency: own.latency.or(Some(preset.latency.into())),
        time_to_first_token: own.time_to_first_token.or(tokens.map(|it| it.time_to_first_token.into())),
        inter_token_latency: own.inter_token_latency.or(tokens.map(|it| it.inter_token_latency.into())),
        prompt_tokens: own.prompt_tokens.or(tokens.map(|it| it.prompt_tokens.into())),
        cached_tokens: own.cached_tokens.or(tokens.and_then(|it| it.cached_tokens.map(Into::into))),
        output_tokens: own.output_tokens.or(tokens.map(|it| it.output_tokens.into())),
        running: own.running.or(tokens.and_then(|it| it.running.map(Into::into))),
        cache_usage: own.cache_usage.or(tokens.and_then(|it| it.cache_usage.map(Into::into))),
        latency_unit: own.latency_unit.or(Some(Span(preset.latency_unit))),
    }
}
