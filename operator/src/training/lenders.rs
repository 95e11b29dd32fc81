//! Makes a `TrainingJob` for each group of pods that one of `GleanerConfig`'s `lenders` matches.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use gleaner_crds::{GleanerConfig, LenderRule, TrainingJob, TrainingJobSpec, selects};
use kube::ResourceExt;

use crate::{
    cluster::{Snapshot, cache, is_controlled_by, live, live_shared, pods},
    pass::Pass,
    writer::{child_metadata, digest},
};

pub(super) async fn reconcile(pass: &mut Pass<'_>) {
    let snapshot = pass.snapshot.clone();
    let Some(config) = live(&snapshot.all.configs).next() else { return };
    let mut wanted = wanted(&snapshot, config);
    for job in live_shared(&snapshot.all.training_jobs).filter(|job| is_controlled_by(job.as_ref(), config)) {
        match wanted.entry(cache::key(job.as_ref())) {
            Entry::Vacant(_) => {
                pass.start("delete", job.clone(), async |writer, _, job| writer.delete(job).await).await;
            }
            Entry::Occupied(entry) if entry.get().spec == job.spec => _ = entry.remove(),
            Entry::Occupied(_) => {}
        }
    }
    for job in wanted.into_values() {
        pass.start("apply", Arc::new(job), async |writer, _, job| writer.apply(job).await.map(drop)).await;
    }
}

/// Returns the jobs that should exist, keyed by namespace and name. A pod follows the first rule that matches it.
fn wanted(snapshot: &Snapshot, config: &GleanerConfig) -> BTreeMap<(String, String), TrainingJob> {
    let mut jobs = BTreeMap::new();
    for pod in snapshot.all.pods.iter().filter(|pod| !pods::has_finished(pod)) {
        let namespace = pod.namespace().unwrap_or_default();
        let matched = config.spec.lenders.iter().find_map(|rule| {
            let group = pod.labels().get(&rule.group_by)?;
            let is_selected = rule.selector.as_ref().is_none_or(|selector| selects(selector, pod.labels()));
            (is_selected && snapshot.is_namespace_selected(rule.namespace_selector.as_ref(), &namespace))
                .then_some((rule, group))
        });
        if let Some((rule, group)) = matched {
            let spec = spec(rule, group);
            let name = name(group, &spec);
            let mut metadata = child_metadata(config, &name);
            metadata.namespace = Some(namespace.clone());
            jobs.insert((namespace, name), TrainingJob { metadata, spec, status: None });
        }
    }
    jobs
}

fn spec(rule: &LenderRule, group: &str) -> TrainingJobSpec {
    let mut selector = rule.selector.clone().unwrap_or_default();
    selector.match_labels.get_or_insert_default().insert(rule.group_by.clone(), group.into());
    TrainingJobSpec {
        selector: Some(selector),
        template: None,
        workers: 1,
        max_restarts: 0,
        max_slowdown: rule.max_slowdown,
        min_cores_per_pod: rule.min_cores_per_pod,
        warmup: rule.warmup,
        progress: rule.progress.clone(),
        mode: rule.mode,
    }
}

/// Returns a valid name for the group's job. A label's value may hold capitals and underscores, which a name may not.
fn name(group: &str, spec: &TrainingJobSpec) -> String {
    let readable = group.to_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    format!("{readable}-{}", digest(&spec.selector)).trim_start_matches('-').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_of_the_label_gets_one_job_in_its_own_namespace() {
        let snapshot = Snapshot::from_yaml(
            "{kind: GleanerConfig, metadata: {name: default}, spec: {lenders: [{groupBy: run, minCoresPerPod: 4}]}}
---
{kind: Pod, metadata: {name: a0, namespace: x, labels: {run: Llama_3}}}
---
{kind: Pod, metadata: {name: a1, namespace: x, labels: {run: Llama_3}}}
---
{kind: Pod, metadata: {name: b, namespace: x, labels: {run: llama-3}}}
---
{kind: Pod, metadata: {name: done, namespace: y, labels: {run: old}}, status: {phase: Succeeded}}
---
{kind: Pod, metadata: {name: web, namespace: y}}",
        );
        let jobs = wanted(&snapshot, &snapshot.all.configs[0]);
        assert_eq!(jobs.len(), 2);
        for ((namespace, name), job) in jobs {
            assert!(namespace == "x" && name.starts_with("llama-3-") && job.spec.min_cores_per_pod == 4);
        }
    }
}
