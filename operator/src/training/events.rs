//! Tells a job's owner, in their own namespace, when lending starts, backs off and stops, and when the job ends.

use gleaner_crds::TrainingJobStatus;
use gleaner_policy::cores::guard::{Dose, Regime};

use crate::workload::jobs::{JobState, progress};

/// A cut that leaves at least this share of the duty is fine tuning, and gets no Event.
const NOTABLE_CUT: f64 = 0.75;

#[derive(Debug, PartialEq)]
pub(super) struct Announcement {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

pub(super) fn between(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Vec<Announcement> {
    of_condition(old, new).into_iter().chain(of_guard(old, new)).chain(of_end(old, new)).collect()
}

fn announce(reason: &'static str, message: impl Into<String>) -> Option<Announcement> {
    Some(Announcement { is_warning: reason == "Failed", reason, message: message.into() })
}

fn of_condition(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Option<Announcement> {
    let was_lending = old.conditions.iter().any(|it| it.type_ == "Lending" && it.status == "True");
    let lending = new.conditions.iter().find(|condition| condition.type_ == "Lending")?;
    match (was_lending, lending.status == "True") {
        (false, true) => announce("LendingStarted", "The cores that this job leaves idle are on offer to inference."),
        (true, false) => announce("LendingStopped", format!("Nothing is lent: {}.", lending.message)),
        _ => None,
    }
}

fn of_end(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Option<Announcement> {
    match progress(None, &new.conditions) {
        _ if progress(None, &old.conditions).has_ended() => None,
        JobState::Complete => announce("Completed", "Every worker has succeeded."),
        JobState::Failed(_, why) => announce("Failed", format!("The job has failed: {why}")),
        _ => None,
    }
}

fn of_guard(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Option<Announcement> {
    let before = old.guard.as_ref().map(|guard| guard.regime.to_policy()).unwrap_or_default();
    let after = new.guard.as_ref()?.regime.to_policy();
    let percent = |regime: Regime| (regime.dose.duty * 100.0).round();
    match after.online.most {
        Some(most) if before.online.most != Some(most) => announce(
            if most == 0.0 { "LendingStopped" } else { "LendingReduced" },
            format!(
                "Online replicas slowed this job by more than maxSlowdown. They may now have {:.0}% of a node's cores.",
                most * 100.0
            ),
        ),
        _ if before.dose != Dose::NONE && after.dose == Dose::NONE => {
            announce("LendingStopped", "Offline work is stopped, since no useful amount of it fits within maxSlowdown.")
        }
        _ if before.dose == Dose::NONE && after.dose != Dose::NONE => {
            announce("LendingStarted", format!("Offline work is tried again, for {}% of the time.", percent(after)))
        }
        _ if before.is_measured && after.dose.duty < before.dose.duty * NOTABLE_CUT => announce(
            "LendingReduced",
            format!(
                "To keep within maxSlowdown, offline work runs for {}% of the time, down from {}%.",
                percent(after),
                percent(before)
            ),
        ),
        _ if before.is_measured && !after.is_measured => {
            announce("LendingReduced", "This job's progress can no longer be seen, so only the cautious share is lent.")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use gleaner_crds::{ConditionUpdate, GuardStatus, ProgressSignal, conditions};
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    fn status((is_lending, duty): (bool, f64)) -> TrainingJobStatus {
        let regime = Regime { is_measured: true, dose: Dose { duty, soak: 0.0 }, ..Regime::default() }.into();
        let signal = ProgressSignal::Log;
        let slowdown_percent = None;
        let margin_percent = None;
        TrainingJobStatus {
            guard: Some(GuardStatus { signal, regime, trials: 0, slowdown_percent, margin_percent, evidence: None }),
            conditions: conditions(
                vec![ConditionUpdate::new("Lending", is_lending, "", "")],
                &[],
                1,
                Timestamp::UNIX_EPOCH,
            ),
            ..TrainingJobStatus::default()
        }
    }

    #[test]
    fn a_jobs_end_is_told_once() {
        let told = |end: JobState| {
            let conditions = conditions(end.updates(), &[], 1, Timestamp::UNIX_EPOCH);
            let ended = TrainingJobStatus { conditions, ..TrainingJobStatus::default() };
            assert_eq!(between(&ended, &ended), []);
            between(&TrainingJobStatus::default(), &ended).pop().map(|it| (it.reason, it.is_warning))
        };
        let ends = [JobState::Running, JobState::Complete, JobState::Failed("WorkerFailed", "oom".into())];
        assert_eq!(ends.map(told), [None, Some(("Completed", false)), Some(("Failed", true))]);
    }

    #[test]
    fn starts_cuts_and_stops_are_told_and_fine_tuning_is_not() {
        let story =
            [(false, 0.1), (true, 0.1), (true, 0.9), (true, 0.8), (true, 0.3), (true, 0.0), (true, 0.1), (false, 0.1)];
        let told = story.map(status).windows(2).flat_map(|pair| between(&pair[0], &pair[1])).collect::<Vec<_>>();
        let reasons: Vec<_> = told.iter().map(|it| it.reason.trim_start_matches("Lending")).collect();
        assert_eq!(reasons, ["Started", "Reduced", "Stopped", "Started", "Stopped"]);
        assert!(told[1].message.ends_with("30% of the time, down from 80%."));
    }
}
