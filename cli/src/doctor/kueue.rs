//! Kueue admits a workload only if a ClusterQueue covers every resource that it requests. It takes those that name no
//! queue too, where a namespace has a LocalQueue named `default`.

use gleaner_crds::{names, selects, yaml};
use kube::ResourceExt;
use serde_json::Value;

use super::{Check, Facts, Finding};

const CHECK: Check = Check("Kueue");
const FILE: &str = "controller_manager_config.yaml";
const LENT: [&str; 2] = [names::SURPLUS_CORES, names::OFFLINE_SLOTS];
const EXCLUDE: &str =
    "add gleaner.dev/ to resources.excludeResourcePrefixes in Kueue's configuration, and restart Kueue";

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut settings = Value::Null;
    for config in &facts.kueue_configs {
        let parsed = config.data.as_ref().and_then(|data| yaml::from_str::<Value>(data.get(FILE)?).ok());
        let finding = parsed.as_ref().map_or_else(|| CHECK.unknown(format!("cannot read its {FILE}")), of_settings);
        findings.push(finding.about(format!("{}/{}", config.namespace().unwrap_or_default(), config.name_any())));
        settings = parsed.unwrap_or(settings);
    }
    let managed = facts.inference_namespaces().filter(|namespace| is_managed(facts, &settings, namespace));
    findings.extend(managed.filter_map(|it| Some(of_namespace(facts, &settings, &it)?.about(it))));
    findings
}

fn of_settings(settings: &Value) -> Finding {
    if LENT.iter().all(|resource| is_ignored(settings, resource)) {
        return CHECK.pass("it ignores Gleaner's resources");
    }
    CHECK.warn("it will not admit a queued workload that borrows, unless a ClusterQueue covers gleaner.dev/*", EXCLUDE)
}

fn of_namespace(facts: &Facts, settings: &Value, namespace: &str) -> Option<Finding> {
    let mut queues = facts.local_queues.iter().filter(|queue| queue.metadata.namespace.as_deref() == Some(namespace));
    let leave_out = "leave this namespace out of Kueue's managedJobsNamespaceSelector";
    let Some(default) = queues.find(|queue| queue.name_any() == "default") else {
        let message = "it manages workloads that name no queue, and never admits them";
        let fix = format!("{leave_out}, or name a queue with the label {}", names::KUEUE_QUEUE_LABEL);
        return (settings["manageJobsWithoutQueueName"] == true).then(|| CHECK.warn(message, fix));
    };
    let quota = facts.cluster_queues.iter().filter(|it| default.data["spec"]["clusterQueue"] == it.name_any());
    let groups = quota.flat_map(|it| items(&it.data["spec"]["resourceGroups"]));
    let covered: Vec<_> =
        groups.flat_map(|group| items(&group["coveredResources"])).filter_map(Value::as_str).collect();
    Some(if LENT.iter().all(|resource| is_ignored(settings, resource) || covered.contains(resource)) {
        CHECK
            .warn("its LocalQueue default takes routers and replicas, which then use and wait for its quota", leave_out)
    } else {
        CHECK
            .fail("its LocalQueue default takes borrowers, and never admits them", format!("{leave_out}, or {EXCLUDE}"))
    })
}

fn is_managed(facts: &Facts, settings: &Value, namespace: &str) -> bool {
    let selector = serde_json::from_value(settings["managedJobsNamespaceSelector"].clone()).ok();
    selector.zip(facts.namespace(namespace)).is_none_or(|(selector, namespace)| selects(&selector, namespace.labels()))
}

fn is_ignored(settings: &Value, resource: &str) -> bool {
    let mut prefixes = items(&settings["resources"]["excludeResourcePrefixes"]).filter_map(Value::as_str);
    settings["resources"]["quotaCheckStrategy"] == "IgnoreUndeclared" || prefixes.any(|it| resource.starts_with(it))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
