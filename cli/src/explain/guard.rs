//! Puts into words what lending costs a training job, and how its ranks fare.

use gleaner_crds::{GuardLevel, GuardStatus, RankStatus, TrainingJobStatus};

use crate::output::count;

pub(super) fn in_words(guard: &GuardStatus, budget_percent: f64) -> Vec<String> {
    let regime = &guard.regime;
    let trials = count(guard.trials, "trial");
    let signal = guard.signal.in_words();
    let cost = match guard.slowdown_percent.zip(guard.margin_percent) {
        Some((slowdown, margin)) => format!("Borrowers slow it by {slowdown}% ± {margin}"),
        None => "How much borrowers slow it is not known".into(),
    };
    let dose = match (regime.level, regime.duty_percent) {
        (GuardLevel::Soak, Some(duty)) => {
            format!(
                "offline work runs for {duty}% of the time, and for {}% also in the gaps on its cores",
                regime.soak_percent
            )
        }
        (GuardLevel::Apart, Some(duty)) => format!("offline work runs for {duty}% of the time, off its cores"),
        (level, _) => effect(level).into(),
    };
    vec![format!("{cost}, against a budget of {budget_percent}%, after {trials} by {signal}."), format!("So {dose}.")]
}

pub(super) fn effect(level: GuardLevel) -> &'static str {
    match level {
        GuardLevel::Soak => "offline work may fill the gaps on training's cores",
        GuardLevel::Apart => "offline work stays off training's cores",
        GuardLevel::NoOffline => "offline work is stopped",
        GuardLevel::OnlineFloors => "offline work is stopped, and online replicas are held back",
    }
}

pub(super) fn ranks_in_words(status: &TrainingJobStatus) -> Vec<String> {
    let Some(measured_at) = status.measured_at.as_ref().filter(|_| !status.ranks.is_empty()) else { return Vec::new() };
    let rank = |RankStatus { node, cpus, used_cpus, waiting_cpus }: &RankStatus| {
        format!(
            "On {node}, its threads on CPUs {cpus} use {used_cpus} CPUs, and on average {waiting_cpus} wait for one."
        )
    };
    let reclaims = status.reclaims.map_or("No rank has been starved of cores".into(), |reclaims| {
        let times = count(reclaims.count.try_into().unwrap_or(i32::MAX), "time");
        format!("Cores were taken back for a starved rank {times}, each within {} ms", reclaims.slowest_millis)
    });
    status.ranks.iter().map(rank).chain([format!("{reclaims}, as of {:.0}.", measured_at.0)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owner_is_told_the_cost_the_dose_and_how_each_rank_fares() {
        let status: TrainingJobStatus = gleaner_crds::yaml::from_str(
            "{guard: {signal: NvlinkBytes, trials: 12, slowdownPercent: 1.6, marginPercent: 0.3,
                regime: {level: Apart, phase: Holding, dutyPercent: 40, since: '2030-01-01T00:00:00Z', setbacks: 0}},
              ranks: [{node: gpu-1, cpus: 64-79, usedCpus: 2.5, waitingCpus: 0.02}],
              reclaims: {count: 3, slowestMillis: 24}, measuredAt: '2030-01-01T00:05:00Z'}",
        )
        .unwrap();
        assert_eq!(
            [in_words(status.guard.as_ref().unwrap(), 2.0), ranks_in_words(&status)].concat(),
            [
                "Borrowers slow it by 1.6% ± 0.3, against a budget of 2%, after 12 trials by the bytes that its GPUs send over NVLink.",
                "So offline work runs for 40% of the time, off its cores.",
                "On gpu-1, its threads on CPUs 64-79 use 2.5 CPUs, and on average 0.02 wait for one.",
                "Cores were taken back for a starved rank 3 times, each within 24 ms, as of 2030-01-01T00:05:00Z.",
            ]
        );
    }
}
