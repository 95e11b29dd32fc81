//! `OfflineInference`: a Job that plans, and then an Indexed Job whose pods each borrow one offline slot.

mod backups;
mod ending;
mod job;
pub mod reader;
mod replacements;
#[cfg(test)]
mod tests;
mod workers;

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc};

use gleaner_crds::{Mode, OfflineInference, OfflineInferenceStatus, conditions, names};
use gleaner_policy::fleet::shards;
use gleaner_telemetry::reports::ShardProgress;
use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use self::{job::Stage, replacements::Vacancies, workers::Workers};
use crate::{
    cluster::{Snapshot, is_controlled_by, live_shared},
    pass::Pass,
    polls::Answers,
    workload::{
        Defaults,
        jobs::{self, JobState},
        kueue,
    },
    writer::{self, Writer},
};

/// Jobs are keyed by UID. Losing this in a restart only lengthens a wait.
#[derive(Default)]
pub struct Memory(HashMap<Option<String>, Rc<RefCell<Vacancies>>>);

/// A context holds what one pass knows about one job.
struct Context<'a> {
    snapshot: &'a Snapshot,
    defaults: &'a Defaults,
    batch: &'a OfflineInference,
    reports: Option<&'a Answers<ShardProgress>>,
}

/// A decision holds what a pass is to write for one job.
struct Decision<'a> {
    status: OfflineInferenceStatus,
    progress: JobState,
    /// This Job belongs to the current stage, and `runs` says whether it should run.
    job: Option<&'a Job>,
    stage: Stage,
    runs: bool,
    backup: Option<Pod>,
    spent: Vec<&'a Pod>,
}

pub async fn reconcile(
    pass: &mut Pass<'_>,
    defaults: &'static Defaults,
    reports: Option<Arc<Answers<ShardProgress>>>,
    memory: &mut Memory,
) {
    let snapshot = pass.snapshot.clone();
    let mut remembered = std::mem::take(&mut memory.0);
    for batch in live_shared(&snapshot.all.batches) {
        let reports = reports.clone();
        let vacancies = remembered.remove(&batch.uid()).unwrap_or_default();
        memory.0.insert(batch.uid(), vacancies.clone());
        pass.start("reconcile", batch.clone(), async move |writer, snapshot, batch| {
            reconcile_one(writer, Context { snapshot, defaults, batch, reports: reports.as_deref() }, &vacancies).await
        })
        .await;
    }
}

async fn reconcile_one(writer: &Writer, context: Context<'_>, vacancies: &RefCell<Vacancies>) -> writer::Result {
    let Context { snapshot, batch, .. } = context;
    let mut decision = decide(&context);
    let running = decision.job.filter(|_| decision.runs);
    let replacements = vacancies.borrow_mut().overdue(snapshot.uptime, running, &Workers::of(&context, running));
    let outcome = act(writer, &context, &decision, &replacements).await;
    if let (Err(error), false) = (&outcome, decision.progress.has_ended()) {
        decision.progress = JobState::Blocked("CannotCreate", error.to_string());
    }
    let Decision { mut status, progress, .. } = decision;
    status.conditions = conditions(progress.updates(), &status.conditions, status.observed_generation, snapshot.now);
    ending::complete_status(batch, &mut status);
    writer.write_status(batch, batch.status.as_ref(), &status).await?;
    if let Some((is_warning, reason, note)) = ending::event(batch, &status) {
        writer.announce(&batch.object_ref(&()), is_warning, reason, note).await;
    }
    if ending::has_expired(snapshot, batch) {
        return writer.delete(batch).await;
    }
    outcome?;
    let label = names::OFFLINE_INFERENCE_LABEL;
    writer.ensure(&reader::config_map(snapshot, context.defaults, batch, &batch.spec, label)).await
}

fn decide<'a>(context: &Context<'a>) -> Decision<'a> {
    let Context { snapshot, batch, .. } = *context;
    let mut status = batch.status.clone().unwrap_or_default();
    status.observed_generation = batch.metadata.generation.unwrap_or(0);
    let stage = stage(context, status.shards);
    let job = snapshot.job_of(batch, &stage.job_name(batch));
    let workers = Workers::of(context, job);
    if let Stage::Work { shards } = stage {
        status.shards = shards;
        workers.count_into(&mut status, context);
    }
    status.start_time = status.start_time.or(Some(Time(snapshot.now))).filter(|_| !batch.spec.suspend);

    let ran_for = status.start_time.as_ref().map(|start| snapshot.age(start).as_secs() as i64);
    let planning = || JobState::Blocked("Planning", "listing the input".into());
    // A recorded end stands, since the pod that found the output whole may go with its node afterwards.
    let checks_output = stage != Stage::Plan && batch.spec.model.is_some() && status.end().is_none();
    let progress = match (jobs::progress(job, &status.conditions), suspension(snapshot, batch)) {
        (JobState::Complete, _) if stage == Stage::Plan => planning(),
        _ if checks_output && workers.left_output_incomplete(status.shards) => {
            let why = "files were removed from the output while the job ran; create the job again to fill them in";
            JobState::Failed("OutputIncomplete", why.into())
        }
        (ended, _) if ended.has_ended() => ended,
        // Other workers may have finished the shards of indexes that still run, or have yet to.
        _ if stage != Stage::Plan && status.completed_shards == status.shards => JobState::Complete,
        _ if let Some(why) = workers.failure(context, stage) => JobState::Failed("WorkerFailed", why),
        _ if ran_for.zip(batch.spec.active_deadline_seconds).is_some_and(|(ran, limit)| ran >= limit) => {
            JobState::Failed("DeadlineExceeded", "it ran for longer than spec.activeDeadlineSeconds".into())
        }
        (_, Some(why)) => JobState::Blocked("Suspended", why.into()),
        (JobState::Running, _) if let Some(held) = job.and_then(kueue::held_job) => held,
        (JobState::Running, _) if let Some(held) = snapshot.held_back(batch) => {
            JobState::Blocked("PowerLimit", held.to_string())
        }
        (JobState::Running, _) if workers.running() == 0 => workers.why_idle(),
        (JobState::Running, _) if stage == Stage::Plan => planning(),
        (progress, _) => progress,
    };
    let runs = !progress.has_ended() && suspension(snapshot, batch).is_none();
    if !runs {
        (status.rows_per_second, status.time_left) = (None, None);
    }
    let backup = runs.then(|| backups::wanted(context, stage, &workers)).flatten();
    Decision { status, progress, job, stage, runs, backup, spent: workers.spent(runs) }
}

/// Returns the job's stage. The number of shards never changes once it is set, since the output's markers are laid out
/// by shard.
fn stage(context: &Context, stored_shards: i32) -> Stage {
    let Context { snapshot, batch, .. } = *context;
    let job = |stage: Stage| snapshot.job_of(batch, &stage.job_name(batch));
    let count = |chunks| shards::count(batch.spec.max_workers as u32, chunks) as i32;
    let planned = || match batch.spec.model {
        Some(_) => Workers::of(context, job(Stage::Plan)).plan().map(|plan| Some(plan.chunks)).or_else(|| {
            // The planner's pod, and its estimate, may have gone with its node.
            let end = job(Stage::Plan)?.status.as_ref()?.completion_time.as_ref()?;
            (snapshot.age(end).as_secs() > 30).then_some(None)
        }),
        None => Some(None),
    };
    let started = job(Stage::Work { shards: 0 }).and_then(|job| job.spec.as_ref()?.completions);
    let known = started.or(Some(stored_shards).filter(|shards| *shards > 0));
    let shards = known.or_else(|| planned().map(|chunks| batch.spec.shards.unwrap_or(count(chunks))));
    shards.map_or(Stage::Plan, |shards| Stage::Work { shards })
}

/// Returns true if the pod's Job is about to stop it.
pub fn is_being_suspended(snapshot: &Snapshot, pod: &Pod) -> bool {
    let Some(batch) = snapshot.batch_of(pod).filter(|batch| suspension(snapshot, batch).is_some()) else {
        return false;
    };
    [Stage::Plan, Stage::Work { shards: 0 }]
        .into_iter()
        .filter_map(|stage| snapshot.job_of(batch, &stage.job_name(batch)))
        .any(|job| is_controlled_by(pod, job) && job.status.as_ref().and_then(|status| status.active) > Some(0))
}

fn suspension(snapshot: &Snapshot, batch: &OfflineInference) -> Option<&'static str> {
    if batch.spec.suspend {
        return Some("spec.suspend is true");
    }
    if snapshot.config.mode != Mode::Enforce {
        return Some("Gleaner is not lending: its mode is not Enforce, or it is being uninstalled");
    }
    let rule = snapshot.borrower_rule(&batch.namespace().unwrap_or_default());
    rule.is_none().then_some("GleanerConfig's borrowers do not include this namespace")
}

async fn act(writer: &Writer, context: &Context<'_>, decision: &Decision<'_>, replacements: &[Pod]) -> writer::Result {
    match decision.job {
        None if decision.runs => writer.create_with_backoff(&job::job(context, decision.stage)).await?,
        Some(job) if let Some(patch) = patch(context, decision, job) => writer.patch_spec(job, patch).await?,
        _ => {}
    }
    for pod in &decision.spent {
        writer.delete(*pod).await?;
    }
    for pod in replacements.iter().chain(&decision.backup) {
        writer.create_with_backoff(pod).await?;
    }
    Ok(())
}

/// Returns the change that the Job's spec needs. A Job is stopped by its parallelism, since `suspend` belongs to
/// queueing controllers. One that has nothing left to run is left to finish by itself.
fn patch(context: &Context, decision: &Decision, job: &Job) -> Option<Value> {
    let spec = job.spec.as_ref()?;
    let has_work = job.status.as_ref().and_then(|status| status.succeeded).unwrap_or(0) < decision.status.shards.max(1);
    let parallelism = if decision.runs { decision.stage.parallelism(context) } else { 0 };
    // Earlier releases set `suspend`, so it is lifted once, as the job resumes, and again if that write has failed.
    let was_stopped = |reason: &str| ["Suspended", "CannotCreate"].contains(&reason);
    let resumes = decision.runs && decision.status.conditions.iter().any(|it| was_stopped(&it.reason));
    if resumes && spec.suspend == Some(true) && kueue::queue(job).is_none() {
        return Some(json!({"parallelism": parallelism, "suspend": false}));
    }
    (has_work && spec.parallelism != Some(parallelism)).then(|| json!({"parallelism": parallelism}))
}
