use std::collections::{BTreeMap, HashMap};

use gleaner_crds::{PlannedJob, ProgressSignal};
use kube::ResourceExt;

use crate::{
    cluster::{Snapshot, live, pods},
    training::{self, guard},
};

/// Every node of a job gets the same regime, so that they pause together.
pub(super) fn by_node(snapshot: &Snapshot) -> HashMap<String, Vec<PlannedJob>> {
    let mut jobs = BTreeMap::<(&str, String), PlannedJob>::new();
    for job in live(&snapshot.all.training_jobs) {
        let (uid, signal) = (job.uid().unwrap_or_default(), guard::signal(snapshot, job));
        let counter = job.spec.progress.as_ref().filter(|_| signal.is_some()).map(|progress| &progress.prometheus);
        for pod in training::lending_pods(snapshot, job) {
            let Some(node) = pods::node(pod) else { continue };
            let planned = jobs.entry((node, uid.clone())).or_insert_with(|| PlannedJob {
                name: format!("{}/{}", job.namespace().unwrap_or_default(), job.name_any()),
                uid: uid.clone(),
                max_slowdown: job.spec.max_slowdown,
                regime: guard::regime(job).into(),
                counter: counter.cloned(),
                addresses: Vec::new(),
                gpu_pod: (signal == Some(ProgressSignal::GpuUtilisation)).then(|| pods::reference(pod)),
            });
            planned.addresses.extend(counter.and_then(|it| pods::address(pod, it.port)).map(String::from));
        }
    }
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for ((node, _), job) in jobs {
        by_node.entry(node.to_owned()).or_default().push(job);
    }
    by_node
}
