//! Whether each GPU template asks for GPUs in a way that the cluster hands them out.

use gleaner_crds::{OnlineInference, names};

use super::{Check, Facts, Finding, gpus};
use crate::objects::condition;

const CHECK: Check = Check("DRA");

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let needs_claim = has_only_claimed_gpus(facts);
    facts
        .judged_services()
        .filter_map(|it| Some(of_service(facts, it, needs_claim)?.about_object(&it.metadata)))
        .collect()
}

fn of_service(facts: &Facts, service: &OnlineInference, needs_claim: bool) -> Option<Finding> {
    let pod = service.spec.gpu.as_ref()?.template.as_ref()?.spec.as_ref()?;
    let claims = pod.resource_claims.as_deref().unwrap_or_default();
    if claims.is_empty() {
        let fix = "add a claim to gpu.template, or give NVIDIA's DeviceClass extendedResourceName: nvidia.com/gpu";
        return needs_claim.then(|| CHECK.fail("its template has no claim, and every GPU is handed out by DRA", fix));
    }
    let mut limits = pod.containers.iter().flat_map(|it| &it.resources).flat_map(|it| it.limits.iter().flatten());
    if limits.any(|(resource, _)| resource.starts_with("nvidia.com/")) {
        // Its claims are for something else, such as a NIC.
        return None;
    }
    if facts.lacks_dra_api {
        return Some(CHECK.warn(
            "the cluster has no resource.k8s.io/v1, so a service with claims gets one replica, at default clocks",
            "upgrade to Kubernetes 1.34, or ask a device plugin for nvidia.com/gpu",
        ));
    }
    let planned = service.status.as_ref().and_then(|status| condition(&status.conditions, "Planned"));
    if let Some(unknown) = planned.filter(|it| it.reason == "UnknownClaims") {
        let fix =
            "create the claim template and its DeviceClass, or if the claims are not for GPUs, ask for nvidia.com/gpu";
        return Some(CHECK.fail(&unknown.message, fix));
    }
    claims.iter().any(|claim| claim.resource_claim_name.is_some()).then(|| {
        CHECK.warn(
            "its replicas share one ResourceClaim, so any GPUs of that claim are not governed",
            "use resourceClaimTemplateName in place of resourceClaimName",
        )
    })
}

/// Returns true if the cluster has GPUs, and a request for `nvidia.com/gpu` can get none of them.
fn has_only_claimed_gpus(facts: &Facts) -> bool {
    let nodes = Vec::from_iter(facts.nodes.iter().filter(|node| gpus::has_gpus(facts, node)));
    !nodes.is_empty()
        && nodes
            .iter()
            .all(|node| !gpus::has_device_plugin(node) && gpus::planned_type(facts, node).is_some_and(|it| it.dra))
        && facts.device_classes.iter().all(|class| class.data["spec"]["extendedResourceName"] != names::NVIDIA_GPU)
}
