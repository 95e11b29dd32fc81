//! A level to provision for, which stays put while a noisy measurement only fluctuates beneath it.

use std::time::Duration;

use super::NOISE_ALLOWANCE;

/// The mean covers about this much time.
const MEMORY: Duration = Duration::from_secs(10);
/// A new level is set at this multiple of the mean.
const HEADROOM: f64 = 1.1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Steady {
    level: f64,
    mean: f64,
    /// The measurement last jumped at this time, and the mean began afresh.
    leapt_at: Duration,
    observed_at: Duration,
}

impl Steady {
    /// Returns the level. It follows a jump at once, and a drift as the mean follows it.
    pub fn observe(&mut self, now: Duration, value: f64) -> f64 {
        let step = now.saturating_sub(std::mem::replace(&mut self.observed_at, now));
        if value > self.level * NOISE_ALLOWANCE || value < self.mean / 2.0 {
            (self.mean, self.leapt_at) = (value, now);
        }
        let age = now.saturating_sub(self.leapt_at);
        if !age.is_zero() {
            self.mean += (value - self.mean) * step.div_duration_f64(age.min(MEMORY)).min(1.0);
        }
        // A young mean is itself mostly noise, so no level that is set from it lasts.
        if age < MEMORY || !(self.mean..=self.mean * HEADROOM * NOISE_ALLOWANCE).contains(&self.level) {
            self.level = self.mean * HEADROOM;
        }
        self.level
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the level after each value. The values are a second apart.
    fn levels(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut steady = Steady::default();
        (0..).zip(values).map(|(second, value)| steady.observe(Duration::from_secs(second), value).round()).collect()
    }

    #[test]
    fn noise_moves_nothing() {
        let levels = levels([90.0, 118.0, 100.0, 85.0, 107.0].repeat(200));
        assert!((105.0..115.0).contains(&levels[20]) && levels[20..].iter().all(|level| *level == levels[20]));
    }

    #[test]
    fn a_leap_either_way_is_followed_at_once() {
        assert_eq!(levels([100.0; 60].into_iter().chain([130.0, 40.0, 0.0, 10.0]))[59..], [110., 143., 44., 0., 11.]);
    }

    #[test]
    fn a_small_step_is_followed_once_it_has_lasted() {
        let after = |value| levels([100.0; 60].into_iter().chain([value; 30]));
        assert!(after(120.0)[61] == 110.0 && after(120.0)[70] > 120.0);
        assert!(after(70.0)[61] == 110.0 && after(70.0)[89] < 90.0);
    }
}
