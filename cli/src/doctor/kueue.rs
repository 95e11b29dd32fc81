//! Kueue admits a workload only if a ClusterQueue covers every resource that it requests.

use gleaner_crds::{names, yaml};
use kube::ResourceExt;
use serde_json::Value;

use super::{Check, Facts, Finding};

const CHECK: Check = Check("Kueue");
const FILE: &str = "controller_manager_config.yaml";

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let judge = |config: &k8s_openapi::api::core::v1::ConfigMap| {
        let settings = config.data.as_ref().and_then(|data| yaml::from_str::<Value>(data.get(FILE)?).ok());
        let finding = settings.map_or_else(|| CHECK.unknown(format!("cannot read its {FILE}")), |it| of_settings(&it));
        finding.about(format!("{}/{}", config.namespace().unwrap_or_default(), config.name_any()))
    };
    facts.kueue_configs.iter().map(judge).collect()
}

fn of_settings(settings: &Value) -> Finding {
    let prefixes =
        || settings["resources"]["excludeResourcePrefixes"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_excluded = |resource: &&str| prefixes().any(|prefix| resource.starts_with(prefix));
    let fix = "add gleaner.dev/ to resources.excludeResourcePrefixes there, and restart Kueue";
    match settings["manageJobsWithoutQueueName"].as_bool() {
        Some(true) => CHECK.warn(
            "it manages jobs that name no queue, so it suspends offline jobs in the namespaces that it selects",
            format!("leave those out of its managedJobsNamespaceSelector; for your own queued borrowers, {fix}"),
        ),
        _ if [names::SURPLUS_CORES, names::OFFLINE_SLOTS].iter().all(is_excluded) => {
            CHECK.pass("it ignores Gleaner's resources")
        }
        _ => CHECK
            .warn("it will not admit a queued workload that borrows, unless a ClusterQueue covers gleaner.dev/*", fix),
    }
}
