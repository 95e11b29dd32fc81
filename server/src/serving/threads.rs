//! How many threads each instance gets. The cores that this leaves decide the instances.

use std::time::Duration;

/// Above this share of the target, a long item leaves too little time for waiting.
const SERVICE_SHARE: f64 = 0.4;

/// Returns the number of threads for each instance that answers the most requests within the target. `time` gives a long
/// item's time with a count of threads, if that count has been measured.
///
/// One thread an instance wastes nothing on coordination, so more are used only while doubling pays.
pub fn choose(cores: usize, target: Duration, time: impl Fn(usize) -> Option<Duration>) -> usize {
    let mut threads = 1;
    while threads < cores {
        let Some(current) = time(threads) else { break };
        // The last step takes every core, where doubling would leave a second instance too few.
        let next = if threads * 4 > cores && !cores.is_multiple_of(threads * 2) { cores } else { threads * 2 };
        let is_needed = current > target.mul_f64(SERVICE_SHARE);
        if !is_needed || time(next).is_some_and(|wider| wider >= current.mul_f64(0.85)) {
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

    #[test]
    fn it_takes_only_the_threads_that_the_target_needs() {
        let times = [(1, 200), (2, 110), (4, 65), (8, 60)];
        let time = |threads| times.iter().find(|(count, _)| *count == threads).map(|it| Duration::from_millis(it.1));
        let within = |millis, cores| choose(cores, Duration::from_millis(millis), time);
        assert_eq!([within(1000, 16), within(200, 16), within(10, 16), within(10, 2), within(10, 3)], [1, 4, 4, 2, 3]);
    }
}
