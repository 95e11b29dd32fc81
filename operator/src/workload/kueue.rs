//! Kueue holds a Job by its `suspend` and a pod by a scheduling gate. Both are left to it, since it would undo a change.

use gleaner_crds::names::KUEUE_QUEUE_LABEL;
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{Resource, ResourceExt, api::ObjectMeta};

use super::{Template, jobs::JobState};

const LABELS: [&str; 2] = [KUEUE_QUEUE_LABEL, "kueue.x-k8s.io/priority-class"];

/// Gives a child the queue and the priority that its pod template names, or else its owner. Kueue reads only the
/// labels of the child itself.
pub fn enqueue(metadata: &mut ObjectMeta, owner: &impl Resource, template: &Template) {
    let labels = owner.labels().iter().chain(template.metadata.labels.iter().flatten());
    let chosen = labels.filter(|(key, _)| LABELS.contains(&key.as_str()));
    metadata.labels.get_or_insert_default().extend(chosen.map(|(key, value)| (key.clone(), value.clone())));
}

pub fn queue(object: &impl Resource) -> Option<&String> {
    object.labels().get(KUEUE_QUEUE_LABEL)
}

/// Returns the state of a Job that something else has suspended.
pub fn held_job(job: &Job) -> Option<JobState> {
    job.spec.as_ref()?.suspend.filter(|is_suspended| *is_suspended)?;
    let why = waits_in_queue(job).unwrap_or_else(|| {
        let cause = "Kueue does that to a Job that names no queue if manageJobsWithoutQueueName is set";
        format!("something else has suspended the Job {}. {cause}", job.name_any())
    });
    Some(JobState::Blocked("Queued", why))
}

/// Returns why the pod is kept from the scheduler, if it is.
pub fn held_pod(pod: &Pod) -> Option<String> {
    let gate = &pod.spec.as_ref()?.scheduling_gates.as_ref()?.first()?.name;
    Some(waits_in_queue(pod).unwrap_or_else(|| format!("{} is held by the scheduling gate {gate}", pod.name_any())))
}

fn waits_in_queue(object: &impl Resource) -> Option<String> {
    let advice = "see its Workload, or run gleaner doctor";
    Some(format!("{} waits to be admitted by Kueue's LocalQueue {}; {advice}", object.name_any(), queue(object)?))
}
