//! What the device plugin advertises. The scheduler acts on it seconds later, so it moves slowly.

use std::{collections::BTreeSet, time::Duration};

use crate::cores::{guard::Level, memory::DEFAULT_CAP};

/// This total follows its input only once the input has stayed on one side of it for a while.
#[derive(Clone, Debug)]
pub struct SlowTotal {
    delay: Duration,
    total: usize,
    /// While the input differs from the total, this holds since when, and the nearest value that it has had.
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

/// Returns the devices to list: all that are allocated, since withdrawing one costs the scheduler two, and the lowest
/// free numbers up to the total.
pub fn device_numbers(total: usize, allocated: &BTreeSet<usize>) -> BTreeSet<usize> {
    let free = (0..).filter(|number| !allocated.contains(number));
    free.take(total.saturating_sub(allocated.len())).chain(allocated.iter().copied()).collect()
}

/// A supply holds what a node can lend, and what it has promised already.
#[derive(Clone, Copy, Debug, Default)]
pub struct Supply {
    pub surplus_cores: usize,
    /// The guard lets online replicas have at most this many cores.
    pub online_limit: usize,
    pub level: Level,
    /// This many bytes are left after the caps of the borrowers that have been admitted.
    pub free_memory: u64,
    /// The node's borrowers have been promised these cores as their floors, and these slots.
    pub promised_cores: usize,
    pub promised_slots: usize,
}

impl Supply {
    pub fn cores(&self) -> usize {
        let cores = self.surplus_cores.min(self.online_limit);
        if self.free_memory < DEFAULT_CAP { cores.min(self.promised_cores) } else { cores }
    }

    /// Returns one slot for each surplus core that no online floor needs, as far as there is memory for more workers.
    pub fn slots(&self) -> usize {
        let within_memory = self.promised_slots + (self.free_memory / DEFAULT_CAP) as usize;
        let slots = self.surplus_cores.saturating_sub(self.promised_cores).min(within_memory);
        if self.level < Level::NoOffline { slots } else { 0 }
    }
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
    fn no_more_is_offered_than_memory_and_the_guard_allow() {
        let supply =
            Supply { surplus_cores: 40, online_limit: 10, promised_cores: 4, promised_slots: 2, ..Supply::default() };
        let offer = |free_memory, level| {
            let supply = Supply { free_memory, level, ..supply };
            (supply.cores(), supply.slots())
        };
        assert_eq!(offer(1 << 40, Level::Soak), (10, 36));
        assert_eq!(offer(3 << 30, Level::Apart), (10, 5));
        assert_eq!(offer(1 << 29, Level::Apart), (4, 2));
        assert_eq!(offer(1 << 40, Level::NoOffline), (10, 0));
    }

    #[test]
    fn never_withdraws_an_allocated_device() {
        let allocated = BTreeSet::from([1, 7]);
        assert_eq!(device_numbers(0, &allocated), allocated);
        assert_eq!(device_numbers(4, &allocated), BTreeSet::from([0, 1, 2, 7]));
    }
}
