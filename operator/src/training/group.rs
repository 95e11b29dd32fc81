//! Runs a template as a Job, and restarts all of its workers together when one stops, since the others
//! would wait for it for ever.

use gleaner_crds::{TrainingJob, TrainingJobStatus};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Pod, PodTemplateSpec},
};
use kube::ResourceExt;

use super::{job, selected_pods};
use crate::{
    cluster::{Snapshot, pods},
    workload::{
        jobs::{self, JobState},
        kueue,
    },
    writer::{self, Desired, Writer},
};

#[derive(Debug, PartialEq)]
enum Action<'a> {
    Wait,
    Create,
    Delete(&'a Job),
}

/// Creates or restarts the Job as needed, and updates the counts in `status`.
pub(super) async fn reconcile(
    writer: &Writer,
    snapshot: &Snapshot,
    owner: &TrainingJob,
    template: &PodTemplateSpec,
    status: &mut TrainingJobStatus,
) -> writer::Result<JobState> {
    let (progress, step) = decide(snapshot, owner, status);
    if !progress.has_ended() {
        writer.ensure(&Desired::new(job::service(owner))).await?;
    }
    match step {
        Action::Wait => {}
        Action::Create => writer.create(&job::job(snapshot, owner, template, status.restarts)).await?,
        Action::Delete(job) => writer.delete(job).await?,
    }
    Ok(progress)
}

/// Decides the next action. A restart is counted in the status before its Job is deleted, so an operator that dies in
/// between counts it once.
fn decide<'a>(snapshot: &'a Snapshot, owner: &TrainingJob, status: &mut TrainingJobStatus) -> (JobState, Action<'a>) {
    let job = snapshot.job_of(owner, &job::name(owner));
    let restarting = |why: String| JobState::Blocked("Restarting", why);
    match (jobs::progress(None, &status.conditions), jobs::progress(job, &[]), job) {
        (ended, ..) if ended.has_ended() => (ended, Action::Wait),
        (.., None) if selected_pods(snapshot, owner).any(|pod| !snapshot.is_stranded(pod)) => {
            (restarting("the last workers are stopping".into()), Action::Wait)
        }
        (_, absent, None) => (absent, Action::Create),
        (.., Some(job)) if job::restarts_before(job) < status.restarts => {
            (restarting("every worker is being replaced".into()), Action::Delete(job))
        }
        (_, progress, Some(job))
            if progress != JobState::Complete
                && let Some((why, is_own_fault)) = stop(snapshot, job) =>
        {
            if is_own_fault && status.failures >= owner.spec.max_restarts {
                return (JobState::Failed("WorkerFailed", why), Action::Wait);
            }
            status.restarts += 1;
            status.failures += i32::from(is_own_fault);
            (restarting(why), Action::Wait)
        }
        (_, JobState::Running, Some(job)) if let Some(held) = kueue::held_job(job) => (held, Action::Wait),
        (_, progress, _) => (progress, Action::Wait),
    }
}

/// Returns why the group has stopped, and whether that is its own fault. A worker's peers crash when it is taken away,
/// and the Job reports nothing while a pod is stuck on a lost node, so the pods are checked first.
fn stop(snapshot: &Snapshot, job: &Job) -> Option<(String, bool)> {
    let own = || snapshot.pods_of(job).filter(|pod| !pods::has_succeeded(pod));
    let was_rejected = |pod: &Pod| pods::has_finished(pod) && pods::exit(pod).is_none() && !pods::is_terminating(pod);
    if let Some(pod) = own().find(|pod| pods::is_disruption_target(pod) && pods::is_terminating(pod)) {
        return Some((format!("{} was evicted", pod.name_any()), false));
    }
    let reason = job::failure(job)?;
    let is_disrupted = reason == "PodFailurePolicy"
        || own()
            .any(|pod| was_rejected(pod) || pods::is_disruption_target(pod) || snapshot.node_down_for(pod).is_some());
    let why = own().find(|pod| pods::crash(pod).is_some()).and_then(pods::trouble);
    Some((why.unwrap_or_else(|| format!("a worker of {} was stopped", job.name_any())), !is_disrupted))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the reason, the action, and the new counts of restarts and failures. `job` has the Job's restart count
    /// and the reason that it failed.
    fn after(restarts: i32, failures: i32, job: Option<(i32, &str)>) -> (String, &'static str, i32, i32) {
        let job = job.map(|(count, reason)| {
            format!(
                "\n---\n{{kind: Job, status: {{conditions: [{{type: Failed, status: 'True', reason: {reason}}}]}},
                  metadata: {{name: t-train, namespace: a, annotations: {{gleaner.dev/restarts: '{count}'}},
                    ownerReferences: [{{uid: t, controller: true}}]}}}}"
            )
        });
        let owner = "{kind: TrainingJob, metadata: {name: t, namespace: a}, spec: {template: {}, maxRestarts: 1}}";
        let snapshot = Snapshot::from_yaml(&format!("{owner}{}", job.unwrap_or_default()));
        let mut status = TrainingJobStatus { restarts, failures, ..TrainingJobStatus::default() };
        let (progress, step) = decide(&snapshot, &snapshot.all.training_jobs[0], &mut status);
        let step = match step {
            Action::Wait => "wait",
            Action::Create => "create",
            Action::Delete(_) => "delete",
        };
        (progress.updates().remove(0).reason, step, status.restarts, status.failures)
    }

    #[test]
    fn a_crash_is_counted_once_and_restarts_the_group_until_the_limit() {
        assert_eq!(after(0, 0, Some((0, "BackoffLimitExceeded"))), ("Restarting".into(), "wait", 1, 1));
        assert_eq!(after(1, 1, Some((0, "BackoffLimitExceeded"))), ("Restarting".into(), "delete", 1, 1));
        assert_eq!(after(1, 1, None), ("Starting".into(), "create", 1, 1));
        assert_eq!(after(1, 1, Some((1, "BackoffLimitExceeded"))), ("Failed".into(), "wait", 1, 1));
    }

    #[test]
    fn a_disruption_restarts_the_group_and_is_no_failure() {
        assert_eq!(after(7, 1, Some((7, "PodFailurePolicy"))), ("Restarting".into(), "wait", 8, 1));
    }
}
