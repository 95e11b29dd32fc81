//! `TrainingJob`: which pods lend, the Job that a template runs as, and the status.

mod events;
mod group;
pub mod guard;
mod helpers;
mod job;
mod lenders;
mod overlaps;
mod ranks;

use std::collections::HashMap;

use gleaner_crds::{ConditionUpdate, GuardSamples, Mode, TrainingJob, TrainingJobStatus, conditions, names};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::{Resource, ResourceExt, core::Selector};

use self::{guard::Checkpoint, overlaps::Overlaps};
use crate::{
    cluster::{Snapshot, live_shared, pods},
    pass::Pass,
    polls::Answers,
    workload::jobs::JobState,
    writer::{self, Writer},
};

/// The memory holds the guards' checkpoints, by their jobs' UIDs.
#[derive(Default)]
pub struct Memory(HashMap<String, Checkpoint>);

pub async fn reconcile(pass: &mut Pass<'_>, samples: Option<&Answers<GuardSamples>>, memory: &mut Memory) {
    lenders::reconcile(pass).await;
    let snapshot = pass.snapshot.clone();
    let overlaps = Overlaps::find(&snapshot);
    let samples = samples.map(Answers::by_job);
    let Memory(mut checkpoints) = std::mem::take(memory);
    for job in live_shared(&snapshot.all.training_jobs) {
        let uid = job.metadata.uid.as_deref().unwrap_or_default();
        let mut checkpoint = checkpoints.remove(uid);
        let mut status = job.status.clone().unwrap_or_default();
        // Until the agents have been polled, what is known of the job stands.
        if let Some(samples) = &samples {
            let nodes = samples.get(uid).map_or(&[][..], Vec::as_slice);
            let observations: Vec<_> = nodes.iter().map(|node| node.to_policy()).collect();
            (status.guard, checkpoint) = guard::update(&snapshot, job, checkpoint, &observations);
            ranks::update(&snapshot, &mut status, nodes);
        }
        memory.0.extend(checkpoint.map(|checkpoint| (uid.to_owned(), checkpoint)));
        let overlap = overlaps.condition(job);
        pass.start("reconcile", job.clone(), async |writer, snapshot, job| {
            reconcile_one(writer, snapshot, job, status, overlap).await
        })
        .await;
    }
}

/// Returns the job's unfinished pods that are on a node, and are neither borrowers nor a JobSet's helpers.
pub fn selected_pods<'a>(snapshot: &'a Snapshot, job: &TrainingJob) -> impl Iterator<Item = &'a Pod> + use<'a> {
    let selector = selector(job);
    snapshot
        .pods_selected(job, &selector)
        .into_iter()
        .filter(move |pod| pods::is_placed(pod) && !pods::is_borrower(pod) && !helpers::is_left_out(pod, &selector))
}

pub fn is_willing_to_lend(pod: &Pod) -> bool {
    pod.annotations().get(names::LEND_ANNOTATION).is_none_or(|lend| lend != "false")
}

pub fn is_warming_up(snapshot: &Snapshot, job: &TrainingJob, pod: &Pod) -> bool {
    pods::running_since(pod).is_none_or(|since| snapshot.age(since) < job.spec.warmup.0)
}

fn selector(job: &TrainingJob) -> LabelSelector {
    job.spec.selector.clone().unwrap_or_else(|| LabelSelector {
        match_labels: Some([(names::TRAINING_JOB_LABEL.into(), job.name_any())].into()),
        match_expressions: None,
    })
}

async fn reconcile_one(
    writer: &Writer,
    snapshot: &Snapshot,
    job: &TrainingJob,
    mut status: TrainingJobStatus,
    overlap: Option<ConditionUpdate>,
) -> writer::Result {
    let mut updates = vec![lending(snapshot, job), guard::condition(snapshot, job, status.guard.as_ref())];
    let mut outcome = Ok(());
    if let Some(template) = &job.spec.template {
        let progress = group::reconcile(writer, snapshot, job, template, &mut status).await.unwrap_or_else(|error| {
            let blocked = JobState::Blocked("CannotCreate", error.to_string());
            outcome = Err(error);
            blocked
        });
        updates.extend(progress.updates());
    }
    updates.extend(overlap);
    status.observed_generation = job.metadata.generation.unwrap_or(0);
    status.mode = Some(job.spec.mode.min(snapshot.config.mode));
    status.pods = selected_pods(snapshot, job).count() as i32;
    status.conditions = conditions(updates, &status.conditions, status.observed_generation, snapshot.now);
    writer.write_status(job, job.status.as_ref(), &status).await?;
    for event in events::between(job.status.as_ref().unwrap_or(&Default::default()), &status) {
        writer.announce(&job.object_ref(&()), event.is_warning, event.reason, event.message).await;
    }
    outcome
}

fn lending(snapshot: &Snapshot, job: &TrainingJob) -> ConditionUpdate {
    let not = |reason, message: &str| ConditionUpdate::new("Lending", false, reason, message);
    let lending: Vec<_> = selected_pods(snapshot, job).filter(|pod| is_willing_to_lend(pod)).collect();
    let warm: Vec<_> = lending.iter().filter(|pod| !is_warming_up(snapshot, job, pod)).collect();
    let reports = warm.iter().filter_map(|pod| snapshot.plan(pods::node(pod)?)?.cores_status()?.conditions.first());
    let best_report = reports.max_by_key(|report| report.status == "True");
    match (Selector::try_from(selector(job)), job.spec.mode.min(snapshot.config.mode), best_report) {
        (Err(error), ..) => not("InvalidSelector", &error.to_string()),
        (_, Mode::Disabled, _) => not("Disabled", "the mode is Disabled, here or in GleanerConfig"),
        _ if selected_pods(snapshot, job).next().is_none() => not("NoPods", "no pod of this job is on a node"),
        _ if lending.is_empty() => {
            not("NoPods", &format!("every pod of this job has the annotation {}: \"false\"", names::LEND_ANNOTATION))
        }
        _ if lending.iter().all(|pod| snapshot.node_of(pod).is_some_and(|it| !snapshot.is_selected(it))) => {
            not("Disabled", "this job's nodes are outside GleanerConfig's nodeSelector")
        }
        _ if warm.is_empty() => not("WarmingUp", &format!("no pod has run for {}", job.spec.warmup)),
        (_, Mode::Observe, _) => not("Observing", "each NodePlan shows what would be lent"),
        (.., None) => not("NoAgent", "no cores agent reports from this job's nodes"),
        (.., Some(report)) => ConditionUpdate::new("Lending", report.status == "True", &report.reason, &report.message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_whose_pods_all_decline_to_lend_is_told_so() {
        let snapshot = Snapshot::from_yaml(
            "{kind: TrainingJob, metadata: {name: t, namespace: a}, spec: {selector: {matchLabels: {app: train}}}}\n---
             {kind: Pod, spec: {nodeName: n},
               metadata: {name: p, namespace: a, labels: {app: train}, annotations: {gleaner.dev/lend: 'false'}}}",
        );
        let condition = lending(&snapshot, &snapshot.all.training_jobs[0]);
        assert!(condition.reason == "NoPods" && condition.message.contains("gleaner.dev/lend"), "{condition:?}");
    }
}
