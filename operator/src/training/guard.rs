//! Updates each job's guard, and reports what it has measured.

use std::time::Duration;

use gleaner_crds::{ConditionUpdate, GuardStatus, Mode, TrainingJob};
use gleaner_policy::cores::guard::{Dose, Evidence, Observations, Phase, Regime};

use crate::cluster::Snapshot;

/// Agents keep 64 windows, and those that the evidence does not yet include must still be among them.
const WINDOWS_BETWEEN_CHECKPOINTS: u32 = 48;
/// A new leader lacks at most this much of the evidence, none of which had moved the estimate.
const LONGEST_UNWRITTEN: Duration = Duration::from_hours(6);
const CAUTIOUS: &str = "so at most a quarter of the idle cores, or four, are lent";

pub fn is_enforced(snapshot: &Snapshot, job: &TrainingJob) -> bool {
    job.spec.mode.min(snapshot.config.mode) == Mode::Enforce
}

fn stored(job: &TrainingJob) -> Option<&GuardStatus> {
    job.status.as_ref()?.guard.as_ref()
}

pub fn regime(job: &TrainingJob) -> Regime {
    stored(job).map(|guard| guard.regime.to_policy()).unwrap_or_default()
}

/// A checkpoint holds evidence that is newer than a job's status, so that a steady job costs no writes.
pub(super) struct Checkpoint {
    /// It continues the stored evidence that ends at this time, and no other.
    follows: Duration,
    evidence: Evidence,
}

/// Returns the guard's status as it should be stored, and the checkpoint for the next call.
pub(super) fn update(
    snapshot: &Snapshot,
    job: &TrainingJob,
    checkpoint: Option<Checkpoint>,
    nodes: &[Observations],
) -> (Option<GuardStatus>, Option<Checkpoint>) {
    let written = stored(job).map(GuardStatus::evidence).unwrap_or_default();
    let follows = written.until;
    let checkpoint = checkpoint.filter(|checkpoint| checkpoint.follows == follows);
    let known = checkpoint.as_ref().map_or(written, |checkpoint| checkpoint.evidence.clone());
    let known_until = known.until;
    let next = next(snapshot, job, known, nodes);
    match stored(job).zip(next.as_ref()) {
        Some((old, new)) if !is_worth_writing(job, old, new) => {
            let evidence = new.evidence();
            let newer_by = evidence.until.abs_diff(known_until);
            let is_due = regime(job).window.is_some_and(|window| newer_by >= window * WINDOWS_BETWEEN_CHECKPOINTS);
            (Some(old.clone()), if is_due { Some(Checkpoint { follows, evidence }) } else { checkpoint })
        }
        // The checkpoint stays, since the write may fail.
        _ => (next, checkpoint),
    }
}

/// Returns the guard's next status. It is `None` unless the mode is `Enforce`, and for a job that has no signal and of
/// which nothing has been learned.
fn next(snapshot: &Snapshot, job: &TrainingJob, mut evidence: Evidence, nodes: &[Observations]) -> Option<GuardStatus> {
    if !is_enforced(snapshot, job) {
        return None;
    }
    let now = Duration::from_secs(snapshot.now.as_second().max(0) as u64);
    let regime = regime(job).next(now, job.spec.max_slowdown.share(), &mut evidence, nodes);
    let has_learned = regime != Regime::default() || !evidence.until.is_zero();
    let signal = nodes.iter().filter_map(|node| node.signal).map(|(signal, _)| signal).min();
    let signal = signal.map(Into::into).or(stored(job).filter(|_| has_learned).map(|it| it.signal))?;
    let estimate = regime.slowdown(&evidence);
    let percent = |share: f64| (share * 1e3).round() / 10.0 + 0.0;
    Some(GuardStatus {
        signal,
        regime: regime.into(),
        trials: evidence.trials.try_into().unwrap_or(i32::MAX),
        slowdown_percent: estimate.map(|estimate| percent(estimate.mean.exp_m1())),
        margin_percent: estimate.map(|estimate| percent(estimate.margin())),
        evidence: Some((&evidence).into()),
    })
}

/// Returns true if the new status should be written. While a regime holds, an estimate that moves within its own margin
/// is not worth a write.
fn is_worth_writing(job: &TrainingJob, old: &GuardStatus, new: &GuardStatus) -> bool {
    let regime = new.regime.to_policy();
    let unwritten = new.evidence().until.abs_diff(old.evidence().until);
    let has_moved = match (old.slowdown_percent.zip(old.margin_percent), new.slowdown_percent) {
        (Some((before, margin)), Some(after)) => (after - before).abs() > margin.max(job.spec.max_slowdown.0 / 4.0),
        (before, after) => before.is_some() != after.is_some(),
    };
    has_moved
        || (old.signal, &old.regime) != (new.signal, &new.regime)
        || judge(job, old).reason != judge(job, new).reason
        || (new.trials != old.trials && (regime.phase != Phase::Holding || new.trials >= old.trials.saturating_mul(2)))
        || unwritten >= LONGEST_UNWRITTEN
}

fn within_budget(holds: impl Into<Option<bool>>, reason: &str, message: impl ToString) -> ConditionUpdate {
    ConditionUpdate::new("WithinBudget", holds, reason, message)
}

pub(super) fn condition(snapshot: &Snapshot, job: &TrainingJob, status: Option<&GuardStatus>) -> ConditionUpdate {
    let progress = job.spec.progress.as_ref();
    if let Some(Err(why)) = progress.and_then(|progress| Some(progress.log.as_ref()?.compile())) {
        return within_budget(None, "InvalidPattern", format!("spec.progress.log.pattern is not used: {why}"));
    }
    match status {
        Some(status) => judge(job, status),
        None if !is_enforced(snapshot, job) => within_budget(None, "NoSignal", "slowdown is measured only in Enforce"),
        None if progress.is_some() => within_budget(
            None,
            "NoProgress",
            format!("the cost is not measured, {CAUTIOUS}: spec.progress cannot be read, or does not move every 100 s"),
        ),
        None => within_budget(
            None,
            "NoSignal",
            format!(
                "the cost is not measured, {CAUTIOUS}: nothing in the job's log, network traffic or GPU counters \
                moves steadily with its steps. Log the step number at least every 100 s, or add spec.progress"
            ),
        ),
    }
}

fn judge(job: &TrainingJob, status: &GuardStatus) -> ConditionUpdate {
    let regime = status.regime.to_policy();
    let signal = status.signal.in_words();
    let covers_online = Regime::covers_online(&status.evidence());
    let Some((slowdown, margin)) = status.slowdown_percent.zip(status.margin_percent) else {
        return match regime.is_measured {
            true => within_budget(
                None,
                "TooFewTrials",
                format!("borrowers have not yet run enough to tell their cost by {signal}"),
            ),
            false => {
                within_budget(None, "NoProgress", format!("there is no longer any movement in {signal}, {CAUTIOUS}"))
            }
        };
    };
    let measured = format!("borrowers cost {slowdown:.1}% ± {margin:.1}, going by {signal}");
    let budget = job.spec.max_slowdown.0;
    match () {
        () if slowdown > budget => within_budget(false, "OverBudget", measured),
        () if !covers_online => within_budget(
            None,
            "Uncertain",
            format!("{measured}, apart from online replicas, whose load has not varied enough to tell"),
        ),
        () if regime.dose == Dose::NONE => {
            within_budget(true, "OfflineStopped", format!("offline work is stopped; other {measured}"))
        }
        () if slowdown + margin <= budget => within_budget(true, "Measured", measured),
        () => within_budget(None, "Uncertain", measured),
    }
}

#[cfg(test)]
mod tests {
    use gleaner_crds::{GuardLevel, ProgressSignal, TrainingJobStatus};
    use gleaner_policy::cores::guard::{Load, Signal, Window};

    use super::*;

    const WINDOW: Duration = Duration::from_millis(16_384);

    struct Job(Snapshot, TrainingJob);

    impl Job {
        fn new(spec: &str) -> Self {
            let snapshot = Snapshot::from_yaml(&format!(
                "{{kind: TrainingJob, metadata: {{name: j}}, spec: {{selector: {{matchLabels: {{app: train}}}}, {spec}}}}}"
            ));
            let job = TrainingJob::clone(&snapshot.all.training_jobs[0]);
            Self(snapshot, job)
        }

        /// Runs one pass of the operator, through the stored form of the status, and returns the condition.
        fn pass(&mut self, nodes: &[Observations]) -> ConditionUpdate {
            let guard = next(&self.0, &self.1, stored(&self.1).map(GuardStatus::evidence).unwrap_or_default(), nodes);
            let status = serde_json::to_string(&TrainingJobStatus { guard, ..TrainingJobStatus::default() }).unwrap();
            self.1.status = serde_json::from_str(&status).unwrap();
            condition(&self.0, &self.1, stored(&self.1))
        }

        /// Returns a node on which offline work ran in every other one of the last windows, at this cost.
        fn node(&self, trials: u32, cost: f64) -> Observations {
            let first = Duration::from_secs(self.0.now.as_second() as u64) - WINDOW * 64;
            let window = |number: u32| Window {
                start: first + WINDOW * number,
                load: Load { offline: f64::from(number.is_multiple_of(2)), ..Load::default() },
                change: Some(if number.is_multiple_of(2) { cost } else { -cost }),
                is_stalled: false,
                apart_yield: 1.0,
            };
            Observations { signal: Some((Signal::Log, WINDOW / 32)), windows: (0..trials * 2).map(window).collect() }
        }

        fn after(trials: u32, cost: f64, nodes: usize) -> (Self, ConditionUpdate) {
            let mut job = Self::new("");
            job.pass(&[job.node(0, cost)]);
            let condition = job.pass(&vec![job.node(trials, cost); nodes]);
            (job, condition)
        }
    }

    #[test]
    fn with_no_signal_the_status_says_what_is_lent_and_what_to_add() {
        let condition = Job::new("").pass(&[Observations::default()]);
        assert!(
            condition.reason == "NoSignal"
                && condition.message.contains("a quarter")
                && condition.message.contains("spec.progress")
        );
        assert_eq!(Job::new("progress: {log: {pattern: 'step (.*)'}}").pass(&[]).reason, "NoProgress");
    }

    #[test]
    fn a_pattern_that_cannot_be_used_is_named_with_the_cause() {
        for (pattern, cause) in [("step (", "unclosed group"), ("step", "no group"), ("(\\w{999}){999}", "size limit")]
        {
            let condition = Job::new(&format!("progress: {{log: {{pattern: '{pattern}'}}}}")).pass(&[]);
            assert!(condition.reason == "InvalidPattern" && condition.message.contains(cause), "{condition:?}");
        }
    }

    #[test]
    fn many_nodes_that_saw_the_same_two_pauses_are_too_little_evidence() {
        let (job, condition) = Job::after(2, 0.0, 16);
        assert_eq!((stored(&job.1).unwrap().trials, condition.reason.as_str()), (2, "TooFewTrials"));
    }

    #[test]
    fn evidence_sets_the_dose_and_is_counted_once() {
        let (mut job, condition) = Job::after(30, 0.005, 1);
        let status = stored(&job.1).unwrap().clone();
        assert_eq!(
            (status.signal, status.slowdown_percent, condition.reason.as_str()),
            (ProgressSignal::Log, Some(0.5), "Measured")
        );
        assert_eq!(status.regime.duty_percent, Some(97.5));
        job.pass(&[job.node(30, 0.005)]);
        assert!(stored(&job.1).unwrap().trials == 30 && !is_worth_writing(&job.1, &status, stored(&job.1).unwrap()));

        assert!((0.17..0.2).contains(&regime(&Job::after(30, 0.1, 1).0.1).dose.duty));
        let (job, condition) = Job::after(3, 0.7, 1);
        assert_eq!(
            (stored(&job.1).unwrap().regime.level, condition.reason.as_str()),
            (GuardLevel::NoOffline, "OfflineStopped")
        );
    }

    #[test]
    fn a_steady_job_is_seldom_written_and_loses_no_trial() {
        const PASSES: i32 = 600;
        let (mut job, _) = Job::after(32, 0.005, 1);
        let (mut checkpoint, mut writes) = (None, 0);
        let start = job.0.now;
        for pass in 1..=PASSES {
            // Each pass sees four new trials.
            job.0.now = start + WINDOW * 8 * pass as u32;
            let mut node = job.node(32, 0.005);
            let first = Duration::from_secs(start.as_second() as u64) + WINDOW * 8 * pass as u32 - WINDOW * 64;
            (0..).zip(&mut node.windows).for_each(|(number, window)| window.start = first + WINDOW * number);
            let guard;
            (guard, checkpoint) = update(&job.0, &job.1, checkpoint, &[node]);
            writes += i32::from(guard.as_ref() != stored(&job.1));
            job.1.status = Some(TrainingJobStatus { guard, ..TrainingJobStatus::default() });
        }
        let guard = stored(&job.1).unwrap();
        let passes_written = (guard.evidence().until.as_secs() - start.as_second() as u64).div_ceil(131) as i32;
        assert!(writes <= 10, "{writes} writes");
        assert!(PASSES - passes_written <= 165, "the status is over six hours old");
        assert!((guard.trials - 32 - 4 * passes_written).abs() <= 4, "{} trials", guard.trials);
    }

    #[test]
    fn a_checkpoint_of_other_evidence_than_the_stored_is_dropped() {
        let (job, _) = Job::after(30, 0.1, 1);
        let stale = Checkpoint { follows: Duration::ZERO, evidence: Evidence::default() };
        let (guard, checkpoint) = update(&job.0, &job.1, Some(stale), &[job.node(30, 0.1)]);
        assert!(guard.as_ref() == stored(&job.1) && checkpoint.is_none());
    }

    #[test]
    fn losing_the_signal_lends_no_more_than_before() {
        let (mut job, _) = Job::after(30, 0.1, 1);
        let before = regime(&job.1);
        assert_eq!(job.pass(&[]).reason, "NoProgress");
        assert_eq!(regime(&job.1), Regime { is_measured: false, ..before });
    }

    #[test]
    fn evidence_outlives_an_agents_restart_even_with_no_trial() {
        let mut job = Job::new("");
        let mut node = job.node(4, 0.0);
        node.windows
            .iter_mut()
            .for_each(|window| window.load = Load { online: window.load.offline, ..Load::default() });
        (0..2).for_each(|_| _ = job.pass(std::slice::from_ref(&node)));
        let before = stored(&job.1).unwrap().evidence();
        job.pass(&[]);
        assert!(before.trials == 0 && before.online > 0.0);
        assert!((stored(&job.1).unwrap().evidence().online - before.online).abs() < 1e-9);
    }
}
