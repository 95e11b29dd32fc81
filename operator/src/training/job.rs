//! What a `TrainingJob`'s template runs as.

use std::collections::{BTreeMap, BTreeSet};

use gleaner_crds::{TrainingJob, names};
use gleaner_policy::fleet::placement::training_weights;
use k8s_openapi::api::{
    batch::v1::{Job, JobSpec, PodFailurePolicy, PodFailurePolicyOnPodConditionsPattern, PodFailurePolicyRule},
    core::v1::{
        Node, NodeSelectorRequirement, NodeSelectorTerm, PodTemplateSpec, PreferredSchedulingTerm, Service, ServiceSpec,
    },
};
use kube::ResourceExt;

use crate::{
    cluster::{Snapshot, pods},
    online,
    workload::{Template, jobs::completion_index, kueue, variable},
    writer::child_metadata,
};

const RENDEZVOUS_PORT: u16 = 29500;
const RESTARTS_ANNOTATION: &str = "gleaner.dev/restarts";
/// The scheduler can tell a node's GPU type by the first of these labels that it has.
const GPU_TYPE_LABELS: [&str; 3] =
    [names::NVIDIA_GPU_PRODUCT, "cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"];

pub(super) fn name(job: &TrainingJob) -> String {
    format!("{}-train", job.name_any())
}

pub(super) fn service(job: &TrainingJob) -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: Some([(names::TRAINING_JOB_LABEL.into(), job.name_any())].into()),
        // Workers find each other before any is ready.
        publish_not_ready_addresses: Some(true),
        ..ServiceSpec::default()
    };
    Service { metadata: child_metadata(job, &name(job)), spec: Some(spec), status: None }
}

pub(super) fn restarts_before(job: &Job) -> i32 {
    job.annotations().get(RESTARTS_ANNOTATION).and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// Returns the reason that the Job has failed, or will have once its pods have stopped.
pub(super) fn failure(job: &Job) -> Option<&str> {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let failed =
        conditions.find(|it| ["Failed", "FailureTarget"].contains(&it.type_.as_str()) && it.status == "True")?;
    Some(failed.reason.as_deref().unwrap_or_default())
}

/// Returns a policy that fails the Job on a disruption, so that the Job's reason shows it even after the pod has gone.
fn fail_on_disruption() -> PodFailurePolicy {
    let pattern = PodFailurePolicyOnPodConditionsPattern { type_: "DisruptionTarget".into(), status: "True".into() };
    let on_pod_conditions = Some(vec![pattern]);
    PodFailurePolicy {
        rules: vec![PodFailurePolicyRule { action: "FailJob".into(), on_pod_conditions, on_exit_codes: None }],
    }
}

/// Builds the Job. It fails as soon as one pod does, which stops the rest.
pub(super) fn job(snapshot: &Snapshot, job: &TrainingJob, template: &PodTemplateSpec, restarts: i32) -> Job {
    let name = name(job);
    let workers = job.spec.workers;
    let mut template = Template::from(template);
    template.label(names::TRAINING_JOB_LABEL, job.name_any());
    template.tolerate_gpu_nodes();
    template.decline_sidecar();
    let namespace = job.metadata.namespace.as_deref();
    prefer_gpus_that_inference_needs_least(snapshot, namespace, &mut template);
    template.spec.subdomain = Some(name.clone());
    template.spec.restart_policy = Some("Never".into());
    // torchrun reads each of its flags from a variable that starts with PET_.
    let leader = format!("{name}-0.{name}");
    template.default_variables(&[
        variable("MASTER_ADDR", &leader),
        variable("MASTER_PORT", RENDEZVOUS_PORT),
        variable("PET_MASTER_ADDR", &leader),
        variable("PET_MASTER_PORT", RENDEZVOUS_PORT),
        variable("PET_NNODES", workers),
        completion_index("PET_NODE_RANK"),
    ]);
    // Without this, torchrun starts one rank however many GPUs there are.
    let claims = template.spec.resource_claims.clone().unwrap_or_default();
    template.default_variables_for_each(|container| {
        // How many GPUs a claim gives may not be known until it is allocated, so torchrun counts those itself.
        if snapshot.may_claim_gpus(namespace, &claims, container) {
            return Some(variable("PET_NPROC_PER_NODE", "auto"));
        }
        let gpus = pods::requested_by_container(container, names::NVIDIA_GPU).filter(|gpus| *gpus > 0.0)?;
        Some(variable("PET_NPROC_PER_NODE", gpus))
    });
    let mut metadata = child_metadata(job, &name);
    kueue::enqueue(&mut metadata, job, &template);
    let spec = JobSpec {
        completion_mode: Some("Indexed".into()),
        completions: Some(workers),
        parallelism: Some(workers),
        backoff_limit: Some(0),
        pod_failure_policy: Some(fail_on_disruption()),
        template: template.into(),
        ..JobSpec::default()
    };
    metadata.annotations = Some([(RESTARTS_ANNOTATION.into(), restarts.to_string())].into());
    Job { metadata, spec: Some(spec), status: None }
}

/// Adds node preferences for the GPU types that inference needs least, unless the template has preferences of its own.
fn prefer_gpus_that_inference_needs_least(snapshot: &Snapshot, namespace: Option<&str>, template: &mut Template) {
    let mut types = BTreeMap::<_, Vec<&Node>>::new();
    for node in &snapshot.all.nodes {
        snapshot.gpu_product(node).into_iter().for_each(|product| types.entry(product).or_default().push(node));
    }
    let services = snapshot.all.services.iter().filter(|service| service.spec.gpu.is_some()).map(|service| {
        let targets = gleaner_crds::targets(&service.spec.slo);
        let joules = types.values().map(|nodes| snapshot.gpu_profile(service, nodes[0])?.joules_per_request(&targets));
        (online::gpu_pods(snapshot, service).count().max(1) as u32, joules.collect())
    });
    let weights = training_weights(types.len(), &services.collect::<Vec<_>>());
    if snapshot.gpu_request(namespace, &template.spec).count == 0 || weights.iter().min() == weights.iter().max() {
        return;
    }
    let term = |(nodes, weight): (Vec<&Node>, i32)| {
        let key = GPU_TYPE_LABELS.into_iter().find(|key| nodes[0].labels().contains_key(*key))?;
        let values: BTreeSet<_> = nodes.iter().filter_map(|node| node.labels().get(key).cloned()).collect();
        let rule =
            NodeSelectorRequirement { key: key.into(), operator: "In".into(), values: Some(Vec::from_iter(values)) };
        Some(PreferredSchedulingTerm {
            preference: NodeSelectorTerm { match_expressions: Some(vec![rule]), match_fields: None },
            weight,
        })
    };
    let affinity = template.spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    affinity
        .preferred_during_scheduling_ignored_during_execution
        .get_or_insert_with(|| types.into_values().zip(weights).filter_map(term).collect());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::gpu_tests::CLASSES;

    #[test]
    fn torchrun_starts_a_rank_for_each_of_its_containers_gpus_unless_told_otherwise() {
        let gpus = "resources: {limits: {nvidia.com/gpu: 8}}";
        let snapshot = Snapshot::from_yaml(&format!(
            "{{kind: TrainingJob, metadata: {{name: t}}, spec: {{template: {{spec: {{containers: [
              {{name: a, {gpus}}}, {{name: b}}, {{name: c, {gpus}, env: [{{name: PET_NPROC_PER_NODE, value: '4'}}]}}]}}}}}}}}"
        ));
        let owner = &snapshot.all.training_jobs[0];
        let pod = job(&snapshot, owner, owner.spec.template.as_ref().unwrap(), 0).spec.unwrap().template.spec.unwrap();
        let ranks = pod.containers.into_iter().map(|container| {
            let variables = container.env.into_iter().flatten().filter(|it| it.name == "PET_NPROC_PER_NODE");
            variables.filter_map(|it| it.value).collect::<String>()
        });
        assert_eq!(ranks.collect::<Vec<_>>(), ["8", "", "4"]);
    }

    #[test]
    fn torchrun_counts_the_gpus_of_a_claim_itself() {
        let claims =
            ["gpu", "nic", "missing"].map(|it| format!("{{name: {it}, resourceClaimTemplateName: {it}}}")).join(", ");
        let containers =
            ["gpu", "nic", "missing"].map(|it| format!("{{resources: {{claims: [{{name: {it}}}]}}}}")).join(", ");
        let snapshot = Snapshot::from_yaml(&format!(
            "{CLASSES}\n---\n{{kind: TrainingJob, metadata: {{name: t, namespace: a}},
               spec: {{template: {{spec: {{resourceClaims: [{claims}], containers: [{containers}]}}}}}}}}"
        ));
        let owner = &snapshot.all.training_jobs[0];
        let pod = job(&snapshot, owner, owner.spec.template.as_ref().unwrap(), 0).spec.unwrap().template.spec.unwrap();
        let ranks = pod.containers.iter().map(|container| {
            container.env.iter().flatten().find(|it| it.name == "PET_NPROC_PER_NODE")?.value.as_deref()
        });
        assert_eq!(ranks.collect::<Vec<_>>(), [Some("auto"), None, Some("auto")]);
    }

    /// Kueue reads the queue from a Job's own labels, in `pkg/controller/jobframework/utils.go`.
    #[test]
    fn the_job_names_the_queue_of_its_template_or_its_owner_and_gets_no_sidecar() {
        let made = |own: &str, of_template: &str| {
            let snapshot = Snapshot::from_yaml(&format!(
                "{{kind: TrainingJob, metadata: {{name: t, labels: {{{own}}}}},
                  spec: {{template: {{metadata: {{labels: {{{of_template}}}}}}}}}}}"
            ));
            let owner = &snapshot.all.training_jobs[0];
            job(&snapshot, owner, owner.spec.template.as_ref().unwrap(), 0)
        };
        let queue = |job: Job| kueue::queue(&job).cloned();
        assert_eq!(queue(made("", "")), None);
        assert_eq!(queue(made("kueue.x-k8s.io/queue-name: a", "")).unwrap(), "a");
        assert_eq!(queue(made("kueue.x-k8s.io/queue-name: a", "kueue.x-k8s.io/queue-name: b")).unwrap(), "b");
        let labels = made("", "").spec.unwrap().template.metadata.unwrap().labels.unwrap();
        assert_eq!(labels["sidecar.istio.io/inject"], "false");
    }

    #[test]
    fn a_job_on_gpus_prefers_the_type_that_no_service_can_use() {
        let snapshot = Snapshot::from_yaml(
            "{kind: Node, metadata: {name: a, labels: {nvidia.com/gpu.product: new}}}\n---
             {kind: Node, metadata: {name: b, labels: {nvidia.com/gpu.product: old}}}\n---
             {kind: OnlineInference, metadata: {name: s}, spec: {profile: p, slo: [{target: 1s}], gpu: {server: VLLM}}}\n---
             {kind: ModelProfile, metadata: {name: p}, spec: {gpus: [{product: new, idleWatts: 1,
               points: [{clockMHz: 1, requestsPerSecond: 99, latency: 1ms, watts: 9}]}]}}\n---
             {kind: TrainingJob, metadata: {name: t},
               spec: {template: {spec: {containers: [{name: c, resources: {limits: {nvidia.com/gpu: 8}}}]}}}}",
        );
        let owner = &snapshot.all.training_jobs[0];
        let job = serde_json::json!(job(&snapshot, owner, owner.spec.template.as_ref().unwrap(), 0));
        let terms = &job["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        assert_eq!([&terms[0]["weight"], &terms[1]["weight"]], [1, 100]);
        assert_eq!(terms[1]["preference"]["matchExpressions"][0]["values"][0], "old");
    }
}
