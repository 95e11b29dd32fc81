//! Each namespace's core-time on this node: what its borrowers were given and used, and what its trainers lent.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use gleaner_crds::{Mode, PlannedJob};
use gleaner_node::cores::BorrowerReport;
use gleaner_policy::cores::{cpuset::CpuSet, topology::Topology};
use gleaner_telemetry::Component;
use prometheus::CounterVec;

use super::State;

/// A namespace's series outlive its last pod by this long, so that their last values are scraped.
const LINGER: Duration = Duration::from_secs(600);

pub(super) struct Accounts {
    lent: Lingering,
    used: Lingering,
    credited: Lingering,
    /// Each borrower's UID maps to its CPU time at the last entry.
    cpu_times: HashMap<String, Duration>,
}

impl Accounts {
    pub fn new(component: &Component) -> Self {
        let counter =
            |name, help, labels| Lingering { counter: component.counter(name, help, labels), added_at: HashMap::new() };
        let lent = "Core-time that borrowers were given, used or not. Gaps on training's cores do not count.";
        let used = "Core-time that borrowers used, the gaps on training's cores included.";
        let credited = "A namespace's trainers' share of the core-time that was used, or in Observe of the surplus.";
        Self {
            lent: counter("gleaner_lent_core_seconds_total", lent, &["borrower_namespace", "zone"]),
            used: counter("gleaner_used_core_seconds_total", used, &["borrower_namespace"]),
            credited: counter("gleaner_credited_core_seconds_total", credited, &["training_namespace", "mode"]),
            cpu_times: HashMap::new(),
        }
    }

    /// Accounts for the `seconds` since the last entry.
    pub fn enter(&mut self, state: &State, topology: &Topology, seconds: f64) {
        let plan = &state.planned.spec.cores;
        let report = &state.report;
        let in_force = |borrower: &BorrowerReport| borrower.grant.within(report.restraint.reach);
        let holders = |core: CpuSet| report.borrowers.iter().filter(|it| in_force(it).overlaps(&core)).count();
        let before = std::mem::take(&mut self.cpu_times);
        let mut uses = Vec::new();
        for (pod, borrower) in plan.borrowers.iter().map(|planned| &planned.pod).zip(&report.borrowers) {
            for (zone, cpus) in [("online", report.partition.online), ("offline", report.partition.offline)] {
                let held = topology.cores.iter().filter(|core| core.cpus.overlaps(&(in_force(borrower) & cpus)));
                // A core that several share is split between them.
                let cores: f64 = held.map(|core| 1.0 / holders(core.cpus) as f64).sum();
                self.lent.add(&[&pod.namespace, zone], cores * seconds);
            }
            let cpu_time = borrower.cpu_time.saturating_sub(before.get(&pod.uid).copied().unwrap_or_default());
            self.cpu_times.insert(pod.uid.clone(), borrower.cpu_time);
            // Two busy threads of one core are still one core.
            let used = cpu_time.as_secs_f64().min(topology.count_cores(borrower.grant.cpus()) as f64 * seconds);
            uses.push(used);
        }
        // Borrowers that share cores cannot use more between them than there are.
        let granted: CpuSet = report.borrowers.iter().map(|borrower| borrower.grant.cpus()).collect();
        scale_down_to(topology.count_cores(granted) as f64 * seconds, &mut uses);
        plan.borrowers.iter().zip(&uses).for_each(|(planned, used)| self.used.add(&[&planned.pod.namespace], *used));
        let (mode, lent) = match plan.mode {
            Mode::Enforce => ("Enforce", uses.iter().sum()),
            _ => ("Observe", state.surplus_cores(topology) as f64 * seconds),
        };
        let idle: Vec<_> = plan.jobs.iter().map(|job| idle_request(state, job)).collect();
        for (job, share) in plan.jobs.iter().zip(shares(&idle)) {
            self.credited.add(&[job.name.split('/').next().unwrap_or_default(), mode], lent * share);
        }
        [&mut self.lent, &mut self.used, &mut self.credited].into_iter().for_each(Lingering::forget_the_gone);
    }
}

fn scale_down_to(most: f64, amounts: &mut [f64]) {
    let total: f64 = amounts.iter().sum();
    if total > most {
        amounts.iter_mut().for_each(|amount| *amount *= most / total);
    }
}

/// Returns how many of the CPUs that a job has requested here it leaves idle. It is `None` if the job keeps them.
fn idle_request(state: &State, job: &PlannedJob) -> Option<f64> {
    let plan = &state.planned.spec.cores;
    let lends = plan.trainers.iter().filter(|it| job.pods.contains(&it.pod) && it.mode >= plan.mode && !it.warming_up);
    let requested = lends.map(|trainer| trainer.requested_millicpus as f64 / 1e3).reduce(|sum, cpus| sum + cpus)?;
    let ranks = state.samples.jobs.get(&job.uid).into_iter().flat_map(|samples| &samples.ranks);
    Some((requested - ranks.map(|rank| rank.used_cpus).sum::<f64>()).max(0.0))
}

/// Splits the credit by idle requests. Jobs that have none, as when they request no CPU, share it equally.
fn shares(idle_requests: &[Option<f64>]) -> Vec<f64> {
    let lending = || idle_requests.iter().flatten();
    let total: f64 = lending().sum();
    let share = |idle: f64| if total > 0.0 { idle / total } else { 1.0 / lending().count() as f64 };
    idle_requests.iter().map(|idle| idle.map_or(0.0, share)).collect()
}

struct Lingering {
    counter: CounterVec,
    added_at: HashMap<Vec<String>, Instant>,
}

impl Lingering {
    fn add(&mut self, labels: &[&str], amount: f64) {
        self.counter.with_label_values(labels).inc_by(amount);
        self.added_at.insert(labels.iter().map(ToString::to_string).collect(), Instant::now());
    }

    fn forget_the_gone(&mut self) {
        for (labels, _) in self.added_at.extract_if(|_, at| at.elapsed() > LINGER) {
            _ = self.counter.remove_label_values(&labels);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn borrowers_that_share_cores_use_no_more_than_those_between_them() {
        let mut uses = [3.0, 1.0];
        scale_down_to(8.0, &mut uses);
        assert_eq!(uses, [3.0, 1.0]);
        scale_down_to(2.0, &mut uses);
        assert_eq!(uses, [1.5, 0.5]);
    }

    #[test]
    fn credit_follows_idle_requests_and_a_job_that_keeps_its_cores_gets_none() {
        assert_eq!(shares(&[Some(6.0), Some(2.0), Some(0.0), None]), [0.75, 0.25, 0.0, 0.0]);
        assert_eq!(shares(&[Some(0.0), None, Some(0.0)]), [0.5, 0.0, 0.5]);
        assert_eq!(shares(&[None]), [0.0]);
    }
}
