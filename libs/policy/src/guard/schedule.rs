//! When offline work is paused. It follows from the time alone, so that a job's nodes pause
//! together, and jobs with the same window share their pauses.

use std::time::Duration;

/// A prefetch queue hides short pauses. This leaves 32 steps after the first fifth is discarded.
const STEPS_PER_WINDOW: u32 = 40;
const LONGEST_WINDOW: Duration = Duration::from_millis(1 << 21);
/// The windows before a trial let a queue that filled in the last pause drain again.
const WINDOWS_PER_SLOT: u64 = 5;
const SLOTS_PER_SPARSE_TRIAL: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    pub window: Duration,
    /// Offline work is paused for a fifth of the time if so, and otherwise for a fortieth.
    pub is_dense: bool,
}

impl Schedule {
    pub fn is_paused(&self, now: Duration) -> bool {
        self.trial_at(now).is_some_and(|pause| now >= pause)
    }

    /// A trial is a pause and the window before it. This is the start of that pause.
    pub(super) fn trial_at(&self, now: Duration) -> Option<Duration> {
        let length = (self.window.as_millis() as u64).max(1);
        let window = now.as_millis() as u64 / length;
        let slot = window / WINDOWS_PER_SLOT;
        let chosen = scramble(slot / SLOTS_PER_SPARSE_TRIAL) % SLOTS_PER_SPARSE_TRIAL;
        // Uneven gaps cannot fall in step with a job's epochs.
        let pause = (slot + 1) * WINDOWS_PER_SLOT - 1 - scramble(!slot) % 2;
        let is_trial = self.is_dense || slot % SLOTS_PER_SPARSE_TRIAL == chosen;
        (is_trial && (pause - 1..=pause).contains(&window)).then(|| Duration::from_millis(pause * length))
    }
}

/// A power of two, and the current one while it fits. `None` if steps are too long to measure.
pub(super) fn window_for(step: Duration, current: Option<Duration>) -> Option<Duration> {
    let needed = step * STEPS_PER_WINDOW;
    let fitting = Duration::from_millis((needed.as_millis() as u64).checked_next_power_of_two()?);
    let kept = current.filter(|window| (needed.mul_f64(0.95)..needed * 4).contains(window));
    kept.or(Some(fitting)).filter(|window| *window <= LONGEST_WINDOW)
}

/// SplitMix64's output function. Every release must agree on it, since nodes upgrade one by one.
fn scramble(number: u64) -> u64 {
    let number = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let number = (number ^ (number >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ (number >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ (number >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_pauses_are_an_eighth_of_the_dense_ones() {
        let pauses = |is_dense| {
            let schedule = Schedule { window: Duration::from_secs(1), is_dense };
            (0..2000).filter(|second| schedule.is_paused(Duration::from_secs(*second))).collect::<Vec<_>>()
        };
        let (dense, sparse) = (pauses(true), pauses(false));
        assert_eq!((dense.len(), sparse.len()), (400, 50));
        assert!(sparse.iter().all(|pause| dense.contains(pause)));
        let gaps: std::collections::BTreeSet<_> = dense.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(gaps, [4, 5, 6].into());
    }

    #[test]
    fn a_window_holds_forty_steps_and_does_not_flap() {
        let millis = Duration::from_millis;
        assert_eq!(window_for(millis(500), None), Some(millis(32_768)));
        assert_eq!(window_for(millis(400), Some(millis(32_768))), Some(millis(32_768)));
        assert_eq!(window_for(millis(1000), Some(millis(32_768))), Some(millis(65_536)));
        assert_eq!(window_for(Duration::from_secs(60), None), None);
    }
}
