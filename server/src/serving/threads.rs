//! How many threads each instance gets. The cores that this leaves decide the instances.

use std::time::Duration;

/// Above this share of the target, a long item leaves too little time for waiting.
const SERVICE_SHARE: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
pub enum Goal {
    /// Aims to answer the most requests within this target.
    Latency(Duration),
    /// Aims for the most items per second. A count that has never been tried is tried only if `may_explore`.
    Throughput { may_explore: bool },
}

/// Returns the number of threads for each instance. `time` gives an item's time with a count of threads, if that count
/// has been measured: a long item alone for latency, a typical one in its best batch for throughput.
///
/// One thread an instance wastes nothing on coordination, so more are used only while doubling pays.
pub fn choose(cores: usize, goal: Goal, time: impl Fn(usize) -> Option<Duration>) -> usize {
    let mut threads = 1;
    while threads < cores {
        let Some(current) = time(threads) else { break };
        // The last step takes every core, where doubling would leave a second instance too few.
        let next = if threads * 4 > cores && !cores.is_multiple_of(threads * 2) { cores } else { threads * 2 };
        let pays = match (goal, time(next)) {
            (Goal::Latency(target), _) if current <= target.mul_f64(SERVICE_SHARE) => false,
            (Goal::Latency(_), wider) => wider.is_none_or(|wider| wider < current.mul_f64(0.85)),
            (Goal::Throughput { may_explore }, None) => may_explore,
            (Goal::Throughput { .. }, Some(wider)) => wider * (next as u32) < current.mul_f64(0.95 * threads as f64),
        };
        if !pays {
            break;
        }
        threads = next;
    }
    threads
}

pub fn instances(cores: usize, threads: usize) -> usize {
    (cores / threads.max(1)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose_from(cores: usize, goal: Goal, millis: &[(usize, u64)]) -> usize {
        choose(cores, goal, |threads| {
            millis.iter().find(|(count, _)| *count == threads).map(|(_, time)| Duration::from_millis(*time))
        })
    }

    #[test]
    fn online_takes_only_the_threads_that_the_target_needs() {
        let times = [(1, 200), (2, 110), (4, 65), (8, 60)];
        let within = |millis, cores| choose_from(cores, Goal::Latency(Duration::from_millis(millis)), &times);
        assert_eq!([within(1000, 16), within(200, 16), within(10, 16), within(10, 2), within(10, 3)], [1, 4, 4, 2, 3]);
    }

    #[test]
    fn offline_tries_more_threads_and_keeps_them_only_if_each_core_does_more() {
        let goal = |may_explore| Goal::Throughput { may_explore };
        assert_eq!(choose_from(8, goal(false), &[(1, 100)]), 1);
        assert_eq!(choose_from(8, goal(true), &[(1, 100)]), 2);
        assert_eq!(choose_from(8, goal(true), &[(1, 100), (2, 55)]), 1);
        assert_eq!(choose_from(8, goal(true), &[(1, 100), (2, 40), (4, 25)]), 2);
    }
}
