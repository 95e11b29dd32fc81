//! What a job's pods have done, and how they have failed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use gleaner_crds::{OfflineInferenceStatus, Span};
use gleaner_policy::fleet::shards;
use gleaner_telemetry::reports::{BatchPlan, ShardProgress};
use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;
use serde::de::DeserializeOwned;

use super::{Context, job::Stage};
use crate::{
    cluster::pods,
    workload::{
        fields,
        jobs::{INDEX_ANNOTATION, JobState},
    },
};

pub(super) struct Workers<'a> {
    /// The Job controls these pods, whereas the `OfflineInference` controls the backups.
    pub regular: Vec<&'a Pod>,
    pub backups: Vec<&'a Pod>,
    pub finished: BTreeSet<i32>,
    run_our_server: bool,
}

impl<'a> Workers<'a> {
    pub fn of(context: &Context<'a>, job: Option<&'a Job>) -> Self {
        let regular: Vec<_> = job.into_iter().flat_map(|job| context.snapshot.pods_of(job)).collect();
        let backups: Vec<_> = context.snapshot.pods_of(context.batch).collect();
        // The Job remembers shards whose pods have gone with their node.
        let ranges = job.and_then(|job| job.status.as_ref()?.completed_indexes.as_deref()).unwrap_or_default();
        let ranges = ranges.split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        });
        let succeeded = regular.iter().chain(&backups).filter(|pod| pods::has_succeeded(pod)).map(|pod| shard(pod));
        let run_our_server = context.batch.spec.model.is_some();
        Self { finished: ranges.flatten().chain(succeeded).collect(), regular, backups, run_our_server }
    }

    /// Returns why a worker does not run, in terms of the spec.
    fn trouble(&self, pod: &Pod) -> Option<String> {
        pods::trouble(pod).map(|why| if self.run_our_server { fields::in_place_of_flags(&why) } else { why })
    }

    fn all(&self) -> impl Iterator<Item = &'a Pod> {
        self.regular.iter().chain(&self.backups).copied()
    }

    pub fn running(&self) -> usize {
        self.all().filter(|pod| pods::is_ready(pod)).count()
    }

    pub fn plan(&self) -> Option<BatchPlan> {
        self.regular.iter().find_map(|pod| last_report(pod))
    }

    /// Returns true if every shard has reported its end, and none found the output whole. The last one always does,
    /// unless what the others wrote has been removed.
    pub fn left_output_incomplete(&self, shards: i32) -> bool {
        let reports: Vec<(_, ShardProgress)> =
            self.all().filter_map(|pod| Some((shard(pod), last_report(pod)?))).collect();
        let reported: BTreeSet<_> = reports.iter().map(|(shard, _)| shard).collect();
        reported.len() == shards as usize && reports.iter().all(|(_, report)| !report.is_whole)
    }

    pub fn count_into(&self, status: &mut OfflineInferenceStatus, context: &Context) {
        let mut by_shard = BTreeMap::<_, ShardProgress>::new();
        for pod in self.all() {
            let live = || context.reports?.of(pod).copied().filter(|_| !pods::has_finished(pod));
            let Some(report) = last_report(pod).or_else(live) else { continue };
            let known = by_shard.entry(shard(pod)).or_default();
            if (report.is_whole, report.rows) >= (known.is_whole, known.rows) {
                *known = report;
            }
        }
        let whole = by_shard.values().find(|report| report.is_whole);
        let sum = |of: fn(&ShardProgress) -> u64| whole.map_or_else(|| by_shard.values().map(of).sum(), of);
        let unfinished = || by_shard.iter().filter(|(shard, _)| !self.finished.contains(shard)).map(|(_, it)| it);
        // A worker that does not count its shards has only the one of its own number.
        let uncounted = |shard: &&i32| by_shard.get(shard).is_none_or(|report| report.finished_shards.is_none());
        let counted = by_shard.values().filter_map(|report| report.finished_shards).map(u64::from).sum::<u64>();
        let finished = (self.finished.iter().filter(uncounted).count() as u64 + counted).min(status.shards as u64 - 1);
        let has_ended = whole.is_some() || self.finished.len() == status.shards as usize;
        let finished = if has_ended { status.shards } else { finished as i32 };
        let share = (f64::from(finished) + unfinished().map(|it| it.share).sum::<f64>()) / status.shards as f64;
        let rate: f64 = unfinished().map(|report| report.rows_per_second).sum();

        status.workers = self.running() as i32;
        status.completed_shards = status.completed_shards.max(finished);
        // A worker's count is lost with it, and its successor's starts from the last part, so the highest stands. Only
        // a report of the whole output may lower it, as two workers can have counted one shard.
        let latest = |known: i64, count: u64| if whole.is_some() { count as i64 } else { known.max(count as i64) };
        let rows = sum(|it| it.rows);
        let rejected = sum(|it| it.rejected);
        status.rows_done = latest(status.rows_done, rows.saturating_sub(rejected));
        status.rows_rejected = latest(status.rows_rejected, rejected);
        status.rows_total = shards::total_rows(rows, share).map(|rows| rows as i64).or(status.rows_total);
        status.rows_reused = whole.and_then(|report| report.reused).map(|rows| rows as i64).or(status.rows_reused);
        status.rows_per_second = (rate > 0.0).then(|| (rate * 10.0).round() / 10.0);
        status.time_left = shards::time_left(rows, share, rate).map(|left| Span(coarse(left)));
    }

    /// Returns why the job has failed, if it has. Evictions, lost nodes and admission rejections do not count as
    /// crashes.
    pub fn failure(&self, context: &Context, stage: Stage) -> Option<String> {
        // A claim may be applied a moment after its job.
        let lacks_claim = |(since, why): &(&Time, &str)| {
            why.contains("persistentvolumeclaim")
                && why.contains("not found")
                && context.snapshot.age(since).as_secs() >= 30
        };
        if let Some((_, why)) = self.regular.iter().filter_map(|pod| pods::unschedulable(pod)).find(lacks_claim) {
            return Some(why.into());
        }
        let mut crashes = BTreeMap::<_, Vec<_>>::new();
        for pod in self.regular.iter().filter(|pod| !self.finished.contains(&shard(pod))) {
            crashes.entry(shard(pod)).or_default().extend(pods::crash(pod).map(|crash| (crash.exit_code, *pod)));
        }
        // An error that the planner reports comes from the spec, so it is not retried.
        let is_fatal = |crashes: &Vec<(i32, &Pod)>| {
            shards::has_failed(crashes.iter().map(|it| it.0))
                || (stage == Stage::Plan && crashes.iter().any(|it| it.0 == 1))
        };
        let (_, last) = crashes.into_values().find(is_fatal)?.into_iter().max_by_key(|it| it.1.creation_timestamp())?;
        self.trouble(last)
    }

    pub fn why_idle(&self) -> JobState {
        let newest = self.regular.iter().max_by_key(|pod| pod.creation_timestamp());
        if let Some(why) = newest.and_then(|pod| self.trouble(pod)) {
            return JobState::Blocked("Retrying", why);
        }
        let refusal = newest.and_then(|pod| pods::unschedulable(pod)).map(|(_, why)| format!(": {why}"));
        JobState::Blocked("Waiting", format!("no worker is running yet{}", refusal.unwrap_or_default()))
    }

    /// Returns the pods to delete. Pods that crashed or succeeded are kept, since crashes and progress are counted from
    /// them.
    pub fn spent(&self, job_runs: bool) -> Vec<&'a Pod> {
        let was_turned_away = |pod: &&Pod| pods::has_finished(pod) && pods::crash(pod).is_none();
        let is_needless = |pod: &&Pod| !pods::has_finished(pod) && (!job_runs || self.finished.contains(&shard(pod)));
        let spent = self.regular.iter().copied().filter(was_turned_away);
        let spent = spent.chain(self.backups.iter().copied().filter(is_needless));
        spent.filter(|pod| !pods::has_succeeded(pod) && !pods::is_terminating(pod)).collect()
    }
}

pub(super) fn shard(pod: &Pod) -> i32 {
    pod.annotations().get(INDEX_ANNOTATION).and_then(|index| index.parse().ok()).unwrap_or(0)
}

pub(super) fn last_report<T: DeserializeOwned>(pod: &Pod) -> Option<T> {
    let exit = pods::exit(pod).filter(|_| pods::has_succeeded(pod))?;
    serde_json::from_str(exit.message.as_ref()?).ok()
}

fn coarse(time: Duration) -> Duration {
    let seconds = time.as_secs().min(1 << 28);
    let unit = if time.as_secs() < 120 { 10 } else { 60 };
    Duration::from_secs(seconds.next_multiple_of(unit))
}
