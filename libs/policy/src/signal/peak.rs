//! The highest value of a recent time, for what should grow at once and shrink slowly.

use std::{collections::VecDeque, time::Duration};

/// The queue holds falling values with rising times.
#[derive(Clone, Debug, Default)]
pub struct Peak<T>(VecDeque<(Duration, T)>);

impl<T: Copy + PartialOrd + Default> Peak<T> {
    pub fn observe(&mut self, now: Duration, value: T, memory: Duration) -> T {
        while self.0.pop_back_if(|(_, peak)| *peak <= value).is_some() {}
        while self.0.pop_front_if(|(at, _)| now.saturating_sub(*at) > memory).is_some() {}
        self.0.push_back((now, value));
        self.highest()
    }

    pub fn highest(&self) -> T {
        self.0.front().map(|(_, peak)| *peak).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_is_kept_for_a_while() {
        let mut peak = Peak::default();
        let seconds = Duration::from_secs;
        let seen = [(0, 1), (1, 5), (30, 3), (61, 0), (62, 0), (91, 0)];
        assert_eq!(seen.map(|(at, value)| peak.observe(seconds(at), value, seconds(60))), [1, 5, 5, 5, 3, 0]);
    }
}
