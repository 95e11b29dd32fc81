//! Decides when a rollout has failed, and when it is tried again.

use std::time::Duration;

use gleaner_crds::{Rollout, RolloutFailure, Span};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

/// The cause of a failure can pass with no edit, as when a Secret is made or cores come free. So a rollout is tried again.
const FIRST_PAUSE: Duration = Duration::from_mins(5);
const LONGEST_PAUSE: Duration = Duration::from_hours(4);
/// A reclaimed replica is evicted after a minute, so its successor cannot wait for the deadline.
const SUCCESSOR_WITHIN: Duration = Duration::from_secs(30);

pub(super) const REPLICA_FAILED: &str = "ReplicaFailed";

/// An observation holds what one pass sees of a rollout that has not finished.
#[derive(Clone, Default)]
pub(super) struct Observation {
    /// This many replicas of the new revision are on a node.
    pub placed: usize,
    /// This many of those are ready.
    pub ready: usize,
    /// The rollout waits for something that is no fault of the new revision, so the deadline does not run.
    pub is_waiting: bool,
    /// Training has taken the cores of an old replica.
    pub needs_successor: bool,
    /// These are the last words of a new replica that cannot start, when there is nowhere else to try.
    pub crash: Option<String>,
    /// This says what the rollout waits for.
    pub obstacle: String,
    pub can_roll_back: bool,
}

/// Returns the rollout with a new attempt begun, if its pause is over.
pub(super) fn resume(rollout: Rollout, now: Timestamp) -> Rollout {
    match &rollout.retry_time {
        Some(retry) if retry.0 <= now => Rollout { progress: 0, retry_time: None, ..rollout },
        _ => rollout,
    }
}

pub(super) fn advance(mut rollout: Rollout, seen: &Observation, deadline: Span, now: Timestamp) -> Rollout {
    // The API server keeps whole seconds, and a status must compare equal to its stored self.
    let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
    let progress = (seen.placed + seen.ready) as i32;
    let since = rollout.progress_time.filter(|_| progress <= rollout.progress).map_or(now, |time| time.0);
    rollout.progress_time = (!seen.is_waiting).then_some(Time(since));
    rollout.progress = rollout.progress.max(progress);

    let idle = if seen.is_waiting { Duration::ZERO } else { now.duration_since(since).try_into().unwrap_or_default() };
    let Some(failure) = failure(seen, idle, deadline) else { return rollout };
    if seen.can_roll_back {
        rollout.failed_attempts += i32::from(rollout.progress > 0);
        let doublings = (rollout.failed_attempts - 1).clamp(0, 16) as u32;
        let pause = (FIRST_PAUSE * 2u32.pow(doublings)).min(LONGEST_PAUSE);
        return Rollout { progress_time: None, failure: Some(failure), retry_time: Some(Time(now + pause)), ..rollout };
    }
    // With nothing to go back to, the attempt goes on. A replica's own words say more than the deadline does.
    let kept = rollout.failure.filter(|_| seen.crash.is_none());
    Rollout { failure: kept.or(Some(failure)), ..rollout }
}

fn failure(seen: &Observation, idle: Duration, deadline: Span) -> Option<RolloutFailure> {
    let Observation { obstacle, .. } = seen;
    let (reason, message) = if let Some(crash) = &seen.crash {
        (REPLICA_FAILED, crash.clone())
    } else if seen.can_roll_back && seen.needs_successor && seen.placed == 0 && idle >= SUCCESSOR_WITHIN {
        ("NoRoom", format!("training took an old replica's cores, and no new one could be placed: {obstacle}"))
    } else if !seen.is_waiting && idle >= deadline.0 {
        (
            "ProgressDeadlineExceeded",
            format!("there was no progress for {deadline} (spec.progressDeadline): {obstacle}"),
        )
    } else {
        return None;
    };
    Some(RolloutFailure { reason: reason.into(), message })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(60 * minute).unwrap()
    }

    fn step(rollout: Rollout, minute: i64, seen: &Observation) -> Rollout {
        advance(resume(rollout, at(minute)), seen, Span(Duration::from_mins(10)), at(minute))
    }

    /// Returns the first minute at which the rollout has failed, and the reason.
    fn first_failure(seen_at: impl Fn(i64) -> Observation) -> Option<(i64, String)> {
        let mut rollout = Rollout::default();
        (0..100).find_map(|minute| {
            rollout = step(rollout.clone(), minute, &Observation { can_roll_back: true, ..seen_at(minute) });
            Some((minute, rollout.failure.clone()?.reason))
        })
    }

    #[test]
    fn the_deadline_counts_from_the_last_progress_and_not_while_waiting() {
        let late = |minute| Some((minute, "ProgressDeadlineExceeded".to_owned()));
        let seen = Observation::default;
        assert_eq!(first_failure(|_| seen()), late(10));
        assert_eq!(first_failure(|minute| Observation { placed: 2, ready: (minute >= 7).into(), ..seen() }), late(17));
        assert_eq!(first_failure(|minute| Observation { is_waiting: minute < 30, ..seen() }), late(40));
        assert_eq!(first_failure(|minute| Observation { placed: (minute % 2 == 0).into(), ..seen() }), late(10));
    }

    #[test]
    fn a_reclaimed_replica_does_not_wait_for_a_revision_that_fits_nowhere() {
        let reclaimed =
            |placed| move |minute| Observation { placed, needs_successor: minute >= 3, ..Observation::default() };
        assert_eq!(first_failure(reclaimed(0)), Some((3, "NoRoom".into())));
        assert_eq!(first_failure(reclaimed(1)).unwrap().0, 10);
    }

    #[test]
    fn the_pause_doubles_after_each_crash_but_not_for_want_of_room() {
        let pauses = |seen: Observation| {
            let mut rollout = Rollout::default();
            let mut pauses = Vec::new();
            for minute in 0..1000 {
                if resume(rollout.clone(), at(minute)).retry_time.is_none() {
                    rollout = step(rollout, minute, &seen);
                    pauses.extend(rollout.retry_time.iter().map(|retry| retry.0.as_second() / 60 - minute));
                }
            }
            pauses[..7].to_vec()
        };
        let unplaced = Observation { can_roll_back: true, ..Observation::default() };
        let crashed = Observation { placed: 1, crash: Some("no such model".into()), ..unplaced.clone() };
        assert_eq!(pauses(crashed), [5, 10, 20, 40, 80, 160, 240]);
        assert_eq!(pauses(unplaced), [5; 7]);
    }

    #[test]
    fn with_nothing_to_go_back_to_a_failed_rollout_goes_on_and_its_status_stays_still() {
        let crashed = Observation { placed: 1, crash: Some("no such model".into()), ..Observation::default() };
        let failed = step(Rollout::default(), 0, &crashed);
        assert!(failed.failure.is_some() && failed.retry_time.is_none());
        assert_eq!(step(step(failed.clone(), 20, &Observation::default()), 21, &crashed), failed);
    }
}
