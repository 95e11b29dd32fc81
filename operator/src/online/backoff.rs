//! When to try again after a replica failed to start.

use std::time::Duration;

const FIRST_DELAY: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_secs(120);
/// A failure older than this no longer counts.
pub const MEMORY: Duration = Duration::from_secs(600);

/// Returns true if the backoff has passed, given the times of earlier failures.
pub fn may_retry(now: Duration, failures: impl Iterator<Item = Duration>) -> bool {
    let recent: Vec<_> = failures.filter(|at| now.saturating_sub(*at) < MEMORY).collect();
    let Some(last) = recent.iter().max() else { return true };
    let doublings = (recent.len() - 1).min(16) as u32;
    now >= *last + (FIRST_DELAY * 2u32.pow(doublings)).min(LONGEST_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn retry(now: u64, failures: &[u64]) -> bool {
        may_retry(Duration::from_secs(now), failures.iter().map(|at| Duration::from_secs(*at)))
    }

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_old_failures_are_forgotten() {
        assert!(retry(0, &[]));
        assert!(!retry(17, &[0, 4, 10]) && retry(18, &[0, 4, 10]));
        assert!(!retry(119, &[0; 50]) && retry(120, &[0; 50]));
        assert!(retry(1002, &[0, 4, 10, 1000]));
    }
}
