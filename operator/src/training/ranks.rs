//! Copies what agents see of a job's ranks into its status, where its owner can read it.

use std::time::Duration;

use gleaner_crds::{JobSamples, RankStatus, Reclaims, TrainingJobStatus};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use crate::cluster::Snapshot;

const SHORTEST_PERIOD: Duration = Duration::from_secs(60);
/// The period grows by this much for each job, which keeps the cluster to a quarter of a write a second.
const PERIOD_PER_JOB: Duration = Duration::from_secs(4);

pub(super) fn update(snapshot: &Snapshot, status: &mut TrainingJobStatus, nodes: &[&JobSamples]) {
    let mut ranks: Vec<_> = nodes.iter().flat_map(|node| node.ranks.iter().map(rounded)).collect();
    RankStatus::keep_the_worst(&mut ranks);
    let reclaims = nodes.iter().map(|node| node.reclaims).reduce(Reclaims::and).filter(|it| it.count > 0);
    let period = SHORTEST_PERIOD.max(PERIOD_PER_JOB * snapshot.all.training_jobs.len() as u32);
    let is_due = status.measured_at.as_ref().is_none_or(|at| snapshot.age(at) >= period);
    let is_alike = ranks.len() == status.ranks.len() && ranks.iter().zip(&status.ranks).all(|(a, b)| are_alike(a, b));
    if is_due && !(is_alike && reclaims == status.reclaims) {
        status.measured_at = Timestamp::from_second(snapshot.now.as_second()).ok().map(Time);
        status.ranks = ranks;
        status.reclaims = reclaims;
    }
}

fn rounded(rank: &RankStatus) -> RankStatus {
    let round = |cpus: f64| (cpus * 100.0).round() / 100.0;
    RankStatus { used_cpus: round(rank.used_cpus), waiting_cpus: round(rank.waiting_cpus), ..rank.clone() }
}

fn are_alike(a: &RankStatus, b: &RankStatus) -> bool {
    let is_near = |a: f64, b: f64| (a - b).abs() <= 0.02 + 0.2 * a.max(b);
    (&a.node, &a.cpus) == (&b.node, &b.cpus)
        && is_near(a.used_cpus, b.used_cpus)
        && is_near(a.waiting_cpus, b.waiting_cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_written_when_they_change_markedly_and_at_most_once_a_minute() {
        let mut snapshot = Snapshot::from_yaml("{kind: Node, metadata: {name: n}}");
        let mut status = TrainingJobStatus::default();
        let used = [(0, 2.0), (30, 5.0), (40, 2.1), (1, 5.0)].map(|(seconds, used_cpus)| {
            snapshot.now += Duration::from_secs(seconds);
            let mut node = JobSamples::default();
            node.ranks = vec![RankStatus { used_cpus, ..RankStatus::default() }];
            update(&snapshot, &mut status, &[&node]);
            status.ranks[0].used_cpus
        });
        assert_eq!(used, [2.0, 2.0, 2.0, 5.0]);
    }
}
