//! Finds where in a histogram's coarse buckets the times between two readings lay.
//!
//! Readings are close together, so each adds few times, and their sum says much about them. One first token is known
//! exactly. A long gap among short ones is known about as well as the short ones are. Each estimate goes into the
//! distribution that the next one starts from, which is expectation-maximisation, done as the readings come.

use super::activity::{Bucket, Times};

const CELLS: usize = 12;
/// This share of a bucket's prior is spread evenly, so that times which move within the bucket are followed.
const UNIFORM: f64 = 0.02;

/// This many of the times are thought to have lain in this range of seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell {
    pub low: f64,
    pub high: f64,
    pub count: f64,
}

impl Cell {
    fn middle(&self) -> f64 {
        (self.low + self.high) / 2.0
    }

    pub fn count_above(&self, limit: f64) -> f64 {
        self.count * ((self.high - limit) / (self.high - self.low)).clamp(0.0, 1.0)
    }
}

/// A bucket's cells hold its prior, as shares.
struct Prior {
    bucket: Bucket,
    cells: [Cell; CELLS],
    mean: f64,
    variance: f64,
}

impl Prior {
    fn new(bucket: Bucket, weight_above: &impl Fn(f64) -> f64) -> Self {
        let ratio = (bucket.high / bucket.low).powf(1.0 / CELLS as f64);
        let mut edge = (bucket.low, weight_above(bucket.low));
        let mut cells: [Cell; CELLS] = std::array::from_fn(|index| {
            let high = if index + 1 == CELLS { bucket.high } else { edge.0 * ratio };
            let (low, above) = std::mem::replace(&mut edge, (high, weight_above(high)));
            Cell { low, high, count: (above - edge.1).max(0.0) }
        });
        let known: f64 = cells.iter().map(|cell| cell.count).sum();
        let even = (UNIFORM * known + 1.0) / CELLS as f64;
        cells.iter_mut().for_each(|cell| cell.count = (cell.count + even) / (known + even * CELLS as f64));
        let mean = cells.iter().map(|cell| cell.count * cell.middle()).sum::<f64>();
        let variance = cells.iter().map(|cell| cell.count * (cell.middle() - mean).powi(2)).sum();
        Self { bucket, cells, mean, variance }
    }
}

/// `together` of the times share one value, as the sequences of a step share its gap. `weight_above` is the
/// distribution so far.
pub(super) fn refine(times: &Times, together: f64, weight_above: impl Fn(f64) -> f64) -> Vec<Cell> {
    if let ([Bucket { low, high, .. }], 1.0) = (&times.buckets[..], times.count) {
        // The only time is the sum. It stays inside its bucket, in case a server rounds the two differently.
        let high = times.seconds.max(low * 1.001).min(*high);
        return vec![Cell { low: high / 1.001, high, count: 1.0 }];
    }
    let priors: Vec<_> = times.buckets.iter().map(|bucket| Prior::new(*bucket, &weight_above)).collect();
    let shared_by = |prior: &Prior| together.min(prior.bucket.count).max(1.0);
    let surprise = times.seconds - priors.iter().map(|it| it.bucket.count * it.mean).sum::<f64>();
    let variance: f64 = priors.iter().map(|it| it.bucket.count * shared_by(it) * it.variance).sum();

    let posterior = |prior: &Prior| {
        // One value of this bucket is set against what the sum leaves for it, if all the others are as usual.
        let shared_by = shared_by(prior);
        let left = prior.mean + surprise / shared_by;
        let width = prior.cells[CELLS / 2].high - prior.cells[CELLS / 2].low;
        let noise = (variance / shared_by.powi(2) - prior.variance).max(0.0) + (width / 2.0).powi(2);
        let misfits = prior.cells.map(|cell| (cell.middle() - left).powi(2) / (2.0 * noise));
        let least = misfits.into_iter().fold(f64::INFINITY, f64::min);
        let mut cells = prior.cells;
        cells.iter_mut().zip(misfits).for_each(|(cell, misfit)| cell.count *= (least - misfit).exp());
        let scale = prior.bucket.count / cells.iter().map(|cell| cell.count).sum::<f64>();
        cells.map(|cell| Cell { count: cell.count * scale, ..cell })
    };
    priors.iter().flat_map(posterior).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clocks::llm::distribution::Distribution;

    /// Returns the share of long gaps that are thought to be over 90 ms, once many readings have each had one of this
    /// length, among ten gaps of 30 ms in every other reading.
    fn thought_late(long: f64) -> f64 {
        let bucket = |low, high, count| Bucket { low, high, count };
        let short = Times { count: 10.0, seconds: 0.3, buckets: vec![bucket(0.025, 0.05, 10.0)] };
        let buckets = vec![bucket(0.025, 0.05, 8.0), bucket(0.075, 0.1, 1.0)];
        let mixed = Times { count: 9.0, seconds: 0.24 + long, buckets };
        let mut distribution = Distribution::default();
        let mut late = 0.0;
        for times in [&short, &mixed].repeat(200) {
            let cells = refine(times, 1.0, |seconds| distribution.weight_above(seconds));
            cells.iter().for_each(|cell| distribution.add_between(cell.low, cell.high, cell.count));
            distribution.fade(0.02, 0.0);
            late = cells.iter().map(|cell| cell.count_above(0.09)).sum();
        }
        late
    }

    #[test]
    fn the_sum_tells_on_which_side_of_a_target_a_buckets_times_lie() {
        let late = [0.078, 0.097].map(thought_late);
        assert!(late[0] < 0.02 && late[1] > 0.8, "{late:?}");
    }

    #[test]
    fn a_single_time_is_exact() {
        let late = |seconds| {
            let times = Times { count: 1.0, seconds, buckets: vec![Bucket { low: 1.0, high: 2.5, count: 1.0 }] };
            refine(&times, 1.0, |_| 0.0)[0].count_above(1.5)
        };
        assert_eq!([1.49, 1.51].map(late), [0.0, 1.0]);
    }
}
