use std::collections::{BTreeMap, HashMap};

use gleaner_crds::PlannedTrainer;

use crate::{
    cluster::{Snapshot, live, pods},
    training,
};

/// Returns each node's trainers. Where several jobs select one pod, the strictest of each setting applies.
pub(super) fn by_node(snapshot: &Snapshot) -> HashMap<String, Vec<PlannedTrainer>> {
    let mut trainers = BTreeMap::<(&str, String), PlannedTrainer>::new();
    for job in live(&snapshot.all.training_jobs) {
        for pod in training::lending_pods(snapshot, job) {
            let Some((node_name, node)) = pods::node(pod).and_then(|name| Some((name, snapshot.node(name)?))) else {
                continue;
            };
            let trainer = PlannedTrainer {
                pod: pods::reference(pod),
                mode: job.spec.mode.min(snapshot.mode_on(node)),
                min_cores: job.spec.min_cores_per_pod,
                requested_millicpus: (pods::reserved(pod, "cpu") * 1e3).round() as i64,
                memory_bytes: pods::reserved(pod, "memory") as i64,
                warming_up: training::is_warming_up(snapshot, job, pod),
            };
            let known = trainers.entry((node_name, trainer.pod.to_string())).or_insert_with(|| trainer.clone());
            known.mode = known.mode.min(trainer.mode);
            known.min_cores = known.min_cores.max(trainer.min_cores);
            known.warming_up |= trainer.warming_up;
        }
    }
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for ((node, _), trainer) in trainers {
        by_node.entry(node.to_owned()).or_default().push(trainer);
    }
    by_node
}
