//! What a service's status says of its GPUs' clocks.

use gleaner_crds::{ConditionUpdate, Mode, OnlineInference, names};
use k8s_openapi::api::{
    autoscaling::v2::{HorizontalPodAutoscaler, MetricSpec},
    core::v1::Pod,
};
use kube::ResourceExt;

use super::Context;
use crate::cluster::{beside, pods};

const LATE: &str = "Late";
/// DCGM, Triton and the clouds use these words in the names of their metrics for GPU utilisation.
const UTILISATION_NAMES: [&str; 5] = ["gpu_util", "gr_engine_active", "sm_active", "duty_cycle", "gpu_usage"];

pub(super) fn governed(context: &Context, on_gpus: &[&Pod]) -> ConditionUpdate {
    let Context { snapshot, service, .. } = *context;
    let not = |reason: &str, message: &str| ConditionUpdate::new("ClocksGoverned", false, reason, message);
    if context.mode() == Mode::Disabled {
        return not("Disabled", "the mode is Disabled, here or in GleanerConfig");
    }
    let of_pod = |pod: &&Pod| {
        let port = service.spec.gpu.as_ref().and_then(super::metrics_port);
        if let Some(port) = port.filter(|port| !pods::owns_port(pod, *port)) {
            return not(
                "PortNotDeclared",
                &format!("{} is on the host's network, and must declare port {port}", pod.name_any()),
            );
        }
        // An agent's last report outlives it, so its pod must be ready too.
        let mut neighbours = snapshot.node_of(pod).into_iter().flat_map(|node| snapshot.pods_for(node));
        let has_agent = neighbours.any(|it| snapshot.is_agent(it, names::GPUS_AGENT) && pods::is_ready(it));
        let Some(report) = snapshot.gpus_beside(pod).filter(|_| has_agent) else {
            return not("NoAgent", &format!("no GPUs agent reports from {}", pods::node(pod).unwrap_or_default()));
        };
        if let Some(fault) = report.conditions.iter().find(|condition| condition.status == "False") {
            return not(&fault.reason, &fault.message);
        }
        let devices =
            report.devices.iter().filter(|gpu| gpu.pod.as_ref().map(|held| &held.uid) == pod.metadata.uid.as_ref());
        match devices.min_by_key(|gpu| gpu.reason == "Governed") {
            Some(gpu) => ConditionUpdate::new("ClocksGoverned", gpu.reason == "Governed", &gpu.reason, &gpu.message),
            None => not(
                "Pending",
                &format!("the agent has no whole GPU of {} that only this service claims", pod.name_any()),
            ),
        }
    };
    let updates = on_gpus.iter().filter(|pod| pods::is_ready(pod)).map(of_pod);
    updates.min_by_key(|condition| condition.holds).unwrap_or_else(|| not("NoReplica", "no GPU replica is ready"))
}

pub(super) fn late() -> ConditionUpdate {
    let message =
        "the routers see a target missed, so the clocks are left alone; if that is not enough, a replica is added";
    ConditionUpdate::new(LATE, true, "TargetMissed", message)
}

/// Returns true while the service's status has the condition by which its agents are told to release its clocks.
pub fn is_late(service: &OnlineInference) -> bool {
    service.status.iter().flat_map(|status| &status.conditions).any(|condition| condition.type_ == LATE)
}

pub(super) fn autoscaler_conflict(context: &Context, on_gpus: &[&Pod]) -> Option<ConditionUpdate> {
    let utilisation = |autoscaler: &HorizontalPodAutoscaler| {
        let spec = autoscaler
            .spec
            .as_ref()
            .filter(|spec| on_gpus.iter().any(|pod| is_run_by(pod, &spec.scale_target_ref.name)))?;
        let mut names = spec.metrics.iter().flatten().filter_map(metric_name);
        let is_utilisation =
            |name: &&str| UTILISATION_NAMES.iter().any(|part| name.to_lowercase().replace('-', "_").contains(part));
        names.find(is_utilisation).map(|metric| format!("{} scales on {metric}", autoscaler.name_any()))
    };
    let what = beside(&context.snapshot.all.autoscalers, context.service).filter_map(utilisation).min()?;
    let message =
        format!("the autoscaler {what}, which lower clocks raise; scale on the queue or the request rate instead");
    Some(ConditionUpdate::new("AutoscalerConflict", true, "ScalesOnGpuUtilisation", message))
}

/// Returns true if this workload owns the pod. A Deployment's ReplicaSet is named after the Deployment and the hash
/// that its pods carry.
fn is_run_by(pod: &Pod, workload: &str) -> bool {
    let replica_set = pod.labels().get("pod-template-hash").map(|hash| format!("{workload}-{hash}"));
    pod.owner_references().iter().any(|owner| owner.name == workload || Some(&owner.name) == replica_set.as_ref())
}

fn metric_name(spec: &MetricSpec) -> Option<&str> {
    let pods = spec.pods.as_ref().map(|it| &it.metric);
    let object = spec.object.as_ref().map(|it| &it.metric);
    pods.or(object).or(spec.external.as_ref().map(|it| &it.metric)).map(|metric| metric.name.as_str())
}
