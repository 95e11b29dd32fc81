//! Starts the workers that the Job controller holds back.
//!
//! It counts an evicted pod as a failure, and makes no pod at all for 10 s, doubled for each failure since the last
//! success, up to 10 minutes: see `manageJob` and `backoff_utils.go` in Kubernetes' `pkg/controller/job`. So one node's
//! end would stop a whole job. A pod with the Job's labels, owner and finalizer is counted like one of the Job's own.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;

use super::workers::{Workers, shard};
use crate::{
    cluster::pods,
    workload::{
        Template,
        jobs::{INDEX_ANNOTATION, completion_index},
    },
    writer::child_metadata,
};

const TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";
/// The controller has this long to start a worker itself, which is more than it waits after one failure. Each crash of
/// that worker doubles it.
const FIRST_WAIT: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_mins(10);

/// Maps each index that should have a pod and has none to the uptime at which that was first seen.
#[derive(Default)]
pub(super) struct Vacancies(BTreeMap<i32, Duration>);

impl Vacancies {
    /// Returns pods for the indexes that have been vacant for too long. `job` is `None` unless it should run.
    pub fn overdue(&mut self, now: Duration, job: Option<&Job>, workers: &Workers) -> Vec<Pod> {
        let before = std::mem::take(&mut self.0);
        let Some(job) = job else { return Vec::new() };
        self.0.extend(vacant(job, workers).into_iter().map(|index| (index, *before.get(&index).unwrap_or(&now))));
        let is_overdue = |index: &i32, since: &mut Duration| {
            let crashes = workers.regular.iter().filter(|pod| shard(pod) == *index && pods::crash(pod).is_some());
            now - *since >= (FIRST_WAIT * (1 << crashes.take(8).count())).min(LONGEST_WAIT)
        };
        self.0.extract_if(.., is_overdue).filter_map(|(index, _)| worker(job, index, workers)).collect()
    }
}

/// Returns the indexes that the controller would start next.
fn vacant(job: &Job, workers: &Workers) -> Vec<i32> {
    let runs = job.metadata.deletion_timestamp.is_none();
    let Some(spec) = job.spec.as_ref().filter(|spec| runs && spec.suspend != Some(true)) else { return Vec::new() };
    let active = workers.regular.iter().filter(|pod| !pods::has_finished(pod) && !pods::is_terminating(pod));
    let active: BTreeSet<_> = active.map(|pod| shard(pod)).collect();
    let room = (spec.parallelism.unwrap_or(1) as usize).saturating_sub(active.len());
    let is_vacant = |index: &i32| !active.contains(index) && !workers.finished.contains(index);
    (0..spec.completions.unwrap_or(1)).filter(is_vacant).take(room).collect()
}

fn worker(job: &Job, index: i32, workers: &Workers) -> Option<Pod> {
    let host = format!("{}-{index}", job.name_any());
    let is_free = |name: &String| workers.regular.iter().all(|pod| pod.metadata.name.as_ref() != Some(name));
    let name = (1..).map(|attempt| format!("{host}-again-{attempt}")).find(is_free)?;
    let mut template = Template::from(&job.spec.as_ref()?.template);
    template.annotate(INDEX_ANNOTATION, index);
    template.label(INDEX_ANNOTATION, index);
    template.default_variables(&[completion_index("JOB_COMPLETION_INDEX")]);
    template.spec.hostname = Some(host);
    let mut pod = template.into_pod(child_metadata(job, &name));
    pod.finalizers_mut().push(TRACKING_FINALIZER.into());
    Some(pod)
}
