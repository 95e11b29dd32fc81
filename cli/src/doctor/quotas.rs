//! ResourceQuotas and LimitRanges, in the namespaces that borrow.

use gleaner_crds::quantity_value;
use kube::ResourceExt;

use super::{Check, Facts, Finding};

const CHECK: Check = Check("Quotas");

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    facts.inference_namespaces().map(|namespace| of_namespace(facts, &namespace).about(namespace)).collect()
}

fn of_namespace(facts: &Facts, namespace: &str) -> Finding {
    let quotas = facts.quotas.iter().filter(|quota| quota.metadata.namespace.as_deref() == Some(namespace));
    let mut limited = Vec::new();
    for (quota, status) in quotas.filter_map(|quota| Some((quota.name_any(), quota.status.as_ref()?))) {
        for (resource, hard) in status.hard.iter().flatten().filter(|(resource, _)| is_needed(resource)) {
            let used = status.used.as_ref().and_then(|used| quantity_value(used.get(resource)?)).unwrap_or(0.0);
            if quantity_value(hard).is_some_and(|hard| used >= hard) {
                let message = format!(
                    "the ResourceQuota {quota} has no {resource} left, so nothing more that needs it can start"
                );
                return CHECK.fail(message, format!("raise it above {}", hard.0));
            }
            limited.push(resource);
        }
    }
    let ranges = facts.limit_ranges.iter().filter(|range| range.metadata.namespace.as_deref() == Some(namespace));
    let items = ranges.flat_map(|range| &range.spec).flat_map(|spec| &spec.limits);
    limited.extend(
        items.flat_map(|it| [&it.default, &it.default_request, &it.min, &it.max]).flatten().flat_map(|it| it.keys()),
    );
    if limited.into_iter().any(|resource| is_compute(resource)) {
        return CHECK.warn(
            "borrowers must request CPU or memory here, so they never use the gaps on training's cores",
            "to lend more, run inference in a namespace with no ResourceQuota or LimitRange on those",
        );
    }
    CHECK.pass("borrowers can be BestEffort")
}

fn is_compute(resource: &str) -> bool {
    matches!(resource.trim_start_matches("requests.").trim_start_matches("limits."), "cpu" | "memory")
}

/// Returns true if the objects of a service or a batch job count against this quota resource.
fn is_needed(resource: &str) -> bool {
    let counted = ["pods", "services", "configmaps", "serviceaccounts", "jobs.batch", "deployments.apps"];
    is_compute(resource)
        || resource.contains("gleaner.dev/")
        || counted.contains(&resource.trim_start_matches("count/"))
}
