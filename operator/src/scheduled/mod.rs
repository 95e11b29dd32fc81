//! `ScheduledInference`: creates an `OfflineInference` at each time of a schedule, as a CronJob that forbids concurrency
//! creates Jobs.

#[cfg(test)]
mod tests;
mod timetable;

use std::cmp::Reverse;

use gleaner_crds::{
    ConditionUpdate, OfflineInference, RUN_ANNOTATION, SCHEDULED_INFERENCE_LABEL, SCHEDULED_TIME_ANNOTATION,
    ScheduledInference, ScheduledInferenceStatus, conditions,
};
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt};

use crate::{
    cluster::{Snapshot, beside, is_controlled_by, live_shared, pods},
    offline::reader,
    pass::Pass,
    workload::Defaults,
    writer::{self, Writer, child_metadata},
};

const LAST_JOB: &str = "LastJobSucceeded";

/// A decision holds what a pass is to write for one schedule.
struct Decision<'a> {
    /// The status still has its old conditions, since Ready depends on whether the new job can be created.
    status: ScheduledInferenceStatus,
    ready: ConditionUpdate,
    last_job: Option<ConditionUpdate>,
    new_job: Option<OfflineInference>,
    beyond_history: Vec<&'a OfflineInference>,
}

pub async fn reconcile(pass: &mut Pass<'_>, defaults: &'static Defaults) {
    let snapshot = pass.snapshot.clone();
    for schedule in live_shared(&snapshot.all.schedules) {
        pass.start("reconcile", schedule.clone(), async move |writer, snapshot, schedule| {
            let template = &schedule.spec.job_template.spec;
            let reader = reader::config_map(snapshot, defaults, schedule, template, SCHEDULED_INFERENCE_LABEL);
            reconcile_one(writer, snapshot, schedule).await.and(writer.ensure(&reader).await)
        })
        .await;
    }
}

async fn reconcile_one(writer: &Writer, snapshot: &Snapshot, schedule: &ScheduledInference) -> writer::Result {
    let Decision { mut status, mut ready, last_job, new_job, beyond_history } = decide(snapshot, schedule);
    let mut outcome = Ok(());
    if let Some(job) = &new_job {
        outcome = writer.create_with_backoff(job).await;
        match &outcome {
            Ok(()) => record(&mut status, job),
            Err(error) => ready = ConditionUpdate::new("Ready", false, "CannotCreate", error),
        }
    }
    let updates = std::iter::once(ready).chain(last_job).collect();
    status.conditions = conditions(updates, &status.conditions, status.observed_generation, snapshot.now);
    writer.write_status(schedule, schedule.status.as_ref(), &status).await?;
    for (is_warning, reason, note) in events(&schedule.status.clone().unwrap_or_default(), &status) {
        writer.announce(&schedule.object_ref(&()), is_warning, reason, note).await;
    }
    // A job goes only once the status holds its time, so that it is not created again.
    for job in beyond_history {
        writer.delete(job).await?;
    }
    outcome
}

fn decide<'a>(snapshot: &'a Snapshot, schedule: &ScheduledInference) -> Decision<'a> {
    let spec = &schedule.spec;
    let mut jobs: Vec<_> =
        beside(&snapshot.all.batches, schedule).filter(|job| is_controlled_by(*job, schedule)).collect();
    jobs.sort_by_key(|job| Reverse((job.creation_timestamp(), end(job).map(|end| &end.last_transition_time))));
    let mut status = schedule.status.clone().unwrap_or_default();
    status.observed_generation = schedule.metadata.generation.unwrap_or(0);
    let last_job = last_job(&status, &jobs);
    status.active = None;
    jobs.iter().for_each(|job| record(&mut status, job));
    let request = schedule.annotations().get(RUN_ANNOTATION).filter(|it| Some(*it) != status.last_request.as_ref());
    let mut request = request.cloned();
    if request.as_ref().is_some_and(|it| jobs.iter().any(|job| job.annotations().get(RUN_ANNOTATION) == Some(it))) {
        status.last_request = request.take();
    }

    let times =
        known_mistake(schedule).map_or_else(|| timetable::around(snapshot.now, &spec.schedule, &spec.time_zone), Err);
    let active_times = times.as_ref().ok().filter(|_| !spec.suspend);
    status.next_schedule_time = active_times.map(|times| Time(times.next));
    // Of several times that were missed, only the last is made up for.
    let since = status.last_schedule_time.clone().or(schedule.creation_timestamp());
    let due = active_times.and_then(|times| times.last).filter(|last| Some(Time(*last)) > since);
    let is_too_late = |due: &Timestamp| {
        spec.starting_deadline_seconds.is_some_and(|limit| snapshot.now.duration_since(*due).as_secs() > limit)
    };
    let wanted = match due.filter(|due| !is_too_late(due)) {
        Some(due) => Some(job(schedule, due.as_second() / 60, (SCHEDULED_TIME_ANNOTATION, due.to_string()))),
        None => request.map(|request| job(schedule, &request, (RUN_ANNOTATION, request.clone()))),
    };
    let obstacle = status.active.clone().or_else(|| leftover(snapshot, schedule));

    let state = |is_ready, reason, message: String| ConditionUpdate::new("Ready", is_ready, reason, message);
    let ready = match (times, &obstacle, due) {
        (Err(why), ..) => state(false, "InvalidSchedule", why),
        (_, Some(name), _) if wanted.is_some() => {
            state(true, "Delayed", format!("a job is due, and starts when {name} has finished"))
        }
        _ if spec.suspend => state(true, "Suspended", "spec.suspend is true".into()),
        (.., Some(due)) if is_too_late(&due) => {
            let why = "it could not start within spec.startingDeadlineSeconds";
            state(true, "Missed", format!("the job of {due} was skipped, since {why}"))
        }
        (Ok(times), ..) => state(true, "Scheduled", format!("the next job starts at {}", times.next)),
    };
    let beyond = |kind: &'static str, limit: i32| {
        jobs.iter().copied().filter(move |job| end(job).is_some_and(|end| end.type_ == kind)).skip(limit as usize)
    };
    let beyond_history = beyond("Complete", spec.successful_jobs_history_limit)
        .chain(beyond("Failed", spec.failed_jobs_history_limit))
        .filter(|job| job.metadata.deletion_timestamp.is_none())
        .collect();
    Decision { status, ready, last_job, new_job: wanted.filter(|_| obstacle.is_none()), beyond_history }
}

/// Returns what is already known to be wrong with this `spec.schedule`. Finding that a date never comes means searching
/// three thousand years, which at every pass would hold up every loop.
fn known_mistake(schedule: &ScheduledInference) -> Option<String> {
    let start = format!("spec.schedule {:?} names", schedule.spec.schedule);
    let status = schedule.status.as_ref().filter(|it| Some(it.observed_generation) == schedule.metadata.generation)?;
    status.conditions.iter().find(|it| it.message.starts_with(&start)).map(|it| it.message.clone())
}

fn end(job: &OfflineInference) -> Option<&Condition> {
    job.status.as_ref()?.end()
}

/// Adds what a job shows to the status, which remembers it after the job has gone.
fn record(status: &mut ScheduledInferenceStatus, job: &OfflineInference) {
    let scheduled = job.annotations().get(SCHEDULED_TIME_ANNOTATION).and_then(|time| time.parse().ok());
    status.last_schedule_time = status.last_schedule_time.take().max(scheduled.map(Time));
    let Some(end) = end(job) else {
        status.active = Some(job.name_any());
        status.last_request = job.annotations().get(RUN_ANNOTATION).cloned().or(status.last_request.take());
        return;
    };
    let latest = if end.type_ == "Complete" { &mut status.last_successful_time } else { &mut status.last_failure_time };
    *latest = latest.take().max(Some(end.last_transition_time.clone()));
}

/// Returns the condition that tells how the last job ended. `jobs` starts with the newest, and may lack that job.
fn last_job(status: &ScheduledInferenceStatus, jobs: &[&OfflineInference]) -> Option<ConditionUpdate> {
    let known = status.last_successful_time.as_ref().max(status.last_failure_time.as_ref());
    let newest = jobs.iter().find_map(|job| Some((job.name_any(), end(job)?)));
    match newest.filter(|(_, end)| Some(&end.last_transition_time) >= known) {
        Some((name, end)) if end.type_ == "Complete" => {
            Some(ConditionUpdate::new(LAST_JOB, true, "Completed", format!("{name} completed")))
        }
        Some((name, end)) => {
            Some(ConditionUpdate::new(LAST_JOB, false, "Failed", format!("{name} failed: {}", end.message)))
        }
        None => {
            let old = status.conditions.iter().find(|it| it.type_ == LAST_JOB)?;
            Some(ConditionUpdate::new(LAST_JOB, old.status == "True", &old.reason, &old.message))
        }
    }
}

/// Names what may still be at work though no job is active: a worker that is stopping, or a job that cannot be decoded.
fn leftover(snapshot: &Snapshot, schedule: &ScheduledInference) -> Option<String> {
    let labels = [(SCHEDULED_INFERENCE_LABEL.into(), schedule.name_any())];
    let selector = LabelSelector { match_labels: Some(labels.into()), match_expressions: None };
    let mut workers = snapshot.pods_selected(schedule, &selector).into_iter();
    let worker = workers.find(|pod| !pods::has_finished(pod) && !snapshot.is_stranded(pod));
    let is_ours = |uid: &str| Some(uid) == schedule.metadata.uid.as_deref();
    let mut undecodable = snapshot.all.undecodable.iter().map(|it| &it.metadata);
    let job = undecodable.find(|it| it.owner_references.iter().flatten().any(|owner| is_ours(&owner.uid)));
    worker.map(ResourceExt::name_any).or_else(|| job?.name.clone())
}

/// Returns a job. Its name follows from its cause, so that no cause gets two.
fn job(schedule: &ScheduledInference, suffix: impl std::fmt::Display, cause: (&str, String)) -> OfflineInference {
    let template = schedule.spec.job_template.clone();
    let label = (SCHEDULED_INFERENCE_LABEL.to_owned(), schedule.name_any());
    let mut spec = template.spec;
    spec.output.incremental = spec.model.is_some().then_some(true);
    spec.pod.labels.extend([label.clone()]);
    let mut metadata = child_metadata(schedule, &format!("{}-{suffix}", schedule.name_any()));
    let own_labels = metadata.labels.take().into_iter().flatten().chain([label]);
    metadata.labels = Some(template.metadata.labels.into_iter().chain(own_labels).collect());
    metadata.annotations = Some(template.metadata.annotations.into_iter().chain([(cause.0.into(), cause.1)]).collect());
    OfflineInference { metadata, spec, status: None }
}

/// Returns the Events that tell of a change in the status: whether each is a warning, its reason and its note.
fn events<'a>(old: &ScheduledInferenceStatus, new: &'a ScheduledInferenceStatus) -> Vec<(bool, &'a str, String)> {
    let is_new = |it: &&Condition| old.conditions.iter().all(|old| old.message != it.message);
    let changes = new.conditions.iter().filter(is_new).filter_map(|it| match it.reason.as_str() {
        "Scheduled" | "Suspended" => None,
        reason => Some((reason != "Completed", reason, it.message.clone())),
    });
    let started = new.active.iter().filter(|_| new.active != old.active);
    changes.chain(started.map(|name| (false, "Created", format!("created the OfflineInference {name}")))).collect()
}
