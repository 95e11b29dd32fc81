//! Who may hold a lease. Only the observer's own clock is used, so clocks need not agree.

use std::time::Duration;

/// This is one reading of the lease.
pub struct Observed<'a> {
    pub holder: Option<&'a str>,
    /// The version changes with every renewal.
    pub version: &'a str,
    /// The holder asked to keep the lease for this long after each renewal.
    pub duration: Duration,
}

#[derive(Default)]
pub struct Candidate {
    /// The last version that was seen is kept with the time at which it first appeared.
    seen: Option<(String, Duration)>,
}

impl Candidate {
    /// Returns true if the lease is free, is ours, or has been seen unchanged for its duration. `now` must be
    /// monotonic.
    pub fn may_take(&mut self, identity: &str, lease: &Observed, now: Duration) -> bool {
        self.seen.take_if(|(version, _)| version != lease.version);
        let (_, since) = self.seen.get_or_insert_with(|| (lease.version.into(), now));
        lease.holder.is_none_or(|holder| holder.is_empty() || holder == identity) || now - *since >= lease.duration
    }
}

/// Returns how long a leader may go without renewing. It then stops, well before anyone may take its place.
pub fn renewal_deadline(duration: Duration) -> Duration {
    duration * 2 / 3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lease_is_taken_only_once_it_has_been_seen_unchanged_for_its_duration() {
        let mut candidate = Candidate::default();
        let mut may_take = |holder, version, second| {
            let lease = Observed { holder, version, duration: Duration::from_secs(15) };
            candidate.may_take("b", &lease, Duration::from_secs(second))
        };
        assert!(!may_take(Some("a"), "1", 100));
        assert!(!may_take(Some("a"), "2", 114));
        assert!(!may_take(Some("a"), "2", 128));
        assert!(may_take(Some("a"), "2", 129));
        assert!(may_take(None, "3", 130) && may_take(Some("b"), "4", 130));
    }
}
