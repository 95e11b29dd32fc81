use std::collections::{BTreeMap, HashMap};

use gleaner_crds::PlannedTrainer;

use super::JobPods;
use crate::{
    cluster::{Snapshot, pods},
    training,
};

/// Returns each node's trainers. Where several jobs select one pod, the strictest of each setting applies.
pub(super) fn by_node(snapshot: &Snapshot, jobs: &[JobPods]) -> HashMap<String, Vec<PlannedTrainer>> {
    let mut trainers = BTreeMap::<_, PlannedTrainer>::new();
    for members @ JobPods { job, .. } in jobs {
        for pod in members.lending() {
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
            let PlannedTrainer { mode, min_cores, warming_up, .. } = trainer;
            let known = trainers.entry((node_name, trainer.pod.to_string())).or_insert(trainer);
            known.mode = known.mode.min(mode);
            known.min_cores = known.min_cores.max(min_cores);
            known.warming_up |= warming_up;
        }
    }
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for ((node, _), trainer) in trainers {
        by_node.entry(node.to_owned()).or_default().push(trainer);
    }
    by_node
}
