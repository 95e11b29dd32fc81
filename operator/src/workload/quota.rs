//! Reads a namespace's ResourceQuotas and LimitRanges.

use k8s_openapi::api::core::v1::LimitRangeItem;
use kube::Resource;

use crate::{
    cluster::{Snapshot, beside, pods::amount},
    workload::resources::{Bounds, Rules},
};

const COMPUTE: [&str; 6] = ["cpu", "memory", "requests.cpu", "requests.memory", "limits.cpu", "limits.memory"];

/// Returns the rules of the namespace that this object is in.
pub fn rules(snapshot: &Snapshot, object: &impl Resource) -> Rules {
    let quotas: Vec<_> = beside(&snapshot.all.quotas, object).collect();
    let ranges = beside(&snapshot.all.limit_ranges, object);
    let items = ranges.flat_map(|range| &range.spec).flat_map(|spec| &spec.limits);
    let items: Vec<_> = items.filter(|item| matches!(item.type_.as_str(), "Container" | "Pod")).collect();

    let has_quota =
        |resource: &str| quotas.iter().flat_map(|quota| &quota.spec).any(|spec| amount(&spec.hard, resource).is_some());
    let limits = |item: &LimitRangeItem, resource| {
        [&item.default, &item.max, &item.max_limit_request_ratio].iter().any(|list| amount(list, resource).is_some())
    };
    let requests = |item: &LimitRangeItem, resource| {
        [&item.default_request, &item.min].iter().any(|list| amount(list, resource).is_some())
    };
    let has_range = |resource| items.iter().any(|item| limits(item, resource) || requests(item, resource));
    let spare = quotas.iter().flat_map(|quota| &quota.status).filter_map(|status| {
        Some(((amount(&status.hard, "limits.cpu")? - amount(&status.used, "limits.cpu").unwrap_or(0.0)) * 1e3) as u64)
    });
    Rules {
        forbid_best_effort: COMPUTE.into_iter().any(has_quota) || has_range("cpu") || has_range("memory"),
        need_cpu_limit: has_quota("limits.cpu") || items.iter().any(|item| limits(item, "cpu")),
        millicpus: bounds(&items, "cpu", 1e3),
        memory_bytes: bounds(&items, "memory", 1.0),
        spare_limit_millicpus: spare.min(),
    }
}

fn bounds(items: &[&LimitRangeItem], resource: &str, scale: f64) -> Bounds {
    let scaled = |value: f64| (value * scale).round() as u64;
    Bounds {
        min: items.iter().filter_map(|item| amount(&item.min, resource)).map(scaled).max(),
        max: items.iter().filter_map(|item| amount(&item.max, resource)).map(scaled).min(),
        max_ratio: items.iter().filter_map(|item| amount(&item.max_limit_request_ratio, resource)).reduce(f64::min),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules_of(document: &str) -> Rules {
        let snapshot =
            Snapshot::from_yaml(&format!("{{kind: Pod, metadata: {{name: p, namespace: a}}}}\n---\n{document}"));
        rules(&snapshot, snapshot.all.pods[0].as_ref())
    }

    #[test]
    fn only_rules_on_compute_in_the_same_namespace_count() {
        for harmless in [
            "{kind: ResourceQuota, metadata: {name: q, namespace: a}, spec: {hard: {pods: 10}}}",
            "{kind: ResourceQuota, metadata: {name: q, namespace: b}, spec: {hard: {cpu: 10}}}",
            "{kind: LimitRange, metadata: {name: r, namespace: a}, spec: {limits: [{type: PersistentVolumeClaim, max: {storage: 1Gi}}]}}",
        ] {
            assert_eq!(rules_of(harmless), Rules::default());
        }
    }

    #[test]
    fn a_default_limit_and_a_quota_are_both_seen() {
        let rules = rules_of(
            "{kind: LimitRange, metadata: {name: r, namespace: a}, spec: {limits: [{type: Container, default: {cpu: 500m}, min: {cpu: 50m}}]}}
---
{kind: ResourceQuota, metadata: {name: q, namespace: a}, status: {hard: {limits.cpu: 8}, used: {limits.cpu: 2500m}}}",
        );
        assert!(rules.forbid_best_effort && rules.need_cpu_limit);
        assert_eq!((rules.millicpus.min, rules.spare_limit_millicpus), (Some(50), Some(5500)));
    }
}
