//! When a request to an object store is sent again.
//!
//! The client's own retries are off. They count time in which the process was frozen, and they repeat a signature
//! that may have expired meanwhile.

use std::{error::Error as _, time::Duration};

use object_store::{Error, client::HttpError};

use super::clouds::Cloud;

/// A store may be away for this long.
pub const OUTAGE_LIMIT: Duration = Duration::from_secs(120);
/// An attempt that takes this long has stalled or been frozen. It counts for no more, and its answer is not believed,
/// since S3 refuses a slow upload with 400, and an old signature with 403.
const STALL: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Backoff {
    limit: Duration,
    spent: Duration,
}

impl Backoff {
    pub fn new(limit: Duration) -> Self {
        Self { limit, spent: Duration::ZERO }
    }

    /// Returns the pause before the next attempt, or `None` to give up.
    pub fn after(&mut self, is_transient: bool, took: Duration) -> Option<Duration> {
        let may_go_on = (is_transient || took >= STALL) && self.spent < self.limit;
        let pause = self.spent.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.spent += took.min(STALL) + pause;
        may_go_on.then_some(pause)
    }
}

/// Returns true if a request got no answer, or an answer that asks for another try.
pub fn is_transient(cloud: Cloud, error: &Error) -> bool {
    match status(error) {
        // S3 answers so while another write is under way, and Azure if the blob exists.
        Some(409) => cloud == Cloud::Aws,
        Some(status) => matches!(status, 408 | 429 | 500 | 502..=599),
        None => std::iter::successors(error.source(), |cause| (*cause).source()).any(|cause| cause.is::<HttpError>()),
    }
}

/// Returns the status of the store's answer. The client has no public type for it, so it is taken from the message.
pub fn status(error: &Error) -> Option<u16> {
    error.to_string().split_once("non-2xx status code: ")?.1.get(..3)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_is_waited_out_up_to_the_limit() {
        let mut backoff = Backoff::new(OUTAGE_LIMIT);
        let waited: Duration = std::iter::from_fn(|| backoff.after(true, Duration::ZERO)).sum();
        assert!((OUTAGE_LIMIT..=OUTAGE_LIMIT + LONGEST_PAUSE).contains(&waited), "{waited:?}");
    }

    #[test]
    fn a_refusal_is_final_unless_the_process_was_frozen_meanwhile() {
        let mut backoff = Backoff::new(OUTAGE_LIMIT);
        assert!(backoff.after(false, Duration::from_secs(86_400)).is_some());
        assert!(backoff.after(true, Duration::ZERO).is_some());
        assert!(backoff.after(false, Duration::from_secs(1)).is_none());
    }
}
