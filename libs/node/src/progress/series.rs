//! Turns one sequence of step numbers into steps done, across epochs, resumes and ranks that repeat each other.

use std::collections::VecDeque;

const INCREASES_KEPT: usize = 32;
/// An increase of more than this many strides is a resume from a checkpoint, and not work.
const MOST_STRIDES: u64 = 10;
/// A rank can be this many strides behind the first.
const LAG_STRIDES: u64 = 4;

#[derive(Default)]
pub struct Series {
    /// This epoch has reached this step.
    last: Option<u64>,
    /// The previous epoch ended at this step, which slower ranks may yet print.
    previous_end: Option<u64>,
    increases: VecDeque<u64>,
    has_skipped: bool,
}

impl Series {
    /// Returns the steps done since the last number. `length` is the number of steps in an epoch.
    pub fn observe(&mut self, step: u64, length: Option<u64>) -> u64 {
        let last = *self.last.get_or_insert(step);
        let has_skipped = std::mem::take(&mut self.has_skipped);
        match step.checked_sub(last) {
            Some(0) => 0,
            Some(increase) if has_skipped => {
                self.last = Some(step);
                increase
            }
            Some(increase) => self.rise(step, increase),
            None => self.fall(last, step, length),
        }
    }

    /// Notes that lines went unread, so that the next increase is work however large it is.
    pub fn skip(&mut self) {
        self.has_skipped = true;
    }

    fn rise(&mut self, step: u64, increase: u64) -> u64 {
        let stride = self.stride();
        let is_near_previous_end = self.previous_end.is_some_and(|end| end.abs_diff(step) <= stride);
        if is_near_previous_end && increase / 2 > stride {
            return 0;
        }
        self.last = Some(step);
        self.increases.truncate(INCREASES_KEPT - 1);
        self.increases.push_front(increase);
        if increase <= stride.saturating_mul(MOST_STRIDES) { increase } else { 0 }
    }

    /// Returns the steps done when the number falls, which means a slower rank, a new epoch or a return
    /// to a checkpoint.
    fn fall(&mut self, last: u64, step: u64, length: Option<u64>) -> u64 {
        let stride = self.stride();
        let lag = if step > last / 2 { stride.saturating_mul(LAG_STRIDES) } else { stride };
        if last - step <= lag {
            return 0;
        }
        self.last = Some(step);
        self.previous_end = Some(last);
        // A bar that is cleared when it ends never shows its last steps.
        let unshown = length.map_or(0, |length| length.saturating_sub(last));
        [unshown, step].into_iter().filter(|steps| *steps <= stride).fold(0, u64::saturating_add)
    }

    /// Returns the usual increase between two numbers. The largest recent one is left out, as it may be a resume.
    fn stride(&self) -> u64 {
        let mut increases = Vec::from(self.increases.clone());
        increases.sort_unstable();
        increases.get(increases.len().saturating_sub(2)).copied().unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps_done(numbers: impl IntoIterator<Item = u64>, length: Option<u64>) -> u64 {
        let mut series = Series::default();
        numbers.into_iter().map(|step| series.observe(step, length)).sum()
    }

    #[test]
    fn carries_the_count_across_epochs() {
        assert_eq!(steps_done((0..=50).chain(0..=50).chain(0..=7), Some(50)), 107);
        assert_eq!(steps_done((0..=49).chain(0..=7), Some(50)), 57, "the bar was cleared");
        assert_eq!(steps_done([10, 20, 30, 10, 20, 30, 10], None), 60);
    }

    #[test]
    fn counts_a_step_once_however_many_ranks_print_it() {
        let first_epoch = (1..=20).flat_map(|step| [step, step - 1, step]);
        assert_eq!(steps_done([0].into_iter().chain(first_epoch).chain([0, 19, 20, 1, 0, 1, 2, 2]), Some(20)), 22);
    }

    #[test]
    fn does_not_count_a_resume_as_work() {
        assert_eq!(steps_done([0, 501, 502, 503], Some(1000)), 2);
        assert_eq!(steps_done((0..=600).chain([0, 501, 502, 503]), Some(1000)), 602);
        assert_eq!(steps_done((0..=90).chain([51, 52]).map(|line| line * 10), None), 910);
    }

    #[test]
    fn learns_how_often_steps_are_logged() {
        assert_eq!(steps_done([100, 200, 300, 400], None), 200);
    }
}
