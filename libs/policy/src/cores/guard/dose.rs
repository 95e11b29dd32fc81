//! How much of the time offline work runs, and where.
//!
//! A dose is a share of time rather than of cores, because cost is proportional to time whatever causes it.
//! So what was measured at one dose also holds at the next.

use std::time::Duration;

/// A reach says where offline work may run in one window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Paused,
    /// Offline work keeps to the cores that training does not need.
    #[default]
    Apart,
    /// Offline work also fills the gaps on training's cores.
    Soak,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dose {
    /// Offline work runs in this share of all windows.
    pub duty: f64,
    /// Offline work soaks in this share of all windows. Those windows count towards `duty` too.
    pub soak: f64,
}

impl Dose {
    pub const NONE: Self = Self { duty: 0.0, soak: 0.0 };

    /// Returns the reach of the window at `now`. It follows from the time alone, so a job's nodes pause together.
    /// Multiples of the golden ratio keep to the dose over any few windows, cannot fall in step with epochs, and make
    /// the windows of a smaller dose a subset of a larger one's. Every release must agree on them, since nodes upgrade
    /// one by one.
    pub fn reach_at(&self, now: Duration, window: Duration) -> Reach {
        let number = (now.as_millis() / window.as_millis().max(1)) as u64;
        let lot = (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as f64 / 2f64.powi(32);
        match lot {
            _ if lot < self.soak => Reach::Soak,
            _ if lot < self.duty => Reach::Apart,
            _ => Reach::Paused,
        }
    }

    pub fn min(self, other: Self) -> Self {
        Self { duty: self.duty.min(other.duty), soak: self.soak.min(other.soak) }
    }

    /// Returns the dose that gives borrowers the most of those that fit, in whole thousandths. `apart_yield` is the
    /// core-time of an `Apart` window, as a share of that of a `Soak` window.
    pub(super) fn best(most: Self, apart_yield: f64, fits: impl Fn(Self) -> bool) -> Self {
        const SOAKING_SHARES: [f64; 12] = [0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0];
        let largest = |share: f64| {
            let dose = |thousandths: u32| {
                let duty = f64::from(thousandths);
                Self { duty: duty / 1e3, soak: (duty * share).floor() / 1e3 }.min(most)
            };
            let mut fitting = 0;
            let mut too_much = 1001;
            while too_much - fitting > 1 {
                let middle = u32::midpoint(fitting, too_much);
                *(if fits(dose(middle)) { &mut fitting } else { &mut too_much }) = middle;
            }
            dose(fitting)
        };
        let better =
            |best: Self, other: Self| if other.gain(apart_yield) > best.gain(apart_yield) { other } else { best };
        SOAKING_SHARES.map(largest).into_iter().reduce(better).unwrap_or_default()
    }

    pub(super) fn gain(&self, apart_yield: f64) -> f64 {
        (self.duty - self.soak) * apart_yield + self.soak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_hundred_windows_keep_to_the_dose() {
        let dose = Dose { duty: 0.3, soak: 0.1 };
        let second = Duration::from_secs(1);
        for start in (0..50).map(|run| 1_900_000_000 + run * 977) {
            let count = |reach| (start..start + 100).filter(|at| dose.reach_at(second * *at, second) == reach).count();
            assert!(count(Reach::Soak).abs_diff(10) <= 2 && count(Reach::Paused).abs_diff(70) <= 2);
        }
    }

    #[test]
    fn the_budget_goes_where_it_buys_the_most() {
        let best = |apart: f64, soak: f64, apart_yield| {
            let fits = |dose: Dose| (dose.duty - dose.soak) * apart + dose.soak * soak <= 0.02001;
            let dose = Dose::best(Dose { duty: 0.975, soak: 0.975 }, apart_yield, fits);
            (dose.duty, dose.soak)
        };
        assert_eq!(best(0.001, 0.01, 0.5), (0.975, 0.975));
        assert_eq!(best(0.0, 0.1, 0.5), (0.975, 0.2));
        assert_eq!(best(0.05, 0.2, 0.5), (0.4, 0.0));
        assert_eq!(best(0.05, 0.08, 0.5), (0.25, 0.25));
    }
}
