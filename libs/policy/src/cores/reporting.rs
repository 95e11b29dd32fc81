//! When a node's noisy count of surplus cores is worth a write to the API server.
//!
//! Others rely on it, so a fall is reported at once. A small rise is reported once it has lasted, and each one makes
//! the next wait longer. So a count that fluctuates settles at the least of its values. A change to any other fact is
//! reported at once, without a rise that was already waiting.

use std::time::Duration;

const FIRST_DELAY: Duration = Duration::from_secs(2);
const DELAY_GROWTH: u32 = 8;
/// A count that has matched the report for this long is no longer taken to fluctuate.
const CALM: Duration = Duration::from_mins(10);
/// The delay grows by this much for each node, so that rises and falls cost the cluster half a write a second.
const SECONDS_PER_NODE: u32 = 4;

pub trait Report: Clone + PartialEq {
    /// Returns true if the reports are the same apart from their counts, and the detail that moves with them.
    fn has_same_facts(&self, other: &Self) -> bool;
    fn count(&self) -> u32;
    fn with_count(&self, count: u32) -> Self;
}

pub struct Damper<R> {
    reported: Option<R>,
    /// While reports differ a little from `reported`, this holds since when, and the most cautious of them.
    held_back: Option<(Duration, R)>,
    last_differed: Duration,
    delay: Duration,
}

impl<R> Default for Damper<R> {
    fn default() -> Self {
        Self { reported: None, held_back: None, last_differed: Duration::ZERO, delay: FIRST_DELAY }
    }
}

impl<R: Report> Damper<R> {
    /// Takes a new report, and returns the one that should now be published.
    pub fn observe(&mut self, now: Duration, report: R, longest_delay: Duration) -> &R {
        let has_differed = self.reported.as_ref() != Some(&report);
        let was_calm = has_differed && now - std::mem::replace(&mut self.last_differed, now) >= CALM;
        let has_leapt = self.reported.as_ref().is_some_and(|reported| are_far_apart(reported.count(), report.count()));
        if was_calm || has_leapt {
            self.delay = FIRST_DELAY;
        }
        self.take_on_facts(&report);
        let held_back = self.held_back.take();
        let reported = match self.reported.take() {
            None => report,
            Some(reported) if reported == report || has_leapt || report.count() < reported.count() => report,
            Some(reported) => {
                let (since, least) = match held_back {
                    Some((since, least)) if least.count() < report.count() => (since, least),
                    other => (other.map_or(now, |(since, _)| since), report),
                };
                if now - since < self.delay.min(longest_delay) {
                    self.held_back = Some((since, least));
                    reported
                } else {
                    self.delay = self.delay.saturating_mul(DELAY_GROWTH);
                    least
                }
            }
        };
        self.reported.insert(reported)
    }

    /// Adopts a report's new facts. Only a rise that was already waiting goes on waiting, since the new facts may have
    /// caused any other.
    fn take_on_facts(&mut self, report: &R) {
        let Some(reported) = self.reported.take_if(|reported| !reported.has_same_facts(report)) else { return };
        // A reported count of zero is not kept, since it would contradict the facts of a node that has cores to lend.
        if let Some((_, least)) = self.held_back.as_mut().filter(|_| reported.count() > 0) {
            (self.reported, *least) = (Some(report.with_count(reported.count())), report.with_count(least.count()));
        }
    }
}

fn are_far_apart(one: u32, other: u32) -> bool {
    one.abs_diff(other) >= one.min(other) / 2 + 4
}

/// Returns the longest delay, in seconds. The `current` one stays while it will do, since a change rewrites every plan.
pub fn longest_delay_for(nodes: usize, current: u32) -> u32 {
    let least = SECONDS_PER_NODE * nodes as u32;
    if (least..=least * 4).contains(&current) { current } else { least * 2 }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Report for (char, u32) {
        fn has_same_facts(&self, other: &Self) -> bool {
            self.0 == other.0
        }

        fn count(&self) -> u32 {
            self.1
        }

        fn with_count(&self, count: u32) -> Self {
            (self.0, count)
        }
    }

    /// Feeds the damper one report a second, and returns what it publishes after each.
    fn reports_told(reports: impl IntoIterator<Item = (char, u32)>, longest: u64) -> Vec<(char, u32)> {
        let mut damper = Damper::default();
        let seconds = Duration::from_secs;
        (0..).zip(reports).map(|(at, report)| *damper.observe(seconds(at), report, seconds(longest))).collect()
    }

    fn reported(reports: impl IntoIterator<Item = (char, u32)>, longest: u64) -> Vec<u32> {
        reports_told(reports, longest).into_iter().map(|(_, count)| count).collect()
    }

    #[test]
    fn falls_large_rises_and_rises_that_come_with_new_facts_are_told_at_once() {
        assert_eq!(reported([('a', 20), ('a', 19), ('a', 20), ('a', 40), ('b', 41)], 99), [20, 19, 19, 40, 41]);
    }

    #[test]
    fn new_facts_neither_wait_for_a_rise_nor_hurry_it() {
        assert_eq!(
            reports_told([('a', 20), ('a', 21), ('b', 22), ('b', 22)], 99),
            [('a', 20), ('a', 20), ('b', 20), ('b', 21)]
        );
    }

    #[test]
    fn new_facts_bring_a_fall_a_leap_or_an_end_to_none_with_them() {
        for (before, after) in [(20, 19), (20, 40), (0, 1)] {
            assert_eq!(reports_told([('a', before), ('a', before + 1), ('b', after)], 99)[2], ('b', after));
        }
    }

    #[test]
    fn a_small_rise_is_told_as_far_as_it_has_lasted() {
        assert_eq!(reported([1, 3, 2, 3, 3, 3, 3, 3].map(|count| ('a', count)), 3), [1, 1, 1, 2, 2, 2, 2, 3]);
    }

    #[test]
    fn a_wobble_comes_to_rest_and_never_promises_more_than_there_is() {
        let counts: Vec<u32> = (0..7200).map(|second| 18 + [2, 4, 1, 0, 3, 2, 4][second / 15 % 7]).collect();
        let reported = reported(counts.iter().map(|count| ('a', *count)), 4000);
        assert!(reported.iter().zip(&counts).all(|(reported, count)| reported <= count));
        assert!(reported[600..].iter().all(|count| *count == 18));
    }

    #[test]
    fn rises_that_are_far_apart_are_each_told_soon() {
        let reported = reported((0..5000).map(|second| ('a', 10 + second / 1000)), 4000);
        assert_eq!([1002, 2002, 3002, 4002].map(|second| reported[second]), [11, 12, 13, 14]);
    }

    #[test]
    fn the_delay_follows_the_clusters_size_without_flapping() {
        assert_eq!(
            [(2, 0), (1000, 0), (1900, 8000), (600, 8000), (400, 8000)].map(|(n, it)| longest_delay_for(n, it)),
            [16, 8000, 8000, 8000, 3200]
        );
    }
}
