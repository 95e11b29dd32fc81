//! Moves each job's guard on, and tells what it has measured.

use std::time::Duration;

use gleaner_crds::{Finding, GuardPhase, GuardStatus, Mode, ProgressSignal, TrainingJob, names};
use gleaner_policy::guard::{Estimate, Level, Observations, Regime};

use super::selected_pods;
use crate::cluster::{Snapshot, pods};

/// Utilisation does not show where steps end, so pauses are sized for long ones.
const ASSUMED_GPU_STEP: Duration = Duration::from_secs(5);

/// With several GPUs, utilisation says nothing: NCCL shows 100% while it waits.
pub fn signal(snapshot: &Snapshot, job: &TrainingJob) -> Option<ProgressSignal> {
    let gpus: Vec<_> = selected_pods(snapshot, job).map(|pod| pods::requested(pod, names::NVIDIA_GPU)).collect();
    match job.spec.progress {
        _ if job.spec.mode.min(snapshot.config.mode) != Mode::Enforce => None,
        Some(_) => Some(ProgressSignal::Counter),
        None => (gpus == [1.0]).then_some(ProgressSignal::GpuUtilisation),
    }
}

/// The status is where the regime is kept, so that it outlives the operator.
pub fn regime(job: &TrainingJob) -> Regime {
    let status = job.status.as_ref().and_then(|status| status.guard.as_ref());
    status.map(|guard| guard.regime.to_policy()).unwrap_or_default()
}

/// `None` for a job whose progress is not measured.
pub(super) fn next(snapshot: &Snapshot, job: &TrainingJob, mut nodes: Vec<Observations>) -> Option<GuardStatus> {
    let signal = signal(snapshot, job)?;
    for node in nodes.iter_mut().filter(|_| signal == ProgressSignal::GpuUtilisation) {
        node.step = node.step.map(|step| step.max(ASSUMED_GPU_STEP));
    }
    let now = Duration::from_secs(snapshot.now.as_second().max(0) as u64);
    let regime = regime(job).next(now, job.spec.max_slowdown.share(), &nodes);
    let estimate = regime.estimate(&nodes).filter(|_| regime.schedule().is_some());
    let sound = estimate.filter(|estimate| estimate.margin.is_finite());
    let percent = |share: f64| (share * 1e3).round() / 10.0 + 0.0;
    Some(GuardStatus {
        signal,
        regime: regime.into(),
        trials: estimate.map_or(0, |estimate| estimate.trials as i32),
        slowdown_percent: sound.map(|estimate| percent(estimate.slowdown)),
        margin_percent: sound.map(|estimate| percent(estimate.margin)),
    })
}

/// While a level holds, an estimate that moves within its own margin is not worth a write.
pub(super) fn is_news(job: &TrainingJob, old: Option<&GuardStatus>, new: Option<&GuardStatus>) -> bool {
    let Some((old, new)) = old.zip(new) else { return true };
    let Some((before, after)) = estimate(old).zip(estimate(new)) else { return true };
    (old.signal, &old.regime, finding(job, Some(old)).reason)
        != (new.signal, &new.regime, finding(job, Some(new)).reason)
        || new.regime.phase != GuardPhase::Holding
        || after.trials >= before.trials * 2
        || (after.slowdown - before.slowdown).abs() > before.margin.max(job.spec.max_slowdown.share() / 4.0)
}

pub(super) fn finding(job: &TrainingJob, status: Option<&GuardStatus>) -> Finding {
    let finding = |holds: Option<bool>, reason, message: &str| Finding::new("WithinBudget", holds, reason, message);
    let Some(status) = status else {
        let why = "slowdown is measured in Enforce, for a job with spec.progress or with one GPU";
        return finding(None, "NoSignal", &format!("{why}; offline work stays off training's cores"));
    };
    let (regime, budget) = (status.regime.to_policy(), job.spec.max_slowdown.share());
    match estimate(status) {
        _ if regime.level_in_force() >= Level::NoOffline => {
            finding(Some(true), "OfflineStopped", "offline work was over budget at every level, so none runs")
        }
        _ if regime.window.is_none() => finding(
            None,
            "NoProgress",
            "no agent reports that the signal moves at least every 50 s; offline work stays off training's cores",
        ),
        None => finding(None, "TooFewTrials", "offline work has not yet been paused often enough to tell its cost"),
        Some(estimate) => {
            let (slowdown, margin) = (estimate.slowdown * 100.0, estimate.margin * 100.0);
            let message = format!("offline work costs {slowdown:.1}% ± {margin:.1}; online work is not measured");
            match (estimate.is_within(budget), estimate.slowdown > budget) {
                (true, _) => finding(Some(true), "Measured", &message),
                (_, true) => finding(Some(false), "OverBudget", &message),
                _ => finding(None, "Uncertain", &message),
            }
        }
    }
}

pub fn estimate(status: &GuardStatus) -> Option<Estimate> {
    let (slowdown, margin) = (status.slowdown_percent? / 100.0, status.margin_percent? / 100.0);
    Some(Estimate { slowdown, margin, trials: status.trials as usize })
}

#[cfg(test)]
mod tests {
    use gleaner_crds::GuardLevel;
    use gleaner_policy::guard::Trial;

    use super::*;

    const COUNTER: &str = "progress: {prometheus: {port: 9400, metric: steps}}";
    const TRYING: &str = "guard: {signal: Counter, trials: 0, \
        regime: {level: Apart, phase: Trying, window: 32.768s, since: '2030-01-01T00:00:00Z', setbacks: 0}}";

    /// The new status, and its condition's reason. Each node saw these slowdowns.
    fn judge(spec: &str, status: &str, gpus: u32, nodes: &[&[f64]]) -> (Option<GuardStatus>, String) {
        let snapshot = Snapshot::from_yaml(&format!(
            "{{kind: TrainingJob, metadata: {{name: j, namespace: a}}, status: {{{status}}},
               spec: {{selector: {{matchLabels: {{app: train}}}}, {spec}}}}}
---
{{kind: Pod, metadata: {{name: p, namespace: a, labels: {{app: train}}}},
  spec: {{nodeName: n, containers: [{{name: c, resources: {{limits: {{nvidia.com/gpu: {gpus}}}}}}}]}}}}"
        ));
        let trial = |(index, slowdown): (u64, &f64)| Trial {
            at: Duration::from_secs(snapshot.now.as_second() as u64 - index),
            level: Some(Level::Soak),
            slowdown: Some(*slowdown),
        };
        let node = |values: &&[f64]| Observations {
            step: Some(Duration::from_millis(500)),
            trials: (1..).zip(*values).map(trial).collect(),
            waiting: 0.0,
        };
        let job = &snapshot.all.training_jobs[0];
        let status = next(&snapshot, job, nodes.iter().map(node).collect());
        (status.clone(), finding(job, status.as_ref()).reason)
    }

    fn stage(status: Option<GuardStatus>) -> (GuardLevel, GuardPhase) {
        status.map(|status| (status.regime.level, status.regime.phase)).unwrap()
    }

    #[test]
    fn utilisation_is_a_signal_only_with_one_gpu_and_then_pauses_are_long() {
        assert_eq!(judge("", "", 2, &[&[]]), (None, "NoSignal".into()));
        assert_eq!(judge(&format!("{COUNTER}, mode: Observe"), "", 1, &[&[]]).0, None);
        let status = judge("", "", 1, &[&[]]).0.unwrap();
        assert_eq!((status.signal, status.regime.window.unwrap().0.as_secs()), (ProgressSignal::GpuUtilisation, 262));
    }

    #[test]
    fn many_nodes_that_saw_the_same_two_pauses_are_too_little_evidence() {
        let (status, reason) = judge(COUNTER, TRYING, 8, &[[0.0, 0.001].as_slice(); 16]);
        assert_eq!((status.clone().unwrap().slowdown_percent, reason.as_str()), (None, "TooFewTrials"));
        assert_eq!(stage(status), (GuardLevel::Apart, GuardPhase::Trying));
    }

    #[test]
    fn evidence_moves_the_level_either_way() {
        let (status, reason) = judge(COUNTER, TRYING, 8, &[&[0.004, 0.005, 0.005, 0.005, 0.006], &[]]);
        assert_eq!((status.clone().unwrap().slowdown_percent, reason.as_str()), (Some(0.5), "Measured"));
        assert_eq!(stage(status), (GuardLevel::Soak, GuardPhase::Holding));
        assert_eq!(
            stage(judge(COUNTER, TRYING, 8, &[&[0.09, 0.1, 0.11]]).0),
            (GuardLevel::Apart, GuardPhase::Checking)
        );
    }

    #[test]
    fn without_agents_answers_nothing_soaks() {
        let (status, reason) = judge(COUNTER, &TRYING.replace("Apart, phase: Trying", "Soak, phase: Holding"), 8, &[]);
        assert_eq!((stage(status), reason.as_str()), ((GuardLevel::Apart, GuardPhase::Holding), "NoProgress"));
    }
}
