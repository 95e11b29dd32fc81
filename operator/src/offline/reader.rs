//! The pod in which `gleaner fetch` reads a job's output. It reaches the output as the workers do, so the user needs
//! neither their credentials nor a route to the store. The operator only describes it, in a ConfigMap.

use gleaner_crds::{OfflineInferenceSpec, SCHEDULED_INFERENCE_LABEL, reader};
use k8s_openapi::api::core::v1::{ConfigMap, PodAffinityTerm, WeightedPodAffinityTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use kube::{Resource, ResourceExt};

use crate::{
    cluster::Snapshot,
    workload::{
        Defaults, Template, quota,
        resources::{ResourceRequest, fit},
        server::Purpose,
        variable,
    },
    writer::{Desired, child_metadata},
};

/// Returns the ConfigMap for a job or a schedule, whose workers have its name in `label`.
pub fn config_map<K: Resource<DynamicType = ()>>(
    snapshot: &Snapshot,
    defaults: &Defaults,
    owner: &K,
    spec: &OfflineInferenceSpec,
    label: &str,
) -> Desired<ConfigMap> {
    let mut template = Template::of_program(defaults, reader::CONTAINER, "gleaner-server");
    template.main().args = Some(vec!["export".into(), "--wait".into()]);
    let output = template.reach(Purpose::Output, &spec.output.uri, &spec.output.access);
    template.default_variables(&[variable("GLEANER_OUTPUT", output)]);
    if let Some(own_worker) = &spec.template {
        template.default_variables(&[variable("GLEANER_EXPORT_ALL", true)]);
        template.spec.service_account_name = own_worker.spec.as_ref().and_then(|it| it.service_account_name.clone());
    }
    template.apply_options(&spec.pod);
    // With this label, it would pass for a worker that holds up the schedule's next job.
    template.metadata.labels.get_or_insert_default().remove(SCHEDULED_INFERENCE_LABEL);
    template.use_allotted_group(snapshot, owner);
    let request =
        ResourceRequest { request_millicpus: Some(100), peak_millicpus: 1000, memory_bytes: 512 << 20, pods: 1 };
    template.default_resources(fit(request, &quota::rules(snapshot, owner)));
    template.spec.restart_policy = Some("Never".into());
    // A ReadWriteOnce claim can be mounted only beside the workers that have it.
    let workers = LabelSelector { match_labels: Some([(label.into(), owner.name_any())].into()), ..Default::default() };
    let beside_workers = PodAffinityTerm {
        label_selector: Some(workers),
        topology_key: "kubernetes.io/hostname".into(),
        ..PodAffinityTerm::default()
    };
    let affinity = template.spec.affinity.get_or_insert_default().pod_affinity.get_or_insert_default();
    affinity.preferred_during_scheduling_ignored_during_execution =
        Some(vec![WeightedPodAffinityTerm { pod_affinity_term: beside_workers, weight: 100 }]);

    let pod = serde_json::json!(template.into_pod(ObjectMeta::default()));
    Desired::new(ConfigMap {
        metadata: child_metadata(owner, &reader::config_map_name(&K::kind(&()), &owner.name_any())),
        data: Some([(reader::KEY.into(), pod.to_string())].into()),
        ..ConfigMap::default()
    })
}
