//! Items per second at each count of cores, on the traffic that has been seen.

use std::{collections::BTreeMap, time::Duration};

/// Older batches fade over about this much running time.
const WINDOW_SECONDS: f64 = 10.0;

/// Records, for each count of cores, items times instances and the seconds that they took.
#[derive(Clone, Debug, Default)]
pub struct Capacity(BTreeMap<usize, (f64, f64)>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub items_per_second: f64,
    /// The flag is false if the estimate is scaled from another count of cores.
    pub measured: bool,
}

impl Capacity {
    pub fn record(&mut self, cores: usize, instances: usize, items: usize, took: Duration) {
        let (done, seconds) = self.0.entry(cores).or_default();
        let kept = (-took.as_secs_f64() / WINDOW_SECONDS).exp();
        *done = *done * kept + (items * instances) as f64;
        *seconds = *seconds * kept + took.as_secs_f64();
    }

    pub fn at(&self, cores: usize) -> Option<Estimate> {
        let timed = self.0.iter().filter(|(_, (_, seconds))| *seconds > 0.0);
        let (nearest, (done, seconds)) = timed.min_by_key(|(measured, _)| measured.abs_diff(cores))?;
        Some(Estimate {
            items_per_second: done / seconds * cores as f64 / *nearest as f64,
            measured: *nearest == cores,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scales_from_the_nearest_count_that_was_measured() {
        let mut capacity = Capacity::default();
        assert_eq!(capacity.at(1), None);
        capacity.record(1, 1, 50, Duration::from_millis(500));
        capacity.record(4, 4, 40, Duration::from_millis(500));
        let at = |cores| capacity.at(cores).map(|estimate| (estimate.items_per_second, estimate.measured));
        assert_eq!(
            [at(1), at(2), at(4), at(8)],
            [(100.0, true), (200.0, false), (320.0, true), (640.0, false)].map(Some)
        );
    }
}
