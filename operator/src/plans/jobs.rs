use std::collections::{BTreeMap, HashMap};

use gleaner_crds::{PlannedJob, names};
use gleaner_policy::cores::guard::{Dose, Regime};
use kube::ResourceExt;

use super::JobPods;
use crate::{
    cluster::{Snapshot, pods},
    training::guard,
};

/// Returns each node's training jobs. Every node of a job gets the same regime, so that they pause together, but
/// for those on which the power budget stops offline work.
pub(super) fn by_node(snapshot: &Snapshot, all: &[JobPods]) -> HashMap<String, Vec<PlannedJob>> {
    let mut jobs = BTreeMap::<(&str, String), PlannedJob>::new();
    for members @ JobPods { job, selected } in all {
        let uid = job.uid().unwrap_or_default();
        let progress = job.spec.progress.as_ref().filter(|_| guard::is_enforced(snapshot, job));
        let counter = progress.and_then(|progress| progress.prometheus.as_ref());
        let gpus = selected.iter().map(|pod| snapshot.gpus_held(pod, names::NVIDIA_GPU));
        let has_one_gpu = gpus.eq([1]);
        for pod in members.lending() {
            let Some(node) = pods::node(pod) else { continue };
            let planned = jobs.entry((node, uid.clone())).or_insert_with(|| PlannedJob {
                name: format!("{}/{}", job.namespace().unwrap_or_default(), job.name_any()),
                uid: uid.clone(),
                max_slowdown: job.spec.max_slowdown,
                regime: match snapshot.is_offline_paused_on(node) {
                    true => Regime { dose: Dose::NONE, ..guard::regime(job) }.into(),
                    false => guard::regime(job).into(),
                },
                pods: Vec::new(),
                host_network: false,
                spans_nodes: selected.iter().any(|other| pods::node(other) != Some(node)),
                log: progress.and_then(|progress| progress.log.clone()),
                counter: counter.cloned(),
                addresses: Vec::new(),
                gpu_pod: has_one_gpu.then(|| pods::reference(pod)),
            });
            planned.pods.push(pods::reference(pod));
            planned.host_network |= pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
            planned.addresses.extend(counter.and_then(|it| pods::address(pod, it.port)).map(String::from));
        }
    }
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for ((node, _), job) in jobs {
        by_node.entry(node.to_owned()).or_default().push(job);
    }
    by_node
}
