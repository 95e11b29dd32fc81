//! Notices when the whole process has been stopped, so that the time is not blamed on the model.

use std::time::Duration;

/// The tuner looks every 40 ms, and a CPU quota can hold it up for 100 ms more.
const LONGEST_GAP: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub struct Freezes {
    last_look: Duration,
    count: u64,
}

impl Freezes {
    /// Returns the number of freezes so far. Whichever thread looks first after a freeze counts it.
    pub fn count(&mut self, now: Duration) -> u64 {
        self.count += u64::from(now.saturating_sub(self.last_look) > LONGEST_GAP);
        self.last_look = now;
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_gap_between_looks_is_one_freeze() {
        let mut freezes = Freezes::default();
        let counts = [40, 80, 200, 8200, 8201, 8240].map(|millis| freezes.count(Duration::from_millis(millis)));
        assert_eq!(counts, [0, 0, 0, 1, 1, 1]);
    }
}
