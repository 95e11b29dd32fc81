//! What the device plugin advertises. The scheduler acts on it seconds later, so it moves slowly.

use std::{collections::BTreeSet, time::Duration};

use crate::guard::Level;

/// A total that follows its input only once the input has stayed on one side of it for a while.
#[derive(Clone, Debug)]
pub struct SlowTotal {
    delay: Duration,
    total: usize,
    /// Since when the input has been away, and the nearest that it came.
    away: Option<(Duration, usize)>,
}

impl SlowTotal {
    pub fn new(delay: Duration) -> Self {
        Self { delay, total: 0, away: None }
    }

    pub fn observe(&mut self, now: Duration, value: usize) -> usize {
        let side = value.cmp(&self.total);
        self.away = match self.away {
            _ if side.is_eq() => None,
            Some((since, nearest)) if nearest.cmp(&self.total) == side => {
                Some((since, if side.is_gt() { nearest.min(value) } else { nearest.max(value) }))
            }
            _ => Some((now, value)),
        };
        if let Some((_, nearest)) = self.away.take_if(|(since, _)| now - *since >= self.delay) {
            self.total = nearest;
        }
        self.total
    }
}

/// The devices to list: all that are allocated, since withdrawing one costs the scheduler two,
/// and the lowest free numbers up to the total.
pub fn device_numbers(total: usize, allocated: &BTreeSet<usize>) -> BTreeSet<usize> {
    let free = (0..).filter(|number| !allocated.contains(number));
    free.take(total.saturating_sub(allocated.len())).chain(allocated.iter().copied()).collect()
}

/// One slot for each surplus core that no online floor needs, unless the guard has stopped offline work.
pub fn offline_slots(surplus_cores: usize, online_floors: impl Iterator<Item = usize>, level: Level) -> usize {
    if level < Level::NoOffline { surplus_cores.saturating_sub(online_floors.sum()) } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(values: &[usize]) -> Vec<usize> {
        let mut total = SlowTotal::new(Duration::from_secs(2));
        (0..).zip(values).map(|(second, value)| total.observe(Duration::from_secs(second), *value)).collect()
    }

    #[test]
    fn moves_only_as_far_as_the_input_stayed() {
        assert_eq!(follow(&[8, 5, 9, 9, 9, 9]), [0, 0, 5, 5, 5, 9]);
    }

    #[test]
    fn ignores_a_short_dip() {
        assert_eq!(follow(&[4, 4, 4, 0, 0, 4, 0, 1, 0]), [0, 0, 4, 4, 4, 4, 4, 4, 1]);
    }

    #[test]
    fn never_withdraws_an_allocated_device() {
        let allocated = BTreeSet::from([1, 7]);
        assert_eq!(device_numbers(0, &allocated), allocated);
        assert_eq!(device_numbers(4, &allocated), BTreeSet::from([0, 1, 2, 7]));
    }
}
