//! So that one slow node does not hold up the end, its shard is also run on another. That is safe only
//! for our own worker, whose parts are the same whoever writes them, and appear whole.

use std::{collections::BTreeSet, time::Duration};

use gleaner_crds::names;
use gleaner_policy::fleet::shards;
use gleaner_telemetry::reports::ShardProgress;
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;

use super::{
    Context,
    job::{Stage, template},
    workers::{Workers, last_report, shard},
};
use crate::{
    cluster::{nodes, pods},
    workload::jobs::INDEX_ANNOTATION,
    writer::child_metadata,
};

/// Returns the backup pod to create, if any. There is at most one in each pass, and one for each shard.
pub(super) fn wanted(context: &Context, stage: Stage, workers: &Workers) -> Option<Pod> {
    backup(context, stage, straggler(context, stage, workers)?)
}

fn straggler<'a>(context: &Context, stage: Stage, workers: &Workers<'a>) -> Option<&'a Pod> {
    let (Stage::Work { shards }, Some(_)) = (stage, &context.batch.spec.model) else { return None };
    let running = workers.regular.iter().copied().filter(|pod| pods::running_since(pod).is_some());
    let begun: BTreeSet<_> = running.clone().map(shard).chain(workers.finished.iter().copied()).collect();
    let active = workers.regular.iter().chain(&workers.backups).filter(|pod| !pods::has_finished(pod)).count();
    if begun.len() < shards as usize || active >= context.batch.spec.max_workers as usize {
        return None;
    }
    let succeeded = || workers.regular.iter().filter_map(|pod| Success::of(pod));
    let limit = shards::straggles_after(succeeded().map(|it| it.time_per_shard).collect())?;
    // Where workers go on to further shards, a pod's age does not tell how long it has been on its last.
    let last_end = succeeded().filter(|it| it.shards > 1).map(|it| it.end).max();
    let on_shard_since = |pod| pods::running_since(pod).max(last_end);
    let is_late = |pod| on_shard_since(pod).is_some_and(|since| context.snapshot.age(since) > limit);
    running.into_iter().find(|pod| is_late(pod) && workers.backups.iter().all(|backup| shard(backup) != shard(pod)))
}

/// Describes a worker that has succeeded, and had something to do.
struct Success<'a> {
    shards: u32,
    time_per_shard: Duration,
    end: &'a Time,
}

impl<'a> Success<'a> {
    fn of(pod: &'a Pod) -> Option<Self> {
        let exit = pods::exit(pod).filter(|_| pods::has_succeeded(pod))?;
        let shards = last_report::<ShardProgress>(pod).and_then(|report| report.finished_shards).unwrap_or(1);
        let end = exit.finished_at.as_ref()?;
        let took = Duration::try_from(end.0.duration_since(exit.started_at.as_ref()?.0)).ok()?;
        Some(Self { shards, time_per_shard: took.checked_div(shards)?, end })
    }
}

fn backup(context: &Context, stage: Stage, slow: &Pod) -> Option<Pod> {
    let Context { snapshot, batch, .. } = *context;
    let mut template = template(context, stage);
    let free = |node: &Node| {
        let held: f64 = snapshot.pods_for(node).map(|pod| pods::requested(pod, names::OFFLINE_SLOTS)).sum();
        (nodes::allocatable(node, names::OFFLINE_SLOTS) - held) as u64
    };
    let others = snapshot.all.nodes.iter().filter(|node| node.metadata.name.as_deref() != pods::node(slow));
    let node = others.filter(|node| free(node) > 0 && nodes::admits(node, &template.spec)).max_by_key(|it| free(it))?;
    template.pin_to(&node.name_any());
    template.annotate(INDEX_ANNOTATION, shard(slow));
    Some(template.into_pod(child_metadata(batch, &format!("{}-backup-{}", batch.name_any(), shard(slow)))))
}
