//! A JobSet's label is also on the pods that download its data and launch its ranks, which do not train.

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::ResourceExt;

use crate::cluster::gpus;

const REPLICATED_JOB_LABEL: &str = "jobset.sigs.k8s.io/replicatedjob-name";
/// Kubeflow Trainer gives its helpers these names.
const HELPERS: [&str; 3] = ["dataset-initializer", "model-initializer", "launcher"];

/// Returns true if the pod is a JobSet's helper, and the selector does not choose among replicated jobs itself. A
/// launcher that has GPUs runs ranks too.
pub(super) fn is_left_out(pod: &Pod, selector: &LabelSelector) -> bool {
    let may_have_gpus = || pod.spec.iter().any(|spec| gpus::plugin_resource(spec).is_some() || gpus::has_claims(spec));
    let is_chosen = || {
        selector.match_labels.iter().any(|labels| labels.contains_key(REPLICATED_JOB_LABEL))
            || selector.match_expressions.iter().flatten().any(|rule| rule.key == REPLICATED_JOB_LABEL)
    };
    pod.labels().get(REPLICATED_JOB_LABEL).is_some_and(|name| HELPERS.contains(&name.as_str()))
        && !may_have_gpus()
        && !is_chosen()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::Snapshot, training::selected_pods};

    /// The labels are from JobSet's `api/jobset/v1alpha2/jobset_types.go`, and the names from Kubeflow Trainer's
    /// `pkg/constants/constants.go`.
    #[test]
    fn a_jobsets_helpers_do_not_train_unless_they_have_gpus_or_are_asked_for() {
        let trainers = |more_labels: &str, launcher_gpus: u32| {
            let run = "jobset.sigs.k8s.io/jobset-name: run";
            let pod = |(name, gpus)| {
                format!(
                    "\n---\n{{kind: Pod, metadata: {{name: {name}, namespace: a, labels: {{{run}, {REPLICATED_JOB_LABEL}: {name}}}}},
                      spec: {{nodeName: n, containers: [{{name: c, resources: {{limits: {{nvidia.com/gpu: {gpus}}}}}}}]}}}}"
                )
            };
            let pods = [("dataset-initializer", 0), ("model-initializer", 0), ("launcher", launcher_gpus), ("node", 0)];
            let snapshot = Snapshot::from_yaml(&format!(
                "{{kind: TrainingJob, metadata: {{name: t, namespace: a}},
                  spec: {{selector: {{matchLabels: {{{run}, {more_labels}}}}}}}}}{}",
                pods.map(pod).concat()
            ));
            selected_pods(&snapshot, &snapshot.all.training_jobs[0]).map(ResourceExt::name_any).collect::<Vec<_>>()
        };
        assert_eq!(trainers("", 0), ["node"]);
        assert_eq!(trainers("", 8), ["launcher", "node"]);
        assert_eq!(trainers(&format!("{REPLICATED_JOB_LABEL}: launcher"), 0), ["launcher"]);
    }
}
