//! The runs of well-known training controllers that no `TrainingJob` selects.

use gleaner_crds::{TrainingJob, selects};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Check, Facts, Finding};
use crate::objects::label;

/// Each controller has a label whose value names one run.
const CONTROLLERS: [(&str, &str); 5] = [
    ("JobSet", "jobset.sigs.k8s.io/jobset-name"),
    ("Kubeflow", "training.kubeflow.org/job-name"),
    ("KubeRay", "ray.io/cluster"),
    ("LeaderWorkerSet", "leaderworkerset.sigs.k8s.io/name"),
    ("Volcano", "volcano.sh/job-name"),
];

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let judge = |pod: &Pod| {
        let (controller, key) = CONTROLLERS.into_iter().find(|(_, key)| label(pod, key).is_some())?;
        let namespace = pod.namespace().filter(|namespace| facts.is_judged(namespace))?;
        let adopts = |job: &TrainingJob| {
            job.metadata.namespace == pod.metadata.namespace
                && job.spec.selector.as_ref().is_some_and(|selector| selects(selector, pod.labels()))
        };
        (!facts.training_jobs.iter().any(adopts)).then(|| {
            let fix = format!("if they train, add a rule with groupBy: {key} to GleanerConfig's lenders");
            Check("Runs")
                .warn(format!("no TrainingJob selects its {controller} pods, so they lend nothing"), fix)
                .about(namespace)
        })
    };
    facts.pods.iter().filter_map(judge).collect()
}
