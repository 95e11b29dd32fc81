//! When a learned profile is reported again. Each report is a write, and a new plan for the service's nodes.

use std::time::Duration;

use super::profile::{Profile, Target};

/// A profile is looked at this often, and reported at once if its capacity has changed by this factor.
const URGENT: (Duration, f64) = (Duration::from_secs(30), 1.25);
/// Otherwise it is reported after this long, if some figure has changed by this share.
const ROUTINE: (Duration, f64) = (Duration::from_secs(600), 0.1);

#[derive(Clone, Debug, Default)]
pub struct Reports {
    looked_at: Option<Duration>,
    last: Option<(Duration, Profile)>,
}

impl Reports {
    /// Returns the profile that `learn` gives, if it is to be reported now.
    pub fn next(
        &mut self,
        now: Duration,
        targets: &[Target],
        learn: impl FnOnce() -> Option<Profile>,
    ) -> Option<Profile> {
        if self.looked_at.is_some_and(|at| now.saturating_sub(at) < URGENT.0) {
            return None;
        }
        let learned = learn()?;
        self.looked_at = Some(now);
        let is_due = self.last.as_ref().is_none_or(|(at, last)| {
            let [old, new] = [last, &learned].map(|it| it.highest_rate(targets).unwrap_or(0.0));
            let is_routine = now.saturating_sub(*at) >= ROUTINE.0 && learned.differs_from(last, ROUTINE.1);
            is_routine || old.max(new) > old.min(new) * URGENT.1
        });
        is_due.then(|| self.last.insert((now, learned)).1.clone())
    }
}

#[test]
fn a_new_capacity_is_reported_soon_and_other_changes_later() {
    use super::profile::{
        BatchProfile,
        tests::{p99, point},
    };

    let mut reports = Reports::default();
    let mut is_reported = |(second, capacity, watts)| {
        let profile = Profile::Batch(BatchProfile { points: vec![point(900, capacity, watts)] });
        reports.next(Duration::from_secs(second), &p99(9000), || Some(profile)).is_some()
    };
    let looks = [
        (0, 10.0, 100.0),
        (10, 20.0, 100.0),
        (30, 20.0, 100.0),
        (60, 20.0, 150.0),
        (630, 20.0, 150.0),
        (2000, 21.0, 150.0),
    ];
    assert_eq!(looks.map(&mut is_reported), [true, false, true, false, true, false]);
}
